"""Captions and labels from the tables in a folder of pictures, such as `metadata.jsonl` or COCO's annotations."""

import bisect
import posixpath
import re
from collections import Counter
from pathlib import Path

from dreamloom.config.schema import DatasetParams
from dreamloom.core.errors import UserError
from dreamloom.datasets import tables
from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.files import Unreadable
from dreamloom.datasets.folders import SPLITS, split_in
from dreamloom.datasets.images.captions import (
    USUAL_COLUMNS,
    Annotation,
    account_for_columns,
    as_label,
    as_text,
    choose_column,
)
from dreamloom.datasets.images.decode import SUFFIXES, CorruptError
from dreamloom.datasets.pairing import match_table

MAX_UNNAMED_TABLES = 50  # More files of one kind are taken for stray sidecars, unless their names say otherwise.
_TABLE_NAME = re.compile(r"metadata|caption|label|annotation|prompt", re.IGNORECASE)


class MetadataTables:
    """Reads every table that names pictures. `annotations` has the result for the `chosen` ones."""

    def __init__(self, root: Path, pictures: list[str], chosen: list[str], params: DatasetParams) -> None:
        self.annotations: dict[str, Annotation] = {}
        self.account, self.unselected = Inventory(), Inventory()
        self.damaged: dict[str, str] = {}
        self._root, self._pictures, self._chosen, self._params = root, pictures, chosen, params

    def read(self, names: list[str]) -> None:
        """Read those of the files that are tables, and account for them all."""
        kinds = Counter(kind_of(Path(name)) for name in names)
        self._pictures = sorted(self._pictures) if names else []
        # A table nearer to its pictures wins, and of two in one folder the one with a usual name.
        for name in sorted(names, key=lambda name: (-name.count("/"), not _TABLE_NAME.search(Path(name).name))):
            path = self._root / name
            kind, named = kind_of(path), bool(_TABLE_NAME.search(path.name))
            if kind not in (*tables.SUFFIXES, *tables.OTHER_WORKBOOKS, ".txt"):
                self.account.skip_file(path, passed_over(name))
            elif kinds[kind] > MAX_UNNAMED_TABLES and not named:
                self.account.skip_file(path, "with no picture of its name")
            else:
                self._read_file(name, named)

    def _read_file(self, name: str, named: bool) -> None:
        path = self._root / name
        try:
            if not self._read_table(name):
                self.account.skip_file(path, "naming no picture")
        except (Unreadable, CorruptError) as error:
            reason = getattr(error, "reason", str(error))
            if path.stem.lower() == "metadata" and kind_of(path) not in (".json", ".txt"):
                raise Unreadable(path, reason) from None
            if named:
                self.damaged[str(path)] = reason
            self.account.skip_file(path, "not a readable table" if named else "naming no picture")

    def _read_table(self, name: str) -> bool:
        path = self._root / name
        base, scope = self._scope(name)
        params, files = self._params, [each.removeprefix(base) for each in scope]
        wanted = filter(None, (params.image_column, params.label_column, params.text_column))
        names = (*wanted, *USUAL_COLUMNS["label"], *USUAL_COLUMNS["text"])
        # Names without a suffix must cover half of the pictures, since class numbers would match too.
        table, column, matches = match_table(
            path, files, SUFFIXES, names, params.image_column, min_bare=len(files) // 2
        )
        if column is None:
            return False
        others = [each for each in table.columns if each != column]
        label, text = (choose_column(others, role, self._params) for role in ("label", "text"))
        account, chosen, seen = Inventory(), set(self._chosen).intersection(scope), set()
        account.merge(table.account)
        account_for_columns(account, table.columns, {"file name": column, "label": label, "text": text})
        for row, where, listed, found in matches:
            own = Annotation(as_label(row.get(label or "")), as_text(row.get(text or "")))
            picture = base + (found or "")
            earlier = self.annotations.get(picture, Annotation())
            if found is None:
                account.skip("rows", "naming no picture, or several", f"{where}: {listed[:80]}")
            elif picture not in chosen:
                self.unselected.skip("rows", "for pictures of other splits or subsets", where)
            elif not any(own):
                account.skip("rows", "with no caption or label", where)
            elif earlier.over(own) == earlier or picture in seen:
                account.skip("rows", "for a picture that has its caption or label already", where)
            else:
                self.annotations[picture] = earlier.over(own)
                account.use("rows", "captions and labels")
                seen.add(picture)
        account.use("files", "tables", path)
        self.account.merge(account)
        return True

    def _scope(self, name: str) -> tuple[str, list[str]]:
        """Return the nearest folder above the table that has pictures, and those pictures.

        A table named after a split, such as `val.csv`, is limited to that split's folders if there are any.
        """
        folder = name
        below: list[str] = []
        while folder and not below:
            folder = posixpath.dirname(folder)
            base = f"{folder}/" if folder else ""
            start, stop = (bisect.bisect_left(self._pictures, base + end) for end in ("", "\U0010ffff"))
            below = self._pictures[start:stop]
        if split := _stated_split(name.removeprefix(base)):
            own = [each for each in below if _stated_split(posixpath.dirname(each.removeprefix(base))) == split]
            return base, own or below
        return base, below


def check_selected_columns(params: DatasetParams, account: Inventory, where: Path) -> None:
    """Refuse a `dataset.params.*_column` that none of the tables or JSON sidecars that were read has."""
    groups = account.to_json().get("columns", {"used": [], "skipped": []})
    columns = [name for group in (*groups["used"], *groups["skipped"]) for name in group["examples"]]
    for role in ("label", "text"):
        if (wanted := getattr(params, f"{role}_column")) and columns and not choose_column(columns, role, params):
            raise UserError(
                f"{where} has no column '{wanted}'. Its columns are {', '.join(columns[:50])}. "
                f"Set dataset.params.{role}_column."
            )


def passed_over(name: str) -> str:
    """Return the reason for not reading a file of this kind."""
    kind = kind_of(Path(name))
    if kind in (".heic", ".heif", ".hif", ".jxl", ".jp2", ".tga", ".psd", ".svg", ".exr", ".dng", ".cr2", ".nef"):
        return "not read; convert to JPEG or PNG"
    return "not read; unpack first" if kind in (".zip", ".gz", ".tgz", ".7z", ".rar") else "not read"


def _stated_split(name: str) -> str | None:
    return split_in(name) if any(word in SPLITS for word in re.findall(r"[a-z]+", name.lower())) else None
