"""The rows of a text task and their splits, from table files or a Hugging Face data set."""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dreamloom.config.schema import DatasetConfig
from dreamloom.core.errors import UserError, import_extra, suggest
from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.folders import SPLITS, split_in, walk
from dreamloom.datasets.tables import MISSING, SUFFIXES, Table, read_table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    table: Table
    cells: Mapping[str, Any]
    source: str

    def get(self, name: str, key: str | None = None) -> Any:
        """Return a cell. With `key`, the parameter that names the column, a table without that column is refused."""
        if (column := self.table.find([name])) is None and key:
            columns = [each[:40] for each in self.table.columns[:20]]
            advice = f"Its columns are: {', '.join(columns) or 'none'}. Set task.params.{key}."
            raise UserError(f"{self.source} has no column '{name}'.{suggest(name, columns)} {advice}")
        return self.cells.get(column or name)

    def text(self, name: str, key: str) -> str:
        value = self.get(name, key)
        text = str(value).replace("\r\n", "\n").strip()
        is_missing = MISSING.fullmatch(text) and re.match(r"$|nan|<|#[^#]", text)  # "?" or "Na" may be an answer.
        if is_missing or not isinstance(value, str | int | float):
            found = "a list or a mapping" if isinstance(value, list | dict) else "empty or an error value"
            raise UserError(f"{self.source}: '{name}' must be a text or a number, but is {found}. Mend or drop it.")
        return text


class RowReader:
    """Reads rows, and lists what is used and skipped in `account`. `columns` are those that the task uses."""

    def __init__(self, columns: Iterable[str | None]) -> None:
        self.columns, self.account = [name for name in columns if name], Inventory()
        self._unread: dict[Path, None] = {}
        self._rows_read = 0

    def read_splits(self, dataset: DatasetConfig, heldout: str | None) -> tuple[list[Row], list[Row]]:
        """Return the training and the held-out rows. `heldout` is a split or a file, by default test or validation."""
        if not dataset.data_dir:
            raise UserError("dataset.data_dir is not set. Give the problems, such as dataset.data_dir=problems.jsonl.")
        if len(dataset.subsets or ()) > 1:
            raise UserError("A text task takes one of dataset.subsets, such as dataset.subsets=[main].")
        splits = self._find_splits(dataset.data_dir, *dataset.subsets or ())
        trainable = [name for name in splits if split_in(name) == dataset.split == "train"]
        split = trainable[0] if len(trainable) == 1 and dataset.split not in splits else dataset.split
        if split not in splits:
            names = ", ".join(splits) or "none"
            raise UserError(f"{dataset.data_dir} has no split '{split}'. Its splits are: {names}. Set dataset.split.")
        others = [name for name in splits if name != split and split_in(name) != "train"]
        heldout = heldout or max(others, key=lambda name: (split_in(name) == "test", name in SPLITS, name), default="")
        rows, held = splits[split](), list[Row]()
        if heldout:
            readers = [splits[heldout]] if heldout in splits else self._find_splits(heldout).values()
            if not (held := [row for read in readers for row in read()]):
                raise UserError(f"The held-out split '{heldout}' has no rows. Set task.params.heldout to another.")
        self.account.skip("rows", "of other splits", count=max(self._rows_read - len(rows + held), 0))
        self.finish(rows + held, "problems")
        return rows, held

    def _find_splits(self, name: str, subset: str | None = None) -> dict[str, Callable[[], list[Row]]]:
        """Return a function that reads each split, by name. A single split may be divided by a column `split`."""
        path = Path(name).expanduser()
        is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and path.suffix.lower() not in SUFFIXES
        is_saved = (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()
        splits: dict[str, Callable[[], list[Row]]]
        if not path.exists() and (not is_hub_name or path.parent.exists()):
            raise UserError(f"There is no file or folder {name}. Check the path.")
        if subset and path.exists() and (is_saved or not (path / subset).is_dir()):
            raise UserError(f"{name} has no folder of tables '{subset}'. Drop dataset.subsets.")
        if path.is_file():
            splits = {"": partial(self.read, [path])}
        elif is_saved or not path.exists():
            splits = _hugging_face(name, subset, path if is_saved else None)
        else:
            folder = next(each for each in (path / (subset or "data"), path) if each.is_dir())
            files: dict[str, list[Path]] = {}
            for file in self.list_files(path):
                if file.parent == folder and file.suffix.lower() in SUFFIXES and not file.name.startswith("~$"):
                    files.setdefault(re.sub(r"-\d+-of-\d+.*", "", file.stem).lower(), []).append(file)
            if not files:
                raise UserError(f"{folder} has no file that ends in {', '.join(SUFFIXES)}. Give a file or its folder.")
            splits = {split: partial(self.read, paths) for split, paths in files.items()}
        if len(splits) != 1:
            return splits
        ((split, read),) = splits.items()
        rows, marked = read(), dict[str, list[Row]]()
        for row in rows:
            mark = unicodedata.normalize("NFKC", str(row.get("split") or "")).strip(" .").lower()
            marked.setdefault(mark, []).append(row)
        is_marked = any(mark in SPLITS or split_in(mark) != "train" for mark in marked)
        self.columns += ["split"] * is_marked
        return {name: each.copy for name, each in (marked if is_marked else {split: rows}).items()}

    def list_files(self, path: Path) -> list[Path]:
        """Return the files below a folder. Those that are not used by `finish` count as skipped."""
        files = [folder / name for folder, names, _ in walk(path) for name in names] if path.is_dir() else [path]
        self._unread |= dict.fromkeys(files)
        return files

    def use_file(self, path: Path) -> None:
        self._unread.pop(path, None)
        self.account.use("files", kind_of(path))

    def read(self, paths: Sequence[Path]) -> list[Row]:
        rows = []
        for path in paths:
            table = read_table(path, self.columns)
            if not table.rows:
                raise UserError(f"{path} has no rows.")
            self.use_file(path)
            self.account.merge(table.account)
            rows += [Row(table, each, f"{path}, {at}") for each, at in zip(table.rows, table.locations, strict=True)]
        self._rows_read += len(rows)
        return rows

    def finish(self, rows: Sequence[Row], purpose: str) -> None:
        """Count the rows, their columns and the files that were not read, and log what was skipped."""
        self.account.use("rows", purpose, count=len(rows))
        used = {name.casefold() for name in self.columns}
        for column in dict.fromkeys(column for row in rows for column in row.cells):
            if column.strip().casefold() in used:
                self.account.use("columns", purpose, column)
            else:
                self.account.skip("columns", "not chosen in task.params", column)
        for path in self._unread:
            self.account.skip_file(path)
        if skipped := self.account.describe_skipped():
            logger.info("Skipped in reading the %s: %s", purpose, skipped)


def _hugging_face(name: str, subset: str | None, saved: Path | None) -> dict[str, Callable[[], list[Row]]]:
    datasets = import_extra("datasets", "memory", "A Hugging Face data set")
    try:
        loaded = datasets.load_from_disk(str(saved)) if saved else datasets.load_dataset(name, subset)
    except Exception as error:  # Network, file and format errors share no base class.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        advice = "Check the name, and dataset.subsets"
        raise UserError(f"'{name}' does not load as a Hugging Face data set: {reason}. {advice}.") from None
    splits = dict(loaded) if isinstance(loaded, Mapping) else {"": loaded}

    def rows(split: str) -> list[Row]:
        table, where = Table(Path(name), splits[split].column_names), f"{name} {split}".strip()
        return [Row(table, cells, f"{where}, row {number}") for number, cells in enumerate(splits[split], 1)]

    return {split: partial(rows, split) for split in splits}
