"""Tracking sprites from frame to frame, and the input features that networks compute from the tracks.

A *track* is a sprite with its recent past. Observed and imagined steps update it in the same way. The *player* is the
track that the actions seem to control. Features have the batch last, so that CPU kernels vectorise over it.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.core.devices import constant
from dreamloom.models.screen.latent import BASE, CELL, CHANNELS, POSITION, PROTOTYPE, SHAPE, occupied, unpack
from dreamloom.models.screen.packing import used_slots

HISTORY = 3  # steps
# A track's row continues its sprite's: the steps since it was visible, its previous prototype, and its last steps.
HIDDEN, LAST_PROTOTYPE, STEPS = CHANNELS, CHANNELS + 1, CHANNELS + 2
STEP = 5  # whether it was visible, its move, and the change of its size
TRACK = STEPS + STEP * HISTORY
LAST_MOVE = slice(STEPS + 1, STEPS + 3)
VIEW = 7  # cells along each side of the scenery around the player
OVERVIEW = (5, 4)  # the grid on which the whole scenery is averaged

SHAPE_FEATURES, OFFSET_FEATURES, POSITION_FEATURES, EDGE_FEATURES = 22, 13, 14, 24
RELATION_FEATURES, SCENERY_FEATURES = OFFSET_FEATURES + 6, 4 * (VIEW**2 + math.prod(OVERVIEW))
TRACK_FEATURES = SHAPE_FEATURES + STEP * HISTORY + 1 + POSITION_FEATURES
_PERIODS = (CELL, 26, 84)  # pixels

MAX_HIDDEN = 3  # steps for which a track outlives its sprite, which may flicker or be covered
MAX_COST = 7.0  # A match costs |Δposition / PIXELS|² + |Δlog₂ size|² + |Δcolour / COLOUR_DIGITS|².
PIXELS, COLOUR_DIGITS = 12, 32


class ScreenFeatures(NamedTuple):
    """The parts of the screen model's features, each with the batch in front."""

    tracks: Tensor  # [slots, TRACK], zero where unused
    player: Tensor  # [1], its slot
    view: Tensor  # [VIEW²], cells as words
    overview: Tensor  # [4 × OVERVIEW], as `cell_features`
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

    @property
    def scenery_features(self) -> Tensor:
        """The cells around the player and the overview, as [B, SCENERY_FEATURES]."""
        return torch.cat([cell_features(self.view.T.contiguous()).T, self.overview], 1)

    @property
    def player_track(self) -> Tensor:
        return self.tracks.gather(1, self.player.long()[..., None].expand(-1, -1, TRACK))[:, 0]


def digits(words: Tensor) -> Tensor:
    """Unpack words [W, ...] to [W, 4, ...]."""
    return unpack(words, dim=1)


def cell_features(words: Tensor) -> Tensor:
    """Return [4 × W, M] for cells [W, M]."""
    values = digits(words)
    return torch.cat([values[:, :3].flatten(0, 1) * (2 / BASE) - 0.6, (values[:, 3] / 4).clamp(max=2)])


def shape_features(shapes: Tensor) -> Tensor:
    """Return [SHAPE_FEATURES, M] for shape descriptors, as words [4, M]."""
    values = digits(shapes).flatten(0, 1)
    size, colour = values[:2], values[2:5]
    hue = (colour - colour.roll(1, 0) * 0.5) * 0.2
    return torch.cat([(size + 2).log2() - 3.3, size / 12 - 1, hue.sin(), values[2:] * (2 / BASE) - 1, size[:1].sign()])


def position_features(position: Tensor) -> Tensor:
    """Return [POSITION_FEATURES, M] for pixels [2, M]."""
    angles = torch.cat([position * (2 * math.pi / period) for period in _PERIODS])
    return torch.cat([position / 48 - 2, 0.5 * angles.sin(), 0.5 * angles.cos()])


def offset_features(offset: Tensor) -> Tensor:
    """Return [OFFSET_FEATURES, ...] for pixels [2, ...]. They resolve a pixel or two nearby, as collisions need."""
    near = 1 / (1 + offset.square().sum(0, keepdim=True) / 32**2).square()
    angles = torch.cat([offset / 4, offset / 11])
    return torch.cat(
        [offset / 40, (offset / 8).clamp(-1.5, 1.5), 2 * near * angles.sin(), 2 * near * angles.cos(), 2 * near]
    )


def half_sizes(rows: Tensor) -> Tensor:
    """Return half the height and width, [2, M], of sprites or tracks [C, M]."""
    return digits(rows[SHAPE.start, None])[0, :2] / 2


def edge_features(first: Tensor, second: Tensor) -> Tensor:
    """Return [EDGE_FEATURES, M] for two lists of sprites [C, M]: the offsets from each edge to each parallel one."""
    offset, own, other = second[POSITION] - first[POSITION], half_sizes(first), half_sizes(second)
    edges = torch.cat([offset + span * sign for span in (own + other, own - other) for sign in (-1, 1)]) / 4
    return torch.cat([edges.clamp(-1, 1), (edges / 4).clamp(-1.5, 1.5), 2 / (1 + edges.square())])


def motion(tracks: Tensor) -> Tensor:
    """Return [6, M] for tracks [TRACK, M]: the position, the next one at the same speed, and half the size."""
    return torch.cat([tracks[POSITION], tracks[POSITION] + tracks[LAST_MOVE], half_sizes(tracks)])


def relation_features(first: Tensor, second: Tensor) -> Tensor:
    """Return [RELATION_FEATURES, M] for two results of `motion`: the offset, and the gaps now and after a step."""
    gaps = (second[:4] - first[:4]).abs().view(2, 2, -1) - (first[4:] + second[4:])
    contact = (1 - torch.cat([gaps.flatten(0, 1), gaps.amax(1)]) / 4).clamp(0, 2)
    return torch.cat([offset_features(second[:2] - first[:2]), contact])


def track_features(tracks: Tensor) -> Tensor:
    """Return [TRACK_FEATURES, M] for tracks [TRACK, M]: the shape, the last steps, and the position."""
    steps = tracks[STEPS:] * constant([1, 1 / 3, 1 / 3, 1 / 3, 1 / 3] * HISTORY, tracks)[:, None]
    shape, position = shape_features(tracks[SHAPE]), position_features(tracks[POSITION])
    return torch.cat([shape, steps.clamp(-6, 6), tracks[HIDDEN, None], position])


def cells_around(sprites: Tensor, side: int, rows: int, columns: int) -> Tensor:
    """Return the flat indices [side², M] of each sprite's centre cell and of the rings around its box, for [C, M].

    Cells at the screen's edge repeat.
    """
    rings = torch.arange(side, device=sprites.device)[:, None] - side // 2
    offsets = CELL * rings + (half_sizes(sprites)[:, None] - CELL * 0.75).relu() * rings.sign()
    y, x = ((sprites[POSITION, None] + offsets) / CELL).floor().long()
    return (y.clamp(0, rows - 1)[:, None] * columns + x.clamp(0, columns - 1)).flatten(0, 1)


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
    values = digits(rows[..., SHAPE.start : SHAPE.start + 2].permute(2, 0, 1).contiguous()).flatten(0, 1)
    keys = [position.permute(2, 0, 1) / PIXELS - 8, (values[:2] + 3).log2(), values[2:5] / COLOUR_DIGITS]
    return torch.cat(keys).permute(1, 2, 0).contiguous()


def _rows(rows: Tensor, index: Tensor) -> Tensor:
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[2]))
