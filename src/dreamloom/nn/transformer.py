"""Transformer blocks and position encodings for grids of tokens."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.errors import UserError
from dreamloom.nn.blocks import mlp, zeroed

Rotation = tuple[Tensor, Tensor]
TIME_FREQUENCIES = 32
RMS_EPS = 1e-6


def check_heads(width: int, heads: int, key: str, multiple: int = 1) -> None:
    if width % (heads * multiple) or width % 4:
        need = f"{multiple} channels for each head" if multiple > 1 else "4 and of the heads"
        raise UserError(f"{key}: a width of {width} does not suit {heads} heads. It must be a multiple of {need}.")


def _grid_angles(grid: tuple[int, int], count: int, period: float) -> tuple[Tensor, Tensor]:
    """Return each token's column and row times `count` frequencies, as two tensors [N, count]."""
    frequencies = period ** -(torch.arange(count) / count)
    rows, columns = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij")
    return columns.reshape(-1, 1) * frequencies, rows.reshape(-1, 1) * frequencies


def sincos_positions(grid: tuple[int, int], width: int) -> Tensor:
    """Return 2-D sine-cosine position embeddings [N, width], laid out as in MAE."""
    columns, rows = _grid_angles(grid, width // 4, 1e4)
    return torch.cat([columns.sin(), columns.cos(), rows.sin(), rows.cos()], 1)


class Rope(nn.Module):
    """2-D rotary position embedding (RoPE): half of a head's channel pairs rotate by column, and half by row."""

    def __init__(self, grid: tuple[int, int], head_width: int, period: float = 100.0) -> None:
        super().__init__()
        self.angles = nn.Buffer(torch.cat(_grid_angles(grid, head_width // 4, period), 1), persistent=False)

    def forward(self, tokens: int) -> Rotation:
        """Return the rotation of `tokens` tokens. Those after the grid have no position and are not rotated."""
        return rotation_by(F.pad(self.angles, (0, 0, 0, tokens - len(self.angles))))


def rotation_by(angles: Tensor) -> Rotation:
    """Return the cosines and signed sines that rotate channel pairs by `angles` [N, C / 2]."""
    cos, sin = angles[:, None].cos(), angles[:, None].sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, rotation: Rotation | None) -> Tensor:
    """Apply the last N positions of the rotation to x [B, N, heads, C]."""
    if rotation is None:
        return x
    cos, sin = (each[len(each) - x.shape[1] :] for each in rotation)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qk_norm: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.qk_gain = nn.Parameter(torch.ones(2, 1, width // heads)) if qk_norm else None

    def forward(
        self, x: Tensor, rotation: Rotation | None = None, mask: Tensor | None = None, cache: list[Tensor] | None = None
    ) -> Tensor:
        """Apply self-attention to the N tokens of x [B, ..., C]. `mask` [B, 1, N or 1, keys] is true where allowed.

        `cache` is empty or holds the keys and the values [B, tokens, heads, C] of earlier tokens, and x's are added to
        it. Keys are cached before RoPE, so that positions can restart at 0.
        """
        query, key, value = self.qkv(x.flatten(1, -2)).unflatten(2, (3, self.heads, -1)).unbind(2)
        if self.qk_gain is not None:
            query, key = rms_norm(query, self.qk_gain[0, 0]), rms_norm(key, self.qk_gain[1, 0])
        if cache:
            key, value = torch.cat([cache[0], key], 1), torch.cat([cache[1], value], 1)
        if cache is not None:
            cache[:] = key, value
        query, key = (_rotate(each, rotation).to(value.dtype).transpose(1, 2) for each in (query, key))
        attended = F.scaled_dot_product_attention(query, key, value.transpose(1, 2), mask)
        return self.out(attended.transpose(1, 2).flatten(2)).view_as(x)


class SwiGlu(nn.Module):
    """A SwiGLU layer with about as many weights as a plain MLP that is `ratio` times as wide."""

    def __init__(self, width: int, ratio: float, hidden: int | None = None) -> None:
        super().__init__()
        hidden = hidden or 8 * max(round(width * ratio / 12), 1)
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class VitBlock(nn.Module):
    """A pre-norm transformer block with LayerNorm and GELU."""

    def __init__(self, width: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)
        self.attention = Attention(width, heads)
        self.up, self.down = nn.Linear(width, mlp_width), nn.Linear(mlp_width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Block(nn.Module):
    """A pre-norm transformer block with RMSNorm, QK-norm, RoPE and SwiGLU."""

    def __init__(self, width: int, heads: int, mlp_ratio: float) -> None:
        super().__init__()
        self.attention, self.mlp = Attention(width, heads, qk_norm=True), SwiGlu(width, mlp_ratio)

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None = None) -> Tensor:
        x = x + self.attention(rms_norm(x), rotation, mask)
        return x + self.mlp(rms_norm(x))


class Modulation(nn.Module):
    """Per-token adaLN-Zero (DiT). Returns the normalised, scaled and shifted input, and a gate that starts at 0."""

    def __init__(self, condition_width: int, width: int, gated: bool = True) -> None:
        super().__init__()
        self.width = width
        self.linear = zeroed(nn.Linear(condition_width, (2 + gated) * width))

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, ...]:
        shift, scale, *gate = self.linear(condition).split(self.width, -1)
        return torch.addcmul(shift, rms_norm(x), 1 + scale), *gate


class ModulatedBlock(nn.Module):
    """A transformer block whose attention and MLP are each modulated by a condition (adaLN-Zero)."""

    def __init__(self, width: int, heads: int, mlp_ratio: float, condition_width: int) -> None:
        super().__init__()
        self.attention, self.mlp = Attention(width, heads, qk_norm=True), SwiGlu(width, mlp_ratio)
        self.before_attention, self.before_mlp = Modulation(condition_width, width), Modulation(condition_width, width)

    def forward(
        self, x: Tensor, condition: Tensor, rotation: Rotation, mask: Tensor | None = None, cache: list | None = None
    ) -> Tensor:
        normed, gate = self.before_attention(x, condition)
        x = torch.addcmul(x, gate, self.attention(normed, rotation, mask, cache))
        normed, gate = self.before_mlp(x, condition)
        return torch.addcmul(x, gate, self.mlp(normed))


class TimeTokens(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(mlp(2 * TIME_FREQUENCIES, width, 1), nn.Linear(width, width))
        self.offsets = nn.Parameter(0.1 * torch.randn(1, count, width)) if count else 0.0
        self.frequencies = nn.Buffer(torch.logspace(0, math.log10(200), TIME_FREQUENCIES), persistent=False)

    def forward(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding [..., 1, C] of t [..., 1, 1], and its tokens."""
        angles = t * self.frequencies
        embedded = self.embed(torch.cat([angles.sin(), angles.cos()], -1))
        return embedded, embedded + self.offsets


def rms_norm(x: Tensor, gain: Tensor | None = None) -> Tensor:
    """Return gain · x / √(mean(x²) + 1e-6) over the last dimension. `gain` is [C]."""
    if x.is_cpu and x.requires_grad and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        return _RmsNorm.apply(x, gain)
    # The CPU has no fused kernel.
    normed = x * _inverse_rms(x) if x.is_cpu else F.rms_norm(x, x.shape[-1:], eps=RMS_EPS)
    return normed if gain is None else normed * gain


def _inverse_rms(x: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + RMS_EPS).rsqrt()


class _RmsNorm(torch.autograd.Function):
    """RMSNorm with a backward pass for the CPU that reads its tensors fewer times than autograd's."""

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
