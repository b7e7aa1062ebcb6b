"""The layout of the screen latent: a list of sprites, a coarse map of the scenery, and two planes of pixels.

The *compact* latent is the sprites and the map. It is cached, and the policy trains on it. The *full* latent adds the
planes, which only drawing needs. A *word* packs four digits of 6 bits into the 24 bits that a float32 holds exactly.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dreamloom.core.devices import constant

CHANNELS = 8
# A sprite's row. Prototype 0 marks an empty row. The position is the box's centre pixel. `SOURCE` is the sprite's
# number in the sprite sheet, or 0 to draw its prototype. `SHAPE` is the prototype's descriptor, as words.
PROTOTYPE, POSITION, SOURCE, SHAPE = 0, slice(1, 3), 3, slice(4, 8)
PROTOTYPES = 256
SHAPE_DIGITS = 16  # height, width, mean colour (3), the filled 3×3 parts, the brightness's std and vertical moment
CELL = 8  # pixels
SPOT_REACH = 4  # A *spot* is a pixel that differs from all four at this distance, as those of a pellet do.
BASE = 64
MAX_SPRITES = BASE - 1


class ScreenLatent(NamedTuple):
    """The parts of a latent, each with its leading dimensions. A pixel is a word of its colour and sprite number."""

    sprites: Tensor  # [slots, CHANNELS]
    cells: Tensor  # [rows, columns], words of the scenery's mean colour and its number of spots
    scenery: Tensor | None = None  # [CELL × rows, CELL × columns], without the sprites
    sheet: Tensor | None = None  # the sprite sheet, of that size: the sprites' pixels where last observed


class ScreenLayout(NamedTuple):
    """The number of sprite slots, and the rows and columns of cells."""

    slots: int
    rows: int
    columns: int

    @classmethod
    def of(cls, height: int, width: int, slots: int) -> "ScreenLayout":
        return cls(slots, math.ceil(height / CELL), math.ceil(width / CELL))

    @classmethod
    def from_shape(cls, height: int, width: int, latent_shape: tuple[int, int]) -> "ScreenLayout":
        return cls.of(height, width, latent_shape[0] - cls.of(height, width, 0).shape[0])

    @property
    def plane(self) -> tuple[int, int]:
        return CELL * self.rows, CELL * self.columns

    @property
    def compact_shape(self) -> tuple[int, int]:
        return self.slots + math.ceil(self.rows * self.columns / CHANNELS), CHANNELS

    @property
    def shape(self) -> tuple[int, int]:
        return self.compact_shape[0] + 2 * math.prod(self.plane) // CHANNELS, CHANNELS

    def split(self, latents: Tensor) -> ScreenLatent:
        """Return views of the parts of whole or compact latents [..., N, C]."""
        compact = self.compact_shape[0]
        cells = latents[..., self.slots : compact, :].flatten(-2)[..., : self.rows * self.columns]
        parts = [latents[..., : self.slots, :], cells.unflatten(-1, (self.rows, self.columns))]
        if latents.shape[-2] > compact:
            parts += latents[..., compact:, :].flatten(-2).unflatten(-1, (2, *self.plane)).unbind(-3)
        return ScreenLatent(*parts)

    def join(self, latent: ScreenLatent) -> Tensor:
        sprites, cells, *planes = (part.flatten(1) for part in latent if part is not None)
        cells = torch.nn.functional.pad(cells, (0, -cells.shape[1] % CHANNELS))
        return torch.cat([sprites, cells, *planes], 1).unflatten(1, (-1, CHANNELS))


def unpack(words: Tensor, count: int = 4, dim: int = -1) -> Tensor:
    """Return the lowest `count` digits of each word, along a new dimension `dim`."""
    words = words.unsqueeze(dim)
    shape = [count if axis == dim % words.ndim else 1 for axis in range(words.ndim)]
    shifted = (words * constant([BASE**-place for place in range(count)], words).view(shape)).floor()
    return torch.add(shifted, (shifted * (1 / BASE)).floor(), alpha=-BASE)


def pack(digits: Tensor) -> Tensor:
    """Return the words Σ digitᵢ · 64ⁱ, over the last dimension."""
    return (digits * constant([BASE**place for place in range(digits.shape[-1])], digits)).sum(-1)
