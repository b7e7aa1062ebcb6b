"""The stream of training batches for one model. Each rank loads its own slice."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dreamloom.core.distributed import Distributed
from dreamloom.core.errors import UserError
from dreamloom.datasets.images.order import Pick
from dreamloom.datasets.images.sets import Sample
from dreamloom.images.tokens import Tokens

MAX_REPLACEMENTS = 200

Loaded = tuple[Sample, Tensor | None]


class TokenBatch(NamedTuple):
    samples: list[Sample]
    tokens: Tensor
    positions: range  # positions in the stream, which seed each sample's random numbers


class Stream:
    """The state is the sample count of each data set in the mix, over all ranks. `workers` prefetch the next batch."""

    def __init__(self, tokens: Tokens, with_pictures: bool, dist: Distributed, workers: Executor | None) -> None:
        self.tokens, self.images, self.with_pictures, self.dist = tokens, tokens.images, with_pictures, dist
        self.counts = [0] * len(self.images.parts)
        self._map: Callable[..., Iterator[Loaded]] = workers.map if workers else map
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
        picks, start = self.images.following(self.counts, size * self.dist.size), self.dist.rank * size
        positions = range(sum(self.counts) + start, sum(self.counts) + start + size)
        return (list(self.counts), size), picks, self._map(self._load, picks[start : start + size], positions)

    def _load(self, pick: Pick, position: int) -> Loaded:
        """Load a sample. A corrupt one is replaced by a random sample of the same data set, so every batch is full."""
        part = self.images.parts[pick[0]]
        for attempt in range(MAX_REPLACEMENTS):
            if loaded := self.tokens.load(pick, self.with_pictures, position):
                return loaded
            pick = pick[0], part.nth(int(np.random.default_rng([position, attempt]).integers(part.size)))
        raise UserError(f"Hardly a picture in {part.config.data_dir} can be read.")
