"""Texts for videos from a file that lists many: a table, a JSON object by file name, or two parallel text files."""

import re
from collections.abc import Iterable
from pathlib import Path

from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, read_text
from dreamloom.datasets.pairing import NameIndex
from dreamloom.datasets.recordings.recording import as_text
from dreamloom.datasets.tables import SUFFIXES, read_table

_FILE_COLUMNS = ("file_name", "filename", "file", "video", "video_path", "file_path", "path", "media_path")
NAME_COLUMNS = (*_FILE_COLUMNS, "video_name", "video_id", "videoid", "clip", "episode", "name", "id")
TEXT_COLUMNS = ("text", "caption", "prompt", "instruction", "task", "description", "captions", "label", "name")
_LIST_NAME = re.compile(r"(.*[._ -])?(metadata|captions?|prompts?|labels|texts|instructions|annotations|descriptions)")
_NAME_FILES = ("videos.txt", "video.txt")

Listed = tuple[str, str, str]  # a video's name, its text and the location of the row


def is_caption_list(path: Path) -> bool:
    return path.suffix.lower() in (*SUFFIXES, ".txt") and bool(_LIST_NAME.fullmatch(path.stem.lower()))


class Captions:
    """The listed texts of the given videos and episode folders."""

    def __init__(self, targets: Iterable[Path], account: Inventory) -> None:
        self.texts: dict[Path, str] = {}
        self.files: list[Path] = []  # the lists that named a target
        self.unmatched: list[str] = []
        self._account = account
        self._below: dict[Path, list[Path]] = {}  # each folder's targets, at any depth
        for target in targets:
            for folder in target.parents:
                self._below.setdefault(folder, []).append(target)

    def read(self, path: Path, base: Path) -> None:
        """Take the texts of a list, which names targets below `base`. A file that names none is ignored."""
        account, files = Inventory(), [path]
        rows = _read_parallel(files) if path.suffix.lower() == ".txt" else _read_rows(path, account)
        by_name = {target.relative_to(base).as_posix(): target for target in self._below.get(base, ())}
        index = NameIndex(by_name)
        targets = [by_name.get(index.find(name) or "") for name, _, _ in rows]
        if not any(targets):
            return
        self.files += files
        self._account.merge(account)
        for target, (name, text, location) in zip(targets, rows, strict=True):
            where = f"{path} {location}"
            if target is None:
                self.unmatched.append(f"{where} ({name[:80]})")
                self._account.skip("rows", "captions that name no video, or several", where)
            elif not text or target in self.texts:
                self._account.skip("rows", "further captions of a video" if text else "empty captions", where)
            else:
                self.texts[target] = text
                self._account.use("rows", "captions")


def _read_rows(path: Path, account: Inventory) -> list[Listed]:
    table = read_table(path, (*NAME_COLUMNS, *TEXT_COLUMNS))
    account.merge(table.account)
    name = table.find(NAME_COLUMNS)
    text = table.find(each for each in TEXT_COLUMNS if table.find([each]) != name)
    if name is None or text is None:
        if path.suffix.lower() != ".json" or len(table.rows) != 1:
            return []
        return [(key, text_in(value), f"key '{key}'") for key, value in table.rows[0].items()]
    for column in table.columns:
        if column in (name, text):
            account.use("columns", "captions", column)
        else:
            account.skip("columns", "neither a video's name nor its text", column)
    rows = zip(table.rows, table.locations, strict=True)
    return [(str(row.get(name, "")), text_in(row.get(text)), location) for row, location in rows]


def _read_parallel(files: list[Path]) -> list[Listed]:
    """Pair the lines of a text file with those of `videos.txt` beside it, which is appended to `files`."""
    path = files[0]
    files += [each for each in map(path.with_name, _NAME_FILES) if each.is_file()][:1]
    if not files[1:]:
        return []
    texts, names = (read_text(each).strip().split("\n") for each in files)
    if len(texts) != len(names):
        raise Unreadable(path, f"it has {len(texts)} lines, and {files[1].name} has {len(names)}")
    pairs = enumerate(zip(names, texts, strict=True), 1)
    return [(name, as_text(text), f"line {number}") for number, (name, text) in pairs if name.strip()]


def text_in(value: object) -> str:
    """Return the text of a cell, or of a JSON object under one of the usual keys."""
    if isinstance(value, dict):
        by_key = {key.casefold(): each for key, each in value.items()}
        return as_text([as_text(by_key.get(key)) for key in TEXT_COLUMNS if key != "name"])
    return str(value) if type(value) is int else as_text(value)
