"""Tracking sprites from frame to frame.

A *track* is a sprite with its recent past. Observed and imagined steps update it in the same way. The *player* is the
track that the actions seem to control.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.models.screen.latent import CHANNELS, POSITION, PROTOTYPE, SHAPE, unpack
from dreamloom.models.screen.packing import occupied, used_slots

HISTORY = 3  # steps
# A track's row continues its sprite's: the steps since it was visible, its previous prototype, and its last steps.
HIDDEN, LAST_PROTOTYPE, STEPS = CHANNELS, CHANNELS + 1, CHANNELS + 2
STEP = 5  # whether it was visible, its move, and the change of its size
TRACK = STEPS + STEP * HISTORY
LAST_MOVE = slice(STEPS + 1, STEPS + 3)
VIEW = 7  # cells along each side of the scenery around the player
OVERVIEW = (5, 4)  # the grid on which the whole scenery is averaged

MAX_HIDDEN = 3  # steps for which a track outlives its sprite, which may flicker or be covered
MAX_COST = 7.0  # A match costs |Δposition / PIXELS|² + |Δlog₂ size|² + |Δcolour / COLOUR_DIGITS|².
PIXELS, COLOUR_DIGITS = 12, 32


class ScreenFeatures(NamedTuple):
    """The parts of the screen model's features, each with the batch in front."""

    tracks: Tensor  # [slots, TRACK], zero where unused
    player: Tensor  # [1], its slot
    view: Tensor  # [VIEW²], cells as words
    overview: Tensor  # [4 × OVERVIEW], as `embed.cells`
    actions: Tensor  # [HISTORY × A], newest first

    @staticmethod
    def other_sizes(action_width: int) -> list[int]:
        return [1, VIEW**2, 4 * math.prod(OVERVIEW), HISTORY * action_width]

    @classmethod
    def split(cls, features: Tensor, action_width: int) -> "ScreenFeatures":
        sizes = cls.other_sizes(action_width)
        tracks, *others = features.flatten(1).split([features.shape[-1] - sum(sizes), *sizes], 1)
        return cls(tracks.unflatten(1, (-1, TRACK)), *others)

    def join(self) -> Tensor:
        return torch.cat([self.tracks.flatten(1), *self[1:]], 1)[:, None]

    def actions_after(self, action: Tensor) -> Tensor:
        return torch.cat([action, self.actions], 1)[:, : self.actions.shape[1]]

    @property
    def player_track(self) -> Tensor:
        return self.tracks.gather(1, self.player.long()[..., None].expand(-1, -1, TRACK))[:, 0]


def recent_actions(actions: Tensor) -> Tensor:
    """Return `ScreenFeatures.actions` at each of the T frames between which the actions [B, T − 1, A] were taken."""
    padded, frames = F.pad(actions, (0, 0, HISTORY, 0)), actions.shape[1] + 1
    return torch.cat([padded[:, start : start + frames] for start in reversed(range(HISTORY))], 2)


def match(tracks: Tensor, sprites: Tensor) -> tuple[Tensor, Tensor]:
    """Pair tracks [B, K, TRACK] with a frame's sprites [B, K, CHANNELS], as mutual nearest neighbours in two rounds.

    Return each track's sprite, or zeros, and the unmatched sprites, moved to the front.
    """
    slots = tracks.shape[1]
    used = used_slots(occupied(tracks) | occupied(sprites))
    tracks, sprites = tracks[:, :used], sprites[:, :used]
    old = _keys(tracks, tracks[..., POSITION] + 0.7 * tracks[..., LAST_MOVE])
    new = _keys(sprites, sprites[..., POSITION])
    old_cost = old.square().sum(2) + 0.4 * tracks[..., HIDDEN] + 1e4 * (tracks[..., PROTOTYPE] == 0)
    new_cost = new.square().sum(2) + 1e4 * (sprites[..., PROTOTYPE] == 0)
    with torch.autocast(tracks.device.type, enabled=False):
        costs = torch.baddbmm(old_cost[..., None] + new_cost[:, None], old, new.mT, alpha=-2)
    numbers = torch.arange(used, device=tracks.device)
    partner, left = torch.zeros_like(old_cost, dtype=torch.long), occupied(sprites)
    found = torch.zeros_like(left)
    for attempt in range(2):
        costs = costs + 1e4 * (found[..., None] | ~left[:, None]) if attempt else costs
        (cost, best), best_track = costs.min(2), costs.min(1).indices
        mutual = (best_track.gather(1, best) == numbers) & (cost < MAX_COST)
        partner, found = best.where(mutual, partner), found | mutual
        left = left & ~(mutual.gather(1, best_track) & (best.gather(1, best_track) == numbers))
    order = (left * 2.0 * used - numbers).topk(used, 1).indices
    matched, fresh = _rows(sprites, partner) * found[..., None], _rows(sprites * left[..., None], order)
    return F.pad(matched, (0, 0, 0, slots - used)), fresh


def advance(tracks: Tensor, matched: Tensor, fresh: Tensor) -> Tensor:
    """Return the tracks one step later. `matched` [B, K, CHANNELS] and `fresh` [B, S, CHANNELS] are as from `match`."""
    slots, arrivals = tracks.shape[1], occupied(fresh).sum(1, keepdim=True)
    used = min(used_slots(occupied(tracks)) + used_slots(occupied(fresh)), slots)
    tracks, matched = tracks[:, :used], matched[:, :used]
    visible = matched[..., :1] > 0
    sprites = matched.where(visible, tracks[..., :CHANNELS])
    growth = unpack(sprites[..., SHAPE.start], 2) - unpack(tracks[..., SHAPE.start], 2)
    hidden = (tracks[..., HIDDEN, None] + 1) * ~visible
    step = [visible.float(), sprites[..., POSITION] - tracks[..., POSITION], growth]
    tracks = torch.cat([sprites, hidden, tracks[..., PROTOTYPE, None], *step, tracks[..., STEPS:-STEP]], 2)
    kept = occupied(tracks) & (hidden[..., 0] <= MAX_HIDDEN)
    kept = kept & (visible[..., 0] | (kept.sum(1, keepdim=True) + arrivals <= slots))  # Evict hidden ones.
    rank = (~kept).long().cumsum(1) - 1
    born = _rows(fresh, rank.clamp(0, fresh.shape[1] - 1)) * (rank < arrivals)[..., None]
    born = F.pad(torch.cat([F.pad(born, (0, STEPS - CHANNELS)), born[..., :1].sign()], 2), (0, TRACK - STEPS - 1))
    return F.pad(tracks.where(kept[..., None], born), (0, 0, 0, slots - used))


def _keys(rows: Tensor, position: Tensor) -> Tensor:
    """Return vectors whose squared distance is the cost of a match."""
    values = unpack(rows[..., SHAPE.start : SHAPE.start + 2].permute(2, 0, 1).contiguous(), dim=1).flatten(0, 1)
    keys = [position.permute(2, 0, 1) / PIXELS - 8, (values[:2] + 3).log2(), values[2:5] / COLOUR_DIGITS]
    return torch.cat(keys).permute(1, 2, 0).contiguous()


def _rows(rows: Tensor, index: Tensor) -> Tensor:
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[2]))
