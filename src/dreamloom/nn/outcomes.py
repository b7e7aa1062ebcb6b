"""A world model's reward and termination head, with DreamerV3's two-hot regression for rewards of unknown scale."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.interfaces import Batch, Metrics
from dreamloom.nn.blocks import mlp
from dreamloom.nn.distributions import MultiCategorical


def split_between(bins: Tensor, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the two bins around each x and their weights, stacked along `dim`."""
    x = x.clamp(bins[0], bins[-1]).contiguous()
    above = torch.bucketize(x, bins).clamp(1, len(bins) - 1)
    share = (x - bins[above - 1]) / (bins[above] - bins[above - 1])
    return torch.stack([above - 1, above], dim), torch.stack([1 - share, share], dim)


class TwoHot(nn.Module):
    """Encodes a target as weights on the two bins around it, so that the expected bin equals the expected target.

    Bins lie at ±(2ᵘ − 1) units for evenly spaced u. The unit is the mean magnitude of the first nonzero targets, which
    makes learning the same at any scale, and puts sign-clipped targets exactly on bins. A target beyond the last bin
    sets the unit anew. A given `unit` takes the place of the first targets'.
    """

    def __init__(self, octaves: int = 12, per_octave: int = 2, unit: float = 0.0) -> None:
        super().__init__()
        u = torch.arange(-octaves * per_octave, octaves * per_octave + 1) / per_octave
        self.size = len(u)
        self.bins = nn.Buffer(u.sign() * (2 ** u.abs() - 1))
        self.unit = nn.Buffer(torch.tensor(unit))
        self.seen = nn.Buffer(torch.zeros(len(u), dtype=torch.bool))

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return each target's cross-entropy. In training, also updates `unit` and marks the used bins in `seen`.

        `target` may have a further last dimension, for several targets of the same logits.
        """
        if self.training:
            typical = target.abs().sum() / target.count_nonzero().clamp(min=1)
            least = target.abs().max() / self.bins[-1]  # the smallest unit at which no target is clipped
            self.seen.logical_and_(least <= self.unit)
            self.unit.copy_(self.unit.where(least <= self.unit, typical.maximum(least)))
        pair, weights = split_between(self.bins, target / self.unit.where(self.unit > 0, 1.0), -1)
        if self.training:
            self.seen.logical_or_(torch.zeros_like(self.bins).index_add(0, pair.flatten(), weights.flatten()) > 0)
        chosen = F.log_softmax(logits.float(), -1).gather(-1, pair.flatten(logits.ndim - 1))
        return -(chosen.view_as(weights) * weights).sum(-1)

    def mean(self, logits: Tensor) -> Tensor:
        """Return the expectation over the `seen` bins. A probability of 1e-5 on a far bin would dominate it."""
        return (F.softmax(logits.float().masked_fill(~self.seen, -1e4), -1) * (self.bins * self.unit)).sum(-1)

    def sample(self, logits: Tensor) -> Tensor:
        """Sample a bin if all targets so far lay on bins, as 0 and ±1 do. Else return the mean, to avoid rounding."""
        index = MultiCategorical(logits.float().masked_fill(~self.seen, -1e4), (self.size,)).sample()[..., 0]
        between_bins = (self.seen[1:] & self.seen[:-1]).any()
        return self.mean(logits).where(between_bins, self.bins[index] * self.unit)


class RewardTerminationHead(nn.Module):
    """An MLP that outputs the logit of termination, followed by the logits of the reward's bins."""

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
