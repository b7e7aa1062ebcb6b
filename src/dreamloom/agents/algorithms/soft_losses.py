"""The actor's objective in soft actor-critic, for continuous and for discrete actions."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dreamloom.agents.policies.soft_actor_critic import SoftActorCritic
from dreamloom.config.schema import AgentConfig
from dreamloom.core.interfaces import State, WorldModel
from dreamloom.nn.distributions import MultiCategorical

MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-4, 10.0


class Improvement(NamedTuple):
    """Each entry is [B]."""

    value: Tensor  # of the state under the policy, from the target critics
    objective: Tensor  # which the actor maximises
    entropy: Tensor
    target_entropy: Tensor | float


def continuous_actor(
    policy: SoftActorCritic, target: SoftActorCritic, model: WorldModel, state: State, config: AgentConfig
) -> Improvement:
    """Expand the value by `expansion_steps` imagined steps, with gradients through them, as in SVG (Amos et al., 2021).

    The target entropy is that of a uniform distribution over `action_spread` of each action's range.
    """
    value: Any = 0.0
    weight: Any = 1.0
    entropies = []
    for step in range(config.expansion_steps + 1):
        hidden = model.features(state).flatten(1).float()
        distribution = policy.distribution(hidden)
        action = distribution.rsample()
        entropies.append(-distribution.log_prob(action) * weight)
        if step < config.expansion_steps:
            prediction, state = model.imagine(state, action)
            value = value + weight * prediction.reward / policy.reward_scale
            weight = weight * config.gamma * (1 - prediction.termination)
    value = value + weight * _lower_bound(target.q(hidden, action), config.pessimism)
    objective = value + _temperature(policy) * sum(entropies)
    return Improvement(value, objective, entropies[0], policy.action.width * math.log(2 * config.action_spread))


def discrete_actor(
    policy: SoftActorCritic, target: SoftActorCritic, hidden: Tensor, allowed: Tensor | None, config: AgentConfig
) -> Improvement:
    """Fit the actor to softmax(Q / α) by cross-entropy, whose gradient does not vanish for an unlikely action.

    The target entropy is that of a uniform choice between the best action and `action_spread` of the others.
    """
    classes = policy.action.classes
    with torch.no_grad():
        baseline, advantages = target.advantages(hidden)
        best = MultiCategorical(advantages.mean(0) / _temperature(policy), classes).masked(allowed)
        probabilities = torch.cat(best.log_probs, 1).exp()
        value = _lower_bound(baseline + (advantages * probabilities).sum(2), config.pessimism)
        counts = torch.ones_like(probabilities) if allowed is None else allowed.float()
        wanted = sum((config.action_spread * (part.sum(1) - 1)).log1p() for part in counts.split(list(classes), 1))
    log_probs = torch.cat(policy.distribution(hidden).masked(allowed).log_probs, 1)
    return Improvement(value, (probabilities * log_probs).sum(1), best.entropy(), wanted)


def _lower_bound(q: Tensor, pessimism: float) -> Tensor:
    """Return the twins' mean minus `pessimism` × their difference. At 0.5 that is their minimum."""
    return q.mean(0) - pessimism * (q[0] - q[1]).abs()


def _temperature(policy: SoftActorCritic) -> Tensor:
    return policy.log_temperature.detach().exp().clamp(MIN_TEMPERATURE, MAX_TEMPERATURE)
