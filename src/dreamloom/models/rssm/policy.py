"""DreamerV3's actor and critic. The algorithm `dreamer` trains them."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dreamloom.config.typed import Length, Parts
from dreamloom.core.interfaces import LATENT, Observation
from dreamloom.core.spec import Spec
from dreamloom.models.rssm.layers import normed_mlp
from dreamloom.nn.blocks import zeroed
from dreamloom.nn.heads import ActionHead
from dreamloom.nn.outcomes import TwoHot

UNIMIX, MIN_STD = 0.01, 0.1


class DreamerActorCritic(nn.Module):
    """Two MLPs on the world model's features. The critic predicts a distribution over exponentially spaced bins.

    Args:
        width: The width of the actor and of the critic, by default a third of the features.
        depth: The hidden layers of each.
    """

    reads_latents, trained_by = True, "dreamer"

    def __init__(
        self, spec: Spec, latent_shape: tuple[int, int], width: Length | None = None, depth: Parts = 2
    ) -> None:
        super().__init__()
        features = math.prod(latent_shape)
        width = width or features // 3  # So it follows the world model's size.
        self.head = ActionHead(spec.action, "normal", "state", "none")
        self.bins = TwoHot(octaves=16, per_octave=3, unit=1.0)
        self.actor = nn.Sequential(normed_mlp(features, width, depth), zeroed(nn.Linear(width, self.head.size)))
        self.critic = nn.Sequential(normed_mlp(features, width, depth), zeroed(nn.Linear(width, self.bins.size)))
        self.return_range = nn.Buffer(torch.zeros(()))

    def initial_state(self, batch: int) -> Tensor:
        return torch.zeros(batch, 0, device=self.return_range.device)

    def forward(self, observation: Observation, state: Tensor) -> tuple[Tensor, Tensor]:
        return observation[LATENT].flatten(1), state

    def distribution(self, hidden: Tensor) -> Any:
        """Return categoricals mixed with 1% of a uniform one, or a normal whose std lies between 0.1 and 1."""
        output = self.actor(hidden).float()
        if self.head.classes:
            parts = output.split(list(self.head.classes), -1)
            mixed = [(1 - UNIMIX) * part.softmax(-1) + UNIMIX / part.shape[-1] for part in parts]
            return self.head(torch.cat(mixed, -1).log())
        mean, spread = output.chunk(2, -1)
        return self.head(torch.cat([mean, MIN_STD + (1 - MIN_STD) * (spread + 2).sigmoid()], -1))

    def value(self, hidden: Tensor) -> Tensor:
        return self.bins.mean(self.critic(hidden))
