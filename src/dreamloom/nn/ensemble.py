"""A world model's uncertainty, estimated by the disagreement of an ensemble (as in Plan2Explore)."""

import torch
from torch import Tensor, nn

from dreamloom.nn.blocks import RunningMoments, mlp

WIDTH = 128


class Ensemble(nn.Module):
    """MLPs that each predict the mean latent change, so they disagree where data is missing but not on noise."""

    def __init__(self, inputs: int, outputs: int, members: int) -> None:
        super().__init__()
        members = max(members, 2)
        self.members = nn.ModuleList(
            nn.Sequential(mlp(inputs, WIDTH, 2), nn.Linear(WIDTH, outputs)) for _ in range(members)
        )
        self.usual = RunningMoments((), rate=0.02)  # of the log disagreement on training data

    def loss(self, inputs: Tensor, change: Tensor) -> Tensor:
        predictions = self._predict(inputs)
        if self.training:
            self.usual.update(_log_disagreement(predictions))
        return (predictions - change).square().mean()

    def uncertainty(self, inputs: Tensor) -> Tensor:
        """Return max(0, d − mean − std), where d is the log disagreement and its moments are of the training data."""
        return (_log_disagreement(self._predict(inputs)) - self.usual.mean - self.usual.std).relu()

    def _predict(self, inputs: Tensor) -> Tensor:
        return torch.stack([member(inputs) for member in self.members]).float()


def _log_disagreement(predictions: Tensor) -> Tensor:
    return 0.5 * ((predictions - predictions.mean(0)).square().mean((0, 2)) + 1e-12).log()
