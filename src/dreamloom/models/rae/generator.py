"""What the flow transformers for images share: their conditions, their loss and their guided sampler."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.schema import GuidanceConfig, RepaConfig
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Metrics
from dreamloom.nn.flow import Flow, Network
from dreamloom.nn.transformer import check_heads


@dataclass(frozen=True)
class ConditionSpec:
    kind: Literal["none", "label", "text", "nwm"] = "none"
    size: int = 0  # the number of classes, or the width of the text encoder
    time_tokens: int = 1
    label_tokens: int = 1  # in navigation, the tokens of the move


class Condition(NamedTuple):
    given: Tensor  # [B], false for the rows that are to be unconditional
    values: Tensor | None = None  # labels [B], encoded texts [B, L, D], or the latents of context frames [B, K, N, C]
    mask: Tensor | None = None  # [B, L], false for a text's padding
    move: Tensor | None = None  # [B, 4] in navigation: dx, dy, dyaw and the time to the predicted frame

    def dropped(self, rows: Tensor | bool) -> "Condition":
        return self._replace(given=self.given & (~rows if isinstance(rows, Tensor) else not rows))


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
    rope: nn.Module
    trunk: nn.ModuleList
    early: nn.Module | None
    aligned: nn.Module | None
    early_weight = 1.0
    min_t = 0.0  # Velocities are (x_t − x) / max(t, min_t), as targets and in sampling.
    patch = 1  # the side of the square of latent tokens that one token of the network covers
    head: nn.ModuleList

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

    @property
    def repeated_blocks(self) -> list[nn.Module]:
        """The blocks to compile one by one, if there are so many that compiling the whole loss would take minutes."""
        return [*self.trunk, *self.head] if len(self.trunk) >= 8 else []

    def run_trunk(self, patches: Tensor, time_tokens: Tensor, condition: Condition) -> Outputs:
        """Return the patches' states after the trunk and after the early output's block, and REPA's estimate.

        The trunk's input is the patches, followed by the tokens of the time and of the condition.
        """
        count, early, aligned = patches.shape[1], None, None
        *tokens, mask = (None,) if self.condition is None else self.condition(condition)
        if mask is not None:
            mask = F.pad(mask, (count + time_tokens.shape[1], 0), value=True)[:, None, None]
        hidden = torch.cat([patches, time_tokens, *tokens], 1)
        rotation = self.rope(hidden.shape[1])
        for depth, block in enumerate(self.trunk, 1):
            hidden = block(hidden, rotation, mask)
            if self.early is not None and depth == self.early_depth:
                early = hidden[:, :count]
            if self.aligned is not None and depth == self.aligned_depth:
                aligned = self.aligned(hidden[:, :count])
        return Outputs(hidden[:, :count], early, aligned)

    def loss(self, batch: NoisyBatch, repa_targets: Tensor | None = None) -> tuple[Tensor, Metrics]:
        """Return flow + early_weight · early flow + repa_coeff · REPA. REPA's default targets are the latents."""
        x, condition, noise, t = batch
        outputs = self(x.lerp(noise, t), t, condition)
        if self.min_t:
            noise = x.lerp(noise, t / t.clamp(min=self.min_t))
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
        """Return a network that predicts weak + scale·(strong − weak) for t in [t_min, t_max], as x or as a velocity.

        Internal guidance takes the early prediction as the weak one, at no further cost. Classifier-free guidance takes
        a second pass without the condition, in which internal guidance may have a scale of its own.
        """
        cfg, ig = guidance.cfg, guidance.ig

        def internal(x_t: Tensor, t: Tensor, dropped: bool) -> Tensor:
            full, early = self(x_t, t, condition.dropped(dropped))[:2]
            scale = ig.unconditional_scale if dropped and ig.unconditional_scale is not None else ig.scale
            if early is None or scale == 1 or not ig.t_min <= t.flatten()[0].item() <= ig.t_max:
                return full.float()
            return torch.lerp(early.float(), full.float(), scale)

        def predict(x_t: Tensor, t: Tensor) -> Tensor:
            if self.conditional and cfg.scale != 1 and cfg.t_min <= t.flatten()[0].item() <= cfg.t_max:
                return torch.lerp(internal(x_t, t, True), internal(x_t, t, False), cfg.scale)
            return internal(x_t, t, False)

        return predict
