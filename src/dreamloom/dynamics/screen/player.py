"""Finding the player: the sprite whose changes tell the most about the action (Choi et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.batched import Metrics
from dreamloom.nn.blocks import masked_mean, mlp
from dreamloom.nn.packing import Packing, used_slots
from dreamloom.nn.screen import LOOK, LOOKS, POSITION, SHAPE
from dreamloom.nn.tracks import HIDDEN, LAST_LOOK, LAST_MOVE, LOOK_FEATURES, look_features

ZONE = 32  # pixels
WIDTH, GAIN = 32, 10.0


class PlayerFinder(nn.Module):
    """An inverse model guesses the action from each sprite alone. A score by look and zone learns whose guess is best."""

    def __init__(self, height: int, width: int, action_width: int) -> None:
        super().__init__()
        self.columns = width // ZONE + 1
        self.by_look = nn.Parameter(torch.zeros(LOOKS))
        self.by_zone = nn.Parameter(torch.zeros((height // ZONE + 1) * self.columns))
        self.inverse = nn.Sequential(mlp(2 * LOOK_FEATURES + 4, WIDTH, 1), nn.Linear(WIDTH, action_width))

    @torch.no_grad()
    def forward(self, tracks: Tensor) -> Tensor:
        """Return the player's slot, [B, 1]."""
        tracks = tracks[:, : used_slots(tracks[..., LOOK] > 0)]
        return self._scores(tracks).where(tracks[..., LOOK] > 0, -1e4).argmax(1, keepdim=True).float()

    def loss(self, tracks: Tensor, matched: Tensor, actions: Tensor) -> Metrics:
        packing = Packing((matched[..., LOOK] > 0) & (tracks[..., HIDDEN] == 0))
        rows = packing.take(tracks)
        before, after = rows.T.contiguous(), packing.take(matched).T.contiguous()
        look, moves = look_features(before[SHAPE]), torch.cat([before[LAST_MOVE], after[POSITION] - before[POSITION]])
        inputs = torch.cat([look, 2 * (look_features(after[SHAPE]) - look), (moves / 2).clamp(-3, 3)])
        errors = (self.inverse(inputs.T).float() - packing.spread(actions)).square().sum(1)
        total, count = packing.spread(packing.sum(F.pad(errors.detach()[:, None], (0, 1), value=1.0))).unbind(1)
        advantage = GAIN * (total / count.clamp(min=1) - errors.detach())
        return {
            "inverse": masked_mean(errors, packing.valid),
            "player": masked_mean((self._scores(rows) - advantage).square(), packing.valid & (count > 1)) / GAIN**2,
        }

    def _scores(self, tracks: Tensor) -> Tensor:
        y, x = (tracks[..., POSITION] / ZONE).floor().long().unbind(-1)
        looks = self.by_look[tracks[..., LOOK].long()] + self.by_look[tracks[..., LAST_LOOK].long()]
        return looks + self.by_zone[y * self.columns + x]
