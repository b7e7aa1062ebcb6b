"""A generator's conditioning tokens: the flow time, and a class label or a text."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn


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
