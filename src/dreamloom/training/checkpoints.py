"""Checkpoints: nested state in one safetensors file each. docs/formats.md describes them."""

import functools
import json
import logging
import re
import shutil
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from dreamloom.config.schema import SECTIONS, Config
from dreamloom.core.errors import UserError, check_version
from dreamloom.core.files import PARTIAL_PREFIX, atomic, set_aside_path, write_text
from dreamloom.core.weights import load_weights, read_weights
from dreamloom.nn.pretrained.hub import local_file
from dreamloom.training.migrations import upgrade_checkpoint

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
EXPORTED_WEIGHTS = "model.safetensors"
NEWEST = ".newest"  # holds the name of the last checkpoint that was saved
BEST = "best"
NUMBERED = "[0-9]{6}|[1-9][0-9]{6,}"


class DamagedError(Exception):
    """The checkpoint file is truncated or fails its checksum."""


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}

    def pack(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            return {"@tensor": name}
        if isinstance(value, np.ndarray):
            tensors[name] = torch.tensor(value)
            return {"@array": name}
        if isinstance(value, Mapping):
            return {str(key): pack(item, f"{name}/{key}".lstrip("/")) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [pack(item, f"{name}/{index}") for index, item in enumerate(value)]
        return value

    tree = json.dumps(pack(state, ""))
    metadata = {"format_version": str(FORMAT_VERSION), "state": tree, "crc32": _checksum(tree, tensors)}
    metadata["header_crc32"] = _header_checksum(metadata["format_version"], tensors)
    with atomic(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def read_checkpoint(path: Path) -> dict[str, Any]:
    def unpack(node: dict[str, Any]) -> Any:
        if "@array" in node:
            return tensors[node["@array"]].numpy()
        return tensors[node["@tensor"]] if "@tensor" in node else node

    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        version, header = metadata["format_version"], _header_checksum(metadata["format_version"], tensors)
        if metadata.get("header_crc32", header) != header or int(version) < 1:  # Earlier releases wrote no such key.
            raise DamagedError(path)
        check_version(int(version), FORMAT_VERSION, f"The checkpoint {path}")
        if metadata["crc32"] != _checksum(metadata["state"], tensors):
            raise DamagedError(path)
        state = json.loads(metadata["state"], object_hook=unpack)
    except (SafetensorError, KeyError, ValueError, RecursionError):
        raise DamagedError(path) from None
    return upgrade_checkpoint(state, int(version))


class Checkpoints:
    """A folder of numbered checkpoints. Saving sets damaged ones aside, and keeps the newest `keep` others."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._damaged: set[Path] = set()

    def paths(self) -> list[Path]:
        """Return the checkpoint files, oldest first."""
        numbered = (path for path in self.folder.glob("*.safetensors") if re.fullmatch(NUMBERED, path.stem))
        return sorted(filter(Path.is_file, numbered), key=lambda path: int(path.stem))

    def save(self, state: Mapping[str, Any], keep_as: str | None = None, keep: int = 2) -> None:
        """Write the next checkpoint. With `keep_as`, it also gets that name, under which it is never deleted."""
        paths = self.paths()
        newest = self.folder / f"{int(paths[-1].stem) + 1 if paths else 0:06d}.safetensors"
        write_checkpoint(newest, state)
        write_text(self.folder / NEWEST, newest.name)
        if keep_as:
            with atomic(self.folder / f"{keep_as}.safetensors") as partial:
                shutil.copyfile(newest, partial)
        for pattern in (
            f"{PARTIAL_PREFIX}*",
            f".partial-{'[0-9]' * 6}.safetensors",
        ):  # Earlier releases left the latter.
            for partial in self.folder.glob(pattern):
                partial.unlink()
        whole = [path for path in paths if path not in self._damaged and is_checkpoint(path)]
        for path in self._damaged:
            path.rename(set_aside_path(self.folder.parent, path.name))
        self._damaged.clear()
        for path in [*whole, newest][:-keep]:
            path.unlink()

    def named(self, name: str) -> Path:
        """Return the file of the checkpoint `name`, which may be a number."""
        files = {path.stem: path for path in sorted(self.folder.glob("[!.]*.safetensors"))}
        if (stem := name.removesuffix(".safetensors").zfill(6 * name.isdigit())) not in files:
            advice = " A run keeps its best if eval.eval_interval is set." * (name == BEST)
            raise UserError(f"{self.folder} has no checkpoint '{name}', only: {', '.join(files) or 'none'}.{advice}")
        return files[stem]

    @functools.cached_property
    def best(self) -> dict[str, float]:
        """The metric that selected the best checkpoint, and its value. Empty if there is no intact one."""
        with suppress(OSError, DamagedError):
            return read_checkpoint(self.folder / f"{BEST}.safetensors").get("selected_by", {})
        return {}

    def save_best(self, state: Mapping[str, Any], score: dict[str, float]) -> None:
        write_checkpoint(self.folder / f"{BEST}.safetensors", {**state, "selected_by": score})
        self.best = score

    def newest(self) -> dict[str, Any] | None:
        """Return the state in the newest undamaged checkpoint, or None if the folder has no checkpoint."""
        paths = self.paths()
        for path in reversed(paths):
            try:
                state = read_checkpoint(path)
            except DamagedError:
                logger.warning("Skipping the damaged checkpoint %s", path)
                self._damaged.add(path)
                continue
            if not self._damaged and self._has_lost_newer(state):
                logger.warning("The newest checkpoint in %s is lost, so the older %s is used.", self.folder, path.name)
            return state
        if paths:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a copy, or train into a new --out."
            )
        return None

    def _has_lost_newer(self, state: Mapping[str, Any]) -> bool:
        """Return whether the last checkpoint saved is missing. In runs of earlier releases, only the scores tell."""
        with suppress(OSError, ValueError):
            return not (self.folder / (self.folder / NEWEST).read_text()).exists()
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            scores = json.loads((self.folder.parent / "eval" / "scores.json").read_bytes())
            return bool(scores["train_seconds"] > state["seconds"] + 1e-6)
        return False


def is_export(folder: Path) -> bool:
    return (folder / EXPORTED_WEIGHTS).is_file() and not (folder / "checkpoints").is_dir()


def newest_state(path: Path) -> dict[str, Any] | None:
    """Return the state in an export, in a run's newest checkpoint, or in the checkpoint file `path`."""
    file = path / EXPORTED_WEIGHTS if is_export(path) else path
    try:
        if file.is_file():
            return read_checkpoint(file)
    except DamagedError:
        raise UserError(f"{file} is damaged. Fetch, export or restore it again.") from None
    return Checkpoints(path / "checkpoints").newest()


def is_checkpoint(path: Path) -> bool:
    """Whether a file is one of dreamloom's checkpoints, rather than a plain state dict."""
    try:
        with safe_open(path, "pt") as file:
            return {"state", "crc32"} <= (file.metadata() or {}).keys()
    except (SafetensorError, OSError):
        return False


def _header_checksum(version: str, tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of what `_checksum` leaves out: the version, and each tensor's name, type and shape."""
    layout = [(name, str(tensors[name].dtype), list(tensors[name].shape)) for name in sorted(tensors)]
    return str(zlib.crc32(json.dumps([version, layout]).encode()))


def _checksum(tree: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(tree.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def load_initial_weights(config: Config, modules: Mapping[str, nn.Module], load_encoder: bool = True) -> None:
    """Load the weights that the config names, through a model's `load_pretrained` and `load_ckpt` if it has them."""
    for name, module in modules.items():
        if load_pretrained := getattr(module, "load_pretrained", None):
            load_pretrained(load_encoder)
        if ckpt := getattr(getattr(config, SECTIONS[name]), "ckpt", None):
            load = getattr(module, "load_ckpt", functools.partial(load_weights, module))
            load(read_ckpt(name, ckpt), f"{SECTIONS[name]}.ckpt ({ckpt})")


def read_ckpt(name: str, ckpt: str) -> Mapping[str, Any]:
    """Return the weights that a model's `ckpt` names: its EMA in a run or a checkpoint, or a file of weights."""
    path, source = local_file(ckpt), f"{SECTIONS[name]}.ckpt ({ckpt})"
    if not (path.is_dir() or is_checkpoint(path)):
        return read_weights(path, source)
    state = newest_state(path) or {}
    if name not in state:
        raise UserError(f"{source} is not a run with a trained {name}.")
    return state[name]["ema"]
