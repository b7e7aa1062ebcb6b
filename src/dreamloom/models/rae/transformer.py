"""A flow transformer for grids of latents: a trunk that reads the condition, and a shallow, wide head."""

import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.schema import RepaConfig
from dreamloom.config.typed import Count, Layers, Length, Positive
from dreamloom.models.rae.conditions import Condition, ConditionSpec, LabelTokens, TextTokens
from dreamloom.models.rae.generator import FlowGenerator, Outputs
from dreamloom.nn.blocks import zeroed
from dreamloom.nn.flow import Flow
from dreamloom.nn.transformer import Block, ModulatedBlock, Modulation, RmsNorm, Rope, TimeTokens, sincos_positions


class FlowTransformer(FlowGenerator):
    """A DiT whose head embeds x_t again and is modulated per token by the trunk. Pairs are [trunk, head]."""

    positions: Tensor

    def __init__(
        self,
        grid: tuple[int, int],
        latent_shape: tuple[int, int],
        flow: Flow,
        condition: ConditionSpec,
        repa: RepaConfig,
        hidden_size: tuple[Count, Count] = (192, 384),
        depth: tuple[Length, Layers] = (3, 1),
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
        self.embed, self.rope, self.norm = nn.Linear(channels, width), Rope(grid, width // num_heads[0]), RmsNorm()
        self.trunk = nn.ModuleList(Block(width, num_heads[0], mlp_ratio) for _ in range(depth[0]))
        self.early = zeroed(nn.Linear(width, channels)) if self.early_depth else None
        self.aligned = nn.Linear(width, repa.z_dim or channels) if self.aligned_depth else None
        self.head_embed, self.head_rope = nn.Linear(channels, head_width), Rope(grid, head_width // num_heads[1])
        self.head = nn.ModuleList(ModulatedBlock(head_width, num_heads[1], mlp_ratio, width) for _ in range(depth[1]))
        self.before_output = Modulation(width, head_width, gated=False)
        self.output = nn.Linear(head_width, channels)

    def forward(self, x_t: Tensor, t: Tensor, condition: Condition) -> Outputs:
        count, (time, time_tokens) = x_t.shape[1], self.time(t)
        hidden, mask = self.trunk_input(self.embed(x_t) + self.positions, time_tokens, condition)
        rotation, early, aligned = self.rope(hidden.shape[1]), None, None
        for depth, block in enumerate(self.trunk, 1):
            hidden = block(hidden, rotation, mask)
            if self.early is not None and depth == self.early_depth:
                early = self.early(self.norm(hidden[:, :count]))
            if self.aligned is not None and depth == self.aligned_depth:
                aligned = self.aligned(hidden[:, :count])
        modulation = F.silu(hidden[:, :count] + time)
        hidden, rotation = self.head_embed(x_t).float(), self.head_rope(count)
        for block in self.head:
            hidden = block(hidden, modulation, rotation)
        return Outputs(self.output(self.before_output(hidden, modulation)[0]), early, aligned)
