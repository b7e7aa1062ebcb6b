"""The parts of the latent that are not learned: standardised vectors and one-hot discrete values."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.batched import Observation, without_padding
from dreamloom.core.spec import Field
from dreamloom.nn.blocks import RunningMoments
from dreamloom.nn.distributions import MultiCategorical

KNEE = 3.0  # in standard deviations
RATE = 0.002


class Vectors(nn.Module):
    """Maps all vector fields to k·asinh(x / k), where x is standardised and k is `KNEE`. That tames outliers."""

    low: Tensor
    high: Tensor
    bounds: Tensor

    def __init__(self, fields: dict[str, Field], extra: int) -> None:
        """`extra` values that are no part of the observation follow the fields'."""
        super().__init__()
        self.fields, self.size = fields, sum(field.width for field in fields.values()) + extra
        self.moments = RunningMoments((self.size,), RATE, shared_floor=False)
        self.register_buffer("low", torch.full((self.size,), torch.finfo().max))
        self.register_buffer("high", -self.low)
        self.register_buffer("bounds", torch.zeros(2, self.size))  # of the latent

    def join(self, observation: Observation, extra: list[Tensor]) -> Tensor:
        return torch.cat([*(without_padding(observation, key) for key in self.fields), *extra], -1)

    def encode(self, values: Tensor) -> Tensor:
        return KNEE * (self.moments(values) / KNEE).asinh()

    def decode(self, latent: Tensor) -> tuple[Observation, Tensor]:
        """Return the fields and the `extra` values."""
        values = self.moments.restore(KNEE * (latent / KNEE).sinh())
        values = values.where(self.high > self.low, self.moments.mean)
        widths = [field.width for field in self.fields.values()]
        *parts, extra = values.split([*widths, self.size - sum(widths)], -1)
        return dict(zip(self.fields, parts, strict=True)), extra

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Add values [B, D] to the statistics. `bounds` become their range, widened by a quarter on each side."""
        self.moments.update(values)
        self.low.copy_(self.low.minimum(values.amin(0)))
        self.high.copy_(self.high.maximum(values.amax(0)))
        margin = (self.high - self.low) / 4
        self.bounds.copy_(self.encode(torch.stack([self.low - margin, self.high + margin])))


class Categories:
    """The one-hot codes of all discrete fields, which the dynamics predict as logits."""

    def __init__(self, fields: dict[str, Field]) -> None:
        self.fields = fields
        classes = tuple(count for field in fields.values() for count in field.classes)
        self.joined = Field("discrete", (len(classes),), classes)
        self.size = self.joined.width

    def encode(self, observation: Observation) -> Tensor:
        return self.joined.features(torch.cat([without_padding(observation, key) for key in self.fields], -1))

    def decode(self, latent: Tensor) -> Observation:
        sizes = [len(field.classes) for field in self.fields.values()]
        return dict(zip(self.fields, self.joined.argmax(latent).split(sizes, -1), strict=True))

    def sample(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Return one-hot samples by the Gumbel-max trick, with the Gumbel noise made from standard normal `noise`."""
        uniform = (0.5 + 0.5 * torch.erf(noise * 0.5**0.5)).clamp(1e-7, 1 - 1e-7)
        return self.joined.features(self.joined.argmax(logits - (-uniform.log()).log()))

    def errors(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the cross-entropy with the one-hot `target`, averaged over the entries."""
        classes = self.joined.classes
        if len(set(classes)) == 1:
            log_probs = F.log_softmax(logits.unflatten(-1, (len(classes), -1)), -1).flatten(-2)
        else:
            log_probs = torch.cat(MultiCategorical(logits, classes).log_probs, -1)
        return -(log_probs * target).sum(-1) / len(classes)
