"""The one reader of tables: CSV, TSV, Excel, Parquet, JSON and JSON Lines, as rows with named cells."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dreamloom.core.errors import import_extra
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, as_unreadable, numbered_json_lines, read_json, read_text
from dreamloom.datasets.sheets import MAX_TITLE_LINES, Line, read_csv, read_workbook

SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", ".json", ".jsonl", ".ndjson")
OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")  # refused, with the advice to convert them

NUMBER = re.compile(r"([-+−]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?|[-+]?inf(?:inity)?)(\s?%)?", re.IGNORECASE)
MISSING = re.compile(r"|-+|\?|n\.?/?a\.?|<na>|[-+]?nan|null|#(n/a|nv|[a-z/0]+[!?]|#{2,})", re.IGNORECASE)
_UNIT = re.compile(r"[(\[].*[)\]]|([mcµunk]?[smgnv]|sec|seconds|rad|deg|°|%|px|hz|nm)(/s(\^?2|²)?)?|-?", re.IGNORECASE)


@dataclass
class Table:
    """The cells of a CSV file or a workbook are stripped text, with "" for an empty one. Others keep their types."""

    path: Path
    columns: list[str] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)  # A JSON row may lack some columns.
    locations: list[str] = field(default_factory=list)  # of each row, such as "line 3"
    account: Inventory = field(default_factory=Inventory)  # only what is no row; the caller accounts for the rest
    has_header: bool = True  # Without one, the columns are named "1", "2", ….
    delimiter: str = ""
    gaps: list[str] = field(default_factory=list)  # the locations of empty lines between rows

    def find(self, names: Iterable[str]) -> str | None:
        """Return the column for the first of `names` that there is, ignoring case and surrounding spaces."""
        folded = {column.strip().casefold(): column for column in self.columns}
        matches = (name if name in self.columns else folded.get(name.strip().casefold()) for name in names)
        return next(filter(None, matches), None)


def read_table(path: Path, names: Iterable[str] = (), numeric: bool = False) -> Table:
    """Read a table, or raise `Unreadable`.

    `names` are columns that it is likely to have. They identify the header below any titles, and the sheet of a
    workbook. A `numeric` table may also have no header, a line of units, # comments and spaces as its delimiter.
    """
    suffix, wanted = path.suffix.lower(), {name.casefold() for name in names}
    if suffix not in (*SUFFIXES, ".txt"):
        raise Unreadable(path, f"it is of no known format. Save it as one of {', '.join(SUFFIXES)}")
    if suffix in (".csv", ".tsv", ".txt"):
        lines, delimiter = read_csv(path, wanted, numeric)
        return _from_lines(Table(path, delimiter=delimiter), lines, "line", wanted, numeric)
    if suffix in (".xlsx", ".xlsm"):
        return _from_workbook(path, wanted, numeric)
    if suffix == ".parquet":
        parquet = import_extra("pyarrow.parquet", "images", "Reading Parquet")
        with as_unreadable(path, Exception), parquet.ParquetFile(path) as file:
            _check_distinct(file.schema_arrow.names, path)
            return _from_objects(path, enumerate(file.read().to_pylist(), 1), "row")
    return _from_json(path)


def from_pandas(value: dict[str, Any]) -> dict[str, Any]:
    """Return the columns of pandas' `to_json`, in its default or its "split" layout. Other objects are unchanged."""
    names, rows = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(rows, list) and len(set(map(str, names))) == len(names):
        is_split = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return {str(name): [row[index] for row in rows] for index, name in enumerate(names)} if is_split else value
    indices = {tuple(each) if isinstance(each, dict) else () for each in value.values()}
    if len(indices) == 1 and (index := indices.pop()) and all(map(str.isdecimal, index)):
        return {name: list(each.values()) for name, each in value.items()}
    return value


