"""Distributions over actions."""

import torch
import torch.nn.functional as F
from torch import Tensor


class MultiCategorical:
    """Independent choices, one for each entry of `classes`, from logits [..., sum(classes)]."""

    def __init__(self, logits: Tensor, classes: tuple[int, ...]) -> None:
        self.log_probs = [F.log_softmax(part, -1) for part in logits.float().split(list(classes), -1)]

    def sample(self) -> Tensor:
        """By the inverse CDF, which is several times as fast as `multinomial` and never reads from the device."""
        choices = []
        for part in self.log_probs:
            below = part.detach().exp().cumsum(-1)[..., :-1]
            choices.append((below <= torch.rand(*part.shape[:-1], 1, device=part.device)).sum(-1))
        return torch.stack(choices, -1)

    @property
    def mode(self) -> Tensor:
        return torch.stack([part.argmax(-1) for part in self.log_probs], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        chosen = [part.gather(-1, action[..., index, None]) for index, part in enumerate(self.log_probs)]
        return torch.cat(chosen, -1).sum(-1)

    def entropy(self) -> Tensor:
        joined = torch.cat(self.log_probs, -1)
        return -(joined.exp() * joined).sum(-1)
