"""Pictures as files, with classes as subfolders, and with captions or labels in sidecar files or tables."""

import posixpath
from collections.abc import Collection
from pathlib import Path

from dreamloom.config.schema import DatasetParams
from dreamloom.datasets.files import check_fetched, is_lfs_pointer
from dreamloom.datasets.folders import natural_order
from dreamloom.datasets.images.captions import Annotation, Sidecars, account_for_samples, as_label, read_json_sidecar
from dreamloom.datasets.images.decode import SUFFIXES, CorruptError, decode_text
from dreamloom.datasets.images.metadata import MetadataTables, check_selected_columns
from dreamloom.datasets.images.source import OTHER_SPLITS, Source


class FolderSource(Source):
    format = "folder"

    def __init__(self, root: Path, names: list[str], files: list[str], bases: list[str], params: DatasetParams) -> None:
        """`names` are the pictures to use, among all `files`. The classes are the folders directly below `bases`."""
        super().__init__(root, names)
        self._bases = sorted(
            (_class_parent(f"{base}/" if base else "", names) for base in bases), key=len, reverse=True
        )
        self._set_shards([1] * len(names))
        if all(is_lfs_pointer(root / name) for name in names):
            check_fetched(root / names[0])
        self._captions: dict[str, str] = {}  # a picture's caption file, which is read with the picture
        self._annotations: dict[str, Annotation] = {}
        self._corrupt: dict[str, str] = {}
        pictures = [name for name in files if name.lower().endswith(SUFFIXES)]
        others = [name for name in files if not name.lower().endswith(SUFFIXES)]
        sidecars = self._read_sidecars(pictures, others, params)
        self._read_tables(pictures, [name for name in others if name not in sidecars], params)
        check_selected_columns(params, self.account, root)
        captioned = [name in self._captions or bool(self._annotation(name).text) for name in names]
        self.has_text = any(captioned)
        self._choose_labels()
        account_for_samples(self.account, (bool(self._label(name)) for name in names), captioned)

    def picture(self, index: int) -> bytes:
        return (self.root / self.names[index]).read_bytes()

    def label_and_text(self, index: int) -> tuple[str | None, str | None]:
        name = self.names[index]
        if name in self._corrupt:
            raise CorruptError(self._corrupt[name])
        own = decode_text((self.root / self._captions[name]).read_bytes()) if name in self._captions else None
        return self._label(name), own or self._annotation(name).text

    def describe(self, index: int) -> str:
        return str(self.root / self.names[index])

    def keep_classes(self, classes: Collection[str]) -> None:
        if not set(self.labels) <= set(classes) and set(map(self._folder, self.names)) <= {*classes, None}:
            self._use_labels(from_folders=True)

    def _read_sidecars(self, pictures: list[str], others: list[str], params: DatasetParams) -> set[str]:
        """Pair the pictures with their sidecars, and return the names of all sidecars."""
        chosen, used, unselected = set(self.names), set[str](), set[str]()
        for picture, own in zip(pictures, Sidecars(others).pair(pictures), strict=True):
            (used if picture in chosen else unselected).update(own.values())
            if picture not in chosen:
                self.unselected.skip("files", OTHER_SPLITS, picture)
                continue
            if "text" in own:
                self._captions[picture] = own["text"]
            try:
                if "json" in own:
                    content = (self.root / own["json"]).read_bytes()
                    self._annotations[picture] = read_json_sidecar(content, params, self.account)
            except (CorruptError, OSError) as error:  # The picture may have its caption elsewhere, so it stays in.
                self.damaged[str(self.root / own["json"])] = getattr(error, "strerror", None) or str(error)
            try:
                if "label" in own:
                    label = as_label((self.root / own["label"]).read_bytes())
                    self._annotations[picture] = Annotation(label).over(self._annotation(picture))
            except (CorruptError, OSError):
                self._corrupt[picture] = "its .cls cannot be read"
        self.account.use("files", "pictures", count=len(chosen))
        self.account.use("files", "sidecars", count=len(used))
        self.unselected.skip("files", OTHER_SPLITS, count=len(unselected - used))
        return used | unselected

    def _read_tables(self, pictures: list[str], others: list[str], params: DatasetParams) -> None:
        tables = MetadataTables(self.root, pictures, self.names, params)
        tables.read(others)
        for picture, listed in tables.annotations.items():
            self._annotations[picture] = self._annotation(picture).over(listed)
        self.account.merge(tables.account)
        self.unselected.merge(tables.unselected)
        self.damaged |= tables.damaged

    def _choose_labels(self) -> None:
        """Use the stated labels, unless there are class folders which they only rename, or cover less than half of."""
        stated = [(self._folder(name), own.label) for name, own in self._annotations.items() if own.label]
        folders, labels = {folder for folder, _ in stated}, {label for _, label in stated}
        renaming = None not in folders and 1 < len(folders) == len(labels) == len(set(stated))
        few = 2 * len(stated) < len(self.names) and len(set(map(self._folder, self.names)) - {None}) > 1
        self._use_labels(from_folders=not stated or renaming or few)
        if stated and few and not renaming:
            self.account.skip("rows", "labels for too few pictures to replace the class folders", count=len(stated))

    def _use_labels(self, from_folders: bool) -> None:
        self._from_folders = from_folders
        self.labels = tuple(sorted(filter(None, set(map(self._label, self.names))), key=natural_order))

    def _annotation(self, name: str) -> Annotation:
        return self._annotations.get(name, Annotation())

    def _label(self, name: str) -> str | None:
        return self._folder(name) if self._from_folders else self._annotation(name).label

    def _folder(self, name: str) -> str | None:
        base = next(base for base in self._bases if name.startswith(base))
        folder, slash, _ = name.removeprefix(base).partition("/")
        return folder if slash else None


def _class_parent(base: str, names: list[str]) -> str:
    """Extend `base` past single folders above the class folders, as left by unpacking an archive."""
    inside = [name for name in names if name.startswith(base)]
    shared = posixpath.commonpath(inside) + "/" if len(inside) > 1 else "/"
    return shared if shared != "/" and all("/" in name.removeprefix(shared) for name in inside) else base
