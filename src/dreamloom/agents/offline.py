"""The data of an offline run: opening `dataset.data_dir`, and importing and splitting it into the run."""

import json
import logging
import shutil
from collections import Counter
from pathlib import Path

from dreamloom.config.layers import read_layer, section_of
from dreamloom.config.schema import MODEL_SECTIONS, Config, leaves
from dreamloom.core.errors import UserError
from dreamloom.core.files import PARTIAL_PREFIX, write_text
from dreamloom.core.launch import launched_rank
from dreamloom.core.spec import Spec
from dreamloom.data.split import TRAINED, Segment, copy_segments, copy_split, merge_trained, short_hash, trained_rows
from dreamloom.data.store import EpisodeStore, is_store
from dreamloom.datasets.files import Unreadable, read_json
from dreamloom.datasets.folders import walk
from dreamloom.datasets.recordings.importer import (
    EDITED,
    REPORT,
    ImportedStore,
    describe_change,
    import_episodes,
    read_report,
)
from dreamloom.datasets.recordings.scan import DatasetScan
from dreamloom.envs.conversion import Conversion
from dreamloom.report.progress import Pace, Progress

logger = logging.getLogger(__name__)

READER_KEYS = tuple(
    f"dataset.params.{key}"
    for key in ("episodes", "cameras", "action_keys", "action_rate", "fps", "done", "fill_missing_chunks")
)
SOURCE = "source.json"

Dataset = ImportedStore | DatasetScan


def open_dataset(config: Config, progress: Progress, quiet: bool = False, run: Path | None = None) -> Dataset:
    """Return an episode store, or the scan of recordings that are not imported yet.

    A `run` that is resumed gives its own training episodes, once it has them.
    """
    if run and (run / "episodes").exists():
        store = ImportedStore(run / "episodes", None if launched_rank() else 0)  # Rank 0 alone checks all bytes.
        if store.damage:
            raise UserError(f"{' '.join(store.damage)} Restore {store.path} from a copy, or train into a new --out.")
        return store
    for leaf, key, _ in leaves(config.dataset, "dataset"):
        path = Path(leaf.data_dir or "").expanduser()
        if not (leaf.data_dir and path.exists()):
            raise UserError(f"'{leaf.data_dir or ''}' is not a folder or a file. Give the path of the recordings.")
        folder = next((each for each in (path / "episodes", path) if is_store(each)), None)
        if folder and config.dataset.mix:
            raise UserError(f"{key} is an episode store, which cannot be mixed. Give the recordings that it came from.")
    if folder is None:
        return DatasetScan(config.dataset, config.training.image_size, Pace(progress, "looking at episodes"), quiet)
    heldout = path / "heldout" if folder != path else None
    store, report = ImportedStore(folder, 0, config.training.image_size, heldout), read_report(folder)
    if report and not report.get("finished"):
        raise UserError(f"The import into {folder} is not finished. Run the same 'dreamloom data import' again.")
    if not store.transitions:
        raise UserError(f"The episode store {store.path} holds no {'whole steps' if store.damage else 'steps yet'}.")
    inferred = Counter(name for each in store.all_metadata() for name in each.get("model_labelled", ()))
    for name, count in inferred.items():
        store.warnings.append(
            f"The {name}s of {count:,} episode(s) were inferred by 'data label' from the next frames."
        )
        if not quiet:
            logger.warning("%s Scores on them are optimistic.", store.warnings[-1])
    return store


def stored_image_size(source: Dataset, image_size: int, explicit: bool) -> int:
    """Return `image_size`, or the size of a store that was imported smaller. An `explicit` size is then refused."""
    if isinstance(source, DatasetScan) or not source.spec.cameras or not source.metadata(0).get("name"):
        return image_size
    stored = max(side for key in source.spec.cameras for side in source.spec.observations[key].shape[:2])
    sides = [max(size) for each in source.all_metadata() for size in each.get("source_sizes", {}).values()]
    known = "source_sizes" in source.metadata(0)
    if stored == image_size or (known and stored >= min(image_size, max(sides, default=0))):
        return image_size
    problem = f"{source.path} holds frames of {stored} pixels, and training.image_size is {image_size}"
    if explicit and known:
        raise UserError(f"{problem}. Set it to {stored}, or import the recordings again at that size.")
    logger.warning("%s. The stored frames are used as they are. Import the recordings again to change them.", problem)
    return min(stored, image_size)


