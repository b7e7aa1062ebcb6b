"""*Tiles*, which are the pixels of one cell of scenery."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.core.devices import constant
from dreamloom.models.screen.latent import CELL, ScreenLayout

SIDES = (-1, 0), (0, -1), (0, 1), (1, 0)
EARLIER = (-1, 0), (0, -1), (-1, -1), (-1, 1)  # the neighbours that come first in reading order


def read_tiles(layout: ScreenLayout, planes: Tensor, frame: Tensor, cell: Tensor, shifts: Tensor) -> Tensor:
    """Return the pixels [N, S, CELL²] that `shifts` [N, S, 2] bring to N cells. The screen wraps around."""
    (height, width), steps = layout.plane, torch.arange(CELL, device=cell.device)
    y = ((cell // layout.columns * CELL)[:, None] - shifts[..., 0])[..., None] + steps
    x = ((cell % layout.columns * CELL)[:, None] - shifts[..., 1])[..., None] + steps
    index = ((frame[:, None, None] * height + y % height) * width)[..., None] + (x % width)[..., None, :]
    return planes.flatten().index_select(0, index.flatten()).view(*index.shape[:2], CELL**2)


def split_tiles(planes: Tensor) -> Tensor:
    """[B, H, W] to [B, R, C, CELL²]."""
    return planes.unflatten(2, (-1, CELL)).unflatten(1, (-1, CELL)).transpose(2, 3).flatten(3)


def join_tiles(tiles: Tensor) -> Tensor:
    return tiles.unflatten(3, (CELL, CELL)).transpose(2, 3).flatten(3).flatten(1, 2)


def changed_tiles(before: Tensor, after: Tensor) -> Tensor:
    """Return [B, R, C] for two planes, with a one where any pixel differs."""
    return F.max_pool2d((before != after).float(), CELL)


def neighbours(grid: Tensor, offsets: tuple[tuple[int, int], ...], frame: Tensor, cell: Tensor) -> Tensor:
    """Return [N, offsets] for N cells of a grid [B, R, C], with zeros beyond its edges."""
    width = grid.shape[2] + 2
    steps = constant([(1 + y) * width + 1 + x for y, x in offsets], grid).long()
    return F.pad(grid, (1, 1, 1, 1)).flatten(1)[frame[:, None], (cell + cell // grid.shape[2] * 2)[:, None] + steps]
