"""The folder `meta` of a LeRobot data set: its features, episodes, tasks, splits and file names."""

import contextlib
import itertools
import re
import string
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError, import_extra
from dreamloom.datasets.files import Unreadable, as_unreadable, inside, parse_json, read_json, read_text
from dreamloom.datasets.folders import SPLITS, natural_order
from dreamloom.datasets.recordings.recording import ReaderContext, Source

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, OverflowError)

Episode = dict[str, Any]


class Metadata:
    """Reads the metadata and compares it with the files. What it uses and skips is recorded in `source`."""

    def __init__(self, root: Path, context: ReaderContext, source: Source) -> None:
        self.root, self.context, self.source, self.path = root, context, source, root / "meta" / "info.json"
        self.errors = (import_extra("pyarrow", "video", "A LeRobot data set").ArrowException, *MALFORMED)
        self.parquet = import_extra("pyarrow.parquet", "video", "A LeRobot data set")
        self.info = read_json(self.path)
        source.files.append(self.path)
        with as_unreadable(self.path, *MALFORMED):
            self.fps = float(self.info["fps"])
            self.features: dict[str, dict[str, Any]] = {
                name: dict(each) for name, each in self.info["features"].items()
            }
            self.depth = [name for name in self.features if self._is_depth(name)]
            kinds = {name: each["dtype"] for name, each in self.features.items() if name not in self.depth}
            self.cameras = {name: kind for name, kind in kinds.items() if kind in ("video", "image")}
            is_v3 = str(self.info.get("codebase_version")).startswith("v3")
        if not 0 < self.fps < np.inf:
            raise Unreadable(self.path, f"its fps is {self.fps}")
        for name in self.depth:
            context.warn(f"{self.path}: the depth camera {name} is left out, since 8 bits do not hold it.")
            source.account.skip("columns", "depth", name)
        self.shares_files = (root / "meta/episodes").is_dir() or (is_v3 and not (root / "meta/episodes.jsonl").exists())
        self.only_videos: dict[str, Path] = {}  # by camera, where the list of episodes had to be rebuilt
        self.episodes = self._read_episodes()
        with as_unreadable(root / "meta/episodes", *MALFORMED):
            self.next_starts = self._next_starts()
        self.heldout, self.tasks = self._read_splits(), self._read_tasks()

    def video_info(self, name: str) -> dict[str, Any]:
        """Return what `info.json` states of a video, under the current key or the older one."""
        return dict(self.features[name].get("video_info") or {}) | dict(self.features[name].get("info") or {})

    def component_names(self, key: str, width: int) -> list[str]:
        """Return the names that `info.json` gives to the numbers of an action or a state, or [] if it gives none."""
        own = (each for name, each in self.features.items() if name.lower() in (key, f"observation.{key}", f"{key}s"))
        names = next(own, {}).get("names")
        if isinstance(names, dict):  # {"motors": [...]}, or each name with its index
            lists = [each for each in names.values() if isinstance(each, list)]
            names = (
                list(itertools.chain(*lists))
                if lists
                else sorted(names, key=lambda name: natural_order(str(names[name])))
            )
        if not (isinstance(names, list) and len(names) == len(set(map(str, names))) == width):
            return []
        return [str(name) if key in ("action", "state") else f"{key}.{name}" for name in names]

    def file(self, template: str, episode: dict[str, Any], prefix: str, camera: str = "") -> Path:
        """Fill in a path template of `info.json`. `str.format` would follow attributes and pad to any width."""
        with as_unreadable(self.path, *MALFORMED):
            number = episode["episode_index"]
            chunk = 0 if self.shares_files else number // self.info.get("chunks_size", 1000)
            chunk, file = episode.get(f"{prefix}/chunk_index", chunk), episode.get(f"{prefix}/file_index", 0)
            fields = {"episode_index": number, "video_key": camera, "file_index": file, "episode_file": file}
            fields |= {"chunk_index": chunk, "episode_chunk": chunk}
            name = ""
            for text, key, form, _ in string.Formatter().parse(self.info[template]):
                if key is not None and not (key in fields and re.fullmatch(r"(0?\d{1,2})?d?", form or "")):
                    raise Unreadable(self.path, f"its {template} has the field {{{key}:{form}}}, which is not known")
                name += text + ("" if key is None else format(fields[key], form or ""))
        return inside(self.root, name, self.path)

    @cached_property
    def stored(self) -> dict[int, tuple[Path, int]]:
        """The data file and row count of each episode of v3.0, found by reading every file's `episode_index`."""
        stored: dict[int, tuple[Path, int]] = {}
        for found in sorted(self.root.glob("data/*/[!.]*.parquet")):
            path = inside(self.root, found.relative_to(self.root).as_posix(), self.path)
            with contextlib.suppress(OSError, *self.errors):  # Reported when its episodes are opened.
                numbers = self.parquet.read_table(path, columns=["episode_index"])["episode_index"]
                stored |= {int(number): (path, rows) for number, rows in Counter(numbers.to_pylist()).items()}
        return stored

    def _is_depth(self, name: str) -> bool:
        """Return whether a feature is flagged as depth, or is a picture named so that the user did not ask for."""
        info, shape = self.video_info(name), self.features[name].get("shape") or ()
        if info.get("is_depth_map") or info.get("video.is_depth_map"):
            return True
        is_picture = self.features[name]["dtype"] in ("video", "image") or len(shape) > 1
        named = "depth" in name.lower() and not re.search("rgb|colou?r", name.lower())
        return is_picture and named and (1 in shape or name not in (self.context.params.cameras or ()))

    def _read_episodes(self) -> list[Episode]:
        meta = self.root / "meta"
        paths = sorted(meta.glob("episodes/**/[!.]*.parquet")) if self.shares_files else [meta / "episodes.jsonl"]
        episodes: dict[int, Episode] = {}
        errors = [] if paths else [Unreadable(meta / "episodes", "there is no list of episodes")]
        for path in paths:
            for row in self._read_rows(path, errors):
                with as_unreadable(path, *MALFORMED):
                    numbers = {key: int(row[key]) for key in ("episode_index", "length") if key in row}
                    if episodes.setdefault(numbers["episode_index"], row | numbers) != row | numbers:
                        raise Unreadable(path, f"it lists two episodes with the index {numbers['episode_index']}")
        if errors and self.shares_files:
            episodes = self._rebuild_episodes() | episodes
        if errors and not episodes:
            raise Unreadable(errors[0].path, f"{errors[0].reason}. The recording may have been interrupted")
        for error in errors:
            self.context.damaged(Unreadable(error.path, f"{error.reason}. The recording may have been interrupted"))
        self._compare_totals(episodes)
        return [episodes[number] for number in sorted(episodes)]

    def _read_rows(self, path: Path, errors: list[Unreadable]) -> list[Any]:
        """Return the rows of a list that can be read, and append to `errors` for the others."""
        rows = []
        try:
            with as_unreadable(path, *self.errors):
                if path.suffix == ".parquet":
                    names = [name for name in self.parquet.read_schema(path).names if not name.startswith("stats")]
                    rows = self.parquet.read_table(path, columns=names).to_pylist()
                for number, line in enumerate(read_text(path).split("\n") if path.suffix == ".jsonl" else (), 1):
                    try:
                        rows += [parse_json(line, path, number)] if line.strip() else []
                    except Unreadable as error:
                        errors.append(error)
            self.source.files.append(path)
        except Unreadable as error:
            errors.append(error)
        return rows

    def _rebuild_episodes(self) -> dict[int, Episode]:
        """Return the episodes of the data files, if each camera has one video, so that their frames can be found."""
        for name in [name for name, kind in self.cameras.items() if kind == "video"]:
            videos = [path for path in self.root.glob("videos/*/*/[!.]*.mp4") if path.parts[-3] == name]
            if len(videos) != 1:
                return {}
            self.only_videos[name] = inside(self.root, videos[0].relative_to(self.root).as_posix(), self.path)
        episodes: dict[int, Episode] = {}
        row = 0
        while (number := len(episodes)) in self.stored:  # After a missing episode, the frames' offset is unknown.
            episodes[number] = {"episode_index": number, "length": self.stored[number][1]}
            episodes[number] |= {f"videos/{name}/from_timestamp": row / self.fps for name in self.only_videos}
            row += self.stored[number][1]
        return episodes

    def _compare_totals(self, episodes: dict[int, Episode]) -> None:
        totals = {"episodes": len(episodes)}
        if all("length" in each for each in episodes.values()):
            totals["frames"] = sum(each["length"] for each in episodes.values())
        for unit, listed in totals.items():
            if (total := self.info.get(f"total_{unit}", listed)) != listed:
                self.context.warn(f"{self.path} counts {total} {unit}, and {listed} are listed.")
        if self.shares_files:
            stored = list(self.stored)
        else:
            names = (re.fullmatch(r"episode_(\d+)", path.stem) for path in self.root.glob("data/*/*.parquet"))
            stored = [int(name[1]) for name in names if name]
        if unlisted := sorted(set(stored) - set(episodes)):
            count = f"{len(unlisted)} episode(s) in {self.root / 'data'}, such as episode {unlisted[0]},"
            self.context.warn(f"{count} are left out, as the metadata does not list them.")
        for number in unlisted:
            self.source.account.skip("episodes", "not listed in the metadata", f"episode {number}")

    def _next_starts(self) -> dict[tuple[str, int], float]:
        """Return when the next episode begins in the same video, by camera and episode. Refuses overlapping ones."""
        starts: dict[tuple[str, int], float] = {}
        for name in filter(self.context.wants, self.cameras):
            spans, key = [], f"videos/{name}/"
            for each in [each for each in self.episodes if each.get(key + "from_timestamp") is not None]:
                start = float(each[key + "from_timestamp"])
                stop = min(each.get(key + "to_timestamp") or np.inf, start + each.get("length", 1) / self.fps)
                file = each.get(key + "chunk_index", 0), each.get(key + "file_index", 0)
                spans.append((file, start, each["episode_index"], stop))
            for (file, _, first, stop), (other_file, start, second, _) in itertools.pairwise(sorted(spans)):
                if file == other_file and start < stop - 0.5 / self.fps:
                    problem = f"episode {first} and episode {second} both claim the video of {name} at {start:.2f} s"
                    raise UserError(
                        f"In {self.root / 'meta/episodes'}, {problem}. Merge or convert the data set again."
                    )
                if file == other_file:
                    starts[name, first] = start
        return starts

    def _read_splits(self) -> set[int]:
        heldout, numbers = set(), [episode["episode_index"] for episode in self.episodes]
        splits = self.info.get("splits")
        for name, span in splits.items() if isinstance(splits, dict) else ():
            ends = re.fullmatch(r"(\d{1,12}):(\d{1,12})", str(span))
            if not ends or int(ends[2]) > max(numbers, default=0) + 1:
                self.context.warn(f"{self.path} gives '{name}' the episodes {span}, but there are {len(numbers)}.")
            if ends and SPLITS.get(name.lower(), "train") != "train":
                heldout |= {number for number in numbers if int(ends[1]) <= number < int(ends[2])}
        return heldout

    def _read_tasks(self) -> dict[Any, Any]:
        """Return the text of each task index. In Parquet, it may be the unnamed index that pandas wrote."""
        path = self.root / "meta" / ("tasks.parquet" if self.shares_files else "tasks.jsonl")
        errors: list[Unreadable] = []
        rows = self._read_rows(path, errors) if path.exists() else []
        for error in errors:
            self.context.damaged(error)
        with as_unreadable(path, *MALFORMED):
            return {row["task_index"]: row.get("task", row.get("__index_level_0__")) for row in rows}
