"""The rows of a text task, from table files or a Hugging Face data set."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from dreamloom.core.errors import UserError, suggest
from dreamloom.core.imports import import_extra
from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.folders import walk
from dreamloom.datasets.tables import SUFFIXES, read_table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    cells: Mapping[str, Any]
    source: str
    used: set[str] = field(default_factory=set)  # the columns that `get` has returned

    def get(self, names: Sequence[str], key: str) -> Any:
        """Return the cell of the first of `names` that exists, ignoring case and spaces around a column's name."""
        folded = {str(name).strip().casefold(): name for name in self.cells}
        for name in names:
            if (column := name if name in self.cells else folded.get(name.casefold())) is not None:
                self.used.add(column)
                return self.cells[column]
        columns = [str(name)[:40] for name in self.cells][:20]
        advice = f"Its columns are: {', '.join(columns) or 'none'}. Set task.params.{key}."
        raise UserError(f"{self.source} has no column '{names[0]}'.{suggest(names[0], columns)} {advice}")

    def text(self, names: Sequence[str], key: str) -> str:
        value = self.get(names, key)
        if not isinstance(value, str | int | float) or value != value or not str(value).strip():
            found = "a list or a mapping" if isinstance(value, list | dict) else "empty"
            raise UserError(f"{self.source}: '{names[0]}' must be a text or a number, but is {found}. Mend or drop it.")
        return str(value).replace("\r\n", "\n").strip()


class RowReader:
    """Finds and reads splits, and accounts for them. `names` are the columns that identify a header."""

    def __init__(self, names: Iterable[str | None], account: Inventory) -> None:
        self.names, self.account = [name for name in names if name], account
        self._unread: dict[Path, None] = {}

    def find_splits(self, name: str, subset: str | None = None) -> dict[str, Callable[[], list[Row]]]:
        """Return a function that reads each split, by name. A single file is one split named ""."""
        path = Path(name).expanduser()
        if path.is_file():
            return {"": partial(self.read, [path])}
        if not path.is_dir():
            is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and path.suffix.lower() not in SUFFIXES
            if not is_hub_name or path.parent.exists():
                raise UserError(f"There is no file or folder {name}. Check the path.")
            return _hugging_face(name, lambda datasets: datasets.load_dataset(name, subset))
        if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            return _hugging_face(name, lambda datasets: datasets.load_from_disk(str(path)))
        folder = next(each for each in (path / (subset or "data"), path) if each.is_dir())
        splits: dict[str, list[Path]] = {}
        for file in self.list_files(path):
            if file.parent == folder and file.suffix.lower() in SUFFIXES and not file.name.startswith("~$"):
                splits.setdefault(re.sub(r"-\d+-of-\d+.*", "", file.stem).lower(), []).append(file)
        if not splits:
            raise UserError(f"{folder} has no file that ends in {', '.join(SUFFIXES)}. Give the file or its folder.")
        return {split: partial(self.read, files) for split, files in splits.items()}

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
            table = read_table(path, self.names)
            if not table.rows:
                raise UserError(f"{path} has no rows.")
            self.use_file(path)
            self.account.merge(table.account)
            rows += [Row(cells, f"{path}, {where}") for cells, where in zip(table.rows, table.locations, strict=True)]
        return rows

    def finish(self, rows: Sequence[Row], purpose: str) -> None:
        """Inventory for the rows, after they were parsed, and for the files that were not read."""
        self.account.use("rows", purpose, count=len(rows))
        used = set().union(*(row.used for row in rows))
        for column in dict.fromkeys(column for row in rows for column in row.cells):
            if column in used:
                self.account.use("columns", purpose, column)
            else:
                self.account.skip("columns", "not chosen in task.params", column)
        for path in self._unread:
            self.account.skip_file(path)
        if skipped := self.account.describe_skipped():
            logger.info("Skipped in reading the %s: %s", purpose, skipped)


def _hugging_face(name: str, load: Callable[[Any], Any]) -> dict[str, Callable[[], list[Row]]]:
    datasets = import_extra("datasets", "memory", "A Hugging Face data set")
    try:
        loaded = load(datasets)
    except Exception as error:  # Network, file and format errors share no base class.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        advice = "Check the name, and dataset.subsets"
        raise UserError(f"'{name}' does not load as a Hugging Face data set: {reason}. {advice}.") from None
    splits = dict(loaded) if isinstance(loaded, Mapping) else {"": loaded}

    def rows(split: str) -> list[Row]:
        return [Row(cells, f"{name} {split}".strip() + f", row {n}") for n, cells in enumerate(splits[split], 1)]

    return {split: partial(rows, split) for split in splits}
