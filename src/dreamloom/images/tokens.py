"""Encoder tokens of an image data set: read from a disk cache if one fits, and else encoded on demand."""

import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import filelock
import numpy as np
import PIL
import torch
from torch import Tensor

from dreamloom.core.devices import to_device
from dreamloom.core.distributed import Distributed
from dreamloom.data.cache import LatentCache
from dreamloom.datasets.images.order import Pick
from dreamloom.datasets.images.sets import ImageSet, Sample, stack_pictures
from dreamloom.models.rae.autoencoder import View
from dreamloom.models.rae.vae import VaeView

logger = logging.getLogger(__name__)

BATCH = 64


class Tokens:
    """Each source has a cache, shared between runs, with one row per sample. A corrupt sample's row is NaN."""

    def __init__(self, images: ImageSet, view: View | VaeView, size: tuple[int, int]) -> None:
        self.images, self.view, self.size, self.shape = images, view, size, tuple(view.mean.shape)
        self._caches: list[LatentCache] = []

    @property
    def cached(self) -> bool:
        return bool(self._caches)

    def fill(self, folder: Path, limit_gb: float, dist: Distributed, tick: Callable[[int, int], None]) -> None:
        """Encode the samples that are not cached yet, split across ranks. Rank 0 writes. Calls `tick(done, total)`."""
        sources = [part.source for part in self.images.parts]
        total = sum(map(len, sources))
        # The key includes Pillow's version, because its decoders and resampling filters change between releases.
        keys = [
            hashlib.sha256(f"{self.view.token_key}{PIL.__version__}{each.version}".encode()).hexdigest()[:32]
            for each in sources
        ]
        needed = 4 * math.prod(self.shape) * total
        problem = _cache_problem(folder / "latents", keys, needed, limit_gb) if dist.is_main else None
        if problem := dist.gather(problem)[0]:
            logger.info("Latents are encoded as they are needed, since a cache of %.1f GB %s", needed / 1e9, problem)
            return
        logger.info("Latents are cached in %s (%.2f GB)", folder / "latents", needed / 1e9)
        caches, before = [], 0
        for part, (source, key) in enumerate(zip(sources, keys, strict=True)):
            with ExitStack() as stack:
                cache = None
                if dist.is_main:  # Another run may be filling the same file.
                    stack.enter_context(filelock.FileLock(folder / "latents" / f"{key}.lock"))
                    cache = LatentCache(folder, key, self.shape, len(source))
                    # Keep only whole batches, so that no row depends on where an earlier run stopped.
                    if cache.rows < len(source):
                        cache = LatentCache(folder, key, self.shape, cache.rows // BATCH * BATCH)
                for start in range(dist.gather(cache.rows if cache else 0)[0], len(source), dist.size * BATCH):
                    first = start + dist.rank * BATCH
                    rows = dist.gather(self._encode_rows(part, range(first, min(first + BATCH, len(source)))))
                    if cache:
                        cache.extend(np.concatenate(rows))
                    tick(before + start, total)
                if cache:
                    cache.sync()
            dist.wait()
            caches.append(LatentCache(folder, key, self.shape, len(source), writes=False))
            before += len(source)
        if all(dist.gather(all(cache.rows == len(source) for cache, source in zip(caches, sources, strict=True)))):
            self._caches = caches
        else:
            logger.warning(
                "Not every process can read %s. Set dataset.shared_tmpdir to a folder that they share.", folder
            )

    def load(self, pick: Pick, with_picture: bool, seed: int | None = None) -> tuple[Sample, Tensor | None] | None:
        """Return a sample and its cached tokens, or None if it is corrupt. The image is loaded if it has no tokens."""
        tokens = self._caches[pick[0]].read(np.array(pick[1])) if self._caches else None
        if tokens is not None and tokens[0, 0].isnan():
            tokens = None
        sample = self.images.read(pick, self.size, with_picture or tokens is None, seed)
        return sample and (sample, tokens)

    def stack(self, loaded: Sequence[tuple[Sample, Tensor | None]]) -> Tensor:
        device = self.view.mean.device
        uncached = [sample for sample, tokens in loaded if tokens is None]
        fresh = self.view.tokens(to_device(stack_pictures(uncached), device)) if uncached else torch.zeros(0)
        if len(uncached) == len(loaded):
            return fresh
        rest = iter(fresh.cpu())
        return to_device(torch.stack([next(rest) if tokens is None else tokens for _, tokens in loaded]), device)

    def _encode_rows(self, part: int, indices: range) -> np.ndarray:
        rows = np.full((len(indices), *self.shape), np.nan, np.float32)
        read = {
            row: sample for row, index in enumerate(indices) if (sample := self.images.read((part, index), self.size))
        }
        if read:
            rows[list(read)] = self.stack([(sample, None) for sample in read.values()]).numpy(force=True)
        return rows


def _cache_problem(folder: Path, keys: Sequence[str], needed: int, limit_gb: float) -> str | None:
    """Return the reason why the cache cannot be used, or None."""
    if needed > limit_gb * 1e9:
        return "exceeds dataset.cache_gb"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files = [folder / f"{key}.f32" for key in keys]
        for file in files:
            file.touch()
        missing = needed - sum(file.stat().st_size for file in files)
        fits = missing <= shutil.disk_usage(folder).free / 2
        return None if fits else f"would take over half the free space in {folder}"
    except OSError as error:
        return f"cannot be written to {folder}: {error.strerror}"
