"""Making the batched real environment that a config names."""

import math
import os
from collections.abc import Callable
from functools import partial

import gymnasium as gym
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from dreamloom.config.schema import Config, EnvConfig
from dreamloom.core.errors import UserError
from dreamloom.core.memory import machine_memory, require_memory
from dreamloom.envs import atari
from dreamloom.envs.masks import INFO_KEYS, MASK, mask_width, misfit_error
from dreamloom.envs.real import RealEnv
from dreamloom.envs.single import Factory, make_in_worker, make_raw, wrap
from dreamloom.envs.spaces import Spaces
from dreamloom.envs.vector import VectorAdapter, is_batched
from dreamloom.envs.workers import WorkerEnv

EMULATOR_BYTES, WORKER_BYTES = 2**19, 2**25  # lower bounds for each copy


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
    try:
        maskable = mask_width(declared[1]) > 0
        info_mask = maskable and (MASK in first.reset(seed=0)[1] if info_mask is None else info_mask)
        spaces = Spaces(*declared, settings.keys, limit, settings.read_as, info_mask)
        for name, part in spaces.parts.items():
            if maskable and part.path and part.path[-1] in INFO_KEYS and not (spaces.spec.mask_key or settings.read_as):
                raise misfit_error(f"the observation '{name}' is a {part.space}", declared[1])
    except Exception:
        first.close()
        raise
    make_copy = partial(make_in_worker, settings, image_size, factory, os.getpid())
    return RealEnv(first if batched else _vectorise(first, make_copy, num_envs, settings), spaces)


def _vectorise(first: gym.Env, make_copy: Callable[[], gym.Env], count: int, settings: EnvConfig) -> VectorEnv:
    if settings.parallel and count > 1:
        first.close()
        return WorkerEnv(make_copy, count)
    env = SyncVectorEnv([lambda: first, *[make_copy] * (count - 1)], autoreset_mode=AutoresetMode.SAME_STEP)
    if len({id(each.unwrapped) for each in env.envs}) < count:
        raise UserError("The factory returned the same environment twice. Have it make a new one at each call.")
    return env
