"""Captions and labels in an image's sidecar files, and in the cells of a table or a JSON object."""

import json
import math
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from dreamloom.config.schema import DatasetParams
from dreamloom.core.errors import UserError
from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.files import LFS_ADVICE, Unreadable, is_lfs_pointer, parse_json
from dreamloom.datasets.images.decode import CorruptError, reason_of
from dreamloom.datasets.pairing import folded

SIDECAR_ROLES = {".txt": "text", ".caption": "text", ".text": "text", ".cls": "label", ".json": "json"}
USUAL_COLUMNS = {
    "image": ("image", "img", "jpg", "png", "webp", "jpeg"),
    "label": ("label", "fine_label", "cls", "labels", "class", "category", "class_name", "class_id"),
    "text": ("text", "caption", "txt", "prompt", "captions", "description", "alt_text"),
}
MAX_LABEL_BYTES = 256
# `images/a.png` pairs with `captions/a.txt`. A folder `labels` is not among these, since it holds boxes.
_ROLE_FOLDER = re.compile(r"(?<![^/])(image|img|picture|photo|caption|text|txt|prompt)s?/")

Annotation = dict[str, str]  # an image's "label" and "text", where it has them


def pair_sidecars(pictures: list[str], names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return each image's sidecars by role: `a.png.txt`, else `a.txt`, else one in another case or folder.

    A file that matches some image more strictly is not given to another.
    """
    paired: dict[str, dict[str, str]] = {picture: {} for picture in pictures}
    free = sorted(filter(sidecar_role, names), key=lambda name: not name.lower().endswith(".txt"))
    for spelling in (str, folded, lambda stem: _ROLE_FOLDER.sub("", folded(stem))):
        by_stem: dict[str, dict[str, str]] = {}
        for name in free:
            by_stem.setdefault(spelling(posixpath.splitext(name)[0]), {}).setdefault(sidecar_role(name), name)
        for picture in pictures if free else ():
            for stem in (picture, posixpath.splitext(picture)[0]):
                paired[picture] = by_stem.get(spelling(stem), {}) | paired[picture]
        taken = {name for own in paired.values() for name in own.values()}
        free = [name for name in free if name not in taken]
    return paired


def sidecar_role(name: str) -> str:
    """Return "text", "label" or "json" by a file's suffix, or "" if it is no sidecar."""
    return SIDECAR_ROLES.get(posixpath.splitext(name)[1].lower(), "")


def read_sidecars(
    own: Mapping[str, str], read: Callable[[str], bytes], params: DatasetParams, account: Inventory
) -> tuple[Annotation, dict[str, str]]:
    """Return what an image's `.json` and `.cls` state, and by name why either cannot be read."""
    annotation: Annotation = {}
    damaged = {}
    for role in filter(own.get, ("json", "label")):
        try:
            content = read(own[role])
            if role == "label" and len(content) > MAX_LABEL_BYTES:
                raise CorruptError("it is too long for a class name")
            annotation |= from_json(content, params, account) if role == "json" else annotation_of(label=content)
        except (CorruptError, OSError) as error:  # The image may have its caption elsewhere, so it stays in.
            damaged[own[role]] = reason_of(error)
    return annotation, damaged


def from_json(content: bytes, params: DatasetParams, account: Inventory) -> Annotation:
    """Read an object with a caption or a label, or a bare caption. Raises `CorruptError`."""
    try:
        value = parse_json(_decoded(content), "")
    except Unreadable as error:
        raise CorruptError(error.reason) from None
    if not isinstance(value, dict):
        return annotation_of(text=value)
    label, text = (choose_column(value, role, params) for role in ("label", "text"))
    account_for_columns(account, value, {"label": label, "text": text})
    return annotation_of(value.get(label), value.get(text))


def annotation_of(label: Any = None, text: Any = None) -> Annotation:
    """Convert two cells. A list or an object is no label, and 3.0, as pandas writes it, is class 3."""
    label = None if isinstance(label, dict | list) else as_text(label)
    stated = {"label": label and re.sub(r"\A(-?\d+)[.,]0+\Z", r"\1", label), "text": as_text(text)}
    return {role: value for role, value in stated.items() if value}


def as_text(value: object) -> str | None:
    """Return a cell or a file's bytes as one line. A list gives its first caption, and an object its usual text key."""
    if isinstance(value, dict):
        return as_text(value.get(choose_column(value, "text", DatasetParams())))
    if isinstance(value, list):
        return next(filter(None, map(as_text, value)), None)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = " ".join((_decoded(value) if isinstance(value, bytes) else str(value)).split())
    return text.encode(errors="replace").decode() or None  # JSON may hold half a surrogate pair.


def _decoded(content: bytes) -> str:
    if is_lfs_pointer(content):
        raise CorruptError(f"its text is a Git LFS pointer. {LFS_ADVICE}")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise CorruptError("its text is not UTF-8") from None


def choose_column(names: Iterable[str], role: str, params: DatasetParams) -> str | None:
    """Return the column that `dataset.params` selects for the role, or else the first with a usual name."""
    names, wanted = list(names), getattr(params, f"{role}_column")
    by_folded = {folded(name.strip()): name for name in names}
    if wanted:
        return wanted if wanted in names else by_folded.get(folded(wanted))
    return next((by_folded[each] for each in USUAL_COLUMNS[role] if each in by_folded), None)


def check_columns(columns: list[str], params: DatasetParams, where: Path, needs_image: bool = False) -> None:
    """Refuse a `dataset.params.*_column` that is not among the columns that were read, or a missing image column."""
    for role in ("image",) * needs_image + ("label", "text"):
        wanted = getattr(params, f"{role}_column")
        if (columns or needs_image) and (wanted or role == "image") and not choose_column(columns, role, params):
            raise UserError(
                f"{where} has no column '{wanted or role}'. Its columns are {', '.join(columns[:50])}. "
                f"Set dataset.params.{role}_column."
            )


def columns_in(account: Inventory) -> list[str]:
    by_status = account.to_json().get("columns", {})
    return [name for groups in by_status.values() for group in groups for name in group["examples"]]


def account_for_columns(account: Inventory, names: Iterable[str], roles: Mapping[str, str | None]) -> None:
    used = {name: role for role, name in roles.items()}
    for name in names:
        if name in used:
            account.use("columns", used[name], name)
        else:
            account.skip("columns", "not read; dataset.params.text_column or label_column can select one", name)


def account_for_samples(account: Inventory, labelled: Iterable[bool], captioned: Iterable[bool]) -> None:
    kinds = {(1, 1): "a caption and a label", (1, 0): "a label", (0, 1): "a caption", (0, 0): "no caption or label"}
    for kind, count in Counter(zip(labelled, captioned, strict=True)).items():
        account.use("samples", f"with {kinds[kind]}", count=count)


def skip_reason(name: str) -> str:
    """Return the reason for not reading a file of this kind."""
    kind = kind_of(Path(name))
    if kind in (".heic", ".heif", ".hif", ".jxl", ".jp2", ".tga", ".psd", ".svg", ".exr", ".dng", ".cr2", ".nef"):
        return "not read; convert to JPEG or PNG"
    tool = " with gunzip" if kind in (".gz", ".tgz") else ""
    return f"not read; unpack{tool} first" if tool or kind in (".zip", ".7z", ".rar") else "not read"
