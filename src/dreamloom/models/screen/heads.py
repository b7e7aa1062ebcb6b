"""The output layers for sprites: the next prototype and move, the changes to nearby cells, and which is the player."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.models.screen import embed
from dreamloom.models.screen.latent import BASE, POSITION, PROTOTYPE, PROTOTYPES, SHAPE, pack, unpack
from dreamloom.models.screen.packing import Packing, occupied, used_slots
from dreamloom.models.screen.tracks import HIDDEN, LAST_PROTOTYPE
from dreamloom.nn.blocks import mlp, zeroed

REACH = 24  # the largest move, in pixels
MOVES = 2 * REACH + 1
KEY = 32
HINTS = 3  # moves that get a learned bonus: the last one, its opposite and the one before
NEAR = 3  # cells along each side of the scenery that a sprite reads and changes
PLAYER_WIDTH, PLAYER_GAIN = 24, 4.0


def _scores(layer: nn.Linear, hidden: Tensor) -> Tensor:
    """Apply a layer to [M, C], and give the result with the batch last."""
    return torch.addmm(layer.bias[:, None], layer.weight, hidden.T).float()


class PrototypeHead(nn.Module):
    """Scores each prototype by a learned key, with a bonus for keeping the present one."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, KEY + 1)

    def forward(self, hidden: Tensor, keys: Tensor, bias: Tensor, own: Tensor) -> Tensor:
        """Return logits [PROTOTYPES, M], or for as many prototypes as there are `keys`."""
        query = _scores(self.query, hidden)
        return torch.addmm(bias[:, None], keys, query[1:]).float().scatter_add(0, own[None], 3 + 4 * query[:1])


class MoveHead(nn.Module):
    """Predicts a move as a class of whole pixels, since regression averages a bounce with a miss."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.looks = zeroed(nn.Embedding(PROTOTYPES, width))
        self.output = nn.Linear(width, 2 * (MOVES + HINTS))

    def forward(self, hidden: Tensor, prototype: Tensor, hints: Tensor | None = None) -> Tensor:
        """Return logits [MOVES, 2, M] given the new prototype. `hints` are [HINTS, 2, M], in pixels."""
        scores = _scores(self.output, F.silu(hidden + self.looks(prototype))).unflatten(0, (-1, 2))
        return scores[:MOVES] if hints is None else scores[:MOVES].scatter_add(0, move_class(hints), 4 * scores[MOVES:])


def move_class(pixels: Tensor) -> Tensor:
    return pixels.long().clamp(-REACH, REACH) + REACH


class CellHead(nn.Module):
    """Predicts whether each cell near a sprite changes, and by how much, so that an eaten pellet leaves the map.

    `near` [M, side²] holds flat indices into the batch's cells, and `events` [M, width] what happened there.
    """

    def __init__(self, width: int, side: int) -> None:
        super().__init__()
        self.changes, self.amounts = nn.Linear(width, side**2), nn.Linear(width, 4 * side**2)
        nn.init.constant_(self.changes.bias, -3)

    def forward(self, events: Tensor, near: Tensor, valid: Tensor, before: Tensor, cells: Tensor) -> Tensor:
        """Return `cells`, where each cell that likely changes is its value in `before` plus the predicted amount."""
        changed = (self.changes(events) > 0) & valid[:, None]
        writers, flat = Packing(changed.any(1)[None]), F.pad(cells.flatten(), (0, 1))
        events, near, changed = (writers.take(each[None]) for each in (events, near, changed))
        words = pack((unpack(before.flatten()[near]) + 8 * self._amounts(events)).round().clamp(0, BASE - 1))
        return flat.scatter(0, near.where(changed, flat.shape[0] - 1).flatten(), words.flatten())[:-1].view_as(cells)

    def errors(self, events: Tensor, near: Tensor, before: Tensor, after: Tensor) -> Tensor:
        before, after = before.flatten()[near], after.flatten()[near]
        changed, amounts = (before != after).float(), (unpack(after) - unpack(before)) / 8
        error = F.smooth_l1_loss(self._amounts(events), amounts, reduction="none", beta=0.2).sum(2) * changed
        error = error + F.binary_cross_entropy_with_logits(self.changes(events).float(), changed, reduction="none")
        return error.mean(1)

    def _amounts(self, events: Tensor) -> Tensor:
        return self.amounts(events).float().unflatten(1, (-1, 4))


class PlayerFinder(nn.Module):
    """Finds the player, the track whose next step depends the most on the actions, by its prototype and position."""

    def __init__(self) -> None:
        super().__init__()
        self.by_look = nn.Parameter(torch.zeros(PROTOTYPES))
        self.network = nn.Sequential(
            mlp(embed.SHAPE_SIZE + 3, PLAYER_WIDTH, 1), zeroed(nn.Linear(PLAYER_WIDTH, 1, bias=False))
        )

    @torch.no_grad()
    def forward(self, tracks: Tensor) -> Tensor:
        """Return the player's slot, [B, 1]."""
        return self._scores(tracks[:, : used_slots(occupied(tracks))]).argmax(1, keepdim=True).float()

    def loss(self, tracks: Tensor, sensitivity: Tensor) -> Tensor:
        """Return the cross-entropy with targets proportional to the tracks' `sensitivity` [B, K] to the actions."""
        shares = sensitivity / (sensitivity.sum(1, keepdim=True) + sensitivity.sum(1).mean() + 1e-8)
        return -(shares * self._scores(tracks[:, : sensitivity.shape[1]]).log_softmax(1)).sum(1).mean()

    def _scores(self, padded: Tensor) -> Tensor:
        packing = Packing(occupied(padded))
        tracks = packing.take(padded).T.contiguous()
        inputs = torch.cat([embed.shape(tracks[SHAPE]), tracks[POSITION] / 32 - 3, tracks[HIDDEN, None]])
        prototypes = self.by_look[tracks[PROTOTYPE].long()] + self.by_look[tracks[LAST_PROTOTYPE].long()]
        return packing.put(PLAYER_GAIN * (self.network(inputs.T).float() + prototypes[:, None]), -1e4)[..., 0]
