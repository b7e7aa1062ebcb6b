"""Advantage actor-critic (A2C) in the real environment, the baseline without a world model."""

from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.base import Algorithm
from dreamloom.agents.algorithms.losses import actor_critic_loss, require_log_probability, require_state_values
from dreamloom.agents.algorithms.schedule import Stage
from dreamloom.config.schema import Config
from dreamloom.core.batched import Metrics
from dreamloom.core.distributed import launched_processes
from dreamloom.core.errors import UserError
from dreamloom.training.learner import Objective


class ModelFree(Algorithm):
    """Updates the policy once for each `agent.horizon` steps that it collects."""

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        if launched_processes() > 1:
            raise UserError("A model-free agent learns as it plays, in one process. Start it without torchrun.")
        require_state_values(agent.policy)
        require_log_probability(agent.policy)

    def objectives(self) -> list[Objective]:
        updates = self.config.agent.policy_updates
        policy = Objective(
            "policy", self.agent.policy, lambda size: None, self._loss, updates, compilable=False, shardable=False
        )
        return [*super().objectives(), policy]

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
        return actor_critic_loss(self.agent.policy, trajectory, self.config.agent)
