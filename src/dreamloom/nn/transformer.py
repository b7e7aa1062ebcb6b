"""Transformer blocks and position codes for grids of tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.errors import UserError
from dreamloom.nn.blocks import zeroed

Rotation = tuple[Tensor, Tensor]


def check_heads(width: int, heads: int, key: str, multiple: int = 1) -> None:
    if width % (heads * multiple) or width % 4:
        need = (
            f"a multiple of {multiple} channels for each head" if multiple > 1 else "a multiple of 4 and of the heads"
        )
        raise UserError(f"{key}: a width of {width} does not suit {heads} heads. It must be {need}.")


def _grid_angles(grid: tuple[int, int], count: int, period: float) -> tuple[Tensor, Tensor]:
    """Each token's column and row times `count` frequencies, [N, count] both."""
    frequencies = period ** -(torch.arange(count) / count)
    rows, columns = torch.meshgrid(torch.arange(grid[0]), torch.arange(grid[1]), indexing="ij")
    return columns.reshape(-1, 1) * frequencies, rows.reshape(-1, 1) * frequencies


def sincos_positions(grid: tuple[int, int], width: int) -> Tensor:
    """[N, width], laid out as in MAE."""
    return torch.cat(
        [wave(angles) for angles in _grid_angles(grid, width // 4, 1e4) for wave in (torch.sin, torch.cos)], 1
    )


class Rope(nn.Module):
    """2-D rotary positions: half of a head's channel pairs turn with the column, and half with the row."""

    angles: Tensor

    def __init__(self, grid: tuple[int, int], head_width: int) -> None:
        super().__init__()
        self.register_buffer("angles", torch.cat(_grid_angles(grid, head_width // 4, 100.0), 1), persistent=False)

    def forward(self, tokens: int) -> Rotation:
        """For the grid's tokens, followed by others that have no position and do not turn."""
        angles = F.pad(self.angles, (0, 0, 0, tokens - len(self.angles)))[:, None, None]
        return torch.cat([angles.cos(), angles.cos()], -1), torch.cat([-angles.sin(), angles.sin()], -1)


class RmsNorm(nn.Module):
    """Without a gain, which the next layer or a modulation supplies."""

    def forward(self, x: Tensor) -> Tensor:
        if x.device.type != "cpu":
            return F.rms_norm(x, x.shape[-1:], eps=1e-6)
        # A CPU has no fused kernel for it, and this form passes over the tensor less often.
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return x * (length.square() / x.shape[-1] + 1e-6).rsqrt()


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qk_norm: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm = RmsNorm()
        self.qk_gain = nn.Parameter(torch.ones(2, 1, width // heads)) if qk_norm else None

    def forward(self, x: Tensor, rotation: Rotation | None = None, visible: Tensor | None = None) -> Tensor:
        """`visible` [B, N] is false for the tokens that none may attend to."""
        pair, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).split([2, 1], 2)
        if self.qk_gain is not None:
            pair = self.norm(pair) * self.qk_gain
        if rotation is not None:
            pair = torch.addcmul(pair * rotation[0], pair.roll(pair.shape[-1] // 2, -1), rotation[1])
        query, key = pair.to(value.dtype).transpose(1, 3).unbind(2)
        mask = None if visible is None else visible[:, None, None]
        attended = F.scaled_dot_product_attention(query, key, value.squeeze(2).transpose(1, 2), mask)
        return self.out(attended.transpose(1, 2).flatten(2))


class SwiGlu(nn.Module):
    """Has about the weights of a plain MLP that is `ratio` times as wide."""

    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        hidden = 8 * max(round(width * ratio / 12), 1)
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class VitBlock(nn.Module):
    """Pre-norm, with LayerNorm and GELU."""

    def __init__(self, width: int, heads: int, mlp_width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, 1e-12), nn.LayerNorm(width, 1e-12)
        self.attention = Attention(width, heads)
        self.up, self.down = nn.Linear(width, mlp_width), nn.Linear(mlp_width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Block(nn.Module):
    """Pre-norm, with RMSNorm, QK-norm, rotary positions and SwiGLU."""

    def __init__(self, width: int, heads: int, mlp_ratio: float) -> None:
        super().__init__()
        self.norm, self.attention, self.mlp = RmsNorm(), Attention(width, heads, qk_norm=True), SwiGlu(width, mlp_ratio)

    def forward(self, x: Tensor, rotation: Rotation, visible: Tensor | None = None) -> Tensor:
        x = x + self.attention(self.norm(x), rotation, visible)
        return x + self.mlp(self.norm(x))


class Modulation(nn.Module):
    """adaLN-Zero for each token: a branch's input is normed, scaled and shifted, and its output gated from zero."""

    def __init__(self, condition_width: int, width: int, gated: bool = True) -> None:
        super().__init__()
        self.width, self.norm = width, RmsNorm()
        self.linear = zeroed(nn.Linear(condition_width, (2 + gated) * width))

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, ...]:
        shift, scale, *gate = self.linear(condition).split(self.width, -1)
        return torch.addcmul(shift, self.norm(x), 1 + scale), *gate


class ModulatedBlock(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: float, condition_width: int) -> None:
        super().__init__()
        self.attention, self.mlp = Attention(width, heads, qk_norm=True), SwiGlu(width, mlp_ratio)
        self.before_attention, self.before_mlp = Modulation(condition_width, width), Modulation(condition_width, width)

    def forward(self, x: Tensor, condition: Tensor, rotation: Rotation) -> Tensor:
        normed, gate = self.before_attention(x, condition)
        x = torch.addcmul(x, gate, self.attention(normed, rotation))
        normed, gate = self.before_mlp(x, condition)
        return torch.addcmul(x, gate, self.mlp(normed))
