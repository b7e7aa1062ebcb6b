"""Codecs for fields other than cameras: vectors, discrete values and grids of category codes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.interfaces import Observation, without_padding
from dreamloom.core.spec import Field
from dreamloom.nn.blocks import RunningMoments, mlp, normal_cdf, normalised, zeroed
from dreamloom.nn.distributions import MultiCategorical

KNEE = 3.0  # in standard deviations
RATE = 0.002  # of the running statistics
CODES = 256
TURNS = (0.7548776662, 0.5698402910)  # the R2 low-discrepancy sequence (Roberts, 2018)


class VectorsCodec(nn.Module):
    """Maps all vector fields to k·asinh(x / k), where x is standardised and k is `KNEE`. That compresses outliers."""

    def __init__(self, fields: dict[str, Field], extra: int) -> None:
        """`extra` counts further values, such as sprite positions, that follow those of the fields."""
        super().__init__()
        self.fields, self.size = fields, sum(field.width for field in fields.values()) + extra
        self.moments = RunningMoments((self.size,), RATE, shared_floor=False)
        self.low = nn.Buffer(torch.full((self.size,), torch.finfo().max))
        self.high = nn.Buffer(-self.low)
        self.bounds = nn.Buffer(torch.zeros(2, self.size))  # of the latent

    def join(self, observation: Observation, extra: list[Tensor]) -> Tensor:
        return torch.cat([*(without_padding(observation, key) for key in self.fields), *extra], -1)

    def encode(self, values: Tensor) -> Tensor:
        x = self.moments(values) / KNEE
        size = x.abs().clamp(max=1e18)  # Its square stays finite.
        return KNEE * x.sign() * (size + (size.square() + 1).sqrt()).log()  # On a CPU, `asinh` takes ten times as long.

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


class CategoriesCodec:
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
        uniform = normal_cdf(noise).clamp(1e-7, 1 - 1e-7)
        return self.joined.features(self.joined.argmax(logits - (-uniform.log()).log()))

    def errors(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the cross-entropy with the one-hot `target`, averaged over the entries."""
        classes = self.joined.classes
        if len(set(classes)) == 1:
            log_probs = F.log_softmax(logits.unflatten(-1, (len(classes), -1)), -1).flatten(-2)
        else:
            log_probs = torch.cat(MultiCategorical(logits, classes).log_probs, -1)
        return -(log_probs * target).sum(-1) / len(classes)


class GridCodec(nn.Module):
    """An MLP autoencoder of a grid of categories. Each is a fixed point on a torus, so near numbers are not alike."""

    def __init__(self, key: str, field: Field, size: int, width: int) -> None:
        super().__init__()
        self.key, self.summary_size = key, field.width
        angles = 2 * math.pi * torch.arange(CODES)[:, None] * torch.tensor(TURNS)
        self.points = nn.Buffer(torch.cat([angles.cos(), angles.sin()], 1), persistent=False)
        self.seen = nn.Buffer(torch.zeros(CODES, dtype=torch.bool))
        values = field.width * self.points.shape[1]
        self.moments = RunningMoments((values,), RATE)
        self.encoder = nn.Sequential(mlp(values, width, 1), nn.Linear(width, size))
        self.decoder = nn.Sequential(mlp(size, width, 1), zeroed(nn.Linear(width, values)))

    def read(self, observation: Observation) -> Tensor:
        return without_padding(observation, self.key)

    def summary(self, frames: Tensor) -> Tensor:
        """Return one coordinate of each code, for the memory."""
        return (2 * math.pi * TURNS[0] * frames).sin()

    def inputs(self, frames: Tensor, update: bool = False) -> Tensor:
        codes = frames.long().clamp(0, CODES - 1)
        values = F.embedding(codes, self.points).flatten(1)
        if update:
            self.moments.update(values)
            self.seen.index_fill_(0, codes.flatten(), True)
        return values - self.moments.mean

    def encode(self, inputs: Tensor) -> Tensor:
        return normalised(self.encoder(inputs).float())

    def errors(self, code: Tensor, inputs: Tensor) -> Tensor:
        """Return the squared error of each reconstruction, relative to the variance."""
        return (self.decoder(code) - inputs).square().mean(1) / self.moments.variance.mean().clamp(min=1e-4)

    def decode(self, code: Tensor) -> Observation:
        values = (self.decoder(code) + self.moments.mean).unflatten(1, (-1, self.points.shape[1]))
        return {self.key: (values @ self.points.T).masked_fill(~self.seen, -1e4).argmax(-1).float()}
