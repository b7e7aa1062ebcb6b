"""Environments of the old `gym` package, converted by shimmy. Worker processes import this, so it avoids torch."""

import contextlib
import importlib.util
import inspect
import io
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from dreamloom.core.errors import UserError, import_extra

DEFAULT_WRAPPERS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")  # what the old `gym.make` adds


def import_without_notice(name: str, extra: str, purpose: str) -> Any:
    """Call `import_extra` for a package that may import gym, and hide gym's notice that it is unmaintained.

    The warning filters are kept too: through shimmy, dm_control would make every deprecation print at every step.
    """
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
        return import_extra(name, extra, purpose)


def is_installed() -> bool:
    return importlib.util.find_spec("gym") is not None


def is_registered(name: str) -> bool:
    if not is_installed():
        return False
    registry = _import("gym").envs.registry
    return name in getattr(registry, "env_specs", registry)


def is_old(env: Any) -> bool:
    """Whether an object has the members of an environment, and neither Gymnasium's base class nor its spaces."""
    if isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
        return False
    members = all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space"))
    return members and not isinstance(env.action_space, gymnasium.Space)


def make(name: str, kwargs: dict[str, Any], pixels: bool) -> gymnasium.Env:
    """Make an environment that is registered with the old gym."""
    old = _import("gym")
    try:
        env = old.make(name, **kwargs)
        if pixels and _has_final_interface(env):
            env.close()
            env = old.make(name, **{"render_mode": "rgb_array"} | kwargs)
    except (old.error.Error, ImportError, TypeError) as error:
        raise UserError(f"The old gym cannot make '{name}': {error}") from error
    takes_seed = "seed" in inspect.signature(type(env.unwrapped)).parameters and "seed" not in kwargs
    return convert(env, (lambda seed: old.make(name, seed=seed, **kwargs)) if takes_seed else None)


def convert(env: Any, remake: Callable[[int], Any] | None = None) -> gymnasium.Env:
    """Convert either of the old interfaces. `remake(seed)` replaces an environment that has no `seed` method."""
    _import("gym")
    shimmy = _import("shimmy")
    inner, limit = _without_default_wrappers(env)
    try:
        if _has_final_interface(inner):
            converted = shimmy.GymV26CompatibilityV0(env=inner)
        else:
            converted = shimmy.GymV21CompatibilityV0(env=_Completed(inner, remake))
    except NotImplementedError as error:
        raise UserError(f"shimmy cannot convert the spaces of {type(inner).__name__}: {error}") from None
    converted.metadata, converted.spec = dict(converted.metadata or {}), EnvSpec("OldGym-v0")
    return TimeLimit(converted, limit) if limit else converted


class _Completed:
    """Supplies the `seed`, `render` and `close` that shimmy expects of the interface before gym 0.26."""

    def __init__(self, env: Any, remake: Callable[[int], Any] | None) -> None:
        self.env, self._remake = env, remake

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def seed(self, seed: int) -> None:
        if callable(getattr(getattr(self.env, "unwrapped", self.env), "seed", None)):
            self.env.seed(seed)
        elif self._remake:
            self.close()
            self.env = _without_default_wrappers(self._remake(seed))[0]

    def render(self, mode: str | None = None) -> Any:
        parameters = inspect.signature(getattr(self.env, "unwrapped", self.env).render).parameters
        return self.env.render(mode="rgb_array") if "mode" in parameters else self.env.render()

    def close(self) -> None:
        getattr(self.env, "close", lambda: None)()


def _without_default_wrappers(env: Any) -> tuple[Any, int | None]:
    """Return the environment and its time limit. From gym 0.26, these wrappers fail on the earlier interface."""
    limit = None
    while type(env).__name__ in DEFAULT_WRAPPERS and type(env).__module__.startswith("gym."):
        limit, env = limit or vars(env).get("_max_episode_steps"), env.env
    return env, limit


def _has_final_interface(env: Any) -> bool:
    """Whether it has the interface of gym 0.26, which Gymnasium kept."""
    parameters = inspect.signature(getattr(env, "unwrapped", env).reset).parameters
    return "seed" in parameters and "return_info" not in parameters


def _import(name: str) -> Any:
    return import_without_notice(name, "gym", "An environment of the old gym")
