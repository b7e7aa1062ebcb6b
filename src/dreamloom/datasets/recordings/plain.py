"""Videos with action tables: a file for each episode, a folder with a file for each camera, or DROID's annotations."""

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from dreamloom.core.errors import UserError
from dreamloom.datasets.files import Unreadable, as_unreadable, inside, is_lfs_pointer, read_bytes, read_json
from dreamloom.datasets.folders import SPLITS, natural_order
from dreamloom.datasets.recordings.action_tables import ActionTable, from_columns, read_actions
from dreamloom.datasets.recordings.align import from_videos, lengths_match
from dreamloom.datasets.recordings.columns import Columns, role_of
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Source, as_text
from dreamloom.datasets.recordings.sidecars import Folders, Sidecars, tables_of, text_of
from dreamloom.datasets.recordings.video import is_video
from dreamloom.datasets.tables import Table

CAMERA = "video"
MAX_CAMERAS = 16
_CLIP = re.compile(r"(?<![a-z])(clip|ep|episode|take|demo|run|trial|rec|recording|seg|segment|part)[\W_]?\d+")
_VIEWS = "cam|camera|view|wrist|front|top|side|left|right|head|hand|ego|base|overhead|rear|back|rgb|exterior|gripper"
_VIEW = re.compile(rf"(?<![a-z])(({_VIEWS})([\W_]?\d(?!\d))?(?![a-z])[_-]?)+")
_CAMERA_NAME = re.compile(rf"(.*[\W_])?(({_VIEWS})([\W_]\D*)?|\D*(cam|camera|view|image|img)[\W_]?\d*([\W_]\D*)?)")
_DEPTH_NAME = re.compile(r"(?i)(^|[\W_])(depths?|segmentation)([\W_]?(maps?|\d+))?$")


def read_videos(root: Path, folders: Folders, context: ReaderContext) -> Source:
    """Pair the videos with their tables and texts. `folders` maps each folder of no other format to its files."""
    entries, clips, wanted = list[Entry](), dict[Path, list[Path]](), context.params.cameras or ()
    for path in filter(is_video, itertools.chain(*folders.values())):
        names = [path.stem, path.parent.name] if path.parent != root else [path.stem]
        if any(map(_DEPTH_NAME.search, names)) and path.stem not in wanted:
            context.warn("Videos named as depth or segmentation are left out. Rename any that are cameras.")
        else:
            clips.setdefault(path.parent, []).append(path)
    if not clips:
        return Source("videos", [])
    sidecars = Sidecars(root, folders, clips, context)

    def add(path: Path, cameras: dict[str, Path], beside: list[Path]) -> None:
        tables, count = tables_of(next(iter(cameras.values())), beside), 1
        caption = as_text([sidecars.captions.get(each) for each in (path, *cameras.values())])
        with contextlib.suppress(Unreadable):  # It is raised again when the episode is opened.
            count = max((len(read_actions(each, context.fork()).episodes) for each in tables), default=1)
        for part in range(count):
            opener = functools.partial(_open, cameras, tables, beside, caption, part)
            entries.append(Entry(path, opener, f"episode {part + 1}" if count > 1 else ""))

    kind = context.params.episodes
    if not kind and any(path.stem in wanted and path.stem != CAMERA for path in sidecars.of_video):
        kind = "folders"
    by_folder = kind == "folders" if kind else _folders_are_episodes(root, clips, sidecars, context)
    for folder, paths in clips.items():
        own = sidecars.in_folder[folder]
        if by_folder:
            beside = itertools.chain(own, sidecars.named(folder, folder.name), *(sidecars.of_video[p] for p in paths))
            add(folder, {path.stem: path for path in paths}, list(dict.fromkeys(beside)))
        else:
            shared = [path for path in own if role_of(path.stem) in ("action", "text") and path not in sidecars.paired]
            for path in paths:
                add(path, {CAMERA: path}, sidecars.of_video[path] + shared * (len(paths) == 1))
    return Source("videos", entries)


def _open(
    cameras: dict[str, Path], tables: list[Path], beside: list[Path], caption: str, part: int, context: ReaderContext
) -> Recording:
    found = [read_actions(path, context) for path in tables]
    filled = [table for table in found if table.rows]
    if filled[1:]:
        raise Unreadable(filled[1].path, f"{filled[0].path.name} is a table for the same video. Keep one of them")
    recording = from_videos(cameras, filled[0] if filled else ActionTable(next(iter(cameras.values()))), context, part)
    others = [path for path in beside if not (filled and path == filled[0].path)]
    recording.text = as_text([table.text for table in found]) or text_of(others, context) or caption
    for table in [table for table in found if not (filled or recording.text)]:
        context.warn(f"{table.path} holds no actions.")
    recording.actions_are_classes = all((values == values.round()).all() for values in recording.actions.values())
    return recording


