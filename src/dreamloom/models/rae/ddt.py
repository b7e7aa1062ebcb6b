"""The decoupled diffusion transformer (DDT, arXiv 2504.05741), in the form that RAEv2's weights have."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from dreamloom.config.schema import RepaConfig
from dreamloom.config.typed import Count, Length, PartsOrZero, Positive, Weight
from dreamloom.core.errors import UserError
from dreamloom.core.weights import load_weights
from dreamloom.models.rae.generator import Condition, ConditionSpec, FlowGenerator, Outputs
from dreamloom.models.rae.raev2_weights import convert_ddt, is_ddt
from dreamloom.nn.blocks import zeroed
from dreamloom.nn.flow import Flow
from dreamloom.nn.transformer import Attention, Rope, Rotation, SwiGlu

FREQUENCIES = 256
ROPE_PERIOD = 1e4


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
    """Embeds a number by its sines and cosines at learned frequencies."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        frequencies = torch.randn(FREQUENCIES)
        self.up, self.down = nn.Linear(2 * FREQUENCIES, width), nn.Linear(width, width)
        self.offsets, self.frequencies = _offsets(count, width), nn.Parameter(frequencies)
        for layer in (self.up, self.down):
            nn.init.normal_(layer.weight, std=0.02)

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embedding [B, 1, C] of values [B, 1, 1], and its tokens."""
        angles = math.tau * values * self.frequencies
        embedded = self.down(F.silu(self.up(torch.cat([angles.sin(), angles.cos()], -1))))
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


class _Block(nn.Module):
    """A pre-norm block whose RMSNorms have gains. If `modulated`, a condition for each token applies adaLN-Zero."""

    def __init__(self, width: int, heads: int, mlp_ratio: float, modulated: bool) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.attention = Attention(width, heads, qk_norm=True)
        self.mlp = SwiGlu(width, mlp_ratio, hidden=max(int(2 / 3 * width * mlp_ratio), 1))
        self.modulation = zeroed(nn.Linear(width, 6 * width)) if modulated else None

    def forward(self, x: Tensor, rotation: Rotation, mask: Tensor | None, condition: Tensor | None = None) -> Tensor:
        if self.modulation is None:
            x = x + self.attention(self.attention_norm(x), rotation, mask)
            return x + self.mlp(self.mlp_norm(x))
        shift, scale, gate = self.modulation(condition).unflatten(-1, (2, 3, -1)).movedim((-2, -3), (0, 1))
        normed = torch.addcmul(shift[0], self.attention_norm(x), 1 + scale[0])
        x = torch.addcmul(x, gate[0], self.attention(normed, rotation, mask))
        return torch.addcmul(x, gate[1], self.mlp(torch.addcmul(shift[1], self.mlp_norm(x), 1 + scale[1])))


class _Output(nn.Module):
    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.norm, self.modulation = nn.RMSNorm(width, 1e-6), zeroed(nn.Linear(width, 2 * width))
        self.linear = zeroed(nn.Linear(width, size))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.modulation(condition).chunk(2, -1)
        return self.linear(torch.addcmul(shift, self.norm(x), 1 + scale))


class DecoupledTransformer(FlowGenerator):
    """A trunk and a head, as in `FlowTransformer`, with RAEv2's layers and default sizes. Pairs are [trunk, head].

    It has no absolute positions, projects the trunk's output to the head's width, and modulates its early output.

    Args:
        hidden_size: The widths of the trunk and the head.
        depth: The blocks of the trunk and the head.
        num_heads: The attention heads of the trunk and the head.
        mlp_ratio: The width of the MLPs, relative to `hidden_size`.
        patch_size: The side of the square of latent tokens in one token of the network. A pair must have equal entries.
        base_model_depth: The block whose prediction is the weak model of internal guidance.
        base_model_coeff: The weight of that prediction's loss.
    """

    def __init__(
        self,
        grid: tuple[int, int],
        latent_shape: tuple[int, int],
        flow: Flow,
        condition: ConditionSpec,
        repa: RepaConfig,
        hidden_size: tuple[Count, Count] = (1152, 2048),
        depth: tuple[Length, PartsOrZero] = (28, 2),
        num_heads: tuple[Count, Count] = (16, 16),
        mlp_ratio: Positive = 4.0,
        patch_size: Length | tuple[Length, Length] = 1,
        base_model_depth: Length | None = None,
        base_model_coeff: Weight = 1.0,
    ) -> None:
        super().__init__(flow, condition, repa, hidden_size, num_heads, depth[0], base_model_depth)
        patch, head_patch = (patch_size, patch_size) if isinstance(patch_size, int) else patch_size
        if patch != head_patch or grid[0] % patch or grid[1] % patch:
            raise UserError(
                f"stage_2.params.patch_size must be the same for trunk and head, and divide the {grid[0]}×{grid[1]} "
                f"latent tokens, but is {[patch, head_patch]}."
            )
        if repa.use_repa and patch > 1 and not repa.target_encoder:
            raise UserError("With stage_2.params.patch_size above 1, REPA needs repa.target_encoder.")
        self.patch, self.min_t, self.early_weight = patch, flow.t_eps, base_model_coeff
        channels, (width, head_width) = latent_shape[1], hidden_size
        self.embed, self.head_embed = (PatchEmbedding(channels, size, grid, patch) for size in hidden_size)
        self.time = FourierTokens(width, condition.time_tokens)
        self.condition = None
        if condition.kind == "nwm":
            self.condition = NavigationTokens(width, condition, PatchEmbedding(channels, width, grid, patch))
        elif condition.kind != "none":
            self.condition = (LabelTokens if condition.kind == "label" else TextTokens)(width, condition)
        cells = (grid[0] // patch, grid[1] // patch)
        self.rope = Rope(cells, width // num_heads[0], ROPE_PERIOD)
        self.trunk = nn.ModuleList(_Block(width, num_heads[0], mlp_ratio, False) for _ in range(depth[0]))
        self.early = _Output(width, channels * patch**2) if self.early_depth else None
        self.aligned = nn.Linear(width, repa.z_dim or channels) if self.aligned_depth else None
        self.to_head = nn.Identity() if width == head_width else nn.Linear(width, head_width)
        self.head_rope = Rope(cells, head_width // num_heads[1], ROPE_PERIOD)
        self.head = nn.ModuleList(_Block(head_width, num_heads[1], mlp_ratio, True) for _ in range(depth[1]))
        self.output = _Output(head_width, channels * patch**2)

    def load_ckpt(self, weights: Mapping[str, Tensor], source: str) -> None:
        load_weights(self, convert_ddt(weights, self, source) if is_ddt(weights) else weights, source)

    def forward(self, x_t: Tensor, t: Tensor, condition: Condition) -> Outputs:
        time, time_tokens = self.time(t)
        trunk, early, aligned = self.run_trunk(self.embed(x_t).float(), time_tokens, condition)
        if self.early is not None and early is not None:
            features = F.silu(early + time)
            early = self.embed.unpatch(self.early(features, F.silu(features)))
        modulation = F.silu(self.to_head(F.silu(trunk + time)))
        hidden, rotation = self.head_embed(x_t).float(), self.head_rope(trunk.shape[1])
        for block in self.head:
            hidden = block(hidden, rotation, None, modulation)
        return Outputs(self.embed.unpatch(self.output(hidden, modulation)), early, aligned)
