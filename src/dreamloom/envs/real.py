"""A Gymnasium vector environment behind the batched tensor interface."""

import functools
import logging
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from dreamloom.core.devices import to_device
from dreamloom.core.errors import NonFiniteError, UserError
from dreamloom.core.interfaces import EnvStep, Observation, Start
from dreamloom.envs.actions import CompositeActionCodec
from dreamloom.envs.atari import AtariGame
from dreamloom.envs.masks import MASK, masks_of
from dreamloom.envs.spaces import Spaces
from dreamloom.envs.vector import ISAAC_LAB, VectorAdapter, is_from

logger = logging.getLogger(__name__)


class RealEnv:
    """Steps a vector environment with tensors, under any of Gymnasium's autoreset modes. `reset` uses `seed`.

    `started` is the result of an `env.reset(seed=seed)` that was just made, which the first `reset` then returns.
    `repeats` says that each copy has an `ActionRepeat`.

    A same-step reset may hide an episode's last observation. The step into a time limit is then not valid. The step
    into a termination is kept for its reward, and repeats the observation before it.
    """

    def __init__(
        self,
        env: VectorEnv,
        spaces: Spaces,
        seed: int,
        device: torch.device,
        started: Any = None,
        repeats: bool = False,
    ) -> None:
        self.env, self.spaces, self.seed, self.device = env, spaces, seed, device
        self.num_envs, self._repeats = env.num_envs, repeats
        self._started = {seed: started}
        self._masked = started is None or MASK in started[1]
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self._restarting = np.zeros(self.num_envs, bool)
        self._previous: dict[str, np.ndarray] = {}
        self._lives: np.ndarray | None = None
        self.running = env.running if isinstance(env, AtariGame) else np.ones(self.num_envs, bool)
        """Set a row to False once its results are no longer needed. Atari then stops stepping it."""

    def reset(self) -> Start:
        self._restarting[:], self.running[:] = False, True
        raw, info = self._started.get(self.seed) or self.env.reset(seed=self.seed)
        self._started = {}
        if self._repeats and self.spaces.spec.mask_key:  # A run that was stored without a mask keeps its full repeats.
            cast(SyncVectorEnv, self.env).set_attr("obeys_mask", True)
        self._previous, self._lives = self._encode(raw, info), _lives_in(info)
        mask = torch.ones(self.num_envs, 1, dtype=torch.bool, device=self.device)
        return Start({key: value[:, None] for key, value in self._tensors(self._previous).items()}, mask)

    def step(self, action: Tensor) -> EnvStep:
        action = action.cpu()
        if not action.isfinite().all():
            raise NonFiniteError("The policy gave a NaN or an infinity as its action.")
        codec = self.spaces.action
        actions = codec.decode(action.numpy(force=True))
        actions = codec.batched(actions) if isinstance(codec, CompositeActionCodec) else actions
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
        flags = [to_device(torch.tensor(array), self.device) for array in (reward, terminated, truncated, first, valid)]
        before, self._lives = self._lives, _lives_in(info)
        lost = None
        if before is not None and self._lives is not None:
            lost = to_device(torch.tensor((self._lives < before) & ~first), self.device)
        return EnvStep._make([self._tensors(observation), *flags, final and self._tensors(final), lost])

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
            finals = [info["final_obs"][row] for row in np.flatnonzero(done)]
            encoded = self.spaces.encode_each(finals, None if masks is None else masks[done])
        else:
            _warn_of_hidden_observations()
            encoded = {key: value[done] for key, value in self._previous.items()}
        final = {key: value.copy() for key, value in observation.items()}
        for key, value in encoded.items():
            final[key][done] = value
        return final

    def _tensors(self, arrays: dict[str, np.ndarray]) -> Observation:
        return {key: to_device(torch.from_numpy(array), self.device) for key, array in arrays.items()}


@functools.cache
def _warn_of_hidden_observations() -> None:
    logger.warning("The environment gives no info['final_obs'], so episodes lack their true last observation.")


def _lives_in(info: dict[str, Any]) -> np.ndarray | None:
    """Return each copy's `info["lives"]`, as ALE reports it, or NaN for copies without the entry."""
    lives = info.get("lives")
    known = isinstance(lives, np.ndarray) and lives.ndim == 1 and lives.dtype.kind in "iuf"
    return np.where(info.get("_lives", True), np.array(lives), np.nan) if known else None
