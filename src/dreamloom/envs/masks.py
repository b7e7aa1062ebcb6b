"""Finding an environment's action mask. Worker processes import this, so it avoids torch."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from dreamloom.envs import layout

logger = logging.getLogger(__name__)

MASK = "action_mask"
INFO_KEYS = (MASK, "action_masks")
METHOD = "action_masks"  # sb3-contrib's convention


def mask_width(action_space: spaces.Space) -> int:
    """Return the number of classes over all entries of the action, or 0 if the space takes no mask."""
    parts = [space for _, space in layout.leaves(action_space)]
    maskable = all(isinstance(space, spaces.Discrete | spaces.MultiDiscrete) for space in parts)
    return sum(map(spaces.flatdim, parts)) if maskable else 0


def observed_mask(observation_space: spaces.Space, action_space: spaces.Space) -> layout.Path | None:
    """Return the path of the part of a Dict observation that is an action mask, if there is one."""
    width = mask_width(action_space)
    for path, space in layout.leaves(observation_space):
        if not (path and isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete)):
            continue
        low, high = layout.bounds(space)
        # With wider bounds, `legal_actions` is a list of indices.
        named = path[-1] in INFO_KEYS or (path[-1] == "legal_actions" and (low == 0).all() and (high == 1).all())
        if named and 0 < width == low.size and (low <= 0).all() and (high >= 1).all():
            return path
    return None


def mask_in(info: Mapping[str, Any]) -> Any:
    return next((info[key] for key in INFO_KEYS if info.get(key) is not None), None)


def flat_mask(mask: Any, action_space: spaces.Space) -> np.ndarray | None:
    """Convert a flat mask, or one nested like the action, to int8 [width]. Returns None if it does not fit."""

    def flatten(value: Any, space: Any) -> np.ndarray:
        if isinstance(value, Mapping):
            return np.concatenate([flatten(value[key], child) for key, child in space.items()])
        if isinstance(value, tuple | list) and not all(map(np.isscalar, value)):
            children = space if isinstance(space, spaces.Tuple) else [space] * len(value)
            return np.concatenate([flatten(*pair) for pair in zip(value, children, strict=True)])
        return np.asarray(value, np.float32).ravel()

    try:
        flat = flatten(mask, action_space)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    fits = 0 < len(flat) == mask_width(action_space) and ((flat == 0) | (flat == 1)).all()
    return flat.astype(np.int8) if fits else None


def read_mask(mask: Any, action_space: spaces.Space) -> np.ndarray | None:
    """Like `flat_mask`, for what an environment gives, which may be None. Warns of a mask that does not fit."""
    flat = None if mask is None else flat_mask(mask, action_space)
    if flat is None and mask is not None:
        width = mask_width(action_space)
        warn_of_ignored_mask(
            f"it needs {width} values of 0 or 1" if width else "it needs Discrete or MultiDiscrete actions"
        )
    return flat


@functools.cache
def warn_of_ignored_mask(reason: str) -> None:
    """Warn once for each reason, however many copies and steps there are."""
    logger.warning("The environment's action mask is ignored: %s.", reason)


def mask_method(env: gym.Env) -> Callable[[], Any] | None:
    try:
        method = env.get_wrapper_attr(METHOD)
    except AttributeError:
        return None
    return method if callable(method) else None


def is_allowed(action: Any, mask: np.ndarray, action_space: spaces.Space) -> bool:
    return bool(mask[np.flatnonzero(np.asarray(spaces.flatten(action_space, action)))].all())


def masks_of(info: Mapping[str, Any]) -> np.ndarray | None:
    """Return int8 [B, width] from the info of a vector environment. A copy without a mask allows everything."""
    return np.where(info[f"_{MASK}"][:, None], info[MASK], 1) if MASK in info else None


class VectorMasks(VectorWrapper):
    """Gives a user's vector environment the flat `info["action_mask"]` that `Checked` gives a single one."""

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._read = functools.partial(read_mask, action_space=env.single_action_space)
        self._copies: Any = env.unwrapped
        self._has_method = hasattr(self._copies, "call") and all(self._copies.call("has_wrapper_attr", METHOD))

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        return observation, self._convert(info, current=True)

    def step(self, actions: Any) -> Any:
        *results, info = self.env.step(actions)
        final = {"final_info": self._convert(info["final_info"], current=False)} if "final_info" in info else {}
        return *results, self._convert(info, current=True) | final

    def _convert(self, info: dict[str, Any], current: bool) -> dict[str, Any]:
        if key := next((key for key in INFO_KEYS if key in info), None):
            given = info.get(f"_{key}", [True] * self.num_envs)
            masks = [self._read(_row(info[key], row)) if given[row] else None for row in range(self.num_envs)]
        else:
            masks = list(map(self._read, self._copies.call(METHOD))) if current and self._has_method else []
        others = {name: value for name, value in info.items() if name != MASK}
        found = next((mask for mask in masks if mask is not None), None)
        if found is None:
            return others
        stacked = np.stack([found if mask is None else mask for mask in masks])
        return others | {MASK: stacked, f"_{MASK}": np.array([mask is not None for mask in masks])}


def _row(batch: Any, row: int) -> Any:
    return {key: _row(each, row) for key, each in batch.items()} if isinstance(batch, Mapping) else batch[row]
