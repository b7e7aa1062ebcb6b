"""The base class of the image set formats."""

import contextlib
import functools
import hashlib
import logging
import os
import uuid
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import is_lfs_pointer
from dreamloom.datasets.images.decode import LFS_REASON, CorruptError

logger = logging.getLogger(__name__)

MAX_COMPARED = 50_000  # the most samples of a source that are hashed before training
OTHER_SPLITS = "of other splits or subsets"
DECODER_REVISION = "3"  # Raise it when a file decodes to other pixels than before, to outdate cached latents.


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
    def describe(self, index: int) -> str:
        """Return the sample's location, for messages."""

    def label_and_text(self, index: int) -> tuple[str | None, str | None]:
        return None, None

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
            logger.info("Hashing %d images in %s, to keep held-out ones out of training", len(indices), self.root)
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

    def _locate(self, index: int) -> tuple[int, int]:
        shard = int(np.searchsorted(self.bounds, index, side="right")) - 1
        return shard, index - int(self.bounds[shard])


def account_for_shard(account: Inventory, path: Path, samples: int, damage: str | None) -> dict[str, str]:
    """Count a tar shard or a table that gave this many samples. Returns its entry for `damaged`, if it needs one."""
    if damage and not samples:
        account.skip_file(path, "damaged")
        return {str(path): LFS_REASON if is_lfs_pointer(path) else damage}
    account.use("files", "shards, up to their damage" if damage else "shards")
    return {str(path): f"the rest is damaged after {samples} sample(s)"} if damage else {}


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
    with contextlib.suppress(OSError):
        status = path.stat()
        return f"{path.absolute()} {status.st_size} {status.st_mtime_ns}"
    return str(path)


def hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(os.fsencode(line) + b"\0" for line in lines)).hexdigest()[:32]
