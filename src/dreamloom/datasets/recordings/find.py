"""Finding the data sets in a folder, the format of each, and the files that none of them uses."""

import dataclasses
import glob
import mimetypes
import re
from pathlib import Path

from dreamloom.core.errors import UserError
from dreamloom.datasets.account import kind_of
from dreamloom.datasets.files import LFS_ADVICE, Unreadable, as_unreadable, is_lfs_pointer, read_text
from dreamloom.datasets.folders import walk
from dreamloom.datasets.recordings import nwm, sidecars, video
from dreamloom.datasets.recordings.array_files import EPISODE_ENDS, HDF5_SUFFIXES, open_arrays
from dreamloom.datasets.recordings.arrays import Episode, read_episodes
from dreamloom.datasets.recordings.columns import role_of
from dreamloom.datasets.recordings.layouts import LAYOUTS
from dreamloom.datasets.recordings.lerobot import is_lerobot, read_lerobot
from dreamloom.datasets.recordings.plain import is_droid, read_droid, read_videos
from dreamloom.datasets.recordings.recording import ReaderContext, Source
from dreamloom.datasets.recordings.transitions import is_minari, read_diamond, read_minari

FORMATS = (
    "videos, LeRobot, DROID, robomimic, LIBERO, ALOHA, ManiSkill, D4RL, Diffusion Policy, UMI, Dreamer, "
    "stable-worldmodel, Minari, DIAMOND and NWM data"
)
_FOLDER_FORMATS = ((is_lerobot, read_lerobot), (is_droid, read_droid), (is_minari, read_minari))
_TO_CONVERT = {  # by a pattern for the name of a file or folder
    r"meta_data": "LeRobot v1. Convert it with convert_dataset_v1_to_v2.py, from a release of LeRobot that writes v2",
    r".*\.tfrecords?(-.*)?": "RLDS or other TFRecords. Convert it to LeRobot, for example with any4lerobot",
    r".*\.(bag|mcap|db3)": "a ROS bag or MCAP. Convert it to LeRobot, or to videos with action tables, with rosbags",
    r".*\.lance": "a Lance table. Convert it to HDF5, for example with stable_worldmodel.data.convert",
}
_OTHER_VIDEOS = (".h264", ".264", ".h265", ".hevc", ".m2v", ".mjpeg", ".mjpg", ".gif", ".r3d", ".braw", ".insv", ".svo")
_OTHER_DATA = (".mat", ".pkl", ".pickle", ".feather", ".zip", ".tar")


def find_sources(path: Path, context: ReaderContext) -> list[Source]:
    """Return the data sets under `path`, in any mix of formats. A single video with its table is a data set too."""
    problems: list[Unreadable] = []  # whole files and data sets that cannot be read
    sources = [each for each in (_in_file if path.is_file() else _in_folder)(path, context, problems) if each.entries]
    for problem in problems:
        if not sources:
            raise problem
        context.damaged(problem)
    return sources


def _in_file(path: Path, context: ReaderContext, problems: list[Unreadable]) -> list[Source]:
    problems += _to_convert([path])
    if sources := _array_sources([path], context, problems)[0]:
        return sources
    beside = [path.with_name(name) for name in dict.fromkeys([path.name, *next(walk(path.parent))[1]])]
    by_file = dataclasses.replace(context, params=dataclasses.replace(context.params, episodes="files"))
    source = read_videos(path.parent, {path.parent: beside}, by_file)
    return [source._replace(entries=[entry for entry in source.entries if entry.path == path])]


def _in_folder(path: Path, context: ReaderContext, problems: list[Unreadable]) -> list[Source]:
    sources, trajectories, array_folders, seen = list[Source](), list[Path](), list[Path](), set[Path]()
    others: dict[Path, list[Path]] = {}  # the files of each folder of no particular format
    for folder, names, folders in walk(path):
        files = [folder / name for name in names]
        problems += (unknown := _to_convert([*files, *(folder / name for name in folders)]))
        if folder.resolve() in seen:  # Reached again by a link: an episode could end up in both splits.
            folders.clear()
        elif folder.name == "snapshots" and (revision := folder.parent / "refs" / "main").is_file():
            # A Hugging Face cache keeps every revision that was downloaded, and they share most episodes.
            folders[:] = [name for name in folders if name == read_text(revision).strip()] or folders
        elif read := next((read for recognises, read in _FOLDER_FORMATS if recognises(folder)), None):
            try:
                sources.append(read(folder, context))
            except Unreadable as error:
                problems.append(error)
            folders.clear()
        elif unknown and {"meta_data", "dataset_info.json", "metadata.yaml"} & {*names, *folders}:
            folders.clear()  # Its videos would be read without their actions.
        elif (folder / EPISODE_ENDS).is_dir() or "ep_len.npz" in names:
            array_folders.append(folder)
            folders.clear()
        elif nwm.POSES in names:
            trajectories.append(folder)
        elif shards := nwm.tables_among(files):
            sources += nwm.read_tables(folder, shards, context)
        else:
            others[folder] = files
        seen.add(folder.resolve())
    rest = [file for files in others.values() for file in files]
    in_arrays, taken = _array_sources(array_folders + rest, context, problems)
    sources += in_arrays
    if trajectories:
        lists = [file for file in rest if file.name.lower() == nwm.NAMES]
        sources.append(nwm.read_trajectories(path, trajectories, lists, context))
    others = {folder: [file for file in files if file not in taken] for folder, files in others.items()}
    sources.append(read_videos(path, others, context))
    return [*sources, read_diamond(rest, alone=not any(source.entries for source in sources))]


