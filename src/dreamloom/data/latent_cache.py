"""The latent of each row of an episode store, cached on disk."""

import logging
import math
import os
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.core.files import Checksum, sync

logger = logging.getLogger(__name__)

LARGE_ROW_BYTES = 4096


class LatentCache:
    """The float32 latents of a store's first rows under one encoder, which `key` identifies.

    The file can be deleted at any time between runs: missing or damaged latents are encoded again.
    """

    def __init__(self, store: Path, key: str, shape: tuple[int, ...], rows: int = 0, writes: bool = True) -> None:
        """Open at most `rows` latents. The process that `writes` checks the file, and truncates it to those."""
        if not key.isalnum():  # The key comes from a checkpoint, so it must not be a path.
            raise UserError(f"The checkpoint names the latent cache {key!r}, which is not a valid name.")
        self.key, self.shape = key, shape
        self.path = store / "latents" / f"{key}.f32"
        if writes:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
        if writes and rows and not Checksum(self.path).matches():
            logger.warning("%s was deleted or damaged, so its latents are encoded again.", self.path)
            rows = 0
        self._row_bytes = 4 * math.prod(shape)
        self.rows = min(rows, self.path.stat().st_size // self._row_bytes if self.path.exists() else 0)
        if writes:
            self.sync()
            os.truncate(self.path, self.rows * self._row_bytes)
        self._mapped: np.ndarray = np.empty((0, *shape), "<f4")

    def extend(self, latents: np.ndarray) -> None:
        with self.path.open("ab") as file:
            file.write(latents.astype("<f4").tobytes())
        self.rows += len(latents)

    def read(self, rows: np.ndarray) -> Tensor:
        if self._row_bytes >= LARGE_ROW_BYTES:  # Mapped pages would count toward the process's memory.
            latents = np.empty((rows.size, *self.shape), "<f4")
            with self.path.open("rb", buffering=0) as file:
                for row, latent in zip(rows.ravel().tolist(), latents, strict=True):
                    file.seek(row * latent.nbytes)
                    if file.readinto(latent.data) != latent.nbytes:
                        raise UserError(f"The latent cache {self.path} was cut while in use. Run the command again.")
            return torch.from_numpy(latents.reshape(*rows.shape, *self.shape))
        if len(self._mapped) != self.rows:
            self._mapped = np.asarray(np.memmap(self.path, "<f4", "r", shape=(self.rows, *self.shape)))
        return torch.from_numpy(self._mapped[rows])

    def sync(self) -> None:
        sync(self.path)
        Checksum(self.path).record(self.rows * self._row_bytes)


def remove_caches(store: Path, kept: LatentCache | None) -> None:
    """Delete the store's latent caches other than `kept`. Other files in that folder stay."""
    for path in (store / "latents").glob("*.f32"):
        checksum = Checksum(path).path
        if (re.fullmatch("[0-9a-f]{16}", path.stem) or checksum.exists()) and (kept is None or path != kept.path):
            checksum.unlink(missing_ok=True)
            path.unlink()
