"""Networks that run straight from a file of weights that the user supplies."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.core.weights import read_weights
from dreamloom.pretrained.hub import Frozen


class Supplied(Frozen):
    """`standard` says whether this is the very file that published figures use, by the start of its SHA-256."""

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
