"""Playing policies in a real environment, and the dynamic benchmark: whole episodes with unclipped rewards."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.config.schema import EvalConfig
from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import Observation
from dreamloom.envs.real import RealEnv
from dreamloom.training.run import QUIET_SECONDS, Scores

logger = logging.getLogger(__name__)

PARALLEL_EPISODES = 16

Policy = Callable[[Observation, Tensor], Tensor]
"""Returns the actions for observations, given the rows in which an episode begins."""
Player = Callable[[RealEnv], Policy]


def random_player(env: RealEnv) -> Policy:
    spec = env.spaces.spec
    return lambda observation, first: spec.action.random(env.num_envs, spec.allowed(observation))


def noop_player(env: RealEnv) -> Policy:
    """Take the action nearest to zero, which on Atari is NOOP. Where a mask forbids it, take the first allowed one."""
    codec, spec = env.spaces.action, env.spaces.spec
    action = torch.from_numpy(codec.encode(codec.nearest_to_zero(env.num_envs)))

    def act(observation: Observation, first: Tensor) -> Tensor:
        allowed = spec.allowed(observation)
        return action if allowed is None else spec.action.argmax(2 * allowed + spec.action.features(action))

    return act


def agent_player(agent: Agent, deterministic: bool) -> Player:
    def player(env: RealEnv) -> Policy:
        state, encoded = agent.initial_state(env.num_envs), Observation()

        def act(observation: Observation, first: Tensor) -> Tensor:
            nonlocal state, encoded
            observation = {key: to_device(value, agent.device) for key, value in observation.items()}
            if env.running.all():
                encoded = agent.encode(observation)
            else:  # Encode only the running episodes, since one may last a hundred times as long as the others.
                rows = torch.from_numpy(env.running).nonzero()[:, 0].to(agent.device)
                running = agent.encode({key: value[rows] for key, value in observation.items()})
                encoded = {key: value.index_copy_(0, rows, running[key]) for key, value in encoded.items()}
            action, state = agent.act(encoded, agent.reset(state, first), deterministic)
            return action

        return act

    return player


def first_returns(
    env: RealEnv, player: Player, limit: int, seed: int = 0, report: Callable[[int, int], None] | None = None
) -> tuple[Tensor, int]:
    """Return each row's first episode return, and how many episodes were cut at `limit`.

    Later episodes do not count, since taking the first to finish would favour short ones. After each step, `report`
    gets the numbers of steps and of episodes that have ended.
    """
    returns = torch.zeros(env.num_envs, dtype=torch.float64)
    policy, observation = player(env), env.reset(seed)
    first = torch.zeros(env.num_envs, dtype=torch.bool)  # A new policy needs no reset.
    for number in range(limit):
        step = env.step(policy(observation, first))
        observation, first = step.observation, step.first
        returns += step.reward * torch.from_numpy(env.running)
        env.running &= ~step.done.numpy()
        if not env.running.any():
            break
        if report:
            report(number + 1, env.num_envs - int(env.running.sum()))
    return returns, int(env.running.sum())


@dataclass
class EpisodeBenchmark:
    """Plays the agent, a random policy and a no-op policy from the same seeds."""

    make_env: Callable[[int], RealEnv]  # from the number of copies
    agent: Player
    config: EvalConfig
    seed: int
    human: float | None = None  # the published human score, where there is one
    kind: ClassVar[Literal["static", "dynamic"]] = "dynamic"

    def __post_init__(self) -> None:
        self._logged = time.monotonic()

    def run(self) -> Scores:
        returns, cut = self.play("agent", self.agent, self.config.episodes)
        if cut:
            logger.warning("%d evaluation episode(s) were cut at eval.max_episode_steps.", cut)
        random = self.play("random policy", random_player, self.config.random_episodes or len(returns))[0]
        noop = self.play("no-op policy", noop_player, min(self.config.episodes, self.config.noop_episodes))[0]
        whole_games = not cut or self.config.max_episode_steps >= EvalConfig.max_episode_steps
        return {
            "return_mean": returns.mean().item(),
            "return_std": returns.std(correction=0).item(),
            "episodes": len(returns),
            "returns": returns.tolist(),
            "random_return_mean": random.mean().item(),
            "random_returns": random.tolist(),
            "noop_return_mean": noop.mean().item(),
            "noop_returns": noop.tolist(),
        } | ({"human_return_mean": self.human} if self.human is not None and whole_games else {})

    def play(self, name: str, player: Player, episodes: int) -> tuple[Tensor, int]:
        """Return the returns, and how many episodes were cut."""

        def report(steps: int, ended: int) -> None:
            if time.monotonic() - self._logged >= QUIET_SECONDS:
                logger.info("  evaluating the %s · %d/%d episodes · step %d", name, played + ended, episodes, steps)
                self._logged = time.monotonic()

        returns, cut = torch.zeros(0, dtype=torch.float64), 0
        started, limit = time.monotonic(), self.config.max_seconds or math.inf
        while (played := len(returns)) < episodes:
            if played and (time.monotonic() - started) * min(played + PARALLEL_EPISODES, episodes) / played > limit:
                break
            with closing(self.make_env(min(PARALLEL_EPISODES, episodes - played))) as env:
                wave, unfinished = first_returns(env, player, self.config.max_episode_steps, self.seed + played, report)
            returns, cut = torch.cat([returns, wave]), cut + unfinished
        return returns[:episodes], cut
