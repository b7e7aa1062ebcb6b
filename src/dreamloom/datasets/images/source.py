"""The base class of the image set formats, and the log of unreadable samples."""

import contextlib
import functools
import hashlib
import logging
import os
import threading
import uuid
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.images.decode import CorruptError

logger = logging.getLogger(__name__)

MAX_LOGGED = 20
MAX_COMPARED = 50_000  # the most samples of a source that are hashed before training
OTHER_SPLITS = "of other splits or subsets"
DECODER_REVISION = "3"  # Raise it when a file decodes to other pixels than before, to outdate cached latents.


class SkippedFiles:
    """Unreadable images and shards. Each is counted once, and the first few are logged."""

    def __init__(self, quiet: bool = False) -> None:
        self.reasons: dict[str, str] = {}
        self._quiet, self._lock = quiet, threading.Lock()

    def report(self, name: str, reason: str, strict: bool) -> None:
        if strict:
            raise UserError(f"{name} cannot be read: {reason}. Move it out of the data set, or drop dataset.strict.")
        with self._lock:
            logs = name not in self.reasons and not self._quiet
            self.reasons.setdefault(name, reason)
            if logs and len(self.reasons) <= MAX_LOGGED:
                logger.warning("Skipping %s: %s.", name, reason)
            elif logs and len(self.reasons) == MAX_LOGGED + 1:
                logger.warning("More is being skipped. The run's eval/skipped.json will name it all.")


class ImageSource(ABC):
    """Random access to samples by index. A shard is a range of samples that are cheap to read together."""

    bounds: np.ndarray  # each shard's first index, then the number of samples
    format: str  # its `dataset.type`
    random_access = False  # whether any order is cheap to read, so that all samples are shuffled together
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
        """Return the encoded image. Raises `CorruptError` or `OSError` if it cannot be read."""

    @abstractmethod
    def label_and_text(self, index: int) -> tuple[str | None, str | None]: ...

    @abstractmethod
    def describe(self, index: int) -> str:
        """Return the sample's location, for messages."""

    def keep_classes(self, classes: Collection[str]) -> None:  # noqa: B027
        """Where there are two kinds of label, switch to the kind that gives a trained model's classes."""

    def identity(self, index: int) -> int:
        """Return a hash that is equal for samples that must lie on one side of a split: copies of an image."""
        try:
            return hash_bytes(self.picture(index))
        except (CorruptError, OSError):  # It is reported when it is drawn.
            return hash_bytes(b"%d" % index)

    def identities(self, cache: Path) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of up to `MAX_COMPARED` samples, and the identity of each."""
        indices = np.sort(np.random.default_rng(0).choice(len(self), min(len(self), MAX_COMPARED), replace=False))

        def build() -> dict[str, np.ndarray]:
            return {"ids": np.array([self.identity(index) for index in indices.tolist()], np.int64)}

        return indices, cached_arrays(cache / "identities", f"{self.version} {len(indices)}", build)["ids"]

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


def cached_arrays(folder: Path, key: str, build: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the arrays that `folder` has under `key`, or else build them, and store them if it can be written."""
    path = folder / f"{_digest([key])}.npz"
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(path) as stored:
        return dict(stored)
    arrays, partial = build(), folder / f"{uuid.uuid4().hex}.npz"  # Other processes may be writing the same key.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(partial, **arrays)
        partial.replace(path)
    return arrays


def file_version(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return str(path)
    return f"{path.absolute()} {status.st_size} {status.st_mtime_ns}"


def hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(os.fsencode(line) + b"\0" for line in lines)).hexdigest()[:32]
