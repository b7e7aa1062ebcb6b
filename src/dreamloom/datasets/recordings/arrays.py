"""Reading an episode that a layout describes as arrays: its cameras, state, actions, rewards and ending."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dreamloom.datasets.files import Unreadable, as_rows
from dreamloom.datasets.recordings import cameras
from dreamloom.datasets.recordings.action_tables import ACTION, ActionTable, from_columns
from dreamloom.datasets.recordings.align import from_rows
from dreamloom.datasets.recordings.array_files import FILL_ADVICE, HDF5_SUFFIXES, UNWRITTEN, Array
from dreamloom.datasets.recordings.columns import STEP_ROLES, Columns, role_of
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording
from dreamloom.datasets.tables import Table

WIDEST_STATE = 512  # numbers in a row of one array. Wider ones are point clouds, sounds and the like.

Arrays = dict[str, Array]
FileCamera = Callable[[np.ndarray, ReaderContext], cameras.Camera]  # given the rows to show


@dataclass
class Episode:
    """Where a layout keeps one episode. Row t of `columns` is the action taken at observation t, and its result.

    The observations have as many rows as the actions, or one more. Columns get their roles from their names.
    """

    name: str  # empty if the episode is the whole file
    observations: Arrays
    columns: Arrays
    next_observations: Arrays = field(default_factory=dict)  # Their last row is the final observation.
    file_cameras: dict[str, FileCamera] = field(default_factory=dict)
    action_keys: Sequence[str] = ()  # by default `action`, or else all columns that are named as actions
    action_name: str = ACTION  # under which the column `action` or `actions` is stored
    rate: float | None = None
    text: str = ""
    heldout: bool = False
    discrete: bool = False  # whether integer and one-hot actions are classes
    upside_down: bool = False
    bgr_jpegs: bool = False


def read_episodes(episodes: list[tuple[Path, Episode]]) -> list[Entry]:
    """Return the entries of one data set, in which each camera has one scale."""

    @functools.cache
    def levels(camera: str) -> tuple[float, float]:
        arrays = (each.observations[camera] for _, each in episodes if camera in each.observations)
        return cameras.black_and_white(array for array in arrays if array.dtype != np.uint8)

    return [Entry(path, functools.partial(_read, path, each, levels), each.name) for path, each in episodes]


def _read(
    path: Path, episode: Episode, levels: Callable[[str], tuple[float, float]], context: ReaderContext
) -> Recording:
    context.files.update(array.path for array in (episode.observations | episode.columns).values())
    columns = Columns(Table(path), {name: each for name, each in episode.columns.items() if each.shape}, Array.read)
    table = from_columns(columns, context, {*STEP_ROLES} - {"success"}, episode.action_keys)
    are_classes = episode.discrete and _as_classes(table, episode.columns)
    table.actions = {episode.action_name if name == ACTION else name: each for name, each in table.actions.items()}
    pictures, state = _sort_observations(episode, context)
    file_cameras = {name: camera for name, camera in episode.file_cameras.items() if context.wants(name)}
    if not (pictures or state or file_cameras):
        raise Unreadable(path, f"it has no usable camera or state among: {', '.join(episode.observations) or 'none'}")
    if path.suffix.lower() in HDF5_SUFFIXES and not context.params.fill_missing_chunks:
        _check_written(episode, pictures, state, table)
    parts, following = {name: [episode.observations[name]] for name in pictures + state}, episode.next_observations
    if all(name in following and following[name].shape == each[0].shape for name, each in parts.items()):
        parts = {name: [*each, following[name][-1:]] for name, each in parts.items()}
    table.state = {name: as_rows(np.concatenate(list(map(Array.read, parts[name]))), path, name) for name in state}
    lengths = {name: sum(map(len, each)) for name, each in parts.items()}
    if len(set(lengths.values())) > 1:
        raise Unreadable(path, f"its observations have different numbers of rows: {lengths}")
    frames = max(lengths.values(), default=table.rows + 1)
    recording, chosen = from_rows(table, frames, context.params.action_rate or episode.rate, context)
    recording.text, recording.heldout, recording.actions_are_classes = episode.text, episode.heldout, are_classes
    recording.cameras = {name: camera(chosen, context) for name, camera in file_cameras.items()}
    for name in pictures:
        own = functools.partial(levels, name)
        recording.cameras[name] = cameras.array_camera(parts[name], chosen, own, episode.upside_down, episode.bgr_jpegs)
    if recording.terminated is None and not context.params.done and _marks_success(table):
        recording.terminated = True
    return recording


def _check_written(episode: Episode, pictures: list[str], state: list[str], table: ActionTable) -> None:
    """Refuse an episode that turns to zeros, since HDF5 does not record which rows of a chunk were written.

    Only a camera, the joint positions, or the whole state together with the actions are evidence of that.
    """
    zeros = [name for name in pictures + state if episode.observations[name].ends_in_zeros()]
    is_whole = set(state) <= set(zeros) and not any(values[-2:].any() for values in table.actions.values())
    for name in zeros:
        if is_whole or name in (*pictures, "qpos"):
            raise Unreadable(table.path, f"the last rows of '{name}' {UNWRITTEN}. {FILL_ADVICE}")


def _as_classes(table: ActionTable, columns: Arrays) -> bool:
    """Turn a one-hot action into its index, and return whether the actions are classes."""
    values = table.actions.get(ACTION, np.zeros((1, 1)))
    if values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        table.actions[ACTION] = values.argmax(1)[:, None]
        return True
    return all(array.dtype.kind in "biu" for name, array in columns.items() if role_of(name) == "action")


def _marks_success(table: ActionTable) -> bool:
    """Return whether `done` cannot be a time limit's: it is held for two rows, or comes with the only reward."""
    rewards = np.zeros(1) if table.rewards is None else table.rewards
    return bool(table.ends["done"][-2:].sum() > 1 or (rewards[-1] > 0 and not rewards[:-1].any()))


def _sort_observations(episode: Episode, context: ReaderContext) -> tuple[list[str], list[str]]:
    """Return the names of the cameras and of the parts of the state, and account for all observations."""
    used: dict[str, list[str]] = {"cameras": [], "state": []}
    for name, array in sorted(episode.observations.items()):
        width, is_picture = math.prod(array.shape[1:]), cameras.is_picture(array)
        if cameras.is_depth_or_labels(name) if is_picture else array.shape[2:] and "depth" in name.lower():
            context.leave_out_depth(name)
            continue
        if is_picture and (name in (context.params.cameras or ()) or not cameras.may_be_depth(name, array)):
            reason = "cameras" if context.wants(name) else "not in dataset.params.cameras"
        elif not len(array) or not width or array.dtype.kind not in "biuf":
            reason = "empty or not numbers"
        elif role_of(name) in ("time", "frame", "counter", "first", "next_state"):
            reason = "counters and other bookkeeping"
        else:
            reason = "state" if width <= WIDEST_STATE else f"more than {WIDEST_STATE} numbers in a row"
            if is_picture and width > WIDEST_STATE:
                context.warn(f"'{name}' may be depth, and is left out. If it is a camera, set dataset.params.cameras.")
        (context.account.use if reason in used else context.account.skip)("columns", reason, name)
        used.get(reason, []).append(name)
    return used["cameras"], used["state"]
