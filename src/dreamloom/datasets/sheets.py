"""The cells of a CSV file or an Excel workbook, as text. CleverCSV finds the delimiter, and `csv` splits the lines."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import Any

from dreamloom.datasets.files import Unreadable, as_unreadable, check_bytes, read_text

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 50
MAX_WORKBOOK_CELLS = 20_000_000
_SAMPLE_CHARACTERS = 8192
_SPACED_NUMBERS = re.compile(r"(?:[-+\d.,eE]*\d +)+[-+\d.,eE]*\d")
_INTEGER_OR_PAIR = re.compile(r"[-+−]?\d+(,\d+)?")

Line = tuple[int, list[str]]  # its number in the file, and its cells


def read_csv(path: Path, names: Collection[str], numeric: bool) -> tuple[list[Line], str]:
    """Return the lines and the delimiter, which is "" for a single column."""
    text = read_text(path)
    if "\0" in text:
        raise Unreadable(path, "it is not text. Save it as CSV in UTF-8, or correct its suffix")
    if declared := re.match(r"sep=(.)[ \t]*\n", text):  # Excel's hint
        text, delimiter = text[declared.end() - 1 :], declared[1]
    else:
        delimiter = _find_delimiter(text, names, numeric, path)
    try:
        return _split(text, delimiter or "\t", csv.QUOTE_MINIMAL, path), delimiter
    except Unreadable:
        if delimiter != "\t":
            raise
        return _split(text, delimiter, csv.QUOTE_NONE, path), delimiter  # TSV need not escape its quotes.


def read_workbook(path: Path) -> dict[str, list[Line]]:
    """Return the lines of each sheet that has any, visible sheets first. A formula gives its last computed value."""
    import openpyxl

    sheets, cells = {}, 0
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
    return sheets


def _find_delimiter(text: str, names: Collection[str], numeric: bool, path: Path) -> str:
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
