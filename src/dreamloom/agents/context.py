"""A run's folder, config and spaces, with access to its real environment and its stored episodes."""

import functools
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dreamloom.agents.agent import Agent
from dreamloom.agents.conditions import EpisodeConditions
from dreamloom.config.schema import Config, navigates
from dreamloom.core.errors import UserError
from dreamloom.core.spec import Spec
from dreamloom.data.navigation import NavigationReplayBuffer
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.atari import find_rom
from dreamloom.envs.real import RealEnv, make_real_env
from dreamloom.envs.single import Factory
from dreamloom.envs.spaces import Spaces


@dataclass
class RunContext:
    path: Path
    config: Config
    spec: Spec
    device: torch.device
    factory: Factory | None = None
    exported: dict[str, Any] | None = None  # the checkpoint of an export, which has no episodes
    lent: RealEnv | None = None  # the training environment, where no second copy may be opened

    @functools.cached_property
    def spaces(self) -> Spaces:
        return Spaces.from_spec(self.spec)

    @property
    def has_one_copy(self) -> bool:
        """Whether only one copy of the environment may be open at a time. dreamloom's own emulators do not count."""
        env = self.config.env
        return env.num_envs == 1 and not (self.factory is None and env.atari_protocol and find_rom(env.id))

    def open_env(self, num_envs: int = 1) -> AbstractContextManager[RealEnv]:
        """Return the environment for a `with` block, with up to `num_envs` copies."""
        return nullcontext(self.lent) if self.lent else closing(self.make_env(num_envs))

    def make_env(self, num_envs: int = 1) -> RealEnv:
        if self.config.env.parallel or self.has_one_copy:  # With `parallel`, each copy is a process.
            num_envs = min(num_envs, self.config.env.num_envs)
        env = make_real_env(self.config, num_envs, self.factory, self.spec.spaces.get("info_mask", False))
        try:
            env.adopt(self.spec, "The run")
        except UserError:
            env.close()
            raise
        return env

    def make_replay(self, store: EpisodeStore, agent: Agent, text: str | None = None, **options: Any) -> ReplayBuffer:
        """Return a replay buffer whose batches suit the agent's world model. `text` replaces every instruction."""
        if agent.autoencoder is not None:
            options.setdefault("encoder", agent.autoencoder.encode)
        if agent.world_model is not None and agent.world_model.info.reads_scene:
            options["conditions"] = EpisodeConditions(agent.encoder_info.layout, agent.text_encoder, text)
        if navigates(self.config):
            context = self.config.dataset.params.context_size
            return NavigationReplayBuffer(store, self.device, self.spec, context, **options)
        cached = self.device.type == "cuda" or not self.config.dataset.is_set  # The system caches files on the host.
        cached |= agent.policy is not None and not agent.policy.reads_latents  # Its updates are short.
        return ReplayBuffer(store, self.device, cached=cached, **options)

    def stored_replay(self, agent: Agent, folder: str = "episodes", **options: Any) -> ReplayBuffer:
        if self.exported:
            raise UserError(f"{self.path} is an export, which has no episodes to score or to sample from. Use its run.")
        replay = self.make_replay(
            EpisodeStore(self.path / folder, 0 if folder == "heldout" else None), agent, **options
        )
        if not len(replay.transition_rows):
            raise UserError(f"The run in {self.path} has stored no steps yet. Train it first.")
        return replay
