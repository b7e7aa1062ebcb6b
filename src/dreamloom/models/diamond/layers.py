"""DIAMOND's convolutional networks. Images are [B, H, W, C], the layout in which CPUs and GPUs convolve fastest."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.nn.blocks import zeroed
from dreamloom.nn.pixels import Conv, depth_to_space

GROUP_SIZE, HEAD_SIZE = 32, 8


def _parts(channels: int, size: int) -> int:
    """Return a number of groups or heads that divides the channels: `channels // size` where that does."""
    return math.gcd(channels, max(channels // size, 1))


class Norm(nn.GroupNorm):
    def __init__(self, channels: int, affine: bool = True) -> None:
        super().__init__(_parts(channels, GROUP_SIZE), channels, affine=affine)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(3, 1)).movedim(1, 3)


class AdaptiveNorm(nn.Module):
    """Group norm whose scale and shift come from a condition [B, D], and then SiLU."""

    def __init__(self, channels: int, condition: int) -> None:
        super().__init__()
        self.norm, self.linear = Norm(channels, affine=False), nn.Linear(condition, 2 * channels)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        if x.is_cpu and not torch.compiler.is_compiling() and len(x) == 1:  # One row's norm can scale and shift it.
            scale, shift = self.linear(condition).view(2, -1)
            x = F.group_norm(x.movedim(3, 1), self.norm.num_groups, 1 + scale, shift).movedim(1, 3)
            return F.silu(x, inplace=True)
        scale, shift = self.linear(condition)[:, None, None].chunk(2, 3)
        return F.silu(torch.addcmul(shift, self.norm(x), 1 + scale))


class Attention(nn.Module):
    """Self-attention over all cells. As in DIAMOND, the residual is the normalised input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads, self.norm = _parts(channels, HEAD_SIZE), Norm(channels)
        self.qkv_proj, self.out_proj = nn.Linear(channels, 3 * channels), zeroed(nn.Linear(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        projected = self.qkv_proj(x).flatten(1, 2).unflatten(2, (3, self.heads, -1)).to(self.norm.weight.dtype)
        with torch.autocast(x.device.type, enabled=False):  # On a CPU, such small heads are slower in bfloat16.
            attended = F.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4).unbind())
        return x + self.out_proj(attended.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, condition: int, attention: bool = False) -> None:
        super().__init__()
        self.proj = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)
        self.norm1, self.conv1 = AdaptiveNorm(inputs, condition), Conv(inputs, outputs)
        self.norm2, self.conv2 = AdaptiveNorm(outputs, condition), zeroed(Conv(outputs, outputs))
        self.attn = Attention(outputs) if attention else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        hidden = self.conv1(self.norm1(x, condition))
        return self.attn(self.proj(x) + self.conv2(self.norm2(hidden, condition)))


class Encoder(nn.Module):
    """Levels of `depth` residual blocks, each at half the size of the last, and then two blocks with attention.

    The first level has one cell for each `patch` × `patch` pixels.
    """

    def __init__(self, inputs: int, channels: Sequence[int], depth: int, condition: int, patch: int) -> None:
        super().__init__()
        self.patch, self.conv_in = patch, Conv(inputs, channels[0], patch + 2, patch)
        self.down = nn.ModuleList([nn.Identity(), *(Conv(each, each, 3, 2) for each in channels[:-1])])
        self.levels: Any = nn.ModuleList(
            nn.ModuleList(Block(own if index else before, own, condition) for index in range(depth))
            for before, own in zip((channels[0], *channels), channels, strict=False)
        )
        self.middle = nn.ModuleList(Block(channels[-1], channels[-1], condition, attention=True) for _ in range(2))
        for conv in list(self.down)[1:]:
            nn.init.orthogonal_(conv.get_parameter("weight"))

    def cells(self, height: int, width: int) -> int:
        """Return the number of cells in the output for images of this size."""
        stride = self.patch * 2 ** (len(self.levels) - 1)
        return math.ceil(height / stride) * math.ceil(width / stride)

    def forward(self, x: Tensor, condition: Tensor) -> list[Tensor]:
        """Return the input of each level and the output of each of its blocks, and last the encoder's output."""
        x, outputs = self.conv_in(F.pad(x, (0, 0, 0, -x.shape[2] % self.patch, 0, -x.shape[1] % self.patch))), []
        for down, blocks in zip(self.down, self.levels, strict=True):
            outputs.append(x := down(x))
            for block in blocks:
                outputs.append(x := block(x, condition))
        for block in self.middle:
            x = block(x, condition)
        return [*outputs, x]


class UNet(nn.Module):
    """The encoder and its mirror image, in which each block also reads one of the encoder's outputs."""

    def __init__(
        self, inputs: int, outputs: int, channels: Sequence[int], depth: int, condition: int, patch: int
    ) -> None:
        super().__init__()
        self.encoder = Encoder(inputs, channels, depth, condition, patch)
        self.up = nn.ModuleList([nn.Identity(), *(Conv(each, each) for each in reversed(channels[:-1]))])
        self.levels: Any = nn.ModuleList(
            nn.ModuleList(Block(own + each, each, condition) for each in (*[own] * depth, before))
            for before, own in reversed(list(zip((channels[0], *channels), channels, strict=False)))
        )
        self.norm_out, self.conv_out = Norm(channels[0]), zeroed(Conv(channels[0], patch**2 * outputs))

    def forward(self, images: Tensor, condition: Tensor) -> Tensor:
        *skips, x = self.encoder(images, condition)
        for level, (up, blocks) in enumerate(zip(self.up, self.levels, strict=True)):
            if level:
                doubled = F.interpolate(x.movedim(3, 1), scale_factor=2.0).movedim(1, 3)
                x = up(doubled[:, : skips[-1].shape[1], : skips[-1].shape[2]])
            for block in blocks:
                x = block(torch.cat([x, skips.pop()], 3), condition)
        output = depth_to_space(self.conv_out(F.silu(self.norm_out(x))), self.encoder.patch)
        return output[:, : images.shape[1], : images.shape[2]]
