"""Action tables: choosing the actions, rewards, times and states among a file's columns."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError, suggest
from dreamloom.datasets import tables
from dreamloom.datasets.files import Unreadable, as_unreadable, check_bytes
from dreamloom.datasets.recordings.columns import END_ROLES, Columns, names_keys, role_of, time_unit
from dreamloom.datasets.recordings.recording import ReaderContext, as_text

SUFFIXES = (*tables.SUFFIXES, *tables.OTHER_WORKBOOKS, ".npz", ".npy")
ACTION = "action"
_USUAL_NAMES = ("action", "actions", "reward", "time", "timestamp", "frame", "key", "keys", "button", "buttons")


@dataclass
class ActionTable:
    """Rows at any rate. An action applies from its row's time on, and the row's reward results from that action."""

    path: Path
    actions: dict[str, np.ndarray] = field(default_factory=dict)  # [R, A] by name
    state: dict[str, np.ndarray] = field(default_factory=dict)  # [R, D] by part
    rewards: np.ndarray | None = None
    ends: dict[str, np.ndarray] = field(default_factory=dict)  # bool [R] by role
    times: np.ndarray | None = None
    time_unit: float | None = None  # in seconds; None if the table does not give it
    frames: np.ndarray | None = None  # the video frame of each row
    rate: float | None = None
    starts: set[int] = field(default_factory=set)  # the rows that begin another episode
    gaps: Sequence[str] = ()  # the empty lines between its rows
    text: str = ""

    @property
    def rows(self) -> int:
        columns = [*self.actions.values(), *([] if self.rewards is None else [self.rewards]), *self.state.values()]
        return len(columns[0]) if columns else 0

    @property
    def terminated(self) -> bool | None:
        """Whether the last row reaches a terminal state. None if only `done` says so, which a time limit sets too."""
        last = {role: bool(flags[-1]) for role, flags in self.ends.items()}
        if "terminated" in last or not last.get("done"):
            return last.get("terminated", False)
        return not last["truncated"] if "truncated" in last else last.get("success") or None

    @property
    def episodes(self) -> list[slice]:
        starts = sorted(row for row in self.starts if row < self.rows)
        return list(itertools.starmap(slice, itertools.pairwise([0, *starts, self.rows])))

    def select(self, rows: slice) -> "ActionTable":
        """Return the actions, rewards and ends of one of `episodes`."""
        rows = slice(rows.start, None) if rows.stop == self.rows else rows  # Some columns may have one more row.
        actions, ends = ({name: each[rows] for name, each in columns.items()} for columns in (self.actions, self.ends))
        rewards = None if self.rewards is None else self.rewards[rows]
        return dataclasses.replace(self, actions=actions, ends=ends, rewards=rewards)


def read_actions(path: Path, context: ReaderContext) -> ActionTable:
    """Read the table of a video. Arrays and JSON may hold columns of different lengths, so they are not rows."""
    source, suffix, keys = tables.Table(path), path.suffix.lower(), context.params.action_keys
    context.files.add(path)
    if suffix in (".npz", ".npy"):
        values = _read_arrays(path)
    elif suffix in tables.JSON_SUFFIXES:
        values = _columns_of(tables.read_json_or_lines(path)[0])
    else:
        source = tables.read_table(path, (*_USUAL_NAMES, *(keys or ())), numeric=True)
        if not source.rows:
            raise Unreadable(path, "it has no row of numbers")
        values = _columns_of(source.rows)
    context.account.merge(source.account)
    columns, names = Columns(source, values), [name for name in values if role_of(name) != "counter"]
    if names and all(map(str.isdecimal, names)) and not (source.has_header and keys):  # They have no names.
        columns = Columns(source, {ACTION: np.hstack(list(map(columns.numbers, names)))})
    return from_columns(columns, context)


def from_columns(
    columns: Columns, context: ReaderContext, roles: Container[str | None] | None = None, keys: Sequence[str] = ()
) -> ActionTable:
    """Read the columns that have one of `roles`, or else all, and account for each. `keys` are the usual actions."""
    table = ActionTable(columns.source.path, gaps=columns.source.gaps)
    chosen = (keys or None) if context.params.action_keys is None else context.params.action_keys
    kinds = {name: columns.kind(name) for name in columns.names if roles is None or role_of(name) in roles}
    purposes = dict.fromkeys(_action_names(columns, kinds, chosen), "actions")

    def take(role: str, purpose: str, count: int | None = 1) -> list[str]:
        """Return the first columns of a role that have rows and no other use yet."""
        names = [name for name in kinds if role_of(name) == role and name not in purposes]
        for name in [name for name in names if kinds[name] == "empty" and len(columns.cells(name))]:
            context.warn(f"The column '{name}' is left out where it is empty.")
        names = [name for name in names if kinds[name] not in ("empty", "single values")][:count]
        purposes.update(dict.fromkeys(names, purpose))
        return names

    for name in purposes:
        _add_action(table, columns, name, context)
    states = {name: columns.numbers(name) for name in take("state", "state", None) if kinds[name] == "numbers"}
    table.state = _whole_states(states, context)
    table.times, table.time_unit = _times(columns, take("time", "times", 2))
    table.rewards = next(map(columns.scalars, take("reward", "rewards")), None)
    table.frames = next(map(columns.scalars, take("frame", "frame numbers")), None)
    table.ends = {role: columns.scalars(name) != 0 for role in END_ROLES for name in take(role, "ends")}
    for flags in (flags for role, flags in table.ends.items() if role != "success"):
        table.starts.update(np.flatnonzero(flags[:-1] & ~flags[1:]) + 1)
    for name in take("first", "ends"):
        table.starts.update(np.flatnonzero(columns.scalars(name)[1:]) + 1)
    for name in take("episode", "ends"):
        labels = np.array(list(map(str, columns.cells(name))))
        table.starts.update(np.flatnonzero((labels[1:] != labels[:-1]) & (labels[1:] != "")) + 1)
    for name in [name for name in kinds if name not in purposes]:  # These may be a single value.
        if role_of(name) == "text" and not table.text and (text := as_text(columns.cells(name))):
            table.text, purposes[name] = text, "text, from its first row"
        elif role_of(name) == "rate" and not table.rate:
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                (rate,) = set(columns.scalars(name)) if kinds[name] == "numbers" else [float(columns.cells(name))]
                table.rate, purposes[name] = float(rate) if 0 < rate < 1e9 else None, "rate"
    for name in columns.names:
        if name in purposes:
            context.account.use("columns", purposes[name], name)
        else:
            may_be_action = kinds.get(name) == "numbers" and role_of(name) in ("action", None)
            context.account.skip("columns", "not chosen as actions" if may_be_action else "not modelled", name)
    aligned = [*table.actions.values(), table.rewards, table.frames, table.times]
    lengths = {len(column) for column in aligned if column is not None}
    if max(lengths, default=0) - min(lengths, default=0) > 1 or len(set(map(len, table.actions.values()))) > 1:
        raise Unreadable(table.path, f"its columns have different lengths: {', '.join(map(str, sorted(lengths)))}")
    return table


def _action_names(columns: Columns, kinds: dict[str, str], keys: Sequence[str] | None) -> list[str]:
    """Return the columns `keys`, or else `action`, or else `action_*`, or else those named as keys and buttons."""
    path, header = columns.source.path, tables.Table(columns.source.path, columns.names)
    for key in [key for key in keys or () if header.find([key]) is None]:
        advice = suggest(key, columns.names) or f" It has: {', '.join(columns.names)}."
        raise Unreadable(path, f"it has no column '{key}', which dataset.params.action_keys names.{advice}")
    if keys is not None:
        return [header.find([key]) or key for key in keys]
    with_rows = [name for name in kinds if kinds[name] != "single values" and len(columns.cells(name))]
    if named := [name for name in with_rows if role_of(name) == "action"]:
        return [name for name in named if name.lower() in ("action", "actions")] or named
    others = [name for name in with_rows if role_of(name) is None and kinds[name] in ("numbers", "words")]
    if all(names_keys(name, kinds[name] == "numbers") for name in others):
        return others
    problem = f"{path} has no column named 'action' or 'action_*', and any of these may be one"
    advice = "Choose with dataset.params.action_keys=[NAME,…], where [] means none, or rename them"
    raise UserError(f"{problem}: {', '.join(others[:50])}. {advice}.")


def _add_action(table: ActionTable, columns: Columns, name: str, context: ReaderContext) -> None:
    key, has_words = ACTION if name.lower() == "actions" else name.lower(), columns.kind(name) == "words"
    if key in table.actions:
        raise Unreadable(table.path, f"it has two columns named '{key}'")
    known = context.action_words.get(key)
    words = known or []
    table.actions[key] = columns.classes(name, words) if has_words else columns.numbers(name)
    if table.actions[key].shape[1] == 1:
        if known is not None and has_words != bool(known):  # The words' numbers would pass for the other ones.
            problem = f"The action '{key}' has words in some episodes and numbers in others, such as {table.path}"
            raise UserError(f"{problem}. Write it in one way, or give it two names.")
        context.action_words[key] = words


def _whole_states(states: dict[str, np.ndarray], context: ReaderContext) -> dict[str, np.ndarray]:
    """Return the parts of the state. Those such as `state.joints` are left out if there is a whole `state`."""
    kept = {}
    for name, values in states.items():
        whole = states.get(re.sub(r"(?<=state)(\..+|_?\d+)$", "", name, flags=re.IGNORECASE), values)
        if whole is values:
            kept[name.lower()] = values
        elif not {each.tobytes() for each in values.T} <= {each.tobytes() for each in whole.T}:
            context.warn(f"The column '{name}' is left out as a part of the state, but its values differ.")
    if len(kept) == 1 and re.fullmatch(r"(observation.)?states?|obs(ervations?)?", name := next(iter(kept))):
        return {"state": kept[name]}
    return kept


def _times(columns: Columns, names: list[str]) -> tuple[np.ndarray | None, float | None]:
    """Return the times in the first column, and their unit in seconds if it is known."""
    if not names:
        return None, None
    if (seconds := columns.clock_seconds(names[0])) is not None:
        return seconds, 1.0
    times, units = columns.scalars(names[0]), list(map(time_unit, names))
    if units == [1, 1e-9] and not (times % 1).any():  # ROS splits a time into sec and nanosec.
        fractions = columns.scalars(names[1]) * 1e-9
        times = times + fractions if fractions.shape == times.shape and fractions.max() < 1 else times
    return times, units[0]


def _columns_of(value: Any) -> dict[str, Any]:
    """Return the columns of a JSON list of rows or objects, or an object of columns. Nested names join with dots."""
    if isinstance(value, dict):
        columns = _flatten(tables.from_pandas(value))
        records = [name for name, each in columns.items() if tables.is_records(each)]
        for name in records:
            if role_of(name) == "action" or len(records) == 1:
                columns |= _columns_of(columns.pop(name))
        return columns
    if tables.is_records(value):
        rows = list(map(_flatten, value))
        return {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}
    return {ACTION: value}


def _flatten(value: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, each in value.items():
        if isinstance(each, dict):
            flat |= {f"{name}.{key}": leaf for key, leaf in _flatten(each).items()}
        else:
            flat[name] = each
    return flat


def _read_arrays(path: Path) -> dict[str, Any]:
    with as_unreadable(path, Exception):  # NumPy passes on the errors of zipfile, zlib and Python's own parser.
        check_bytes(path, path.stat().st_size)
        if path.suffix.lower() == ".npy":
            arrays = {ACTION: np.load(path, allow_pickle=False)}
        else:
            with np.load(path, allow_pickle=False) as file:
                check_bytes(path, sum(member.file_size for member in file.zip.infolist()))
                arrays = {ACTION if name == "arr_0" else name: np.asarray(file[name]) for name in file.files}
    return {name: array if array.ndim and array.dtype.kind != "U" else array.tolist() for name, array in arrays.items()}
