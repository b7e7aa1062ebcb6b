"""The base class of the image set formats, and the log of unreadable samples."""

import functools
import hashlib
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from dreamloom.core.errors import UserError
from dreamloom.datasets.account import Inventory

logger = logging.getLogger(__name__)

MAX_LOGGED_PROBLEMS = 20
OTHER_SPLITS = "of other splits or subsets"
DECODER_REVISION = "2"  # Raise it when a file decodes to other pixels than before, to outdate cached latents.


class Problems:
    """Unreadable pictures and shards. Each is counted once, and the first few are logged."""

    def __init__(self, quiet: bool = False) -> None:
        self.reasons: dict[str, str] = {}
        self._quiet = quiet
        self._lock = threading.Lock()

    def report(self, name: str, reason: str, strict: bool) -> None:
        if strict:
            raise UserError(f"{name} cannot be read: {reason}. Mend or remove it, or drop dataset.strict to skip it.")
        with self._lock:
            if name not in self.reasons:
                self.reasons[name] = reason
                if self._quiet:
                    return
                if len(self.reasons) <= MAX_LOGGED_PROBLEMS:
                    logger.warning("Skipping %s: %s.", name, reason)
                elif len(self.reasons) == MAX_LOGGED_PROBLEMS + 1:
                    logger.warning("More is being skipped. The run's eval/skipped.json will name it all.")


class Source(ABC):
    """Random access to samples by index. A shard is a range of samples that are cheap to read together."""

    bounds: np.ndarray  # each shard's first index, then the number of samples
    format: str  # its `dataset.type`
    has_text = False
    labels: tuple[str, ...] = ()  # the classes' names, or their numbers where `numbered`
    numbered = False

    def __init__(self, root: Path, names: list[str]) -> None:
        self.root, self.names = root, names  # file names relative to `root`
        self.damaged: dict[str, str] = {}  # the path of a shard, table or sidecar → reason
        self.account = Inventory()
        self.unselected = Inventory()  # what the config leaves out, which needs no warning

    def __len__(self) -> int:
        return int(self.bounds[-1])

    @abstractmethod
    def picture(self, index: int) -> bytes:
        """Return the encoded picture. Raises `CorruptError` or `OSError` if it cannot be read."""

    @abstractmethod
    def label_and_text(self, index: int) -> tuple[str | None, str | None]: ...

    @abstractmethod
    def describe(self, index: int) -> str:
        """The sample's location, for messages."""

    def keep_classes(self, classes: Collection[str]) -> None:  # noqa: B027
        """Where there are two kinds of label, switch to the kind that gives a trained model's classes."""

    @property
    def listing(self) -> str:
        """A digest of the sample count and the relative file names, so it survives copying the set."""
        return _digest([str(len(self)), *self.names])

    @functools.cached_property
    def version(self) -> str:
        """A digest of each file's path, size and modification time."""
        return _digest(file_version(self.root / name) for name in self.names) + self.listing + DECODER_REVISION

    def _set_shards(self, sizes: Iterable[int]) -> None:
        self.bounds = np.cumsum([0, *sizes])

    def _set_numbered(self, labels: Iterable[int]) -> None:
        self.labels, self.numbered = tuple(map(str, sorted(set(labels)))), True

    def _locate(self, index: int) -> tuple[int, int]:
        shard = int(np.searchsorted(self.bounds, index, side="right")) - 1
        return shard, index - int(self.bounds[shard])


def file_version(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return str(path)
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns}"


def _digest(lines: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(os.fsencode(line) + b"\0")
    return digest.hexdigest()[:32]
