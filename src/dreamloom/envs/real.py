"""A Gymnasium vector environment behind the batched tensor interface."""

import functools
import logging
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from dreamloom.core.errors import NonFiniteError, UserError
from dreamloom.core.interfaces import EnvStep, Observation
from dreamloom.envs import layout
from dreamloom.envs.atari import AtariGame
from dreamloom.envs.masks import MASK, masks_of
from dreamloom.envs.spaces import Spaces
from dreamloom.envs.vector import ISAAC_LAB, VectorAdapter, is_from

logger = logging.getLogger(__name__)


class RealEnv:
    """Steps a vector environment with tensors on the CPU, under any of Gymnasium's autoreset modes.

    A same-step reset may hide an episode's last observation. The step into a time limit is then not valid. The step
    into a termination is kept for its reward, and repeats the observation before it.
    """

    def __init__(self, env: VectorEnv, spaces: Spaces) -> None:
        self.env, self.spaces, self.num_envs = env, spaces, env.num_envs
        self._masked = False  # whether `reset` gave an action mask
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self._restarting = np.zeros(self.num_envs, bool)
        self._previous: dict[str, np.ndarray] = {}
        self._lives: np.ndarray | None = None
        self.running = env.running if isinstance(env, AtariGame) else np.ones(self.num_envs, bool)
        """Set a row to False once its results are no longer needed. Atari then stops stepping it."""

    def reset(self, seed: int = 0) -> Observation:
        self._restarting[:], self.running[:] = False, True
        raw, info = self.env.reset(seed=seed)
        self._masked = MASK in info
        if self._masked and not isinstance(self.env, VectorAdapter):  # A run may ignore the mask.
            cast(SyncVectorEnv, self.env).set_attr("obeys_mask", bool(self.spaces.spec.mask_key))
        self._previous, self._lives = self._encode(raw, info), _lives_in(info)
        return _tensors(self._previous)

    def step(self, action: Tensor) -> EnvStep:
        action = action.cpu()
        if not action.isfinite().all():
            raise NonFiniteError("The policy gave a NaN or an infinity as its action.")
        actions = self.spaces.decode_action(action.numpy(force=True))
        actions = layout.stack(self.spaces.action_space, actions) if actions.dtype == object else actions
        raw, reward, terminated, truncated, info = self.env.step(actions)
        reward = np.array(reward, np.float32)
        if not np.isfinite(reward).all():
            raise NonFiniteError("The environment gave a NaN or an infinity as a reward. Fix it there.")
        terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
        observation, final, done = self._encode(raw, info), None, terminated | truncated
        valid = ~self._restarting
        if self._mode is AutoresetMode.NEXT_STEP:
            first, self._restarting = self._restarting, done
        else:
            first = done
            if done.any() and self._mode is AutoresetMode.DISABLED:
                final, observation = observation, self._encode(*self.env.reset(options={"reset_mask": done}))
                if name := self.spaces.info_mask:  # The info of a partial reset has only the rows that were reset.
                    observation[name][~done] = final[name][~done]
            elif done.any():
                final = self._with_final_rows(observation, info, done)
                valid = valid if "final_obs" in info else terminated | ~truncated
        self._previous = observation
        flags = map(torch.tensor, (reward, terminated, truncated, first, valid))
        before, self._lives = self._lives, _lives_in(info)
        lost = None if before is None or self._lives is None else torch.tensor((self._lives < before) & ~first)
        return EnvStep._make([_tensors(observation), *flags, final and _tensors(final), lost])

    @property
    def overrides(self) -> dict[str, Any]:
        """The config that a user's vector environment dictates. Isaac Lab allows no second one during training."""
        if not isinstance(self.env, VectorAdapter):
            return {}
        alone = {"eval": {"eval_interval": None}} if is_from(self.env, ISAAC_LAB) else {}
        return {"env": {"num_envs": self.num_envs}, **alone}

    def close(self) -> None:
        self.env.close()

    def _encode(self, raw: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        if MASK in info and not self._masked:
            raise UserError(f"The environment gives an {MASK} from step() and none from reset(). Give it from both.")
        return self.spaces.encode(raw, masks=masks_of(info) if self.spaces.info_mask else None)

    def _with_final_rows(
        self, observation: dict[str, np.ndarray], info: dict[str, Any], done: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return a copy of `observation` in which the rows that are `done` hold their final observations."""
        if "final_obs" in info:
            masks = masks_of(info.get("final_info", {})) if self.spaces.info_mask else None
            finals = layout.stack(
                self.spaces.observation_space, [info["final_obs"][row] for row in np.flatnonzero(done)]
            )
            encoded = self.spaces.encode(finals, masks=None if masks is None else masks[done])
        else:
            _warn_of_hidden_observations()
            encoded = {key: value[done] for key, value in self._previous.items()}
        final = {key: value.copy() for key, value in observation.items()}
        for key, value in encoded.items():
            final[key][done] = value
        return final


def _tensors(arrays: dict[str, np.ndarray]) -> Observation:
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


@functools.cache
def _warn_of_hidden_observations() -> None:
    logger.warning("The environment gives no info['final_obs'], so episodes lack their true last observation.")


def _lives_in(info: dict[str, Any]) -> np.ndarray | None:
    """Return each copy's `info["lives"]`, as ALE reports it, or NaN for copies without the entry."""
    lives = info.get("lives")
    known = isinstance(lives, np.ndarray) and lives.ndim == 1 and lives.dtype.kind in "iuf"
    return np.where(info.get("_lives", True), np.array(lives), np.nan) if known else None
