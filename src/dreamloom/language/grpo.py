"""Group relative policy optimisation (GRPO), and MemGen's reward for the trigger."""

from collections.abc import Sequence

import torch
from torch import Tensor


def advantages(rewards: Tensor, scaled: bool = True) -> Tensor:
    """Return A = (r − mean) / (std + 1e-4) within each group, or r − mean if not `scaled`. `rewards` is [groups, size].

    Do not scale rewards that include a penalty. In a group where every episode fails, scaling makes the smallest
    penalty as large as a success, and the trigger learns never to fire.
    """
    centred = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4 if scaled else 1)
    return centred * (rewards.amax(1, keepdim=True) > rewards.amin(1, keepdim=True))  # Equal rewards give exactly 0.


def clipped_loss(log_probs: Tensor, old_log_probs: Tensor, advantage: float, clip: float) -> Tensor:
    """Return −min(ρA, clip(ρ, 1 − ε, 1 + ε)A) for each action, where ρ = π / π_old."""
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def kl_estimate(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """Return q − ln q − 1 for each action, where q = π_ref / π. Its mean under π is KL(π ‖ π_ref)."""
    log_ratio = reference_log_probs - log_probs
    return log_ratio.expm1() - log_ratio


def divisors(lengths: Sequence[int], loss_type: str, max_length: int) -> list[int]:
    """Return what each episode's summed loss is divided by, for N episodes with `lengths` actions.

    That is N × its own length for "grpo", Σ lengths for "bnpo", and N × `max_length` for "dr_grpo".
    """
    if loss_type == "grpo":
        return [len(lengths) * length for length in lengths]
    return [sum(lengths) if loss_type == "bnpo" else len(lengths) * max_length] * len(lengths)


def sparse_rewards(rewards: Tensor, decisions: Sequence[Sequence[bool]], weight: float) -> Tensor:
    """Return R − λ Σ max(0, d − p̄), where p̄ is the mean firing rate of the rollouts at or above the median reward."""
    fired = rewards.new_tensor([sum(each) for each in decisions])
    rates = fired / rewards.new_tensor([max(len(each), 1) for each in decisions])
    reference_rate = rates[rewards >= rewards.quantile(0.5)].mean()
    return rewards - weight * fired * (1 - reference_rate)