def _folders_are_episodes(root: Path, clips: Folders, sidecars: Sidecars, context: ReaderContext) -> bool:
    """Return whether a folder's videos are the cameras of one episode. Refuses files that could be either."""
    names = Counter(path.stem.lower() for path in sidecars.of_video)
    has_actions = any(role_of(path.stem) == "action" for folder in clips for path in sidecars.in_folder[folder])
    tables = {each.suffix.lower() for path, beside in sidecars.of_video.items() for each in tables_of(path, beside)}
    if tables - ({".json"} if has_actions else set()):  # Beside `actions`, a JSON file is a camera's metadata.
        return False
    groups = [paths for paths in clips.values() if paths[1:]]
    recur = max(names.values()) > 1 and not any(each == root or each.name.lower() in SPLITS for each in clips)
    if has_actions and max(map(len, clips.values())) <= MAX_CAMERAS:
        if not (groups := [each for paths in groups for each in _alike(paths, _CLIP, root)]):
            return True
    elif recur and len(names) <= MAX_CAMERAS and not any(map(_CLIP.search, names)):
        if not groups or all(map(_CAMERA_NAME.fullmatch, names)):
            return True
    else:  # Views of one episode may be named as `ep0_wrist.mp4` or `wrist/ep0.mp4`, beside their like.
        named = {path for path in sidecars.of_video if re.search("(?i)cam|wrist", str(path.relative_to(root)))}
        groups = [paths for paths in _alike(sidecars.of_video, _VIEW, root) if named.intersection(paths)]
    with contextlib.suppress(Unreadable):
        groups = [paths for paths in groups if lengths_match(list(map(context.videos.timeline, paths)))]
    if not groups:
        return False
    problem = f"{groups[0][0]} and {groups[0][1]} may be cameras of one episode, or separate episodes"
    advice = "For the first, give each episode a folder of its cameras and set dataset.params.episodes=folders"
    raise UserError(f"{problem}. {advice}. For the second, set dataset.params.episodes=files.")


def _alike(paths: Iterable[Path], part: re.Pattern[str], root: Path) -> list[list[Path]]:
    """Return the groups of files whose paths differ only in such a part."""
    groups: dict[tuple[Path, str], list[Path]] = {}
    for path in paths:
        name = path.relative_to(root).as_posix().lower().split("/")[-2:]
        groups.setdefault((path.parent.parent, part.sub("", "/".join(name))), []).append(path)
    return [group for group in groups.values() if group[1:]]


def is_droid(folder: Path) -> bool:
    """Return whether an annotation has the key "videos". It is not parsed, so a damaged one is found and reported."""
    for path in _annotations(folder)[:8] if (folder / "annotation").is_dir() else ():
        with contextlib.suppress(Unreadable):
            if is_lfs_pointer(path) or b'"videos"' in read_bytes(path).replace(b"\0", b""):
                return True
    return False


def read_droid(root: Path, context: ReaderContext) -> Source:
    """Read DROID as Ctrl-World prepares it: `annotation/SPLIT/N.json` names its videos and has states and actions."""
    return Source("droid", [Entry(path, functools.partial(_open_droid, root, path)) for path in _annotations(root)])


def _annotations(root: Path) -> list[Path]:
    found = (*root.glob("annotation/[!.]*.json"), *root.glob("annotation/*/[!.]*.json"))
    return sorted(found, key=lambda path: natural_order(str(path)))


def _open_droid(root: Path, path: Path, context: ReaderContext) -> Recording:
    context.files.add(path)
    annotation = read_json(path)
    with as_unreadable(path, KeyError, TypeError):
        files = [inside(root, each["video_path"], path) for each in annotation["videos"]]
    for file in [file for file in files if context.wants(file.stem) and not file.exists()]:
        context.damaged(Unreadable(path, f"it names {file}, which is missing"))
    named = ("states", "texts", *(context.params.action_keys or ()))
    columns = {name: each for name, each in annotation.items() if name in named or role_of(name) == "action"}
    table = from_columns(Columns(Table(path), columns), context)
    recording = from_videos({file.stem: file for file in files if file.exists()}, table, context)
    frames = min(len(context.videos.timeline(file).stamps) for file in files if file.stem in recording.cameras)
    lengths = {"video_length": frames, "state_length": len(table.state.get("state", ())), "raw_length": table.rows}
    context.count_columns([name for name in annotation if name not in columns], ("videos", *lengths))
    for key, length in lengths.items():
        if length and annotation.get(key, length) != length:
            context.warn(f"{path} gives a {key} of {annotation[key]}, and the data's is {length}.")
    return recording