def holds_json_lines(path: Path) -> bool:
    """Return whether a file has a JSON value on each line. Both .json and .jsonl are used for either layout."""
    text = read_text(path).lstrip()
    first, _, rest = text.partition("\n")
    if first.rstrip().endswith(("}", "]")) and rest.lstrip().startswith(("{", "[")):
        return True
    return path.suffix.lower() != ".json" and not text.startswith("[")


def _from_json(path: Path) -> Table:
    """Read JSON Lines, a list of objects, an object with one such list, or what pandas writes."""
    if holds_json_lines(path):
        return _from_objects(path, numbered_json_lines(path), "line")
    value = read_json(path)
    if isinstance(value, dict) and (columns := from_pandas(value)) is not value:
        value = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    elif isinstance(value, dict):
        lists = [each for each in value.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        value = lists[0] if len(lists) == 1 else value
    return _from_objects(path, enumerate(value if isinstance(value, list) else [value], 1), "row")


def _from_objects(path: Path, numbered: Iterable[tuple[int, Any]], unit: str) -> Table:
    table = Table(path)
    for number, row in numbered:
        if not isinstance(row, dict):
            raise Unreadable(path, f'{unit} {number} must be an object with named columns, such as {{"name": "…"}}')
        table.rows.append(row)
        table.locations.append(f"{unit} {number}")
    table.columns = list(dict.fromkeys(name for row in table.rows for name in row))
    return table


def _from_workbook(path: Path, names: set[str], numeric: bool) -> Table:
    """Read the first sheet that has one of `names`, or else the longest."""
    table, sheets = Table(path), read_workbook(path)
    named = [title for title, lines in sheets.items() if any(_has(row, names) for _, row in lines[:MAX_TITLE_LINES])]
    chosen = named[0] if named else max(sheets, key=lambda title: len(sheets[title]), default="")
    for title in sheets.keys() - {chosen}:
        table.account.skip("rows", "on another sheet", f"{path} '{title}'", len(sheets[title]))
    return _from_lines(table, sheets.get(chosen, []), "row", names, numeric)


def _from_lines(table: Table, lines: list[Line], unit: str, names: set[str], numeric: bool) -> Table:
    def skip(reason: str, skipped: list[Line]) -> None:
        for number, _ in skipped:
            table.account.skip("rows", reason, f"{table.path} {unit} {number}")

    empty, lines = [line for line in lines if not line[1]], [line for line in lines if line[1]]
    skip("empty", empty)
    if numeric:
        lines, comments = _without_comments(lines, table.delimiter)
        skip("comments", comments)
    if not lines:
        return table
    start, table.has_header = _find_header(lines, names, numeric)
    skip("titles above the header", lines[:start])
    header, body = lines[start][1] if table.has_header else [], lines[start + table.has_header :]
    if numeric and header and body[1:] and _is_units(body[0][1], body[1][1]):
        skip("units", [body.pop(0)])
    filled = {index for _, cells in body for index, cell in enumerate(cells) if cell}
    if header:
        _check_widths(table, len(header), body, unit, numeric)
        # A column without a name, such as pandas' index, is named as pandas would.
        kept = [index for index, name in enumerate(header) if name or index in filled]
        columns = {index: header[index] or f"Unnamed: {index - kept[0]}" for index in kept}
        _check_distinct(list(columns.values()), table.path)
    else:
        columns = {index: str(index + 1) for index in sorted(filled)}
    table.columns = list(columns.values())
    for number, cells in body:
        table.rows.append({name: cells[index] if index < len(cells) else "" for index, name in columns.items()})
        table.locations.append(f"{unit} {number}")
    table.gaps = [f"{unit} {number}" for number, _ in empty if body and body[0][0] < number < body[-1][0]]
    return table


def _check_widths(table: Table, width: int, body: list[Line], unit: str, numeric: bool) -> None:
    for number, cells in body:
        if len(cells) <= width:
            continue
        if numeric and table.delimiter == ",":
            advice = "If it has decimal commas, separate its columns with semicolons"
            raise Unreadable(table.path, f"{unit} {number} has more cells than the header has names. {advice}")
        advice = f"Put quotes around a cell that holds {table.delimiter!r}" if table.delimiter else "Name every column"
        raise Unreadable(table.path, f"{unit} {number} has {len(cells)} cells, and the header has {width}. {advice}")


def _find_header(lines: list[Line], names: set[str], numeric: bool) -> tuple[int, bool]:
    """Return the index of the table's first line, below any titles, and whether that line is a header."""
    rows = [cells for _, cells in lines[:MAX_TITLE_LINES]]
    widths = Counter(len(cells) for _, cells in lines[-MAX_TITLE_LINES:])
    width = max(widths, key=lambda each: (widths[each], each))
    named = [index for index, cells in enumerate(rows) if _has(cells, names)]
    if named:  # A title may have such a word too, but is narrower than the table.
        return next((index for index in named if len(rows[index]) >= width), named[0]), True
    first = next((index for index, cells in enumerate(rows) if _is_data(cells, width)), None) if numeric else None
    if first is None:
        return next((index for index, cells in enumerate(rows) if len(cells) >= width), 0), True
    if _is_numbered_header(rows[first : first + 2]):
        return first, True
    if first > 1 and len(rows[first - 2]) >= width and _is_units(rows[first - 1], rows[first]):
        return first - 2, True
    above = [cell for cell in rows[first - 1] if cell] if first else []
    is_title = len(above) == 1 and " " in above[0] and sum(map(bool, rows[first])) > 1
    return (first - 1, True) if above and not is_title else (first, False)


def _without_comments(lines: list[Line], delimiter: str) -> tuple[list[Line], list[Line]]:
    """Return the other lines and the # comments. NumPy writes its header as the last comment above the numbers."""
    kept: list[Line] = []
    comments: list[Line] = []
    for number, cells in lines:
        marked = re.match(r"#+\s*[^\W\d]|#+\s", cells[0]) or (cells[0] == "#" and (delimiter == " " or not cells[1:]))
        (comments if marked and not MISSING.fullmatch(cells[0]) else kept).append((number, cells))
    above = [line for line in comments if kept and line[0] < kept[0][0]]
    if above and _is_data(kept[0][1], 0):
        number, (first, *rest) = above[-1]
        header = [*filter(None, [first.lstrip("# ")]), *rest]
        if len(header) == len(kept[0][1]) and not _is_data(header, 0):
            comments.remove(above[-1])
            kept.insert(0, (number, header))
    return kept, comments


def _has(cells: list[str], names: set[str]) -> bool:
    return any(cell.casefold() in names for cell in cells)


def _is_data(cells: list[str], width: int) -> bool:
    """Return whether a line has numbers or marks for missing ones. A title with a number is narrower than `width`."""
    filled = [cell for cell in cells if cell]
    values = sum(
        bool(NUMBER.fullmatch(cell) or MISSING.fullmatch(cell) or re.fullmatch(r"(?i)true|false|\[[-\d\s].*", cell))
        for cell in filled
    )
    return 2 * values > len(filled) or (values > 0 and len(cells) >= width)


def _is_units(cells: list[str], below: list[str]) -> bool:
    """Return whether a line has units only, with one of them above a number."""
    pairs = zip(cells, below, strict=False)
    above_number = any(unit.strip("-") and NUMBER.fullmatch(cell) for unit, cell in pairs)
    return above_number and all(map(_UNIT.fullmatch, cells)) and not any(re.match(r"\[[-\d\s]+\d", c) for c in cells)


def _is_numbered_header(rows: list[list[str]]) -> bool:
    """Return whether the first row is pandas' header 0, 1, 2, …. Above integers, it is taken for data."""
    cells = rows[0][1:] if rows[0][0] == "" else rows[0]
    fractions = len(rows) > 1 and all(re.search("[.,]", cell) for cell in rows[1][-len(cells) :])
    return cells == list(map(str, range(len(cells)))) and (cells != rows[0] or (fractions and len(cells) > 1))


def _check_distinct(names: list[str], path: Path) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Unreadable(path, f"it has two columns named '{repeated[0]}'")
