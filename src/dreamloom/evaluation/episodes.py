"""The dynamic benchmark: whole episodes with unclipped rewards."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from dreamloom.core.batched import Actor, Observation, Step
from dreamloom.core.schema import EvalConfig
from dreamloom.envs.real import RealEnv
from dreamloom.evaluation.evaluator import Scores

logger = logging.getLogger(__name__)

PARALLEL_EPISODES = 16

Player = Callable[[RealEnv], Iterator[Step]]
"""Resets an environment and plays in it for ever."""


def random_player(env: RealEnv) -> Iterator[Step]:
    env.reset()
    while True:
        yield env.step(env.spaces.spec.action.random(env.num_envs))


def idle_player(env: RealEnv) -> Iterator[Step]:
    """Does nothing: the action nearest to zero, which on Atari is NOOP."""
    codec = env.spaces.action
    action = torch.from_numpy(codec.encode(codec.nearest_to_zero(env.num_envs)))
    env.reset()
    while True:
        yield env.step(action)


def actor_player(make_actor: Callable[[], Actor], see: Callable[[Observation], Observation]) -> Player:
    def play(env: RealEnv) -> Iterator[Step]:
        actor, (frames, mask) = make_actor(), env.reset()
        observation, first = {key: value[:, -1] for key, value in frames.items()}, mask[:, -1]
        while True:
            step = env.step(actor(see(observation), first))
            observation, first = step.observation, step.first
            yield step

    return play


def first_returns(steps: Iterator[Step], limit: int) -> tuple[Tensor, int]:
    """The return of each row's first episode, and how many were cut at `limit`.

    Later episodes do not count, since taking the first to finish would favour short ones.
    """
    returns, running = torch.zeros((), dtype=torch.float64), torch.tensor(True)
    for _, step in zip(range(limit), steps, strict=False):
        returns = returns + step.reward.cpu() * running.double()
        running = running & ~step.done.cpu()
        if not running.any():
            break
    return returns, int(running.sum())


@dataclass
class EpisodeBenchmark:
    """The agent and both baselines start from the same seeds."""

    make_env: Callable[[int, int], RealEnv]  # from the number of copies and the first one's seed
    agent: Player
    config: EvalConfig
    seed: int
    kind: ClassVar[Literal["static", "dynamic"]] = "dynamic"

    def run(self) -> Scores:
        returns, cut = self._play(self.agent, self.config.episodes)
        if cut:
            logger.warning("%d evaluation episode(s) were cut at eval.max_episode_steps.", cut)
        idle_episodes = min(self.config.episodes, self.config.noop_episodes)
        return {
            "return_mean": returns.mean().item(),
            "return_std": returns.std(correction=0).item(),
            "episodes": len(returns),
            "returns": returns.tolist(),
            "random_return_mean": self._play(random_player, self.config.episodes)[0].mean().item(),
            "noop_return_mean": self._play(idle_player, idle_episodes)[0].mean().item(),
        }

    def _play(self, player: Player, episodes: int) -> tuple[Tensor, int]:
        returns, cut = torch.zeros(0, dtype=torch.float64), 0
        while (played := len(returns)) < episodes:
            with closing(self.make_env(min(PARALLEL_EPISODES, episodes - played), self.seed + played)) as env:
                wave, unfinished = first_returns(player(env), self.config.max_episode_steps)
            returns, cut = torch.cat([returns, wave]), cut + unfinished
        return returns[:episodes], cut
