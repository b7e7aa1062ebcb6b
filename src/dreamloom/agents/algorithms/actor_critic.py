"""Actor-critic learning on λ-returns: in imagination, as in Dreamer and DIAMOND, or as A2C without a world model."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.base import Algorithm, Stage
from dreamloom.agents.collector import Collector
from dreamloom.agents.imagined_env import penalised
from dreamloom.agents.policies.actor_critic import ActorCritic
from dreamloom.agents.rollout import Trajectory, burn_in, differentiable_rollout, rollout
from dreamloom.config.schema import Config
from dreamloom.config.targets import require_attributes
from dreamloom.config.typed import Fraction, Weight
from dreamloom.config.updates import micro_batch_size, update_config
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Imagine, Metrics, State
from dreamloom.core.launch import launched_processes
from dreamloom.nn.blocks import masked_mean
from dreamloom.training.learner import Objective


def _check_policy(policy: object, uses_reinforce: bool) -> None:
    if other := getattr(policy, "trained_by", None):
        advice = "Set that or policy.target=actor_critic, or use the recipe 'control-imagination'"
        raise UserError(f"This policy.target needs agent.algorithm={other}. {advice}.")
    require_attributes(policy, "policy", ["adapt"])
    if uses_reinforce and isinstance(policy, ActorCritic) and policy.head.kind == "delta":
        raise UserError(
            "policy.params.head=delta has no log-probability. It needs latents and gradients through the model."
        )


def lambda_returns(
    reward: Tensor, next_value: Tensor, terminated: Tensor, truncated: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """Return the λ-return G of each of [T, B] steps, with v′ the value of the true next observation.

    G = r where terminated; r + γv′ where truncated or at the last step; else r + γ((1 − λ)v′ + λG_next).
    `terminated` may also hold probabilities.
    """
    discount = gamma * (1 - terminated.float())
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


@dataclass(eq=False)
class OnPolicy(Algorithm):
    """The base of algorithms that train an actor-critic on the policy's own rollouts.

    Args:
        return_lambda: The λ of the λ-returns.
        value_weight: The weight of the critic's loss.
        entropy_weight: The weight of the entropy bonus.
        normalize_returns: Standardises the advantages and the value error.
    """

    return_lambda: Fraction = 0.95
    value_weight: Weight = 1.0
    entropy_weight: Weight = 0.001
    normalize_returns: bool = True

    def actor_critic_loss(self, trajectory: Trajectory) -> tuple[Tensor, Metrics]:
        """Return −mean(log π(a) · stopgrad(G − v)) + w_value · mean((v − G)²) − w_entropy · mean(H).

        For a differentiable rollout the first term is −mean(G − stopgrad(v)).
        With `normalize_returns`, advantages are standardised within the batch and the value error is divided by
        the std of the returns, so the loss weights do not depend on the reward scale.
        """
        policy, gamma = self.agent.policy, self.config.agent.gamma
        reward, valid = trajectory.reward, trajectory.valid
        returns = lambda_returns(
            reward, trajectory.next_value, trajectory.terminated, trajectory.truncated, gamma, self.return_lambda
        )
        error, advantage = returns.detach() - trajectory.value, returns - trajectory.value.detach()
        scale = policy.adapt(trajectory.hidden, returns.detach() if self.normalize_returns else None)
        if self.normalize_returns:
            error = error / scale
            advantage = advantage - masked_mean(advantage.detach(), valid)
            advantage = advantage / (masked_mean(advantage.detach().square(), valid).sqrt() + 1e-4 * scale)
        if trajectory.log_prob is None:
            # An action's gradient also reaches the returns of earlier steps. Divide by that total weight, so that the
            # entropy weight has the same effect as under REINFORCE.
            steps, carried = len(reward), gamma * self.return_lambda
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
        return actor + self.value_weight * value - self.entropy_weight * entropy, metrics


@dataclass(eq=False)
class Imagination(OnPolicy):
    """Rolls the policy out in the world model's EMA from replayed states, and trains it on the λ-returns.

    Args:
        continuous_gradient: The actor's gradient for continuous actions on latents. `dynamics` backpropagates through
            the world model. All other cases use REINFORCE.
    """

    continuous_gradient: Literal["dynamics", "reinforce"] = "dynamics"
    needs_world_model = True

    def __post_init__(self) -> None:
        super().__post_init__()
        training = self.config.training
        imagine = penalised(self.target.world_model.imagine, self.config.agent.uncertainty_penalty)
        # With CUDA graphs, the model's step is compiled as a part of the whole loss instead of on its own.
        self._whole = training.cuda_graphs is True
        alone = training.compiles(self.agent.device.type) and not self._whole
        self._imagine: Imagine = torch.compile(imagine) if alone else imagine

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        super().check(config, agent)
        if agent.policy is not None:
            _check_policy(agent.policy, not _backpropagates(config.agent.params["continuous_gradient"], agent))

    def objectives(self) -> list[Objective]:
        if self.agent.policy is None:
            return super().objectives()
        policy = self._policy_objective(self._sample_starts, self._loss, compilable=self._whole)
        return [*super().objectives(), policy]

    @torch.no_grad()
    def round_metrics(self) -> dict[str, float]:
        size = micro_batch_size(update_config(self.config, "policy"), launched_processes())
        trajectory = self._rollout(self._sample_starts(size))
        return {"imagined_return": (trajectory.reward * trajectory.valid.cumprod(0)).sum(0).mean().item()}

    def _loss(self, starts: State) -> tuple[Tensor, Metrics]:
        trajectory = clip_bootstrap_values(self._rollout(starts), self.replay.largest_reward, self.config.agent.gamma)
        return self.actor_critic_loss(trajectory)

    def _rollout(self, starts: State) -> Trajectory:
        policy, horizon = self.agent.policy, self.config.agent.horizon
        env = self.target.imagined_env(self._imagine, lambda: starts, horizon)
        if _backpropagates(self.continuous_gradient, self.agent):
            return differentiable_rollout(policy, self.target.policy, env, env.reset(), horizon)
        return rollout(policy, env, burn_in(policy, env.reset()), horizon, lambda: self.target.allowed(env.state))[0]


def _backpropagates(gradient: str, agent: Agent) -> bool:
    """Whether the actor's gradient passes through the model. That needs continuous actions and no decoded pixels."""
    possible = agent.spec.action.kind == "vector" and agent.policy.reads_latents
    return possible and gradient == "dynamics"


