"""HDF5, zarr and npz files as named arrays that stay on disk until their rows are read."""

import functools
import itertools
import json
import math
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from dreamloom.core.errors import import_extra
from dreamloom.datasets.files import Unreadable, as_unreadable, check_bytes
from dreamloom.datasets.recordings.columns import role_of

BLOCK_BYTES = 2**23
HDF5_SUFFIXES = (".hdf5", ".h5")
EPISODE_ENDS = "meta/episode_ends"
FILL_ADVICE = "If they are all zeros, set dataset.params.fill_missing_chunks=true"
UNWRITTEN = "were never written, as after an interrupted recording"


@dataclass(frozen=True)
class Array:
    """An array with a row for each step. A slice of it is another `Array`, and reads nothing."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[slice], np.ndarray]
    problem: Callable[[range], str] = lambda rows: ""  # why these rows cannot be read, if they cannot
    first: int = 0

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0

    def __getitem__(self, part: slice) -> "Array":
        rows = range(len(self))[part]
        return replace(self, shape=(len(rows), *self.shape[1:]), first=self.first + rows.start)

    def span(self, start: int, stop: int) -> "Array":
        """Return an episode's rows. Unlike a slice, they cannot be read if the array ends before `stop`."""
        if stop <= len(self):
            return self[start:stop]
        problem = f"'{self.name}' has {len(self)} rows, and an episode ends at row {stop}"
        return replace(self, shape=(stop - start, *self.shape[1:]), problem=lambda rows: problem)

    def check(self) -> None:
        with as_unreadable(self.path, Exception):
            if problem := self.problem(range(self.first, self.first + len(self))):
                raise Unreadable(self.path, problem)

    def read(self) -> np.ndarray:
        check_bytes(self.path, math.prod(self.shape) * self.dtype.itemsize)
        self.check()
        with as_unreadable(f"{self.path}, {self.name}", Exception):  # Each codec has its own errors.
            return self.load(slice(self.first, self.first + len(self)))

    def ends_in_zeros(self) -> bool:
        """Return whether the last two rows are all zeros, and some others are not."""
        others = (self[row : row + 1].read().any() for row in range(0, len(self), len(self) // 8 + 1))
        return self.dtype.kind in "iuf" and not self[-2:].read().any() and any(others)

    def blocks(self) -> Iterator[np.ndarray]:
        row_bytes = 2**17 if self.dtype.hasobject else math.prod(self.shape[1:]) * self.dtype.itemsize
        rows = max(BLOCK_BYTES // max(row_bytes, 1), 1)
        return (self[start : start + rows].read() for start in range(0, len(self), rows))


@dataclass
class ArrayFile:
    path: Path
    arrays: dict[str, Array] = field(default_factory=dict)  # by their paths within the file
    attributes: dict[str, str] = field(default_factory=dict)  # HDF5's text attributes, by GROUP/NAME


def open_arrays(path: Path, fill_missing: bool) -> ArrayFile:
    """List the arrays of a file or folder. One of another format has none."""
    suffix = path.suffix.lower()
    if (path / EPISODE_ENDS).is_dir() or (suffix == ".zip" and zipfile.is_zipfile(path)):
        return _open_zarr(path, fill_missing)
    if suffix == ".npz" or path.is_dir():
        return _open_npz(path)
    return _open_hdf5(path, fill_missing) if suffix in HDF5_SUFFIXES else ArrayFile(path)


def _open_hdf5(path: Path, fill_missing: bool) -> ArrayFile:
    """List an HDF5 file. Links are not followed, since they could lead to any other file."""
    h5py, found = import_extra("h5py", "video", "An HDF5 file"), ArrayFile(path)

    def load(name: str, rows: slice) -> np.ndarray:
        with h5py.File(path, "r", locking=False) as file:
            return file[name][rows]

    def problem(name: str, array: Any) -> Callable[[range], str]:
        if array.external or array.is_virtual:
            return lambda rows: f"'{name}' keeps its data in other files. Copy it into this one"
        if not array.id.get_create_plist().all_filters_avail():  # Importing it registers Blosc and others.
            import_extra("hdf5plugin", "video", f"The compression of '{name}'")
        if fill_missing or not array.size or array.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED:
            return lambda rows: ""
        chunks, written = array.chunks or array.shape, set[tuple[int, ...]]()
        if array.chunks:
            array.id.chunk_iter(lambda chunk: written.add(tuple(np.floor_divide(chunk.chunk_offset, chunks))))
        return functools.partial(_absent_rows, name, array.shape, chunks, written.__contains__, UNWRITTEN)

    def add(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            read = functools.partial(load, name)
            found.arrays[name] = Array(path, name, node.shape or (), node.dtype, read, problem(name, node))
        else:
            for key in set(node.attrs) - {"model_file"}:  # That is a scene's XML, which is large.
                if isinstance(value := node.attrs[key], str | bytes):
                    found.attributes[f"{name}/{key}"] = os.fsdecode(value)

    with as_unreadable(path, Exception), h5py.File(path, "r", locking=False) as file:
        file.visititems(add)
    return found


def _open_zarr(path: Path, fill_missing: bool) -> ArrayFile:
    """List a zarr folder or zip file. It has no arrays unless it has `meta/episode_ends`."""
    found = ArrayFile(path)
    with as_unreadable(path, Exception):
        top: Any = zipfile.Path(path) if path.is_file() else path
        keys = set(top.root.namelist() if path.is_file() else (f.relative_to(path).as_posix() for f in path.rglob("*")))
        prefix = min((key.partition(EPISODE_ENDS)[0] for key in keys if EPISODE_ENDS in key), key=len, default=None)
        if prefix is None:
            return found
        zarr = import_extra("zarr", "video", "A zarr data set")
        store = zarr.storage.ZipStore(path, mode="r") if path.is_file() else zarr.storage.LocalStore(path)
        for key in sorted(key for key in keys if key.startswith(prefix) and key.endswith(("/.zarray", "/zarr.json"))):
            name, metadata = key.rpartition("/")[0], json.loads((top / key).read_bytes())
            if "pickle" in repr([metadata.get(part) for part in ("filters", "compressor", "codecs")]).lower():
                raise Unreadable(path, f"'{name}' is pickled, which could run any code. Save it as numbers")
            if metadata.get("shape"):
                found.arrays[name.removeprefix(prefix)] = _zarr_array(path, store, name, metadata, keys, fill_missing)
    return found


def _zarr_array(path: Path, store: Any, name: str, metadata: Any, keys: set[str], fill_missing: bool) -> Array:
    """Open an array, with a check for lost chunks.

    Version 2 of the zarr library, which sorts its metadata, writes every chunk by default. Version 3 omits those of
    zeros. There an absent chunk is zeros only in a single column that is a flag or mostly zero, as a sparse reward is.
    """
    import zarr
    from numcodecs.errors import UnknownCodecError

    try:
        array: Any = zarr.open_array(store, path=name, mode="r")
    except UnknownCodecError as error:
        advice = "Run 'pip install imagecodecs-numcodecs', or leave it out with dataset.params.cameras"
        problem = f"'{name}' needs the codec {error.codec_id}, which is not installed. {advice}"
        shape, dtype = tuple(metadata["shape"]), np.dtype(metadata["dtype"])
        return Array(path, name, shape, dtype, lambda rows: np.empty(0), lambda rows: problem)
    check_bytes(path, math.prod(array.chunks) * array.dtype.itemsize)
    chunks, role = array.shards or array.chunks, role_of(name.rpartition("/")[2])
    may_omit = list(metadata) != sorted(metadata) and (math.prod(chunks[1:]) == 1 or "grip" in name.lower())
    may_omit &= role not in ("action", "state") or chunks[1:] != array.shape[1:]

    def is_stored(place: tuple[int, ...]) -> bool:
        return f"{name}/{array.metadata.encode_chunk_key(place)}" in keys

    @functools.cache
    def is_sparse(column: tuple[int, ...]) -> bool:
        places = ((row, *column) for row in range(math.ceil(array.shape[0] / chunks[0])))
        stored = [array.blocks[place] for place in places if is_stored(place)]
        values = np.concatenate(stored) if stored else np.zeros(1)
        is_flag = np.isin(values, (0, 1)).all() and (role != "reward" or chunks[0] == 1)
        return bool(is_flag or (values == 0).mean() >= 0.5)

    def is_known(place: tuple[int, ...]) -> bool:
        return fill_missing or is_stored(place) or (may_omit and is_sparse(place[1:]))

    absent = functools.partial(_absent_rows, name, array.shape, chunks, is_known, "are missing. Copy the data again")
    return Array(path, name, array.shape, array.dtype, array.__getitem__, absent)


def _absent_rows(
    name: str, shape: Sequence[int], chunks: Sequence[int], has: Callable[..., bool], reason: str, rows: range
) -> str:
    """Describe the first chunk of these rows that the file lacks. `has` takes a chunk's place in the grid."""
    columns = [range(math.ceil(size / chunk)) for size, chunk in zip(shape[1:], chunks[1:], strict=True)]
    for row in range(rows.start // chunks[0], math.ceil(rows.stop / chunks[0])) if rows else ():
        if not all(map(has, itertools.product([row], *columns))):
            span = f"{row * chunks[0] + 1} to {min((row + 1) * chunks[0], shape[0])}"
            return f"rows {span} of '{name}' {reason}. {FILL_ADVICE}"
    return ""


def _open_npz(path: Path) -> ArrayFile:
    """List an npz file, or a folder with one for each array. Pickled arrays get the type void, and are never loaded."""
    found = ArrayFile(path)
    for file in sorted(path.glob("[!.]*.npz")) if path.is_dir() else [path]:
        with as_unreadable(file, Exception), zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                with archive.open(member) as stream:
                    is_first = npy.read_magic(stream) == (1, 0)
                    shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)
                name = file.stem if path.is_dir() else member.removesuffix(".npy")
                dtype = np.dtype("V") if dtype.hasobject else dtype
                found.arrays[name] = Array(file, name, shape, dtype, functools.partial(_npz_rows, file, member))
    return found


def _npz_rows(path: Path, member: str, rows: slice) -> np.ndarray:
    return _npz_array(path, member, path.stat().st_mtime_ns)[rows]


@functools.lru_cache(16)
def _npz_array(path: Path, member: str, modified: int) -> np.ndarray:
    """Load a whole array, since a compressed one cannot be read from its middle. `modified` is for the cache's key."""
    with np.load(path, allow_pickle=False) as file:
        check_bytes(path, file.zip.getinfo(member).file_size)
        return file[member]
