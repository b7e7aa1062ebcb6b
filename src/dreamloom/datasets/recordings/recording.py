"""What every reader is given, and what it returns: episodes whose frames are not decoded yet."""

import dataclasses
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dreamloom.config.schema import DatasetParams
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable
from dreamloom.datasets.recordings.cameras import Camera
from dreamloom.datasets.recordings.video import Timeline, Videos
from dreamloom.envs.spaces import Spaces


@dataclass
class ReaderContext:
    """The user's settings, the callbacks for problems, what all episodes share, and the record of what was read."""

    params: DatasetParams
    warn: Callable[[str], None]
    damaged: Callable[[Unreadable], None]  # for a file that can be done without; raises with `dataset.strict`
    action_words: dict[str, list[str]] = field(default_factory=dict)  # of each action, in the order of its classes
    videos: Videos = field(default_factory=Videos)
    account: Inventory = field(default_factory=Inventory)  # of rows and columns
    files: set[Path] = field(default_factory=set)  # A folder stands for all files in it.

    def fork(self) -> "ReaderContext":
        """Return a context with an empty record, for reading something that may be discarded."""
        return dataclasses.replace(self, account=Inventory(), files=set())

    def keep(self, fork: "ReaderContext") -> None:
        self.account.merge(fork.account)
        self.files |= fork.files

    def wants(self, camera: str) -> bool:
        return self.params.cameras is None or camera in self.params.cameras

    def timeline(self, camera: str, path: Path) -> Timeline | None:
        """Return the timeline of a camera's video, or None if it holds depth."""
        if (timeline := self.videos.timeline(path)).is_depth:
            self.leave_out_depth(camera)
            return None
        self.files.add(path)
        return timeline

    def leave_out_depth(self, name: str) -> None:
        self.warn(f"'{name}' is left out, since depth and segmentation are not cameras.")
        self.account.skip("columns", "depth or segmentation", name)

    def count_columns(self, names: Iterable[object], used: Container[object] = ()) -> None:
        for name in names:
            if name in used:
                self.account.use("columns", "episode data", name)
            else:
                self.account.skip("columns", "not modelled", name)


@dataclass
class Recording:
    """An episode of T frames, in the data's own units. Action t leads from frame t to frame t + 1."""

    frames: int
    fps: float | None
    cameras: dict[str, Camera] = field(default_factory=dict)
    state: dict[str, np.ndarray] = field(default_factory=dict)  # [T, D] by part; joined by name as the field `state`
    vectors: dict[str, np.ndarray] = field(default_factory=dict)  # [T, D] by field, where the format declares fields
    poses: np.ndarray | None = None  # [T, 3]: x, y and yaw
    actions: dict[str, np.ndarray] = field(default_factory=dict)  # [T − 1, A] by name
    action_names: dict[str, list[str]] = field(default_factory=dict)  # of an action's components, if they have any
    actions_per_step: int = 1  # consecutive recorded actions that each row of `actions` joins
    actions_are_classes: bool = False
    rewards: np.ndarray | None = None  # [T − 1]
    terminated: bool | None = False  # None if the data says only `done`, which a time limit sets too
    digest: bytes = b""  # of the actions and states before resampling
    text: str = ""
    heldout: bool = False  # by the format's own split


class Entry(NamedTuple):
    """An episode that is not read yet. `open` reads everything but its frames, or raises `Unreadable`."""

    path: Path  # its file or folder
    open: Callable[[ReaderContext], Recording]
    part: str = ""  # identifies it, where several episodes share the path


class Source(NamedTuple):
    """One data set, in one format."""

    format: str
    entries: list[Entry]
    spaces: Spaces | None = None  # where the format declares them


def as_text(value: object) -> str:
    """Return a string, or the first of a list with a letter or digit, as one line. Some sets write " | | " for none."""
    candidates = value if isinstance(value, list | tuple) else [value]
    usable = (each for each in candidates if isinstance(each, str) and any(map(str.isalnum, each)))
    return " ".join(next(usable, "").split())
