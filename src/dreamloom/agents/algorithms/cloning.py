"""Behaviour cloning of action chunks, and its improvement in the world model."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.base import Algorithm
from dreamloom.agents.imagined_env import penalised
from dreamloom.agents.policies.flow import FlowPolicy
from dreamloom.config.schema import Config
from dreamloom.config.typed import Count, Fraction, Limit, Natural
from dreamloom.core.devices import to_device
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Metrics, State
from dreamloom.nn.blocks import masked_mean
from dreamloom.training.learner import Objective


class Examples(NamedTuple):
    features: Tensor  # [B, F]
    chunks: Tensor  # [B, chunk, A]
    known: Tensor  # [B, chunk, A]
    returns: Tensor  # [B], of the recorded actions
    rewarded: Tensor  # [B]


@dataclass(eq=False)
class Cloning(Algorithm):
    """Imitates the recorded chunks. Where there are rewards, a critic learns the value of the recorded behaviour.

    From round `agent.improvement_start`, part of each batch imitates the best of several chunks instead, by imagined
    rewards and that value. The candidates are the policy's own samples, so the model is asked only near the data.
    """

    improvement_start: Natural | None = None
    improved_share: Fraction = 0.5
    candidates: Annotated[Count, Limit(1024)] = 8
    needs_rewards = False

    def __post_init__(self) -> None:
        super().__post_init__()
        replay = self.replay
        episodes = range(len(replay.store))
        self._known = np.array([replay.known_actions(number) for number in episodes])
        self._rewarded = np.array([replay.store.metadata(number).get("rewarded", True) for number in episodes])

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        if not config.dataset.is_set or agent.world_model is None:
            raise UserError("agent.algorithm=cloning imitates recordings. Set dataset.data_dir.")
        if not isinstance(agent.policy, FlowPolicy):
            raise UserError("agent.algorithm=cloning needs policy.target=flow. Use the recipe 'clone'.")
        info = agent.world_model.info
        if agent.policy.frames > (kept := 1 if info.feature_shape else info.context):
            raise UserError(f"{config.stage_2.target} keeps {kept} frame(s), so policy.params.frames may be no more.")

    def objectives(self) -> list[Objective]:
        return [*super().objectives(), self._policy_objective(self._sample, self._loss)]

    @torch.no_grad()
    def _sample(self, size: int) -> Examples:
        replay, policy, settings = self.replay, self.target.policy, self.config.agent
        rows, taken = replay.sample_chunks(size, policy.chunk)
        state, episodes = self._state_at(rows[:, 0]), replay.episodes[rows[:, 0]]
        features, chunks = self._features(state), replay.actions_between(rows)
        known, rewarded = (
            to_device(torch.from_numpy(each), replay.device)
            for each in (taken[..., None] & self._known[episodes, None], self._rewarded[episodes])
        )
        if not self._rewarded.any():
            return Examples(features, chunks, known, torch.zeros_like(features[:, 0]), rewarded)
        rewards, discount = replay.discounted_rewards(rows, settings.gamma)
        returns = rewards + discount * policy.value(self._features(self._state_at(rows[:, -1])))
        if self.improved_share and self.improvement_start is not None and self.position.round >= self.improvement_start:
            count = max(round(self.improved_share * size), 1)
            chunks[:count] = self._best_chunks({name: value[:count] for name, value in state.items()}, features[:count])
            known[:count] = known[:count, :1].clone()
        return Examples(features, chunks, known, returns, rewarded)

    def _best_chunks(self, state: State, features: Tensor) -> Tensor:
        """Imagine each state's candidates with the same noise, so that they differ only by their actions."""
        model, policy, settings = self.target.world_model, self.target.policy, self.config.agent
        count, action = self.candidates, self.agent.spec.action
        chunks = policy.generate(features.repeat_interleave(count, 0), noisy=True)
        chunks = action.features(action.argmax(chunks)) if action.classes else chunks
        state = {name: value.repeat_interleave(count, 0) for name, value in state.items()}

        def imagine(state: State, action: Tensor) -> tuple:
            if model.info.noise_shape is None:
                return model.imagine(state, action)
            noise = torch.randn(len(features), *model.info.noise_shape, device=features.device)
            return model.imagine(state, action, noise=noise.repeat_interleave(count, 0))

        step = penalised(imagine, settings.uncertainty_penalty)
        total, discount = torch.zeros_like(chunks[:, 0, 0]), torch.ones_like(chunks[:, 0, 0])
        for each in chunks.unbind(1):
            prediction, state = step(state, each)
            total, discount = total + discount * prediction.reward, discount * settings.gamma
            discount = discount * (1 - prediction.termination)
        best = (total + discount * policy.value(self._features(state))).view(-1, count).argmax(1)
        return chunks.unflatten(0, (-1, count)).take_along_dim(best[:, None, None, None], 1)[:, 0]

    def _loss(self, examples: Examples) -> tuple[Tensor, Metrics]:
        policy = self.agent.policy
        terms = policy.losses(examples.features, examples.chunks, examples.known)
        policy.returns.update(examples.returns)
        error = (policy.value(examples.features) - examples.returns) / policy.returns.std
        terms["value"] = masked_mean(error.square(), examples.rewarded)
        return terms["flow"] + terms["regression"] + terms["value"], terms

    def _state_at(self, rows: np.ndarray) -> State:
        model = self.target.world_model
        return model.start(self.replay.batch_at(rows, model.info.context))

    def _features(self, state: State) -> Tensor:
        return self.target.policy.features(self.target.world_model.history(state))
