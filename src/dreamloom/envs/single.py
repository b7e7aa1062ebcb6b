"""Making and wrapping one Gymnasium environment. Worker processes import this, so it avoids torch."""

import functools
import inspect
import os
import re
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image

from dreamloom.config.layers import merge
from dreamloom.config.schema import EnvConfig
from dreamloom.core.errors import UserError, import_extra, import_user_module, suggest
from dreamloom.envs import atari, layout, old_gym
from dreamloom.envs.masks import MASK, flat_mask, is_allowed, mask_in, mask_method, observed_mask

Factory = Callable[..., Any]  # takes `env.kwargs` and returns a single or vector Gymnasium environment
FROM_PYTHON = "(factory)"  # the `env.id` of a run whose environment came from a factory
SUCCESS = "is_success"  # in `info`. ManiSkill and Meta-World name it "success".
TEXT = "instruction"
TEXT_KEYS = (TEXT, "task", "text", "language_instruction", "task_description", "prompt")
NUMBERS = (int, float, np.generic, np.ndarray)
RECALL = "dreamloom/Recall-v0"
OLD_GYM = (
    "Port it to Gymnasium, where reset(seed=None, options=None) returns (observation, info) and step returns "
    "(observation, reward, terminated, truncated, info), or build it on the old gym's Env and spaces alone."
)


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


class ValidatedEnv(gym.Wrapper):
    """Validates what `reset` and `step` return. A vector environment would fail in `np.stack`, or cast silently.

    `info` keeps only the lives, the success, the instruction and the action mask, wherever the environment gives that.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._mask_path = observed_mask(env.observation_space, env.action_space)
        self._mask_method = mask_method(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        try:
            result = self.env.reset(seed=seed, options=options)
        except TypeError as error:
            if any(f"unexpected keyword argument '{name}'" in str(error) for name in ("seed", "options")):
                raise UserError(f"The environment's reset has the old gym interface. {OLD_GYM}") from error
            raise
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UserError(f"The environment's reset has the old gym interface. {OLD_GYM}")
        observation = self._conform(result[0])
        text = text_in(*result)
        return observation, _numbers(result[1]) | self._mask(observation, result[1]) | ({TEXT: text} if text else {})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            if "expected 5, got 4" in str(error):
                raise UserError(f"The environment's step has the old gym interface. {OLD_GYM}") from error
            raise
        if (reward := np.asarray(reward)).size != 1:
            raise UserError(f"The environment's reward has shape {reward.shape}. Return one number.")
        observation = self._conform(observation)
        info = _numbers(info) | self._mask(observation, info)
        return observation, float(reward.item()), bool(terminated), bool(truncated), info

    def _mask(self, observation: Any, info: Any) -> dict[str, Any]:
        if self._mask_path:
            return {MASK: (layout.pick(observation, self._mask_path) > 0.5).ravel().astype(np.int8)}
        given = mask_in(info) if isinstance(info, dict) else None
        mask = self._mask_method() if given is None and self._mask_method else given
        return {} if mask is None else {MASK: flat_mask(mask, self.action_space)}

    def _conform(self, observation: Any) -> Any:
        return layout.assemble(self.observation_space, functools.partial(layout.checked_part, observation))


class ActionRepeat(gym.Wrapper):
    """Repeats each action for `times` steps and sums the rewards. With `obeys_mask`, only while it is allowed."""

    def __init__(self, env: gym.Env, times: int) -> None:
        super().__init__(env)
        self.times, self.obeys_mask = times, False

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
            if self.obeys_mask and MASK in info and not is_allowed(action, info[MASK], self.action_space):
                break
        return observation, total, terminated, truncated, info


class PixelObservation(gym.ObservationWrapper):
    """Observes `render()` in place of the state, shrunk so that its longer side is at most `size`."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        self.size = size
        env.reset(seed=0)
        self.observation_space = spaces.Box(0, 255, self.observation(None).shape, np.uint8)

    def observation(self, observation: Any) -> np.ndarray:
        try:
            frame = self.env.render()
        except gym.error.DependencyNotInstalled as error:  # Its message has the command.
            raise UserError(f"env.pixels cannot render: {error}") from None
        if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim in (2, 3)):
            raise UserError(
                "env.pixels needs render() to return a uint8 picture, as it does in render_mode='rgb_array'."
            )
        picture = Image.fromarray(frame[..., 0] if frame.shape[2:] == (1,) else frame)
        picture.thumbnail((self.size, self.size), Image.Resampling.BOX)
        return np.array(picture)


def text_in(*sources: Any) -> str | None:
    """Return the instruction in an observation or an info, if there is one."""
    values = (each.get(key) for each in sources if isinstance(each, Mapping) for key in TEXT_KEYS)
    texts = (each[0] if isinstance(each, list | tuple) and len(each) == 1 else each for each in values)
    return next((each for each in texts if isinstance(each, str)), None)


def _numbers(info: Any) -> dict[str, float]:
    """Keep the lives and the success. The rest is unused, and a vector environment fails on entries of varying type."""
    info = info if isinstance(info, dict) else {}
    kept = {"lives": info.get("lives"), SUCCESS: info.get(SUCCESS, info.get("success"))}
    arrays = {key: np.asarray(value) for key, value in kept.items() if isinstance(value, NUMBERS)}
    return {key: float(value.item()) for key, value in arrays.items() if value.size == 1 and value.dtype.kind in "biuf"}
