"""Observation fields in a latent: their positions, their padding mask, and a codec for those that are not images."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.interfaces import Observation, real_key
from dreamloom.core.spec import Field, Spec
from dreamloom.nn.blocks import masked_mean


class FieldSlice(NamedTuple):
    """A field's slice of the flattened latent. A camera's is divided evenly among the cells of its grid, row by row."""

    start: int
    size: int
    grid: tuple[int, int] = (1, 1)


class Token(NamedTuple):
    """Channels of one row of the latent that belong to one field, and to one cell if that is a camera."""

    key: str
    row: int
    channels: slice
    cell: tuple[int, int]


@dataclass
class LatentLayout:
    """The position of each field in a latent [N, C]."""

    spec: Spec
    shape: tuple[int, int]
    parts: dict[str, FieldSlice]

    def tokens(self) -> list[Token]:
        width, found = self.shape[1], []
        for key, (start, size, grid) in self.parts.items():
            for row in range(start // width, -(-(start + size) // width)):
                channels = slice(max(start - row * width, 0), min(start + size - row * width, width))
                cell = divmod(row - start // width, grid[1]) if grid != (1, 1) else (0, 0)
                found.append(Token(key, row, channels, cell))
        return found

    def real(self, observation: Observation) -> Tensor:
        """Return the mask [B, N, C], false for absent fields, cells of pure padding and unused channels."""
        first = observation[next(iter(self.parts))]
        real = torch.zeros(len(first), math.prod(self.shape), dtype=torch.bool, device=first.device)
        for key, (start, size, grid) in self.parts.items():
            mask, kind = observation.get(real_key(key)), self.spec.observations[key].kind
            if mask is not None and kind == "image":
                cells = F.adaptive_max_pool2d(mask[..., 0].float(), grid).flatten(1) > 0
                mask = cells.repeat_interleave(size // cells.shape[1], 1)
            elif mask is not None and kind == "discrete":
                mask = mask[:, :1]
            real[:, start : start + size] = True if mask is None else mask
        return real.view(len(first), *self.shape)

    def cleared(self, latents: Tensor, observation: Observation) -> Tensor:
        """Return the latents with masked values set to zero."""
        masked = any(real_key(key) in observation for key in self.parts)
        return latents.where(self.real(observation), 0) if masked else latents


class FieldCodec(nn.Module):
    """Standardises a vector field, or one-hot encodes a discrete one. It has no parameters."""

    def __init__(self, field: Field) -> None:
        super().__init__()
        self.field, self.size = field, field.width
        if not field.classes:
            self.mean, self.std = nn.Buffer(torch.zeros(self.size)), nn.Buffer(torch.ones(self.size))

    def calibrate(self, values: Tensor, mask: Tensor | None) -> None:
        if not self.field.classes:
            mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
            self.mean.copy_(masked_mean(values, mask, 0))
            std = masked_mean((values - self.mean).square(), mask, 0).sqrt()
            self.std.copy_(std.where(std > 1e-6 * self.mean.abs(), self.mean.abs().clamp(min=1)))

    def encode(self, values: Tensor) -> Tensor:
        return self.field.features(values) if self.field.classes else (values - self.mean) / self.std

    def decode(self, latents: Tensor) -> Tensor:
        return self.field.argmax(latents) if self.field.classes else latents * self.std + self.mean
