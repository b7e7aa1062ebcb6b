"""A flow transformer for grids of latents: a trunk that reads the condition, and a shallow, wide head."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.schema import RepaConfig
from dreamloom.config.typed import Count, Length, PartsOrZero, Positive
from dreamloom.core.errors import UserError
from dreamloom.core.weights import load_weights
from dreamloom.models.rae.generator import Condition, ConditionSpec, FlowGenerator, Outputs
from dreamloom.models.rae.raev2_weights import is_ddt
from dreamloom.nn.blocks import zeroed
from dreamloom.nn.flow import Flow
from dreamloom.nn.transformer import Block, ModulatedBlock, Modulation, Rope, TimeTokens, rms_norm, sincos_positions


class LabelTokens(nn.Module):
    """Embeds class labels. The last row of the table is the learned null label of unconditional samples."""

    def __init__(self, width: int, classes: int, count: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.5 * torch.randn(classes + 1, count, width))

    def forward(self, condition: Condition) -> tuple[Tensor, None]:
        assert condition.values is not None
        return self.table.index_select(0, condition.values.where(condition.given, len(self.table) - 1)), None


class TextTokens(nn.Module):
    """Projects encoded texts. An unconditional row gets one learned null token, which also hides the text's length."""

    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.LayerNorm(text_width, elementwise_affine=False), nn.Linear(text_width, width))
        self.null = nn.Parameter(0.5 * torch.randn(width))

    def forward(self, condition: Condition) -> tuple[Tensor, Tensor]:
        assert condition.values is not None and condition.mask is not None
        first = torch.arange(condition.mask.shape[1], device=condition.mask.device) == 0
        tokens = self.embed(condition.values).float().where(condition.given[:, None, None], self.null)
        return tokens, condition.mask.where(condition.given[:, None], first)


class FlowTransformer(FlowGenerator):
    """A DiT whose head embeds x_t again and is modulated per token by the trunk. Pairs are [trunk, head].

    Args:
        hidden_size: The widths of the trunk and the head. A head narrower than a token puts a floor under the loss.
        depth: The blocks of the trunk and the head.
        num_heads: The attention heads of the trunk and the head.
        mlp_ratio: The width of the MLPs, relative to `hidden_size`.
        base_model_depth: The block whose prediction is the weak model of internal guidance.
    """

    positions: Tensor

    def __init__(
        self,
        grid: tuple[int, int],
        latent_shape: tuple[int, int],
        flow: Flow,
        condition: ConditionSpec,
        repa: RepaConfig,
        hidden_size: tuple[Count, Count] = (192, 384),
        depth: tuple[Length, PartsOrZero] = (3, 1),
        num_heads: tuple[Count, Count] = (4, 6),
        mlp_ratio: Positive = 4.0,
        base_model_depth: Length | None = None,
    ) -> None:
        super().__init__(flow, condition, repa, hidden_size, num_heads, depth[0], base_model_depth)
        channels, (width, head_width) = latent_shape[1], hidden_size
        self.time = TimeTokens(width, condition.time_tokens)
        self.condition = None
        if condition.kind == "label":
            self.condition = LabelTokens(width, condition.size, condition.label_tokens)
        elif condition.kind == "text":
            self.condition = TextTokens(width, condition.size)
        # Absolute positions are needed: latents are standardised per position, and RoPE is only relative.
        self.register_buffer("positions", sincos_positions(grid, width), persistent=False)
        self.embed, self.rope = nn.Linear(channels, width), Rope(grid, width // num_heads[0])
        self.trunk = nn.ModuleList(Block(width, num_heads[0], mlp_ratio) for _ in range(depth[0]))
        self.early = zeroed(nn.Linear(width, channels)) if self.early_depth else None
        self.aligned = nn.Linear(width, repa.z_dim or channels) if self.aligned_depth else None
        self.head_embed, self.head_rope = nn.Linear(channels, head_width), Rope(grid, head_width // num_heads[1])
        self.head = nn.ModuleList(ModulatedBlock(head_width, num_heads[1], mlp_ratio, width) for _ in range(depth[1]))
        self.before_output = Modulation(width, head_width, gated=False)
        self.output = nn.Linear(head_width, channels)

    def load_ckpt(self, weights: Mapping[str, Tensor], source: str) -> None:
        if is_ddt(weights):
            raise UserError(f"{source} holds an RAEv2 transformer. Set stage_2.target=ddt, with its sizes.")
        load_weights(self, weights, source)

    def forward(self, x_t: Tensor, t: Tensor, condition: Condition) -> Outputs:
        time, time_tokens = self.time(t)
        trunk, early, aligned = self.run_trunk(self.embed(x_t) + self.positions, time_tokens, condition)
        early = None if self.early is None or early is None else self.early(rms_norm(early))
        modulation, hidden, rotation = F.silu(trunk + time), self.head_embed(x_t).float(), self.head_rope(x_t.shape[1])
        for block in self.head:
            hidden = block(hidden, modulation, rotation)
        return Outputs(self.output(self.before_output(hidden, modulation)[0]), early, aligned)
