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
        return _rotation(F.pad(self.angles, (0, 0, 0, tokens - len(self.angles))))


class VideoRope(nn.Module):
    """A quarter of a head's channel pairs each turn with the row, the column and the frame, and a quarter do not."""

    angles: Tensor
    pace: Tensor

    def __init__(self, cells: Tensor, head_width: int) -> None:
        """`cells` [M, 2] has each token's row and column."""
        super().__init__()
        count = head_width // 8
        frequencies = 20.0 ** -(torch.arange(count) / count)
        self.register_buffer("angles", F.pad((cells[..., None] * frequencies).flatten(1), (0, 2 * count)), False)
        self.register_buffer("pace", F.pad(frequencies, (2 * count, count)), False)

    def forward(self, frames: int) -> Rotation:
        times = torch.arange(frames, device=self.pace.device)[:, None, None]
        return _rotation((self.angles + times * self.pace).flatten(0, 1))


def _rotation(angles: Tensor) -> Rotation:
    cos, sin = angles[:, None].cos(), angles[:, None].sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _turned(x: Tensor, rotation: Rotation | None) -> Tensor:
    """[B, N, heads, C] with the last N of the rotation's positions."""
    if rotation is None:
        return x
    cos, sin = (each[len(each) - x.shape[1] :] for each in rotation)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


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
        """`visible` [B, 1, N or 1, N] says which tokens each may attend to."""
        return self.attend(*self.project(x), rotation, visible)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values [B, N, heads, C], which do not know their positions yet."""
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        if self.qk_gain is not None:
            query, key = self.norm(query) * self.qk_gain[0], self.norm(key) * self.qk_gain[1]
        return query, key, value

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, rotation: Rotation | None, visible: Tensor | None
    ) -> Tensor:
        """There may be more keys than queries, which then stand at their end."""
        query, key = (_turned(each, rotation).to(value.dtype).transpose(1, 2) for each in (query, key))
        attended = F.scaled_dot_product_attention(query, key, value.transpose(1, 2), visible)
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


class _Modulated(nn.Module):
    def __init__(self, width: int, heads: int, mlp_ratio: float, condition_width: int) -> None:
        super().__init__()
        self.attention, self.mlp = Attention(width, heads, qk_norm=True), SwiGlu(width, mlp_ratio)
        self.before_attention, self.before_mlp = Modulation(condition_width, width), Modulation(condition_width, width)

    def _with_mlp(self, x: Tensor, condition: Tensor) -> Tensor:
        normed, gate = self.before_mlp(x, condition)
        return torch.addcmul(x, gate, self.mlp(normed))


class ModulatedBlock(_Modulated):
    def forward(self, x: Tensor, condition: Tensor, rotation: Rotation, visible: Tensor | None = None) -> Tensor:
        normed, gate = self.before_attention(x, condition)
        return self._with_mlp(torch.addcmul(x, gate, self.attention(normed, rotation, visible)), condition)


class CausalBlock(_Modulated):
    """For frames [B, T, M, C] with a condition each, [B, T, 1, C], which also attend to earlier ones in a cache."""

    def forward(
        self, x: Tensor, condition: Tensor, rotation: Rotation, visible: Tensor, cache: Tensor | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Also returns all keys and values. They are kept unturned, so that their frames can count from zero."""
        normed, gate = self.before_attention(x, condition)
        query, key, value = self.attention.project(normed.flatten(1, 2))
        if cache is not None:
            key, value = torch.cat([cache[:, 0], key], 1), torch.cat([cache[:, 1], value], 1)
        attended = self.attention.attend(query, key, value, rotation, visible).view_as(x)
        return self._with_mlp(torch.addcmul(x, gate, attended), condition), (key, value)
