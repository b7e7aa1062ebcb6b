"""Navigation data: a folder a trajectory with `traj_data.pkl`, or RAEv2's Arrow table with a row a frame.

Pose t is that of frame t, and action t is the displacement from it to pose t + 1.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import import_extra
from dreamloom.data.navigation import POSE_COLUMNS, displacement
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, check_fetched, inside, read_bytes, read_text
from dreamloom.datasets.folders import natural_order, split_in
from dreamloom.datasets.images.decode import SUFFIXES
from dreamloom.datasets.images.tables import TableSource, listed_tables
from dreamloom.datasets.recordings.pickles import read_arrays
from dreamloom.datasets.recordings.pictures import picture_camera
from dreamloom.datasets.recordings.recording import (
    Camera,
    Entry,
    ReaderContext,
    Recording,
    Source,
    Steps,
    account_for_columns,
)

CAMERA, POSES, NAMES = "image", "traj_data.pkl", "traj_names.txt"
_TABLE_COLUMNS = ("traj_id", "frame_idx", *POSE_COLUMNS)


def read_trajectories(root: Path, folders: list[Path], lists: list[Path], context: ReaderContext) -> Source:
    """`lists` are the files `SPLIT/traj_names.txt` below `root`. NWM's `data_splits/NAME` is also found beside it."""
    source, absolute = Source("nwm", []), root.absolute()
    if not folders:
        return source
    for parent in absolute.parents[:2]:
        lists = lists or sorted((parent / "data_splits" / absolute.name).glob(f"*/{NAMES}"))
    splits = _read_splits(folders, lists, context)
    source.files = lists
    for folder in folders:
        heldout = bool(splits.get(folder, set()) - {"train"})
        source.entries.append(Entry(folder, functools.partial(_open_folder, folder, heldout)))
    return source


def _read_splits(folders: list[Path], lists: list[Path], context: ReaderContext) -> dict[Path, set[str]]:
    """Return the splits that list each folder. A list in `NAME/SPLIT` applies to the data set `NAME`, if present."""
    splits: dict[Path, set[str]] = {}
    for path in lists:
        names = {line.strip().rstrip("/") for line in read_text(path).split("\n")} - {""}
        data_set = path.absolute().parent.parent.name
        scope = [folder for folder in folders if folder.absolute().parent.name == data_set] or folders
        listed = [folder for folder in scope if folder.name in names]
        for folder in listed:
            splits.setdefault(folder, set()).add(split_in(path.parent.name))
        if missing := sorted(names - {folder.name for folder in listed}):
            context.warn(f"{path} lists {len(missing):,} trajectories that are not there, such as {missing[0][:80]}.")
    if lists and (unlisted := [folder for folder in folders if folder not in splits]):
        context.warn(f"{len(unlisted):,} trajectories are in no {NAMES} and are trained on, such as {unlisted[0]}.")
    if shared := [folder for folder, names in splits.items() if "train" in names and len(names) > 1]:
        context.warn(f"{len(shared):,} trajectories are in several splits and are held out, such as {shared[0]}.")
    return splits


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
    import_extra("pyarrow", "video", "An Arrow data set")
    splits: dict[str, list[str]] = {}
    for name in listed_tables(folder, [path.name for path in paths]):
        splits.setdefault(split_in(name), []).append(name)
    return [_read_table(folder, names, context, split) for split, names in splits.items()]


def _read_table(folder: Path, files: list[str], context: ReaderContext, split: str) -> Source:
    table = _Table(folder, files, context.params, buffer=0)
    for path, reason in table.damaged.items():  # Any trajectory may have had rows in it.
        check_fetched(Path(path))
        raise Unreadable(path, f"it is cut or damaged ({reason})")
    with as_unreadable(folder / files[0], KeyError):
        columns = {name: table.column(name) for name in _TABLE_COLUMNS}
    rows: dict[str, list[int]] = {}
    for row, name in enumerate(columns["traj_id"]):
        rows.setdefault(str(name), []).append(row)

    def open_rows(name: str) -> Recording:
        where = f"{folder / files[0] if len(files) == 1 else folder}, trajectory {name}"
        numbers = as_rows(columns["frame_idx"][rows[name]], where, "frame_idx")[:, 0]
        ordered = np.array(rows[name])[numbers.argsort()]
        _check_numbers(np.sort(numbers), where)
        poses = np.hstack([as_rows(columns[key][ordered].tolist(), where, key) for key in POSE_COLUMNS])
        recording = _recording(poses, picture_camera(ordered.tolist(), table.picture, table.describe), split != "train")
        recording.files = table.picture_files(ordered.tolist())
        return recording

    names, kind = sorted(rows, key=natural_order), "trajectory" if split == "train" else f"{split} trajectory"
    source = Source("nwm", [Entry(folder, functools.partial(open_rows, name), f"{kind} {name}") for name in names])
    source.files = [folder / name for name in files]
    if rows:
        table.account_for_columns(source.account)
    return source


class _Table(TableSource):
    def account_for_columns(self, account: Inventory) -> None:
        path, _, schema = self._shards[0]
        names = (self._parquet.read_schema(path) if schema is None else schema).names
        account_for_columns(account, names, (*_TABLE_COLUMNS, self._columns["image"]))

    def picture_files(self, rows: list[int]) -> list[Path]:
        """Return the files that these rows name, if the table does not hold the pictures itself."""
        files = []
        for row in rows:
            cell = self._cell(row, "image")
            name = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
            if not isinstance(name, str):
                break
            files.append(self.file(name))
        return files

    def file(self, name: Any) -> Path:
        return inside(self.root, name, self.root / self.names[0])


def _open_folder(folder: Path, heldout: bool) -> Recording:
    path = folder / POSES
    (position, yaw), names = read_arrays(path, ("position", "yaw"))
    position, yaw = as_rows(position, path, "position"), as_rows(yaw, path, "yaw")
    if position.shape[1] < 2 or yaw.shape != (len(position), 1):
        raise Unreadable(path, f"'position' must be [T, 2] and 'yaw' [T], not {position.shape} and {yaw.shape}")
    files = [each for each in folder.iterdir() if each.suffix.lower() in SUFFIXES and each.stem.isdecimal()]
    files.sort(key=lambda each: int(each.stem))
    if len(files) != len(position):
        raise Unreadable(path, f"its {len(position)} poses do not match the {len(files)} pictures beside it")
    _check_numbers(np.array([int(each.stem) for each in files], float), folder)
    recording = _recording(np.hstack([position[:, :2], yaw]), picture_camera(files, read_bytes, str), heldout)
    recording.files = [path, *files]
    account_for_columns(recording.account, names + ["position[2:]"] * (position.shape[1] > 2), ("position", "yaw"))
    return recording


def _check_numbers(numbers: np.ndarray, where: Path | str) -> None:
    if len(numbers) < 2:
        raise Unreadable(where, "it has fewer than two frames")
    if (gaps := np.diff(numbers) != 1).any():
        raise Unreadable(where, "its frame {:g} is followed by frame {:g}".format(*numbers[gaps.argmax() :][:2]))


def _recording(poses: np.ndarray, camera: Camera, heldout: bool) -> Recording:
    steps = Steps({"dx, dy, dyaw": displacement(poses[:-1], poses[1:])}, poses=poses)
    recording = Recording(len(poses), {CAMERA: camera}, steps, heldout=heldout)
    recording.account.use("rows", "poses", count=len(poses))
    return recording
