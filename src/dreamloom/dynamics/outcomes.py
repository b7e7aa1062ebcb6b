"""A world model's reward and termination."""

import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.batched import Metrics
from dreamloom.data.windows import Window
from dreamloom.nn.blocks import mlp
from dreamloom.nn.two_hot import TwoHot


class OutcomeHead(nn.Module):
    def __init__(self, inputs: int, width: int, activation: str) -> None:
        super().__init__()
        self.rewards = TwoHot()
        self.network = nn.Sequential(mlp(inputs, width, 1, activation), nn.Linear(width, self.rewards.size + 1))

    def loss(self, inputs: Tensor, window: Window) -> Metrics:
        """Of each window's last transition."""
        logits = self.network(inputs).float()
        return {
            "reward": self.rewards.loss(logits[:, 1:], window.rewards[:, -1]).mean(),
            "termination": F.binary_cross_entropy_with_logits(logits[:, 0], window.terminated[:, -1].float()),
        }

    def predict(self, inputs: Tensor, sample_reward: bool) -> tuple[Tensor, Tensor]:
        """The reward, and the probability of a termination."""
        logits = self.network(inputs).float()
        return (self.rewards.sample if sample_reward else self.rewards.mean)(logits[:, 1:]), logits[:, 0].sigmoid()
