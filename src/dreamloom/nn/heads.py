"""Modules that turn a network's output into a distribution over actions, or into a normal's location and scale."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import AffineTransform, Independent, Normal, TransformedDistribution

from dreamloom.core.errors import UserError
from dreamloom.core.spec import Field
from dreamloom.nn.distributions import Delta, MultiCategorical, TanhNormal


def scale_function(name: str) -> Callable[[Tensor], Tensor]:
    """Return the scale mapping of that name. `biased_softplus_B[_MIN]` maps 0 to B and stays above MIN."""
    plain: dict[str, Any] = {"softplus": F.softplus, "exp": torch.exp, "relu": torch.relu, "none": torch.positive}
    plain["expln"] = _expln
    if name in plain:
        return plain[name]
    number = r"(\d*\.?\d+(?:[eE]-?\d+)?)"
    if biased := re.fullmatch(rf"biased_softplus(?:_{number}(?:_{number})?)?", name):
        at_zero, minimum = float(biased[1] or 1), float(biased[2] or 0.01)
        if at_zero <= minimum:
            raise ValueError(f"The scale mapping '{name}' needs its value at zero above its minimum, {minimum}.")
        gap = at_zero - minimum
        return partial(_biased_softplus, shift=gap + math.log(-math.expm1(-gap)), minimum=minimum)
    raise ValueError(
        f"Unknown scale mapping '{name}'. Use softplus, exp, expln, relu, none or biased_softplus_B[_MIN]."
    )


def _expln(x: Tensor) -> Tensor:
    """Return exp(x) for x ≤ 0 and 1 + ln(1 + x) above (Rückstieß et al., 2008).

    Each branch gets a clamped input, since an overflow in the unused one would make the gradient NaN.
    """
    return torch.where(x <= 0, x.clamp(max=0).exp(), x.clamp(min=0).log1p() + 1)


def _biased_softplus(x: Tensor, shift: float, minimum: float) -> Tensor:
    return F.softplus(x + shift) + minimum


class NormalParamExtractor(nn.Module):
    """Splits the last dimension into loc and scale = max(mapping(raw), `scale_lb`). Further inputs pass through."""

    def __init__(self, scale_mapping: str = "biased_softplus_1.0", scale_lb: float = 1e-4) -> None:
        super().__init__()
        self.scale_mapping, self.scale_lb = scale_mapping, scale_lb
        self._map = scale_function(scale_mapping)

    def forward(self, params: Tensor, *others: Any) -> tuple[Any, ...]:
        if params.ndim == 0 or params.shape[-1] % 2:
            raise ValueError(
                f"The last dimension must split evenly into loc and scale, but the shape is {params.shape}."
            )
        loc, raw = params.chunk(2, -1)
        return loc, self._map(raw).clamp(min=self.scale_lb), *others


class NormalParamWrapper(nn.Module):
    """Applies `NormalParamExtractor` to the first output of `operator`."""

    def __init__(self, operator: nn.Module, scale_mapping: str = "biased_softplus_1.0", scale_lb: float = 1e-4) -> None:
        super().__init__()
        self.operator, self.extractor = operator, NormalParamExtractor(scale_mapping, scale_lb)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        output = self.operator(*args, **kwargs)
        return self.extractor(output) if isinstance(output, Tensor) else self.extractor(*output)


class AddStateIndependentNormalScale(nn.Module):
    """Adds a learned scale, the same for every state, to a given loc. Further inputs pass through."""

    def __init__(
        self, scale_shape: int | Sequence[int] = (), scale_mapping: str = "exp", scale_lb: float = 1e-4
    ) -> None:
        super().__init__()
        self.scale_mapping, self.scale_lb = scale_mapping, scale_lb
        self._map = scale_function(scale_mapping)
        self.state_independent_scale = nn.Parameter(torch.zeros(scale_shape))

    def forward(self, loc: Tensor, *others: Any) -> tuple[Any, ...]:
        shape = self.state_independent_scale.shape
        if loc.shape[max(loc.ndim - len(shape), 0) :] != shape:
            raise RuntimeError(f"The last dimensions of loc, {tuple(loc.shape)}, must be scale_shape, {tuple(shape)}.")
        return loc, self._map(self.state_independent_scale).clamp(min=self.scale_lb).expand_as(loc), *others


class _Normal(Normal):
    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Avoid `torch.normal`, which reads the scale back from the device to check its sign."""
        return self.rsample(sample_shape).detach()


class _Scaled(TransformedDistribution):
    """`gain` × a distribution's samples. The entropy is the unscaled one, so that a bonus cannot inflate the gain."""

    def __init__(self, base: Any, gain: Tensor) -> None:
        super().__init__(base, AffineTransform(0.0, gain, event_dim=1), validate_args=False)
        self.gain = gain

    @property
    def mode(self) -> Tensor:
        return self.gain * self.base_dist.mode

    def log_prob(self, value: Tensor) -> Tensor:
        unit = value / self.gain
        if isinstance(self.base_dist, TanhNormal) and not value.requires_grad:
            # Near ±1 the gain's gradient grows as 1 / (1 − u²), and would drown all others. This caps it at 100.
            unit = unit.detach().lerp(unit, (100 * (1 - unit.detach().square())).clamp(0, 1))
        return self.base_dist.log_prob(unit) - self.gain.log().sum()

    def entropy(self) -> Tensor:
        return self.base_dist.entropy()


class ActionHead(nn.Module):
    """Discrete actions are categorical. The other settings are for continuous ones.

    An action with its own `limits` is multiplied by a learned gain. That starts at 1, so a loaded policy acts as it
    did, and can then grow into wider bounds than those it was trained with.
    """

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
        self.log_gain = nn.Parameter(torch.zeros(action.width)) if action.limits else None

    def forward(self, output: Tensor) -> Any:
        if self.kind == "categorical":
            return MultiCategorical(output, self.classes)
        gain = None if self.log_gain is None else self.log_gain.exp()
        if self.kind == "delta":
            return Delta(output.float().tanh() * (1 if gain is None else gain))
        loc, scale = self.loc_and_scale(output.float())
        if self.kind == "tanh_normal":
            distribution: Any = TanhNormal(loc, scale)
        else:
            distribution = Independent(_Normal(loc.tanh(), scale, validate_args=False), 1, validate_args=False)
        return distribution if gain is None else _Scaled(distribution, gain)

    def _load_from_state_dict(self, weights: dict[str, Any], prefix: str, *others: Any) -> None:
        if self.log_gain is not None:
            weights.setdefault(f"{prefix}log_gain", torch.zeros_like(self.log_gain))
        super()._load_from_state_dict(weights, prefix, *others)
