"""Making the batched real environment that a config names."""

import math
import os
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import torch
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
    config: Config, num_envs: int, seed: int, device: torch.device, factory: Factory | None = None
) -> RealEnv:
    """Make `num_envs` copies of the environment. If `factory` returns a vector environment, its own size is used."""
    settings, image_size = config.env, config.training.image_size
    check_copies(settings, num_envs)
    if factory is None and settings.atari_protocol and (rom := atari.find_rom(settings.id)):
        if settings.kwargs:
            raise UserError(
                "The Atari protocol fixes the game's settings. Drop env.kwargs, or set env.atari_protocol=false."
            )
        env: VectorEnv = atari.AtariGame(rom, num_envs, settings.action_repeat, image_size)
        limit = None
    else:
        first = make_raw(settings, image_size, factory)
        limit = getattr(getattr(first, "spec", None), "max_episode_steps", None)
        limit = limit and math.ceil(limit / settings.action_repeat)
        if is_batched(first):
            if settings.action_repeat > 1 or settings.pixels:
                raise UserError("env.action_repeat and env.pixels need a factory of single environments.")
            env = VectorAdapter(first, settings.autoreset)
        else:
            if settings.autoreset:
                raise UserError("env.autoreset describes a vector environment, and this is a single one. Drop the key.")
            make_copy = partial(make_in_worker, settings, image_size, factory, os.getpid())
            env = _vectorise(wrap(first, settings, image_size), make_copy, num_envs, settings)
    try:
        declared = env.single_observation_space, env.single_action_space
        if isinstance(env, atari.AtariGame) or not mask_width(env.single_action_space):
            return RealEnv(env, Spaces(*declared, settings.keys, limit, settings.read_as), seed, device)
        Spaces(*declared)  # Name a space that cannot be used before Gymnasium fails on it.
        started = env.reset(seed=seed)  # Only a reset shows whether there is an action mask.
        spaces = Spaces(*declared, settings.keys, limit, settings.read_as, info_mask=MASK in started[1])
        for name, part in spaces.parts.items():
            if part.path and part.path[-1] in INFO_KEYS and not (spaces.spec.mask_key or settings.read_as):
                raise misfit_error(f"the observation '{name}' is a {part.space}", env.single_action_space)
        return RealEnv(env, spaces, seed, device, started, repeats=settings.action_repeat > 1)
    except Exception:
        env.close()
        raise


def _vectorise(first: gym.Env, make_copy: Callable[[], gym.Env], count: int, settings: EnvConfig) -> VectorEnv:
    if settings.parallel and count > 1:
        first.close()
        return WorkerEnv(make_copy, count)
    env = SyncVectorEnv([lambda: first, *[make_copy] * (count - 1)], autoreset_mode=AutoresetMode.SAME_STEP)
    if len({id(each.unwrapped) for each in env.envs}) < count:
        raise UserError("The factory returned the same environment twice. Have it make a new one at each call.")
    return env
