"""A run's stored episodes, for the model to follow."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamloom.agents.simulator import Simulator
from dreamloom.core.interfaces import Observation
from dreamloom.data.navigation import NavigationReplayBuffer
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import EpisodeStore, is_store


@dataclass(frozen=True, eq=False)
class Recording:
    """One stored episode. Its frames are numbered from 0 to `length`."""

    number: int  # among the run's training and held-out episodes
    replay: ReplayBuffer
    episode: int  # in the replay buffer's store
    heldout: bool

    @functools.cached_property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.replay.episodes == self.episode)

    @property
    def length(self) -> int:
        return len(self.rows) - 1

    def observation(self, frame: int) -> Observation:
        return self.replay.observations(self.rows[[frame]])

    def reward(self, frame: int) -> float:
        return self.replay.store.read("reward", self.rows[[frame]]).item()

    def action_after(self, frame: int) -> Tensor:
        if isinstance(self.replay, NavigationReplayBuffer):
            return self.replay.actions_between(self.rows[None, frame : frame + 2])[:, 0]
        return torch.tensor(self.replay.store.read("action", self.rows[[frame + 1]]), device=self.replay.device)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        metadata = self.replay.store.metadata(self.episode)
        rewarded = metadata.get("rewarded", True)
        return {
            "number": self.number,
            "name": metadata.get("name", f"episode {self.episode}") + " (held out)" * self.heldout,
            "text": metadata.get("text", ""),
            "steps": self.length,
            "score": self.replay.store.read("reward", self.rows).sum().item() if rewarded else None,
        }


def stored_recordings(simulator: Simulator) -> list[Recording]:
    """Return the training episodes and then the held-out ones. An export has neither."""
    replays = [simulator.replay] if simulator.replay else []
    if is_store(folder := simulator.ctx.path / "heldout"):
        replays.append(simulator.ctx.make_replay(EpisodeStore(folder), simulator.agent))
    episodes = [(replay, episode) for replay in replays for episode in range(len(replay.store))]
    return [Recording(n, replay, episode, replay is not replays[0]) for n, (replay, episode) in enumerate(episodes)]
