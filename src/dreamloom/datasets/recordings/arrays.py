"""Reading an episode that a layout describes as arrays: its cameras, state, actions, rewards and ending."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dreamloom.core.errors import suggest
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, as_rows
from dreamloom.datasets.recordings import pictures
from dreamloom.datasets.recordings.align import even_times, steps_at
from dreamloom.datasets.recordings.array_files import NEVER_WRITTEN, Array
from dreamloom.datasets.recordings.recording import Camera, Entry, ReaderContext, Recording
from dreamloom.datasets.recordings.roles import role_of
from dreamloom.datasets.recordings.tables import ActionTable

WIDEST_STATE = 512  # numbers in a row of one array. Wider ones are point clouds, sounds and the like.

Arrays = dict[str, Array]


@dataclass
class Episode:
    """Where a layout keeps one episode. Row t of `columns` is the action taken at observation t, and its result.

    The observations have as many rows as the actions, or one more. Columns get their roles from their names.
    """

    name: str  # empty if the episode is the whole file
    observations: Arrays
    columns: Arrays
    next_observations: Arrays = field(default_factory=dict)  # Their last row is the final observation.
    action_keys: Sequence[str] = ()  # by default `action`, or else all columns that are named as actions
    action_name: str = "action"  # under which the column `action` or `actions` is stored
    rate: float | None = None
    text: str = ""
    heldout: bool | None = None
    discrete: bool = False  # whether integer and one-hot actions are classes
    upside_down: bool = False
    bgr_jpegs: bool = False
    nonzero: str = ""  # a part of the state that is all zeros only in rows that were never written
    file_cameras: dict[str, Callable[[np.ndarray], Camera]] = field(default_factory=dict)  # given the rows to show
    files: list[Path] = field(default_factory=list)  # of those cameras


def read_episodes(episodes: list[tuple[Path, Episode]], context: ReaderContext) -> list[Entry]:
    """Return the entries of one data set, in which each camera has one scale."""

    @functools.cache
    def levels(camera: str) -> tuple[float, float]:
        arrays = (each.observations[camera] for _, each in episodes if camera in each.observations)
        return pictures.black_and_white(array for array in arrays if array.dtype != np.uint8)

    return [
        Entry(path, functools.partial(_read, path, each, levels, context), each.name, [path, *each.files])
        for path, each in episodes
    ]


def _read(
    path: Path, episode: Episode, levels: Callable[[str], tuple[float, float]], context: ReaderContext
) -> Recording:
    table = _read_columns(path, episode, context)
    cameras, state = _sort_observations(episode, table.account, context)
    file_cameras = {name: camera for name, camera in episode.file_cameras.items() if context.wants(name)}
    if not (cameras or state or file_cameras):
        raise Unreadable(path, f"it has no usable camera or state among: {', '.join(episode.observations) or 'none'}")
    parts = {name: [episode.observations[name]] for name in cameras + state}
    following = episode.next_observations
    if all(name in following and following[name].shape == each[0].shape for name, each in parts.items()):
        parts = {name: [*each, following[name][-1:]] for name, each in parts.items()}
    lengths = {name: sum(map(len, each)) for name, each in parts.items()}
    frames = max(lengths.values(), default=table.rows + 1)
    if min(lengths.values(), default=frames) < frames or (table.rows and frames - table.rows not in (0, 1)):
        counts = ", ".join(f"{name} {count}" for name, count in (lengths | {"actions": table.rows}).items())
        raise Unreadable(path, f"its arrays have different numbers of rows: {counts}")
    rate = context.params.action_rate or episode.rate
    fps = rate and min(context.params.fps or rate, rate)
    times = even_times((frames - 0.5) / (rate or 1), fps or 1)
    if len(times) < 2:
        raise Unreadable(path, "it is too short for two frames" + (f" at {fps:g} fps" if fps else ""))
    chosen = (times * (rate or 1)).round().astype(int).clip(max=frames - 1)
    recording = Recording(len(times), {name: camera(chosen) for name, camera in file_cameras.items()}, fps=fps)
    recording.text, recording.heldout = episode.text, episode.heldout
    recording.files, recording.account = [path, *episode.files], table.account
    for name in cameras:
        own = functools.partial(levels, name)
        recording.cameras[name] = pictures.array_camera(
            parts[name], chosen, own, episode.upside_down, episode.bgr_jpegs
        )
    if table.rows:
        recording.steps = steps_at(table, np.arange(table.rows) / (rate or 1), times)
        if table.terminated is None and not context.params.done and _marks_success(table):
            recording.steps.terminated = True
        recording.actions_are_classes = episode.discrete and all(a.dtype == int for a in table.actions.values())
    for name in state:
        values = as_rows(np.concatenate([part.read() for part in parts[name]]), path, name)
        if name == episode.nonzero and values.any() and not values[-1].any():
            raise Unreadable(path, f"the last rows of '{name}' {NEVER_WRITTEN}")
        recording.steps.state[name] = values[chosen]
    return recording


def _read_columns(path: Path, episode: Episode, context: ReaderContext) -> ActionTable:
    """Read the actions, the rewards and the last two rows of the endings, and account for all columns."""
    table, columns = ActionTable(path, Inventory(), []), episode.columns
    named = [name for name in columns if role_of(name) == "action"]
    keys = episode.action_keys or [name for name in named if name.lower() in ("action", "actions")] or named
    purposes, folded = {}, {name.casefold(): name for name in columns}
    for key in keys if context.params.action_keys is None else context.params.action_keys:
        if (name := folded.get(key.casefold())) is None:
            advice = suggest(key, columns) or f" It has: {', '.join(columns)}."
            raise Unreadable(path, f"it has no column '{key}', which dataset.params.action_keys names.{advice}")
        values, purposes[name] = as_rows(columns[name].read(), path, name), "actions"
        if episode.discrete and values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
            values = values.argmax(1)[:, None]
        elif episode.discrete and columns[name].dtype.kind in "biu":
            values = values.astype(int)
        table.actions[episode.action_name if name.lower() in ("action", "actions") else name.lower()] = values
    for name in [name for name in columns if role_of(name) == "reward"][:1]:
        table.rewards, purposes[name] = as_rows(columns[name].read(), path, name).ravel(), "rewards"
    lengths = {len(columns[name]) for name in purposes} | ({len(table.rewards)} if table.rewards is not None else set())
    if len(lengths) > 1:
        raise Unreadable(
            path, f"its columns {', '.join(purposes)} must have equally many rows, with one reward in each"
        )
    for name in sorted(columns, key=lambda name: name != "discount"):  # A flag `terminated` overrides a discount of 0.
        role = "terminated" if name == "discount" else role_of(name)
        if role in ("terminated", "truncated", "done") and len(columns[name]):
            flags, purposes[name] = as_rows(columns[name][-2:].read(), path, name)[:, 0] != 0, "ends"
            table.ends[role] = ~flags if name == "discount" else flags
        count = table.account.use if name in purposes else table.account.skip
        count("columns", purposes.get(name, "not modelled"), name)
    return table


def _marks_success(table: ActionTable) -> bool:
    """Return whether `done` cannot be a time limit's: it is held for two rows, or comes with the only reward."""
    rewards = np.zeros(1) if table.rewards is None else table.rewards
    return bool(table.ends["done"].sum() > 1 or (rewards[-1] > 0 and not rewards[:-1].any()))


