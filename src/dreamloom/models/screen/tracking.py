"""Following sprites from frame to frame. Observed and imagined steps update the tracks in the same way."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.models.screen.latent import CHANNELS, LOOK, POSITION, SHAPE, unpack
from dreamloom.models.screen.packing import used_slots
from dreamloom.models.screen.tracks import HIDDEN, LAST_MOVE, STEP, STEPS, TRACK, digits

MAX_HIDDEN = 3  # steps for which a track outlives its sprite, which may flicker or be covered
MAX_COST = 7.0  # of a match, as a squared distance in which each of these counts 1, as does a doubled side:
PIXELS, COLOUR_DIGITS = 12, 32


def match(tracks: Tensor, sprites: Tensor) -> tuple[Tensor, Tensor]:
    """Pair tracks [B, K, TRACK] with a frame's sprites [B, K, CHANNELS], as mutual nearest neighbours in two rounds.

    Return each track's sprite, or zeros, and the sprites that are left, moved to the front.
    """
    slots = tracks.shape[1]
    used = used_slots((tracks[..., LOOK] > 0) | (sprites[..., LOOK] > 0))
    tracks, sprites = tracks[:, :used], sprites[:, :used]
    old, new = (
        _keys(tracks, tracks[..., POSITION] + 0.7 * tracks[..., LAST_MOVE]),
        _keys(sprites, sprites[..., POSITION]),
    )
    old_cost = old.square().sum(2) + 0.4 * tracks[..., HIDDEN] + 1e4 * (tracks[..., LOOK] == 0)
    new_cost = new.square().sum(2) + 1e4 * (sprites[..., LOOK] == 0)
    with torch.autocast(tracks.device.type, enabled=False):
        costs = torch.baddbmm(old_cost[..., None] + new_cost[:, None], old, new.mT, alpha=-2)
    numbers = torch.arange(used, device=tracks.device)
    partner, left = torch.zeros_like(old_cost, dtype=torch.long), sprites[..., LOOK] > 0
    found = torch.zeros_like(left)
    for attempt in range(2):
        costs = costs + 1e4 * (found[..., None] | ~left[:, None]) if attempt else costs
        (cost, best), suitor = costs.min(2), costs.min(1).indices
        mutual = (suitor.gather(1, best) == numbers) & (cost < MAX_COST)
        partner, found = best.where(mutual, partner), found | mutual
        left = left & ~(mutual.gather(1, suitor) & (best.gather(1, suitor) == numbers))
    order = (left * 2.0 * used - numbers).topk(used, 1).indices
    matched, fresh = _rows(sprites, partner) * found[..., None], _rows(sprites * left[..., None], order)
    return F.pad(matched, (0, 0, 0, slots - used)), fresh


def advance(tracks: Tensor, matched: Tensor, fresh: Tensor) -> Tensor:
    """Return the tracks one step later. `matched` [B, K, CHANNELS] and `fresh` [B, S, CHANNELS] are as from `match`."""
    slots, arrivals = tracks.shape[1], (fresh[..., LOOK] > 0).sum(1, keepdim=True)
    used = min(used_slots(tracks[..., LOOK] > 0) + used_slots(fresh[..., LOOK] > 0), slots)
    tracks, matched = tracks[:, :used], matched[:, :used]
    visible = matched[..., :1] > 0
    sprites = matched.where(visible, tracks[..., :CHANNELS])
    growth = unpack(sprites[..., SHAPE.start], 2) - unpack(tracks[..., SHAPE.start], 2)
    hidden = (tracks[..., HIDDEN, None] + 1) * ~visible
    step = [visible.float(), sprites[..., POSITION] - tracks[..., POSITION], growth]
    tracks = torch.cat([sprites, hidden, tracks[..., LOOK, None], *step, tracks[..., STEPS:-STEP]], 2)
    kept = (tracks[..., LOOK] > 0) & (hidden[..., 0] <= MAX_HIDDEN)
    kept = kept & (visible[..., 0] | (kept.sum(1, keepdim=True) + arrivals <= slots))  # Hidden ones make room.
    rank = (~kept).long().cumsum(1) - 1
    born = _rows(fresh, rank.clamp(0, fresh.shape[1] - 1)) * (rank < arrivals)[..., None]
    born = F.pad(torch.cat([F.pad(born, (0, STEPS - CHANNELS)), born[..., :1].sign()], 2), (0, TRACK - STEPS - 1))
    return F.pad(tracks.where(kept[..., None], born), (0, 0, 0, slots - used))


def _keys(rows: Tensor, position: Tensor) -> Tensor:
    values = digits(rows[..., SHAPE.start : SHAPE.start + 2].permute(2, 0, 1).contiguous()).flatten(0, 1)
    keys = [position.permute(2, 0, 1) / PIXELS - 8, (values[:2] + 3).log2(), values[2:5] / COLOUR_DIGITS]
    return torch.cat(keys).permute(1, 2, 0).contiguous()


def _rows(rows: Tensor, index: Tensor) -> Tensor:
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[2]))
