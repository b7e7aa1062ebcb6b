"""Action tables: choosing the actions, rewards, times and states among a file's columns."""

import dataclasses
import itertools
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError, suggest
from dreamloom.datasets import tables
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, as_unreadable, check_bytes, read_json, read_json_lines
from dreamloom.datasets.recordings.cells import Cells
from dreamloom.datasets.recordings.recording import ReaderContext, as_text
from dreamloom.datasets.recordings.roles import names_keys, names_notes, role_of, time_unit

SUFFIXES = (*tables.SUFFIXES, *tables.OTHER_WORKBOOKS, ".npz", ".npy")
UNNAMED = "action"
END_ROLES = ("terminated", "truncated", "done", "success")
_USUAL_NAMES = ("action", "actions", "reward", "time", "timestamp", "frame", "key", "keys", "button", "buttons")


@dataclass
class ActionTable:
    """Rows at any rate. An action applies from its row's time on, and the row's reward results from that action."""

    path: Path
    account: Inventory
    gaps: list[str]  # the empty lines between its rows
    actions: dict[str, np.ndarray] = field(default_factory=dict)  # [R, A] by name
    state: dict[str, np.ndarray] = field(default_factory=dict)  # [R, D] by part
    rewards: np.ndarray | None = None
    ends: dict[str, np.ndarray] = field(default_factory=dict)  # bool [R] by role
    times: np.ndarray | None = None
    time_unit: float | None = None  # in seconds; None if the table does not give it
    frames: np.ndarray | None = None  # the video frame of each row
    rate: float | None = None
    starts: set[int] = field(default_factory=set)  # the rows that begin another episode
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
    """Arrays and JSON may hold columns of different lengths and single values, so they are not read as rows."""
    suffix = path.suffix.lower()
    if suffix in (".npz", ".npy"):
        return from_columns(_read_arrays(path), tables.Table(path), context)
    if suffix in (".json", ".jsonl", ".ndjson"):
        value = read_json_lines(path) if tables.holds_json_lines(path) else read_json(path)
        return from_columns(_columns_of(value), tables.Table(path), context)
    source = tables.read_table(path, (*_USUAL_NAMES, *(context.params.action_keys or ())), numeric=True)
    if not source.rows:
        raise Unreadable(path, "it has no row of numbers")
    return from_columns(_columns_of(source.rows), source, context)


def from_columns(columns: Mapping[str, Any], source: tables.Table, context: ReaderContext) -> ActionTable:
    """Assign the columns to roles by name, and account for each."""
    return _Columns(columns, source, context).table


