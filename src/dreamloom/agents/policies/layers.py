"""The input layers of policies: an encoder of pixels, a frame stack and an LSTM.

The last two map features and a state [B, S], which starts at zero, to an output and the next state.
"""

import math

import torch
from einops import rearrange
from torch import Tensor, nn

from dreamloom.core.interfaces import Observation
from dreamloom.core.spec import Field, Spec
from dreamloom.nn.blocks import lstm_cell


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(nn.GroupNorm(1, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.branch(x)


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


class FrameStack(nn.Module):
    """Outputs the newest features and their differences over the last `frames` frames."""

    def __init__(self, features: int, frames: int) -> None:
        super().__init__()
        self.features = features
        self.size = features * frames
        self.state_size = 1 + features * (frames - 1)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        started, last, changes = state[:, :1], state[:, 1 : 1 + self.features], state[:, 1 + self.features :]
        stacks = self.size > self.features
        output = torch.cat([features, (features - last) * started, changes], 1) if stacks else features
        return output, torch.cat([torch.ones_like(started), output[:, : -self.features]], 1)


class Lstm(nn.Module):
    """An LSTM cell with a skip connection, so that the heads can use the features while the LSTM is untrained."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.size, self.state_size = features + width, 2 * width
        self.cell = lstm_cell(features, width)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, memory = self.cell(features, state.chunk(2, 1))
        return torch.cat([features, hidden], 1), torch.cat([hidden, memory], 1).float()
