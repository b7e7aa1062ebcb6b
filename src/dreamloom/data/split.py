"""Copying a store into a run, with some episodes held out."""

import shutil
from pathlib import Path

from dreamloom.core.errors import UserError
from dreamloom.core.files import PARTIAL_PREFIX
from dreamloom.data.store import EpisodeStore

HELD_OUT_EVERY = 10


def open_dataset(data_dir: str) -> EpisodeStore:
    """A store, or the store of a run."""
    path = Path(data_dir).expanduser()
    if not path.is_dir():
        raise UserError(f"dataset.data_dir '{data_dir}' is not a folder. 'dreamloom data record' makes one.")
    store = EpisodeStore(path / "episodes" if (path / "episodes").is_dir() else path)
    if not store.transitions:
        raise UserError(f"The episode store {store.path} holds no steps yet.")
    return store


def copy_split(source: EpisodeStore, train: Path, heldout: Path) -> None:
    """Every tenth episode goes to `heldout`, starting with the second. `train` appears last, and only when whole."""
    episodes = [number for number in range(len(source)) if source.length(number)]
    kept_back = episodes[1::HELD_OUT_EVERY]
    for path, numbers in ((heldout, kept_back), (train, sorted(set(episodes) - set(kept_back)))):
        partial = path.with_name(PARTIAL_PREFIX + path.name)
        for leftover in (partial, path):
            shutil.rmtree(leftover, ignore_errors=True)
        if not numbers:
            continue
        store = EpisodeStore.create(partial, source.spec, source.origin)
        for number in numbers:
            copied = None
            for arrays, end in source.pieces(number):
                copied = store.append(arrays, copied, end)
        store.sync()
        partial.rename(path)
