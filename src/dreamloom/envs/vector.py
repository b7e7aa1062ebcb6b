"""Adapting a user's batched environment, such as ManiSkill's or Isaac Lab's, to Gymnasium's vector interface."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch.utils._pytree import tree_map_only

from dreamloom.core.errors import UserError
from dreamloom.envs import layout
from dreamloom.envs.masks import INFO_KEYS, MASK, METHOD, flat_mask
from dreamloom.envs.single import SUCCESS

MANISKILL, ISAAC_LAB = ("mani_skill.",), ("isaaclab.", "omni.isaac.lab.")  # the modules of their base classes


def is_batched(env: Any) -> bool:
    """Whether it is a vector environment, or a `gymnasium.Env` whose observations have a leading axis of copies."""
    count, single = _attribute(env, "num_envs"), _attribute(env, "single_observation_space")
    if isinstance(env, VectorEnv) or not count or single is None:
        return isinstance(env, VectorEnv)
    shapes = [(count, *(leaf.shape or ())) for _, leaf in layout.leaves(single)]
    # Isaac Lab's batched space may leave out the part for a critic.
    return all(leaf.shape in shapes for _, leaf in layout.leaves(env.observation_space))


def is_from(env: Any, modules: tuple[str, ...]) -> bool:
    return any(cls.__module__.startswith(modules) for layer in _layers(env) for cls in type(layer).__mro__)


def autoreset_mode(env: Any, choice: str | None) -> AutoresetMode:
    """Return how the copies reset: by the environment's own statement or class, or else by `env.autoreset`."""
    # An environment that sets no metadata of its own shares one dict with all others, which some write to.
    stated = None if env.metadata is VectorEnv.metadata else env.metadata.get("autoreset_mode")
    if is_from(env, MANISKILL):  # Only its vector wrapper resets, and only with `auto_reset`.
        stated = AutoresetMode.SAME_STEP if _attribute(env, "auto_reset") else AutoresetMode.DISABLED
    stated = stated or _attribute(env, "autoreset_mode") or (is_from(env, ISAAC_LAB) and AutoresetMode.SAME_STEP)
    if not (choice or stated):
        raise UserError(
            f"{type(env).__name__} does not state how its copies reset, in metadata['autoreset_mode']. Set "
            "env.autoreset to same_step if the step that ends an episode returns the next one's first observation, "
            "to next_step if the following step does, or to disabled."
        )
    return AutoresetMode[choice.upper()] if choice else AutoresetMode(stated)


class VectorAdapter(VectorEnv):
    """Converts tensors to arrays and back, and keeps of `info` what `RealEnv` reads."""

    def __init__(self, env: Any, autoreset: str | None) -> None:
        self.env, self.metadata = env, {"autoreset_mode": autoreset_mode(env, autoreset)}
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            setattr(self, name, _attribute(env, name))
        self._device: torch.device | None = None  # of its tensors, if it gives any
        self._has_method = hasattr(env.unwrapped, "call") and all(env.unwrapped.call("has_wrapper_attr", METHOD))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options and is_from(self.env, MANISKILL):
            options = {"env_idx": self._tensors(np.flatnonzero(options["reset_mask"]))}
        observation, info = self.env.reset(seed=seed, **({"options": options} if options else {}))
        return self._arrays(observation), self._info(info)

    def step(self, actions: Any) -> Any:
        observation, *outcome, info = self.env.step(self._tensors(actions))
        kept = self._info(info) | {"final_info": self._info(info.get("final_info"), current=False)}
        reward, terminated, truncated = (np.reshape(self._arrays(each), self.num_envs) for each in outcome)
        ended = np.flatnonzero(np.logical_or(terminated, truncated)).tolist()
        if len(ended) and (finals := info.get("final_obs", info.get("final_observation"))) is not None:
            kept["final_obs"] = {row: self._arrays(_row(finals, row)) for row in ended}
        return self._arrays(observation), reward, terminated, truncated, kept

    def close_extras(self, **arguments: Any) -> None:
        self.env.close()

    def _info(self, info: Any, current: bool = True) -> dict[str, Any]:
        info, rows = info if isinstance(info, Mapping) else {}, range(self.num_envs)
        kept = {key: self._arrays(info[key]) for key in ("lives", "_lives") if key in info}
        if (success := info.get(SUCCESS, info.get("success"))) is not None:
            kept[SUCCESS] = self._arrays(success)
        if key := next((key for key in INFO_KEYS if key in info), None):
            masks = [self._arrays(_row(info[key], row)) if info.get(f"_{key}", {row: 1})[row] else None for row in rows]
        else:
            masks = self.env.unwrapped.call(METHOD) if current and self._has_method else []
        flat = {row: flat_mask(mask, self.single_action_space) for row, mask in enumerate(masks) if mask is not None}
        if flat:
            kept[MASK] = np.stack([flat.get(row, flat[min(flat)]) for row in rows])
            kept[f"_{MASK}"] = np.isin(rows, list(flat))
        return kept

    def _arrays(self, tree: Any) -> Any:
        def convert(value: torch.Tensor) -> np.ndarray:
            self._device = value.device
            return value.numpy(force=True).copy()

        return tree_map_only(torch.Tensor, convert, tree)

    def _tensors(self, tree: Any) -> Any:
        return (
            tree_map_only(np.ndarray, lambda each: torch.tensor(each, device=self._device), tree)
            if self._device
            else tree
        )


def _layers(env: Any) -> Iterator[Any]:
    """Yield an environment's wrappers from the outermost on, and then the environment."""
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {})
        env = own.get("env", own.get("_env"))


def _attribute(env: Any, name: str) -> Any:
    return next((getattr(layer, name) for layer in _layers(env) if hasattr(layer, name)), None)


def _row(batch: Any, row: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(each, row) for key, each in batch.items()}
    return tuple(_row(each, row) for each in batch) if isinstance(batch, tuple) else batch[row]
