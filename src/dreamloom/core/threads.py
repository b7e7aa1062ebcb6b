"""Running compiled code other than torch's on all cores."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

MAX_THREADS = 8


def map_slices(work: Callable[[slice], T], count: int) -> list[T]:
    """Cut `count` rows into a slice for each core, and return the results in order. `work` should release the GIL."""
    parts = max(min(count, os.cpu_count() or 1, MAX_THREADS), 1)
    first, *others = itertools.starmap(slice, itertools.pairwise(count * part // parts for part in range(parts + 1)))
    with ThreadPoolExecutor(parts) as pool:
        results = pool.map(work, others)
        return [work(first), *results]
