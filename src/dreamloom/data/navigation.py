"""The replay buffer for navigation, whose action is the displacement to a later frame."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.spec import Spec
from dreamloom.data.poses import displacement
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import POSE, EpisodeStore

CONSECUTIVE_SHARE = 0.25  # of the training sequences, whose context frames are one step apart


class NavigationReplayBuffer(ReplayBuffer):
    """An action is (dx, dy, dyaw, steps), scaled to [−1, 1] by the bounds that `spec` gives its action space."""

    def __init__(self, store: EpisodeStore, device: torch.device, spec: Spec, context: int, **options: Any) -> None:
        super().__init__(store, device, **options)
        self.spec, self.context = spec, context
        self.low, self.high = (np.array(spec.spaces["action"][end], float) for end in ("low", "high"))
        self.longest = round(self.high[3])
        self.poses = store.read(POSE, np.arange(store.rows))

    def actions_between(self, rows: np.ndarray) -> Tensor:
        moves = displacement(self.poses[rows[:, :-1]], self.poses[rows[:, 1:]])
        values = np.concatenate([moves, np.diff(self.episode_step[rows])[..., None]], 2)
        scaled = 2 * (values - self.low) / np.maximum(self.high - self.low, 1e-12) - 1
        return self._tensor(scaled.clip(-1, 1).astype(np.float32))

    def moves_of(self, actions: Tensor) -> np.ndarray:
        """Convert actions to (dx, dy, dyaw) in the data's units."""
        return (self.low + (actions.numpy(force=True) + 1) / 2 * (self.high - self.low))[..., :3]

    def usual_move(self) -> tuple[Tensor, Tensor]:
        """Return the mean and std of the longest jumps' actions. A planner starts there to stay in distribution."""
        ends, steps = self.full_sequences(self.longest)
        actions = self.actions_between(self.rows(ends, 2, np.full((len(ends), 1), steps))[0])[:, 0]
        return actions.mean(0), actions.std(0, correction=0)

    def known_actions(self, episode: int) -> np.ndarray:
        return np.ones(4, bool)

    def _sample_rows(self, size: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        gaps = torch.randint(1, self.longest + 1, (size, length - 1)).numpy()
        gaps[torch.rand(size).numpy() < CONSECUTIVE_SHARE, : self.context - 1] = 1
        return self.rows(self.sample_indices(size), length, gaps)
