"""Distributions over actions, and sampling of classes from given random numbers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution, constraints

GROUP = 16  # classes in a group of `sample_class`


def sample_class(logits: Tensor, uniform: Tensor) -> Tensor:
    """Sample from logits [classes, ...] by the inverse CDF, in float32, since bfloat16 rounds rare classes away."""
    logits = logits.detach().float()
    weights = (logits - logits.amax(0)).clamp_(min=-40).exp_()  # Denormals are slow.
    if len(weights) % GROUP:
        cdf = _running_sums(weights)
        return cdf.lt_(uniform * cdf[-1]).sum(0).long()  # Floats are summed faster than booleans.
    groups = weights.unflatten(0, (-1, GROUP))  # Finding the group first spares most of the running sums.
    cdf = _running_sums(groups.sum(1))
    target = uniform * cdf[-1]
    group = (cdf[:-1] < target).sum(0, keepdim=True)
    within = _running_sums(groups.gather(0, group[None].expand(1, *groups.shape[1:]))[0])
    below = target - cdf.gather(0, group)[0] + within[-1]
    return GROUP * group[0] + (within[:-1] < below.minimum(within[-1])).sum(0)


def _running_sums(x: Tensor) -> Tensor:
    """Return `x.cumsum(0)`. On a CPU a triangular matmul is much faster, but on a GPU it may round to TF32."""
    with torch.autocast(x.device.type, enabled=False):
        return (torch.ones(len(x), len(x)).tril() @ x.flatten(1)).view_as(x) if x.is_cpu else x.cumsum(0)


class MultiCategorical:
    """Independent categorical distributions, one for each entry of `classes`, from logits [..., sum(classes)]."""

    def __init__(self, logits: Tensor, classes: tuple[int, ...]) -> None:
        self.classes = classes
        self.log_probs = [F.log_softmax(part, -1) for part in logits.float().split(list(classes), -1)]

    def sample(self) -> Tensor:
        """Sample by the inverse CDF, which is several times as fast as `multinomial` and needs no host read."""
        choices = []
        for part in self.log_probs:
            cdf = part.detach().exp().cumsum(-1)
            # Scaled by the total, or rounding could pick a last class that has no probability.
            uniform = torch.rand(*part.shape[:-1], 1, device=part.device) * cdf[..., -1:]
            choices.append((cdf[..., :-1] <= uniform).sum(-1))
        return torch.stack(choices, -1)

    def tempered(self, temperature: float) -> "MultiCategorical":
        """Return the distribution with probabilities proportional to p^(1 / `temperature`)."""
        return MultiCategorical(torch.cat(self.log_probs, -1) / temperature, self.classes)

    def masked(self, allowed: Tensor | None) -> "MultiCategorical":
        """Return the distribution over the classes that are `allowed` [..., sum(classes)]. None allows all."""
        if allowed is None:
            return self
        return MultiCategorical(torch.cat(self.log_probs, -1).where(allowed, -1e30), self.classes)

    @property
    def mode(self) -> Tensor:
        return torch.stack([part.argmax(-1) for part in self.log_probs], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        chosen = [part.gather(-1, action[..., index, None]) for index, part in enumerate(self.log_probs)]
        return torch.cat(chosen, -1).sum(-1)

    def entropy(self) -> Tensor:
        joined = torch.cat(self.log_probs, -1)
        return -(joined.exp() * joined).sum(-1)


class Delta(Distribution):
    """A point mass at `param`. The last dimension is the event, unless the two shapes are given."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(
        self,
        param: Tensor,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        batch_shape: Sequence[int] | None = None,
        event_shape: Sequence[int] | None = None,
    ) -> None:
        if event_shape is None:
            event_shape = param.shape[-1:] if batch_shape is None else param.shape[len(batch_shape) :]
        if batch_shape is None:
            batch_shape = param.shape[: param.ndim - len(event_shape)]
        self.param, self.atol, self.rtol = param, atol, rtol
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)

    def update(self, param: Tensor) -> None:
        self.param = param

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Delta":
        param = self.param.expand((*batch_shape, *self.event_shape))
        return type(self)(param, self.atol, self.rtol, batch_shape, self.event_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.param.expand((*sample_shape, *self.param.shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        """Return +∞ where every component has |x − p| < atol + rtol·|p|, else −∞."""
        near = (value - self.param).abs() < self.atol + self.rtol * self.param.abs()
        if self.event_shape:
            near = near.flatten(-len(self.event_shape)).all(-1)
        return torch.where(near, math.inf, -math.inf).to(torch.result_type(value, 1.0))

    @property
    def mean(self) -> Tensor:
        return self.param

    mode = deterministic_sample = mean


class TanhNormal(Distribution):
    """tanh(x) for x ~ N(loc, scale²), on [-1, 1]. The last dimension is the event."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.independent(constraints.interval(-1.0, 1.0), 1)
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        self.loc, self.scale = torch.broadcast_tensors(loc, scale)
        self._last_sample: tuple[Tensor, Tensor] | None = None  # tanh(x) and x
        super().__init__(self.loc.shape[:-1], self.loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "TanhNormal":
        return type(self)(self.loc.expand((*batch_shape, *self.event_shape)), self.scale)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = torch.randn((*sample_shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)
        x = torch.addcmul(self.loc, noise, self.scale)
        self._last_sample = (x.tanh(), x)
        return self._last_sample[0]

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-density. It is finite at ±1, and exact for the last sample even if tanh rounded that to ±1.

        The Jacobian term is log(1 − tanh²x) = 2(log 2 − x − softplus(−2x)), which avoids cancellation.
        """
        if self._last_sample is not None and value is self._last_sample[0]:
            x = self._last_sample[1]
        else:
            edge = 1 - torch.finfo(value.dtype).eps
            x = value.clamp(-edge, edge).atanh()
        normal = -0.5 * ((x - self.loc) / self.scale).square() - self.scale.log() - 0.5 * math.log(2 * math.pi)
        return (normal - 2 * (math.log(2) - x - F.softplus(-2 * x))).sum(-1)

    def entropy(self) -> Tensor:
        """Return an unbiased, differentiable estimate from one sample, since there is no closed form."""
        fresh = TanhNormal(self.loc, self.scale)
        return -fresh.log_prob(fresh.rsample())

    @property
    def mode(self) -> Tensor:
        """Return tanh(loc), which is the median: the density's own peaks lie near ±1 when the scale is large."""
        return self.loc.tanh()

    deterministic_sample = mode
