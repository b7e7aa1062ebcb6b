"""The files beside recordings: the tables and texts of each video, lists of captions, and camera calibration."""

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, read_json, read_text
from dreamloom.datasets.pairing import Match, NameIndex, folded, match_table
from dreamloom.datasets.recordings import action_tables, video
from dreamloom.datasets.recordings.cameras import Size
from dreamloom.datasets.recordings.columns import role_of
from dreamloom.datasets.recordings.recording import ReaderContext, as_text

CALIBRATION = "calibration.json"
TEXT_SUFFIXES = (".txt", ".caption")
SUFFIXES = (*action_tables.SUFFIXES, *TEXT_SUFFIXES)
_TEXT_COLUMNS = ("text", "caption", "prompt", "instruction", "task", "description", "captions", "label", "name")
_LIST_NAME = re.compile(r"(.*[._ -])?(metadata|captions?|prompts?|labels|texts|instructions|annotations|descriptions)")
# Folders that sort the files of the same episodes by kind.
_TEXT_FOLDERS = ("captions", "texts", "prompts", "metas", "labels", "annotations")
_KIND_FOLDERS = ("videos", "clips", "actions", *_TEXT_FOLDERS)
_ENDING = re.compile(rf"({'|'.join(map(re.escape, video.SUFFIXES))})?([._ -](action|caption|prompt|text)s?)?$")

Folders = Mapping[Path, list[Path]]


class Sidecars:
    """Pairs the `clips` and their folders with the tables and texts among the files of `folders`."""

    def __init__(self, root: Path, folders: Folders, clips: Folders, context: ReaderContext) -> None:
        self._root, self._by_stem = root, dict[tuple[Path, str], list[Path]]()
        self.in_folder = {folder: list(filter(_is_sidecar, files)) for folder, files in folders.items()}
        every = [path for paths in self.in_folder.values() for path in paths]
        for path in every:
            for stem in {folded(path.stem), _ENDING.sub("", folded(path.stem), count=1)}:
                self._by_stem.setdefault((self._base(path), stem), []).append(path)
        self.of_video = {path: self.named(path, path.stem) for paths in clips.values() for path in paths}
        self.paired = {path for paths in self.of_video.values() for path in paths}
        self.captions: dict[Path, str] = {}  # of videos and episode folders, from lists
        below: dict[Path, list[Path]] = {}  # each folder's videos and episode folders, at any depth
        for target in (*self.of_video, *clips):
            for folder in target.parents:
                below.setdefault(folder, []).append(target)
        for path in [path for path in every if path not in self.paired]:
            # In the top folder, where there are few tables to try, a table of any name may be a list.
            is_list, base = _LIST_NAME.fullmatch(path.stem.lower()), self._base(path)
            if is_list or (path.parent == root and is_table(path) and role_of(path.stem) != "action"):
                try:
                    self._read_list(path, {t.relative_to(base).as_posix(): t for t in below.get(base, ())}, context)
                except Unreadable as error:
                    if is_list:
                        context.damaged(error)

    def named(self, path: Path, stem: str) -> list[Path]:
        """Return the sidecars of this stem that lie beside `path`, or in a folder parallel to its own."""
        return self._by_stem.get((self._base(path), folded(stem)), [])

    def _base(self, path: Path) -> Path:
        parts = path.parent.relative_to(self._root).parts if path.parent.is_relative_to(self._root) else ("..",)
        return self._root.joinpath(*(part for part in parts if part.lower() not in _KIND_FOLDERS))

    def _read_list(self, path: Path, targets: dict[str, Path], context: ReaderContext) -> None:
        """Take the texts of a table, or of a text file beside a list of videos. One that names no target is ignored."""
        own, text = context.fork(), "text"
        if path.suffix.lower() in TEXT_SUFFIXES:
            listing = next(filter(Path.is_file, map(path.with_name, ("videos.txt", "video.txt"))), None)
            matches = _match_lines(path, listing, NameIndex(targets)) if listing else []
            own.files.add(listing or path)
        else:
            table, name, matches = match_table(path, targets, video.SUFFIXES, _TEXT_COLUMNS)
            text = table.find(each for each in _TEXT_COLUMNS if table.find([each]) != name) or ""
            own.account.merge(table.account)
            own.count_columns(table.columns, (name, text))
        if not (text and any(match.file for match in matches)):
            return
        self.in_folder[path.parent].remove(path)
        context.files.add(path)
        context.keep(own)
        if unmatched := [f"{where} ({listed[:80]})" for _, where, listed, file in matches if file is None]:
            context.warn(f"{len(unmatched):,} caption(s) name no video, or several, such as {unmatched[0]}.")
        for row, where, _, file in matches:
            if file is None:
                context.account.skip("rows", "captions that name no video, or several", where)
            elif not (caption := _text_in(row.get(text))) or targets[file] in self.captions:
                context.account.skip("rows", "further captions of a video" if caption else "empty captions", where)
            else:
                self.captions[targets[file]] = caption
                context.account.use("rows", "captions")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in action_tables.SUFFIXES


