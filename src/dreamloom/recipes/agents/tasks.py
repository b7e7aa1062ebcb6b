"""An agent's three models as tasks of the loop: where each one's batches come from, and its loss."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from dreamloom.core.batched import LATENT, Metrics, Observation
from dreamloom.core.config import update_config
from dreamloom.core.schema import Config
from dreamloom.data.windows import Window, Windows
from dreamloom.dynamics.rollouts import Past, penalised
from dreamloom.imagination.env import ImaginedEnv
from dreamloom.policy.objective import actor_critic_loss, within_reach
from dreamloom.policy.rollout import Trajectory, burn_in, differentiable_rollout, rollout
from dreamloom.recipes.agents.encoding import Encoding
from dreamloom.recipes.agents.experience import Experience
from dreamloom.recipes.agents.models import Models, learns_through_dynamics
from dreamloom.recipes.building import SECTIONS
from dreamloom.training.learner import Task
from dreamloom.training.loop import Loop


class AgentTasks:
    """The autoencoder and the world model serve the later stages through their EMA weights, in `averaged`."""

    def __init__(
        self, config: Config, models: Models, windows: Windows, loop: Loop, experience: Experience | None
    ) -> None:
        self.config, self.models, self.windows, self.experience = config, models, windows, experience
        self.learners = {
            name: loop.add(self._task(name), update_config(config, SECTIONS[name])) for name in models.named()
        }
        averaged: dict[str, Any] = {name: learner.ema.module for name, learner in self.learners.items()}
        self.averaged = dataclasses.replace(models, **averaged)
        self.encoding = Encoding(self.averaged.autoencoder, windows, loop.team)
        if self.averaged.world_model is not None:
            predict = penalised(self.averaged.world_model.predict, config.agent.uncertainty_penalty)
            # With CUDA graphs the step is compiled as a part of the whole rollout.
            alone = config.training.compile and not config.training.cuda_graphs
            self._predict = torch.compile(predict) if alone else predict

    @torch.no_grad()
    def imagined_return(self) -> float:
        """Of a rollout, up to its first end."""
        trajectory = self._imagine(self._contexts(self.learners["policy"].batch_size))
        return (trajectory.reward * trajectory.valid.cumprod(0)).sum(0).mean().item()

    def _task(self, name: str) -> Task:
        module: Any = self.models.named()[name]
        agent = self.config.agent
        if name == "autoencoder":
            return Task(
                name,
                module,
                self._frame_pairs,
                lambda pairs: module.loss(pairs),
                agent.autoencoder_updates,
                shardable=False,
            )
        if name == "world_model":
            return Task(name, module, self._transitions, module.loss, agent.world_model_updates)
        if agent.model_free:
            return Task(
                name,
                module,
                lambda size: None,
                self._real_loss,
                agent.policy_updates,
                compilable=False,
                shardable=False,
            )
        whole = self.config.training.cuda_graphs
        return Task(name, module, self._contexts, self._imagined_loss, agent.policy_updates, whole, shardable=False)

    def _frame_pairs(self, size: int) -> Observation:
        rows = self.windows.rows(self.windows.draw(size), 2)[0]
        cached = {LATENT: self.encoding.read(rows[:, -1]).to(self.windows.device)} if self.encoding.is_fixed else {}
        return self.windows.observations(rows) | cached

    def _transitions(self, size: int) -> Window:
        model = self.models.world_model
        assert model is not None
        length = getattr(model, "window", model.context + 1)
        return self.windows.window_of(*self.windows.training_rows(size, length), self.encoding.read)

    @torch.no_grad()
    def _contexts(self, size: int) -> Past:
        model = self.averaged.world_model
        assert model is not None
        return Past.of(self.windows.contexts(size, model.context, self.encoding.read), model)

    def _imagine(self, contexts: Past) -> Trajectory:
        policy, horizon = self.models.policy, self.config.agent.horizon
        assert policy is not None and self.averaged.policy is not None
        env = self.averaged.visible(ImaginedEnv(self._predict, self.windows.spec.action, lambda: contexts, horizon))
        if learns_through_dynamics(self.config, self.windows.spec, policy):
            return differentiable_rollout(policy, self.averaged.policy, env, horizon)
        return rollout(policy, env, burn_in(policy, env.reset()), horizon)[0]

    def _imagined_loss(self, contexts: Past) -> tuple[Tensor, Metrics]:
        assert self.models.policy is not None
        trajectory = within_reach(self._imagine(contexts), self.windows.largest_reward, self.config.agent.gamma)
        return actor_critic_loss(self.models.policy, trajectory, self.config.agent)

    def _real_loss(self, _: None) -> tuple[Tensor, Metrics]:
        assert self.experience is not None and self.models.policy is not None
        left = (self.config.env.steps - self.experience.steps) // self.experience.num_envs
        trajectory = self.experience.rollout(min(self.config.agent.horizon, left))
        if self.config.agent.clip_rewards:
            trajectory = trajectory._replace(reward=trajectory.reward.sign())
        return actor_critic_loss(self.models.policy, trajectory, self.config.agent)
