"""The benchmark of an image data set: reconstruction quality, and the Fréchet distance of samples."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from dreamloom.core.distributed import Distributed
from dreamloom.datasets.images.order import Pick
from dreamloom.datasets.images.sets import ImageSet, Sample, stack_pictures
from dreamloom.images.reference import Reference
from dreamloom.nn.image_metrics import Moments, frechet_distance, psnr, ssim
from dreamloom.nn.pretrained.features import Features
from dreamloom.nn.pretrained.vision import as_floats
from dreamloom.training.evaluation import Scores

PAIRED = ("psnr", "ssim", "perceptual")


@dataclass
class ImageModel:
    """Both functions return uint8 [B, H, W, 3]. `generate` takes samples as conditions, and a noise index for each."""

    size: tuple[int, int]
    device: torch.device
    reconstruct: Callable[[Tensor], Tensor]
    generate: Callable[[Sequence[Sample], Sequence[int]], Tensor] | None
    predicts: bool = False  # whether `generate` predicts each sample's own image, which paired metrics then score


@dataclass
class ImageBenchmark:
    """Splits the batches across ranks. All metrics come from sums, so they do not depend on the split.

    The baseline of paired metrics is the mean image. That of a Fréchet distance, which depends on the sample count, is
    the same number of training images.
    """

    images: ImageSet
    training: ImageSet | None
    model: ImageModel
    metrics: Sequence[str]
    count: int
    batch_size: int
    features: Features
    reference: Reference | None
    dist: Distributed
    kind: ClassVar[Literal["static", "dynamic"]] = "static"

    def run(self) -> Scores:
        picks, paired = self.images.spread(self.count), [name for name in PAIRED if name in self.metrics]
        generate = self.model.generate if "fd" in self.metrics else None
        predict = self.model.generate if self.model.predicts and paired else None
        count, mean_image = self._mean_image(picks)
        if not count:  # Every image was unreadable, and has been reported.
            return {"samples": 0}
        sums: dict[str, float] = defaultdict(float)
        real, reconstructed, generated = (Moments(self.features.embedding.width) for _ in range(3))
        for samples, numbers in self._batches(self.images, picks):
            stored = self._stack(samples)
            targets = outputs = as_floats(stored)
            if "rfd" in self.metrics or (paired and not predict):
                outputs = as_floats(self.model.reconstruct(stored))
                if "rfd" in self.metrics:
                    reconstructed.add(self.features.embedding(outputs))
            if sampler := generate or predict:
                sampled = as_floats(sampler(samples, numbers))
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
            target, name = self._target(real), self.features.embedding.name
            compared = {f"r{name}": reconstructed, name: generated}
            if self.training:
                batches = self._batches(self.training, self.training.spread(count))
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
        count, total = 0, torch.zeros(*self.model.size, 3, dtype=torch.int64)
        for samples, _ in self._batches(self.images, picks):
            count, total = count + len(samples), total + self._stack(samples).sum(0).cpu()
        count = sum(self.dist.gather(count))
        return count, as_floats(self.dist.total(total)[None].to(self.model.device) / count)

    def _target(self, real: Moments) -> tuple[Tensor, Tensor]:
        if self.reference is None:
            return self._all_reduce(real).gaussian()
        if self.reference.gaussian is None:  # Computed once, and reused in later evaluations.
            batches = enumerate(self.reference.pictures(self.batch_size))
            own = (batch.to(self.model.device) for index, batch in batches if index % self.dist.size == self.dist.rank)
            self.reference.gaussian = self._all_reduce(self._moments(own)).gaussian()
        return self.reference.gaussian

    def _moments(self, batches: Iterable[Tensor]) -> Moments:
        moments = Moments(self.features.embedding.width)
        for targets in batches:
            moments.add(self.features.embedding(as_floats(targets)))
        return moments

    def _all_reduce(self, moments: Moments) -> Moments:
        moments.sums = self.dist.total(moments.sums)
        return moments

    def _batches(self, images: ImageSet, picks: Sequence[Pick]) -> Iterator[tuple[list[Sample], list[int]]]:
        for start in range(self.dist.rank * self.batch_size, len(picks), self.dist.size * self.batch_size):
            numbers = range(start, min(start + self.batch_size, len(picks)))
            loaded = {number: images.read(picks[number], self.model.size, seed=0) for number in numbers}
            if read := {number: sample for number, sample in loaded.items() if sample}:
                yield list(read.values()), list(read)

    def _stack(self, samples: Sequence[Sample]) -> Tensor:
        return stack_pictures(samples).to(self.model.device)
