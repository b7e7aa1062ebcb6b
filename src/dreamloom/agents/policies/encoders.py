"""A policy's observation encoders."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn

from dreamloom.core.batched import LATENT, Observation
from dreamloom.core.spec import Field, Spec
from dreamloom.nn.blocks import ResidualBlock


class LatentEncoder(nn.Module):
    def __init__(self, latent_shape: tuple[int, int]) -> None:
        super().__init__()
        self.size = math.prod(latent_shape)

    def forward(self, observation: Observation) -> Tensor:
        return observation[LATENT].flatten(1)


class PixelEncoder(nn.Module):
    """Residual conv blocks with pooling for each camera. Other fields pass through."""

    def __init__(self, spec: Spec, channels: tuple[int, ...], features: int) -> None:
        super().__init__()
        self.cameras = spec.cameras
        self.others = {key: field for key, field in spec.observations.items() if key not in self.cameras}
        self.towers = nn.ModuleList(_tower(spec.observations[key], channels, features) for key in self.cameras)
        self.size = features * len(self.cameras) + sum(field.width for field in self.others.values())

    def forward(self, observation: Observation) -> Tensor:
        parts = [field.features(observation[key]) for key, field in self.others.items()]
        for key, tower in zip(self.cameras, self.towers, strict=True):
            parts.append(tower(rearrange(observation[key], "b h w c -> b c h w") / 127.5 - 1))
        return torch.cat(parts, 1)


def _tower(field: Field, channels: tuple[int, ...], features: int) -> nn.Sequential:
    height, width, colours = field.shape
    layers: list[nn.Module] = [nn.Conv2d(colours, channels[0], 4, stride=2, padding=1)]
    for inputs, outputs in zip((channels[0], *channels), channels, strict=False):
        layers += [ResidualBlock(inputs, outputs), nn.MaxPool2d(2, ceil_mode=True)]
    cells = math.ceil(height // 2 / 2 ** len(channels)) * math.ceil(width // 2 / 2 ** len(channels))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(cells * channels[-1], features), nn.LayerNorm(features))
