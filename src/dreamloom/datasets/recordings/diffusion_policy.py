"""Diffusion Policy's replay buffer: a zarr group whose arrays join all episodes, with `meta/episode_ends`."""

import itertools
import math
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.imports import import_extra
from dreamloom.datasets.files import Unreadable, as_unreadable, check_bytes
from dreamloom.datasets.folders import walk
from dreamloom.datasets.recordings.arrays import Rows, from_arrays, is_step_column
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Source

ENDS = "meta/episode_ends"


def is_replay_buffer(path: Path) -> bool:
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with as_unreadable(path, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return any(name.startswith(f"{ENDS}/") for name in archive.namelist())
    return (path / ENDS).is_dir()


def read_replay_buffer(path: Path, reading: ReaderContext) -> Source:
    library = import_extra("zarr", "video", "A zarr data set")
    with as_unreadable(path, Exception):
        store = library.storage.ZipStore(path, mode="r") if path.is_file() else library.storage.LocalStore(path)
        root = library.open_group(store, mode="r", use_consolidated=False)
        found = {name: each for name, each in root["data"].members(max_depth=4) if isinstance(each, library.Array)}
        arrays = {name: _rows(path, found[name], reading) for name in sorted(found) if found[name].ndim}
        rows = _rows(path, root[ENDS], reading)
        check_bytes(path, 8 * math.prod(rows.shape))
        ends = rows.read(0, rows.shape[0])
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or (np.diff(ends.astype(np.int64), prepend=0) < 0).any():
        raise Unreadable(path, f"its {ENDS} must be a list of row numbers that never fall")
    files = [path] if path.is_file() else [folder / name for folder, names, _ in walk(path) for name in names]
    source, starts = Source("diffusion-policy", [], files=files), [0, *ends.tolist()]
    for number, bounds in enumerate(itertools.pairwise(starts)):
        source.entries.append(Entry(path, partial(_open, path, arrays, *bounds, reading), f"episode {number}"))
    longest = max((rows.shape[0] for rows in arrays.values()), default=0)
    source.account.skip("rows", f"after the last of {ENDS}", count=max(longest - starts[-1], 0))
    return source


def _open(path: Path, arrays: dict[str, Rows], start: int, stop: int, reading: ReaderContext) -> Recording:
    for name, rows in arrays.items():
        if rows.shape[0] < stop:
            raise Unreadable(path, f"'{name}' has {rows.shape[0]} rows, and an episode ends at row {stop}")
    parts = {name: rows.part(start, stop) for name, rows in arrays.items()}
    # Beside a whole `state`, other vectors derive from it, as PushT's keypoints do.
    others = {
        name: parts.pop(name)
        for name, rows in arrays.items()
        if is_step_column(name, reading) or ("state" in arrays and name != "state" and len(rows.shape) < 4)
    }
    return from_arrays(path, parts, others, None, reading)


def _rows(path: Path, array: Any, reading: ReaderContext) -> Rows:
    if "pickle" in repr((array.filters, array.serializer, array.compressors)).lower():
        raise Unreadable(path, f"'{array.path}' is pickled, which could run any code. Save it as numbers")
    check_bytes(path, math.prod(array.chunks) * array.dtype.itemsize)
    if array.ndim > 3 and (stored := array.nchunks_initialized) < array.nchunks:
        reading.warn(f"{path} has {stored} of the {array.nchunks} chunks of '{array.path}'. The rest read as blank.")

    def read(start: int, stop: int) -> np.ndarray:
        with as_unreadable(f"{path}, {array.path}", Exception):  # Each codec has its own errors.
            return array[start:stop]

    return Rows(array.shape, array.dtype, read)
