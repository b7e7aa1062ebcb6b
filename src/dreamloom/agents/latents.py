"""Keeping a run's latent cache up to date with its episode store and its autoencoder."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.core.devices import Distributed
from dreamloom.data.latent_cache import LatentCache, remove_caches
from dreamloom.data.replay import ENCODE_BATCH, ReplayBuffer
from dreamloom.data.store import EpisodeStore


class LatentCacheWriter:
    """Encodes frames that were collected without a latent, and all frames after the autoencoder has changed."""

    def __init__(self, agent: Agent, store: EpisodeStore, dist: Distributed) -> None:
        self.autoencoder, self.info, self.store, self.dist = agent.autoencoder, agent.encoder_info, store, dist
        self.cache: LatentCache | None = None

    def update(
        self, agent: Agent, replay: ReplayBuffer, tick: Callable[[int, int], None] = lambda done, total: None
    ) -> None:
        """Encode the stored frames that are not cached yet, on rank 0. Calls `tick(done, total)` after each batch."""
        if self.autoencoder is None:
            return
        if self.dist.is_main:
            self._encode(agent, replay, tick)
        written = self.dist.gather(self.state_dict() if self.dist.size > 1 else {})[0]
        if not self.dist.is_main:
            self.load_state_dict(written)

    def append(self, first: int, latents: np.ndarray) -> None:
        """Cache the latents of newly stored rows from `first` on, if all earlier rows are cached."""
        if self.cache and self.cache.rows == first:
            self.cache.extend(latents)

    def read(self, rows: np.ndarray) -> Tensor:
        assert self.cache is not None
        return self.cache.read(rows)

    def release(self) -> None:
        """Forget a cache of compact latents. They take more space than the frames, and are quick to encode again."""
        if self.info.compact_shape:
            self.cache = None

    def remove_stale(self) -> None:
        if self.dist.is_main and (self.cache or self.info.compact_shape):
            remove_caches(self.store.path, self.cache)

    def state_dict(self) -> dict[str, Any]:
        if self.cache is None:
            return {}
        if self.dist.is_main:
            self.cache.sync()
        return {"key": self.cache.key, "rows": self.cache.rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.autoencoder is not None:
            folder, shape = self.store.path, self.info.compact_shape or self.autoencoder.latent_shape
            self.cache = LatentCache(folder, state["key"], shape, state["rows"], writes=self.dist.is_main)

    def _encode(self, agent: Agent, replay: ReplayBuffer, tick: Callable[[int, int], None]) -> None:
        key = (agent.autoencoder.latent_key if self.info.frozen_latents else self._weights_digest(agent))[:16]
        if self.cache is None or self.cache.key != key:
            self.load_state_dict({"key": key, "rows": 0})
        assert self.cache is not None
        for start in range(self.cache.rows, self.store.rows, ENCODE_BATCH):
            rows = np.arange(start, min(start + ENCODE_BATCH, self.store.rows))
            self.cache.extend(replay.encode(rows, agent.policy_latent).numpy(force=True))
            tick(self.cache.rows, self.store.rows)

    def _weights_digest(self, agent: Agent) -> str:
        weights = {name: value.cpu().contiguous().clone() for name, value in agent.autoencoder.state_dict().items()}
        return hashlib.sha256(safetensors.torch.save(weights)).hexdigest()
