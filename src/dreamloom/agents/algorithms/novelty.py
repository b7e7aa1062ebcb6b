"""An exploration bonus for states that are far from those seen, which fades as rewards are found."""

import numpy as np
import torch
from torch import Tensor

REFERENCES, REFERENCE_GROUPS = 1024, 2
SUCCESSES, VARIED_REWARDS = 4, 1000  # Either count halves the bonus.
MAX_HALVINGS = 6


def novelty(features: Tensor, seen: Tensor) -> Tensor:
    """Return the distance from each of `features` [N, D] to its nearest neighbours in `seen`, standardised.

    This is a particle estimate of surprise, as in RE3 (Seo et al., 2021). It has no weights that could go stale.
    """
    references = seen[torch.randint(len(seen), (REFERENCES,), device=seen.device)]
    nearest = [
        torch.addmm(references.square().sum(1), part, references.T, alpha=-2)
        .view(len(part), REFERENCE_GROUPS, -1)
        .amin(2)
        for part in features.split(1024)
    ]
    distance = (torch.cat(nearest) + features.square().sum(1, keepdim=True)).clamp(min=0).sqrt().mean(1)
    return ((distance - distance.mean()) / distance.std(correction=0).clamp(min=1e-2)).clamp(max=5)


def remaining_share(rewards: np.ndarray, terminated: np.ndarray) -> float:
    """Return the share of the bonus that is left after these transitions, from 1 to 0.

    A success is a streak of positive rewards above the median. Where the usual step costs or pays reward, an ending
    counts too: it changes the return, so the agent has something to learn from.
    """
    usual = np.median(rewards)
    rewarded = rewards > max(usual, 0)
    continued = np.pad(rewarded & ~terminated, (1, 0))[:-1]
    successes = (rewarded & ~continued) | (terminated & (usual != 0))
    halvings = float(successes.sum() / SUCCESSES + (rewards != usual).sum() / VARIED_REWARDS)
    return 0.5**halvings if halvings < MAX_HALVINGS else 0.0
