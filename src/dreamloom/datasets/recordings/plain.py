"""Plain videos: one file for each episode, or one folder for each episode with a file for each camera."""

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from dreamloom.core.errors import UserError
from dreamloom.datasets.files import Unreadable, read_json, read_text
from dreamloom.datasets.folders import SPLITS
from dreamloom.datasets.pairing import folded
from dreamloom.datasets.recordings import tables
from dreamloom.datasets.recordings.align import from_videos, lengths_match
from dreamloom.datasets.recordings.calibration import FILE as CALIBRATION
from dreamloom.datasets.recordings.captions import Captions, is_caption_list, text_in
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Source, as_text
from dreamloom.datasets.recordings.roles import role_of
from dreamloom.datasets.recordings.video import SUFFIXES, Videos, is_video

CAMERA = "video"
MAX_CAMERAS = 16
TEXT_SUFFIXES = (".txt", ".caption")
# Folders that sort the files of the same episodes by kind.
_TEXT_FOLDERS = ("captions", "texts", "prompts", "metas", "labels", "annotations")
_KIND_FOLDERS = ("videos", "clips", "actions", *_TEXT_FOLDERS)
_SIDECAR_ENDING = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})?([._ -](action|caption|prompt|text)s?)?$")
_CLIP_NAME = re.compile(r"(?<![a-z])(clip|ep|episode|take|demo|run|trial|rec|recording|seg|segment|part)[\W_]?\d")
_VIEWS = "cam|camera|view|wrist|front|top|side|left|right|head|hand|ego|base|overhead|rear|back|rgb|exterior|gripper"
_CAMERA_NAME = re.compile(rf"(.*[\W_])?(({_VIEWS})([\W_]\D*)?|\D*(cam|camera|view|image|img)[\W_]?\d*([\W_]\D*)?)")

Folders = Mapping[Path, list[Path]]


class _Episode(NamedTuple):
    path: Path
    cameras: dict[str, Path]
    sidecars: list[Path]  # its tables and texts


def read_videos(root: Path, folders: Folders, context: ReaderContext) -> Source:
    """Pair the videos with their tables and texts. `folders` maps each folder of no other format to its files."""
    source, videos, clips = Source("videos", []), Videos(), dict[Path, list[Path]]()
    for path in filter(is_video, itertools.chain(*folders.values())):
        if (_is_depth(path) or (path.parent != root and _is_depth(path.parent))) and path.stem not in (
            context.params.cameras or ()
        ):
            context.warn("Videos named as depth are left out, since 8 bits do not hold it. Rename any that are not.")
        else:
            clips.setdefault(path.parent, []).append(path)
    if not clips:
        return source
    sidecars: dict[tuple[Path, str], list[Path]] = {}
    for folder, files in folders.items():
        for path in _sidecars(files):
            for stem in {folded(path.stem), _SIDECAR_ENDING.sub("", folded(path.stem), count=1)}:
                sidecars.setdefault((_pairing_folder(folder, root), stem), []).append(path)

    def named(folder: Path, stem: str) -> list[Path]:
        return sidecars.get((_pairing_folder(folder, root), folded(stem)), [])

    by_video = {path: named(folder, path.stem) for folder in clips for path in clips[folder]}
    paired = {path for paths in by_video.values() for path in paths}
    captions = Captions([*by_video, *clips], source.account)
    for folder, files in folders.items():
        for path in _sidecars(files):
            # In the top folder, where there are few tables to try, a table of any name may be a list.
            is_top_table = folder == root and path.suffix.lower() in tables.SUFFIXES and role_of(path.stem) != "action"
            if path not in paired and (is_caption_list(path) or is_top_table):
                _read_captions(captions, path, _pairing_folder(folder, root), context)
    source.files, lists = captions.files, set(captions.files)
    if captions.unmatched:
        count, example = len(captions.unmatched), captions.unmatched[0]
        context.warn(f"{count:,} caption(s) name no video, or several, such as {example}.")
    names = {path.stem for path in by_video}
    kind = context.params.episodes or ("folders" if names & set(context.params.cameras or ()) - {CAMERA} else None)
    kind = kind or ("folders" if _folders_are_episodes(root, clips, folders, by_video, videos) else "files")
    episodes = []
    for folder, paths in clips.items():
        own = [path for path in _sidecars(folders[folder]) if path not in lists]
        if kind == "folders":
            beside = own + named(folder.parent, folder.name) + [each for path in paths for each in by_video[path]]
            episodes.append(_Episode(folder, {path.stem: path for path in paths}, list(dict.fromkeys(beside))))
        else:
            shared = [path for path in own if role_of(path.stem) in ("action", "text") and path not in paired]
            episodes += [_Episode(path, {CAMERA: path}, by_video[path] + shared * (len(paths) == 1)) for path in paths]
    for each in episodes:
        files, count = [*each.cameras.values(), *each.sidecars], 1
        with contextlib.suppress(Unreadable):  # It is raised again when the episode is opened.
            count = max((len(table.episodes) for table in _read_tables(each, context)), default=1)
        for part in range(count):
            opener = functools.partial(_open, each, part, captions, videos, context)
            source.entries.append(Entry(each.path, opener, f"episode {part + 1}" if count > 1 else "", files))
    return source


