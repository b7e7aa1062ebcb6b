"""Finding the data sets in a folder, and the format of each."""

import dataclasses
from pathlib import Path

from dreamloom.datasets.files import read_text
from dreamloom.datasets.folders import walk
from dreamloom.datasets.recordings import hdf5, nwm
from dreamloom.datasets.recordings.diamond import holds_episode, is_diamond, read_diamond
from dreamloom.datasets.recordings.diffusion_policy import is_replay_buffer, read_replay_buffer
from dreamloom.datasets.recordings.droid import is_droid, read_droid
from dreamloom.datasets.recordings.lerobot import is_lerobot, read_lerobot
from dreamloom.datasets.recordings.minari import is_minari, read_minari
from dreamloom.datasets.recordings.plain import read_videos
from dreamloom.datasets.recordings.recording import ReaderContext, Source

_FOLDER_FORMATS = (
    (is_lerobot, read_lerobot),
    (is_droid, read_droid),
    (is_minari, read_minari),
    (is_replay_buffer, read_replay_buffer),
)


def find_sources(path: Path, reading: ReaderContext) -> list[Source]:
    """Return the data sets under `path`, in any mix of formats. A single video with its table is a data set too."""
    if path.is_file():
        if in_arrays := _array_sources([path], reading):
            return in_arrays
        beside = [path.with_name(name) for name in dict.fromkeys([path.name, *next(walk(path.parent))[1]])]
        params = dataclasses.replace(reading.params, episodes="files")
        source = read_videos(path.parent, {path.parent: beside}, reading._replace(params=params))
        return [dataclasses.replace(source, entries=[entry for entry in source.entries if entry.path == path])]
    sources: list[Source] = []
    trajectories: list[Path] = []
    others: dict[Path, list[Path]] = {}
    seen: set[Path] = set()
    for folder, names, folders in walk(path):
        files = [folder / name for name in names]
        if folder.resolve() in seen:  # Reached again by a link: an episode could end up in both splits.
            folders.clear()
        elif folder.name == "snapshots" and (revision := folder.parent / "refs" / "main").is_file():
            # A Hugging Face cache keeps every revision that was downloaded, and they share most episodes.
            folders[:] = [name for name in folders if name == read_text(revision).strip()] or folders
        elif read := next((read for recognises, read in _FOLDER_FORMATS if recognises(folder)), None):
            sources.append(read(folder, reading))
            folders.clear()
        elif folder / nwm.POSES in files:
            trajectories.append(folder)
        elif (tables := [file for file in files if file.suffix.lower() in nwm.TABLE_SUFFIXES]) and any(
            map(nwm.is_nwm_table, tables)
        ):
            sources += nwm.read_tables(folder, tables, reading)
        else:
            others[folder] = files
        seen.add(folder.resolve())
    sources += _array_sources([file for files in others.values() for file in files], reading)
    previews = hdf5.previews(sources)
    others = {folder: [file for file in files if file not in previews] for folder, files in others.items()}
    lists = [file for files in others.values() for file in files if file.name.lower() == nwm.NAMES]
    sources += [nwm.read_trajectories(path, trajectories, lists, reading), read_videos(path, others, reading)]
    # Beside videos, a file such as 7.pt is usually a cache of latents, so its keys are checked.
    numbered = [file for files in others.values() for file in files if is_diamond(file)]
    alone = not any(source.entries for source in sources)
    return [*sources, read_diamond([file for file in numbered if alone or holds_episode(file)])]


def _array_sources(files: list[Path], reading: ReaderContext) -> list[Source]:
    sources = hdf5.read_hdf5([file for file in files if file.suffix.lower() in hdf5.SUFFIXES], reading)
    zips = (file for file in files if file.suffix.lower() == ".zip")
    sources += [read_replay_buffer(file, reading) for file in zips if is_replay_buffer(file)]
    return [source for source in sources if source.entries]
