"""The real environment that a config names, as a batch of copies that step with tensors."""

import functools
import logging
import math
import os
from collections.abc import Callable
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import create_empty_array
from torch import Tensor

from dreamloom.config.schema import Config, EnvConfig
from dreamloom.core.errors import NonFiniteError, UserError
from dreamloom.core.interfaces import EnvStep, Observation
from dreamloom.core.memory import machine_memory, require_memory
from dreamloom.core.spec import Spec
from dreamloom.envs import atari, layout
from dreamloom.envs.masks import INFO_KEYS, MASK, mask_width, masks_of, misfit_error
from dreamloom.envs.observations import ObservationReader
from dreamloom.envs.single import SUCCESS, TEXT, Factory, make_in_worker, make_raw, wrap
from dreamloom.envs.spaces import Spaces
from dreamloom.envs.vector import ISAAC_LAB, VectorAdapter, is_batched, is_from
from dreamloom.envs.workers import WorkerEnv

logger = logging.getLogger(__name__)

EMULATOR_BYTES, WORKER_BYTES = 2**19, 2**25  # lower bounds for each copy
NO_RANDOM_ACTIONS = (
    "env.hardware=true allows no random actions, and an untrained policy has no others. Give "
    "dataset.demonstrations=PATH, or a trained run as both policy.ckpt and stage_2.ckpt."
)