def _read_captions(captions: Captions, path: Path, base: Path, context: ReaderContext) -> None:
    try:
        captions.read(path, base)
    except Unreadable as error:
        if is_caption_list(path):
            context.damaged(error)


def _read_tables(episode: _Episode, context: ReaderContext) -> list[tables.ActionTable]:
    files = _action_tables(episode.sidecars, next(iter(episode.cameras.values())))
    named = [file for file in files if role_of(file.stem) == "action"]
    return [tables.read_actions(file, context) for file in named or files]


def _open(episode: _Episode, part: int, captions: Captions, videos: Videos, context: ReaderContext) -> Recording:
    cameras = {name: file for name, file in episode.cameras.items() if context.wants(name)}
    if not cameras:
        raise Unreadable(episode.path, f"it has none of dataset.params.cameras. It has: {', '.join(episode.cameras)}")
    timelines = {name: videos.timeline(file) for name, file in cameras.items()}
    found = _read_tables(episode, context)
    filled = [table for table in found if table.rows]
    if filled[1:]:
        raise Unreadable(filled[1].path, f"{filled[0].path.name} is a table for the same video. Keep one of them")
    recording = from_videos(timelines, filled[0] if filled else None, videos, context, part)
    recording.files += [table.path for table in found if table.rows or table.text]
    listed = [captions.texts.get(path) for path in (episode.path, *cameras.values())]
    recording.text = as_text([table.text for table in found]) or _sidecar_text(episode, recording) or as_text(listed)
    for table in found:
        recording.account.merge(table.account)
        if table.path not in recording.files:
            context.warn(f"{table.path} holds no actions.")
            recording.files.append(table.path)
    recording.actions_are_classes = all((values == values.round()).all() for values in recording.steps.actions.values())
    return recording


def _sidecar_text(episode: _Episode, recording: Recording) -> str:
    """Return the first text in a text file or in JSON metadata, and add that file to the recording's."""
    texts = sorted(_with_suffix(episode.sidecars, TEXT_SUFFIXES), key=lambda path: role_of(path.stem) != "text")
    metadata = [path for path in _with_suffix(episode.sidecars, (".json",)) if path not in recording.files]
    for path in texts + metadata:
        try:
            value = read_text(path) if path in texts else read_json(path)
        except Unreadable:
            if path in texts:
                raise
            continue  # It need not be about this video, and is reported as passed over.
        if text := text_in(value):
            recording.files.append(path)
            return text
    return ""


def _folders_are_episodes(root: Path, clips: Folders, folders: Folders, by_video: Folders, videos: Videos) -> bool:
    """Return whether a folder's videos are the cameras of one episode. Refuses files that could be either."""
    if any(_action_tables(beside, video) for video, beside in by_video.items()):
        return False
    if max(map(len, clips.values())) > MAX_CAMERAS:
        return False
    if any(role_of(path.stem) == "action" for folder in clips for path in folders[folder]):
        return True
    names = Counter(path.stem.lower() for paths in clips.values() for path in paths)
    if any(folder == root or folder.name.lower() in SPLITS for folder in clips) or max(names.values()) == 1:
        return False
    if not (shared := [paths for paths in clips.values() if paths[1:]]):
        return len(names) <= MAX_CAMERAS
    if len(names) > MAX_CAMERAS or any(map(_CLIP_NAME.search, names)):
        return False
    if all(map(_CAMERA_NAME.fullmatch, names)):
        return True
    with contextlib.suppress(Unreadable):
        if not any(lengths_match([videos.timeline(path) for path in paths]) for paths in shared):
            return False
    problem = f"The videos in {shared[0][0].parent}, such as {shared[0][0].name} and {shared[0][1].name}, may be"
    advice = "Set dataset.params.episodes=folders for the first, or dataset.params.episodes=files for the second"
    raise UserError(f"{problem} the cameras of one episode, or separate episodes. {advice}.")


def _is_depth(path: Path) -> bool:
    return bool(re.search(r"(^|[\W_])depths?([\W_]?(maps?|\d+))?$", path.stem.lower()))


def _action_tables(sidecars: list[Path], video: Path) -> list[Path]:
    found = _with_suffix(sidecars, tables.SUFFIXES)
    return [path for path in found if path.parent == video.parent or path.parent.name.lower() not in _TEXT_FOLDERS]


def _sidecars(files: list[Path]) -> list[Path]:
    found = _with_suffix(files, (*tables.SUFFIXES, *TEXT_SUFFIXES))
    # Excel keeps a file ~$NAME beside a workbook that is open.
    return [path for path in found if path.name.lower() != CALIBRATION and not path.name.startswith("~$")]


def _pairing_folder(folder: Path, root: Path) -> Path:
    parts = folder.relative_to(root).parts if folder.is_relative_to(root) else ("..",)
    return root.joinpath(*(part for part in parts if part.lower() not in _KIND_FOLDERS))


def _with_suffix(files: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]
