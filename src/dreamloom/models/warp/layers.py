"""Convolutional layers on channels-last features, [B, H, W, C]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.nn.blocks import zeroed


class Conv(nn.Linear):
    """A convolution whose weight is a matrix, so that Muon trains it. It divides each side by `stride`."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> None:
        super().__init__(size * size * inputs, outputs)
        self.size, self.stride = size, stride

    def forward(self, input: Tensor) -> Tensor:
        kernel = self.weight.unflatten(1, (self.size, self.size, -1)).movedim(3, 1)
        padding = (self.size - self.stride) // 2
        return F.conv2d(input.movedim(3, 1), kernel, self.bias, self.stride, padding).movedim(1, 3)


class Block(nn.Module):
    """A residual block. With a `condition` width, a vector scales and shifts its hidden channels (FiLM)."""

    def __init__(self, width: int, condition: int = 0) -> None:
        super().__init__()
        self.first, self.second = Conv(width, width), zeroed(Conv(width, width))
        self.film = zeroed(nn.Linear(condition, 2 * width)) if condition else None

    def forward(self, x: Tensor, condition: Tensor | None = None) -> Tensor:
        hidden = self.first(F.layer_norm(x, x.shape[3:]))
        if self.film is not None:
            scale, shift = self.film(condition)[:, None, None].chunk(2, 3)
            hidden = torch.addcmul(shift, hidden, 1 + scale)
        return x + self.second(F.silu(hidden))


def depth_to_space(x: Tensor, factor: int) -> Tensor:
    """Rearrange [B, H, W, factor² · C] to [B, factor · H, factor · W, C]."""
    return x.unflatten(3, (factor, factor, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
