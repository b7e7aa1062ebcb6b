"""An episode that is stored as arrays with one row for each step, as in HDF5 and zarr."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dreamloom.datasets.files import Unreadable, as_rows, check_bytes
from dreamloom.datasets.images.decode import picture_from
from dreamloom.datasets.recordings.align import even_times, steps_at
from dreamloom.datasets.recordings.pictures import picture_camera
from dreamloom.datasets.recordings.recording import Camera, ReaderContext, Recording, Size, check_size
from dreamloom.datasets.recordings.roles import role_of
from dreamloom.datasets.recordings.tables import END_ROLES, from_columns
from dreamloom.datasets.tables import Table
from dreamloom.envs.codecs import MIN_IMAGE_SIDE

BLOCK_BYTES = 2**23
WIDEST_STATE = 512  # numbers in a row of one array. Wider ones are point clouds, sounds and the like.


class Rows(NamedTuple):
    """An array that stays on disk."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]  # the rows from a start to a stop; raises `Unreadable`
    opencv_jpeg: bool = False  # whether each row is a JPEG that OpenCV wrote from an RGB frame, so as BGR

    def part(self, first: int, last: int) -> "Rows":
        def read(start: int, stop: int) -> np.ndarray:
            return self.read(first + start, min(first + stop, last))

        return self._replace(shape=(last - first, *self.shape[1:]), read=read)

    def followed_by(self, other: "Rows") -> "Rows":
        length = self.shape[0]

        def read(start: int, stop: int) -> np.ndarray:
            own = [self.read(start, stop)] if start < length else []
            return np.concatenate(own + ([other.read(max(start - length, 0), stop - length)] if stop > length else []))

        return self._replace(shape=(length + other.shape[0], *self.shape[1:]), read=read)


def is_step_column(name: str, reading: ReaderContext) -> bool:
    """Return whether an array is an action, a reward or an end, and so no observation."""
    keys = [key.casefold() for key in reading.params.action_keys or ()]
    return role_of(name) in ("action", "reward", *END_ROLES) or name.casefold() in keys


def from_arrays(
    path: Path, observations: Mapping[str, Rows], others: Mapping[str, Rows], rate: float | None, reading: ReaderContext
) -> Recording:
    """Return the episode. Observations have as many rows as the actions among `others`, or one more."""
    source = Table(path)
    columns = {name: _whole(path, name, rows) for name, rows in others.items() if is_step_column(name, reading)}
    for name in others:
        if name not in columns:
            source.account.skip("columns", "not modelled", name)
    table = from_columns(columns, source, reading)
    cameras, states = {}, {}
    for name, rows in observations.items():
        if reason := _why_unused(name, rows, reading):
            table.account.skip("columns", reason, name)
            if "depth" in name.lower():
                reading.warn(f"The depth '{name}' is left out, since 8 bits do not hold it.")
        elif _is_camera(rows):
            cameras[name] = rows
            table.account.use("columns", "cameras", name)
        else:
            states[name] = rows
            table.account.use("columns", "state", name)
    lengths = {name: rows.shape[0] for name, rows in (cameras | states).items()}
    if not lengths:
        raise Unreadable(path, f"it has no usable camera or state among: {', '.join(observations) or 'no arrays'}")
    frames = max(lengths.values())
    if min(lengths.values()) < frames or (table.rows and frames - table.rows not in (0, 1)):
        counts = ", ".join(f"{name} {count}" for name, count in (lengths | {"actions": table.rows}).items())
        raise Unreadable(path, f"its arrays have different numbers of rows: {counts}")
    rate = reading.params.action_rate or rate
    fps = rate and min(reading.params.fps or rate, rate)
    times = even_times((frames - 0.5) / (rate or 1), fps or 1)
    if len(times) < 2:
        raise Unreadable(path, "it is too short for two frames" + (f" at {fps:g} fps" if fps else ""))
    chosen = (times * (rate or 1)).round().astype(int).clip(max=frames - 1)
    recording = Recording(len(times), {name: _camera(path, name, rows, chosen) for name, rows in cameras.items()})
    recording.fps, recording.account, recording.files = fps, table.account, [path]
    if table.rows:
        recording.steps = steps_at(table, np.arange(table.rows) / (rate or 1), times)
    if states:
        parts = [as_rows(_whole(path, name, rows), path, name) for name, rows in states.items()]
        recording.steps.vectors["state"] = np.hstack(parts)[chosen]
    return recording


def _why_unused(name: str, rows: Rows, reading: ReaderContext) -> str | None:
    if not rows.shape or not math.prod(rows.shape) or rows.dtype.kind not in "biuf":
        return "empty or not numbers"
    if "depth" in name.lower():
        return "depth"
    if _is_camera(rows):
        return None if reading.wants(name) else "not in dataset.params.cameras"
    if role_of(name) in ("time", "frame", "counter", "next_state"):
        return "counters and other bookkeeping"
    return f"more than {WIDEST_STATE} numbers in a row" if math.prod(rows.shape[1:]) > WIDEST_STATE else None


def _is_camera(rows: Rows) -> bool:
    sides = sorted(rows.shape[1:])
    return rows.opencv_jpeg or (len(sides) == 3 and sides[0] in (1, 3, 4) and sides[1] >= MIN_IMAGE_SIDE)


def _whole(path: Path, name: str, rows: Rows) -> np.ndarray:
    if not rows.shape:
        raise Unreadable(path, f"'{name}' must have a row for each step")
    check_bytes(path, math.prod(rows.shape) * rows.dtype.itemsize)
    return rows.read(0, rows.shape[0])


def _camera(path: Path, name: str, rows: Rows, chosen: np.ndarray) -> Camera:
    check_bytes(path, row_bytes := math.prod(rows.shape[1:]) * rows.dtype.itemsize)
    if rows.opencv_jpeg:
        camera = picture_camera(
            chosen.tolist(), lambda row: rows.read(row, row + 1).tobytes(), lambda row: f"{path}, {name}, frame {row}"
        )
        return camera._replace(frames=lambda size: (frame[..., ::-1] for frame in camera.frames(size)))
    colours = 2 if rows.shape[3] <= 4 else 0  # a frame's axis
    height, width = np.delete(rows.shape[1:], colours).tolist()
    check_size(path, height, width)
    block_rows = max(BLOCK_BYTES // row_bytes, 1)

    def frames(size: Size) -> Iterator[np.ndarray]:
        start, block = 0, np.zeros(0)
        for row in chosen.tolist():
            if row >= start + len(block):
                start, block = row, rows.read(row, row + block_rows)
            yield picture_from(np.moveaxis(block[row - start], colours, 2), size)

    return Camera((height, width, 3), frames)
