"""Opening `dataset.data_dir` as episodes."""

from pathlib import Path

from dreamloom.config.mix import leaves
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError
from dreamloom.data.store import EpisodeStore, is_store
from dreamloom.datasets.recordings.importer import read_report
from dreamloom.datasets.recordings.survey import DatasetScan
from dreamloom.report.progress import Pace, Progress

READER_KEYS = tuple(f"dataset.params.{key}" for key in ("episodes", "cameras", "action_keys", "action_rate", "fps"))

Dataset = EpisodeStore | DatasetScan


def open_dataset(config: Config, progress: Progress, quiet: bool = False) -> Dataset:
    """Return an episode store (also that of a run), or the survey of recordings that are not imported yet."""
    for leaf, key, _ in leaves(config.dataset, "dataset"):
        path = Path(leaf.data_dir or "").expanduser()
        if not (leaf.data_dir and path.exists()):
            raise UserError(f"'{leaf.data_dir or ''}' is not a folder or a file. Give the path of the recordings.")
        folder = next((each for each in (path / "episodes", path) if is_store(each)), None)
        if folder and config.dataset.mix:
            raise UserError(f"{key} is an episode store, which cannot be mixed. Give the recordings that it came from.")
    if folder is None:
        return DatasetScan(config.dataset, config.training.image_size, Pace(progress, "looking at episodes"), quiet)
    store, report = EpisodeStore(folder, verify_from=0), read_report(folder)
    if report and not report.get("finished"):
        raise UserError(f"The import into {folder} is not finished. Run the same 'dreamloom data import' again.")
    if not store.transitions:
        raise UserError(f"The episode store {store.path} holds no {'whole steps' if store.damage else 'steps yet'}.")
    return store