def as_store(source: Dataset, folder: Path, progress: Progress) -> EpisodeStore:
    """Return all episodes as one store, written to the temporary `folder` if need be. A run's split becomes marks."""
    if isinstance(source, DatasetScan):
        return import_episodes(source, folder, Pace(progress, "importing frames"))
    if not (source.heldout or source.is_shrunk):
        return source
    marks: list[dict[str, bool]] = [{"heldout": False}, {"heldout": True}] if source.heldout else [{}]
    pairs = zip(source.parts, marks, strict=True)
    return copy_segments([Segment(part, n, metadata=mark) for part, mark in pairs for n in range(len(part))], folder)


def prepare_episodes(source: Dataset, config: Config, run: Path, progress: Progress, spec: Spec | None = None) -> None:
    """Import and split the data into `run`, converted to `spec`. On a later call, warn if the source has changed."""
    folder = run / f"{PARTIAL_PREFIX}import"
    if (run / "episodes").exists():
        _compare_source(config, run, progress)
    else:
        trained: dict[str, int] = {}
        for ckpt in {getattr(config, section).ckpt for section in MODEL_SECTIONS} - {None, ""}:
            merge_trained(trained, read_trained(Path(ckpt).expanduser()))
        write_text(run / SOURCE, json.dumps({"files": _file_times(config), "content": source.fingerprint}))
        conversion = Conversion(source.spec, spec) if spec and spec.to_json() != source.spec.to_json() else None
        copy_split(as_store(source, folder, progress), run, config.dataset.heldout, trained, conversion)
    if (folder / REPORT).exists():
        (folder / REPORT).replace(run / REPORT)
    shutil.rmtree(folder, ignore_errors=True)


def read_trained(ckpt: Path, visited: tuple[Path, ...] = ()) -> dict[str, int]:
    """Return the hashes of the episodes that a run, a checkpoint in it or an export was trained on."""
    ckpt = ckpt.resolve()
    folder = ckpt if ckpt.is_dir() else ckpt.parent.parent if ckpt.parent.name == "checkpoints" else ckpt.parent
    if (folder / TRAINED).is_file():
        trained = read_json(folder / TRAINED)
        if not (isinstance(trained, dict) and all(type(rows) is int for rows in trained.values())):
            raise Unreadable(folder / TRAINED, "it is damaged")
        return trained
    if folder in visited or not (folder / "config.yaml").is_file():
        return {}
    if not is_store(folder / "episodes"):
        logger.warning("%s does not list what it trained on, so held-out scores may include those episodes.", folder)
        return {}
    trained, config = trained_rows(EpisodeStore(folder / "episodes")), read_layer(folder / "config.yaml")
    for earlier in filter(None, {section_of(config, section).get("ckpt") for section in MODEL_SECTIONS}):
        merge_trained(trained, read_trained(Path(earlier).expanduser(), (*visited, folder)))
    return trained


def write_trained(run: Path, export: Path) -> None:
    write_text(export / TRAINED, json.dumps(read_trained(run), sort_keys=True))


def _compare_source(config: Config, run: Path, progress: Progress) -> None:
    """Warn if the source differs from the run's copy. It is read again only if a file's name, size or time changed."""
    if not any(Path(leaf.data_dir or "").expanduser().exists() for leaf, *_ in leaves(config.dataset, "dataset")):
        return
    try:
        saved, times = dict(read_json(run / SOURCE)) if (run / SOURCE).exists() else {}, _file_times(config)
        if saved.get("files") == times:
            return
        source = open_dataset(config, progress, quiet=True)
        own = ImportedStore(run / "episodes", None, heldout=run / "heldout")
        change = describe_change(own, source, read_report(run).get("skipped", ()))
        if saved.get("content") == source.fingerprint or not (saved or change):
            write_text(run / SOURCE, json.dumps({"files": times, "content": source.fingerprint}))
            return
    except UserError as error:
        change = str(error).rstrip(".")
    advice = f"To train on the new data, use a new --out, where stage_2.ckpt={run} carries the weights over"
    name = config.dataset.source
    logger.warning("%s has changed: %s. The run goes on with its own copy. %s.", name, change or EDITED, advice)


def _file_times(config: Config) -> str:
    files = []
    for leaf, *_ in leaves(config.dataset, "dataset"):
        path = Path(leaf.data_dir or "").expanduser()
        folders = walk(path) if path.is_dir() else [next(walk(path.parent))]  # A video's table lies beside it.
        files += [folder / name for folder, names, _ in folders for name in names]
    stats = [(file, file.stat()) for file in files if file.is_file()]
    return short_hash(ascii([(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats]).encode())
