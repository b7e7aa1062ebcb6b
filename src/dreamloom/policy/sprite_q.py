"""Action values for the features of the world model `screen`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Count, Length, Positive
from dreamloom.core.batched import LATENT, Observation
from dreamloom.core.errors import UserError
from dreamloom.core.spec import Spec
from dreamloom.nn.blocks import mlp, zeroed
from dreamloom.nn.distributions import MultiCategorical
from dreamloom.nn.packing import Packing, used_slots
from dreamloom.nn.screen import LOOK, POSITION
from dreamloom.nn.tracks import (
    HISTORY,
    OFFSET_FEATURES,
    OVERVIEW,
    TRACK_FEATURES,
    VIEW,
    Scene,
    cell_features,
    offset_features,
    track_features,
)

SCENERY = 48  # features


class SpriteEncoder(nn.Module):
    """Sums one network's output over the sprites, each seen from the player, so that their order does not matter."""

    def __init__(self, action_width: int, width: int) -> None:
        super().__init__()
        self.action_width = action_width
        self.sprite = mlp(TRACK_FEATURES + OFFSET_FEATURES, width, 2)
        self.scenery = mlp(4 * (VIEW**2 + math.prod(OVERVIEW)), SCENERY, 1)
        self.size = width + TRACK_FEATURES + SCENERY + HISTORY * action_width

    def forward(self, features: Tensor) -> Tensor:
        scene = Scene.split(features, self.action_width)
        padded = scene.tracks[:, : used_slots(scene.tracks[..., LOOK] > 0)]
        packing = Packing(
            (padded[..., LOOK] > 0) & (torch.arange(padded.shape[1], device=padded.device) != scene.player)
        )
        player, tracks = scene.player_track, packing.take(padded)
        offsets = offset_features((tracks[:, POSITION] - packing.spread(player[:, POSITION])).T.contiguous())
        own, others = track_features(torch.cat([player, tracks]).T.contiguous()).tensor_split([player.shape[0]], 1)
        pooled = packing.sum(self.sprite(torch.cat([others, offsets]).T))
        pooled = 2 * pooled * torch.rsqrt(1 + pooled.square().mean(1, keepdim=True))
        scenery = self.scenery(torch.cat([cell_features(scene.view.T.contiguous()).T, scene.overview], 1))
        return torch.cat([pooled, own.T, scenery, scene.actions], 1)


class SpriteQ(nn.Module):
    """A duelling network (Wang et al., 2016). The policy is a softmax of its advantages, in units of their spread.

    The tracks hold the recent past, so there is no frame stack. `hidden` holds the value and then the advantages.
    """

    reads_latents = True
    unit: Tensor
    gap: Tensor
    pools: Tensor

    def __init__(
        self, spec: Spec, width: Count = 192, depth: Length = 2, sprite_width: Count = 64, temperature: Positive = 0.3
    ) -> None:
        super().__init__()
        if not spec.action.classes:
            raise UserError("policy.target=sprite_q needs discrete actions. Use the recipe 'control'.")
        self.classes, self.temperature = spec.action.classes, temperature
        self.encoder = SpriteEncoder(spec.action.width, sprite_width)
        self.layers = nn.ModuleList(nn.Linear(width if index else self.encoder.size, width) for index in range(depth))
        self.output = zeroed(nn.Linear(width, 1 + spec.action.width))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("gap", torch.ones(()))
        self.register_buffer("pools", torch.zeros(()))

    def initial_state(self, batch: int) -> Tensor:
        return torch.zeros(batch, 0, device=self.unit.device)

    def forward(self, observation: Observation, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.encoder(observation[LATENT])
        for layer in self.layers:
            hidden = F.layer_norm(layer(hidden), (layer.out_features,)).relu_()
        return self.output(hidden).float(), state

    def distribution(self, hidden: Tensor) -> MultiCategorical:
        return MultiCategorical(hidden[..., 1:].detach() / (self.temperature * self.gap), self.classes)

    def value(self, hidden: Tensor) -> Tensor:
        return self.unit * hidden[..., 0]

    def q(self, hidden: Tensor, action: Tensor) -> Tensor:
        """Return the value of the action's features. The advantages have a mean of zero under the policy."""
        probabilities = torch.cat(self.distribution(hidden).log_probs, -1).exp()
        return self.unit * (hidden[..., 0] + (hidden[..., 1:] * (action - probabilities)).sum(-1))

    def adapt(self, hidden: Tensor, outcomes: Tensor) -> None:
        """Follow the spread of the advantages, and the size of `outcomes`, which are short returns.

        They hold no bootstrapped value, so the unit and the values cannot inflate each other.
        """
        self.pools += 1
        weight = self.pools.reciprocal()
        self.gap.lerp_(hidden[:, 1:].var(1, correction=0).mean().sqrt() + 1e-6, weight.clamp(min=0.1))
        self.unit.lerp_(outcomes.square().mean().sqrt() + 1e-2, weight.clamp(min=0.01))
