"""Finding the data sets in a folder, the format of each, and the files that none of them uses."""

import dataclasses
import glob
import mimetypes
import re
from collections.abc import Callable
from pathlib import Path

from dreamloom.core.errors import UserError
from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.files import LFS_ADVICE, Unreadable, as_unreadable, is_lfs_pointer, read_text
from dreamloom.datasets.folders import walk
from dreamloom.datasets.recordings import nwm, tables, video
from dreamloom.datasets.recordings.array_files import EPISODE_ENDS, HDF5_SUFFIXES, open_arrays
from dreamloom.datasets.recordings.arrays import Episode, read_episodes
from dreamloom.datasets.recordings.diamond import holds_episode, is_diamond, read_diamond
from dreamloom.datasets.recordings.droid import is_droid, read_droid
from dreamloom.datasets.recordings.layouts import LAYOUTS
from dreamloom.datasets.recordings.lerobot import is_lerobot, read_lerobot
from dreamloom.datasets.recordings.minari import is_minari, read_minari
from dreamloom.datasets.recordings.plain import TEXT_SUFFIXES, read_videos
from dreamloom.datasets.recordings.recording import ReaderContext, Source
from dreamloom.datasets.recordings.roles import role_of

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
    sources = (_in_file if path.is_file() else _in_folder)(path, context, problems.append)
    if problems and not any(source.entries for source in sources):
        raise problems[0]
    for problem in problems:
        context.damaged(problem)
    return sources


def _in_file(path: Path, context: ReaderContext, report: Callable[[Unreadable], None]) -> list[Source]:
    _to_convert(path, report)
    if sources := _array_sources([path], context, report)[0]:
        return sources
    beside = [path.with_name(name) for name in dict.fromkeys([path.name, *next(walk(path.parent))[1]])]
    params = dataclasses.replace(context.params, episodes="files")
    source = read_videos(path.parent, {path.parent: beside}, context._replace(params=params))
    return [dataclasses.replace(source, entries=[entry for entry in source.entries if entry.path == path])]


def _in_folder(path: Path, context: ReaderContext, report: Callable[[Unreadable], None]) -> list[Source]:
    sources: list[Source] = []
    trajectories: list[Path] = []
    others: dict[Path, list[Path]] = {}
    array_folders: list[Path] = []
    seen: set[Path] = set()
    for folder, names, folders in walk(path):
        files = [folder / name for name in names]
        unknown = [each for each in (*files, *(folder / name for name in folders)) if _to_convert(each, report)]
        if folder.resolve() in seen:  # Reached again by a link: an episode could end up in both splits.
            folders.clear()
        elif folder.name == "snapshots" and (revision := folder.parent / "refs" / "main").is_file():
            # A Hugging Face cache keeps every revision that was downloaded, and they share most episodes.
            folders[:] = [name for name in folders if name == read_text(revision).strip()] or folders
        elif read := next((read for recognises, read in _FOLDER_FORMATS if recognises(folder)), None):
            sources.append(read(folder, context))
            folders.clear()
        elif unknown and (folder / "meta_data" in unknown or {"dataset_info.json", "metadata.yaml"} & set(names)):
            folders.clear()  # Its videos would be read without their actions.
        elif (folder / EPISODE_ENDS).is_dir() or "ep_len.npz" in names:
            array_folders.append(folder)
            folders.clear()
        elif folder / nwm.POSES in files:
            trajectories.append(folder)
        elif shards := nwm.tables_among(files):
            sources += nwm.read_tables(folder, shards, context)
        else:
            others[folder] = files
        seen.add(folder.resolve())
    rest = [file for files in others.values() for file in files]
    in_arrays, taken = _array_sources(array_folders + rest, context, report)
    others = {folder: [file for file in files if file not in taken] for folder, files in others.items()}
    lists = [file for file in rest if file.name.lower() == nwm.NAMES]
    sources += [
        *in_arrays,
        nwm.read_trajectories(path, trajectories, lists, context),
        read_videos(path, others, context),
    ]
    # Beside videos, a file such as 7.pt is usually a cache of latents, so its keys are checked.
    alone = not any(source.entries for source in sources)
    return [*sources, read_diamond([file for file in rest if is_diamond(file) and (alone or holds_episode(file))])]


