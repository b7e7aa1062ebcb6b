"""DIAMOND's actor-critic: a convolutional encoder of one frame, an LSTM cell, and two linear heads."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.config.typed import Length
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import LATENT, Observation
from dreamloom.core.spec import Spec
from dreamloom.models.diamond.latent import PixelLayout
from dreamloom.models.diamond.layers import Norm
from dreamloom.models.diamond.released import load_part
from dreamloom.nn.blocks import RunningMoments, lstm_cell, zeroed
from dreamloom.nn.heads import ActionHead
from dreamloom.nn.pixels import Conv


class PooledBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(Norm(inputs), nn.SiLU(), Conv(inputs, outputs))
        self.skip = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d((self.skip(x) + self.branch(x)).movedim(3, 1), 2, ceil_mode=True).movedim(1, 3)


class DiamondActorCritic(nn.Module):
    """DIAMOND's actor-critic, an LSTM on the features of a convolutional encoder.

    Args:
        channels: The width of each pooled block.
        width: The width of the LSTM.
    """

    reads_latents = reads_image_size = True
    latent_format = "diamond"

    def __init__(
        self, spec: Spec, image_size: int, channels: tuple[Length, ...] = (32, 32, 64, 64), width: Length = 512
    ) -> None:
        super().__init__()
        if not channels:
            raise UserError("policy.params.channels must have at least one entry.")
        self.layout, self.actions = PixelLayout(spec, image_size), spec.action.width
        *sides, colours = self.layout.frame_shape
        self.conv_in = Conv(colours, channels[0])
        self.blocks = nn.Sequential(*map(PooledBlock, (channels[0], *channels), channels))
        cells = math.prod(math.ceil(side / 2 ** len(channels)) for side in sides)
        self.lstm = lstm_cell(cells * channels[-1] + self.layout.vector_size, width)
        self.head = ActionHead(spec.action, "tanh_normal", "state", None)
        self.actor, self.critic = zeroed(nn.Linear(width, self.head.size)), zeroed(nn.Linear(width, 1))
        self.returns = RunningMoments((), rate=0.01, averaged_in_ema=True)

    def load_ckpt(self, weights: Mapping[str, Tensor], source: str) -> None:
        load_part(self, weights, source, self.actions, "actor_critic")

    def initial_state(self, batch: int) -> Tensor:
        return self.returns.mean.new_zeros(batch, 2 * self.lstm.hidden_size)

    def forward(self, observation: Observation, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the LSTM's output, which `distribution` and `value` read, and its next state."""
        frames, vectors = self.layout.split(observation[LATENT][:, 0])
        features = self.blocks(self.conv_in(frames)).movedim(3, 1).flatten(1)
        hidden, memory = self.lstm(torch.cat([features, vectors], 1), state.chunk(2, 1))
        return hidden, torch.cat([hidden, memory], 1).to(state.dtype)

    def distribution(self, hidden: Tensor) -> Any:
        return self.head(self.actor(hidden))

    def value(self, hidden: Tensor) -> Tensor:
        return self.returns.restore(self.critic(hidden)[..., 0].float())

    def adapt(self, hidden: Tensor, returns: Tensor | None) -> Tensor:
        """Update the return normaliser if `returns` are given, and return the returns' std."""
        if self.training and returns is not None:
            self.returns.update(returns)
        return self.returns.std
