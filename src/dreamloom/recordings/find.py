"""Finding the data sets in a folder, and the format of each."""

from collections.abc import Iterator
from pathlib import Path

from dreamloom.core.errors import UserError
from dreamloom.data.images.source import natural_order
from dreamloom.recordings import nwm
from dreamloom.recordings.diamond import is_diamond, read_diamond
from dreamloom.recordings.droid import is_droid, read_droid
from dreamloom.recordings.lerobot import is_lerobot, read_lerobot
from dreamloom.recordings.minari import is_minari, read_minari
from dreamloom.recordings.plain import read_videos
from dreamloom.recordings.recording import Reading, Source

DEEPEST_FOLDER = 16
_WHOLE_SETS = ((is_lerobot, read_lerobot), (is_droid, read_droid), (is_minari, read_minari))


def find_sources(path: Path, reading: Reading) -> list[Source]:
    """Sets of any formats may lie side by side. A single video is a set too, with the table beside it."""
    if path.is_file():
        beside = [
            each for each in _listing(path.parent) if each == path or each.stem.lower().startswith(path.stem.lower())
        ]
        source = read_videos(path.parent, {path.parent: beside}, reading._replace(warn=lambda message: None))
        return [Source(source.format, [entry for entry in source.entries if entry.path == path])]
    sources: list[Source] = []
    trajectories: list[Path] = []
    others: dict[Path, list[Path]] = {}
    for folder, files, folders in _walk(path):
        if read := next((read for recognises, read in _WHOLE_SETS if recognises(folder)), None):
            sources.append(read(folder, reading))
            folders.clear()
        elif folder / nwm.POSES in files:
            trajectories.append(folder)
        elif (tables := [file for file in files if file.suffix.lower() in nwm.TABLE_SUFFIXES]) and any(
            map(nwm.is_nwm_table, tables)
        ):
            sources.append(nwm.read_table(folder, tables, reading))
        else:
            others[folder] = files
    sources += [nwm.read_trajectories(trajectories), read_videos(path, others, reading)]
    if not any(source.entries for source in sources):  # Beside videos, such files are more likely to be latents.
        sources.append(read_diamond([file for files in others.values() for file in files if is_diamond(file)]))
    return sources


def _walk(root: Path) -> Iterator[tuple[Path, list[Path], list[Path]]]:
    """Each folder with its files and the folders that will be entered. Links are followed, but not in circles."""
    waiting, seen = [root], set()
    while waiting:
        folder = waiting.pop()
        if folder.resolve() in seen or (folder != root and _is_run(folder)):
            continue
        if len(folder.relative_to(root).parts) > DEEPEST_FOLDER:
            raise UserError(f"{folder} lies more than {DEEPEST_FOLDER} folders deep in the data set. Move it up.")
        seen.add(folder.resolve())
        listed = [(each, each.is_dir()) for each in _listing(folder)]
        folders = [each for each, is_folder in listed if is_folder]
        yield folder, [each for each, is_folder in listed if not is_folder], folders
        waiting += reversed(folders)


def _is_run(folder: Path) -> bool:
    """A run's own videos are no data."""
    return (folder / "config.yaml").is_file() and (folder / "checkpoints").is_dir()


def _listing(folder: Path) -> list[Path]:
    try:
        shown = (each for each in folder.iterdir() if not each.name.startswith((".", "__MACOSX")))
        return sorted(shown, key=lambda each: natural_order(each.name))
    except OSError as error:
        raise UserError(f"{folder} cannot be listed: {error.strerror}.") from None
