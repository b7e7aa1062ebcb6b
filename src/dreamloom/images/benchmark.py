"""The benchmark of an image data set: reconstruction quality, and the Fréchet distance of samples."""

import itertools
import logging
import math
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from dreamloom.config.schema import EvalDatasetConfig
from dreamloom.core.devices import Distributed, device_memory
from dreamloom.core.errors import UserError
from dreamloom.core.memory import require_memory
from dreamloom.datasets.files import as_unreadable
from dreamloom.datasets.images.sets import ImageSample, ImageSet
from dreamloom.images.models import ImageModels, stack_images
from dreamloom.nn.image_metrics import Moments, frechet_distance, psnr, ssim
from dreamloom.nn.pretrained.features import Features
from dreamloom.nn.pretrained.vision import as_floats

logger = logging.getLogger(__name__)

ALIASES = {"lpips": "perceptual", "fid": "fd", "rfid": "rfd"}
NPZ_ERRORS = (ValueError, EOFError, zipfile.BadZipFile)
ALL_METRICS = ("psnr", "ssim", "perceptual", "rfd", "fd")


class Reference:
    """A `reference_npz`: its statistics `mu` and `sigma` if they have the features' width, and else its `arr_0`."""

    def __init__(self, path: str, key: str, width: int) -> None:
        self.path, self.source = Path(path).expanduser(), f"{key} ({path})"
        self.gaussian: tuple[Tensor, Tensor] | None = None
        with as_unreadable(self.source, *NPZ_ERRORS), np.lib.npyio.NpzFile(self.path.open("rb"), True) as stored:
            self.has_images, statistics = "arr_0" in stored, [stored.get(name) for name in ("mu", "sigma")]
        if [getattr(each, "shape", None) for each in statistics] == [(width,), (width, width)]:
            mean, covariance = (torch.from_numpy(np.array(each, float)) for each in statistics)
            self.gaussian = mean, covariance
        elif self.has_images:
            next(self.pictures(1))  # Fail before training if they cannot be read.
        elif any(each is None for each in statistics):
            raise UserError(f"{self.source} must hold 'arr_0', or 'mu' and 'sigma'.")

    def pictures(self, batch: int, limit: int | None = None) -> Iterator[Tensor]:
        """Yield uint8 batches [B, H, W, 3], without loading the whole array."""
        with as_unreadable(self.source, *NPZ_ERRORS), zipfile.ZipFile(self.path) as archive:
            file = archive.open("arr_0.npy")
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(file)
            if len(shape) != 4 or shape[3] != 3 or shape[0] < 2 or dtype != np.uint8 or fortran_order:
                raise UserError(f"{self.source}: 'arr_0' must be C-ordered uint8 [N, H, W, 3], not {dtype} {shape}.")
            count = min(shape[0], limit or shape[0])
            for start in range(0, count, batch):
                content = bytearray(file.read(min(batch, count - start) * math.prod(shape[1:])))
                yield torch.from_numpy(np.frombuffer(content, np.uint8).reshape(-1, *shape[1:]))


