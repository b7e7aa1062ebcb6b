"""Playing policies in a real environment, and the dynamic benchmark: whole episodes with unclipped rewards."""

import functools
import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.conditions import reads_text, with_text
from dreamloom.config.schema import EvalConfig
from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import Observation
from dreamloom.envs.real import RealEnv
from dreamloom.envs.single import TEXT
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
        if reads_text(agent) and not env.texts:
            _warn_of_missing_text()
        told = with_text(agent, env.texts, env.num_envs) if reads_text(agent) and env.texts else agent
        state, encoded = told.initial_state(env.num_envs), Observation()

        def act(observation: Observation, first: Tensor) -> Tensor:
            nonlocal state, encoded
            observation = {key: to_device(value, agent.device) for key, value in observation.items()}
            if env.running.all():
                encoded = agent.encode(observation)
            else:  # Encode only the running episodes, since one may last a hundred times as long as the others.
                rows = torch.from_numpy(env.running).nonzero()[:, 0].to(agent.device)
                running = agent.encode({key: value[rows] for key, value in observation.items()})
                encoded = {key: value.index_copy_(0, rows, running[key]) for key, value in encoded.items()}
            action, state = agent.act(encoded, told.reset(state, first), deterministic)
            return action

        return act

    return player


@functools.cache
def _warn_of_missing_text() -> None:
    logger.warning("The policy follows instructions, and gets none. Have reset() return one as info['%s'].", TEXT)


class Outcomes(NamedTuple):
    """One entry for each episode."""

    returns: Tensor
    cut: Tensor  # at the limit of steps
    successes: Tensor  # at the last step; NaN if the environment has not reported any


def first_returns(
    env: RealEnv, player: Player, limit: int, seed: int = 0, report: Callable[[int, int], None] | None = None
) -> Outcomes:
    """Return the outcome of each row's first episode.

    Later episodes do not count, since taking the first to finish would favour short ones. After each step, `report`
    gets the numbers of steps and of episodes that have ended.
    """
    returns, successes = torch.zeros(env.num_envs, dtype=torch.float64), torch.full([env.num_envs], math.nan)
    observation, policy = env.reset(seed), player(env)
    first = torch.zeros(env.num_envs, dtype=torch.bool)  # A new policy needs no reset.
    for number in range(limit):
        step, running = env.step(policy(observation, first)), torch.from_numpy(env.running)
        observation, first = step.observation, step.first
        returns += step.reward * running
        successes = successes if step.success is None else step.success.float().where(running, successes)
        env.running &= ~step.done.numpy()
        if not env.running.any():
            break
        if report:
            report(number + 1, env.num_envs - int(env.running.sum()))
    return Outcomes(returns, torch.tensor(env.running), successes)


@dataclass
class EpisodeBenchmark:
    """Plays the agent and, except on real hardware, a random policy and a no-op policy from the same seeds."""

    open_env: Callable[[int], AbstractContextManager[RealEnv]]  # from the number of copies
    agent: Player
    config: EvalConfig
    seed: int
    human: float | None = None  # the published human score, where there is one
    kind: ClassVar[Literal["static", "dynamic"]] = "dynamic"

    def __post_init__(self) -> None:
        self._logged, self._hardware = time.monotonic(), False

    def run(self) -> Scores:
        config = self.config
        played = {"": (own := self.play("agent", self.agent, config.episodes))}
        if cut := int(own.cut.sum()):
            logger.warning("%d evaluation episode(s) were cut at eval.max_episode_steps.", cut)
        if not self._hardware:
            played["random_"] = self.play("random policy", random_player, config.random_episodes or len(own.returns))
            played["noop_"] = self.play("no-op policy", noop_player, min(config.episodes, config.noop_episodes))
        scores: Scores = {"return_std": own.returns.std(correction=0).item(), "episodes": len(own.returns)}
        tells_success = not all(each.successes.isnan().all() for each in played.values())
        for prefix, (returns, _, successes) in played.items():
            scores |= {f"{prefix}return_mean": returns.mean().item(), f"{prefix}returns": returns.tolist()}
            if tells_success:
                flags = (successes > 0).tolist()
                scores |= {f"{prefix}success_rate": sum(flags) / len(flags), f"{prefix}successes": flags}
        whole_games = not cut or config.max_episode_steps >= EvalConfig.max_episode_steps
        return scores | ({"human_return_mean": self.human} if self.human is not None and whole_games else {})

    def play(self, name: str, player: Player, episodes: int) -> Outcomes:
        """Play in waves. The environment stays open for as long as the next wave needs all its copies."""

        def report(steps: int, ended: int) -> None:
            if time.monotonic() - self._logged >= QUIET_SECONDS:
                logger.info("  evaluating the %s · %d/%d episodes · step %d", name, played + ended, episodes, steps)
                self._logged = time.monotonic()

        waves, played, env = list[Outcomes](), 0, None
        started, limit = time.monotonic(), self.config.max_seconds or math.inf
        with ExitStack() as stack:
            while played < episodes:
                if env and (time.monotonic() - started) * min(played + env.num_envs, episodes) / played > limit:
                    break
                if env is None or env.num_envs > episodes - played:
                    stack.close()
                    env = stack.enter_context(self.open_env(min(PARALLEL_EPISODES, episodes - played)))
                waves.append(first_returns(env, player, self.config.max_episode_steps, self.seed + played, report))
                played, self._hardware = played + env.num_envs, env.hardware
        return Outcomes(*(torch.cat(each)[:episodes] for each in zip(*waves, strict=True)))