class _Columns:
    def __init__(self, columns: Mapping[str, Any], source: tables.Table, context: ReaderContext) -> None:
        names = [name for name in columns if role_of(name) != "counter"]
        if names and all(map(str.isdecimal, names)) and not (source.has_header and context.params.action_keys):
            columns = {UNNAMED: np.hstack(list(map(Cells(columns, source).numbers, names)))}  # They have no names.
        self.columns, self.cells, self.context = columns, Cells(columns, source), context
        self.table = table = ActionTable(source.path, source.account, source.gaps)
        self.kinds = {name: self.cells.kind(name) for name in columns}
        self.unused = dict.fromkeys(columns, "")  # with the reason, if there is a particular one
        self._read_actions()
        self._read_states()
        self._read_times()
        self._read_ends()
        self._read_text()
        table.rewards, table.frames = self._scalars("reward", "rewards"), self._scalars("frame", "frame numbers")
        for name, reason in self.unused.items():
            table.account.skip("columns", reason or self._why_unused(name), name)
        aligned = [*table.actions.values(), table.rewards, table.frames, table.times]
        lengths = {len(column) for column in aligned if column is not None}
        if max(lengths, default=0) - min(lengths, default=0) > 1 or len(set(map(len, table.actions.values()))) > 1:
            raise Unreadable(table.path, f"its columns have different lengths: {', '.join(map(str, sorted(lengths)))}")

    def _with_role(self, role: str | None) -> list[str]:
        filled = (name for name in self.unused if self.kinds[name] not in ("empty", "single values"))
        return [name for name in filled if role_of(name) == role]

    def _use(self, name: str, purpose: str) -> str:
        self.unused.pop(name, None)
        self.table.account.use("columns", purpose, name)
        return name

    def _scalars(self, role: str, purpose: str) -> np.ndarray | None:
        names = self._with_role(role)
        return self.cells.scalars(self._use(names[0], purpose)) if names else None

    def _why_unused(self, name: str) -> str:
        if self.kinds[name] in ("empty", "single values"):
            return self.kinds[name]
        if role_of(name) in ("action", None):
            return "not chosen as actions" if self.kinds[name] == "numbers" else "text"
        return "counters and other bookkeeping" if role_of(name) == "counter" else "redundant"

    def _read_actions(self) -> None:
        for name in self._action_names():
            key = UNNAMED if name.lower() in ("action", "actions") else name.lower()
            if key in self.table.actions:
                raise Unreadable(self.table.path, f"it has two columns named '{key}'")
            if self.kinds[name] == "words":
                self.table.actions[key] = self.cells.classes(name, self.context.action_words.setdefault(key, []))
            else:
                self.table.actions[key] = self.cells.numbers(name)
            self._use(name, "actions")

    def _action_names(self) -> list[str]:
        """Return `action_keys`, or else `action`, or else `action_*`, or else the columns named as keys."""
        if (keys := self.context.params.action_keys) is not None:
            header = tables.Table(self.table.path, list(self.columns))
            for key in keys:
                if header.find([key]) is None:
                    advice = suggest(key, self.columns) or f" It has: {', '.join(self.columns)}."
                    problem = f"it has no column '{key}', which dataset.params.action_keys names"
                    raise Unreadable(self.table.path, f"{problem}.{advice}")
            return [header.find([key]) or key for key in keys]
        blank = [name for name, kind in self.kinds.items() if kind == "empty" and len(self.columns[name])]
        for name in [name for name in blank if role_of(name) in ("reward", "state", *END_ROLES)]:
            self.context.warn(f"The column '{name}' is left out where it is empty.")
        named = self._with_role("action") + [name for name in blank if role_of(name) == "action"]
        if named := [name for name in named if name.lower() in ("action", "actions")] or named:
            return named
        others = [name for name in self._with_role(None) if self.kinds[name] != "text" and not names_notes(name)]
        if all(names_keys(name, self.kinds[name] == "numbers") for name in others):
            return others
        problem = f"{self.table.path} has no column named 'action' or 'action_*', and any of these may be one"
        advice = "Choose with dataset.params.action_keys=[NAME,…], where [] means none, or rename them"
        raise UserError(f"{problem}: {', '.join(others[:50])}. {advice}.")

    def _read_states(self) -> None:
        """Read the states. Parts such as `state.joints` are left out if there is a whole `state`."""
        names = self._with_role("state")
        states = {name: self.cells.numbers(name) for name in names if self.kinds[name] == "numbers"}
        for name, values in list(states.items()):
            whole = states.get(re.sub(r"(?<=state)(\..+|_?\d+)$", "", name, flags=re.IGNORECASE), values)
            if whole is not values:
                del states[name]
                self.unused[name] = "parts of the state"
                if not {each.tobytes() for each in values.T} <= {each.tobytes() for each in whole.T}:
                    self.context.warn(f"The column '{name}' is left out as a part of the state, but its values differ.")
        for name, values in states.items():
            is_only_whole = len(states) == 1 and re.fullmatch(r"(?i)(observation.)?states?|obs(ervations?)?", name)
            self.table.state["state" if is_only_whole else name.lower()] = values
            self._use(name, "state")

    def _read_times(self) -> None:
        table = self.table
        for name in [name for name in self.unused if role_of(name) == "rate"][:1]:
            value = self.columns[name]
            rates = set(self.cells.scalars(name)) if self.kinds[name] == "numbers" else [value]
            if len(rates) == 1 and isinstance(rate := next(iter(rates)), int | float) and 0 < rate < 1e9:
                table.rate = float(rate)
                self._use(name, "rate")
        if not (names := self._with_role("time")):
            return
        table.times, table.time_unit = self.cells.clock_seconds(self._use(names[0], "times")), 1.0
        if table.times is None:
            table.times, table.time_unit = self.cells.scalars(names[0]), time_unit(names[0])
        if table.time_unit == 1 and names[1:] and time_unit(names[1]) == 1e-9 and not (table.times % 1).any():
            fractions = self.cells.scalars(names[1]) * 1e-9  # ROS splits a time into sec and nanosec.
            if fractions.shape == table.times.shape and fractions.max() < 1:
                table.times = table.times + fractions
                self._use(names[1], "times")

    def _read_ends(self) -> None:
        for role in END_ROLES:
            if (flags := self._scalars(role, "ends")) is not None:
                self.table.ends[role] = flags != 0
                if role != "success":
                    self.table.starts.update(np.flatnonzero((flags[:-1] != 0) & (flags[1:] == 0)) + 1)
        for name in self._with_role("episode")[:1]:
            labels = np.array(list(map(str, self.columns[self._use(name, "ends")])))
            self.table.starts.update(np.flatnonzero((labels[1:] != labels[:-1]) & (labels[1:] != "")) + 1)

    def _read_text(self) -> None:
        for name in [name for name in self.unused if role_of(name) == "text"]:
            if not self.table.text and (text := as_text(self.columns[name])):
                self.table.text = text
                self._use(name, "text, from its first row")


def _columns_of(value: Any) -> dict[str, Any]:
    """Return the columns of a JSON list of rows or objects, or an object of columns. Nested names join with dots."""
    if isinstance(value, dict):
        columns = _flatten(tables.from_pandas(value))
        records = [each for each in columns.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        for name, each in list(columns.items()):
            if any(each is record for record in records) and (role_of(name) == "action" or len(records) == 1):
                columns |= _columns_of(columns.pop(name))
        return columns
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        rows = list(map(_flatten, value))
        return {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}
    return {UNNAMED: value}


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
            arrays = {UNNAMED: np.load(path, allow_pickle=False)}
        else:
            with zipfile.ZipFile(path) as archive:
                check_bytes(path, sum(member.file_size for member in archive.infolist()))
            with np.load(path, allow_pickle=False) as file:
                arrays = {UNNAMED if name == "arr_0" else name: np.asarray(file[name]) for name in file.files}
    return {name: array if array.ndim and array.dtype.kind != "U" else array.tolist() for name, array in arrays.items()}