class ImageBenchmark:
    """Scores one evaluation set. Ranks share the batches, and all metrics come from sums over them.

    The baseline of paired metrics is the mean image. That of a Fréchet distance, which depends on the sample count, is
    the same number of `training` images.
    """

    def __init__(
        self,
        key: str,
        images: ImageSet,
        settings: EvalDatasetConfig,
        training: ImageSet | None,
        models: ImageModels,
        features: Features,
    ) -> None:
        """Check the settings, so that a mistake is found before training."""
        self.images, self.training, self.features = images, None if training is images else training, features
        self.config, self.size = models.config, models.info.size
        self.count = settings.num_samples or self.config.eval.num_samples
        self.metrics = [ALIASES.get(metric, metric) for metric in settings.metrics or ALL_METRICS]
        batch, embedding = min(self.config.eval.batch_size, self.count, len(images)), features.embedding
        needed = 24 * batch * math.prod(self.size)  # two float32 copies of each colour image
        require_memory(needed, "Evaluation", {"eval.batch_size": batch}, device_memory(models.device))
        reported = {"lpips": features.perceptual.name, "fid": embedding.name, "rfid": f"r{embedding.name}"}
        for metric in settings.metrics:
            if (actual := reported.get(metric, metric)) != metric:
                logger.warning("%s asks for %s without its standard weights, and gets %s.", key, metric, actual)
            if ALIASES.get(metric, metric) == "fd" and models.generator is None:
                raise UserError(f"{key}.metrics: {metric} scores a generator, and there is none. Use r{metric}.")
        self.reference = self._open_reference(settings, f"{key}.reference_npz")

    def run(self, models: ImageModels, dist: Distributed, generates: bool, trial: int = 0) -> dict[str, float]:
        """Return the scores. Those of the generator are left out unless it `generates`.

        A `trial` of that many samples serves for timing, and computes no distance between distributions.
        """
        count, mean_image = self._mean_image(trial or self.count, dist, models.device)
        if not count:  # Every image was unreadable, and has been reported.
            return {"samples": 0}
        embed, paired = self.features.embedding, bool({"psnr", "ssim", "perceptual"} & set(self.metrics))
        generate, reconstruct = generates and "fd" in self.metrics, "rfd" in self.metrics
        predict = generates and paired and models.info.condition == "nwm"  # Each sample's own image is generated.
        sums: dict[str, float] = defaultdict(float)
        real, reconstructed, generated, baseline = (Moments(embed.width) for _ in range(4))
        for samples, numbers in self._batches(self.images, trial or self.count, dist):
            stored = stack_images(samples).to(models.device)
            targets = outputs = as_floats(stored)
            if reconstruct or (paired and not predict):
                outputs = as_floats(models.reconstruct(stored))
            if reconstruct:
                reconstructed.add(embed(outputs))
            if generate or predict:
                sampled = as_floats(models.generate(samples, numbers, self.config.eval.seed))
                outputs = sampled if predict else outputs
            if generate:
                generated.add(embed(sampled))
            if (generate or reconstruct) and not self.reference:
                real.add(embed(targets))
            for suffix, predictions in (("", outputs), ("_mean_frame", mean_image.expand_as(targets))):
                for name, values in self._compare(predictions, targets):
                    sums[name + suffix] += values.cpu().double().sum().item()
        by_rank = dist.gather(dict(sums))
        scores = {name: sum(each.get(name, 0) for each in by_rank) / count for name in max(by_rank, key=len)}
        if count > 1 and (generate or reconstruct) and not trial:
            for samples, _ in self._batches(self.training, count, dist) if self.training else ():
                baseline.add(embed(as_floats(stack_images(samples).to(models.device))))
            target = self._target(real, dist, models.device)
            for name, moments in (("r{}", reconstructed), ("{}", generated), ("{}_training_set", baseline)):
                moments.sums = dist.total(moments.sums)
                if moments.count > 1:
                    scores[name.format(embed.name)] = frechet_distance(moments.gaussian(), target)
        return scores | {"samples": count}

    def _open_reference(self, settings: EvalDatasetConfig, key: str) -> Reference | None:
        """Open a `reference_npz`. Where a stand-in replaces `fid`, a file of Inception's statistics is passed over."""
        width = self.features.embedding.width
        reference = Reference(settings.reference_npz, key, width) if settings.reference_npz else None
        if reference is None or reference.gaussian or reference.has_images:
            return reference
        problem = (
            f"{reference.source} has no statistics of the feature network's {width} features. "
            "Inception's have 2048: for those, set features.inception_weights."
        )
        if self.config.features.inception_weights or not {"fid", "rfid"} & set(settings.metrics):
            raise UserError(problem)
        logger.warning("%s The data set itself is the reference.", problem)
        return None

    def _target(self, real: Moments, dist: Distributed, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the statistics of the `real` images, or those of the reference, which are computed once."""
        if self.reference and self.reference.gaussian:
            return self.reference.gaussian
        limit = max(self.count, 2) if self.config.smoke else None
        batches = self.reference.pictures(self.config.eval.batch_size, limit) if self.reference else ()
        for batch in itertools.islice(batches, dist.rank, None, dist.size):
            real.add(self.features.embedding(as_floats(batch.to(device))))
        real.sums = dist.total(real.sums)
        if self.reference:
            self.reference.gaussian = real.gaussian()
        return real.gaussian()

    def _compare(self, predictions: Tensor, targets: Tensor) -> Iterator[tuple[str, Tensor]]:
        if "psnr" in self.metrics:
            yield "psnr", psnr((predictions - targets).square().mean((1, 2, 3)))
        if "ssim" in self.metrics:
            yield "ssim", ssim(predictions, targets)
        if "perceptual" in self.metrics:
            yield self.features.perceptual.name, self.features.perceptual(predictions, targets)

    def _mean_image(self, asked: int, dist: Distributed, device: torch.device) -> tuple[int, Tensor]:
        """Return the number of readable images, and their mean."""
        count, total = 0, torch.zeros(*self.size, 3, dtype=torch.int64)
        for samples, _ in self._batches(self.images, asked, dist):
            count, total = count + len(samples), total + stack_images(samples).sum(0)
        count = sum(dist.gather(count))
        return count, as_floats(dist.total(total)[None].to(device) / count)

    def _batches(
        self, images: ImageSet, count: int, dist: Distributed
    ) -> Iterator[tuple[list[ImageSample], list[int]]]:
        """Yield this rank's batches of a fixed subset, as the readable samples and their numbers in the subset."""
        picks, size = images.subset(count), self.config.eval.batch_size
        for start in range(dist.rank * size, len(picks), dist.size * size):
            loaded = enumerate((images.read(pick, self.size, seed=0) for pick in picks[start : start + size]), start)
            if read := {number: sample for number, sample in loaded if sample}:
                yield list(read.values()), list(read)
