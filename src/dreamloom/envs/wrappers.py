"""Wrappers for a single Gymnasium environment."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from PIL import Image

from dreamloom.core.errors import UserError
from dreamloom.envs import layout
from dreamloom.envs.masks import MASK, flat_mask, is_allowed, mask_in, mask_method, observed_mask

OLD_GYM = (
    "Port it to Gymnasium, where reset(seed=None, options=None) returns (observation, info) and step returns "
    "(observation, reward, terminated, truncated, info), or build it on the old gym's Env and spaces alone."
)


class ValidatedEnv(gym.Wrapper):
    """Validates what `reset` and `step` return. A vector environment would fail in `np.stack`, or cast silently.

    `info` keeps only the lives and the action mask, wherever the environment gives that.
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
        return observation, _lives(result[1]) | self._mask(observation, result[1])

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
        info = _lives(info) | self._mask(observation, info)
        return observation, float(reward.item()), bool(terminated), bool(truncated), info

    def _mask(self, observation: Any, info: Any) -> dict[str, Any]:
        if self._mask_path:
            return {MASK: (layout.pick(observation, self._mask_path) > 0.5).ravel().astype(np.int8)}
        given = mask_in(info) if isinstance(info, dict) else None
        mask = self._mask_method() if given is None and self._mask_method else given
        return {} if mask is None else {MASK: flat_mask(mask, self.action_space)}

    def _conform(self, observation: Any) -> Any:
        def leaf(path: layout.Path, space: spaces.Space) -> Any:
            value, name = layout.pick(observation, path), layout.key_of(path)
            if space.shape is None:
                return value
            given = np.asarray(value)
            if given.shape != space.shape and not given.size == 1 == np.prod(space.shape):
                raise UserError(
                    f"Observation '{name}' has shape {given.shape}, but its space declares {space.shape}. "
                    "Correct the environment's observation_space."
                )
            with np.errstate(invalid="ignore"):
                cast = given.astype(space.dtype) if given.dtype.kind in "biuf" else None
            if cast is None or (cast.dtype.kind != "f" and cast.dtype != given.dtype and (cast != given).any()):
                raise UserError(
                    f"Observation '{name}' holds {given.dtype} values that its declared type, {space.dtype}, cannot. "
                    "Correct the environment's observation_space."
                )
            return cast.reshape(space.shape)

        return layout.assemble(self.observation_space, leaf)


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


def _lives(info: Any) -> dict[str, float]:
    """Keep only `info["lives"]`. The rest is unused, and a vector environment fails on entries whose types vary."""
    lives = info.get("lives") if isinstance(info, dict) else None
    return {"lives": float(lives)} if isinstance(lives, int | float | np.integer | np.floating) else {}
