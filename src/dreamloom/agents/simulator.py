"""The learned simulator: a run's world model, started from its stored episodes."""

import dataclasses
import functools
import math
from typing import Any

import torch

from dreamloom.agents.agent import Agent
from dreamloom.agents.conditions import with_text
from dreamloom.agents.context import RunContext
from dreamloom.agents.gym_env import LearnedVectorEnv
from dreamloom.agents.imagined_env import ImaginedEnv, penalised
from dreamloom.agents.initial_states import InitialStates, given_starts
from dreamloom.agents.planner import Planner
from dreamloom.config.schema import Config, navigates
from dreamloom.config.typed import check_counts
from dreamloom.core.devices import choose_precision, device_memory
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import LATENT, Batch, Imagine, Observation, State, WorldModel
from dreamloom.core.memory import require_memory
from dreamloom.core.spec import Spec
from dreamloom.data.replay import ReplayBuffer


def latent_bytes(agent: Agent) -> int:
    """Return the size of one frame's latent, or 0 if the agent has none."""
    if agent.autoencoder is not None:
        return 4 * math.prod(agent.autoencoder.latent_shape)
    return 0 if agent.world_model is None else 4 * math.prod(agent.world_model.info.feature_shape)


def random_observation(spec: Spec, count: int) -> Observation:
    return {
        key: torch.randint(256, (count, *field.shape)).to(field.dtype) if field.kind == "image" else field.random(count)
        for key, field in spec.observations.items()
    }


def check_planner(config: Config, agent: Agent) -> None:
    """Refuse a planner whose candidates cannot fit in memory. Each has a model state, and actions with their noise."""
    settings = config.planner
    size = settings.samples * (latent_bytes(agent) + 8 * settings.horizon * agent.spec.action.width)
    keys = {"planner.samples": settings.samples, "planner.horizon": settings.horizon}
    require_memory(size, "Planning", keys, device_memory(agent.device))


