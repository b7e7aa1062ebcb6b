"""The base of algorithms that update the policy on a pool of encoded transitions."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.base import Algorithm
from dreamloom.agents.algorithms.transitions import Transitions, imagined_segments
from dreamloom.core.batched import Metrics
from dreamloom.core.interfaces import State
from dreamloom.training.learner import Objective


class Pooled(Algorithm, ABC):
    """The pool is part of a checkpoint for as long as it has batches left."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pool: Transitions = {}
        self._batches_left = 0

    def objectives(self) -> list[Objective]:
        updates = self.config.agent.policy_updates
        policy = Objective("policy", self.agent.policy, self._sample, self._loss, updates, shardable=False)
        return [*super().objectives(), policy]

    @torch.no_grad()
    def round_metrics(self) -> dict[str, float]:
        imagined = imagined_segments(self._behaviour, self._starts(128), self.config.agent.horizon)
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
    def _starts(self, size: int) -> State:
        """Return the world model's states at about `size` stored frames."""

    @abstractmethod
    def _sample(self, size: int) -> Transitions: ...

    @abstractmethod
    def _loss(self, batch: Transitions) -> tuple[Tensor, Metrics]: ...
