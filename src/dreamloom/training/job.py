"""The interface between `train` and each kind of recipe."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from dreamloom.config.layers import Layer, merge
from dreamloom.config.resolve import resolve
from dreamloom.config.schema import Config
from dreamloom.envs.single import Factory
from dreamloom.report.progress import Progress
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.loop import Loop
from dreamloom.training.run import StoredRun


@dataclass
class Request:
    """The arguments of `train`, with the config of any run that is already in the folder."""

    path: Path
    file: Layer
    overrides: Layer
    smoke: bool
    stored: Config | None
    inherited: Layer  # the `target` and `params` of each model whose `ckpt` names a run
    factory: Factory | None
    trust_code: bool
    progress: Progress
    load: Callable[[str], StoredRun]  # opens another run

    @functools.cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @functools.cached_property
    def state(self) -> dict[str, Any] | None:
        """The newest intact checkpoint."""
        return self.checkpoints.newest()

    def resolve(self, traits: Sequence[str] = (), origin: Layer | None = None) -> Config:
        return resolve(self.file, self.overrides, self.smoke, self.stored, traits, merge(self.inherited, origin or {}))


class Job(Protocol):
    """One training run. Its constructor validates the `Request` and builds the models, and writes nothing."""

    config: Config
    description: str  # of what it trains on
    modules: dict[str, nn.Module]  # by their names in checkpoints
    fixed: tuple[str, ...]  # the keys that a resume cannot change, beyond those of every recipe
    unused_keys: tuple[str, ...]  # the keys that it does not read; "!" marks an exception

    def check_resume(self, state: dict[str, Any], changes: dict[str, Any]) -> None: ...

    def train(self, loop: Loop, state: dict[str, Any] | None, progress: Progress) -> None: ...

    def open(self) -> StoredRun: ...
