"""Random windows of consecutive rows from an episode store."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.batched import Observation
from dreamloom.data.store import EpisodeStore, observation_name

EARLY_STEPS = 25


class Window(NamedTuple):
    """T frames and the T − 1 transitions between them: `actions[:, t]` led from frame t to frame t + 1.

    A window that reaches back before its episode repeats the first frame, with zero actions and a false mask.
    """

    latents: Tensor  # [B, T, N, C]
    actions: Tensor  # [B, T - 1, A], as `Field.features`
    rewards: Tensor  # [B, T - 1]
    terminated: Tensor  # [B, T - 1]
    mask: Tensor  # [B, T]


class Windows:
    """A view of the rows that the store holds now. Draws use torch's global generator."""

    def __init__(
        self,
        store: EpisodeStore,
        device: torch.device,
        clip_rewards: bool = False,
        recency: float = 0.0,
        early_share: float = 0.0,
    ) -> None:
        self.store, self.device = store, device
        self._clip_rewards, self._recency, self._early_share = clip_rewards, recency, early_share
        self._actions = np.zeros((0, *store.spec.action.shape), np.int8)
        self._rewards = np.zeros(0, np.float32)
        self.refresh()

    def refresh(self) -> None:
        """Take in the rows that were appended since the last call."""
        self._previous, age, self._terminal = self.store.links()
        self.transition_rows = np.flatnonzero(age > 0)
        """The rows that an action led to."""
        self.first_rows, self._early_rows = np.flatnonzero(age == 0), np.flatnonzero((age > 0) & (age <= EARLY_STEPS))
        new = np.arange(len(self._rewards), self.store.rows)
        if len(new):
            rewards = self.store.read("reward", new)
            self._rewards = np.concatenate([self._rewards, np.sign(rewards) if self._clip_rewards else rewards])
            self._actions = np.concatenate([self._actions, self.store.read("action", new)])
        self.largest_reward = float(np.abs(self._rewards).max(initial=0))

    def draw(self, count: int) -> np.ndarray:
        """Rows that an action led to. One at a fraction u of the store has weight u^recency, whatever its episode.

        A share comes from the first steps of episodes. Every score depends on those, yet in a task that goes on
        long after the agent has failed they are a sliver of the data.
        """
        place = torch.rand(count, dtype=torch.float64).numpy() ** (1 / (1 + self._recency))
        early = round(count * self._early_share)
        pools = ((self._early_rows, place[:early]), (self.transition_rows, place[early:]))
        return np.concatenate([rows.take((u * len(rows)).astype(int), mode="clip") for rows, u in pools])

    def rows(self, last: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The row numbers and the mask, both [B, T], of the windows that end at `last`."""
        rows = np.empty((len(last), length), np.int64)
        rows[:, -1] = last
        for t in range(length - 1, 0, -1):
            rows[:, t - 1] = self._previous[rows[:, t]]
        mask = np.ones(rows.shape, bool)
        mask[:, :-1] = rows[:, :-1] != rows[:, 1:]
        return rows, mask

    def observations(self, rows: np.ndarray) -> Observation:
        keys = self.store.spec.observations
        return {key: self._tensor(self.store.read(observation_name(key), rows)) for key in keys}

    def action_features(self, rows: np.ndarray) -> Tensor:
        """The actions that led to these rows."""
        return self.store.spec.action.features(self._tensor(self._actions[rows]))

    def window(self, last: np.ndarray, length: int, latents: Callable[[np.ndarray], Tensor]) -> Window:
        """The windows that end at the rows `last`. `latents` gives the latents of row numbers."""
        rows, mask = self.rows(last, length)
        reached, real = rows[:, 1:], mask[:, :-1]
        return Window(
            latents=latents(rows).to(self.device),
            actions=self.action_features(reached) * self._tensor(real[..., None]),
            rewards=self._tensor(self._rewards[reached] * real),
            terminated=self._tensor(self._terminal[reached] & real),
            mask=self._tensor(mask),
        )

    def contexts(self, count: int, length: int, latents: Callable[[np.ndarray], Tensor]) -> Window:
        """Random windows that end where a real action was taken, so never at the end of an episode."""
        return self.window(self._previous[self.draw(count)], length, latents)

    def mean_reward(self, start: int) -> float:
        """The reward for each transition from row `start` on, clipped as in training."""
        rows = self.transition_rows[self.transition_rows >= start]
        return float(self._rewards[rows].mean()) if len(rows) else 0.0

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
