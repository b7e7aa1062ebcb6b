"""The actor-critic's learning rule."""

import math

import torch
from torch import Tensor

from dreamloom.core.batched import Metrics
from dreamloom.core.schema import AgentConfig
from dreamloom.nn.blocks import masked_mean
from dreamloom.policy.actor_critic import ActorCritic
from dreamloom.policy.rollout import Trajectory


def lambda_returns(
    reward: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """G for each of [T, B] steps, with v′ the value of the true next observation.

    G = r where terminated; r + γv′ where truncated or at the last step; else r + γ((1 − λ)v′ + λG_next).
    """
    discount = gamma * ~terminated
    carried = lambda_ * discount * ~truncated
    own = reward + (discount - carried) * next_value
    returns = [next_value[-1]]
    for t in reversed(range(len(reward))):
        returns.append(torch.addcmul(own[t], carried[t], returns[-1]))
    return torch.stack(returns[:0:-1])


def actor_critic_loss(policy: ActorCritic, trajectory: Trajectory, config: AgentConfig) -> tuple[Tensor, Metrics]:
    """−mean(log π(a) · stopgrad(G − v)) + w_value · mean((v − G)²) − w_entropy · mean(H).

    With `normalize_returns`, advantages are standardised within the batch and the value error is measured in
    deviations of the return, so the weights mean the same at any scale of reward.
    """
    reward, valid = trajectory.reward, trajectory.valid
    returns = lambda_returns(
        reward, trajectory.next_value, trajectory.terminated, trajectory.truncated, config.gamma, config.return_lambda
    ).detach()
    error = returns - trajectory.value
    advantage = error.detach()
    scale = policy.adapt(trajectory.hidden, returns if config.normalize_returns else None)
    if config.normalize_returns:
        error = error / scale
        advantage = advantage - masked_mean(advantage, valid)
        advantage = advantage / (masked_mean(advantage.square(), valid).sqrt() + 1e-4 * scale)
    actor = -masked_mean(trajectory.log_prob * advantage, valid)
    value = masked_mean(error.square(), valid)
    entropy = masked_mean(trajectory.entropy, valid)
    metrics = {
        "reward": masked_mean(reward, valid),
        "actor": actor,
        "value": value,
        "entropy_bits": entropy / math.log(2),
    }
    return actor + config.value_weight * value - config.entropy_weight * entropy, metrics
