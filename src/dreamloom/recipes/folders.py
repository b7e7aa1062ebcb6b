"""Claiming a folder to write in, and explaining why that failed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from dreamloom.core.errors import UserError
from dreamloom.core.files import PARTIAL_PREFIX

LOCK_FILE = ".lock"


def holds_files(path: Path, besides: tuple[str, ...] = ()) -> bool:
    """Whether there is anything here but what an interrupted start, or a file browser, leaves behind."""
    if path.is_file():
        raise UserError(f"{path} is a file. Give --out a folder.")
    leftovers = (LOCK_FILE, PARTIAL_PREFIX, ".DS_Store", *besides)
    return any(entry.is_file() and not entry.name.startswith(leftovers) for entry in path.rglob("*"))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends."""
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is training or recording in {path}. Wait, or use another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def explaining_failures(path: Path) -> Iterator[None]:
    """Turn a full disk, or an error about the folder itself, into a message. Those of a user's code pass."""
    try:
        yield
    except OSError as error:
        culprit = Path(error.filename).absolute() if isinstance(error.filename, str | Path) else None
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "Free some space and run the same command with the same --out, to go on from what was saved."
        elif culprit and (culprit.is_relative_to(path.absolute()) or path.absolute().is_relative_to(culprit)):
            advice = "Give --out a folder that you can write to."
        else:
            raise
        raise UserError(f"Cannot write to {path}: {error.strerror}. {advice}") from None