def _to_convert(path: Path, report: Callable[[Unreadable], None]) -> bool:
    """Report a file or folder of a format that must be converted first, and return whether it is one."""
    found = [text for pattern, text in _TO_CONVERT.items() if re.fullmatch(pattern, path.name.lower())]
    if not found or (path.name == "meta_data" and not (path / "info.json").is_file()):
        return False
    report(Unreadable(path, f"it is {found[0]}"))
    return True


def _array_sources(
    paths: list[Path], context: ReaderContext, report: Callable[[Unreadable], None]
) -> tuple[list[Source], set[Path]]:
    """Return the data sets in HDF5, zarr and npz, and the files that no other reader may take.

    A file of many episodes is a data set, and so is a folder with a file for each episode.
    """
    video_stems = {path.stem for path in paths if path.suffix.lower() in video.SUFFIXES}
    sets: dict[tuple[str, Path], tuple[Source, list[tuple[Path, Episode]]]] = {}
    taken: set[Path] = set()
    for path in paths:
        may_be_table = (
            path.suffix.lower() == ".npz" and video_stems and (path.stem in video_stems or role_of(path.stem))
        )
        if re.fullmatch(r"[0-9a-f]{32}\.zarr\.zip", path.name) and path.with_name("replay_buffer.zarr") in paths:
            continue  # Diffusion Policy's cache of the same episodes
        try:
            file = open_arrays(path, context.params.fill_missing_chunks)
            if not file.arrays or (may_be_table and all(len(array.shape) < 4 for array in file.arrays.values())):
                continue
            with as_unreadable(path, ValueError, TypeError, AttributeError, ZeroDivisionError):
                name, episodes = next(((n, e) for n in LAYOUTS if (e := list(LAYOUTS[n][0](file, context)))), ("", []))
        except Unreadable as error:
            if not may_be_table:  # The reader of videos reports that.
                report(error)
            continue
        except UserError as error:  # A library is missing, which the folder's other recordings may not need.
            report(Unreadable(path, str(error)))
            continue
        if episodes:
            source, listed = sets.setdefault((name, path if episodes[0].name else path.parent), (Source(name, []), []))
            listed += [(path, episode) for episode in episodes]
            source.files += file.files if episodes[0].name else []
            source.account.skip("rows", "in no episode", count=file.unused_rows)
            taken.update([path], path.parent.glob(LAYOUTS[name][1].format(stem=glob.escape(path.stem))))
    for source, listed in sets.values():
        source.entries = read_episodes(listed, context)
    return [source for source, _ in sets.values()], taken


def account_for_files(root: Path, used: set[Path], unreadable: set[Path], pairs: bool, account: Inventory) -> list[str]:
    """Count every file below `root` as used or skipped. Returns warnings of the skipped ones that look like data.

    `pairs` says whether there are plain videos, which a table or a text might have been meant for.
    """
    passed_over: dict[tuple[str, str], list[Path]] = {}
    below = (folder / name for folder, names, _ in walk(root) for name in names)
    for path in below if root.is_dir() else sorted({root, *used}):
        if path in used:
            account.use("files", kind_of(path))
        elif path in unreadable:
            account.skip_file(path, "unreadable or of a skipped episode")
        else:
            account.skip_file(path, "not part of an episode")
            if advice := _advice(path, pairs):
                passed_over.setdefault((kind_of(path), advice), []).append(path)
    return [
        f"{len(found):,} {kind} file(s) are passed over, such as {found[0]}. {advice}."
        for (kind, advice), found in passed_over.items()
    ]


def _advice(path: Path, pairs: bool) -> str | None:
    suffix = path.suffix.lower()
    if is_lfs_pointer(path):
        return f"They are Git LFS pointers. {LFS_ADVICE}"
    if suffix in (*tables.SUFFIXES, *TEXT_SUFFIXES):
        is_about_the_set = path.parent.name == "meta" or path.name.lower().startswith(("readme", "licen", "~$"))
        advice = "Name a table or a text after its video, or 'actions' in an episode's folder"
        return advice if pairs and not is_about_the_set else None
    if suffix in HDF5_SUFFIXES:
        return (
            "dreamloom reads HDF5 as robomimic, LIBERO, ALOHA, ManiSkill, D4RL, stable-worldmodel and Minari write it"
        )
    if suffix in _OTHER_DATA:
        return "dreamloom does not read that format. Unpack it, or save its actions as CSV, NPZ or Parquet"
    if suffix not in video.SUFFIXES and (suffix in _OTHER_VIDEOS or "video/" in str(mimetypes.guess_type(path)[0])):
        return "Convert them to MP4, for example with ffmpeg"
    return None
