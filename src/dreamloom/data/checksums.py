"""The checksum files of a store's description, index and latents, which reveal that one was cut or changed."""

import logging
import zlib
from pathlib import Path
from typing import NamedTuple

from dreamloom.core.files import write_text

logger = logging.getLogger(__name__)

BLOCK_BYTES = 2**22


class Damage(NamedTuple):
    message: str
    is_cut: bool  # or missing; otherwise the file is long enough, but holds other bytes


def checksum_path(path: Path) -> Path:
    """Return `.index.crc32` for `index.jsonl`."""
    return path.with_name(f".{path.name.partition('.')[0]}.crc32")


def record_checksum(path: Path, size: int | None = None, *, appended: bool = False) -> None:
    """Record the CRC-32 of the file's first `size` bytes, by default all. Record before truncating a file.

    With `appended`, only the bytes after the last record are read, so earlier damage stays detectable.
    """
    size = path.stat().st_size if size is None else size
    before = _recorded(path) if appended else None
    if before and before[0] == size:
        return
    start, checksum = before if before and before[0] < size else (0, 0)
    text = f"{size} {_crc32(path, start, size, checksum)}"
    write_text(checksum_path(path), f"{text} {zlib.crc32(text.encode())}\n")


def find_damage(path: Path, *, may_grow: bool = False) -> Damage | None:
    """Compare a file with its recorded checksum. Without one, as in files of earlier releases, nothing is found."""
    recorded = _recorded(path)
    if recorded is None:
        return None
    if not path.is_file():
        return Damage(f"{path} is missing.", True)
    (size, checksum), found = recorded, path.stat().st_size
    if found < size and may_grow:
        return Damage(f"{path} was cut from {size:,} to {found:,} bytes.", True)
    if (found == size or may_grow) and _crc32(path, 0, size, 0) == checksum:
        return None
    advice = "" if may_grow else f" If you edited it, delete {checksum_path(path).name} beside it."
    return Damage(f"{path} has changed since dreamloom wrote it.{advice}", False)


def _recorded(path: Path) -> tuple[int, int] | None:
    try:
        text, _, own = checksum_path(path).read_bytes().strip().rpartition(b" ")
    except (FileNotFoundError, NotADirectoryError):
        return None
    fields = text.split()
    if own != b"%d" % zlib.crc32(text) or len(fields) != 2 or not all(map(bytes.isdigit, fields)):
        logger.warning("%s is damaged, so %s is not checked.", checksum_path(path), path.name)
        return None
    return int(fields[0]), int(fields[1])


def _crc32(path: Path, start: int, stop: int, checksum: int) -> int:
    with path.open("rb") as file:
        file.seek(start)
        for position in range(start, stop, BLOCK_BYTES):
            checksum = zlib.crc32(file.read(min(BLOCK_BYTES, stop - position)), checksum)
    return checksum
