"""Finding an environment's action mask. Worker processes import this, so it avoids torch."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from dreamloom.core.errors import UserError
from dreamloom.envs import layout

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


def flat_mask(mask: Any, action_space: spaces.Space) -> np.ndarray:
    """Convert a flat mask, or one nested like the action, to int8 [width]. Raises `UserError` if it does not fit."""

    def flatten(value: Any, space: Any) -> np.ndarray:
        if isinstance(value, Mapping):
            return np.concatenate([flatten(value[key], child) for key, child in space.items()])
        nested = isinstance(value, tuple | list) and not all(map(np.isscalar, value))
        if nested and not isinstance(space, spaces.Discrete):
            children = space.values() if isinstance(space, spaces.Dict) else space
            return np.concatenate([flatten(*pair) for pair in zip(value, children, strict=True)])
        flat = np.asarray(value, np.float32).ravel()
        if not (0 < len(flat) == mask_width(space) and ((flat == 0) | (flat == 1)).all()):
            raise ValueError
        return flat.astype(np.int8)

    try:
        return flatten(mask, action_space)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise misfit_error(f"is {mask!r:.200}", action_space) from None


def misfit_error(problem: str, action_space: spaces.Space) -> UserError:
    width = mask_width(action_space)
    needs = f"must hold {width} values of 0 or 1" if width else "needs Discrete or MultiDiscrete actions"
    return UserError(f"The {MASK} {needs}, but {problem}. Correct it, or remove it with a wrapper.")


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
