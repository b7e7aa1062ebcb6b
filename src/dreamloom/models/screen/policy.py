"""An actor-critic for the features of the world model `screen`."""

from typing import Any

import torch
from torch import Tensor, nn

from dreamloom.config.typed import Length, Parts
from dreamloom.core.interfaces import LATENT, Observation
from dreamloom.core.spec import Spec
from dreamloom.models.screen import embed
from dreamloom.models.screen.latent import POSITION, SHAPE
from dreamloom.models.screen.packing import Packing, occupied, used_slots
from dreamloom.models.screen.tracks import HISTORY, ScreenFeatures
from dreamloom.nn.blocks import mlp, normalised, snapshot, zeroed
from dreamloom.nn.heads import ActionHead

SCENERY_WIDTH = 48


class SpriteEncoder(nn.Module):
    """Sums one network's output over the sprites, each seen from the player, so that their order does not matter."""

    def __init__(self, action_width: int, width: int) -> None:
        super().__init__()
        self.action_width = action_width
        self.other = nn.Linear(embed.TRACK_SIZE + embed.OFFSET_SIZE + embed.EDGE_SIZE, width)
        self.own, self.pair = nn.Linear(embed.TRACK_SIZE, width, bias=False), nn.Linear(width, width)
        self.scenery = mlp(embed.SCENERY_SIZE, SCENERY_WIDTH, 1)
        self.size = width + embed.TRACK_SIZE + SCENERY_WIDTH + HISTORY * action_width

    def forward(self, features: Tensor) -> Tensor:
        screen = ScreenFeatures.split(features, self.action_width)
        padded = screen.tracks[:, : used_slots(occupied(screen.tracks))]
        slots = torch.arange(padded.shape[1], device=padded.device)
        packing = Packing(occupied(padded) & (slots != screen.player))
        player, tracks = screen.player_track, packing.take(padded).T.contiguous()
        origins, own = packing.spread(player[:, : SHAPE.stop]).T.contiguous(), embed.track(player.T.contiguous()).T
        offsets = embed.offset(tracks[POSITION] - origins[POSITION])
        inputs = torch.cat([embed.track(tracks), offsets, embed.edges(origins, tracks)])
        pairs = normalised(self.other(inputs.T) + packing.spread(self.own(own))).relu_()
        pooled = normalised(packing.sum(self.pair(pairs).relu_()))
        return torch.cat([pooled, own, self.scenery(embed.scenery(screen.view, screen.overview)), screen.actions], 1)


class SpriteActorCritic(nn.Module):
    """One MLP outputs the value and the action head's input. It has no state, since tracks hold the recent past.

    Args:
        width: The width of the trunk that the actor and the critic share.
        depth: Its hidden layers.
        sprite_width: The width of the network that reads each sprite.
    """

    reads_latents, latent_format = True, "screen"

    def __init__(self, spec: Spec, width: Length = 192, depth: Parts = 2, sprite_width: Length = 64) -> None:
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
            hidden = normalised(layer(hidden)).relu_()
        return self.output(hidden).float(), state

    def distribution(self, hidden: Tensor) -> Any:
        return self.head(hidden[..., 1:])

    def value(self, hidden: Tensor) -> Tensor:
        return snapshot(self.unit) * hidden[..., 0]

    def adapt(self, hidden: Tensor, returns: Tensor | None) -> Tensor:
        """Update the values' unit, which is the running root mean square of `returns`, and return it."""
        if returns is not None:
            self.count.add_(1)
            self.unit.lerp_(returns.square().mean().sqrt() + 1e-2, self.count.reciprocal().clamp(min=0.01))
        return self.unit
