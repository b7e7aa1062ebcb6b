"""Matching the rows of a table of captions or labels with the pictures or videos that they name."""

import contextlib
import posixpath
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dreamloom.datasets.files import Unreadable, read_json
from dreamloom.datasets.tables import Table, is_records, read_table

NAME_COLUMNS = (
    *("file_name", "filename", "file", "file_path", "filepath", "path", "media_path"),
    *("image", "image_file_name", "image_path", "image_name", "img", "image_id"),
    *("video", "video_path", "video_name", "video_id", "videoid", "clip", "episode", "name", "id"),
)
_CAPTION_NUMBER = re.compile(r"#\d+\Z")  # as in Flickr8k's `a.jpg#0`


class Match(NamedTuple):
    row: dict[str, Any]
    location: str
    name: str  # as the row spells it
    file: str | None  # None if it names no file, or several


def folded(name: str) -> str:
    """Return a file name without case and in one Unicode form, since macOS stores accents decomposed."""
    return unicodedata.normalize("NFC", name).casefold()


class NameIndex:
    """Looks up relative POSIX paths by a name that may have more or fewer leading folders, or no suffix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._whole: dict[str, str | None] = {}  # None where several paths share the key
        self._tails: dict[str, str | None] = {}
        for path in self._paths:
            for spelling in {folded(path), posixpath.splitext(folded(path))[0]}:
                self._whole[spelling] = None if spelling in self._whole else path
                for tail in _tails_of(spelling):
                    self._tails[tail] = None if tail in self._tails else path

    def exact(self, name: str) -> str | None:
        path = _normalised(name)
        return path if path in self._paths else None

    def find(self, name: str) -> str | None:
        """Return the path that equals the name, or else the only one that ends like it or that it ends with."""
        if exact := self.exact(name):
            return exact
        key = folded(_normalised(name))
        if key in self._whole or key in self._tails:
            return self._whole.get(key) or self._tails[key]
        return next((self._whole[tail] for tail in _tails_of(key) if tail in self._whole), None)


def match_table(
    path: Path,
    files: Iterable[str],
    suffixes: tuple[str, ...],
    names: Iterable[str],
    chosen: str | None = None,
    min_bare: int = 0,
) -> tuple[Table, str | None, list[Match]]:
    """Return a table, its column that names the most `files`, and its rows, with those that name one exactly first.

    `names` are other columns that it is likely to have, and `chosen` is the user's column of file names. Names without
    one of the `suffixes` count only in a usual column, and only if they match more than `min_bare` files.
    """
    index, table = NameIndex(files), _read(path, (*NAME_COLUMNS, *names))
    if any(column.lower().endswith(suffixes) or _CAPTION_NUMBER.search(column) for column in table.columns):
        table = _without_header(table, index)
    usual, counts = [table.find([name]) for name in NAME_COLUMNS], {}
    for each in dict.fromkeys([*filter(None, usual), *table.columns]):
        cells = {_name_in(row.get(each)) for row in table.rows}
        with_suffix = {cell for cell in cells if cell.lower().endswith(suffixes)}
        found = set(map(index.find, cells if each in usual else with_suffix)) - {None}
        if len(found) > (0 if with_suffix else min_bare):
            counts[each] = len(found)
    column = table.find(filter(None, [chosen])) or max(counts, key=counts.__getitem__, default=None)
    matches = [
        Match(row, f"{path} {location}", name := _name_in(row.get(column or "")), index.find(name))
        for row, location in zip(table.rows, table.locations, strict=True)
    ]
    return table, column, sorted(matches, key=lambda match: not index.exact(match.name))


def _read(path: Path, names: Iterable[str]) -> Table:
    with contextlib.suppress(Unreadable):  # It may be JSON Lines, and `read_table` names any damage.
        value = read_json(path) if path.suffix.lower() == ".json" else None
        if isinstance(value, dict) and (rows := _coco_rows(value) or _rows_by_name(value)):
            columns = list(dict.fromkeys(column for row in rows for column in row))
            return Table(path, columns, rows, [f"entry {number + 1}" for number in range(len(rows))])
    return read_table(path, names)


def _name_in(cell: Any) -> str:
    cell = cell.get("path") if isinstance(cell, dict) else cell
    return _CAPTION_NUMBER.sub("", str(cell).strip()) if isinstance(cell, str | int) else ""


def _without_header(table: Table, index: NameIndex) -> Table:
    """Reread a table whose first row is data. Beside the names, a column of phrases is text, and of words a label."""
    names = [column for column in table.columns if index.find(_name_in(column))]
    if len(table.columns) != 2 or not names:
        return table
    (other,) = set(table.columns) - {names[0]}
    cells = [(names[0], other), *((row.get(names[0]), row.get(other)) for row in table.rows)]
    role = "text" if any(" " in str(value) for _, value in cells) else "label"
    rows = [{"file_name": name, role: value} for name, value in cells]
    return Table(table.path, ["file_name", role], rows, ["first row", *table.locations], table.account)


def _coco_rows(value: dict[str, Any]) -> list[dict[str, Any]]:
    """Join COCO's `annotations` with the file names in its `images`."""
    images, annotations = value.get("images"), value.get("annotations")
    if not (isinstance(images, list) and isinstance(annotations, list)):
        return []
    files = {str(each.get("id")): each.get("file_name") for each in images if isinstance(each, dict)}
    rows = (each for each in annotations if isinstance(each, dict))
    return [{"file_name": files.get(str(row.get("image_id")))} | row for row in rows]


def _rows_by_name(value: dict[str, Any]) -> list[dict[str, Any]]:
    """Read {"a.png": "a caption"}, {"a.png": 3} or {"a.png": {"caption": …}}, but no object that wraps a table."""
    if any(map(is_records, value.values())):
        return []
    if any(name in value for name in NAME_COLUMNS):  # a table of one row
        return []
    plain = [each for each in value.values() if not isinstance(each, dict)]
    role = "text" if any(isinstance(each, list) or " " in str(each) for each in plain) else "label"
    return [(each if isinstance(each, dict) else {role: each}) | {"file_name": name} for name, each in value.items()]


def _normalised(name: str) -> str:
    return "/".join(part for part in name.strip().replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _tails_of(path: str) -> list[str]:
    """`a/b/c` gives `a/b/c`, `b/c` and `c`."""
    parts = path.split("/")[-32:]
    return ["/".join(parts[start:]) for start in range(len(parts))]
