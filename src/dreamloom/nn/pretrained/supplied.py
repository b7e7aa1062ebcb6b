"""Weight files that the user supplies, for networks that are written as plain functions."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.core.weights import read_weights
from dreamloom.nn.pretrained.hub import Frozen


class WeightsFile(Frozen):
    """A file's tensors. `standard` is true if its SHA-256 starts like that of the file behind published figures."""

    def __init__(self, path: str, key: str, standard_hash: str) -> None:
        self.source = f"{key} ({path})"
        self._weights = dict(read_weights(Path(path), self.source))
        with Path(path).open("rb") as file:
            self.standard = hashlib.file_digest(file, "sha256").hexdigest().startswith(standard_hash)

    def get(self, name: str, device: torch.device) -> Tensor:
        if not isinstance(self._weights.get(name), Tensor):
            raise UserError(f"{self.source} has no weight '{name}'. docs/images.md names the right files.")
        self._weights[name] = self._weights[name].to(device, torch.float32)
        return self._weights[name]
