"""The loss and the guided sampler that the flow transformers for images share."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.schema import GuidanceConfig, RepaConfig
from dreamloom.core.batched import Metrics
from dreamloom.core.errors import UserError
from dreamloom.models.rae.conditions import Condition, ConditionSpec
from dreamloom.models.rae.guidance import guided
from dreamloom.nn.flow import Flow, Network
from dreamloom.nn.transformer import check_heads


class NoisyBatch(NamedTuple):
    """A batch with its noise and times, so that the loss does not depend on how it is split into micro-batches."""

    latents: Tensor  # [B, N, C]
    condition: Condition
    noise: Tensor  # [B, N, C]
    t: Tensor  # [B, 1, 1]


class Outputs(NamedTuple):
    full: Tensor
    early: Tensor | None  # the weak prediction of internal guidance
    aligned: Tensor | None  # REPA's estimate of the clean tokens


class FlowGenerator(nn.Module):
    """A subclass defines `forward(x_t, t, condition)`, which returns `Outputs`."""

    condition: nn.Module | None  # maps a `Condition` to tokens, and to their mask if they are padded
    early: nn.Module | None
    aligned: nn.Module | None
    early_weight = 1.0
    min_t = 0.0  # Velocities are (x_t − x) / max(t, min_t), as targets and in sampling.
    patch = 1  # the side of the square of latent tokens that one token of the network covers

    def __init__(
        self,
        flow: Flow,
        condition: ConditionSpec,
        repa: RepaConfig,
        hidden_size: tuple[int, int],
        num_heads: tuple[int, int],
        trunk_depth: int,
        early_depth: int | None,
    ) -> None:
        super().__init__()
        for size, heads in zip(hidden_size, num_heads, strict=True):
            check_heads(size, heads, "stage_2.params.hidden_size and num_heads", multiple=4)
        self.flow, self.conditional, self.repa_weight = flow, condition.kind != "none", repa.repa_coeff
        self.early_depth, self.aligned_depth = early_depth, repa.repa_layer_depth if repa.use_repa else None
        taps = {"stage_2.params.base_model_depth": self.early_depth, "repa.repa_layer_depth": self.aligned_depth}
        for key, tap in taps.items():
            if tap and tap > trunk_depth:
                raise UserError(f"{key} is {tap}, but the trunk has {trunk_depth} block(s). Lower it.")

    def trunk_input(self, patches: Tensor, time_tokens: Tensor, condition: Condition) -> tuple[Tensor, Tensor | None]:
        """Return the patches followed by the time's and the condition's tokens, and the attention mask of a text."""
        if self.condition is None:
            return torch.cat([patches, time_tokens], 1), None
        tokens, mask = self.condition(condition)
        if mask is not None:
            mask = F.pad(mask, (patches.shape[1] + time_tokens.shape[1], 0), value=True)[:, None, None]
        return torch.cat([patches, time_tokens, tokens], 1), mask

    def loss(self, batch: NoisyBatch, repa_targets: Tensor | None = None) -> tuple[Tensor, Metrics]:
        """Return flow + early_weight · early flow + repa_coeff · REPA. REPA's default targets are the latents."""
        x, condition, noise, t = batch
        outputs = self(self.flow.mix(x, noise, t), t, condition)
        if self.min_t:
            noise = self.flow.mix(x, noise, t / t.clamp(min=self.min_t))
        total = self.flow.error(outputs.full, x, noise, t).mean()
        terms = {"flow": total}
        if outputs.early is not None:
            terms["early_flow"] = self.flow.error(outputs.early, x, noise, t).mean()
            total = total + self.early_weight * terms["early_flow"]
        if outputs.aligned is not None:
            terms["repa"] = F.mse_loss(outputs.aligned.float(), x if repa_targets is None else repa_targets)
            total = total + self.repa_weight * terms["repa"]
        return total, terms

    def sample(self, noise: Tensor, condition: Condition, guidance: GuidanceConfig) -> Tensor:
        return self.flow.sample(self.guided(condition, guidance), noise, self.min_t)

    def guided(self, condition: Condition, guidance: GuidanceConfig) -> Network:
        def network(x_t: Tensor, t: Tensor, use_condition: bool) -> tuple[Tensor, Tensor | None]:
            return self(x_t, t, condition.dropped(not use_condition))[:2]

        return guided(network, guidance, self.conditional)
