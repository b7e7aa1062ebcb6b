"""The DDT's conditioning tokens: the flow time, and a class label, a text, or past frames with a move."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn

from dreamloom.models.rae.conditions import Condition, ConditionSpec

FREQUENCIES = 256


def _offsets(count: int, width: int) -> nn.Parameter:
    """Return the learned vectors that turn one embedding into `count` tokens."""
    return nn.Parameter(torch.randn(count, width) / math.sqrt(width))


class PatchEmbedding(nn.Linear):
    """Maps latents [..., N, C] to one token for each square of `patch` × `patch`."""

    def __init__(self, channels: int, width: int, grid: tuple[int, int], patch: int) -> None:
        super().__init__(channels * patch**2, width)
        self.sizes = {"h": grid[0] // patch, "p": patch, "q": patch}
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, latents: Tensor) -> Tensor:
        return super().forward(rearrange(latents, "... (h p w q) c -> ... (h w) (c p q)", **self.sizes))

    def unpatch(self, patches: Tensor) -> Tensor:
        """Rearrange an output layer's patches into latents [B, N, C]."""
        return rearrange(patches, "b (h w) (p q c) -> b (h p w q) c", **self.sizes)


class FourierTokens(nn.Module):
    """Embeds a number by its sines and cosines at fixed random frequencies."""

    frequencies: Tensor

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.randn(FREQUENCIES))
        self.up, self.down = nn.Linear(2 * FREQUENCIES, width), nn.Linear(width, width)
        self.offsets = _offsets(count, width)
        for layer in (self.up, self.down):
            nn.init.normal_(layer.weight, std=0.02)

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding [B, 1, C] of values [B, 1, 1], and its tokens."""
        angles = math.tau * values * self.frequencies
        embedded = self.down(nn.functional.silu(self.up(torch.cat([angles.sin(), angles.cos()], -1))))
        return embedded, embedded + self.offsets


class LabelTokens(nn.Module):
    """The last row of the table is the null label."""

    def __init__(self, width: int, spec: ConditionSpec) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(spec.size + 1, width))
        self.offsets = _offsets(spec.label_tokens, width)

    def forward(self, condition: Condition) -> tuple[Tensor, None]:
        assert condition.values is not None
        rows = self.table.index_select(0, condition.values.where(condition.given, len(self.table) - 1))
        return rows[:, None] + self.offsets, None


class TextTokens(nn.Module):
    """An unconditional row has all its text tokens masked, like an empty text."""

    def __init__(self, width: int, spec: ConditionSpec) -> None:
        super().__init__()
        self.norm, self.embed = nn.RMSNorm(spec.size, 1e-6), nn.Linear(spec.size, width)

    def forward(self, condition: Condition) -> tuple[Tensor, Tensor]:
        assert condition.values is not None and condition.mask is not None
        return self.embed(self.norm(condition.values)), condition.mask & condition.given[:, None]


class NavigationTokens(nn.Module):
    """Embeds the context frames, the move and its duration. For an unconditional row, all three are zero."""

    def __init__(self, width: int, spec: ConditionSpec, frames: PatchEmbedding) -> None:
        super().__init__()
        self.frames, self.move, self.duration = frames, nn.Linear(3, width), FourierTokens(width, 1)
        self.offsets = _offsets(spec.label_tokens, width)

    def forward(self, condition: Condition) -> tuple[Tensor, None]:
        assert condition.values is not None and condition.move is not None
        given = condition.given[:, None, None]
        frames = self.frames(condition.values * given[..., None]).flatten(1, 2)
        move, duration = (condition.move[:, None] * given).split([3, 1], -1)
        return torch.cat([frames, self.move(move) + self.offsets, self.duration(duration)[1]], 1), None
