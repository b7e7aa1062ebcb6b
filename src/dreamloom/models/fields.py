"""Parameter-free codecs for non-image fields: vectors are standardised, and discrete values are one-hot."""

import torch
from torch import Tensor, nn

from dreamloom.core.spec import Field
from dreamloom.nn.blocks import masked_mean


class VectorCodec(nn.Module):
    def __init__(self, field: Field) -> None:
        super().__init__()
        self.size = field.width
        self.mean = nn.Buffer(torch.zeros(self.size))
        self.std = nn.Buffer(torch.ones(self.size))

    def calibrate(self, values: Tensor, mask: Tensor | None) -> None:
        mask = torch.ones_like(values, dtype=torch.bool) if mask is None else mask
        self.mean.copy_(masked_mean(values, mask, 0))
        std = masked_mean((values - self.mean).square(), mask, 0).sqrt()
        self.std.copy_(std.where(std > 1e-6 * self.mean.abs(), self.mean.abs().clamp(min=1)))

    def encode(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def decode(self, latents: Tensor) -> Tensor:
        return latents * self.std + self.mean


class DiscreteCodec(nn.Module):
    def __init__(self, field: Field) -> None:
        super().__init__()
        self.field, self.size = field, field.width

    def calibrate(self, values: Tensor, mask: Tensor | None) -> None:
        """One-hot vectors need no statistics."""

    def encode(self, values: Tensor) -> Tensor:
        return self.field.features(values)

    def decode(self, latents: Tensor) -> Tensor:
        return self.field.argmax(latents)


def plain_codec(field: Field) -> VectorCodec | DiscreteCodec:
    return VectorCodec(field) if field.kind == "vector" else DiscreteCodec(field)
