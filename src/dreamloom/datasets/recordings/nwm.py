"""Navigation data: a folder a trajectory with `traj_data.pkl`, or RAEv2's Arrow table with a row a frame.

Pose t is that of frame t, and action t is the displacement from it to pose t + 1.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.data.poses import POSE_COLUMNS, displacement
from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, inside, read_bytes, read_text
from dreamloom.datasets.folders import natural_order, split_in
from dreamloom.datasets.images.decode import SUFFIXES
from dreamloom.datasets.images.tables import TableSource, listed_tables
from dreamloom.datasets.recordings.action_tables import ActionTable
from dreamloom.datasets.recordings.align import from_rows
from dreamloom.datasets.recordings.cameras import Camera, picture_camera
from dreamloom.datasets.recordings.pickles import read_arrays
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Source

CAMERA, POSES, NAMES = "image", "traj_data.pkl", "traj_names.txt"
_TABLE_COLUMNS = ("traj_id", "frame_idx", *POSE_COLUMNS)


def read_trajectories(root: Path, folders: list[Path], lists: list[Path], context: ReaderContext) -> Source:
    """`lists` are the files `SPLIT/traj_names.txt` below `root`. NWM's `data_splits/NAME` is also found beside it."""
    for parent in root.absolute().parents[:2]:
        lists = lists or sorted((parent / "data_splits" / root.absolute().name).glob(f"*/{NAMES}"))
    splits: dict[Path, set[str]] = {folder: set() for folder in folders}
    for path in lists:
        context.files.add(path)
        names = {line.strip().rstrip("/") for line in read_text(path).split("\n")} - {""}
        data_set = path.absolute().parent.parent.name  # A list in `NAME/SPLIT` applies to the set `NAME`, if present.
        scope = [folder for folder in folders if folder.absolute().parent.name == data_set] or folders
        for folder in [folder for folder in scope if folder.name in names]:
            splits[folder].add(split_in(path.parent.name))
        if missing := sorted(names - {folder.name for folder in scope}):
            context.warn(f"{path} lists {len(missing):,} trajectories that are not there, such as {missing[0][:80]}.")
    if lists and (unlisted := [folder for folder in folders if not splits[folder]]):
        context.warn(f"{len(unlisted):,} trajectories are in no {NAMES} and are trained on, such as {unlisted[0]}.")
    if shared := [folder for folder, names in splits.items() if "train" in names and len(names) > 1]:
        context.warn(f"{len(shared):,} trajectories are in several splits and are held out, such as {shared[0]}.")
    return Source("nwm", [Entry(f, functools.partial(_open_folder, f, splits[f] - {"train"})) for f in folders])


def tables_among(files: list[Path]) -> list[Path]:
    """Return a folder's Arrow and Parquet files, if one of them holds trajectories."""
    tables = [file for file in files if file.suffix.lower() in (".arrow", ".parquet")]
    return tables if any(map(_has_trajectories, tables)) else []


def _has_trajectories(path: Path) -> bool:
    """Return whether the schema has `traj_id`. It is at the start of an Arrow file, and the end of a Parquet one."""
    with as_unreadable(path), path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2**16, 0) if path.suffix.lower() == ".parquet" else 0)
        return b"traj_id" in file.read(2**16)


def read_tables(folder: Path, paths: list[Path], context: ReaderContext) -> list[Source]:
    """Return one source for each split in the files' names."""
    splits: dict[str, list[str]] = {}
    for name in listed_tables(folder, [path.name for path in paths]):
        splits.setdefault(split_in(name), []).append(name)
    return [_read_table(folder, names, split, context) for split, names in splits.items()]


def _read_table(folder: Path, files: list[str], split: str, context: ReaderContext) -> Source:
    table, where = _Table(folder, files, context.params, buffer=0), folder / files[0] if len(files) == 1 else folder
    for path, reason in table.damaged.items():  # Any trajectory may have had rows in it.
        raise Unreadable(path, f"it is cut or damaged ({reason})")
    with as_unreadable(where, KeyError):
        columns = {name: table.column(name) for name in _TABLE_COLUMNS}
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(columns["traj_id"]):
        rows.setdefault(str(name), []).append(row)
    context.files.update(folder / name for name in files)
    context.count_columns(table.column_names, [*_TABLE_COLUMNS, table.columns["image"]])

    def open_rows(name: str, context: ReaderContext) -> Recording:
        values = np.hstack([as_rows(columns[key][rows[name]].tolist(), where, key) for key in _TABLE_COLUMNS[1:]])
        order = values[:, 0].argsort()
        ordered = np.array(rows[name])[order].tolist()
        context.files.update(table.picture_files(ordered))
        camera = picture_camera(ordered, table.picture, table.describe)
        return _recording(where, values[order, 0], values[order, 1:], camera, split != "train", context)

    names, kind = sorted(rows, key=natural_order), "trajectory" if split == "train" else f"{split} trajectory"
    return Source("nwm", [Entry(folder, functools.partial(open_rows, name), f"{kind} {name}") for name in names])


class _Table(TableSource):
    def picture_files(self, rows: list[int]) -> Iterator[Path]:
        """Yield the files that these rows name, if the table does not hold the pictures itself."""
        return map(self.file, itertools.takewhile(lambda cell: isinstance(cell, str), map(self.image_cell, rows)))

    def file(self, name: Any) -> Path:
        return inside(self.root, name, self.root / self.names[0])


def _open_folder(folder: Path, heldout_splits: set[str], context: ReaderContext) -> Recording:
    path = folder / POSES
    files = [each for each in folder.iterdir() if each.suffix.lower() in SUFFIXES and each.stem.isdecimal()]
    files.sort(key=lambda each: int(each.stem))
    context.files.update([path, *files])
    (position, yaw), names = read_arrays(path, ("position", "yaw"))
    position, yaw = as_rows(position, path, "position"), as_rows(yaw, path, "yaw")
    if position.shape[1] < 2 or yaw.shape != (len(position), 1):
        raise Unreadable(path, f"'position' must be [T, 2] and 'yaw' [T], not {position.shape} and {yaw.shape}")
    if len(files) != len(position):
        raise Unreadable(path, f"its {len(position)} poses do not match the {len(files)} pictures beside it")
    context.count_columns(names + ["position[2:]"] * (position.shape[1] > 2), ("position", "yaw"))
    numbers, poses = np.array([int(each.stem) for each in files], float), np.hstack([position[:, :2], yaw])
    return _recording(folder, numbers, poses, picture_camera(files, read_bytes, str), bool(heldout_splits), context)


def _recording(
    path: Path, numbers: np.ndarray, poses: np.ndarray, camera: Camera, heldout: bool, context: ReaderContext
) -> Recording:
    if (gaps := np.diff(numbers) != 1).any():
        raise Unreadable(path, "its frame {:g} is followed by frame {:g}".format(*numbers[gaps.argmax() :][:2]))
    table = ActionTable(path, {"dx, dy, dyaw": displacement(poses[:-1], poses[1:])})
    recording, _ = from_rows(table, len(poses), None, context)
    recording.cameras, recording.poses, recording.heldout = {CAMERA: camera}, poses, heldout
    return recording
