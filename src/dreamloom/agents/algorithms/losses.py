"""The actor-critic loss and its λ-returns."""

import math

import torch
from torch import Tensor

from dreamloom.agents.policies.actor_critic import ActorCritic
from dreamloom.agents.policies.flow import FlowPolicy
from dreamloom.agents.policies.soft_actor_critic import SoftActorCritic
from dreamloom.agents.rollout import Trajectory
from dreamloom.config.schema import AgentConfig
from dreamloom.core.batched import Metrics
from dreamloom.core.errors import UserError
from dreamloom.nn.blocks import masked_mean


def require_state_values(policy: object) -> None:
    if isinstance(policy, SoftActorCritic):
        raise UserError("policy.target=soft_actor_critic needs agent.algorithm=off_policy. Set that, or actor_critic.")
    if isinstance(policy, FlowPolicy):
        raise UserError("policy.target=flow needs agent.algorithm=cloning. Use the recipe 'clone'.")


def require_log_probability(policy: ActorCritic) -> None:
    """Refuse a policy that REINFORCE cannot train."""
    if isinstance(policy, ActorCritic) and policy.head.kind == "delta":
        raise UserError(
            "policy.params.head=delta has no log-probability. It needs latents and gradients through the model."
        )


def lambda_returns(
    reward: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """Return the λ-return G of each of [T, B] steps, with v′ the value of the true next observation.

    G = r where terminated; r + γv′ where truncated or at the last step; else r + γ((1 − λ)v′ + λG_next).
    """
    discount = gamma * ~terminated
    carried = lambda_ * discount * ~truncated
    own = reward + (discount - carried) * next_value
    returns = [next_value[-1]]
    for t in reversed(range(len(reward))):
        returns.append(torch.addcmul(own[t], carried[t], returns[-1]))
    return torch.stack(returns[:0:-1])


def clip_bootstrap_values(trajectory: Trajectory, largest_reward: Tensor, gamma: float) -> Trajectory:
    """Clip the bootstrap values to ±2·r_max / (1 − γ), where r_max is the largest absolute reward.

    The critic's output is scaled by the std of the returns, which bootstrap from the critic, so overestimation can
    grow without bound. Clipping stops that divergence, but not the overestimation.
    """
    if gamma == 1:
        return trajectory
    limit = 2 * trajectory.reward.detach().abs().max().clamp(min=largest_reward) / (1 - gamma)
    return trajectory._replace(next_value=trajectory.next_value.clamp(-limit, limit))


def actor_critic_loss(policy: ActorCritic, trajectory: Trajectory, config: AgentConfig) -> tuple[Tensor, Metrics]:
    """Return −mean(log π(a) · stopgrad(G − v)) + w_value · mean((v − G)²) − w_entropy · mean(H).

    For a differentiable rollout the first term is −mean(G − stopgrad(v)).
    With `normalize_returns`, advantages are standardised within the batch and the value error is divided by
    the std of the returns, so the loss weights do not depend on the reward scale.
    """
    reward, valid = trajectory.reward, trajectory.valid
    returns = lambda_returns(
        reward, trajectory.next_value, trajectory.terminated, trajectory.truncated, config.gamma, config.return_lambda
    )
    error, advantage = returns.detach() - trajectory.value, returns - trajectory.value.detach()
    scale = policy.adapt(trajectory.hidden, returns.detach() if config.normalize_returns else None)
    if config.normalize_returns:
        error = error / scale
        advantage = advantage - masked_mean(advantage.detach(), valid)
        advantage = advantage / (masked_mean(advantage.detach().square(), valid).sqrt() + 1e-4 * scale)
    if trajectory.log_prob is None:
        # An action's gradient also reaches the returns of earlier steps. Divide by that total weight, so that the
        # entropy weight has the same effect as under REINFORCE.
        steps, carried = len(reward), config.gamma * config.return_lambda
        actor = -masked_mean(advantage, valid) / sum((1 - back / steps) * carried**back for back in range(steps))
    else:
        actor = -masked_mean(trajectory.log_prob * advantage.detach(), valid)
    value = masked_mean(error.square(), valid)
    entropy = masked_mean(trajectory.entropy, valid)
    metrics = {
        "reward": masked_mean(reward, valid),
        "actor": actor,
        "value": value,
        "entropy_bits": entropy / math.log(2),
    }
    return actor + config.value_weight * value - config.entropy_weight * entropy, metrics
