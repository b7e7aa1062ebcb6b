"""The one reader of tables: CSV, TSV, Excel, Parquet, JSON and JSON Lines, as rows with named cells."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from dreamloom.core.errors import import_extra
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, as_unreadable, check_bytes, parse_json, read_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", *JSON_SUFFIXES)
OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")  # refused, with the advice to convert them

NUMBER = re.compile(r"([-+−]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?|[-+]?inf(?:inity)?)(\s?%)?", re.IGNORECASE)
MISSING = re.compile(r"|-+|\?|n\.?/?a\.?|<na>|[-+]?nan|null|#(n/a|nv|[a-z/0]+[!?]|#{2,})", re.IGNORECASE)
_UNIT = re.compile(r"[(\[].*[)\]]|([mcµunk]?[smgnv]|sec|seconds|rad|deg|°|%|px|hz|nm)(/s(\^?2|²)?)?|-?", re.IGNORECASE)
DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 50
MAX_WORKBOOK_CELLS = 20_000_000
_SAMPLE_CHARACTERS = 8192
_SPACED_NUMBERS = re.compile(r"(?:[-+\d.,eE]*\d +)+[-+\d.,eE]*\d")
_INTEGER_OR_PAIR = re.compile(r"[-+−]?\d+(,\d+)?")

Line = tuple[int, list[str]]  # its number in the file, and its cells


@dataclass
class Table:
    """The cells of a CSV file or a workbook are stripped text, with "" for an empty one. Others keep their types."""

    path: Path
    columns: list[str] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)  # A JSON row may lack some columns.
    locations: list[str] = field(default_factory=list)  # of each row, such as "line 3"
    account: Inventory = field(default_factory=Inventory)  # only what is no row; the caller accounts for the rest
    has_header: bool = True  # Without one, the columns are named "1", "2", ….
    delimiter: str = ""  # of a CSV file with several columns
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
        return _from_csv(path, wanted, numeric)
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


def is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def read_json_or_lines(path: Path) -> tuple[Any, list[int]]:
    """Return a JSON value, or the list of those on the lines and their numbers. Any suffix may have either layout."""
    text = read_text(path)
    first, _, rest = text.lstrip().partition("\n")
    has_lines = first.rstrip().endswith(("}", "]")) and rest.lstrip().startswith(("{", "["))
    if not has_lines and (path.suffix.lower() == ".json" or first.startswith("[")):
        return parse_json(text, path), []
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    return [parse_json(line, path, number) for number, line in lines.items()], list(lines)


def _from_json(path: Path) -> Table:
    """Read JSON Lines, a list of objects, an object with one such list, or what pandas writes."""
    value, lines = read_json_or_lines(path)
    if lines:
        return _from_objects(path, zip(lines, value, strict=True), "line")
    if isinstance(value, dict) and (columns := from_pandas(value)) is not value:
        value = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    elif isinstance(value, dict) and len(lists := list(filter(is_records, value.values()))) == 1:
        value = lists[0]
    return _from_objects(path, enumerate(value if isinstance(value, list) else [value], 1), "row")


def _from_objects(path: Path, numbered: Iterable[tuple[int, Any]], unit: str) -> Table:
    """Keys that differ only in letter case are one column, unless they stand in one row."""
    table, spellings = Table(path), dict[str, str]()
    for number, row in numbered:
        if not isinstance(row, dict):
            raise Unreadable(path, f'{unit} {number} must be an object with named columns, such as {{"name": "…"}}')
        cells = {spellings.setdefault(name.strip().casefold(), name): cell for name, cell in row.items()}
        table.rows.append(cells if len(cells) == len(row) else row)
        table.locations.append(f"{unit} {number}")
    table.columns = list(dict.fromkeys(name for row in table.rows for name in row))
    return table


def _from_csv(path: Path, names: set[str], numeric: bool) -> Table:
    text = read_text(path)
    if "\0" in text:
        raise Unreadable(path, "it is not text. Save it as CSV in UTF-8, or correct its suffix")
    if declared := re.match(r"sep=(.)[ \t]*\n", text):  # Excel's hint
        text, delimiter = text[declared.end() - 1 :], declared[1]
    else:
        delimiter = _find_delimiter(text, names, numeric, path)
    try:
        lines = _split(text, delimiter or "\t", csv.QUOTE_MINIMAL, path)
    except Unreadable:
        if delimiter != "\t":
            raise
        lines = _split(text, delimiter, csv.QUOTE_NONE, path)  # TSV need not escape its quotes.
    return _from_lines(Table(path, delimiter=delimiter), lines, "line", names, numeric)


def _from_workbook(path: Path, names: set[str], numeric: bool) -> Table:
    """Read the first sheet that has one of `names`, or else the longest. A formula gives its last computed value."""
    import openpyxl

    table, sheets, cells = Table(path), {}, 0
    with as_unreadable(path, Exception), warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        check_bytes(path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in sorted(book.worksheets, key=lambda each: each.sheet_state != "visible"):
            sheet.reset_dimensions()  # The stated size may be wrong.
            lines = []
            for number, row in enumerate(sheet.iter_rows(), 1):
                if (cells := cells + len(row) + 1) > MAX_WORKBOOK_CELLS:
                    raise Unreadable(path, f"it has more than {MAX_WORKBOOK_CELLS:,} cells. Save it as CSV")
                lines.append((number, _trimmed([_cell_text(cell) for cell in row])))
            if any(row for _, row in lines):
                sheets[sheet.title] = lines
    named = [title for title, lines in sheets.items() if any(_has(row, names) for _, row in lines[:MAX_TITLE_LINES])]
    chosen = named[0] if named else max(sheets, key=lambda title: len(sheets[title]), default="")
    for title in sheets.keys() - {chosen}:
        table.account.skip("rows", "on another sheet", f"{path} '{title}'", len(sheets[title]))
    return _from_lines(table, sheets.get(chosen, []), "row", names, numeric)


def _find_delimiter(text: str, names: set[str], numeric: bool, path: Path) -> str:
    """Return CleverCSV's choice among the delimiters of the header, or among all if no line has one of `names`."""
    lines = [line.strip(" ") for line in text[: 2**20].split("\n") if line.strip() and not re.match(r"\s*# ", line)]
    top = lines[:MAX_TITLE_LINES]
    if numeric and top and _SPACED_NUMBERS.fullmatch(top[-1]):
        return " "
    headers = [line for line in top if any(cell.strip('" ').casefold() in names for cell in re.split("[,;\t|]", line))]
    sample = "\n".join(top)[:_SAMPLE_CHARACTERS]
    header = next((line for line in headers if set(line) & set(DELIMITERS)), headers[0] if headers else sample)
    candidates = [each for each in DELIMITERS if each in header]
    if numeric and not headers and candidates == [","] and _has_decimal_commas(lines, path):
        return ""
    if len(candidates) < 2:
        return "".join(candidates)
    import clevercsv

    with as_unreadable(path, clevercsv.Error):
        dialect = clevercsv.Detector().detect(sample, delimiters=candidates)
    if dialect is None:
        either = " or ".join(map(repr, candidates))
        raise Unreadable(path, f"its delimiter may be {either}. Add a first line such as sep={candidates[0]}")
    return dialect.delimiter or ""