class RealEnv:
    """Steps a vector environment with tensors on the CPU, under any of Gymnasium's autoreset modes.

    A same-step reset may hide an episode's last observation. The step into a time limit is then not valid. The step
    into a termination is kept for its reward, and repeats the observation before it.
    """

    def __init__(self, env: VectorEnv, spaces: Spaces, hardware: bool = False) -> None:
        self.env, self.spaces, self.num_envs, self.hardware = env, spaces, env.num_envs, hardware
        self._tells_success, self._read = False, cast(Callable[[Any], Any], lambda batch: batch)
        self.texts: list[str] | None = None  # the instructions that `reset` gave
        self._masked = False  # whether `reset` gave an action mask
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self._restarting = np.zeros(self.num_envs, bool)
        self._previous: dict[str, np.ndarray] = {}
        self._lives: np.ndarray | None = None
        self.running = env.running if isinstance(env, atari.AtariGame) else np.ones(self.num_envs, bool)
        """Set a row to False once its results are no longer needed. Atari then stops stepping it."""

    def adopt(self, trained: Spec, whose: str) -> None:
        """Take a trained run's fields and action scale. Those of recordings are matched to the environment's own."""
        if "action_names" in trained.spaces:
            own, theirs = self.spaces, Spaces.from_spec(trained)
            paths = {own.parts[name].path for name in own.codecs if name != own.info_mask}
            reader = ObservationReader(theirs)
            self._read = lambda batch: reader({layout.key_of(path): layout.pick(batch, path) for path in paths}, 1)
            try:
                self._read(create_empty_array(own.observation_space, 1))
            except UserError as error:
                raise UserError(f"{whose} has other observations than the environment. {error}") from None
            self.spaces = Spaces(theirs.observation_space, own.action_space, None, own.spec.max_episode_steps)
        self.spaces.adopt(trained, whose)

    def reset(self, seed: int = 0) -> Observation:
        self._restarting[:], self.running[:] = False, True
        raw, info = self.env.reset(seed=seed)
        self._masked, self.texts = MASK in info, [each or "" for each in info[TEXT]] if TEXT in info else None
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
        return EnvStep._make(
            [_tensors(observation), *flags, final and _tensors(final), lost, self._success(info, done)]
        )

    @property
    def overrides(self) -> dict[str, Any]:
        """The config that a user's vector environment dictates. Isaac Lab allows no second one during training."""
        if not isinstance(self.env, VectorAdapter):
            return {}
        alone = {"eval": {"eval_interval": None}} if is_from(self.env, ISAAC_LAB) else {}
        return {"env": {"num_envs": self.num_envs}, **alone}

    def close(self) -> None:
        self.env.close()

    def _success(self, info: dict[str, Any], done: np.ndarray) -> Tensor | None:
        """Return each row's success at this step. After a same-step reset, `info` is already the next episode's."""
        last = info.get("final_info") or info
        self._tells_success |= SUCCESS in info or SUCCESS in last
        if not self._tells_success:
            return None
        return torch.from_numpy(np.where(done, np.ravel(last.get(SUCCESS, 0)), np.ravel(info.get(SUCCESS, 0))) > 0)

    def _encode(self, raw: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        if MASK in info and not self._masked:
            raise UserError(f"The environment gives an {MASK} from step() and none from reset(). Give it from both.")
        return self.spaces.encode(self._read(raw), masks=masks_of(info) if self.spaces.info_mask else None)

    def _with_final_rows(
        self, observation: dict[str, np.ndarray], info: dict[str, Any], done: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return a copy of `observation` in which the rows that are `done` hold their final observations."""
        if "final_obs" in info:
            masks = masks_of(info.get("final_info", {})) if self.spaces.info_mask else None
            finals = layout.stack(
                self.env.single_observation_space, [info["final_obs"][row] for row in np.flatnonzero(done)]
            )
            encoded = self.spaces.encode(self._read(finals), masks=None if masks is None else masks[done])
        else:
            _warn_of_hidden_observations()
            encoded = {key: value[done] for key, value in self._previous.items()}
        final = {key: value.copy() for key, value in observation.items()}
        for key, value in encoded.items():
            final[key][done] = value
        return final


def check_copies(settings: EnvConfig, count: int) -> None:
    """Refuse more emulators or worker processes than fit in memory."""
    if settings.atari_protocol and atari.find_rom(settings.id):
        require_memory(count * EMULATOR_BYTES, "An emulator for each copy", {"env.num_envs": count})
    elif settings.parallel:
        require_memory(count * WORKER_BYTES, "A process for each copy", {"env.num_envs": count}, machine_memory())


def make_real_env(
    config: Config, num_envs: int, factory: Factory | None = None, info_mask: bool | None = None
) -> RealEnv:
    """Make `num_envs` copies of the environment. If `factory` returns a vector environment, its own size is used.

    `info_mask` says whether it gives an action mask beside its observation. If that is not known, a reset shows it.
    """
    settings, image_size = config.env, config.training.image_size
    check_copies(settings, num_envs)
    if factory is None and settings.atari_protocol and (rom := atari.find_rom(settings.id)):
        if settings.kwargs or settings.autoreset:
            raise UserError(
                "The Atari protocol fixes the game's settings. Drop env.kwargs and env.autoreset, or set "
                "env.atari_protocol=false."
            )
        game = atari.AtariGame(rom, num_envs, settings.action_repeat, image_size)
        declared = game.single_observation_space, game.single_action_space
        return RealEnv(game, Spaces(*declared, settings.keys, None, settings.read_as))
    first = make_raw(settings, image_size, factory)
    try:
        limit = getattr(getattr(first, "spec", None), "max_episode_steps", None)
        limit = limit and math.ceil(limit / settings.action_repeat)
        if batched := is_batched(first):
            if settings.action_repeat > 1 or settings.pixels:
                raise UserError("env.action_repeat and env.pixels need a factory of single environments.")
            first = VectorAdapter(first, settings.autoreset)
            declared = first.single_observation_space, first.single_action_space
        else:
            if settings.autoreset:
                raise UserError("env.autoreset describes a vector environment, and this is a single one. Drop the key.")
            first = wrap(first, settings, image_size)
            declared = first.observation_space, first.action_space
        maskable = mask_width(declared[1]) > 0
        info_mask = maskable and (MASK in first.reset(seed=0)[1] if info_mask is None else info_mask)
        spaces = Spaces(*declared, settings.keys, limit, settings.read_as, info_mask)
        for name, part in spaces.parts.items():
            if maskable and part.path and part.path[-1] in INFO_KEYS and not (spaces.spec.mask_key or settings.read_as):
                raise misfit_error(f"the observation '{name}' is a {part.space}", declared[1])
    except BaseException:
        getattr(first, "close", lambda: None)()
        raise
    make_copy = functools.partial(make_in_worker, settings, image_size, factory, os.getpid())
    return RealEnv(first if batched else _vectorise(first, make_copy, num_envs, settings), spaces, settings.hardware)


def _vectorise(first: gym.Env, make_copy: Callable[[], gym.Env], count: int, settings: EnvConfig) -> VectorEnv:
    if settings.parallel and count > 1:
        first.close()
        return WorkerEnv(make_copy, count)
    env = SyncVectorEnv([lambda: first, *[make_copy] * (count - 1)], autoreset_mode=AutoresetMode.SAME_STEP)
    if len({id(each.unwrapped) for each in env.envs}) < count:
        raise UserError("The factory returned the same environment twice. Have it make a new one at each call.")
    return env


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
