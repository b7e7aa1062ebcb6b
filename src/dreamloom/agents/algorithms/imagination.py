"""Actor-critic learning on imagined rollouts, as in Dreamer and DIAMOND."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.actor_critic import (
    OnPolicy,
    clip_bootstrap_values,
    require_log_probability,
    require_state_values,
)
from dreamloom.agents.imagined_env import penalised
from dreamloom.agents.rollout import Trajectory, burn_in, differentiable_rollout, rollout
from dreamloom.config.schema import Config
from dreamloom.config.updates import micro_batch_size, update_config
from dreamloom.core.devices import launched_processes
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Imagine, Metrics, State
from dreamloom.training.learner import Objective


@dataclass(eq=False)
class Imagination(OnPolicy):
    """Rolls the policy out in the world model's EMA from replayed states, and trains it on the λ-returns."""

    continuous_gradient: Literal["dynamics", "reinforce"] = "dynamics"

    @classmethod
    def check(cls, config: Config, agent: Agent, episodes: Sequence[Mapping[str, Any]]) -> None:
        super().check(config, agent, episodes)
        if config.agent.model_free:
            raise UserError("agent.algorithm=imagination needs a world model. Drop agent.model_free.")
        if agent.policy is not None:
            require_state_values(agent.policy)
            if not _backpropagates(config.agent.params["continuous_gradient"], agent):
                require_log_probability(agent.policy)

    def objectives(self) -> list[Objective]:
        if self.agent.policy is None:
            return super().objectives()
        policy = Objective(
            "policy",
            self.agent.policy,
            self._sample_starts,
            self._loss,
            self.config.agent.policy_updates,
            compilable=self.config.training.cuda_graphs,
            shardable=False,
        )
        return [*super().objectives(), policy]

    @torch.no_grad()
    def round_metrics(self) -> dict[str, float]:
        size = micro_batch_size(update_config(self.config, "policy"), launched_processes())
        trajectory = self._rollout(self._sample_starts(size))
        return {"imagined_return": (trajectory.reward * trajectory.valid.cumprod(0)).sum(0).mean().item()}

    @torch.no_grad()
    def _sample_starts(self, size: int) -> State:
        model = self.target.world_model
        _ = self._imagine  # Built here, outside the loss, which may be compiled.
        return model.start(self.replay.sample_contexts(size, model.info.context))

    def _loss(self, starts: State) -> tuple[Tensor, Metrics]:
        trajectory = clip_bootstrap_values(self._rollout(starts), self.replay.largest_reward, self.config.agent.gamma)
        return self.actor_critic_loss(trajectory)

    def _rollout(self, starts: State) -> Trajectory:
        policy, horizon = self.agent.policy, self.config.agent.horizon
        env = self.target.imagined_env(self._imagine, lambda: starts, horizon)
        if _backpropagates(self.continuous_gradient, self.agent):
            return differentiable_rollout(policy, self.target.policy, env, horizon)
        return rollout(policy, env, burn_in(policy, env.reset()), horizon, lambda: self.target.allowed(env.state))[0]

    @functools.cached_property
    def _imagine(self) -> Imagine:
        """The model's step. With CUDA graphs it is compiled as a part of the whole loss instead of on its own."""
        imagine = penalised(self.target.world_model.imagine, self.config.agent.uncertainty_penalty)
        training = self.config.training
        return torch.compile(imagine) if training.compile and not training.cuda_graphs else imagine


def _backpropagates(gradient: str, agent: Agent) -> bool:
    """Whether the actor's gradient passes through the model. That needs continuous actions and no decoded pixels."""
    possible = agent.spec.action.kind == "vector" and agent.policy.reads_latents
    return possible and gradient == "dynamics"
