"""Fixed input features of tracks and cells. They have the batch last, so that CPU kernels vectorise over it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.core.devices import constant
from dreamloom.models.screen.latent import BASE, CELL, POSITION, SHAPE, unpack
from dreamloom.models.screen.tracks import HIDDEN, HISTORY, LAST_MOVE, OVERVIEW, STEP, STEPS, VIEW

PERIODS = (CELL, 26, 84)  # of the position encoding, in pixels
SHAPE_SIZE, OFFSET_SIZE, EDGE_SIZE = 22, 13, 24
RELATION_SIZE, SCENERY_SIZE = OFFSET_SIZE + 6, 4 * (VIEW**2 + math.prod(OVERVIEW))
TRACK_SIZE = SHAPE_SIZE + STEP * HISTORY + 3 + 4 * len(PERIODS)


def cells(words: Tensor) -> Tensor:
    """Return [4 × W, M] for cells [W, M]."""
    values = unpack(words, dim=1)
    return torch.cat([values[:, :3].flatten(0, 1) * (2 / BASE) - 0.6, (values[:, 3] / 4).clamp(max=2)])


def shape(words: Tensor) -> Tensor:
    """Return [SHAPE_SIZE, M] for shape descriptors, as words [4, M]."""
    values = unpack(words, dim=1).flatten(0, 1)
    size, colour = values[:2], values[2:5]
    hue = (colour - colour.roll(1, 0) * 0.5) * 0.2
    return torch.cat([(size + 2).log2() - 3.3, size / 12 - 1, hue.sin(), values[2:] * (2 / BASE) - 1, size[:1].sign()])


def offset(pixels: Tensor) -> Tensor:
    """Return [OFFSET_SIZE, ...] for offsets [2, ...]. They resolve a pixel or two nearby, as collisions need."""
    near = 1 / (1 + pixels.square().sum(0, keepdim=True) / 32**2).square()
    angles = torch.cat([pixels / 4, pixels / 11])
    waves = [2 * near * angles.sin(), 2 * near * angles.cos(), 2 * near]
    return torch.cat([pixels / 40, (pixels / 8).clamp(-1.5, 1.5), *waves])


def half_sizes(rows: Tensor) -> Tensor:
    """Return half the height and width, [2, M], of sprites or tracks [C, M]."""
    return unpack(rows[SHAPE.start], 2, dim=0) / 2


def edges(first: Tensor, second: Tensor) -> Tensor:
    """Return [EDGE_SIZE, M] for two lists of sprites [C, M]: the offsets from each edge to each parallel one."""
    centres, own, other = second[POSITION] - first[POSITION], half_sizes(first), half_sizes(second)
    gaps = torch.cat([centres + span * sign for span in (own + other, own - other) for sign in (-1, 1)]) / 4
    return torch.cat([gaps.clamp(-1, 1), (gaps / 4).clamp(-1.5, 1.5), 2 / (1 + gaps.square())])


def motion(tracks: Tensor) -> Tensor:
    """Return [6, M] for tracks [TRACK, M]: the position, the next one at the same speed, and half the size."""
    return torch.cat([tracks[POSITION], tracks[POSITION] + tracks[LAST_MOVE], half_sizes(tracks)])


def relation(first: Tensor, second: Tensor) -> Tensor:
    """Return [RELATION_SIZE, M] for two results of `motion`: the offset, and the gaps now and after a step."""
    gaps = (second[:4] - first[:4]).abs().view(2, 2, -1) - (first[4:] + second[4:])
    contact = (1 - torch.cat([gaps.flatten(0, 1), gaps.amax(1)]) / 4).clamp(0, 2)
    return torch.cat([offset(second[:2] - first[:2]), contact])


def track(tracks: Tensor) -> Tensor:
    """Return [TRACK_SIZE, M] for tracks [TRACK, M]: the shape, the last steps, and the position."""
    steps = tracks[STEPS:] * constant([1, 1 / 3, 1 / 3, 1 / 3, 1 / 3] * HISTORY, tracks)[:, None]
    angles = torch.cat([tracks[POSITION] * (2 * math.pi / period) for period in PERIODS])
    position = [tracks[POSITION] / 48 - 2, 0.5 * angles.sin(), 0.5 * angles.cos()]
    return torch.cat([shape(tracks[SHAPE]), steps.clamp(-6, 6), tracks[HIDDEN, None], *position])


def likely_moves(tracks: Tensor) -> Tensor:
    """Return the moves [HINTS, 2, M] that `MoveHead` gives a bonus."""
    last = tracks[LAST_MOVE]
    return torch.stack([last, -last, tracks[LAST_MOVE.start + STEP : LAST_MOVE.stop + STEP]])


def cells_around(sprites: Tensor, side: int, rows: int, columns: int) -> Tensor:
    """Return the flat indices [side², M] of each sprite's centre cell and of the rings around its box, for [C, M].

    Cells at the screen's edge repeat.
    """
    rings = torch.arange(side, device=sprites.device)[:, None] - side // 2
    offsets = CELL * rings + (half_sizes(sprites)[:, None] - CELL * 0.75).relu() * rings.sign()
    y, x = ((sprites[POSITION, None] + offsets) / CELL).floor().long()
    return (y.clamp(0, rows - 1)[:, None] * columns + x.clamp(0, columns - 1)).flatten(0, 1)


def overview(grid: Tensor) -> Tensor:
    """Return the features of cells [B, rows, columns], averaged on a coarse grid. The batch stays first."""
    planes = cells(grid.flatten()[None]).view(4, -1, *grid.shape[1:])
    return F.adaptive_avg_pool2d(planes, OVERVIEW).transpose(0, 1).flatten(1)


def scenery(view: Tensor, averages: Tensor) -> Tensor:
    """Return [B, SCENERY_SIZE] for the `view` and the `overview` of `ScreenFeatures`."""
    return torch.cat([cells(view.T.contiguous()).T, averages], 1)
