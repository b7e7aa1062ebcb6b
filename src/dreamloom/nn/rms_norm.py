"""RMSNorm, with a backward pass for the CPU that reads its tensors fewer times than autograd's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6


def rms_norm(x: Tensor, gain: Tensor | None = None) -> Tensor:
    """Return gain · x / √(mean(x²) + 1e-6) over the last dimension. `gain` is [C]."""
    if x.is_cpu and x.requires_grad and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        return _RmsNorm.apply(x, gain)
    normed = x * _inverse_rms(x) if x.is_cpu else F.rms_norm(x, x.shape[-1:], eps=EPS)  # The CPU has no fused kernel.
    return normed if gain is None else normed * gain


def _inverse_rms(x: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + EPS).rsqrt()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor | None) -> Tensor:
        scale = _inverse_rms(x)
        ctx.save_for_backward(x, scale, gain)
        return x * scale if gain is None else (x * scale).mul_(gain)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        """Run LayerNorm's fused kernel with a mean of 0, and add back its centring term scale · mean(gain · grad)."""
        x, scale, gain = ctx.saved_tensors
        grad, wanted = grad.contiguous(), [True, gain is not None, False]
        x_grad, gain_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, x.shape[-1:], torch.zeros_like(scale), scale.contiguous(), gain, None, wanted
        )
        total = grad.sum(-1, keepdim=True) if gain is None else torch.mv(grad.flatten(0, -2), gain).view(scale.shape)
        return x_grad.add_(total * scale, alpha=1 / x.shape[-1]), gain_grad
