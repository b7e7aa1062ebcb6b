"""Writing the steps of a batched environment into an episode store."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.interfaces import LATENT, EnvStep, Observation
from dreamloom.data.store import LIFE_LOST, End, EpisodeStore, observation_name

logger = logging.getLogger(__name__)

CHUNK_ROWS = 64


class Recorder:
    """Buffers each environment's newest rows and appends them to the store in chunks.

    Chunk boundaries depend only on the steps, never on time, so a resumed run appends the same chunks that the
    interrupted run wrote after its checkpoint. If observations include latents, `on_latents` gets them, with the
    number of their first row.
    """

    def __init__(
        self, store: EpisodeStore, num_envs: int, on_latents: Callable[[int, np.ndarray], None] | None = None
    ) -> None:
        self.store, self._on_latents = store, on_latents
        self._episodes: list[int | None] = [None] * num_envs
        self._pending: list[list[dict[str, np.ndarray]]] = [[] for _ in range(num_envs)]

    @property
    def transitions(self) -> int:
        """The number of recorded transitions, including those still buffered."""
        beginnings = sum(
            episode is None and bool(rows) for episode, rows in zip(self._episodes, self._pending, strict=True)
        )
        stored = self.store.transitions - self.store.demonstrated.transitions
        return stored + sum(map(len, self._pending)) - beginnings

    def begin(self, observation: Observation, rows: list[int] | None = None) -> None:
        """Start a new episode in the given rows, or in all."""
        rows = list(range(len(self._pending))) if rows is None else rows
        field = self.store.spec.action
        action = torch.zeros(len(self._pending), *field.shape, dtype=field.dtype)
        arrays = self._arrays(observation, action, torch.zeros(len(action)))
        for row in rows:
            self._flush(row)
            self._episodes[row] = None
            self._pending[row].append({name: array[row] for name, array in arrays.items()})

    def add(self, action: Tensor, step: EnvStep) -> None:
        arrays = self._arrays(step.final or step.observation, action, step.reward, step.life_lost)
        flags = zip(step.valid.tolist(), step.terminated.tolist(), step.truncated.tolist(), strict=True)
        for row, (valid, terminated, truncated) in enumerate(flags):
            if valid:
                self._pending[row].append({name: array[row] for name, array in arrays.items()})
                if terminated or truncated:
                    self._flush(row, "terminated" if terminated else "truncated")
                elif len(self._pending[row]) >= CHUNK_ROWS:
                    self._flush(row)
        if step.first.any():
            self.begin(step.observation, step.first.nonzero()[:, 0].tolist())

    def flush(self, beginnings: bool = True) -> None:
        """Write all buffered rows. Without `beginnings`, skip episodes that have no step yet."""
        for row, pending in enumerate(self._pending):
            if beginnings or len(pending) > 1 or self._episodes[row] is not None:
                self._flush(row)

    def abandon(self) -> None:
        """Leave the running episodes unfinished after a resume, keeping all chunks written since the checkpoint."""
        written = self.store.hidden_sources()
        self.store.undo_rewind()
        for row in range(len(self._pending)):
            if _source(row) in written:  # Its buffered rows are already in the next stored chunk.
                self._pending[row] = []
        self.flush()

    def state_dict(self) -> dict[str, Any]:
        self.store.sync()
        pending = [_stack(rows) if rows else {} for rows in self._pending]
        chunks = self.store.chunks
        return {"chunks": chunks, "digest": self.store.digest(chunks), "episodes": self._episodes, "pending": pending}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.store.rewind(state["chunks"])
        self._episodes = state["episodes"]
        self._pending = [
            [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
            for arrays in state["pending"]
        ]

    def _arrays(
        self, observation: Observation, action: Tensor, reward: Tensor, life_lost: Tensor | None = None
    ) -> dict[str, np.ndarray]:
        tensors = {key if key == LATENT else observation_name(key): value for key, value in observation.items()}
        tensors |= {"action": action, "reward": reward}
        tensors[LIFE_LOST] = torch.zeros(len(reward), dtype=torch.bool) if life_lost is None else life_lost
        return {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()}

    def _flush(self, row: int, end: End | None = None) -> None:
        if not self._pending[row]:
            return
        arrays = _stack(self._pending[row])
        latents = arrays.pop(LATENT, None)
        if not arrays[LIFE_LOST].any():
            del arrays[LIFE_LOST]
        if self.store.conflicts(arrays, self._episodes[row], end):
            logger.warning("The steps after the checkpoint came out differently. Those already stored are kept too.")
            self.store.undo_rewind()
            self._episodes = [None] * len(self._episodes)
        first = self.store.rows
        episode = self.store.append(arrays, self._episodes[row], end, _source(row))
        if self._on_latents and latents is not None:
            self._on_latents(first, latents)
        self._episodes[row], self._pending[row] = None if end else episode, []


def _source(row: int) -> str:
    return f"env {row}"


def _stack(rows: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0] if all(name in row for row in rows)}