class Simulator:
    """Only reads the run's folder, so it works during training and on a read-only copy."""

    def __init__(self, ctx: RunContext, agent: Agent) -> None:
        if agent.world_model is None:
            raise UserError(f"The run in {ctx.path} is model-free, so it has no world model.")
        self.ctx, self.agent = ctx, agent
        self.model: WorldModel = agent.world_model
        self.imagine: Imagine = functools.partial(self.model.imagine, sample_reward=True)
        if self.model.info.large and choose_precision(ctx.config.training.precision, ctx.device) == "bf16":
            self.imagine = torch.autocast(ctx.device.type, torch.bfloat16)(self.imagine)
        if self.model.info.reads_scene:  # Assume the cameras and the text of the most complete stored episode.
            self.agent = dataclasses.replace(agent, scene={k: v[:1] for k, v in self.initial_states.scene.items()})

    @functools.cached_property
    def replay(self) -> ReplayBuffer | None:
        """The stored episodes, or None for an export."""
        return None if self.ctx.exported else self.ctx.stored_replay(self.agent)

    @functools.cached_property
    def _training_replay(self) -> ReplayBuffer:
        return self.ctx.stored_replay(self.agent, encoder=self.agent.autoencoder and self.agent.policy_latent)

    @functools.cached_property
    def initial_states(self) -> InitialStates:
        if self.ctx.exported:
            return InitialStates.from_state_dict(self.ctx.exported["starts"], self.ctx.device)
        return InitialStates.of(self.ctx.stored_replay(self.agent), self.agent)

    def sample_initial(
        self, count: int, given: Observation | None = None, text: Any = None, compact: bool = False
    ) -> State:
        """Return model states at the beginnings of episodes: the `given` ones, stored ones, or those of `eval.start`.

        `text` replaces their instruction. `compact` states advance faster where a model has them, and cannot be drawn.
        """
        agent = self.agent if text is None else with_text(self.agent, text, count)
        if given is None and len(self.initial_states.latents) and not self.ctx.config.eval.start:
            batch, shape = self._stored_starts(count), agent.encoder_info.compact_shape
            if text is not None:
                batch.scene["text"] = agent.scene["text"].expand(count, -1)
            return self.model.start(
                batch._replace(latents=batch.latents[:, :, : shape[0] if compact and shape else None])
            )
        if given is None:
            chosen = torch.randint(len(next(iter(self._given_starts.values()))), (count,))
            given = {key: value[chosen] for key, value in self._given_starts.items()}
        return agent.model_state_at(agent.encode(given, full=not compact))

    def _stored_starts(self, count: int) -> Batch:
        chosen = torch.randint(len(self.initial_states.latents), (count,))
        return self.initial_states.batch(chosen, self.model.info.context, self.ctx.spec.action.width)

    @functools.cached_property
    def _given_starts(self) -> Observation:
        return given_starts(self.ctx)

    def example_states(self, count: int) -> State:
        """Sample stored initial states. Without any, return those at random inputs, to trace or time the model on."""
        if len(self.initial_states.latents):
            return self.model.start(self._stored_starts(count))
        observation = random_observation(self.ctx.spec, count)
        return self.agent.model_state_at({key: value.to(self.ctx.device) for key, value in observation.items()})

    @property
    def rewarded(self) -> bool:
        """Whether any training episode had rewards."""
        first = self.initial_states
        return bool(first.scene.get("rewarded", torch.ones(1)).any()) if first.rewarded is None else first.rewarded

    def sample_starts(self, count: int) -> State:
        """Sample model states from anywhere in the stored episodes, as training does. Compact ones cannot be drawn."""
        if self.ctx.exported:
            return self.example_states(count)
        return self.model.start(self._training_replay.sample_contexts(count, self.model.info.context))

    def vector_env(
        self, copies: int, render_mode: str | None, limit: int | None, latents: bool = False
    ) -> LearnedVectorEnv:
        ctx, longest = self.ctx, self.initial_states.longest
        limit = (ctx.spec.max_episode_steps or longest) if limit is None else limit
        check_counts(math.inf, max_episode_steps=limit)
        check_counts(n=copies)
        require_memory(copies * latent_bytes(self.agent), "The simulator", {"n": copies}, device_memory(ctx.device))
        if any(codec.undeclared.any() for codec in ctx.spaces.codecs.values()):
            typical = self.initial_states.observations or {}
            if self.agent.autoencoder is not None:  # A zero latent decodes to the mean observation.
                mean = torch.zeros(1, *self.initial_states.latents.shape[1:], device=ctx.device)
                typical = self.agent.decode({LATENT: mean})
            ctx.spaces.open_bounds_for({key: value.numpy(force=True) for key, value in typical.items()})
        if latents and render_mode:
            raise UserError("With latents=True nothing is drawn. Drop render_mode.")
        starts = functools.partial(self.sample_initial, copies, compact=latents)
        imagined = ImaginedEnv(self.model, self.imagine, ctx.spec.action, starts, limit)
        return LearnedVectorEnv(imagined, self.agent, starts, ctx.spaces, copies, render_mode, latents)

    def planner(self, goal: Observation | None = None) -> Planner:
        """Return a CEM planner for reward, or toward the observation `goal`."""
        config = self.ctx.config
        check_planner(config, self.agent)
        return Planner(
            penalised(self.model.imagine, config.agent.uncertainty_penalty),
            self.ctx.spec.action,
            config.planner,
            config.agent.gamma,
            prior=self.initial_states.usual_move if navigates(config) else None,
            goal=None if goal is None else self.model.features(self.agent.model_state_at(goal)),
            real_mask=self.ctx.spec.allowed,
            imagined_mask=self.agent.allowed,
        )

    def planning_agent(self, goal: Observation | None = None) -> Agent:
        return dataclasses.replace(self.agent, planner=self.planner(goal))
