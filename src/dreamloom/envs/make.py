"""Making the real environment that a config names."""

from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from dreamloom.core.errors import UserError, suggest
from dreamloom.core.schema import Config
from dreamloom.core.targets import import_user_module
from dreamloom.envs import atari
from dreamloom.envs.real import RealEnv
from dreamloom.envs.spaces import Spaces


class ActionRepeat(gym.Wrapper):
    """Holds each action for several steps and sums their rewards."""

    def __init__(self, env: gym.Env, times: int) -> None:
        super().__init__(env)
        self.times = times

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


def make_real_env(config: Config, num_envs: int, seed: int, device: torch.device) -> RealEnv:
    env: VectorEnv
    if config.env.atari_protocol and (rom := atari.find_rom(config.env.id)):
        env = atari.AtariGame(rom, num_envs, config.env.action_repeat, config.training.image_size)
    else:
        env = SyncVectorEnv([lambda: _make_one(config)] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
    return RealEnv(env, Spaces(env.single_observation_space, env.single_action_space), seed, device)


def _make_one(config: Config) -> gym.Env:
    module, _, name = config.env.id.rpartition(":")
    if module:
        import_user_module(module, "env.id")
    try:
        env = gym.make(name, disable_env_checker=True)
    except gym.error.UnregisteredEnv:
        games = atari.games() if config.env.atari_protocol else {}
        advice = suggest(atari.game_name(name), games) or suggest(name, gym.registry)
        raise UserError(
            f"env.id '{config.env.id}' is not a known game or Gymnasium id."
            + (advice or " For your own environment, name the module that registers it: my_package:MyEnv-v0.")
        ) from None
    except gym.error.Error as error:
        raise UserError(f"env.id '{config.env.id}' cannot be made: {error}") from error
    return ActionRepeat(env, config.env.action_repeat)
