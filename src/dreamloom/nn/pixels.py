"""Layers and operations on images: convolutions on [B, H, W, C], and resizing and warping of [B, C, H, W].

A flow [B, 2, H, W] holds each pixel's offset to its source, as x and y in units of half a side.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.nn.blocks import normalised, zeroed


class Conv(nn.Linear):
    """A convolution whose weight is a matrix, so that Muon trains it. It divides each side by `stride`."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> None:
        super().__init__(size * size * inputs, outputs)
        self.size, self.stride = size, stride

    def forward(self, input: Tensor) -> Tensor:
        kernel = self.weight.unflatten(1, (self.size, self.size, -1)).movedim(3, 1)
        padding = (self.size - self.stride + 1) // 2
        return F.conv2d(input.movedim(3, 1), kernel, self.bias, self.stride, padding).movedim(1, 3)


class ConvBlock(nn.Module):
    """A residual block. With a `condition` width, a vector scales and shifts its hidden channels (FiLM)."""

    def __init__(self, width: int, condition: int = 0) -> None:
        super().__init__()
        self.first, self.second = Conv(width, width), zeroed(Conv(width, width))
        self.film = zeroed(nn.Linear(condition, 2 * width)) if condition else None

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        hidden = self.first(normalised(x))
        if self.film is not None:
            scale, shift = self.film(condition)[:, None, None].chunk(2, 3)
            hidden = torch.addcmul(shift, hidden, 1 + scale)
        return x + self.second(F.silu(hidden))


def depth_to_space(x: Tensor, factor: int) -> Tensor:
    """Rearrange [B, H, W, factor² · C] to [B, factor · H, factor · W, C]."""
    return x.unflatten(3, (factor, factor, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def coordinates(like: Tensor) -> Tensor:
    """Return the pixel centres [1, 2, H, W] of images [..., H, W], as x and y in (−1, 1)."""
    y, x = ((2 * torch.arange(side, device=like.device) + 1) / side - 1 for side in like.shape[-2:])
    return torch.stack(torch.broadcast_tensors(x, y[:, None]))[None]


def resized(images: Tensor, size: Sequence[int], antialias: bool = True) -> Tensor:
    """Resize [B, H, W, C] bilinearly."""
    if images.shape[1:3] == tuple(size):
        return images
    return F.interpolate(images.movedim(3, 1), tuple(size), mode="bilinear", antialias=antialias).movedim(1, 3)


def scaled(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize [..., H, W] bilinearly, with antialiasing. On a CPU, two matmuls beat torch's kernels severalfold."""
    if tuple(size) == images.shape[-2:]:
        return images
    rows, columns = (_resampling(old, new, images.device) for old, new in zip(images.shape[-2:], size, strict=True))
    with torch.autocast(images.device.type, enabled=False):
        return rows @ (images @ columns.T) if size[0] < images.shape[-2] else (rows @ images) @ columns.T


def shrunk(images: Tensor, size: Sequence[int]) -> Tensor:
    """Convert an image field [B, H, W, C] to [B, C, h, w] in [0, 1], without transposing it at its full size."""
    rows, columns = (_resampling(old, new, images.device) for old, new in zip(images.shape[1:3], size, strict=True))
    with torch.autocast(images.device.type, enabled=False):
        return (rows @ images.flatten(2).float()).unflatten(2, images.shape[2:]).movedim(3, 1) @ (columns.T / 255)


def _resampling(old: int, new: int, device: torch.device) -> Tensor:
    """Return the matrix [new, old] of a triangle filter."""
    sources, targets = ((torch.arange(side, device=device) + 0.5) / side for side in (old, new))
    weights = (1 - min(old, new) * (targets[:, None] - sources).abs()).relu()
    return weights / weights.sum(1, keepdim=True)


def warp(images: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    return F.grid_sample(images, (coordinates(flow) + flow).movedim(1, 3), mode, "border", align_corners=False)
