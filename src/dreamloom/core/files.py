"""Writing files so that a crash leaves either the old one or the new one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_PREFIX = ".partial-dreamloom-"
SET_ASIDE = "set-aside"


def sync(path: Path) -> None:
    """Flush the file to the disk."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL_PREFIX + path.name)
    partial.unlink(missing_ok=True)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def set_aside_path(folder: Path, name: str) -> Path:
    """Return an unused path under `folder` for keeping bytes that would otherwise be overwritten or deleted."""
    (folder / SET_ASIDE).mkdir(exist_ok=True)
    number = 0
    while os.path.lexists(path := folder / SET_ASIDE / f"{number}-{name}"):
        number += 1
    return path


def state_folder() -> Path:
    """Return the folder for what dreamloom records about this user's work, outside any run."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "dreamloom"
