"""The order in which samples are drawn. It is a function of how many were drawn, so it resumes exactly."""

import functools
from collections.abc import Sequence

import numpy as np

Pick = tuple[int, int]
"""A part of a mix, and a sample's number in that part's source."""


class Shuffle:
    """Each epoch takes the shards in a new order and shuffles within blocks of `buffer` samples.

    It yields every sample once, but for those in `excluded`. A buffer of 0 keeps the files' order.
    """

    def __init__(self, bounds: np.ndarray, excluded: np.ndarray, buffer: int, seed: int) -> None:
        self.buffer, self.seed = buffer, seed
        # All else here counts samples as if the excluded ones were not there.
        self._bounds = bounds - np.searchsorted(excluded, bounds)
        self._gaps = excluded - np.arange(len(excluded))
        self._epoch = functools.lru_cache(2)(self._plan_epoch)
        self._block = functools.lru_cache(2)(self._plan_block)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, count: int) -> int:
        """The sample that comes after `count` others."""
        epoch, place = divmod(count, len(self))
        if not self.buffer:
            return self.nth(place)
        block, within = divmod(place, self.buffer)
        return self.nth(int(self._block(epoch, block)[within]))

    def nth(self, place: int) -> int:
        """In the files' order."""
        return place + int(np.searchsorted(self._gaps, place, side="right"))

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        shards = np.random.default_rng([self.seed, epoch]).permutation(len(self._bounds) - 1)
        return shards, np.cumsum(np.concatenate([[0], np.diff(self._bounds)[shards]]))

    def _plan_block(self, epoch: int, block: int) -> np.ndarray:
        shards, starts = self._epoch(epoch)
        places = np.arange(block * self.buffer, min((block + 1) * self.buffer, len(self)))
        which = np.searchsorted(starts, places, side="right") - 1
        samples = self._bounds[shards[which]] + places - starts[which]
        return np.random.default_rng([self.seed, epoch, block + 1]).permutation(samples)


def interleave(shares: Sequence[float], counts: Sequence[int], size: int) -> list[tuple[int, int]]:
    """The next `size` draws from a mix, each as a part and how many that part gave before.

    The part that is furthest behind its share goes next, so every batch has about the mix's proportions.
    """
    taken, draws = list(counts), []
    for _ in range(size):
        part = min(range(len(taken)), key=lambda each: (taken[each] + 0.5) / shares[each])
        draws.append((part, taken[part]))
        taken[part] += 1
    return draws
