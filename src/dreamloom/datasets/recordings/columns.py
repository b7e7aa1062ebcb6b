"""The columns of a recording: their roles, by the names that docs/recordings.md lists, and their cells as numbers."""

import contextlib
import functools
import re
import unicodedata
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, time, timedelta
from typing import Any

import numpy as np

from dreamloom.datasets.files import Unreadable, as_rows, parse_json
from dreamloom.datasets.tables import MISSING, NUMBER, Table

MAX_CLASSES = 32
END_ROLES = ("terminated", "truncated", "done", "success")
STEP_ROLES = ("action", "reward", *END_ROLES)
_TIME_UNITS = {
    1.0: r"s|secs?|seconds",
    1e-3: r"ms|msecs?|millis|millisec(ond)?s?",
    1e-6: r"us|usecs?|micros|microsec(ond)?s?",
    1e-9: r"ns|nsecs?|nanos|nanosec(ond)?s?",
}
_UNIT = "|".join(_TIME_UNITS.values())
_CLOCK = r"(wall|unix|epoch|ros|elapsed|capture|frame|video|sim|system|host|header|utc|relative|abs|rel)_"
_TIME = rf"({_CLOCK})*(t|ts|pts|times?|stamp|date_?time|elapsed|clock)|(\w+_)?time_?stamps?"
_ROLES = {
    "time": rf"({_TIME})(_(utc|unix|iso|in))*(_?({_UNIT}))?|(?!s$)({_UNIT})",
    "frame": r"frames?(_(id|idx|index|no|nr|num|number))?",
    "reward": r"(next_)?rew(ard)?s?",
    "terminated": r"(next_|is_)?(terminated|terminals?|terminations?)",
    "truncated": r"(\w+_)?(trunc|truncated|truncations?|timeouts?)",
    "done": r"(next_|is_)?dones?",
    "success": r"(next_|is_)?success",
    "first": r"is_first",
    "episode": r"episode(_(id|idx|index))?",
    "counter": r"|index|idx|id|row|no|nr|(time_?)?steps?(_(id|idx|index))?|unnamed_0"
    r"|index_level_0|is_last|discount|date|dt|duration(_\w+)?|(\w+_)?time(_\w+)?|(is_)?key_?frame"
    r"|actions?_((log_?)?probs?|logits?|masks?|is_pad)",
    "state": r"(observation_)?(environment_)?states?(_.*|\d+)?|obs(ervations?)?(_?\d+)?",
    "next_state": r"next_(states?|obs(ervations?)?)(_.*|\d+)?",  # As an action, it would leak the future.
    "action": r"act(ion)?s?(_.*|\d+)?",
    "rate": r"fps|hz|rate|freq(uency)?",
    "text": r"texts?|instructions?|tasks?|captions?|prompts?|descriptions?|language_instruction|task_description",
    "note": r"(\w+_)?(notes?|comments?|remarks?|names?|labels?|files?|filename|paths?|images?|videos?|url)"
    r"|tags|keywords|categories|resolution|size|shape|dimensions|b?box",
}
_KEYS = r"(\w+_)?(keys?|buttons?|commands?|cmd|moves?|directions?|controls?|inputs?|pressed)(_\w+)?"
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "on": 1.0, "off": 0.0}
_CLOCK_TIME = re.compile(r"(?:.*\s)?(?:(\d{1,4}):)?(\d{1,4}):(\d\d(?:[.,]\d+)?)")
_STARTS_AS_NUMBER = re.compile(r"[-+−$€£(\[]?\s*[-.,]?\d")
_FILE_OR_DATE = re.compile(r".*\w\.[a-z][a-z0-9]{1,3}|\d{1,4}([-/.])\d\d?\1\d{1,4}\b.*|.*\d:\d\d.*", re.IGNORECASE)


@functools.lru_cache(4096)
def role_of(name: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, _words(name))), None)


def time_unit(name: str) -> float | None:
    """Return the seconds in one unit of a time column, if its name gives the unit."""
    last = _words(name).rpartition("_")[2]
    return next((unit for unit, pattern in _TIME_UNITS.items() if re.fullmatch(pattern, last)), None)


def names_keys(name: str, numeric: bool) -> bool:
    """Return whether a column is named as a key or a button. One of words may also be named as a command or a move."""
    return bool(re.fullmatch(r"(\w+_)?(keys?|buttons?)(_\w+)?" if numeric else _KEYS, _words(name)))


