"""The commands `data inspect` and `data import`."""

import dataclasses
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from dreamloom.agents.offline import READER_KEYS, Dataset, open_dataset
from dreamloom.config.checks import check_settable
from dreamloom.config.layers import Layer, Overrides, flatten, parse_overrides
from dreamloom.config.registry import TASKS
from dreamloom.config.resolve import resolve
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError
from dreamloom.data.store import is_store
from dreamloom.datasets.images.find import NoImages
from dreamloom.datasets.images.splits import summarise
from dreamloom.datasets.images.tables import is_metadata_table
from dreamloom.datasets.recordings.cameras import LONGEST_SIDE
from dreamloom.datasets.recordings.importer import REPORT, import_episodes, read_report
from dreamloom.datasets.recordings.scan import DatasetScan, NoRecordings
from dreamloom.datasets.tables import SUFFIXES as TABLE_SUFFIXES
from dreamloom.report.progress import Pace, Progress, showing
from dreamloom.training.folders import IMPORT, writing

READER_DEFAULTS: Layer = {"recipe": "video"}
SETTABLE = (*READER_KEYS, "dataset.strict", "training.image_size")
SETTABLE_FOR_PICTURES = tuple(
    f"dataset.{key}" for key in ("type", "split*", "subsets", "params.*_column", "heldout", "strict")
)
SETTABLE_FOR_PROBLEMS = ("task.params.*", "dataset.split", "dataset.subsets", "dataset.heldout", "dataset.seed")


def inspect(path: Path, overrides: Overrides) -> dict[str, Any]:
    """Summarise a data set, with the sizes that an import would store and the account of what was read."""
    layer = parse_overrides(overrides)
    if "task" not in layer and _is_image_set(path, layer):
        return _inspect_pictures(path, overrides)
    if "task" in layer or (path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()):
        return _inspect_problems(path, overrides)
    try:
        dataset = open_dataset(reader_config(path, overrides), Progress(), quiet=True)
    except NoRecordings as error:
        try:
            return _inspect_pictures(path, overrides)
        except NoImages:
            raise error from None
    return _summary(dataset)


def import_dataset(path: Path, out: Path, overrides: Overrides) -> str:
    """Import recordings into an episode store, and return a summary."""
    config = reader_config(path, overrides)
    check_apart(path, out)
    with showing() as progress, writing(out, IMPORT):
        scan = open_dataset(config, progress)
        if not isinstance(scan, DatasetScan):
            raise UserError(f"{path} is an episode store already. Give it as dataset.data_dir.")
        store = import_episodes(scan, out, Pace(progress, "importing frames"))
    skipped = f" {len(scan.skipped):,} were skipped, and {out / REPORT} says why." if scan.skipped else ""
    return f"{out} holds {len(store):,} episode(s) of {store.rows:,} frames in all.{skipped}"


def check_apart(source: Path, out: Path) -> None:
    if out.resolve().is_relative_to(source.expanduser().resolve()):
        raise UserError(
            f"{out} lies within the recordings {source}, which are never changed. Give --out another folder."
        )


def _is_image_set(path: Path, layer: Layer) -> bool:
    """Return whether the settings, or the kind of a single file, mean pictures."""
    if path.is_file() and path.suffix.lower() == ".parquet" and not is_metadata_table(path):
        return True
    keys = [key for key, _ in flatten(layer) if key != "dataset.strict"]
    chosen = any(fnmatch(key, pattern) for key in keys for pattern in SETTABLE_FOR_PICTURES)
    is_table = path.is_file() and path.suffix.lower() in TABLE_SUFFIXES
    return "dataset.params.image_column" in keys if is_table else chosen or path.suffix.lower() == ".tar"


def _inspect_pictures(path: Path, overrides: Overrides) -> dict[str, Any]:
    request = {"recipe": "generate", "dataset": {"data_dir": str(path)}}
    config = _resolve(request, overrides, SETTABLE_FOR_PICTURES, "Reading pictures does not use")
    return summarise(config.dataset)


def _inspect_problems(path: Path, overrides: Overrides) -> dict[str, Any]:
    request = {"recipe": "memory", "task": {"target": "table"}, "dataset": {"data_dir": str(path)}}
    config = _resolve(request, overrides, SETTABLE_FOR_PROBLEMS, "Reading problems does not use")
    task = TASKS.build(config, dataset=config.dataset)
    training, heldout = len(task.problems("training")), len(task.problems("heldout"))
    counts = {"problems": training + heldout, "heldout": heldout}
    return {"format": "table", **counts, "account": task.account.to_json(), "warnings": []}


def reader_config(
    path: Path, overrides: Overrides, defaults: Layer = READER_DEFAULTS, settable: tuple[str, ...] = SETTABLE
) -> Config:
    if any(is_store(path.expanduser() / name) for name in ("", "episodes")):  # By default it keeps its size.
        defaults = defaults | {"training": {"image_size": LONGEST_SIDE}}
    config = _resolve(defaults | {"dataset": {"data_dir": "."}}, overrides, settable, "Reading recordings does not use")
    return dataclasses.replace(config, dataset=dataclasses.replace(config.dataset, data_dir=str(path)))


def _resolve(request: Layer, overrides: Overrides, settable: tuple[str, ...], refusal: str) -> Config:
    """Resolve a reader's config, refusing overrides of keys that the reader does not use."""
    base, config = (resolve(request, layer, False) for layer in ({}, parse_overrides(overrides)))
    check_settable(base, config, settable, refusal)
    return config


def _summary(dataset: Dataset) -> dict[str, Any]:
    spec, episodes = dataset.spec, dataset.summaries
    report = {"account": dataset.account.to_json()} if isinstance(dataset, DatasetScan) else read_report(dataset.path)
    frames, metadata = [each.frames for each in episodes], [each.metadata for each in episodes]
    fields = {
        key: {
            "shape": list(field.shape),
            "episodes": sum(key in each.shapes for each in episodes),
            "calibrated": sum(key in each.get("calibration", ()) for each in metadata),
        }
        for key, field in spec.observations.items()
    }
    return {
        "format": dataset.format,
        "episodes": len(frames),
        "frames": sum(frames),
        "shortest": min(frames),
        "longest": max(frames),
        "fps": sorted({round(each["fps"], 2) for each in metadata if each.get("fps")}),
        "cameras": spec.cameras,
        "fields": fields,
        "action_size": spec.action.shape[0],
        "action_classes": list(spec.action.classes),
        "action_words": spec.spaces.get("action_words", {}),
        "with_actions": sum(bool(each.get("actions", True)) for each in metadata),
        "with_rewards": sum(each.get("rewarded", True) for each in metadata),
        "with_text": sum(bool(each.get("text")) for each in metadata),
        "with_poses": sum("spacing" in each for each in metadata),
        "heldout": sum(bool(each.get("heldout")) for each in metadata),
        "account": report.get("account", {}),
        "warnings": [*dataset.warnings, *report.get("warnings", [])],
    }
