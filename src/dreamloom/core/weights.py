"""Reading weights from users' files, and loading them strictly."""

import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from dreamloom.core.errors import UserError


def read_weights(path: Path, source: str) -> Mapping[str, Any]:
    """Read a safetensors file, or a torch file with the restricted unpickler (`weights_only`).

    Of a training checkpoint with an `ema` entry, as RAEv2 writes them, that entry is returned.
    """
    if not path.is_file():
        raise UserError(f"{source} is not a file." if path.exists() else f"{source} does not exist.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with warnings.catch_warnings(action="ignore"):
            weights = torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, OSError):
        weights = None
    if isinstance(weights, Mapping) and isinstance(weights.get("ema"), Mapping):
        weights = weights["ema"]
    if not (isinstance(weights, Mapping) and all(isinstance(name, str) for name in weights)):
        raise UserError(f"{source} must be a safetensors or torch file that holds only a state dict.")
    return weights


def require_tensors(weights: Mapping[str, Any], source: str) -> None:
    if others := [name for name, value in weights.items() if not isinstance(value, Tensor)]:
        raise UserError(f"{source} must be a state dict, or hold one under 'ema', but its '{others[0]}' is no tensor.")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Load a state dict whose names and shapes must all match."""
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()[:300]
        raise UserError(f"{source} does not fit the model that the config describes. {reason}") from None