def _words(name: str) -> str:
    """Return "time_ms" for "Time (ms)" or "timeMs"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub("[µμ]", "u", name[:100]))
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


class Columns:
    """Converts the columns of one table, naming any cell that does not fit. `load` reads a column when it is needed."""

    def __init__(self, source: Table, columns: Mapping[str, Any], load: Callable[[Any], Any] = lambda x: x) -> None:
        self.source, self.names = source, list(columns)
        self.cells = functools.cache(lambda name: load(columns[name]))
        self._marks: dict[str, str] = {}  # where each decimal mark first occurs

    def kind(self, name: str) -> str:
        """Return "numbers" if any cell is one, and otherwise "words", "text", "empty" or "single values"."""
        values = self.cells(name)
        if not isinstance(values, list | np.ndarray):
            return "single values"
        if isinstance(values, np.ndarray):
            return "empty" if not values.size else "numbers" if values.dtype.kind in "biuf" else "text"
        filled = [cell for cell in values if not (cell is None or (isinstance(cell, str) and MISSING.fullmatch(cell)))]
        if not filled:
            return "empty"
        if not all(isinstance(cell, str) for cell in filled):
            return "numbers" if any(map(_is_numeric, filled)) else "text"
        if all(cell.lower() in _TRUTH for cell in filled):
            return "numbers"
        if any(_STARTS_AS_NUMBER.match(cell) and not _FILE_OR_DATE.fullmatch(cell) for cell in filled):
            return "numbers"
        return "text" if any(_FILE_OR_DATE.fullmatch(cell) or len(cell.split()) > 3 for cell in filled) else "words"

    def numbers(self, name: str) -> np.ndarray:
        """Return float64 [R, D]."""
        values = self.cells(name)
        if isinstance(values, list) and any(isinstance(cell, str) for cell in values):
            self._check_thousands(name)
            values = [self._number(name, row) if isinstance(cell, str) else cell for row, cell in enumerate(values)]
        return as_rows(values, self.source.path, name)

    def scalars(self, name: str) -> np.ndarray:
        """Return float64 [R]."""
        rows = self.numbers(name)
        if rows.shape[1] != 1:
            raise Unreadable(self.source.path, f"'{name}' must have one number in each row, and has {rows.shape[1]}")
        return rows[:, 0]

    def clock_seconds(self, name: str) -> np.ndarray | None:
        """Return the seconds of a column of dates or times such as 00:01.5, or None if it has other values."""
        values = self.cells(name)
        if not (isinstance(values[0], datetime | time | timedelta) or re.search(r"\d:\d", str(values[0]))):
            return None
        seconds = [_seconds(str(cell)) for cell in values]
        if None in seconds:
            raise self._bad_cell(name, seconds.index(None), "a time")
        return np.array(seconds)

    def classes(self, name: str, vocabulary: list[str]) -> np.ndarray:
        """Return each word's index in `vocabulary` as [R, 1], appending the words that are new. Case is ignored."""
        words = [unicodedata.normalize("NFKC", str(cell or "")).casefold() for cell in self.cells(name)]
        words = [re.sub(r"(?<=\w)\.$", "", " ".join(word.split())) for word in words]
        for row, word in enumerate(words):
            if MISSING.fullmatch(word):
                raise self._bad_cell(name, row, "an action")
        new = [word for word in dict.fromkeys(words) if word not in vocabulary]
        if len(vocabulary) + len(new) > MAX_CLASSES:
            advice = "Give each key a column of 0 and 1, or choose other columns with dataset.params.action_keys"
            raise Unreadable(self.source.path, f"'{name}' has more than {MAX_CLASSES} different words. {advice}")
        vocabulary += new
        return np.array([[vocabulary.index(word)] for word in words], np.float64)

    def _number(self, name: str, row: int) -> Any:
        cell = self.cells(name)[row].strip()
        if cell.lower() in _TRUTH:
            return _TRUTH[cell.lower()]
        # A list as JSON, Python or NumPy prints it. In accounting, (0.5) is a negative number instead.
        if cell[:1] + cell[-1:] == "[]" or (cell[:1] + cell[-1:] == "()" and ", " in cell):
            items = re.sub(r"\.(?!\d)", ".0", ",".join(cell[1:-1].replace(",", " ").split()))
            with contextlib.suppress(Unreadable):
                return parse_json(f"[{items}]", self.source.path)
        if not (match := NUMBER.fullmatch(cell)):
            raise self._bad_cell(name, row, "a number")
        for mark in ".,":
            if mark in cell:
                self._marks.setdefault(mark, f"{cell} in {self._location(row)}")
        if len(self._marks) == 2:
            both = " and ".join(self._marks.values())
            raise Unreadable(self.source.path, f"it has both {both}. Use one decimal mark, and no mark for thousands")
        return float(match[1].replace(",", ".").replace("−", "-")) / (100 if match[2] else 1)

    def _check_thousands(self, name: str) -> None:
        """Refuse 1,500 (or 1.500 between semicolons), unless another cell shows that the mark is a decimal one."""
        mark = "." if self.source.delimiter == ";" else ","
        grouped = re.compile(rf"[-+−]?[1-9]\d{{0,2}}[{mark}]\d{{3}}")
        cells = self.cells(name)
        row = next((row for row, cell in enumerate(cells) if isinstance(cell, str) and grouped.fullmatch(cell)), None)
        if row is None:
            return
        texts = (cell for each in map(self.cells, self.names) if isinstance(each, list) for cell in each)
        marked = (cell for cell in texts if isinstance(cell, str) and mark in cell and NUMBER.fullmatch(cell))
        if all(map(grouped.fullmatch, marked)):
            problem = f"{self._location(row)} has {cells[row]} in column '{name}', where '{mark}' may mark thousands"
            raise Unreadable(self.source.path, f"{problem}. Drop that mark, or add a 0 if it is a decimal one")

    def _location(self, row: int) -> str:
        return self.source.locations[row] if self.source.locations else f"data row {row + 1}"

    def _bad_cell(self, name: str, row: int, expected: str) -> Unreadable:
        cell = self.cells(name)[row]
        problem = f"has {cell!r:.40}, which is not {expected}," if cell else "is empty"
        advice = ". Write it without marks for thousands" if re.search(r"\d[.,'\s]\d{3}\b", str(cell)) else ""
        return Unreadable(self.source.path, f"{self._location(row)} {problem} in column '{name}'{advice}")


def _is_numeric(value: Any) -> bool:
    return bool(value) and _is_numeric(value[0]) if isinstance(value, list) else hasattr(value, "__float__")


def _seconds(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not (clock := _CLOCK_TIME.fullmatch(text)):
        return None
    return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
