"""An episode store's index.jsonl: one line for each chunk. docs/formats.md describes it."""

import json
import math
import os
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from dreamloom.data.checksums import record_checksum
from dreamloom.data.chunks import Chunk

CHECKSUM_KEY = b',"line_crc32":'


class Index:
    """The chunks in the order of writing. A chunk that is damaged, or whose line is, has None in its place."""

    def __init__(self, path: Path, array_names: Collection[str]) -> None:
        self.path, self._array_names = path, array_names
        self.chunks: list[Chunk | None] = []
        self.damaged_lines: list[int] = []
        self._has_ended: dict[int, bool] = {}  # by episode
        self._ends = [0]  # the file's size before each chunk's line, and after the last

    @property
    def size(self) -> int:
        """The number of bytes in complete lines."""
        return self._ends[-1]

    @property
    def data_size(self) -> int | None:
        """Where the next chunk begins in data.bin, or None if damage hides that."""
        if not self.chunks:
            return 0
        last = self.chunks[-1]
        return None if last is None else last["offset"] + last["bytes"]

    @property
    def intact(self) -> int:
        """The number of chunks before the first lost one."""
        return [*self.chunks, None].index(None)

    def read(self) -> None:
        """Read the lines that were appended since the last call. An unfinished line has not committed its chunk."""
        with self.path.open("rb") as lines:
            lines.seek(self.size)
            for number, line in enumerate(lines, len(self.chunks) + 1):
                if not line.endswith(b"\n"):
                    break
                chunk, expected = self._parse(line), self.data_size
                if chunk and expected is not None and chunk["offset"] > expected:  # Lines before it are missing.
                    self.damaged_lines.append(number)
                    self._add(None, 0)
                elif chunk is None or chunk["offset"] < (expected or 0) or self._is_misplaced(chunk):
                    self.damaged_lines.append(number)
                    chunk = None
                self._add(chunk, len(line))

    def append(self, chunk: Chunk) -> None:
        body = json.dumps(chunk, separators=(",", ":")).encode().removesuffix(b"}")
        line = b"%s%s%d}\n" % (body, CHECKSUM_KEY, zlib.crc32(body))
        with self.path.open("ab") as file:
            file.write(line)
        self._add(chunk, len(line))

    def forget(self, count: int) -> None:
        """Keep the first `count` chunks, which must be undamaged. The file keeps its other lines until `truncate`."""
        del self.chunks[count:], self._ends[count + 1 :], self.damaged_lines[:]
        self._has_ended = {chunk["episode"]: chunk["end"] is not None for chunk in self.chunks if chunk}
        record_checksum(self.path, self.size)

    def truncate(self) -> None:
        os.truncate(self.path, self.size)

    def whole_chunks(self) -> list[Chunk]:
        """Return the undamaged chunks, with their episodes numbered from 0.

        A lost chunk may belong to any running episode, so each continues as a new one and no sequence spans the gap.
        An imported episode whose first chunk is lost is left out, since its metadata says how to read it.
        """
        whole: list[Chunk] = []
        numbers: dict[int, int] = {}  # of the episodes since the last gap, by their stored numbers
        metadata = {chunk["episode"]: chunk["facts"] for chunk in self.chunks if chunk and "facts" in chunk}
        count, after_gap = 0, False
        for chunk in self.chunks:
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

    def _add(self, chunk: Chunk | None, line_size: int) -> None:
        self.chunks.append(chunk)
        self._ends.append(self.size + line_size)
        if chunk:
            self._has_ended[chunk["episode"]] = chunk["end"] is not None

    def _is_misplaced(self, chunk: Chunk) -> bool:
        """Whether the chunk continues an episode that has ended or, with no line lost, skips an episode's number."""
        skips = chunk["episode"] > len(self._has_ended) and not self.damaged_lines
        return skips or self._has_ended.get(chunk["episode"], False)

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
