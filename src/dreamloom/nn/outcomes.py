"""A world model's reward and termination head."""

import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.batched import Metrics
from dreamloom.core.interfaces import Batch
from dreamloom.nn.blocks import mlp
from dreamloom.nn.two_hot import TwoHot


class RewardTerminationHead(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.rewards = TwoHot()
        self.network = nn.Sequential(mlp(inputs, width, 1), nn.Linear(width, self.rewards.size + 1))

    def loss(self, inputs: Tensor, batch: Batch) -> Metrics:
        """Return the reward and termination losses of each sequence's last transition."""
        reward, termination = self.errors(inputs, batch.rewards[:, -1], batch.terminated[:, -1])
        return {"reward": reward.mean(), "termination": termination.mean()}

    def errors(self, inputs: Tensor, rewards: Tensor, terminated: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reward and termination cross-entropies of each transition."""
        logits = self.network(inputs).float()
        termination = F.binary_cross_entropy_with_logits(logits[..., 0], terminated.float(), reduction="none")
        return self.rewards.loss(logits[..., 1:], rewards), termination

    def predict(self, inputs: Tensor, sample_reward: bool) -> tuple[Tensor, Tensor]:
        """Return the reward and the probability of termination."""
        logits = self.network(inputs).float()
        return (self.rewards.sample if sample_reward else self.rewards.mean)(logits[:, 1:]), logits[:, 0].sigmoid()