def _sort_observations(episode: Episode, account: Inventory, context: ReaderContext) -> tuple[list[str], list[str]]:
    """Return the names of the cameras and of the parts of the state, and account for all observations."""
    used: dict[str, list[str]] = {"cameras": [], "state": []}
    for name, array in sorted(episode.observations.items()):
        width, is_chosen = math.prod(array.shape[1:]), name in (context.params.cameras or ())
        is_picture = pictures.is_picture(array)
        if pictures.is_depth_or_labels(name) if is_picture else array.shape[2:] and "depth" in name.lower():
            reason = "depth or segmentation"
            context.warn(f"'{name}' is left out, since depth and segmentation are not cameras.")
        elif is_picture and (is_chosen or not pictures.may_be_depth(name, array)):
            reason = "cameras" if context.wants(name) else "not in dataset.params.cameras"
        elif not len(array) or not width or array.dtype.kind not in "biuf":
            reason = "empty or not numbers"
        elif role_of(name) in ("time", "frame", "counter", "next_state"):
            reason = "counters and other bookkeeping"
        else:
            reason = "state" if width <= WIDEST_STATE else f"more than {WIDEST_STATE} numbers in a row"
            if is_picture and width > WIDEST_STATE:
                context.warn(f"'{name}' may be depth, and is left out. If it is a camera, set dataset.params.cameras.")
        (account.use if reason in used else account.skip)("columns", reason, name)
        used.get(reason, []).append(name)
    return used["cameras"], used["state"]