@dataclass(eq=False)
class ModelFree(OnPolicy):
    """Updates the policy once for each `agent.horizon` steps that it collects."""

    collector: Collector = field(kw_only=True)

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        if update_config(config, "policy").grad_accum_steps > 1:
            raise UserError(
                "A model-free update takes one window of real play. Raise agent.horizon, not grad_accum_steps."
            )
        if launched_processes() > 1:
            raise UserError("A model-free agent learns as it plays, in one process. Start it without torchrun.")
        _check_policy(agent.policy, uses_reinforce=True)

    def objectives(self) -> list[Objective]:
        return [*super().objectives(), self._policy_objective(lambda size: None, self._loss, compilable=False)]

    def stages(self, round: int, env_steps: int) -> list[Stage]:
        stages = super().stages(round, env_steps)[:-1]
        if stages and round:
            stages[0] = Stage("model_free", stages[0].amount, ("policy",), collect="loss")
        elif stages and self.agent.autoencoder is None:  # Random steps serve only to fit an autoencoder.
            stages[0] = stages[0]._replace(amount=0)
        return stages

    def _loss(self, _: None) -> tuple[Tensor, Metrics]:
        left = (self.config.env.steps - self.collector.steps) // self.collector.num_envs
        trajectory = self.collector.rollout(min(self.config.agent.horizon, left))
        if self.config.agent.clip_rewards:
            trajectory = trajectory._replace(reward=trajectory.reward.sign())
        return self.actor_critic_loss(trajectory)
