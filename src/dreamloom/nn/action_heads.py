"""The action head, which turns the actor's output into a distribution."""

from typing import Any

from torch import Tensor, nn
from torch.distributions import Independent, Normal

from dreamloom.core.errors import UserError
from dreamloom.core.spec import Field
from dreamloom.nn.distributions import Delta, MultiCategorical, TanhNormal
from dreamloom.nn.heads import AddStateIndependentNormalScale, NormalParamExtractor


class ActionHead(nn.Module):
    """Discrete actions are categorical. The other settings are for continuous ones."""

    def __init__(self, action: Field, kind: str, scale: str, scale_mapping: str | None) -> None:
        super().__init__()
        self.classes, self.kind = action.classes, "categorical" if action.kind == "discrete" else kind
        self.size = action.width
        mapping: dict[str, Any] = {"scale_mapping": scale_mapping} if scale_mapping else {}
        try:
            extractor, shared = NormalParamExtractor(**mapping), AddStateIndependentNormalScale(self.size, **mapping)
        except ValueError as error:
            raise UserError(f"policy.params.scale_mapping: {error}") from None
        if self.kind in ("tanh_normal", "normal"):
            self.loc_and_scale = extractor if scale == "state" else shared
            self.size *= 2 if scale == "state" else 1

    def forward(self, output: Tensor) -> Any:
        if self.kind == "categorical":
            return MultiCategorical(output, self.classes)
        if self.kind == "delta":
            return Delta(output.float().tanh())
        loc, scale = self.loc_and_scale(output.float())
        if self.kind == "tanh_normal":
            return TanhNormal(loc, scale)
        return Independent(Normal(loc.tanh(), scale, validate_args=False), 1, validate_args=False)
