"""Navigation: poses in the plane, and the replay buffer whose action is the displacement to a later frame.

A pose is (x, y, yaw), with yaw in radians from the x axis toward the y axis.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.spec import Spec
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import POSE, EpisodeStore

POSE_COLUMNS = ("position_x", "position_y", "yaw")  # in RAEv2's table
CONSECUTIVE_SHARE = 0.25  # of the training sequences, whose context frames are one step apart


def displacement(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return (dx, dy, dyaw) in the frame of `start`: forward, to the left, and the turn within [−π, π)."""
    x, y, turn = np.moveaxis(end - start, -1, 0)
    cos, sin = np.cos(start[..., 2]), np.sin(start[..., 2])
    return np.stack([cos * x + sin * y, cos * y - sin * x, (turn + np.pi) % (2 * np.pi) - np.pi], -1)


def step_length_p90(poses: np.ndarray) -> float:
    """Return the 90th percentile of the distance between consecutive poses."""
    return float(np.quantile(np.linalg.norm(np.diff(poses[:, :2], axis=0), axis=1), 0.9))


def moved(start: np.ndarray, move: np.ndarray) -> np.ndarray:
    """Return the pose after a `displacement`."""
    forward, left, turn = np.moveaxis(move, -1, 0)
    cos, sin = np.cos(start[..., 2]), np.sin(start[..., 2])
    return start + np.stack([cos * forward - sin * left, sin * forward + cos * left, turn], -1)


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
