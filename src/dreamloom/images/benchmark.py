"""The benchmark of an image data set: reconstruction quality, and the Fréchet distance of samples."""

import itertools
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar, Literal

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from dreamloom.core.devices import Distributed
from dreamloom.core.errors import UserError
from dreamloom.datasets.images.sets import ImageSample, ImageSet, Pick, stack_images
from dreamloom.images.models import ImageModels
from dreamloom.nn.image_metrics import Moments, frechet_distance, psnr, ssim
from dreamloom.nn.pretrained.features import Features
from dreamloom.nn.pretrained.vision import as_floats
from dreamloom.training.run import Scores

PAIRED = ("psnr", "ssim", "perceptual")


class OtherFeatures(UserError):
    """The file has only statistics, and they are of another feature network."""


class Reference:
    """A `reference_npz`: its statistics `mu` and `sigma` if they have the features' width, and else its `arr_0`."""

    def __init__(self, path: str, key: str, width: int, limit: int | None = None) -> None:
        self.limit = limit  # the most images that are read
        self.path, self.source = Path(path).expanduser(), f"{key} ({path})"
        self._gaussian: tuple[Tensor, Tensor] | None = None
        try:
            with zipfile.ZipFile(self.path) as archive:
                self._inspect(archive, width)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{self.source} cannot be read as an .npz file: {error}.") from None

    def gaussian(self, measure: Callable[["Reference"], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Return the stored statistics, or else those that `measure` computes, once, from the images."""
        self._gaussian = self._gaussian or measure(self)
        return self._gaussian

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
                self._gaussian = torch.tensor(mean.astype(float)), torch.tensor(covariance.astype(float))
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


@dataclass
class ImageBenchmark:
    """Splits the batches across ranks. All metrics come from sums, so they do not depend on the split.

    The baseline of paired metrics is the mean image. That of a Fréchet distance, which depends on the sample count, is
    the same number of training images.
    """

    images: ImageSet
    training: ImageSet | None
    models: ImageModels
    generates: bool  # whether the generator is scored
    metrics: Sequence[str]
    count: int
    features: Features
    reference: Reference | None
    dist: Distributed
    kind: ClassVar[Literal["static", "dynamic"]] = "static"

    def run(self) -> Scores:
        picks, paired = self.images.subset(self.count), [name for name in PAIRED if name in self.metrics]
        generate = self.generates and "fd" in self.metrics
        predict = self.generates and self.models.info.condition == "nwm" and paired  # Each sample's own image is drawn.
        count, mean_image = self._mean_image(picks)
        if not count:  # Every image was unreadable, and has been reported.
            return {"samples": 0}
        sums: dict[str, float] = defaultdict(float)
        real, reconstructed, generated = (Moments(self.features.embedding.width) for _ in range(3))
        for samples, numbers in self._batches(self.images, picks):
            stored = self._stack(samples)
            targets = outputs = as_floats(stored)
            if "rfd" in self.metrics or (paired and not predict):
                outputs = as_floats(self.models.reconstruct(stored))
                if "rfd" in self.metrics:
                    reconstructed.add(self.features.embedding(outputs))
            if generate or predict:
                sampled = as_floats(self.models.generate(samples, numbers, self.models.config.eval.seed))
                outputs = sampled if predict else outputs
                if generate:
                    generated.add(self.features.embedding(sampled))
            for suffix, predictions in (("", outputs), ("_mean_frame", mean_image.expand_as(targets))):
                for name, values in self._compare(predictions, targets, paired):
                    sums[name + suffix] += values.cpu().double().sum().item()
            if self.reference is None and (generate or "rfd" in self.metrics):
                real.add(self.features.embedding(targets))
        rank_sums = self.dist.gather(dict(sums))
        scores = {name: sum(each.get(name, 0) for each in rank_sums) / count for name in max(rank_sums, key=len)}
        if count > 1 and (generate or "rfd" in self.metrics):
            reference, name = self.reference, self.features.embedding.name
            target = reference.gaussian(self._reference_gaussian) if reference else self._all_reduce(real).gaussian()
            compared = {f"r{name}": reconstructed, name: generated}
            if self.training:
                batches = self._batches(self.training, self.training.subset(count))
                compared[f"{name}_training_set"] = self._moments(self._stack(samples) for samples, _ in batches)
            for key, moments in compared.items():
                if self._all_reduce(moments).count > 1:
                    scores[key] = frechet_distance(moments.gaussian(), target)
        return scores | {"samples": count}

    def _compare(self, predictions: Tensor, targets: Tensor, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        if "psnr" in names:
            yield "psnr", psnr((predictions - targets).square().mean((1, 2, 3)))
        if "ssim" in names:
            yield "ssim", ssim(predictions, targets)
        if "perceptual" in names:
            yield self.features.perceptual.name, self.features.perceptual(predictions, targets)

    def _mean_image(self, picks: Sequence[Pick]) -> tuple[int, Tensor]:
        """Return the number of readable images, and their mean."""
        count, total = 0, torch.zeros(*self.models.info.size, 3, dtype=torch.int64)
        for samples, _ in self._batches(self.images, picks):
            count, total = count + len(samples), total + self._stack(samples).sum(0).cpu()
        count = sum(self.dist.gather(count))
        return count, as_floats(self.dist.total(total)[None].to(self.models.device) / count)

    def _reference_gaussian(self, reference: Reference) -> tuple[Tensor, Tensor]:
        batches = reference.pictures(self.models.config.eval.batch_size)
        own = itertools.islice(batches, self.dist.rank, None, self.dist.size)
        return self._all_reduce(self._moments(batch.to(self.models.device) for batch in own)).gaussian()

    def _moments(self, batches: Iterable[Tensor]) -> Moments:
        moments = Moments(self.features.embedding.width)
        for targets in batches:
            moments.add(self.features.embedding(as_floats(targets)))
        return moments

    def _all_reduce(self, moments: Moments) -> Moments:
        moments.sums = self.dist.total(moments.sums)
        return moments

    def _batches(self, images: ImageSet, picks: Sequence[Pick]) -> Iterator[tuple[list[ImageSample], list[int]]]:
        size = self.models.config.eval.batch_size
        for start in range(self.dist.rank * size, len(picks), self.dist.size * size):
            numbers = range(start, min(start + size, len(picks)))
            loaded = {number: images.read(picks[number], self.models.info.size, seed=0) for number in numbers}
            if read := {number: sample for number, sample in loaded.items() if sample}:
                yield list(read.values()), list(read)

    def _stack(self, samples: Sequence[ImageSample]) -> Tensor:
        return stack_images(samples).to(self.models.device)
