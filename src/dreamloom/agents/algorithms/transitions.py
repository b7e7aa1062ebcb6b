"""A pool of encoded n-step transitions, from which a round's policy updates sample."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.base import Algorithm
from dreamloom.agents.imagined_env import penalised
from dreamloom.agents.rollout import masked
from dreamloom.config.typed import Samples
from dreamloom.core.interfaces import LATENT, Metrics, State
from dreamloom.data.replay import ReplayBuffer
from dreamloom.training.learner import Objective

SEGMENT_STEPS = 12
NEXT, ALLOWED = "next/", "@allowed"

Transitions = dict[str, Tensor]
"""Rows with an "action", a "reward" and a "discount", the model's state, and the state n steps later under `NEXT`."""


class Segments(NamedTuple):
    """B stretches of T steps."""

    states: State  # [B, T + 1, ...], with the action mask under `ALLOWED` if there is one
    actions: Tensor  # [B, T, A]
    rewards: Tensor  # [B, T]
    continues: Tensor  # [B, T], 1 where the episode goes on and else 0
    counted: Tensor  # [B, T], whether a transition may start here
    hidden: Tensor | None = None  # [B, T + 1, ...], the policy's output where it has acted

    def transitions(self, steps: int, gamma: float) -> Transitions:
        """Return an n-step transition for each counted step. Those near a segment's end are shorter."""
        length = self.rewards.shape[1]
        rewards, discounts = self.rewards.clone(), gamma * self.continues
        for ahead in range(1, min(steps, length)):
            rewards[:, :-ahead] += discounts[:, :-ahead] * self.rewards[:, ahead:]
            discounts[:, :-ahead] *= gamma * self.continues[:, ahead:]
        rows, times = self.counted.nonzero(as_tuple=True)
        later = (times + steps).clamp(max=length)
        found = {"action": self.actions, "reward": rewards, "discount": discounts} | self.states
        found = {name: value[rows, times] for name, value in found.items()}
        return found | {NEXT + name: value[rows, later] for name, value in self.states.items()}


def real_segments(agent: Agent, replay: ReplayBuffer, count: int, steps: int = SEGMENT_STEPS) -> Segments:
    """Sample and encode about `count` stored transitions."""
    model, parts = agent.world_model, []
    length, segments = model.info.context + steps, -(-count // steps)
    at_once = segments if agent.encoder_info.compact_shape else max(replay.spec.fitting(2**20) // (16 * length), 1)
    for start in range(0, segments, at_once):
        batch = replay.sample(
            min(at_once, segments - start), length, observations=bool(agent.spec.mask_key), burn_in=length - steps - 1
        )
        assert batch.counted is not None
        states = model.unroll(batch, steps + 1)
        if (allowed := agent.spec.allowed(batch.observations or {})) is not None:
            states[ALLOWED] = allowed[:, -steps - 1 :]
        ends = (each[:, -steps:] for each in (batch.actions, batch.rewards, (~batch.terminated).float(), batch.counted))
        parts.append((states, *ends))
    all_states, *others = zip(*parts, strict=True)
    return Segments(concatenate(list(all_states)), *map(torch.cat, others))


def imagined_segments(agent: Agent, state: State, steps: int, penalty: float = 0.0) -> Segments:
    """Roll the policy out in the world model, with `penalty` × the uncertainty subtracted from its rewards."""
    imagine, field = penalised(agent.world_model.imagine, penalty), agent.spec.action
    states, results, alive = [state], [], torch.ones_like(features(agent, state)[:, 0], dtype=torch.bool)
    hiddens = [hidden_of(agent.policy, agent.world_model.features(state))]
    for _ in range(steps):
        distribution = agent.policy.distribution(hiddens[-1])
        action = field.features(field.clip(masked(distribution, state.get(ALLOWED)).sample()))
        prediction, state = imagine(state, action)
        if ALLOWED in state and (allowed := agent.allowed(state)) is not None:
            state = state | {ALLOWED: allowed}
        states.append(state)
        hiddens.append(hidden_of(agent.policy, agent.world_model.features(state)))
        continues = torch.rand_like(prediction.termination) >= prediction.termination
        results.append((action, prediction.reward, continues.float(), alive))
        alive = alive & continues
    stacked = {name: torch.stack([each[name] for each in states], 1) for name in state}
    return Segments(stacked, *(torch.stack(list(each), 1) for each in (*zip(*results, strict=True), hiddens)))


def hidden_of(policy: Any, features: Tensor) -> Tensor:
    """Run a policy that has no state of its own on a world model's features."""
    return policy({LATENT: features}, policy.initial_state(len(features)))[0]


def features(agent: Agent, state: State) -> Tensor:
    return agent.world_model.features(state).flatten(1).float()


def state_of(transitions: Transitions, prefix: str = "") -> State:
    """Return the states in which the transitions begin, or with `NEXT` those in which they end."""
    names = (name.removeprefix(NEXT) for name in transitions if name.startswith(NEXT))
    return {name: transitions[prefix + name] for name in names}


def concatenate(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


@dataclass(eq=False)
class Pooled(Algorithm, ABC):
    """The base of algorithms that update the policy on a pool of encoded transitions.

    The pool is part of a checkpoint for as long as it has batches left.

    Args:
        pool_size: The most transitions in a pool, from which the policy's updates sample.
    """

    pool_size: Samples = 16384
    needs_world_model = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._pool: Transitions = {}
        self._batches_left = 0

    def objectives(self) -> list[Objective]:
        return [*super().objectives(), self._policy_objective(self._sample, self._loss)]

    @torch.no_grad()
    def round_metrics(self) -> dict[str, float]:
        imagined = imagined_segments(self._behaviour, self._sample_starts(128), self.config.agent.horizon)
        return {"imagined_return": (imagined.rewards * imagined.counted).sum(1).mean().item()}

    def state_dict(self) -> dict[str, Any]:
        return {"pool": self._pool if self._batches_left else {}, "batches_left": self._batches_left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pool = {name: value.to(self.agent.device) for name, value in state["pool"].items()}
        self._batches_left = state["batches_left"]

    @property
    def _behaviour(self) -> Agent:
        return self.target.with_modules({"policy": self.agent.policy})

    @abstractmethod
    def _sample(self, size: int) -> Transitions: ...

    @abstractmethod
    def _loss(self, batch: Transitions) -> tuple[Tensor, Metrics]: ...
