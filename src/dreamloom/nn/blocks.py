"""Small building blocks."""

import math
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Layer = TypeVar("Layer", bound=nn.Module)


def mlp(inputs: int, width: int, depth: int) -> nn.Sequential:
    """Return `depth` linear layers, each followed by SiLU, which is smooth enough to backpropagate through a model."""
    layers: list[nn.Module] = []
    for index in range(depth):
        layers += [nn.Linear(width if index else inputs, width), nn.SiLU(inplace=True)]
    return nn.Sequential(*layers)


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def lstm_cell(inputs: int, width: int) -> nn.LSTMCell:
    """Return a cell with Xavier input weights, orthogonal recurrent weights, and a forget gate that starts open."""
    cell = nn.LSTMCell(inputs, width)
    nn.init.xavier_uniform_(cell.weight_ih)
    nn.init.orthogonal_(cell.weight_hh)
    nn.init.zeros_(cell.bias_hh)
    nn.init.zeros_(cell.bias_ih)
    nn.init.ones_(cell.bias_ih[width : 2 * width])
    return cell


class RunningMoments(nn.Module):
    """Standardises each feature by a running mean and std, in which the nth batch has weight max(1 / n, `rate`)."""

    def __init__(
        self, shape: tuple[int, ...], rate: float, averaged_in_ema: bool = False, shared_floor: bool = True
    ) -> None:
        """`shared_floor` suits features in one unit: it keeps each std above 1% of their mean std."""
        super().__init__()
        self.rate, self.averaged_in_ema, self.shared_floor = rate, averaged_in_ema, shared_floor
        self.mean = nn.Buffer(torch.zeros(shape))
        self.variance = nn.Buffer(torch.ones(shape))
        self.std = nn.Buffer(torch.ones(shape))
        self.count = nn.Buffer(torch.zeros(()))

    @torch.no_grad()
    def update(self, x: Tensor) -> None:
        """Add a batch to the statistics. The buffers change in place, as CUDA graphs require."""
        x = x.reshape(-1, *self.mean.shape).float()
        self.count.add_(1)
        weight = self.count.reciprocal().clamp(min=self.rate)
        mean = x.mean(0)
        between = (1 - weight) * (mean - self.mean).square()
        self.variance.lerp_((x - mean).square().mean(0) + between, weight)
        self.mean.lerp_(mean, weight)
        std = self.variance.sqrt()
        if self.shared_floor:
            floor = 0.01 * std.mean()
            self.std.copy_(torch.where(floor > 0, std.clamp(min=floor), 1.0))
        else:  # A feature that varies only by rounding is constant.
            self.std.copy_(std.where(std > 1e-6 * self.mean.abs() + 1e-20, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - snapshot(self.mean)) / snapshot(self.std)

    def restore(self, standardised: Tensor) -> Tensor:
        return torch.addcmul(snapshot(self.mean), standardised, snapshot(self.std))


@torch.library.custom_op("dreamloom::copy", mutates_args=())
def _opaque_copy(x: Tensor) -> Tensor:
    return x.clone()


_opaque_copy.register_fake(torch.empty_like)


def snapshot(buffer: Tensor) -> Tensor:
    """Copy a buffer that may be updated before the backward pass. `torch.compile` would remove a plain clone."""
    compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return _opaque_copy(buffer) if compiled else buffer.clone()


def masked_mean(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    """Return the mean where `mask` is true, or 0 if it never is. `mask` must not broadcast in a reduced dimension."""
    return values.where(mask, 0).sum(dim) / mask.sum(dim).clamp(min=1)


def normalised(x: Tensor) -> Tensor:
    """Apply LayerNorm without a gain or a bias to the last dimension."""
    return F.layer_norm(x, x.shape[-1:])


def normal_cdf(x: Tensor) -> Tensor:
    """Map standard normal noise to uniform noise, with an operator that ONNX has."""
    return (1 + (x / math.sqrt(2)).erf()) / 2
