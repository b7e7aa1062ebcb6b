"""A policy on a world model's features, behind the interface of a policy on latents."""

from typing import Any

import torch
from torch import Tensor, nn

from dreamloom.core.batched import LATENT, Observation
from dreamloom.core.interfaces import WorldModel
from dreamloom.core.spec import Field


class ObservingPolicy(nn.Module):
    """Carries the model's state in its own, which starts at zero. It assumes that its likeliest action was taken."""

    reads_latents = True

    def __init__(self, policy: Any, model: WorldModel, action: Field) -> None:
        super().__init__()
        self.policy, self.action = policy, action
        self.distribution, self.value, self.adapt = policy.distribution, policy.value, policy.adapt
        self._observe, self._features = model.observe, model.features
        self._shapes = {name: value.shape[1:] for name, value in model.initial_state(1, {}).items()}
        self._sizes = [action.width, *(shape.numel() for shape in self._shapes.values())]

    def initial_state(self, batch: int) -> Tensor:
        return self.policy.initial_state(batch).new_zeros(batch, sum(self._sizes))

    def forward(self, observation: Observation, state: Tensor) -> tuple[Tensor, Tensor]:
        previous, *parts = state.split(self._sizes, 1)
        known = {
            name: part.unflatten(1, shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
        known = self._observe(known, observation, previous)
        hidden = self.policy({LATENT: self._features(known)}, self.policy.initial_state(len(state)))[0]
        action = self.action.features(self.distribution(hidden).mode).detach()
        return hidden, torch.cat([action, *(known[name].flatten(1) for name in self._shapes)], 1)
