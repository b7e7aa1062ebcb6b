"""The stream of training batches, with the encoder's tokens: from a disk cache if one fits, and else encoded anew."""

import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import PIL
import torch
from torch import Tensor

from dreamloom.config.schema import DatasetConfig
from dreamloom.core.devices import Distributed, to_device
from dreamloom.core.errors import UserError
from dreamloom.data.latent_cache import LatentCache
from dreamloom.datasets.images.find import cache_folder
from dreamloom.datasets.images.sets import ImageSample, ImageSet, Pick
from dreamloom.images.models import ImageModels, stack_images

logger = logging.getLogger(__name__)

BATCH = 64
MAX_REPLACEMENTS = 200

Loaded = tuple[ImageSample, Tensor | None]  # with its tokens, if they are cached


class TokenLoader:
    """Each source has a cache, shared between runs, with one row per sample. A corrupt sample's row is NaN."""

    def __init__(self, images: ImageSet, models: ImageModels) -> None:
        self.images, self.models, self.shape = images, models, tuple(models.autoencoder.latent_shape)
        self._caches: list[LatentCache] = []

    def fill(self, config: DatasetConfig, dist: Distributed, tick: Callable[[int, int], None]) -> None:
        """Encode the samples that are not cached yet, split across ranks. Rank 0 writes. Calls `tick(done, total)`."""
        folder, sizes = cache_folder(config), [len(part.source) for part in self.images.parts]
        # The key includes Pillow's version, because its decoders and resampling filters change between releases.
        shared = self.models.view.token_key + PIL.__version__
        keys = [hashlib.sha256((shared + part.source.version).encode()).hexdigest()[:32] for part in self.images.parts]
        needed = 4 * math.prod(self.shape) * sum(sizes)
        problem = _cache_problem(folder / "latents", keys, needed, config.cache_gb) if dist.is_main else None
        if problem := dist.gather(problem)[0]:
            logger.info("Latents are encoded as they are needed, since a cache of %.1f GB %s", needed / 1e9, problem)
            return
        logger.info("Latents are cached in %s (%.2f GB)", folder / "latents", needed / 1e9)
        for part, (key, size) in enumerate(zip(keys, sizes, strict=True)):
            # Another run may be filling the same file.
            with filelock.FileLock(folder / "latents" / f"{key}.lock") if dist.is_main else nullcontext():
                cache = LatentCache(folder, key, self.shape, size) if dist.is_main else None
                if cache and cache.rows < size:  # Keep whole batches, so that no row depends on where a run stopped.
                    cache = LatentCache(folder, key, self.shape, cache.rows // BATCH * BATCH)
                for start in range(dist.gather(cache.rows if cache else 0)[0], size, dist.size * BATCH):
                    rows = dist.gather(self._encode_rows(part, range(size)[start + dist.rank * BATCH :][:BATCH]))
                    if cache:
                        cache.extend(np.concatenate(rows))
                    tick(sum(sizes[:part]) + start, sum(sizes))
                if cache:
                    cache.sync()
        dist.wait()
        caches = [
            LatentCache(folder, key, self.shape, size, writes=False) for key, size in zip(keys, sizes, strict=True)
        ]
        if all(dist.gather([cache.rows for cache in caches] == sizes)):
            self._caches = caches
        else:
            logger.warning("Not every process can read %s. Set dataset.shared_tmpdir to a shared folder.", folder)

    def of_subset(self, count: int, tick: Callable[[int, int], None]) -> Iterator[Tensor]:
        """Yield the tokens of a fixed subset, in batches."""
        picks = self.images.subset(count)
        for start in range(0, len(picks), BATCH):
            if loaded := [each for pick in picks[start : start + BATCH] if (each := self.load(pick, False))]:
                yield self.stack(loaded)
            tick(start, len(picks))

    def load(self, pick: Pick, with_picture: bool, seed: int | None = None) -> Loaded | None:
        """Return a sample and its cached tokens, or None if it is corrupt. The image is loaded if it has no tokens."""
        tokens = self._caches[pick[0]].read(np.array(pick[1])) if self._caches else None
        if tokens is not None and tokens[0, 0].isnan():
            tokens = None
        sample = self.images.read(pick, self.models.info.size, with_picture or tokens is None, seed)
        return sample and (sample, tokens)

    def stack(self, loaded: Sequence[Loaded]) -> Tensor:
        device, uncached = self.models.device, [sample for sample, tokens in loaded if tokens is None]
        fresh = self.models.view.tokens(to_device(stack_images(uncached), device)) if uncached else torch.zeros(0)
        if len(uncached) == len(loaded):
            return fresh
        rest = iter(fresh.cpu())
        return to_device(torch.stack([next(rest) if tokens is None else tokens for _, tokens in loaded]), device)

    def _encode_rows(self, part: int, indices: range) -> np.ndarray:
        rows = np.full((len(indices), *self.shape), np.nan, np.float32)
        loaded = [self.load((part, index), True) for index in indices]
        if readable := list(filter(None, loaded)):
            rows[list(map(bool, loaded))] = self.stack(readable).numpy(force=True)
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


class TokenBatch(NamedTuple):
    samples: list[ImageSample]
    tokens: Tensor
    positions: range  # positions in the stream, which seed each sample's random numbers


class BatchStream:
    """One model's batches, of which each rank loads its own slice.

    The state is the sample count of each data set in the mix, over all ranks. A pool's `map` prefetches a batch.
    """

    def __init__(
        self, tokens: TokenLoader, dist: Distributed, map_samples: Callable[..., Any], with_pictures: bool
    ) -> None:
        self.tokens, self.images, self.with_pictures, self.dist = tokens, tokens.images, with_pictures, dist
        self.counts, self._map = [0] * len(self.images.parts), map_samples
        self._next: tuple[object, list[Pick], Iterator[Loaded]] | None = None

    def draw(self, size: int) -> TokenBatch:
        first = sum(self.counts) + self.dist.rank * size
        _, picks, loading = self._next if self._next and self._next[0] == (self.counts, size) else self._prefetch(size)
        loaded = list(loading)
        for part, _ in picks:
            self.counts[part] += 1
        self._next = self._prefetch(size)
        return TokenBatch([sample for sample, _ in loaded], self.tokens.stack(loaded), range(first, first + size))

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = state["counts"]

    def _prefetch(self, size: int) -> tuple[object, list[Pick], Iterator[Loaded]]:
        picks, start = self.images.next_picks(self.counts, size * self.dist.size), self.dist.rank * size
        positions = range(sum(self.counts) + start, sum(self.counts) + start + size)
        return (list(self.counts), size), picks, self._map(self._load, picks[start : start + size], positions)

    def _load(self, pick: Pick, position: int) -> Loaded:
        """Load a sample. A corrupt one is replaced by a random sample of the same data set, so every batch is full."""
        part = self.images.parts[pick[0]]
        for attempt in range(MAX_REPLACEMENTS):
            if loaded := self.tokens.load(pick, self.with_pictures, position):
                return loaded
            pick = pick[0], part.nth(int(np.random.default_rng([position, attempt]).integers(part.size)))
        raise UserError(f"Almost no image in {part.config.data_dir} can be read.")
