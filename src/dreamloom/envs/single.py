"""Making one Gymnasium environment from an id or a factory. Worker processes import this, so it avoids torch."""

import inspect
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from dreamloom.config.layers import merge
from dreamloom.config.schema import EnvConfig
from dreamloom.core.errors import UserError, import_extra, import_user_module, suggest
from dreamloom.envs import atari, old_gym
from dreamloom.envs.wrappers import OLD_GYM, ActionRepeat, PixelObservation, ValidatedEnv

Factory = Callable[..., Any]  # takes `env.kwargs` and returns a single or vector Gymnasium environment
FROM_PYTHON = "(factory)"  # the `env.id` of a run whose environment came from a factory
RECALL = "dreamloom/Recall-v0"


class Recall(gym.Env):
    """A test of memory, which shows a cue of −1 or +1 in the first observation and asks for it `delay` steps later.

    The observation is (cue or 0, step / delay, 1 at the question). The answer is action 0 for −1, and 1 for +1. It
    ends the episode, with a reward of 1 if it is right, so the mean return is the share of right answers.
    """

    def __init__(self, delay: int = 20) -> None:
        if type(delay) is not int or delay < 1:
            raise UserError(f"env.kwargs.delay must be a whole number of at least 1, but is {delay!r}.")
        self.observation_space = gym.spaces.Box(np.array([-1, 0, 0], np.float32), np.ones(3, np.float32))
        self.action_space = gym.spaces.Discrete(2)
        self.delay, self._answer, self._step = delay, 0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._answer, self._step = int(self.np_random.integers(2)), 0
        return np.array([2 * self._answer - 1, 0, 0], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        asked, self._step = self._step == self.delay, self._step + 1
        observation = np.array([0, min(self._step / self.delay, 1), self._step == self.delay], np.float32)
        return observation, float(asked and action == self._answer), asked, False, {}


gym.register(RECALL, f"{__name__}:Recall")


def make_raw(config: EnvConfig, image_size: int, factory: Factory | None) -> Any:
    if missing := [f"env.kwargs.{name}=..." for name in config.required_kwargs if name not in config.kwargs]:
        raise UserError(
            f"The run's environment had env.kwargs, which an export leaves out. Give them again: {' '.join(missing)} "
            "With env.required_kwargs=[] the environment is made without them."
        )
    if factory is None:
        return _from_id(config, image_size)
    try:
        inspect.signature(factory).bind(**config.kwargs)
    except TypeError as error:
        raise UserError(f"env must be a function that takes env.kwargs and returns an environment: {error}.") from None
    env = factory(**config.kwargs)
    return old_gym.convert(env) if old_gym.is_old(env) else env


def wrap(env: Any, config: EnvConfig, image_size: int) -> gym.Env:
    if not isinstance(env, gym.Env):
        advice = OLD_GYM if hasattr(env, "step") else "The factory must return one."
        raise UserError(f"{type(env).__name__} is not a gymnasium.Env. {advice}")
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise UserError(f"The environment's {name} must be a space from gymnasium.spaces, not from the old gym.")
    env = ValidatedEnv(env)
    if config.action_repeat > 1:
        env = ActionRepeat(env, config.action_repeat)
    return PixelObservation(env, image_size) if config.pixels else env


def make_in_worker(config: EnvConfig, image_size: int, factory: Factory | None, parent: int) -> gym.Env:
    if os.getpid() != parent:  # Ctrl-C and Ctrl-Break reach every process, and the parent has yet to save.
        for number in (signal.SIGINT, getattr(signal, "SIGBREAK", signal.SIGINT)):
            signal.signal(number, signal.SIG_IGN)
    return wrap(make_raw(config, image_size, factory), config, image_size)


def _from_id(config: EnvConfig, image_size: int) -> gym.Env:
    if config.id == FROM_PYTHON:
        raise UserError("This run's environment came from a factory. Pass it again as env=..., or set env.id.")
    module, _, name = config.id.rpartition(":")
    kwargs: dict[str, Any] = {"render_mode": "rgb_array"} if config.pixels else {}
    if name.startswith("dm_control/"):
        _import_dm_control()
        if config.pixels or config.kwargs.get("render_mode") == "rgb_array":
            view = {"height": image_size, "width": image_size, "camera_id": 0}
            # In software rendering these two effects take five sixths of the time.
            kwargs["render_kwargs"] = view | {"render_flag_overrides": {"shadow": False, "reflection": False}}
    if module:
        import_user_module(module, "env.id")
    try:
        return gym.make(name, **merge({"disable_env_checker": True} | kwargs, config.kwargs))
    except gym.error.UnregisteredEnv:
        if old_gym.is_registered(name):
            return old_gym.make(name, config.kwargs, config.pixels)
        games = atari.games() if config.atari_protocol else {}
        advice = suggest(atari.game_name(name), games) or suggest(name, gym.registry)
        if module and not old_gym.is_installed():
            advice += f" If '{module}' is written for the old gym, install that: pip install '.[gym]'"
        raise UserError(
            f"env.id '{config.id}' is not a known game or Gymnasium id."
            + (advice or " For your own environment, name the module that registers it: my_package:MyEnv-v0.")
        ) from None
    except (gym.error.Error, ImportError) as error:
        raise UserError(f"env.id '{config.id}' cannot be made: {error}") from error
    except TypeError as error:
        if "gymnasium.Env" in str(error):
            raise UserError(f"env.id '{config.id}' is not a gymnasium.Env. {OLD_GYM}") from error
        mismatch = re.search(r"(got an unexpected keyword|missing \d+ required).*?'\w+'|takes no arg\w+", str(error))
        if not mismatch:
            raise
        lacks_render_mode = config.pixels and "render_mode" in mismatch[0]
        cause = "env.pixels needs a render_mode argument" if lacks_render_mode else "Check env.kwargs"
        raise UserError(f"The constructor of '{config.id}' {mismatch[0]}. {cause}.") from error


def _import_dm_control() -> None:
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "osmesa")
    try:
        import_extra("dm_control.suite", "dmc", "DeepMind Control")
        old_gym.import_without_notice("shimmy", "dmc", "DeepMind Control")
    except (AttributeError, OSError, RuntimeError) as error:
        raise UserError("MuJoCo finds no OpenGL. Install libosmesa6, or set MUJOCO_GL=egl on a GPU machine.") from error
