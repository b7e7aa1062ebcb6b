"""Keeping a run's cached latents in step with its store and its autoencoder."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from dreamloom.autoencoder.interface import ENCODE_BATCH, encode_rows
from dreamloom.autoencoder.small import SmallAutoencoder
from dreamloom.data.latents import LatentCache
from dreamloom.data.windows import Windows


class Encoding:
    """Frames that the policy saw arrive with their latents. The others, and all after a refit, are encoded here."""

    def __init__(self, autoencoder: SmallAutoencoder | None, windows: Windows) -> None:
        self.autoencoder, self.windows = autoencoder, windows
        self.cache: LatentCache | None = None

    def catch_up(self, tick: Callable[[], None]) -> None:
        if self.autoencoder is None:
            return
        weights = {name: value.cpu().contiguous().clone() for name, value in self.autoencoder.state_dict().items()}
        key = hashlib.sha256(safetensors.torch.save(weights)).hexdigest()[:16]
        if self.cache is None or self.cache.key != key:
            self.load_state_dict({"key": key, "rows": 0})
        assert self.cache is not None
        for start in range(self.cache.rows, self.windows.store.rows, ENCODE_BATCH):
            rows = np.arange(start, min(start + ENCODE_BATCH, self.windows.store.rows))
            self.cache.extend(encode_rows(self.autoencoder, self.windows, rows).numpy(force=True))
            tick()

    def read(self, rows: np.ndarray) -> Tensor:
        assert self.cache is not None
        return self.cache.read(rows)

    def remove_stale(self) -> None:
        if self.cache:
            self.cache.remove_others()

    def state_dict(self) -> dict[str, Any]:
        if self.cache is None:
            return {}
        self.cache.sync()
        return {"key": self.cache.key, "rows": self.cache.rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.autoencoder is not None:
            self.cache = LatentCache(
                self.windows.store.path, state["key"], self.autoencoder.latent_shape, state["rows"]
            )
