"""A loaded run's world model, started from the episodes that the run has stored."""

import functools

import numpy as np
import torch
from torch import Tensor

from dreamloom.autoencoder.interface import encode_rows
from dreamloom.core.errors import UserError
from dreamloom.data.store import EpisodeStore
from dreamloom.data.windows import Window
from dreamloom.dynamics.rollouts import Past
from dreamloom.envs.spaces import Spaces
from dreamloom.imagination.env import ImaginedEnv
from dreamloom.imagination.gym_env import LearnedVectorEnv
from dreamloom.recipes.agents.models import Models
from dreamloom.recipes.agents.world import World

MOST_BEGINNINGS = 1000


class Simulator:
    """It only reads the run's folder, so it works beside a live training and on a read-only copy."""

    def __init__(self, world: World, models: Models) -> None:
        if models.autoencoder is None or models.world_model is None:
            raise UserError(f"The run in {world.path} is model-free, so it has no world model.")
        self.world, self.autoencoder, self.world_model = world, models.autoencoder, models.world_model
        self.windows = world.windows(EpisodeStore(world.path / "episodes"), models)
        if not len(self.windows.transition_rows):
            raise UserError(f"The run in {world.path} has stored no steps yet. Train it first.")

    def contexts(self, count: int) -> Past:
        """From anywhere in the stored episodes, as in training."""
        return Past.of(self.windows.contexts(count, self.world_model.context, self._encode), self.world_model)

    def vector_env(self, copies: int, render_mode: str | None, limit: int | None) -> LearnedVectorEnv:
        if copies < 1 or (limit is not None and limit < 1):
            raise UserError("The number of copies and max_episode_steps must be at least 1.")
        store, spec, beginnings = self.windows.store, self.world.spec, self._beginnings

        def draw() -> Past:
            chosen = torch.randint(len(beginnings.mask), (copies,))
            scene = {name: value[chosen] for name, value in beginnings.scene.items()}
            return Past.of(Window._make([*(part[chosen] for part in beginnings[:-1]), scene]), self.world_model)

        limit = limit or spec.max_episode_steps or max(map(store.length, range(len(store))))
        imagined = ImaginedEnv(
            getattr(self.world_model, "simulate", self.world_model.predict), spec.action, draw, limit
        )
        return LearnedVectorEnv(
            imagined, self.autoencoder.decode, Spaces.from_spec(spec), copies, self.world.device, render_mode
        )

    @functools.cached_property
    def _beginnings(self) -> Window:
        rows = self.windows.complete_beginnings()[-MOST_BEGINNINGS:]
        return self.windows.window(rows, self.world_model.context, self._encode)

    def _encode(self, rows: np.ndarray) -> Tensor:
        return encode_rows(self.autoencoder, self.windows, rows)
