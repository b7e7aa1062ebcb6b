"""An actor-critic for the features of the world model `screen`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Count, Length
from dreamloom.core.batched import LATENT, Observation
from dreamloom.core.spec import Spec
from dreamloom.models.screen.latent import LOOK, POSITION, SHAPE
from dreamloom.models.screen.packing import Packing, used_slots
from dreamloom.models.screen.tracks import (
    EDGE_FEATURES,
    HISTORY,
    OFFSET_FEATURES,
    OVERVIEW,
    TRACK_FEATURES,
    VIEW,
    Scene,
    cell_features,
    edge_features,
    offset_features,
    track_features,
)
from dreamloom.nn.blocks import mlp, snapshot, zeroed
from dreamloom.nn.heads import ActionHead

SCENERY = 48  # features


class SpriteEncoder(nn.Module):
    """Sums one network's output over the sprites, each seen from the player, so that their order does not matter."""

    def __init__(self, action_width: int, width: int) -> None:
        super().__init__()
        self.action_width = action_width
        self.other = nn.Linear(TRACK_FEATURES + OFFSET_FEATURES + EDGE_FEATURES, width)
        self.own, self.pair = nn.Linear(TRACK_FEATURES, width, bias=False), nn.Linear(width, width)
        self.scenery = mlp(4 * (VIEW**2 + math.prod(OVERVIEW)), SCENERY, 1)
        self.size = width + TRACK_FEATURES + SCENERY + HISTORY * action_width

    def forward(self, features: Tensor) -> Tensor:
        scene = Scene.split(features, self.action_width)
        padded = scene.tracks[:, : used_slots(scene.tracks[..., LOOK] > 0)]
        slots = torch.arange(padded.shape[1], device=padded.device)
        packing = Packing((padded[..., LOOK] > 0) & (slots != scene.player))
        player, tracks = scene.player_track, packing.take(padded).T.contiguous()
        origins, own = packing.spread(player[:, : SHAPE.stop]).T.contiguous(), track_features(player.T.contiguous()).T
        inputs = [
            track_features(tracks),
            offset_features(tracks[POSITION] - origins[POSITION]),
            edge_features(origins, tracks),
        ]
        pairs = _normalised(self.other(torch.cat(inputs).T) + packing.spread(self.own(own))).relu_()
        pooled = _normalised(packing.sum(self.pair(pairs).relu_()))
        scenery = self.scenery(torch.cat([cell_features(scene.view.T.contiguous()).T, scene.overview], 1))
        return torch.cat([pooled, own, scenery, scene.actions], 1)


class SpriteActorCritic(nn.Module):
    """`hidden` is the value and then the head's input. Tracks hold the recent past, so there is no state."""

    reads_latents, latent_format = True, "screen"

    def __init__(self, spec: Spec, width: Count = 192, depth: Length = 2, sprite_width: Count = 64) -> None:
        super().__init__()
        self.encoder = SpriteEncoder(spec.action.width, sprite_width)
        self.head = ActionHead(spec.action, "tanh_normal", "state", None)
        self.layers = nn.ModuleList(nn.Linear(width if index else self.encoder.size, width) for index in range(depth))
        self.output = zeroed(nn.Linear(width, 1 + self.head.size))
        self.unit = nn.Buffer(torch.ones(()))
        self.count = nn.Buffer(torch.zeros(()))

    def initial_state(self, batch: int) -> Tensor:
        return torch.zeros(batch, 0, device=self.unit.device)

    def forward(self, observation: Observation, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.encoder(observation[LATENT])
        for layer in self.layers:
            hidden = _normalised(layer(hidden)).relu_()
        return self.output(hidden).float(), state

    def distribution(self, hidden: Tensor) -> Any:
        return self.head(hidden[..., 1:])

    def value(self, hidden: Tensor) -> Tensor:
        return snapshot(self.unit) * hidden[..., 0]

    def adapt(self, hidden: Tensor, returns: Tensor | None) -> Tensor:
        """Move the values' unit toward the size of `returns`, and return it."""
        if returns is not None:
            self.count.add_(1)
            self.unit.lerp_(returns.square().mean().sqrt() + 1e-2, self.count.reciprocal().clamp(min=0.01))
        return self.unit


def _normalised(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[1:])