def tables_of(clip: Path, sidecars: Iterable[Path]) -> list[Path]:
    """Return a video's action tables: those named `actions`, or else all that are not in a folder of texts."""
    found = [path for path in sidecars if path.parent == clip.parent or path.parent.name.lower() not in _TEXT_FOLDERS]
    found = list(filter(is_table, found))
    return [path for path in found if role_of(path.stem) == "action"] or found


def text_of(sidecars: list[Path], context: ReaderContext) -> str:
    """Return the first text in a text file, or else in JSON metadata that is no action table."""
    texts = sorted((path for path in sidecars if not is_table(path)), key=lambda path: role_of(path.stem) != "text")
    for path in texts + [path for path in sidecars if path.suffix.lower() == ".json"]:
        try:
            text = _text_in(read_text(path) if path in texts else read_json(path))
        except Unreadable:
            if path in texts:
                raise
            continue  # It need not be about this video, and is reported as passed over.
        if text:
            context.files.add(path)
            return text
    return ""


def _is_sidecar(path: Path) -> bool:
    """Excel keeps a file ~$NAME beside a workbook that is open."""
    return path.suffix.lower() in SUFFIXES and path.name.lower() != CALIBRATION and not path.name.startswith("~$")


def _match_lines(path: Path, listing: Path, index: NameIndex) -> list[Match]:
    """Pair the lines of a text file with those of a list of videos."""
    texts, names = (read_text(each).strip().split("\n") for each in (path, listing))
    if len(texts) != len(names):
        raise Unreadable(path, f"it has {len(texts)} lines, and {listing.name} has {len(names)}")
    pairs = [(n, name, text) for n, (name, text) in enumerate(zip(names, texts, strict=True), 1) if name.strip()]
    return [Match({"text": text}, f"{path} line {n}", name, index.find(name)) for n, name, text in pairs]


def _text_in(value: object) -> str:
    """Return the text of a cell, or of a JSON object under one of the usual keys."""
    if isinstance(value, dict):
        by_key = {key.casefold(): each for key, each in value.items()}
        return as_text([as_text(by_key.get(key)) for key in _TEXT_COLUMNS if key != "name"])
    return str(value) if type(value) is int else as_text(value)


class Calibrations:
    """Camera intrinsics and extrinsics, from the nearest `calibration.json` above an episode."""

    def __init__(self, root: Path) -> None:
        self._root, self._read = root, functools.lru_cache(64)(read_json)
        self._in_folder = functools.cache(lambda folder: list(folder.glob("[cC]*.[jJ][sS][oO][nN]")))

    def of(self, place: Path, sizes: dict[str, tuple[Size, Size]], context: ReaderContext) -> dict[str, Any]:
        """Return the calibration of each camera that has one. `sizes` has its original and its stored size."""
        folders = (folder for folder in (place, *place.parents) if folder.is_relative_to(self._root))
        path = next((each for f in folders for each in self._in_folder(f) if each.name.lower() == CALIBRATION), None)
        if path is None:
            return {}
        context.files.add(path)
        with as_unreadable(path, KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError):
            stated = {name.casefold(): each for name, each in self._read(path).items() if each is not None}
            named = [name for name in sizes if name.casefold() in stated]
            if not named:
                context.warn(f"{path} has no entry for the camera(s) {', '.join(sizes)}.")
            return {name: _calibration(path, name, stated[name.casefold()], *sizes[name]) for name in named}


def _calibration(path: Path, camera: str, stated: dict[str, Any], original: Size, stored: Size) -> dict[str, Any]:
    intrinsics, pose = (as_rows(stated[key], path, key) for key in ("intrinsics", "camera_to_world"))
    if intrinsics.shape != (3, 3) or pose.shape not in ((3, 4), (4, 4)):
        raise Unreadable(path, f"'{camera}' must have 3×3 intrinsics and a 4×4 camera_to_world")
    if min(intrinsics[0, 0], intrinsics[1, 1]) <= 0 or intrinsics[1, 0] or intrinsics[2].tolist() != [0, 0, 1]:
        raise Unreadable(path, f"the intrinsics of '{camera}' must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
    if not np.allclose(pose[:3, :3].T @ pose[:3, :3], np.eye(3), atol=0.02) or pose[3:, :3].any():
        raise Unreadable(path, f"the camera_to_world of '{camera}' must be a rotation and a position")
    height, width = as_rows(stated.get("size", original), path, "size").ravel().tolist()
    return {"intrinsics": resized_intrinsics(intrinsics, (height, width), stored), "camera_to_world": pose[:3].tolist()}


def resized_intrinsics(intrinsics: np.ndarray, old: tuple[int, ...], new: tuple[int, ...]) -> list[list[float]]:
    """Return the intrinsics after resizing: x' = scale · (x + ½) − ½, as pixel centres are integers in OpenCV."""
    scale_y, scale_x = new[0] / old[0], new[1] / old[1]
    return ([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]] @ intrinsics).tolist()
