"""The bytes of one chunk of an episode store, and its entry in the index. docs/formats.md describes both."""

import itertools
import math
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from zlib_ng import zlib_ng

from dreamloom.core.threads import map_slices

Chunk = dict[str, Any]
LEVEL = 6  # At this level zlib-ng packs game screens about three times as fast as zlib, in the same format.


def pack(arrays: Mapping[str, np.ndarray]) -> tuple[Chunk, list[Any]]:
    """Return a chunk's index entry and its payload. The payload is a list of buffers, to avoid copying frames."""
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"the arrays of a chunk need one length above zero, and have {sorted(lengths)}")
    payload: list[Any] = []
    entries = {}
    for name, array in arrays.items():
        entries[name] = {"dtype": array.dtype.str, "shape": list(array.shape[1:]), "start": sum(map(len, payload))}
        if array.ndim <= 2 or (array.dtype != np.uint8 and array.ndim != 4):
            payload.append(array.tobytes())
        elif _compresses_well(array[0]):  # Each frame is compressed alone, for random access.
            payload += _compressed(np.ascontiguousarray(array))
            entries[name]["ends"] = list(itertools.accumulate(map(len, payload[-len(array) :])))
        else:
            payload.append(np.ascontiguousarray(array).ravel().view(np.uint8))
            entries[name]["checks"] = list(map(zlib_ng.crc32, payload[-1].reshape(len(array), -1)))
    plain = {name: array for name, array in arrays.items() if _is_plain(entries[name])}
    sums = {"array_crc32": {name: zlib_ng.crc32(array.tobytes()) for name, array in plain.items()}}
    checksum = 0
    for piece in payload:  # Frames that have their own checksums are not read again.
        checksum = zlib_ng.crc32(piece, checksum) if isinstance(piece, bytes) else checksum
    chunk = {"rows": lengths.pop(), "arrays": entries, "bytes": sum(map(len, payload)), "crc32": checksum}
    return chunk | sums, payload


def read_rows(file: BinaryIO, chunk: Chunk, name: str, rows: list[int]) -> list[np.ndarray]:
    """Read rows of one array, numbered within the chunk. Damage raises `zlib_ng.error`."""
    array = chunk["arrays"][name]
    dtype, shape, start = np.dtype(array["dtype"]), array["shape"], chunk["offset"] + array["start"]
    size, ends = math.prod(shape) * dtype.itemsize, array.get("ends")
    if _is_plain(array):
        if "array_crc32" not in chunk and not is_intact(file, chunk, frames=False):
            raise zlib_ng.error
        file.seek(start)
        content = file.read(chunk["rows"] * size)
        sums = chunk.setdefault("array_crc32", {})  # A chunk of an earlier release has none, and is checked once.
        if name in sums and sums[name] != zlib_ng.crc32(content):
            raise zlib_ng.error
        return list(np.frombuffer(content, dtype).reshape(chunk["rows"], *shape)[rows])
    frames = []
    for row in rows:
        begin, end = (ends[row - 1] if row else 0, ends[row]) if ends else (row * size, (row + 1) * size)
        file.seek(start + begin)
        content = file.read(end - begin)
        if "checks" in array and zlib_ng.crc32(content) != array["checks"][row]:
            raise zlib_ng.error
        content = zlib_ng.decompress(content) if ends else content
        if len(content) != size:
            raise zlib_ng.error
        frames.append(np.frombuffer(content, dtype).reshape(shape))
    return frames


def is_intact(file: BinaryIO, chunk: Chunk, frames: bool = True) -> bool:
    """Whether the chunk's bytes match its checksums. Without `frames`, uncompressed frames are not read."""
    checksum, arrays = 0, chunk["arrays"].values()
    bounds = itertools.pairwise([*(array["start"] for array in arrays), chunk["bytes"]])
    for array, (start, stop) in zip(arrays, bounds, strict=True):
        file.seek(chunk["offset"] + start)
        if "checks" not in array:
            checksum = zlib_ng.crc32(file.read(stop - start), checksum)
        elif frames and any(
            zlib_ng.crc32(file.read((stop - start) // chunk["rows"])) != own for own in array["checks"]
        ):
            return False
    return checksum == chunk["crc32"]


def _is_plain(array: Mapping[str, Any]) -> bool:
    """Whether the array is stored as one piece, and not frame by frame."""
    return "ends" not in array and "checks" not in array


def _compressed(frames: np.ndarray) -> list[bytes]:
    parts = map_slices(lambda rows: [zlib_ng.compress(frame.data, LEVEL) for frame in frames[rows]], len(frames))
    return list(itertools.chain(*parts))


def _compresses_well(frame: np.ndarray) -> bool:
    """Whether zlib shrinks a sample of the frame below a third. Photographs fail, and compressing them is slow."""
    rows = frame[:: max(frame.size // 8192, 1)]
    return len(zlib.compress(rows.tobytes(), 1)) < rows.nbytes / 3
