"""The recurrent model of rewards and endings. It also predicts the fields of an observation that are not cameras."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.models.diamond.latent import PixelLayout
from dreamloom.models.diamond.layers import Encoder
from dreamloom.nn.blocks import lstm_cell, mlp
from dreamloom.nn.distributions import MultiCategorical
from dreamloom.nn.outcomes import TwoHot


class Signs:
    """Rewards as the classes −1, 0 and 1, with the methods of `TwoHot`."""

    size = 3

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.movedim(-1, 1), target.sign().long() + 1, reduction="none")

    def mean(self, logits: Tensor) -> Tensor:
        chances = logits.softmax(-1)
        return chances[..., 2] - chances[..., 0]

    def sample(self, logits: Tensor) -> Tensor:
        return MultiCategorical(logits, (self.size,)).sample()[..., 0] - 1.0


class Outcomes(NamedTuple):
    reward: Tensor  # [B, T, classes], logits
    termination: Tensor  # [B, T], a logit
    change: Tensor  # [B, T, D], of the standardised vector
    memory: Tensor  # [B, 2, width], the LSTM's state after the last transition


class OutcomeModel(nn.Module):
    """Encodes the two frames of each transition, conditioned on its controls, and runs an LSTM over the results."""

    def __init__(
        self,
        layout: PixelLayout,
        controls: int,
        channels: Sequence[int],
        depth: int,
        condition: int,
        patch: int,
        width: int,
        signs: bool,
    ) -> None:
        super().__init__()
        *sides, colours = layout.frame_shape
        self.rewards = Signs() if signs else TwoHot()
        self.embedding = nn.Parameter(torch.randn(controls, condition))
        self.encoder = Encoder(2 * colours, channels, depth, condition, patch)
        self.lstm = lstm_cell(channels[-1] * self.encoder.cells(*sides), width)
        outputs = self.rewards.size + 2 + layout.vector_size
        self.head = nn.Sequential(*mlp(width, width, 1), nn.Linear(width, outputs, bias=False))

    def forward(self, frames: Tensor, controls: Tensor, memory: Tensor | None = None) -> Outcomes:
        """Predict the T transitions between frames [B, T + 1, H, W, C], from `memory` or else from zeros."""
        pairs = torch.cat([frames[:, :-1], frames[:, 1:]], 4).flatten(0, 1)
        encoded = self.encoder(pairs, controls.flatten(0, 1) @ self.embedding)[-1].movedim(3, 1)
        state, hidden = None if memory is None else memory.unbind(1), []
        for features in encoded.flatten(1).unflatten(0, (-1, controls.shape[1])).unbind(1):
            state = self.lstm(features, state)
            hidden.append(state[0])
        assert state is not None
        output, size = self.head(torch.stack(hidden, 1)).to(frames.dtype), self.rewards.size
        termination = output[..., size + 1] - output[..., size]
        return Outcomes(
            output[..., :size], termination, output[..., size + 2 :], torch.stack(state, 1).to(frames.dtype)
        )
