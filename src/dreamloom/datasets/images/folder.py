"""Images as files, with classes as subfolders, and with captions or labels in sidecar files or tables."""

import bisect
import posixpath
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np

from dreamloom.config.schema import DatasetParams
from dreamloom.datasets import tables
from dreamloom.datasets.account import kind_of
from dreamloom.datasets.files import Unreadable, check_fetched, is_lfs_pointer, read_text
from dreamloom.datasets.folders import SPLITS, natural_order, split_in
from dreamloom.datasets.images import captions
from dreamloom.datasets.images.decode import SUFFIXES, CorruptError
from dreamloom.datasets.images.source import OTHER_SPLITS, ImageSource
from dreamloom.datasets.pairing import NameIndex, match_table

MAX_UNNAMED_TABLES = 50  # More files of one kind are taken for stray sidecars, unless their names say otherwise.
SPLIT_COLUMNS = ("split", "subset", "partition", "set", "phase")
_TABLE_NAME = re.compile(r"metadata|caption|label|annotation|prompt", re.IGNORECASE)


class FolderSource(ImageSource):
    format = "folder"

    def __init__(self, root: Path, names: list[str], files: list[str], bases: list[str], params: DatasetParams) -> None:
        """`names` are the images to use, among all `files`. The classes are the folders directly below `bases`."""
        super().__init__(root, names)
        self._params, self.bounds = params, np.arange(len(names) + 1)
        self._bases = sorted((_class_parent(base and f"{base}/", names) for base in bases), key=len, reverse=True)
        if all(is_lfs_pointer(root / name) for name in names):
            check_fetched(root / names[0])
        self._captions: dict[str, str] = {}  # an image's caption file, which is read with the image
        self._stated: dict[str, captions.Annotation] = {name: {} for name in names}
        self.splits: dict[str, str] = {}  # of the images that a `split` column or a table such as `val.csv` assigns
        pictures = sorted(name for name in files if name.lower().endswith(SUFFIXES))
        others = [name for name in files if not name.lower().endswith(SUFFIXES)]
        sidecars = self._read_sidecars(pictures, others)
        self._read_tables(pictures, [name for name in others if name not in sidecars])
        captions.check_columns(captions.columns_in(self.account), params, root)
        captioned = [name in self._captions or "text" in self._stated[name] for name in names]
        self.has_text = any(captioned)
        self._choose_labels()
        captions.account_for_samples(self.account, map(bool, self._labels), captioned)

    def picture(self, index: int) -> bytes:
        return self._read(self.names[index])

    def label_and_text(self, index: int) -> tuple[str | None, str | None]:
        name = self.names[index]
        own = captions.as_text(self._read(self._captions[name])) if name in self._captions else None
        return self._labels[index], own or self._stated[name].get("text")

    def describe(self, index: int) -> str:
        return str(self.root / self.names[index])

    def keep_classes(self, classes: Collection[str]) -> None:
        if not set(self.labels) <= set(classes) and set(map(self._folder, self.names)) <= {*classes, None}:
            self._set_labels(list(map(self._folder, self.names)))

    def _read(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def _read_sidecars(self, pictures: list[str], others: list[str]) -> set[str]:
        """Pair the images with their sidecars, and return the names of all sidecars."""
        used, unselected = set[str](), set[str]()
        for picture, own in captions.pair_sidecars(pictures, others).items():
            (used if picture in self._stated else unselected).update(own.values())
            if picture not in self._stated:
                self.unselected.skip("files", OTHER_SPLITS, picture)
            elif own:
                self._captions |= {picture: own["text"]} if "text" in own else {}
                self._stated[picture], unread = captions.read_sidecars(own, self._read, self._params, self.account)
                self.damaged |= {str(self.root / name): reason for name, reason in unread.items()}
        self.account.use("files", "pictures", count=len(self.names))
        self.account.use("files", "sidecars", count=len(used))
        self.unselected.skip("files", OTHER_SPLITS, count=len(unselected - used))
        return used | unselected

    def _read_tables(self, pictures: list[str], others: list[str]) -> None:
        """Read those of the other files that are tables, such as `metadata.jsonl`, and account for them all."""
        kinds = Counter(kind_of(Path(name)) for name in others)
        # A table nearer to its images wins, and of two in one folder the one with a usual name.
        for name in sorted(others, key=lambda name: (-name.count("/"), not _TABLE_NAME.search(Path(name).name))):
            path = self.root / name
            kind, named = kind_of(path), bool(_TABLE_NAME.search(path.name))
            try:
                if kind not in (*tables.SUFFIXES, *tables.OTHER_WORKBOOKS, ".txt"):
                    self.account.skip_file(path, captions.skip_reason(name))
                elif kinds[kind] > MAX_UNNAMED_TABLES and not named:
                    self.account.skip_file(path, "with no picture of its name")
                elif not (self._read_list(path, *(scope := _scope(name, pictures))) or self._read_table(path, *scope)):
                    self.account.skip_file(path, "naming no picture")
            except (Unreadable, CorruptError) as error:
                reason = getattr(error, "reason", str(error))
                if path.stem.lower() == "metadata" and kind not in (".json", ".txt"):
                    raise Unreadable(path, reason) from None
                if named:
                    self.damaged[str(path)] = reason
                self.account.skip_file(path, "not a readable table" if named else "naming no picture")

    def _read_list(self, path: Path, base: str, scope: list[str]) -> bool:
        """Read a list such as `val.txt`, whose lines start with an image's name. Returns whether the file is one."""
        split = _stated_split(path.name) if kind_of(path) in (".txt", ".csv") else None
        lines = [line for each in read_text(path).split("\n") if (line := each.strip(' \t",;'))] if split else []
        if not split or re.search("[,;\t|]", "".join(lines)):  # It has columns.
            return False
        index = NameIndex(each.removeprefix(base) for each in scope)
        found = [name for line in lines if (name := index.find(line) or index.find(line.partition(" ")[0]))]
        if 2 * len(found) <= len(lines):
            return False
        for name in found:
            self._assign(base + name, split)
        self.account.use("files", "lists of splits", path)
        return True

    def _assign(self, picture: str, split: str) -> None:
        if self.splits.get(picture, "train") == "train":  # An image in two splits is not trained on.
            self.splits[picture] = split

    def _read_table(self, path: Path, base: str, scope: list[str]) -> bool:
        """Annotate the images of `scope` that the table names, and return whether it names any."""
        files, params = [each.removeprefix(base) for each in scope], self._params
        wanted = filter(None, (params.image_column, params.label_column, params.text_column))
        names = (*wanted, *captions.USUAL_COLUMNS["label"], *captions.USUAL_COLUMNS["text"])
        # Names without a suffix must cover half of the images, since class numbers would match too.
        table, column, matches = match_table(path, files, SUFFIXES, names, params.image_column, len(files) // 2)
        if column is None:
            return False
        others, split = [each for each in table.columns if each != column], table.find(SPLIT_COLUMNS)
        label, text = (captions.choose_column(others, role, params) for role in ("label", "text"))
        self.account.merge(table.account)
        roles = {"file name": column, "label": label, "text": text, "split": split}
        captions.account_for_columns(self.account, table.columns, roles)
        for row, where, listed, found in matches:
            picture, own = base + (found or ""), captions.annotation_of(row.get(label or ""), row.get(text or ""))
            stated = _stated_split(str(row.get(split)) if split else path.name)
            if found and stated:
                self._assign(picture, stated)
            if found is None:
                self.account.skip("rows", "naming no picture, or several", f"{where}: {listed[:80]}")
            elif picture not in self._stated:
                self.unselected.skip("rows", "for pictures of other splits or subsets", where)
            elif not own and stated:
                self.account.use("rows", "splits")
            elif not own:
                self.account.skip("rows", "with no caption or label", where)
            elif own.keys() <= self._stated[picture].keys():
                self.account.skip("rows", "for a picture that has its caption or label already", where)
            else:
                self._stated[picture] = own | self._stated[picture]
                self.account.use("rows", "captions and labels")
        self.account.use("files", "tables", path)
        return True

    def _choose_labels(self) -> None:
        """Use the stated labels, unless there are class folders which they only rename, or cover less than half of."""
        folders, labels = list(map(self._folder, self.names)), [own.get("label") for own in self._stated.values()]
        stated = [(folder, label) for folder, label in zip(folders, labels, strict=True) if label]
        renamed, names = {folder for folder, _ in stated}, {label for _, label in stated}
        renaming = None not in renamed and 1 < len(renamed) == len(names) == len(set(stated))
        few = 2 * len(stated) < len(self.names) and len(set(folders) - {None}) > 1
        self._set_labels(folders if not stated or renaming or few else labels)
        if few and not renaming:
            self.account.skip("rows", "labels for too few pictures to replace the class folders", count=len(stated))

    def _set_labels(self, labels: list[str | None]) -> None:
        self._labels, self.labels = labels, tuple(sorted(filter(None, set(labels)), key=natural_order))

    def _folder(self, name: str) -> str | None:
        base = next(base for base in self._bases if name.startswith(base))
        folder, slash, _ = name.removeprefix(base).partition("/")
        return folder if slash else None


def _class_parent(base: str, names: list[str]) -> str:
    """Extend `base` past single folders above the class folders, as left by unpacking an archive."""
    inside = [name for name in names if name.startswith(base)]
    shared = posixpath.commonpath(inside) + "/" if len(inside) > 1 else "/"
    return shared if shared != "/" and all("/" in name.removeprefix(shared) for name in inside) else base


def _scope(table: str, pictures: list[str]) -> tuple[str, list[str]]:
    """Return the nearest folder above a table that has some of the sorted `pictures`, and those.

    A table named after a split, such as `val.csv`, is limited to that split's folders if there are any.
    """
    folder, base = table, ""
    below: list[str] = []
    while folder and not below:
        folder = posixpath.dirname(folder)
        base = f"{folder}/" if folder else ""
        start, stop = (bisect.bisect_left(pictures, base + end) for end in ("", "\U0010ffff"))
        below = pictures[start:stop]
    if split := _stated_split(table.removeprefix(base)):
        below = [each for each in below if _stated_split(posixpath.dirname(each.removeprefix(base))) == split] or below
    return base, below


def _stated_split(name: str) -> str | None:
    return split_in(name) if any(word in SPLITS for word in re.findall(r"[a-z]+", name.lower())) else None
