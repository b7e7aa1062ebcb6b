"""Finding the player: the sprite whose next step depends the most on the actions."""

import torch
from torch import Tensor, nn

from dreamloom.models.screen.latent import LOOK, LOOKS, POSITION, SHAPE
from dreamloom.models.screen.packing import Packing, used_slots
from dreamloom.models.screen.tracks import HIDDEN, LAST_LOOK, LOOK_FEATURES, look_features
from dreamloom.nn.blocks import mlp, zeroed

WIDTH, GAIN = 24, 4.0


class PlayerFinder(nn.Module):
    """Scores each track by its look and place. The world model's sensitivity to actions is the target."""

    def __init__(self) -> None:
        super().__init__()
        self.by_look = nn.Parameter(torch.zeros(LOOKS))
        self.network = nn.Sequential(mlp(LOOK_FEATURES + 3, WIDTH, 1), zeroed(nn.Linear(WIDTH, 1, bias=False)))

    @torch.no_grad()
    def forward(self, tracks: Tensor) -> Tensor:
        """Return the player's slot, [B, 1]."""
        return self._scores(tracks[:, : used_slots(tracks[..., LOOK] > 0)]).argmax(1, keepdim=True).float()

    def loss(self, tracks: Tensor, control: Tensor) -> Tensor:
        """`control` [B, K] is how much the actions matter to each of the first K tracks."""
        shares = control / (control.sum(1, keepdim=True) + control.sum(1).mean() + 1e-8)
        return -(shares * self._scores(tracks[:, : control.shape[1]]).log_softmax(1)).sum(1).mean()

    def _scores(self, padded: Tensor) -> Tensor:
        packing = Packing(padded[..., LOOK] > 0)
        tracks = packing.take(padded).T.contiguous()
        inputs = torch.cat([look_features(tracks[SHAPE]), tracks[POSITION] / 32 - 3, tracks[HIDDEN, None]])
        looks = self.by_look[tracks[LOOK].long()] + self.by_look[tracks[LAST_LOOK].long()]
        return packing.put(GAIN * (self.network(inputs.T).float() + looks[:, None]), -1e4)[..., 0]
