"""The types that every reader returns: episodes whose frames are not decoded yet."""

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dreamloom.config.schema import DatasetParams
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable
from dreamloom.envs.spaces import Spaces

LONGEST_SIDE = 8192
LAST_ACTIONS = "actions at or after the last frame, whose rewards are kept"

Size = tuple[int, int]


class Camera(NamedTuple):
    shape: tuple[int, int, int]  # [H, W, C], upright
    frames: Callable[[Size], Iterator[np.ndarray]]  # at the given height and width
    resizable: bool = True  # false for an environment's own observations, which must keep their shape
    digest: bytes = b""  # of its encoded frames, where the reader knows it without decoding them


@dataclass
class Steps:
    """An episode without its frames, in the data's own units. Action t leads from frame t to frame t + 1."""

    actions: dict[str, np.ndarray] = field(default_factory=dict)  # [T − 1, A] by name
    vectors: dict[str, np.ndarray] = field(default_factory=dict)  # [T, D] by field, where the format declares fields
    rewards: np.ndarray | None = None  # [T − 1]
    terminated: bool | None = False  # None if the data says only `done`, which a time limit sets too
    poses: np.ndarray | None = None  # [T, 3]: x, y and yaw
    actions_per_step: int = 1  # consecutive recorded actions that each row of `actions` joins
    state: dict[str, np.ndarray] = field(default_factory=dict)  # [T, D] by part; joined by name as the field `state`
    action_names: dict[str, list[str]] = field(default_factory=dict)  # of an action's components, if they have any
    digest: bytes = b""  # of the rows before resampling, if they were resampled


@dataclass
class Recording:
    frames: int
    cameras: dict[str, Camera]
    steps: Steps = field(default_factory=Steps)
    fps: float | None = None
    text: str = ""
    heldout: bool | None = None  # None: decided by the folder's name
    actions_are_classes: bool = False
    files: list[Path] = field(default_factory=list)  # all that it is read from
    account: Inventory = field(default_factory=Inventory)  # of their rows and columns


class Entry(NamedTuple):
    """An episode that is not read yet. `open` reads everything but its frames, or raises `Unreadable`."""

    path: Path  # its file or folder
    open: Callable[[], Recording]
    part: str = ""  # identifies it, where several episodes share the path
    files: Sequence[Path] = ()  # those known before it is opened


@dataclass
class Source:
    """One data set, in one format."""

    format: str
    entries: list[Entry]
    spaces: Spaces | None = None  # where the format declares them
    files: list[Path] = field(default_factory=list)  # those that describe the whole set
    account: Inventory = field(default_factory=Inventory)  # of what belongs to no episode


class ReaderContext(NamedTuple):
    """The user's settings for the readers, the callbacks for their problems, and what all episodes share."""

    params: DatasetParams
    warn: Callable[[str], None]
    damaged: Callable[[Unreadable], None]  # for a file that no episode needs; raises with `dataset.strict`
    action_words: dict[str, list[str]]  # of each action column of words, in the order of their classes

    def wants(self, camera: str) -> bool:
        return self.params.cameras is None or camera in self.params.cameras


def account_for_columns(account: Inventory, names: Iterable[object], used: Container[object]) -> None:
    for name in names:
        if name in used:
            account.use("columns", "episode data", name)
        else:
            account.skip("columns", "not modelled", name)


def check_size(path: Path | str, height: int, width: int) -> None:
    if max(height, width) > LONGEST_SIDE:
        raise Unreadable(path, f"its frames are {width}×{height}, and no side may pass {LONGEST_SIDE}. Scale it down")
    if min(height, width) < 1:
        raise Unreadable(path, "its frames have no size")


def camera_of(frames: np.ndarray, *more: np.ndarray) -> Camera:
    """Return a camera for frames that are arrays [T, H, W, C] already."""
    height, width, channels = frames.shape[1:]
    return Camera((height, width, channels), lambda size: itertools.chain(frames, *more), resizable=False)


def as_text(value: object) -> str:
    """Return a string, or the first of a list with a letter or digit, as one line. Some sets write " | | " for none."""
    candidates = value if isinstance(value, list | tuple) else [value]
    usable = (each for each in candidates if isinstance(each, str) and any(map(str.isalnum, each)))
    return " ".join(next(usable, "").split())
