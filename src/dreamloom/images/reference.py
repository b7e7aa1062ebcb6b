"""Reading a `reference_npz`: images under `arr_0`, or feature statistics under `mu` and `sigma`."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from dreamloom.core.errors import UserError


class OtherFeatures(UserError):
    """The file has only statistics, and they are of another feature network."""


class Reference:
    """Uses the file's statistics if they match the feature network's width, and else its images."""

    def __init__(self, path: str, key: str, width: int, limit: int | None = None) -> None:
        self.limit = limit  # the most images that are read
        self.path, self.source = Path(path).expanduser(), f"{key} ({path})"
        self.gaussian: tuple[Tensor, Tensor] | None = None
        try:
            with zipfile.ZipFile(self.path) as archive:
                self._inspect(archive, width)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{self.source} cannot be read as an .npz file: {error}.") from None

    def pictures(self, batch: int) -> Iterator[Tensor]:
        """Yield uint8 batches [B, H, W, 3], without loading the whole array."""
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open("arr_0.npy") as file:
                count, *shape = self._picture_shape(file)
                count = min(count, self.limit or count)
                for start in range(0, count, batch):
                    size = min(batch, count - start)
                    content = bytearray(file.read(size * int(np.prod(shape))))
                    yield torch.frombuffer(content, dtype=torch.uint8).view(size, *shape)
        except zipfile.BadZipFile as error:
            raise UserError(f"{self.source} is damaged: {error}.") from None

    def _inspect(self, archive: zipfile.ZipFile, width: int) -> None:
        names, found = archive.namelist(), None
        if {"mu.npy", "sigma.npy"} <= set(names):
            mean, covariance = (npy.read_array(archive.open(f"{name}.npy")) for name in ("mu", "sigma"))
            found = mean.size
            if mean.shape == (width,) and covariance.shape == (width, width):
                self.gaussian = torch.tensor(mean.astype(float)), torch.tensor(covariance.astype(float))
                return
        if "arr_0.npy" in names:
            self._picture_shape(archive.open("arr_0.npy"))
        elif found is None:
            raise UserError(f"{self.source} must hold 'arr_0', or 'mu' and 'sigma'.")
        else:
            raise OtherFeatures(
                f"{self.source} has statistics of {found} features, and the feature network gives {width}. "
                "Inception's have 2048: for those, set features.inception_weights."
            )

    def _picture_shape(self, file: IO[bytes]) -> tuple[int, ...]:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        if len(shape) != 4 or shape[3] != 3 or shape[0] < 2 or dtype != np.uint8 or fortran_order:
            raise UserError(
                f"{self.source}: 'arr_0' must be C-ordered uint8 [N, H, W, 3], but is {dtype} {list(shape)}."
            )
        return shape
