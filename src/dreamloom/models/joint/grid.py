"""The encoder and decoder of a grid of category codes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.batched import Observation, without_padding
from dreamloom.core.spec import Field
from dreamloom.nn.blocks import RunningMoments, mlp, zeroed

CODES = 256
TURNS = (0.7548776662, 0.5698402910)  # the R2 low-discrepancy sequence (Roberts, 2018)


class Grid(nn.Module):
    """An MLP autoencoder. Each code is a fixed point on a torus, so that codes with near numbers are not alike."""

    points: Tensor
    seen: Tensor

    def __init__(self, key: str, field: Field, size: int, width: int) -> None:
        super().__init__()
        self.key, self.size, self.summary_size, self.frame_size = key, size, field.width, 0
        angles = 2 * math.pi * torch.arange(CODES)[:, None] * torch.tensor(TURNS)
        self.register_buffer("points", torch.cat([angles.cos(), angles.sin()], 1), persistent=False)
        self.register_buffer("seen", torch.zeros(CODES, dtype=torch.bool))
        values = field.width * self.points.shape[1]
        self.moments = RunningMoments((values,), 0.002)
        self.encoder = nn.Sequential(mlp(values, width, 1), nn.Linear(width, size))
        self.decoder = nn.Sequential(mlp(size, width, 1), zeroed(nn.Linear(width, values)))

    def read(self, observation: Observation) -> Tensor:
        return without_padding(observation, self.key)

    def summary(self, frames: Tensor) -> Tensor:
        """Return one coordinate of each code, for the memory."""
        return (2 * math.pi * TURNS[0] * frames).sin()

    def trace(self, frames: Tensor) -> Tensor:
        return frames[..., :0]

    def inputs(self, frames: Tensor, previous: Tensor, update: bool = False) -> Tensor:
        codes = frames.long().clamp(0, CODES - 1)
        values = F.embedding(codes, self.points).flatten(1)
        if update:
            self.moments.update(values)
            self.seen.index_fill_(0, codes.flatten(), True)
        return values - self.moments.mean

    def encode(self, inputs: Tensor) -> Tensor:
        return F.layer_norm(self.encoder(inputs).float(), (self.size,))

    def errors(self, code: Tensor, inputs: Tensor) -> Tensor:
        """Return the squared error of each reconstruction, relative to the variance."""
        return (self.decoder(code) - inputs).square().mean(1) / self.moments.variance.mean().clamp(min=1e-4)

    def decode(self, code: Tensor) -> Observation:
        values = (self.decoder(code) + self.moments.mean).unflatten(1, (-1, self.points.shape[1]))
        return {self.key: (values @ self.points.T).masked_fill(~self.seen, -1e4).argmax(-1).float()}
