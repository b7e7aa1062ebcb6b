"""LeRobot data sets. In v2.1 each episode has its own files, and in v3.0 episodes share them."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, inside
from dreamloom.datasets.recordings.align import MISMATCH, even_times, steps_at
from dreamloom.datasets.recordings.lerobot_meta import MALFORMED, Episode, Metadata
from dreamloom.datasets.recordings.pictures import picture_camera
from dreamloom.datasets.recordings.recording import Camera, Entry, ReaderContext, Recording, Source, as_text
from dreamloom.datasets.recordings.roles import role_of
from dreamloom.datasets.recordings.tables import END_ROLES, ActionTable, from_columns
from dreamloom.datasets.recordings.video import Videos
from dreamloom.datasets.tables import Table

_INDICES = ("timestamp", "frame_index", "episode_index", "index", "task_index")


def is_lerobot(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file()


def read_lerobot(root: Path, context: ReaderContext) -> Source:
    source = Source("lerobot", [])
    meta = Metadata(root, context, source)
    reader = _Reader(meta, context)
    source.format += "-v3.0" if meta.shares_files else "-v2.1"
    source.entries = [
        Entry(root, partial(reader.open, row), f"episode {row['episode_index']}") for row in meta.episodes
    ]
    return source


class _Reader:
    """Opens episodes. Where `info.json` disagrees with the files, as it often does, it warns and uses the files."""

    def __init__(self, meta: Metadata, context: ReaderContext) -> None:
        self.meta, self.context, self.videos = meta, context, Videos()
        self._table: tuple[Path, Any] | None = None
        self._first_rows: dict[tuple[str, Path], int] = {}

    def open(self, episode: Episode) -> Recording:
        meta, number = self.meta, episode["episode_index"]
        path, rows = self._find_rows(episode)
        table = self._read_columns(rows, path)
        with as_unreadable(path, *meta.errors):
            indices = {name: rows[name].to_pylist() for name in _INDICES if name in rows.column_names}
        stamps = as_rows(indices.get("timestamp", np.arange(len(rows)) / meta.fps), path, "timestamp")[:, 0]
        if (np.diff(stamps) < 0).any():
            raise Unreadable(path, f"the timestamps of episode {number} run backward")
        if len(set(np.diff(as_rows(indices.get("frame_index", [0]), path, "frame_index")[:, 0]))) > 1:
            raise Unreadable(path, f"rows of episode {number} are missing: its frame_index is not consecutive")
        # Each row is one frame. Its timestamp is used only to locate that frame in the video.
        fps = min(self.context.params.fps or meta.fps, meta.fps)
        times = even_times((len(rows) - 0.5) / meta.fps, fps)
        if len(times) < 2:
            raise Unreadable(path, f"episode {number} is too short for two frames at {fps:g} fps")
        chosen = (times * meta.fps).round().astype(int).clip(max=len(rows) - 1)
        steps = steps_at(table, np.arange(len(rows)) / meta.fps, times)
        for name, values in table.state.items():
            parts = meta.component_names(name, values.shape[1])
            steps.state |= (
                dict(zip(parts, values[chosen].T[..., None], strict=True)) if parts else {name: values[chosen]}
            )
        for name, values in table.actions.items():
            suffixes = ["", *(f" +{later}" for later in range(1, steps.actions_per_step))]
            parts = meta.component_names(name, values.shape[1])
            steps.action_names[name] = [part + suffix for suffix in suffixes for part in parts]
        with as_unreadable(path, *MALFORMED):  # The list of episodes has an episode's tasks in no particular order.
            tasks = [as_text(meta.tasks.get(index)) for index in dict.fromkeys(indices.get("task_index", ()))]
            text = "; ".join(filter(None, tasks)) if tasks[1:] else ""
            text = text or as_text(episode.get("tasks")) or as_text(tasks)
        recording = Recording(len(times), {}, steps, fps, text, number in meta.heldout or None)
        recording.account, recording.files = table.account, [path]
        for name, kind in meta.cameras.items():
            if not self.context.wants(name):
                table.account.skip("columns", "not in dataset.params.cameras", name)
            elif kind == "image" and name in rows.column_names:
                recording.cameras[name] = self._picture_camera(rows[name], chosen, path, recording.files)
            elif camera := self._video_camera(name, episode, stamps, chosen, recording.files):
                recording.cameras[name] = camera
            else:
                table.account.skip("columns", "cameras without a file, or of depth", name)
        for name in recording.cameras:
            table.account.use("columns", "cameras", name)
        if not recording.cameras and ((meta.cameras and self.context.params.cameras != []) or not steps.state):
            known = ", ".join(meta.cameras) or "none"
            raise Unreadable(meta.path, f"none of its cameras ({known}) is wanted and has a file for this episode")
        return recording

    def _find_rows(self, episode: Episode) -> tuple[Path, Any]:
        meta, number = self.meta, episode["episode_index"]
        path = meta.file("data_path", episode, "data")
        if meta.shares_files and number in meta.stored:  # The list may be wrong: LeRobot itself reads all files.
            path = meta.stored[number][0]
        with as_unreadable(path, *meta.errors):
            rows = self._rows(path, episode)
        if len(rows) != episode.get("length", len(rows)) or len(rows) < 2:
            reason = f"it has {len(rows)} row(s) of episode {number}"
            raise Unreadable(path, f"{reason}, where the list of episodes says {episode.get('length', 'more')}")
        return path, rows

    def _read_columns(self, rows: Any, path: Path) -> ActionTable:
        """Read the actions, states, rewards and ends, compare them with `info.json`, and account for the others."""
        meta, source, columns = self.meta, Table(path), {}
        keys = [key.casefold() for key in self.context.params.action_keys or ()]
        for name in [name for name in rows.column_names if name not in (*meta.cameras, *meta.depth)]:
            if role_of(name) in ("action", "state", "reward", *END_ROLES) or name.casefold() in keys:
                with as_unreadable(path, *meta.errors):
                    columns[name] = rows[name].to_pylist()
                    stated = math.prod(meta.features.get(name, {}).get("shape") or ())
                    if meta.features.get(name, {}).get("shape") and (width := np.size(columns[name][0])) != stated:
                        self.context.warn(f"{meta.path} says that {name} has {stated} number(s), and it has {width}.")
            elif name in _INDICES:
                source.account.use("columns", "indices", name)
            else:
                source.account.skip("columns", "not modelled", name)
                if name.startswith("observation") or "depth" in name.lower():
                    self.context.warn(f"{meta.path}: {name} is left out. Only cameras and the state are modelled.")
        for name in meta.features:
            if name not in (*rows.column_names, *meta.cameras, *meta.depth, *_INDICES):
                self.context.warn(f"{meta.path} declares the column {name}, which the data lacks.")
        table = from_columns(columns, source, self.context)
        ended_before = any(flags[-2] for role, flags in table.ends.items() if role != "success")
        if table.rewards is not None and ended_before and table.rewards[-1] == table.rewards[-2]:
            table.rewards[-1] = 0  # Converters repeat the last transition in the row of the final frame.
        return table

    def _rows(self, path: Path, episode: Episode) -> Any:
        if self._table is None or self._table[0] != path:
            self._table = None
            with self.meta.parquet.ParquetFile(path) as file:
                self._table = (path, file.read())
        table = self._table[1]
        if not self.meta.shares_files:
            return table
        if "episode_index" in table.column_names:
            return table.take(np.flatnonzero(table["episode_index"].to_numpy() == episode["episode_index"]))
        index = table["index"].to_numpy()
        return table.filter((episode["dataset_from_index"] <= index) & (index < episode["dataset_to_index"]))

    def _video_camera(
        self, name: str, episode: Episode, stamps: np.ndarray, chosen: np.ndarray, files: list[Path]
    ) -> Camera | None:
        path = self.meta.only_videos.get(name) or self.meta.file("video_path", episode, f"videos/{name}", name)
        if not path.exists():
            folder = next(each for each in (path, *path.parents) if each.parent.exists())
            self.context.damaged(
                Unreadable(folder, f"the camera {name} is missing, though {self.meta.path} declares it")
            )
            return None
        timeline, stated = self.videos.timeline(path), self.meta.video_info(name)
        if timeline.is_depth:
            self.context.warn(f"The depth camera {name} is left out, since 8 bits do not hold it.")
            return None
        with as_unreadable(self.meta.path, *MALFORMED):
            for key, found in (("codec", timeline.codec), ("height", timeline.shape[0]), ("width", timeline.shape[1])):
                if (value := stated.get(f"video.{key}", found)) != found:
                    self.context.warn(f"{self.meta.path} says that the {key} of {name} is {value}, and it is {found}.")
            start = episode.get(f"videos/{name}/from_timestamp")
            if start is None:  # Then it follows the episodes before it in the file.
                row = episode.get("dataset_from_index", 0)
                start = (row - self._first_rows.setdefault((name, path), row)) / self.meta.fps
            times = float(start) + stamps
            # If frames were dropped, the last rows must not show the next episode's. `to_timestamp` is usually where
            # that begins, but ManiSkill's converter puts it at the last frame.
            stop = float(episode.get(f"videos/{name}/to_timestamp") or np.inf)
            following = self.meta.next_starts.get((name, episode["episode_index"]), np.inf)
            end = min(stop, following - 1 / self.meta.fps, timeline.times_of(slice(-1, None))[0])
        numbers = timeline.nearest(times.clip(max=end))
        offsets = np.abs(timeline.times_of(numbers) - times) * self.meta.fps
        rows = episode.get("length", len(timeline.stamps))
        longer = (
            not self.meta.shares_files
            and timeline.times_of(slice(-1, None))[0] * self.meta.fps > (1 + MISMATCH) * rows + 2
        )
        if longer or not offsets[[0, -1]].max() < 2.5:
            span = f"episode {episode['episode_index']} runs from {times[0]:.2f} to {times[-1]:.2f} s"
            raise Unreadable(path, f"{span}, and its frames end at {end:.2f} s. It is cut, or does not match its rows")
        if (offsets > 0.5).any():
            self.context.warn(f"{path} lacks some frames. Their rows take the nearest one.")
        files.append(path)
        return self.videos.camera(name, timeline, numbers[chosen], slice(numbers[0], numbers[-1] + 1))

    def _picture_camera(self, column: Any, chosen: np.ndarray, path: Path, files: list[Path]) -> Camera:
        def read(row: int) -> bytes:
            cell = column[row].as_py()
            if not isinstance(cell, dict):
                return cell if isinstance(cell, bytes) else b""
            return cell.get("bytes") or inside(self.meta.root, cell.get("path"), path).read_bytes()

        with as_unreadable(path, *self.meta.errors):
            if {"bytes", "path"} <= set(getattr(column.type, "names", ())):
                fields = dict(zip(column.type.names, column.flatten(), strict=True))
                content, names = fields["bytes"], fields["path"]
                files += [inside(self.meta.root, name, path) for name in names.filter(content.is_null()).to_pylist()]
        return picture_camera(chosen.tolist(), read, lambda row: f"{path}, frame {row}")
