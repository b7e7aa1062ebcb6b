"""The account of a data set's files: each is used by an episode, or passed over."""

import mimetypes
from pathlib import Path

from dreamloom.datasets.account import Inventory, kind_of
from dreamloom.datasets.files import LFS_ADVICE, is_lfs_pointer
from dreamloom.datasets.folders import walk
from dreamloom.datasets.recordings import hdf5, tables, video
from dreamloom.datasets.recordings.plain import TEXT_SUFFIXES

_OTHER_VIDEOS = (".h264", ".264", ".h265", ".hevc", ".m2v", ".mjpeg", ".mjpg", ".gif", ".r3d", ".braw", ".insv", ".svo")
_OTHER_DATA = (".mat", ".pkl", ".pickle", ".feather", ".bag", ".mcap", ".tfrecord", ".zip", ".tar")


def account_for_files(root: Path, used: set[Path], unreadable: set[Path], pairs: bool, account: Inventory) -> list[str]:
    """Count every file below `root`. Returns warnings of those that were passed over and look like data.

    `pairs` says whether there are plain videos, which a table or a text might have been meant for.
    """
    passed_over: dict[tuple[str, str], list[Path]] = {}
    paths = (
        [folder / name for folder, names, _ in walk(root) for name in names] if root.is_dir() else sorted({root, *used})
    )
    for path in paths:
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
    if suffix in hdf5.SUFFIXES:
        return "dreamloom reads HDF5 in the layouts of robomimic, ALOHA and Minari"
    if suffix in _OTHER_DATA:
        return "dreamloom does not read that format. Unpack it, or save its actions as CSV, NPZ or Parquet"
    if suffix not in video.SUFFIXES and (suffix in _OTHER_VIDEOS or "video/" in str(mimetypes.guess_type(path)[0])):
        return "Convert them to MP4, for example with ffmpeg"
    return None
