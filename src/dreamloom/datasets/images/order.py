"""The sampling order. It is a pure function of the number of samples drawn, so a run resumes exactly."""

import functools
from collections.abc import Sequence

import numpy as np

Pick = tuple[int, int]  # the index of a part in a mix, and of a sample in that part's source


class Shuffle:
    """Permutes the shards in each epoch, then shuffles within blocks of `buffer` samples.

    An epoch has every sample once, except those in `excluded`. A buffer of 0 keeps the files' order.
    """

    def __init__(self, bounds: np.ndarray, excluded: np.ndarray, buffer: int, seed: int) -> None:
        self.buffer, self.seed = buffer, seed
        # Positions in this class do not count the excluded samples.
        self._bounds = bounds - np.searchsorted(excluded, bounds)
        self._gaps = excluded - np.arange(len(excluded))
        self._epoch = functools.lru_cache(2)(self._plan_epoch)
        self._block = functools.lru_cache(2)(self._plan_block)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, count: int) -> int:
        """The index of the sample drawn after `count` others."""
        epoch, position = divmod(count, len(self))
        if not self.buffer:
            return self.nth(position)
        block, within = divmod(position, self.buffer)
        return self.nth(int(self._block(epoch, block)[within]))

    def nth(self, position: int) -> int:
        """The index of the sample at `position` in file order, skipping excluded samples."""
        return position + int(np.searchsorted(self._gaps, position, side="right"))

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        shards = np.random.default_rng([self.seed, epoch]).permutation(len(self._bounds) - 1)
        return shards, np.cumsum(np.concatenate([[0], np.diff(self._bounds)[shards]]))

    def _plan_block(self, epoch: int, block: int) -> np.ndarray:
        shards, starts = self._epoch(epoch)
        positions = np.arange(block * self.buffer, min((block + 1) * self.buffer, len(self)))
        which = np.searchsorted(starts, positions, side="right") - 1
        samples = self._bounds[shards[which]] + positions - starts[which]
        return np.random.default_rng([self.seed, epoch, block + 1]).permutation(samples)


def interleave(shares: Sequence[float], counts: Sequence[int], size: int) -> list[tuple[int, int]]:
    """Return the next `size` draws from a mix, each as (part, number of earlier draws from that part).

    The part that is furthest behind its share goes next, so every batch has about the mix's proportions.
    """
    taken, draws = list(counts), []
    for _ in range(size):
        part = min(range(len(taken)), key=lambda each: (taken[each] + 0.5) / shares[each])
        draws.append((part, taken[part]))
        taken[part] += 1
    return draws