def _has_decimal_commas(lines: list[str], path: Path) -> bool:
    """Return whether lines such as 0,5 are one column. The header decides, and without one it may be ambiguous."""
    first = next((index for index, line in enumerate(lines) if _INTEGER_OR_PAIR.fullmatch(line)), None)
    if first is None or not all(map(_INTEGER_OR_PAIR.fullmatch, lines[first:-1])):
        return False
    if first and "," in lines[first - 1]:
        return False
    if first and " " not in re.sub(r" *[(\[].*", "", lines[first - 1]):  # a name, and not a title
        return True
    if unsure := next((line for line in lines[first:] if re.fullmatch(r"-0,.*|.*,\d\d+", line)), None):
        raise Unreadable(path, f"{unsure} may be one number or two. Add a first line that names the column(s)")
    return False


def _split(text: str, delimiter: str, quoting: Any, path: Path) -> list[Line]:
    lines: list[Line] = []
    number = 1
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
        for cells in reader:
            lines.append((number, _trimmed(cells)))
            number = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise Unreadable(path, f"line {number} is not valid CSV ({error}). Check its quotes") from None
    return lines


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _cell_text(cell: Any) -> str:
    """Return a cell as a CSV export would have it, but with all its digits."""
    if type(cell.value) in (int, float) and cell.number_format.endswith("%"):
        return f"{Decimal(str(cell.value)).scaleb(2):f}%"
    return "" if cell.value is None else str(cell.value)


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
        for number, cells in [line for line in body if len(line[1]) > len(header)]:
            problem = f"{unit} {number} has {len(cells)} cells, and the header has {len(header)}"
            advice = "If it has decimal commas, use semicolons" if numeric else "Quote a cell that holds the delimiter"
            raise Unreadable(table.path, f"{problem}. {advice if table.delimiter else 'Name every column'}")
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
