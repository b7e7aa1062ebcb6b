"""An actor-critic for the features of the world model `screen`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Count, Length
from dreamloom.core.batched import LATENT, Observation
from dreamloom.core.spec import Spec
from dreamloom.nn.blocks import mlp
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
from dreamloom.policy.actor_critic import ActorCritic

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


class SpriteActorCritic(ActorCritic):
    """The tracks hold the recent past, so there is no frame stack."""

    def __init__(self, spec: Spec, width: Count = 256, depth: Length = 2, sprite_width: Count = 96) -> None:
        encoder = SpriteEncoder(spec.action.width, sprite_width)
        super().__init__(spec, (1, encoder.size), frames=1, width=width, depth=depth)
        self.encoder, self.inputs = encoder, None  # type: ignore[assignment]

    def forward(self, observation: Observation, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder(observation[LATENT]).float(), state
