"""The interface of benchmarks, and running them with seeds of their own."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, Protocol

import torch

from dreamloom.core.seeds import derive_seed, seeded

Scores = dict[str, Any]
QUIET_SECONDS = 10  # between a benchmark's progress messages


class Benchmark(Protocol):
    """A static benchmark scores outputs on a fixed set; a dynamic one plays episodes.

    Each reports its trivial baselines beside its scores.
    """

    kind: ClassVar[Literal["static", "dynamic"]]

    def run(self) -> Scores: ...


def evaluate(benchmarks: Iterable[Benchmark], kind: str, seed: int) -> Scores:
    """Run the benchmarks of one kind, or `all`. Each has its own random stream, so training's is unchanged."""
    scores: Scores = {}
    for benchmark in benchmarks:
        if kind in ("all", benchmark.kind):
            with seeded(derive_seed(seed, "evaluation", benchmark.kind)), torch.no_grad():
                scores |= benchmark.run()
    return scores
