"""The log of an episode store's chunks, data.bin and index.jsonl, and its damage. docs/formats.md describes both."""

import json
import logging
import math
import os
import shutil
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError
from dreamloom.core.files import Checksum, atomic, set_aside_path, sync
from dreamloom.data.chunks import Chunk, is_intact

logger = logging.getLogger(__name__)

FILES = ("data.bin", "index.jsonl")
CHECKSUM_KEY = b',"line_crc32":'


class ChunkLog:
    """Holds the undamaged `chunks` in the order of writing. `damage` names what was lost, and then blocks writing."""

    def __init__(self, folder: Path, array_names: Collection[str], verify_from: int | None) -> None:
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise UserError(f"The episode store {folder} lacks {' and '.join(missing)}. Restore it from a copy.")
        self.data, self._index = (folder / name for name in FILES)
        self._array_names, self._checksum = array_names, Checksum(self._index)
        self._entries: list[Chunk | None] = []  # None for a chunk that is lost
        self._line_ends = [0]  # the index's size before each entry's line, and after the last
        self._has_ended: dict[int, bool] = {}  # by episode
        self.damage: list[str] = []
        self.read_index()
        self.warnings = self._find_damage(verify_from)  # the damage, and signs of it that cost no chunk
        self.chunks: list[Chunk] = self._whole_chunks()

    @property
    def intact(self) -> int:
        """The number of chunks before the first lost one."""
        return [*self._entries, None].index(None)

    def read_index(self) -> None:
        """Read the lines that were appended since the last call. An unfinished line has not committed its chunk."""
        damaged = []
        with self._index.open("rb") as lines:
            lines.seek(self._line_ends[-1])
            for number, line in enumerate(lines, len(self._entries) + 1):
                if not line.endswith(b"\n"):
                    break
                chunk, expected = self._parse(line), self._data_end()
                if chunk and expected is not None and chunk["offset"] > expected:  # Lines before it are missing.
                    damaged.append(number)
                    self._add(None, 0)
                elif (  # The line is unreadable or repeated, continues an ended episode, or skips an episode's number.
                    chunk is None
                    or chunk["offset"] < (expected or 0)
                    or self._has_ended.get(chunk["episode"])
                    or (chunk["episode"] > len(self._has_ended) and not damaged)
                ):
                    damaged.append(number)
                    chunk = None
                self._add(chunk, len(line))
        if damaged:
            self.damage.append(f"{self._index} is damaged at line {_abbreviated(damaged)}.")
        self.chunks = self._whole_chunks()

    def require_undamaged(self) -> None:
        if self.damage:
            raise UserError(f"{' '.join(self.damage)} Restore the store from a copy, or write to a new --out.")

    def append(self, chunk: Chunk, payload: list[Any]) -> None:
        """Write the payload, then the index line that commits it."""
        self.require_undamaged()
        self._cut_files(set_aside=True)
        chunk = chunk | {"offset": self._data_end()}
        body = json.dumps(chunk, separators=(",", ":")).encode().removesuffix(b"}")
        line = b"%s%s%d}\n" % (body, CHECKSUM_KEY, zlib.crc32(body))
        with self.data.open("ab") as file:
            for piece in payload:
                file.write(piece)
        with self._index.open("ab") as file:
            file.write(line)
        self._add(chunk, len(line))
        self.chunks.append(chunk)

    def truncate(self, count: int) -> None:
        """Keep the first `count` chunks, which must be intact. In a damaged log, the rest is set aside, not deleted."""
        del self._entries[count:], self._line_ends[count + 1 :]
        self.chunks = self._whole_chunks()
        self._has_ended = {chunk["episode"]: chunk["end"] is not None for chunk in self.chunks}
        self._checksum.record(self._line_ends[-1])
        self._cut_files(set_aside=bool(self.damage))
        self.damage.clear()

    def sync(self) -> None:
        sync(self.data)
        sync(self._index)
        if not self.damage:
            self._checksum.record(self._line_ends[-1])

    def _data_end(self) -> int | None:
        """Return where the next chunk begins in data.bin, or None if damage hides that."""
        last = self._entries[-1] if self._entries else {"offset": 0, "bytes": 0}
        return None if last is None else last["offset"] + last["bytes"]

    def _add(self, chunk: Chunk | None, line_size: int) -> None:
        self._entries.append(chunk)
        self._line_ends.append(self._line_ends[-1] + line_size)
        if chunk:
            self._has_ended[chunk["episode"]] = chunk["end"] is not None

    def _cut_files(self, set_aside: bool) -> None:
        """Remove the bytes after the last chunk from both files. They may be more than an interrupted write left."""
        for path, size in ((self._index, self._line_ends[-1]), (self.data, self._data_end() or 0)):
            if path.stat().st_size > size:
                if set_aside:
                    kept = set_aside_path(path.parent, f"from-{size}-{path.name}")
                    with path.open("rb") as source, atomic(kept) as partial, partial.open("wb") as copy:
                        source.seek(size)
                        shutil.copyfileobj(source, copy)
                    logger.info("The unusable end of %s was moved to %s", path, kept)
                os.truncate(path, size)

    def _find_damage(self, verify_from: int | None) -> list[str]:
        """Mark the chunks that data.bin has lost, and return the warnings."""
        size, end = self.data.stat().st_size, self._data_end()  # after the index, which a live writer appends to last
        if (index_size := self._index.stat().st_size) < self._checksum.size:
            self.damage.append(f"{self._index} was cut from {self._checksum.size:,} to {index_size:,} bytes.")
        lost, unchecked = [], len(self._entries) if verify_from is None else verify_from
        with self.data.open("rb") as file:
            for n, chunk in enumerate(self._entries):
                if chunk and (chunk["offset"] + chunk["bytes"] > size or not (n < unchecked or is_intact(file, chunk))):
                    lost.append(chunk)
                    self._entries[n] = None
        if lost:
            how = f"was cut short at {size:,} bytes" if size < (end or 0) else "is damaged"
            rows, episodes = sum(each["rows"] for each in lost), sorted({each["episode"] for each in lost})
            self.damage.append(
                f"{self.data} {how}, and has lost {rows:,} frame(s) of episode {_abbreviated(episodes)}."
            )
        if not self.damage and not self._checksum.matches():
            return [f"{self._index} has changed since dreamloom wrote it."]
        if not self.damage and size > (end or 0) and not self._checksum.path.exists():
            cause = "a write was interrupted, or the index was cut short"
            return [f"{self._index} does not list the last {size - (end or 0):,} bytes of data.bin: {cause}."]
        return list(self.damage)

    def _whole_chunks(self) -> list[Chunk]:
        """Return the undamaged chunks, with their episodes numbered from 0.

        A lost chunk may belong to any running episode, so each continues as a new one and no sequence spans the gap.
        An imported episode whose first chunk is lost is left out, since its metadata says how to read it.
        """
        whole: list[Chunk] = []
        numbers: dict[int, int] = {}  # of the episodes since the last gap, by their stored numbers
        metadata = {chunk["episode"]: chunk["facts"] for chunk in self._entries if chunk and "facts" in chunk}
        count, after_gap = 0, False
        for chunk in self._entries:
            if chunk is None:
                numbers, after_gap = {}, True
                continue
            stored = chunk["episode"]
            if stored not in numbers:
                if after_gap and stored in metadata:
                    chunk = chunk | {"facts": metadata[stored]}
                elif after_gap and (metadata or chunk["source"] == "import"):
                    continue
                numbers[stored], count = count, count + 1
            whole.append(chunk if numbers[stored] == stored else chunk | {"episode": numbers[stored]})
        return whole

    def _parse(self, line: bytes) -> Chunk | None:
        body, key, checksum = line.rpartition(CHECKSUM_KEY)
        try:
            if key:
                return json.loads(body + b"}") if checksum.rstrip() == b"%d}" % zlib.crc32(body) else None
            chunk = json.loads(line)
            return chunk if self._is_consistent(chunk) else None
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SyntaxError, RecursionError):
            return None  # NumPy raises SyntaxError for some malformed dtypes.

    def _is_consistent(self, chunk: Chunk) -> bool:
        """Check a line without a checksum, as earlier releases wrote them: its arrays must fill its bytes exactly."""
        rows, position = chunk["rows"], 0
        for name, array in chunk["arrays"].items():
            dtype = np.dtype(array["dtype"])
            known = name in self._array_names and dtype.kind in "biuf" and dtype.str == array["dtype"]
            if not known or array["start"] != position or len(array.get("ends", array.get("checks", []))) % rows:
                return False
            size = rows * math.prod(array["shape"]) * dtype.itemsize
            position += array["ends"][-1] if "ends" in array else size
        counts = (chunk[key] for key in ("episode", "rows", "offset", "bytes", "crc32"))
        return (
            all(type(count) is int and count >= 0 for count in counts)
            and position == chunk["bytes"]
            and chunk["end"] in (None, "terminated", "truncated")
            and isinstance(chunk["source"], str)
        )


def _abbreviated(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:5])) + (f" and {len(numbers) - 5:,} more" if numbers[5:] else "")
