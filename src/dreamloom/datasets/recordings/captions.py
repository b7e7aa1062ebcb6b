"""Texts for videos from a file that lists many: a table, a JSON object by file name, or two parallel text files."""

import re
from collections.abc import Iterable
from pathlib import Path

from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, read_text
from dreamloom.datasets.pairing import Match, NameIndex, match_table
from dreamloom.datasets.recordings import video
from dreamloom.datasets.recordings.recording import account_for_columns, as_text
from dreamloom.datasets.tables import SUFFIXES

TEXT_COLUMNS = ("text", "caption", "prompt", "instruction", "task", "description", "captions", "label", "name")
_LIST_NAME = re.compile(r"(.*[._ -])?(metadata|captions?|prompts?|labels|texts|instructions|annotations|descriptions)")
_NAME_FILES = ("videos.txt", "video.txt")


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
        by_name = {target.relative_to(base).as_posix(): target for target in self._below.get(base, ())}
        account, files, text = Inventory(), [path], "text"
        if path.suffix.lower() == ".txt":
            files += [each for each in map(path.with_name, _NAME_FILES) if each.is_file()][:1]
            matches = _match_lines(path, files[1], NameIndex(by_name)) if files[1:] else []
        else:
            table, name, matches = match_table(path, by_name, video.SUFFIXES, TEXT_COLUMNS)
            text = table.find(each for each in TEXT_COLUMNS if table.find([each]) != name) or ""
            account.merge(table.account)
            account_for_columns(account, table.columns, (name, text))
        if not (text and any(match.file for match in matches)):
            return
        self.files += files
        self._account.merge(account)
        for row, where, listed, file in matches:
            if file is None:
                self.unmatched.append(f"{where} ({listed[:80]})")
                self._account.skip("rows", "captions that name no video, or several", where)
            elif not (caption := text_in(row.get(text))) or by_name[file] in self.texts:
                self._account.skip("rows", "further captions of a video" if caption else "empty captions", where)
            else:
                self.texts[by_name[file]] = caption
                self._account.use("rows", "captions")


def _match_lines(path: Path, listing: Path, index: NameIndex) -> list[Match]:
    """Pair the lines of a text file with those of a list of videos."""
    texts, names = (read_text(each).strip().split("\n") for each in (path, listing))
    if len(texts) != len(names):
        raise Unreadable(path, f"it has {len(texts)} lines, and {listing.name} has {len(names)}")
    pairs = enumerate(zip(names, texts, strict=True), 1)
    return [
        Match({"text": text}, f"{path} line {n}", name, index.find(name)) for n, (name, text) in pairs if name.strip()
    ]


def text_in(value: object) -> str:
    """Return the text of a cell, or of a JSON object under one of the usual keys."""
    if isinstance(value, dict):
        by_key = {key.casefold(): each for key, each in value.items()}
        return as_text([as_text(by_key.get(key)) for key in TEXT_COLUMNS if key != "name"])
    return str(value) if type(value) is int else as_text(value)
