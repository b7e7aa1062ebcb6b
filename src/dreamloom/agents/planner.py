"""Model-predictive control with the cross-entropy method (CEM)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dreamloom.config.schema import PlannerConfig
from dreamloom.core.interfaces import Imagine, Observation, State
from dreamloom.core.spec import Field
from dreamloom.nn.distributions import MultiCategorical

INITIAL_STD, MIN_STD = 0.7, 0.05
UNIFORM_SHARE = 0.1  # mixed into the probabilities, so that every discrete action can still be sampled


@dataclass
class Planner:
    """An `Actor` that replans at every step, warm-started from the rest of its last plan.

    A plan [B, T, A] is the mean of the action's features at each step: a continuous action, or probabilities.
    """

    imagine: Imagine
    action: Field
    config: PlannerConfig
    gamma: float
    prior: tuple[Tensor, Tensor] | None = None  # the initial mean and std [A] of continuous actions
    goal: Tensor | None = None  # features to reach; without them the planner maximises reward
    real_mask: Callable[[Observation], Tensor | None] = lambda observation: None
    imagined_mask: Callable[[State], Tensor | None] = lambda state: None
    reads_model_state = True

    def initial_state(self, batch: int) -> State:
        return {"plan": self.initial_plan(batch, torch.device("cpu"))}

    def act(self, features: Observation, model_state: State, state: State, deterministic: bool) -> tuple[Tensor, State]:
        plan = self.plan(model_state, state["plan"], self.goal)
        action = plan[:, 0]
        if self.action.classes:
            action = MultiCategorical(action, self.action.classes).masked(self.real_mask(features)).mode
        return action, {"plan": torch.cat([plan[:, 1:], self.initial_plan(len(plan), plan.device)[:, :1]], 1)}

    def initial_plan(self, batch: int, device: torch.device) -> Tensor:
        """Return the prior's mean, or else uniform probabilities or zero actions."""
        uniform = [1 / count for count in self.action.classes for _ in range(count)] or [0.0] * self.action.width
        step = self.prior[0] if self.prior else torch.tensor(uniform, device=device)
        return step.expand(batch, self.config.horizon, -1)

    @torch.no_grad()
    def plan(self, state: State, plan: Tensor, goal: Tensor | None = None) -> Tensor:
        """Refit `plan` to the best of its samples, `iterations` times."""
        batch, samples = len(plan), self.config.samples
        state = {name: value.repeat_interleave(samples, 0) for name, value in state.items()}
        goal = None if goal is None else goal.expand(batch, -1, -1).repeat_interleave(samples, 0)
        std = self.prior[1].expand_as(plan) if self.prior else torch.full_like(plan, INITIAL_STD)
        for _ in range(self.config.iterations):
            candidates = self._sample(plan, std)
            scores = self._score(state, candidates.flatten(0, 1), goal).view(batch, samples)
            best = scores.topk(min(self.config.elites, samples), 1).indices
            elites = candidates.take_along_dim(best[..., None, None], 1)
            plan, std = elites.mean(1), elites.std(1, correction=0).clamp(min=MIN_STD)
        return plan

    def _sample(self, plan: Tensor, std: Tensor) -> Tensor:
        mean = plan[:, None].expand(-1, self.config.samples, -1, -1)
        if not self.action.classes:
            return self.action.clip(mean + std[:, None] * torch.randn_like(mean))
        probabilities = mean.lerp(self.initial_plan(1, plan.device), UNIFORM_SHARE)
        return self.action.features(MultiCategorical(probabilities.log(), self.action.classes).sample())

    def _score(self, state: State, candidates: Tensor, goal: Tensor | None) -> Tensor:
        """Return the discounted return, or minus the distance to the goal summed over the steps.

        An action that the mask forbids is replaced, in `candidates`, by a random allowed one.
        """
        total, weight = candidates.new_zeros(len(candidates)), candidates.new_ones(len(candidates))
        distance = torch.zeros_like(total)
        for action in candidates.unbind(1):
            if (allowed := self.imagined_mask(state)) is not None:
                preference = MultiCategorical(2 * action + torch.rand_like(action), self.action.classes)
                action.copy_(self.action.features(preference.masked(allowed).mode))
            prediction, state = self.imagine(state, action)
            if goal is None:
                total += weight * prediction.reward
                weight = weight * self.gamma * (1 - prediction.termination)
            else:
                # After a termination the distance stays at its last value.
                distance = distance.lerp((prediction.latent - goal).flatten(1).norm(dim=1), weight)
                total -= distance
                weight = weight * (1 - prediction.termination)
        return total
