"""Reading the small, untrusted files of a data set, with limits on size and nesting."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError

LARGEST_FILE = 256 * 2**20
MAX_JSON_DEPTH = 32
MAX_ROW_WIDTH = 65_536
LFS_ADVICE = "Fetch the LFS files with 'git lfs pull', or download the data set with 'hf download'"
_LFS_START = b"version https://git-lfs."
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_STEPS, _NO_BRACKETS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff"), bytes(set(range(256)) - set(b"[{]}"))


class Unreadable(UserError):
    """A file that cannot be used. Among recordings, only its episode is skipped."""

    def __init__(self, path: Path | str, reason: str) -> None:
        self.path, self.reason = str(path), reason.rstrip(".")
        super().__init__(f"{self.path} cannot be read: {self.reason}.")


@contextmanager
def as_unreadable(path: Path | str, *errors: type[Exception]) -> Iterator[None]:
    """Turn `OSError` and the given errors into an `Unreadable` that names the file."""
    caught: tuple[type[Exception], ...] = (OSError, *errors)
    try:
        yield
    except FileNotFoundError:
        raise Unreadable(path, "there is no such file") from None
    except UserError:
        raise
    except caught as error:
        check_fetched(Path(path))
        if isinstance(error, OSError):
            raise Unreadable(path, error.strerror or _first_line(error)) from None
        reason = f"it lacks {error}" if isinstance(error, KeyError) else _first_line(error)
        raise Unreadable(path, f"it is cut, damaged or of another form ({reason})") from None


def is_lfs_pointer(source: Path | bytes) -> bool:
    """Return whether a file, or its content, is the stub that a clone without Git LFS has in place of the data."""
    if isinstance(source, bytes):
        return source.startswith(_LFS_START)
    try:
        return source.is_file() and source.stat().st_size < 1024 and is_lfs_pointer(source.read_bytes())
    except OSError:
        return False


def check_fetched(path: Path) -> None:
    if is_lfs_pointer(path):
        raise Unreadable(path, f"it is a Git LFS pointer. {LFS_ADVICE}")


def inside(root: Path, name: object, source: Path) -> Path:
    """Return the file that the metadata in `source` names. Refuses one outside `root`, by `..` or by a link."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise Unreadable(source, f"it has {name!r:.60} where a path should be")
    path, top = root / name.replace("\\", "/"), root.resolve()
    # A Hugging Face cache links a snapshot's files into its repository's `blobs`, and those into the cache's.
    repositories = [folder.parent for folder in top.parents if folder.name == "snapshots"]
    allowed = [top, *(folder / "blobs" for each in repositories for folder in (each, each.parent))]
    if PureWindowsPath(name).drive or not any(map(Path(os.path.realpath(path)).is_relative_to, allowed)):
        raise UserError(f"{source} names the file {name}, which lies outside the data set's folder. Correct it.")
    return path


def read_bytes(path: Path) -> bytes:
    with as_unreadable(path):
        check_bytes(path, path.stat().st_size)
        if not path.is_file():
            raise Unreadable(path, "it is not a file")
        check_fetched(path)
        return path.read_bytes()


def check_bytes(path: Path, count: int) -> None:
    if count > LARGEST_FILE:
        raise Unreadable(path, f"it holds more than {LARGEST_FILE >> 20} MB, which is the limit for such a file")


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 or UTF-16 file, with all line ends as \\n."""
    content = read_bytes(path)
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError:
        raise Unreadable(path, "it is not UTF-8 text. Save it as UTF-8") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path | str, line: int = 1) -> Any:
    brackets = _STRING.sub("", text).encode(errors="ignore").translate(_DEPTH_STEPS, _NO_BRACKETS)
    if np.frombuffer(brackets, np.int8).cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise Unreadable(path, f"it is nested more than {MAX_JSON_DEPTH} deep")
    try:
        return json.loads(text, object_pairs_hook=_distinct_keys)
    except json.JSONDecodeError as error:
        raise Unreadable(path, f"it is not valid JSON at line {line + error.lineno - 1} ({error.msg})") from None
    except ValueError as error:
        raise Unreadable(path, f"{_first_line(error)}, in the JSON from line {line}") from None


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else ():
        if values[key] != value:
            raise ValueError(f"an object has two values for the key {key!r:.60}")
    return values


def as_rows(values: Any, path: Path | str, name: str) -> np.ndarray:
    """Return finite float64 [R, D], from a number or an array of numbers for each row."""
    try:
        rows = np.asarray(values, np.float64)
        rows = rows.reshape(len(rows), -1)
    except (TypeError, ValueError, OverflowError):
        raise Unreadable(path, f"'{name}' must have a number, or equally many numbers, in each row") from None
    if rows.shape[1] > MAX_ROW_WIDTH:
        raise Unreadable(path, f"'{name}' has more than {MAX_ROW_WIDTH} numbers in a row")
    if not (usable := np.abs(rows) < np.finfo(np.float32).max).all():
        raise Unreadable(path, f"'{name}' is empty, NaN or infinite in data row {usable.all(1).argmin() + 1}")
    return rows


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:200].rstrip(".")
