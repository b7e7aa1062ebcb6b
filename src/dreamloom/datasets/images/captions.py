"""Captions and labels in an image's sidecar files, and in the cells of a table or a JSON object."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dreamloom.config.schema import DatasetParams
from dreamloom.core.errors import UserError
from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.files import Unreadable, parse_json
from dreamloom.datasets.images.decode import CorruptError, decode_text
from dreamloom.datasets.pairing import folded

TEXT_SUFFIXES = (".txt", ".caption", ".text")
SIDECAR_SUFFIXES = {"text": TEXT_SUFFIXES, "label": (".cls",), "json": (".json",)}
USUAL_COLUMNS = {
    "image": ("image", "img", "jpg", "png", "webp", "jpeg"),
    "label": ("label", "fine_label", "cls", "labels", "class", "category", "class_name", "class_id"),
    "text": ("text", "caption", "txt", "prompt", "captions", "description", "alt_text"),
}
UNUSED_COLUMN = "not read; dataset.params.text_column or label_column can select one"
# `images/a.png` pairs with `captions/a.txt`. A folder `labels` is not among these, since it holds boxes.
_ROLE_FOLDER = re.compile(r"(?<![^/])(image|img|picture|photo|caption|text|txt|prompt)s?/")


class Annotation(NamedTuple):
    label: str | None = None
    text: str | None = None

    def or_else(self, other: "Annotation") -> "Annotation":
        return Annotation(self.label or other.label, self.text or other.text)


class Sidecars:
    """Finds the sidecar files of images, among relative POSIX paths."""

    def __init__(self, names: Iterable[str]) -> None:
        roles = {suffix: role for role, suffixes in SIDECAR_SUFFIXES.items() for suffix in suffixes}
        self._names: dict[tuple[str, int, str], str] = {}
        for name in sorted(names, key=lambda name: not name.lower().endswith(".txt")):
            stem, suffix = posixpath.splitext(name)
            if role := roles.get(suffix.lower()):
                for strictness, key in enumerate(_keys(stem)):
                    self._names.setdefault((role, strictness, key), name)

    def pair(self, pictures: list[str]) -> list[dict[str, str]]:
        """Return each image's sidecars by role: `a.png.txt`, else `a.txt`, else one in another case or folder.

        A file that matches some image more strictly is not given to another.
        """
        paired: list[dict[str, str]] = [{} for _ in pictures]
        roles = {role for role, _, _ in self._names}
        taken: set[str] = set()
        for strictness in range(3) if roles else ():
            for picture, own in zip(pictures, paired, strict=True):
                for stem in (picture, posixpath.splitext(picture)[0]) if len(own) < len(roles) else ():
                    key = _keys(stem)[strictness] if strictness else stem
                    for role in roles - own.keys():
                        if (name := self._names.get((role, strictness, key))) and name not in taken:
                            own[role] = name
            taken = {name for own in paired for name in own.values()}
        return paired


def _keys(stem: str) -> tuple[str, str, str]:
    return stem, folded(stem), _ROLE_FOLDER.sub("", folded(stem))


def choose_column(names: Iterable[str], role: str, params: DatasetParams) -> str | None:
    """Return the column that `dataset.params` selects for the role, or else the first with a usual name."""
    names, wanted = list(names), getattr(params, f"{role}_column")
    by_folded = {folded(name.strip()): name for name in names}
    if wanted:
        return wanted if wanted in names else by_folded.get(folded(wanted))
    return next((by_folded[each] for each in USUAL_COLUMNS[role] if each in by_folded), None)


def account_for_columns(account: Inventory, names: Iterable[str], roles: dict[str, str | None]) -> None:
    used = {name: role for role, name in roles.items()}
    for name in names:
        if name in used:
            account.use("columns", used[name], name)
        else:
            account.skip("columns", UNUSED_COLUMN, name)


def read_json_sidecar(content: bytes, params: DatasetParams, account: Inventory) -> Annotation:
    """Read an object with a caption or a label, or a bare caption. Raises `CorruptError`."""
    try:
        value = parse_json(decode_text(content, one_line=False), "")
    except Unreadable as error:
        raise CorruptError(f"its .json cannot be read: {error.reason}") from None
    if not isinstance(value, dict):
        return Annotation(text=as_text(value))
    label, text = (choose_column(value, role, params) for role in ("label", "text"))
    account_for_columns(account, value, {"label": label, "text": text})
    return Annotation(as_label(value.get(label)), as_text(value.get(text)))


def as_text(value: object) -> str | None:
    """Return a cell as one line. A list gives its first caption, and an object its usual text key."""
    if isinstance(value, dict):
        return as_text(value.get(choose_column(value, "text", DatasetParams())))
    if isinstance(value, list):
        return next(filter(None, map(as_text, value)), None)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = decode_text(value) if isinstance(value, bytes) else " ".join(str(value).split())
    return text.encode(errors="replace").decode() or None  # JSON may hold half a surrogate pair.


def as_label(value: object) -> str | None:
    """Return a cell as a class name, or None for a list or an object. 3.0, as pandas writes it, is class 3."""
    text = None if isinstance(value, dict | list) else as_text(value)
    return text and re.sub(r"\A(-?\d+)[.,]0+\Z", r"\1", text)


def account_for_samples(account: Inventory, labelled: Iterable[bool], captioned: Iterable[bool]) -> None:
    kinds = {(1, 1): "a caption and a label", (1, 0): "a label", (0, 1): "a caption", (0, 0): "no caption or label"}
    for kind, count in Counter(zip(labelled, captioned, strict=True)).items():
        account.use("samples", f"with {kinds[kind]}", count=count)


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


def skip_reason(name: str) -> str:
    """Return the reason for not reading a file of this kind."""
    kind = kind_of(Path(name))
    if kind in (".heic", ".heif", ".hif", ".jxl", ".jp2", ".tga", ".psd", ".svg", ".exr", ".dng", ".cr2", ".nef"):
        return "not read; convert to JPEG or PNG"
    return "not read; unpack first" if kind in (".zip", ".gz", ".tgz", ".7z", ".rar") else "not read"
