"""Where this machine keeps the pretrained models of its own exports, whose configs hold no paths."""

import json
from pathlib import Path

from dreamloom.config.layers import Layer, flatten, merge, parse_overrides
from dreamloom.config.sharing import LEFT_OUT
from dreamloom.core.files import record_path, write_text
from dreamloom.training.checkpoints import EXPORTED_WEIGHTS, is_export


def remember_folders(export: Path, folders: dict[str, str]) -> None:
    """Record the folder of each config key, outside the export."""
    write_text(_record(export), json.dumps(folders))


def recall_folders(export: Path, layer: Layer) -> Layer:
    """Return an export's config with the folders that were recorded for it on this machine."""
    missing = [key for key, value in flatten(layer) if value == LEFT_OUT and key != "dataset.data_dir"]
    if not (missing and is_export(export) and (record := _record(export)).exists()):
        return layer
    folders = json.loads(record.read_text())
    return merge(layer, parse_overrides({key: folders[key] for key in missing if key in folders}))


def _record(export: Path) -> Path:
    return record_path("exports", export / EXPORTED_WEIGHTS)
