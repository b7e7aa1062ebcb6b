"""LeRobot data sets. In v2.1 each episode has its own files, and in v3.0 episodes share them.

Where the metadata disagrees with the files, as it often does, the reader warns and uses the files.
"""

import contextlib
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError, import_extra
from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, inside, parse_json, read_json, read_text
from dreamloom.datasets.folders import natural_order, split_in
from dreamloom.datasets.recordings.action_tables import ActionTable, from_columns
from dreamloom.datasets.recordings.align import MISMATCH, from_rows
from dreamloom.datasets.recordings.cameras import Camera, picture_camera
from dreamloom.datasets.recordings.columns import STEP_ROLES, Columns, role_of
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Source, as_text
from dreamloom.datasets.tables import Table

_INDICES = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_INTERRUPTED = "The recording may have been interrupted"

Episode = dict[str, Any]  # a row of the list of episodes


def is_lerobot(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file()


def read_lerobot(root: Path, context: ReaderContext) -> Source:
    with as_unreadable(root / "meta" / "info.json", Exception):  # Its values may have any type.
        meta = Metadata(root, context)
    entries = [Entry(root, functools.partial(_open, meta, n), f"episode {n}") for n in sorted(meta.episodes)]
    return Source("lerobot-v3.0" if meta.shares_files else "lerobot-v2.1", entries)


class Metadata:
    """The folder `meta`: the features, episodes, tasks, splits and file names."""

    def __init__(self, root: Path, context: ReaderContext) -> None:
        self.root, self.context, self.path = root, context, root / "meta" / "info.json"
        self.parquet = import_extra("pyarrow.parquet", "video", "A LeRobot data set")
        self.read_rows = functools.lru_cache(1)(lambda path: self.parquet.ParquetFile(path).read())
        self.info = read_json(self.path)
        context.files.add(self.path)
        self.fps, self.features = float(self.info["fps"]), self.info["features"]
        if not 0 < self.fps < np.inf:
            raise Unreadable(self.path, f"its fps is {self.fps}")
        self.depth = list(filter(self._is_depth, self.features))
        for name in self.depth:
            context.leave_out_depth(name)
        kinds = {name: each["dtype"] for name, each in self.features.items() if name not in self.depth}
        self.cameras = {name: kind for name, kind in kinds.items() if kind in ("video", "image")}
        is_v3 = str(self.info.get("codebase_version")).startswith("v3")
        self.shares_files = (root / "meta/episodes").is_dir() or (is_v3 and not (root / "meta/episodes.jsonl").exists())
        self.stored = self._stored_episodes()
        self.only_videos: dict[str, Path] = {}  # by camera, where the list of episodes had to be rebuilt
        self.episodes = self._read_episodes()
        self._compare_totals()
        self.spans = {name: self._spans(name) for name in filter(context.wants, kinds) if kinds[name] == "video"}
        self.heldout = self._read_splits()
        path = root / "meta" / ("tasks.parquet" if self.shares_files else "tasks.jsonl")
        rows = self._read_list(path, context.damaged) if path.exists() else []
        # In Parquet, the text may be the unnamed index that pandas wrote.
        self.tasks = {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}

    def video_info(self, name: str) -> dict[str, Any]:
        """Return what `info.json` states of a video, under the current key or the older one."""
        return dict(self.features[name].get("video_info") or {}) | dict(self.features[name].get("info") or {})

    def component_names(self, key: str, width: int) -> list[str]:
        """Return the names that `info.json` gives to the numbers of an action or a state, or [] if it gives none."""
        own = [each for name, each in self.features.items() if name.lower() in (key, f"observation.{key}", f"{key}s")]
        names: Any = own[0].get("names") if own else None
        if isinstance(names, dict):  # {"motors": [...]}, or each name with its index
            listed = [name for each in names.values() if isinstance(each, list) for name in each]
            names = listed or sorted(names, key=lambda name: natural_order(str(names[name])))
        if not (isinstance(names, list) and len(names) == len(set(map(str, names))) == width):
            return []
        return [str(name) if key in ("action", "state") else f"{key}.{name}" for name in names]

    def file(self, template: str, number: int, prefix: str, camera: str = "") -> Path:
        """Fill in a path template of `info.json`. Other fields could follow attributes or pad to any width."""
        with as_unreadable(self.path, Exception):
            episode = self.episodes[number]
            chunk = 0 if self.shares_files else number // self.info.get("chunks_size", 1000)
            chunk, file = episode.get(f"{prefix}/chunk_index", chunk), episode.get(f"{prefix}/file_index", 0)
            fields = {"episode_index": number, "video_key": camera, "file_index": file, "episode_file": file}
            fields |= {"chunk_index": chunk, "episode_chunk": chunk}
            text = self.info[template]
            if re.search("[{}]", re.sub(rf"{{({'|'.join(fields)})(:(0?\d{{1,2}})?d?)?}}", "", text)):
                raise Unreadable(self.path, f"its {template} has a field that is not known: {text[:200]}")
            return inside(self.root, text.format(**fields), self.path)

    def _found(self, pattern: str) -> list[Path]:
        names = (path.relative_to(self.root).as_posix() for path in sorted(self.root.glob(pattern)))
        return [inside(self.root, name, self.path) for name in names]

    def _stored_episodes(self) -> dict[int, tuple[Path, int]]:
        """Return each episode's data file, and in v3.0 its rows. The list may be wrong: LeRobot reads all files."""
        stored: dict[int, tuple[Path, int]] = {}
        for path in self._found("data/*/[!.]*.parquet"):
            if self.shares_files:
                with contextlib.suppress(Exception):  # It is reported when its episodes are opened.
                    numbers = self.parquet.read_table(path, columns=["episode_index"])["episode_index"]
                    stored |= {int(number): (path, rows) for number, rows in Counter(numbers.to_pylist()).items()}
            elif name := re.fullmatch(r"episode_(\d+)", path.stem):
                stored[int(name[1])] = (path, 0)
        return stored

    def _is_depth(self, name: str) -> bool:
        """Return whether a feature is flagged as depth, or is a picture named so that the user did not ask for."""
        info, shape = self.video_info(name), self.features[name].get("shape") or ()
        if info.get("is_depth_map") or info.get("video.is_depth_map"):
            return True
        is_picture = self.features[name]["dtype"] in ("video", "image") or len(shape) > 1
        named = re.search("depth|segmentation", name.lower()) and not re.search("rgb|colou?r", name.lower())
        return bool(is_picture and named and (1 in shape or name not in (self.context.params.cameras or ())))

    def _read_episodes(self) -> dict[int, Episode]:
        meta, episodes = self.root / "meta", dict[int, Episode]()
        paths = sorted(meta.glob("episodes/**/[!.]*.parquet")) if self.shares_files else [meta / "episodes.jsonl"]
        errors = [] if paths else [Unreadable(meta / "episodes", "there is no list of episodes")]
        for path in paths:
            for row in self._read_list(path, errors.append):
                with as_unreadable(path, Exception):
                    row = row | {key: int(row[key]) for key in ("episode_index", "length") if key in row}
                    if episodes.setdefault(row["episode_index"], row) != row:
                        raise Unreadable(path, f"it lists two episodes with the index {row['episode_index']}")
        if errors and self.shares_files:
            episodes = self._rebuild_episodes() | episodes
        for error in (Unreadable(each.path, f"{each.reason}. {_INTERRUPTED}") for each in errors):
            if not episodes:
                raise error
            self.context.damaged(error)
        return episodes

    def _read_list(self, path: Path, report: Callable[[Unreadable], None]) -> list[Any]:
        """Return the rows of a list that can be read, and report the others."""
        rows = []
        try:
            with as_unreadable(path, Exception):
                if path.suffix == ".parquet":
                    names = [name for name in self.parquet.read_schema(path).names if not name.startswith("stats")]
                    rows = self.parquet.read_table(path, columns=names).to_pylist()
            for number, line in enumerate(read_text(path).split("\n") if path.suffix == ".jsonl" else (), 1):
                try:
                    rows += [parse_json(line, path, number)] if line.strip() else []
                except Unreadable as error:
                    report(error)
            self.context.files.add(path)
        except Unreadable as error:
            report(error)
        return rows

    def _rebuild_episodes(self) -> dict[int, Episode]:
        """Return the episodes of the data files, if each camera has one video, so that their frames can be found."""
        for name in [name for name, kind in self.cameras.items() if kind == "video"]:
            videos = [path for path in self._found("videos/*/*/[!.]*.mp4") if path.parts[-3] == name]
            if len(videos) != 1:
                return {}
            self.only_videos[name] = videos[0]
        episodes, row = dict[int, Episode](), 0
        while (number := len(episodes)) in self.stored:  # After a missing episode, the frames' offset is unknown.
            episodes[number] = {"length": self.stored[number][1], "dataset_from_index": row}
            row += self.stored[number][1]
        return episodes

    def _compare_totals(self) -> None:
        totals = {"episodes": len(self.episodes)}
        if all("length" in each for each in self.episodes.values()):
            totals["frames"] = sum(each["length"] for each in self.episodes.values())
        for unit, listed in totals.items():
            if (total := self.info.get(f"total_{unit}", listed)) != listed:
                self.context.warn(f"{self.path} counts {total} {unit}, and {listed} are listed.")
        if unlisted := sorted(self.stored.keys() - self.episodes.keys()):
            example = f"episode {unlisted[0]}"
            count = f"{len(unlisted)} episode(s) in {self.root / 'data'}, such as {example},"
            self.context.warn(f"{count} are left out, as the metadata does not list them.")
            self.context.account.skip("episodes", "not listed in the metadata", example, len(unlisted))

    def _spans(self, camera: str) -> dict[int, tuple[Path, float, float]]:
        """Return each episode's video, its start, and the latest time of a frame of its own. Refuses overlaps."""
        spans, first_rows, key = dict[int, tuple[Path, float, float]](), dict[Path, int](), f"videos/{camera}"
        for number, episode in sorted(self.episodes.items()):
            path = self.only_videos.get(camera) or self.file("video_path", number, key, camera)
            row, start = episode.get("dataset_from_index", 0), episode.get(f"{key}/from_timestamp")
            offset = (row - first_rows.setdefault(path, row)) / self.fps  # after the episodes before it in the file
            stop = float(episode.get(f"{key}/to_timestamp") or np.inf)
            spans[number] = (path, float(offset if start is None else start), stop)
        for first, second in itertools.pairwise(sorted(spans, key=spans.__getitem__)):
            (path, start, stop), (other, following, _) = spans[first], spans[second]
            if path != other:
                continue
            if following < min(stop, start + self.episodes[first].get("length", 1) / self.fps) - 0.5 / self.fps:
                problem = f"episode {first} and episode {second} both claim the video of {camera} at {following:.2f} s"
                raise UserError(f"In {self.root / 'meta'}, {problem}. Merge or convert the data set again.")
            # `to_timestamp` is usually where the next episode begins, but ManiSkill's converter gives the last frame's.
            spans[first] = (path, start, min(stop, following - 1 / self.fps))
        return spans

    def _read_splits(self) -> set[int]:
        heldout, splits = set[int](), self.info.get("splits")
        for name, span in splits.items() if isinstance(splits, dict) else ():
            ends = re.fullmatch(r"(\d{1,12}):(\d{1,12})", str(span))
            if not ends or int(ends[2]) > max(self.episodes, default=0) + 1:
                self.context.warn(f"{self.path} gives '{name}' the episodes {span}, but lists {len(self.episodes)}.")
            if ends and split_in(name) != "train":
                heldout |= {number for number in self.episodes if int(ends[1]) <= number < int(ends[2])}
        return heldout


def _open(meta: Metadata, number: int, context: ReaderContext) -> Recording:
    episode, is_found = meta.episodes[number], meta.shares_files and number in meta.stored
    path = meta.stored[number][0] if is_found else meta.file("data_path", number, "data")
    context.files.add(path)
    with as_unreadable(path, Exception):
        rows = meta.read_rows(path)
        if meta.shares_files:
            rows = rows.take(np.flatnonzero(rows["episode_index"].to_numpy() == number))
        if len(rows) != episode.get("length", len(rows)) or len(rows) < 2:
            reason = f"it has {len(rows)} row(s) of episode {number}"
            raise Unreadable(path, f"{reason}, where the list of episodes says {episode.get('length', 'more')}")
        indices = {name: rows[name].to_pylist() for name in _INDICES if name in rows.column_names}
        tasks = [as_text(meta.tasks.get(index)) for index in dict.fromkeys(indices.get("task_index", ()))]
        table = _read_columns(meta, rows, path, context)
    # Each row is one frame. Its timestamp is used only to locate that frame in the video.
    stamps = as_rows(indices.get("timestamp", np.arange(len(rows)) / meta.fps), path, "timestamp")[:, 0]
    if (np.diff(stamps) < 0).any():
        raise Unreadable(path, f"the timestamps of episode {number} run backward")
    if len(set(np.diff(as_rows(indices.get("frame_index", [0]), path, "frame_index")[:, 0]))) > 1:
        raise Unreadable(path, f"rows of episode {number} are missing: its frame_index is not consecutive")
    recording, chosen = from_rows(table, len(rows), meta.fps, context)
    recording.action_names = {name: meta.component_names(name, each.shape[1]) for name, each in table.actions.items()}
    # The list of episodes has an episode's tasks in no particular order.
    recording.text = "; ".join(filter(None, tasks)) if tasks[1:] else ""
    recording.text = recording.text or as_text(episode.get("tasks")) or as_text(tasks)
    recording.heldout = number in meta.heldout
    for name in filter(context.wants, meta.cameras):
        if name in meta.spans and (camera := _video_camera(meta, name, number, stamps, chosen, context)):
            recording.cameras[name] = camera
        elif name not in meta.spans and name in rows.column_names:
            recording.cameras[name] = _picture_camera(meta, rows, name, chosen, path, context)
    context.count_columns([*meta.cameras, *indices], [*recording.cameras, *indices])
    if not recording.cameras and ((meta.cameras and context.params.cameras != []) or not recording.state):
        known = ", ".join(meta.cameras) or "none"
        raise Unreadable(meta.path, f"none of its cameras ({known}) is wanted and has a file for this episode")
    return recording


def _read_columns(meta: Metadata, rows: Any, path: Path, context: ReaderContext) -> ActionTable:
    """Read the actions, states, rewards and ends, and compare them with `info.json`."""
    names = [name for name in rows.column_names if name not in (*meta.cameras, *meta.depth, *_INDICES)]
    columns = Columns(Table(path), {name: rows[name] for name in names}, lambda column: column.to_pylist())
    table = from_columns(columns, context, (*STEP_ROLES, "state"))
    for name in names:
        if role_of(name) in (*STEP_ROLES, "state"):
            shape, width = meta.features.get(name, {}).get("shape"), np.size(columns.cells(name)[0])
            if shape and width != math.prod(shape):
                context.warn(f"{meta.path} says that {name} has {math.prod(shape)} number(s), and it has {width}.")
        elif name.startswith("observation") and name.lower() not in table.actions:
            context.warn(f"{meta.path}: {name} is left out. Only cameras and the state are modelled.")
    for name in [name for name in meta.features if name not in (*rows.column_names, *meta.depth, *_INDICES)]:
        if name not in meta.cameras:
            context.warn(f"{meta.path} declares the column {name}, which the data lacks.")
        elif meta.cameras[name] == "image" and context.wants(name):
            context.damaged(Unreadable(path, f"the camera {name} is missing, though {meta.path} declares it"))
    ended_before = any(flags[-2] for role, flags in table.ends.items() if role != "success")
    if table.rewards is not None and ended_before and table.rewards[-1] == table.rewards[-2]:
        table.rewards[-1] = 0  # Converters repeat the last transition in the row of the final frame.
    states, table.state = table.state, {}
    for name, values in states.items():
        parts = meta.component_names(name, values.shape[1])
        table.state |= dict(zip(parts, values.T[..., None], strict=True)) if parts else {name: values}
    return table


def _video_camera(
    meta: Metadata, name: str, number: int, stamps: np.ndarray, chosen: np.ndarray, context: ReaderContext
) -> Camera | None:
    path, start, stop = meta.spans[name][number]
    if not path.exists():
        folder = next(each for each in (path, *path.parents) if each.parent.exists())
        context.damaged(Unreadable(folder, f"the camera {name} is missing, though {meta.path} declares it"))
        return None
    if not (timeline := context.timeline(name, path)):
        return None
    for key, found in (("codec", timeline.codec), ("height", timeline.shape[0]), ("width", timeline.shape[1])):
        if (value := meta.video_info(name).get(f"video.{key}", found)) != found:
            context.warn(f"{meta.path} says that the {key} of {name} is {value}, and it is {found}.")
    # If frames were dropped, the last rows must not show the next episode's.
    times, last = start + stamps, timeline.times_of(slice(-1, None))[0]
    numbers = timeline.nearest(times.clip(max=stop))
    offsets = np.abs(timeline.times_of(numbers) - times) * meta.fps
    is_longer = not meta.shares_files and last * meta.fps > (1 + MISMATCH) * len(stamps) + 2
    if is_longer or not offsets[[0, -1]].max() < 2.5:
        span = f"episode {number} runs from {times[0]:.2f} to {times[-1]:.2f} s"
        raise Unreadable(path, f"{span}, and its frames end at {min(stop, last):.2f} s. It is cut, or does not match")
    if (offsets > 0.5).any():
        context.warn(f"{path} lacks some frames. Their rows take the nearest one.")
    return context.videos.camera(name, timeline, numbers[chosen], slice(numbers[0], numbers[-1] + 1))


def _picture_camera(
    meta: Metadata, rows: Any, name: str, chosen: np.ndarray, path: Path, context: ReaderContext
) -> Camera:
    """Return a camera whose cells are the bytes of a picture, or have those or its path."""

    def read(row: int) -> bytes:
        cell = rows[name][row].as_py()
        if not isinstance(cell, dict):
            return cell if isinstance(cell, bytes) else b""
        return cell.get("bytes") or inside(meta.root, cell.get("path"), path).read_bytes()

    with as_unreadable(path, Exception):
        parts = rows.select([name]).flatten()
        if {f"{name}.bytes", f"{name}.path"} <= set(parts.column_names):
            files = parts[f"{name}.path"].filter(parts[f"{name}.bytes"].is_null()).to_pylist()
            context.files.update(inside(meta.root, file, path) for file in files)
    return picture_camera(chosen.tolist(), read, lambda row: f"{path}, frame {row}")