def _to_convert(paths: list[Path]) -> list[Unreadable]:
    """Return an error for each file or folder of a format that must be converted first."""
    return [
        Unreadable(path, f"it is {text}")
        for path in paths
        for pattern, text in _TO_CONVERT.items()
        if re.fullmatch(pattern, path.name.lower()) and (path.name != "meta_data" or (path / "info.json").is_file())
    ]


def _array_sources(
    paths: list[Path], context: ReaderContext, problems: list[Unreadable]
) -> tuple[list[Source], set[Path]]:
    """Return the data sets in HDF5, zarr and npz, and the files that no other reader may take.

    A file of many episodes is a data set, and so is a folder with a file for each episode.
    """
    stems = {path.stem for path in paths if path.suffix.lower() in video.SUFFIXES}
    sets, taken = dict[tuple[str, Path], list[tuple[Path, Episode]]](), set[Path]()
    for path in paths:
        may_be_table = path.suffix.lower() == ".npz" and stems and (path.stem in stems or role_of(path.stem))
        if re.fullmatch(r"[0-9a-f]{32}\.zarr\.zip", path.name) and path.with_name("replay_buffer.zarr") in paths:
            continue  # Diffusion Policy's cache of the same episodes
        try:
            file = open_arrays(path, context.params.fill_missing_chunks)
            if not file.arrays or (may_be_table and all(len(array.shape) < 4 for array in file.arrays.values())):
                continue
            for name, (layout, previews) in LAYOUTS.items():
                with as_unreadable(path, ValueError, TypeError, AttributeError, ZeroDivisionError):
                    episodes = [(path, episode) for episode in layout(file, context)]
                if episodes:
                    sets.setdefault((name, path if episodes[0][1].name else path.parent), []).extend(episodes)
                    taken.update([path], path.parent.glob(previews.format(stem=glob.escape(path.stem))))
                    break
        except UserError as error:  # That includes a missing library, which the other recordings may not need.
            if not may_be_table:  # The reader of videos reports that.
                problems.append(error if isinstance(error, Unreadable) else Unreadable(path, str(error)))
    return [Source(name, read_episodes(episodes)) for (name, _), episodes in sets.items()], taken


def account_for_files(root: Path, context: ReaderContext, unreadable: set[Path], has_videos: bool) -> list[Path]:
    """Count every file below `root` as used or skipped, and warn of skipped data. Returns the used files."""
    used, passed_over = list[Path](), dict[tuple[str, str], list[Path]]()
    beside = ((path.parent, [path.name], list[str]()) for path in sorted({root, *context.files}))
    for folder, names, _ in walk(root) if root.is_dir() else beside:
        is_used = not context.files.isdisjoint((folder, *folder.parents))
        for path in (folder / name for name in names):
            if is_used or path in context.files:
                used.append(path)
                context.account.use("files", kind_of(path))
            elif path in unreadable:
                context.account.skip_file(path, "unreadable or of a skipped episode")
            else:
                context.account.skip_file(path, "not part of an episode")
                if advice := _advice(path, has_videos):
                    passed_over.setdefault((kind_of(path), advice), []).append(path)
    for (kind, advice), paths in passed_over.items():
        context.warn(f"{len(paths):,} {kind} file(s) are passed over, such as {paths[0]}. {advice}.")
    return used


def _advice(path: Path, has_videos: bool) -> str | None:
    suffix = path.suffix.lower()
    if is_lfs_pointer(path):
        return f"They are Git LFS pointers. {LFS_ADVICE}"
    if suffix in sidecars.SUFFIXES:
        is_about_the_set = path.parent.name == "meta" or path.name.lower().startswith(("readme", "licen", "~$"))
        advice = "Name a table or a text after its video, or 'actions' in an episode's folder"
        return advice if has_videos and not is_about_the_set else None
    if suffix in HDF5_SUFFIXES:
        return "dreamloom reads the HDF5 of robomimic, LIBERO, ALOHA, ManiSkill, D4RL, stable-worldmodel and Minari"
    if suffix in _OTHER_DATA:
        return "dreamloom does not read that format. Unpack it, or save its actions as CSV, NPZ or Parquet"
    if suffix not in video.SUFFIXES and (suffix in _OTHER_VIDEOS or "video/" in str(mimetypes.guess_type(path)[0])):
        return "Convert them to MP4, for example with ffmpeg"
    return None
