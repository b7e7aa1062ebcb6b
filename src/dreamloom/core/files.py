"""Writing files so that a crash leaves either the old one or the new one, and checksums that reveal damage."""

import hashlib
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

logger = logging.getLogger(__name__)

PARTIAL_PREFIX = ".partial-dreamloom-"
SET_ASIDE = "set-aside"
BLOCK_BYTES = 2**22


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


def record_path(kind: str, subject: Path | bytes) -> Path:
    """Return the file in which dreamloom keeps what this user did with some content. It lies outside any run."""
    with subject.open("rb") if isinstance(subject, Path) else io.BytesIO(subject) as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "dreamloom" / kind / digest


class Checksum:
    """The CRC-32 of the first `size` bytes of a file that only grows. `.index.crc32` holds that of `index.jsonl`.

    Without that record, as for files of earlier releases, it covers 0 bytes.
    """

    def __init__(self, file: Path) -> None:
        self.file, self.path = file, file.with_name(f".{file.stem}.crc32")
        self.size = self._value = 0
        if self.path.is_file():
            found = re.fullmatch(rb"((\d+) (\d+)) (\d+)\s*", self.path.read_bytes()[:100])
            if found and int(found[4]) == zlib.crc32(found[1]):
                self.size, self._value = int(found[2]), int(found[3])
            else:
                logger.warning("%s is damaged, so %s is not checked.", self.path, file.name)

    def matches(self) -> bool:
        return self._extended(0, 0, self.size) == self._value

    def record(self, size: int) -> None:
        """Cover `size` bytes. Only new bytes are read, so earlier damage stays detectable. Call before truncating."""
        value = self._extended(self._value, self.size, size) if size >= self.size else self._extended(0, 0, size)
        text = f"{size} {value}"
        write_text(self.path, f"{text} {zlib.crc32(text.encode())}\n")
        self.size, self._value = size, value

    def _extended(self, value: int, start: int, stop: int) -> int:
        with self.file.open("rb") as file:
            file.seek(start)
            for position in range(start, stop, BLOCK_BYTES):
                value = zlib.crc32(file.read(min(BLOCK_BYTES, stop - position)), value)
        return value
