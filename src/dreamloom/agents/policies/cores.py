"""Frame stacks and an LSTM. Each maps features and a state [B, S], initially zero, to an output and a new state."""

import torch
from torch import Tensor, nn


class FrameStack(nn.Module):
    """Outputs the newest features and their differences over the last `frames` frames."""

    def __init__(self, features: int, frames: int) -> None:
        super().__init__()
        self.features = features
        self.size = features * frames
        self.state_size = 1 + features * (frames - 1)

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        started, last, changes = state[:, :1], state[:, 1 : 1 + self.features], state[:, 1 + self.features :]
        output = (
            features if self.size == self.features else torch.cat([features, (features - last) * started, changes], 1)
        )
        return output, torch.cat([torch.ones_like(started), output[:, : -self.features]], 1)


class Lstm(nn.Module):
    """An LSTM cell with a skip connection, so that the heads can learn from the features before the LSTM has."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.size, self.state_size = features + width, 2 * width
        self.cell = nn.LSTMCell(features, width)
        nn.init.xavier_uniform_(self.cell.weight_ih)
        nn.init.orthogonal_(self.cell.weight_hh)
        nn.init.zeros_(self.cell.bias_hh)
        nn.init.zeros_(self.cell.bias_ih)
        nn.init.ones_(self.cell.bias_ih[width : 2 * width])  # The forget gate starts open.

    def forward(self, features: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, memory = self.cell(features, state.chunk(2, 1))
        return torch.cat([features, hidden], 1), torch.cat([hidden, memory], 1).float()
