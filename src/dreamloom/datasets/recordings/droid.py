"""DROID as Ctrl-World prepares it: `annotation/SPLIT/N.json`, which names its videos and holds states and actions."""

import functools
from pathlib import Path

from dreamloom.datasets.files import Unreadable, as_unreadable, inside, is_lfs_pointer, read_bytes, read_json
from dreamloom.datasets.folders import natural_order
from dreamloom.datasets.recordings.align import from_videos
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Source
from dreamloom.datasets.recordings.roles import role_of
from dreamloom.datasets.recordings.tables import from_columns
from dreamloom.datasets.recordings.video import Videos
from dreamloom.datasets.tables import Table

_LENGTHS = ("video_length", "state_length", "raw_length")  # of the frames, the states and the actions


def is_droid(folder: Path) -> bool:
    return (folder / "annotation").is_dir() and any(map(_names_videos, _annotations(folder)[:8]))


def read_droid(root: Path, context: ReaderContext) -> Source:
    videos = Videos()
    entries = [Entry(path, functools.partial(_open, root, path, videos, context)) for path in _annotations(root)]
    return Source("droid", entries)


def _open(root: Path, path: Path, videos: Videos, context: ReaderContext) -> Recording:
    annotation, timelines = read_json(path), {}
    with as_unreadable(path, KeyError, TypeError):
        files = [inside(root, each["video_path"], path) for each in annotation["videos"]]
    for file in files:
        if context.wants(file.stem) and not file.exists():
            context.damaged(Unreadable(path, f"it names {file}, which is missing"))
        elif context.wants(file.stem):
            timelines[file.stem] = videos.timeline(file)
    if not timelines:
        raise Unreadable(path, f"none of its cameras ({', '.join(file.stem for file in files)}) is there and wanted")
    source, columns = Table(path), {}
    for name, values in annotation.items():
        if name in ("states", "texts", *(context.params.action_keys or ())) or role_of(name) == "action":
            columns[name] = values
        elif name in ("videos", *_LENGTHS):
            source.account.use("columns", "metadata", name)
        else:
            source.account.skip("columns", "not modelled", name)
    table = from_columns(columns, source, context)
    frames, states = min(len(each.stamps) for each in timelines.values()), len(table.state.get("state", ()))
    for key, length in zip(_LENGTHS, (frames, states, table.rows), strict=True):
        if length and annotation.get(key, length) != length:
            context.warn(f"{path} gives a {key} of {annotation[key]}, and the data's is {length}.")
    recording = from_videos(timelines, table, videos, context)
    recording.account = table.account
    recording.files.append(path)
    return recording


def _annotations(root: Path) -> list[Path]:
    found = (*(root / "annotation").glob("*.json"), *(root / "annotation").glob("*/*.json"))
    return sorted((path for path in found if not path.name.startswith(".")), key=lambda path: natural_order(str(path)))


def _names_videos(path: Path) -> bool:
    """Return whether the file has the key "videos". It is not parsed, so a damaged one is found and reported."""
    try:
        return b'"videos"' in read_bytes(path).replace(b"\0", b"")
    except Unreadable:
        return is_lfs_pointer(path)
