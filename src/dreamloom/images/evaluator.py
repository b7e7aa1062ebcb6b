"""Evaluating an image run, and drawing its reconstructions and samples."""

import logging
import math
from pathlib import Path

import numpy as np

from dreamloom.config.schema import EvalDatasetConfig
from dreamloom.core.devices import Distributed, device_memory
from dreamloom.core.errors import UserError
from dreamloom.core.memory import require_memory
from dreamloom.datasets.images.navigation import NavigationSource
from dreamloom.datasets.images.sets import ImageSample, stack_images
from dreamloom.datasets.images.splits import ImageSplits
from dreamloom.images.benchmark import ImageBenchmark, OtherFeatures, Reference
from dreamloom.images.models import ImageModels
from dreamloom.nn.pretrained.features import Features
from dreamloom.report.pictures import write_grid
from dreamloom.report.scores import add_rows
from dreamloom.training.folders import SCORES, writing
from dreamloom.training.run import Scores, evaluate

logger = logging.getLogger(__name__)

ALIASES = {"lpips": "perceptual", "fid": "fd", "rfid": "rfd"}
ALL_METRICS = ("psnr", "ssim", "perceptual", "rfd", "fd")
COLUMNS = 8


class ImageEvaluator:
    """Scores a run's evaluation sets, and draws its grids of images. The constructor checks every set first."""

    def __init__(self, path: Path, models: ImageModels, datasets: ImageSplits) -> None:
        self.path, self.config, self.datasets = path, models.config, datasets
        self.features = features = Features(models.config, models.autoencoder.encoder)
        if self.config.eval.kind == "dynamic":
            raise UserError(f"The recipe '{self.config.recipe}' has only static benchmarks. Use eval.kind=static.")
        opened = [datasets.training, *(images for images, _ in datasets.eval_sets.values())]
        for part in (part for images in opened if images for part in images.parts):
            if models.info.classes:
                part.source.keep_classes(models.info.classes)
            models.info.check_labels(part)
        self._references: dict[str, Reference | None] = {}
        embedding = features.embedding
        reported = {"lpips": features.perceptual.name, "fid": embedding.name, "rfid": f"r{embedding.name}"}
        for name, (images, settings) in datasets.eval_sets.items():
            key = f"eval.datasets.{name}"
            batch = min(self.config.eval.batch_size, settings.num_samples or self.config.eval.num_samples, len(images))
            size = 24 * batch * math.prod(models.info.size)  # two float32 copies of each colour image
            require_memory(size, "Evaluation", {"eval.batch_size": batch}, device_memory(models.device))
            self._references[name] = self._open_reference(settings, f"{key}.reference_npz")
            if models.info.condition == "nwm" and not all(
                isinstance(each.source, NavigationSource) for each in images.parts
            ):
                raise UserError(f"{key} has no moves to predict. Set its target and condition_type to nwm.")
            for metric in settings.metrics:
                if (actual := reported.get(metric, metric)) != metric:
                    logger.warning("%s asks for %s without its standard weights, and gets %s.", key, metric, actual)
                if ALIASES.get(metric, metric) == "fd" and models.generator is None:
                    raise UserError(f"{key}.metrics: {metric} scores a generator, and there is none. Use r{metric}.")

    def _open_reference(self, settings: EvalDatasetConfig, key: str) -> Reference | None:
        """Open a `reference_npz`. Where a stand-in replaces `fid`, a file of Inception's statistics is passed over."""
        if not settings.reference_npz:
            return None
        limit = max(settings.num_samples or self.config.eval.num_samples, 2) if self.config.smoke else None
        try:
            return Reference(settings.reference_npz, key, self.features.embedding.width, limit)
        except OtherFeatures as error:
            if self.config.features.inception_weights or not {"fid", "rfid"} & set(settings.metrics):
                raise
            logger.warning("%s The data set itself is the reference.", error)
            return None

    def evaluate(self, models: ImageModels, dist: Distributed, generates: bool = True) -> dict[str, Scores]:
        """Return the scores of each evaluation set."""
        settings, training, scores = self.config.eval, self.datasets.training, {}
        for name, (images, options) in self.datasets.eval_sets.items():
            benchmark = ImageBenchmark(
                images,
                None if images is training else training,
                models,
                generates and models.generator is not None,
                [ALIASES.get(metric, metric) for metric in options.metrics or ALL_METRICS],
                options.num_samples or settings.num_samples,
                self.features,
                self._references[name],
                dist,
            )
            scores[name] = evaluate([benchmark], "static", settings.seed)
        return scores

    def write_table(self, weights: str, step: int, scores: dict[str, Scores]) -> Path:
        """Append the scores to a CSV file. In an `eval_dir`, which runs may share, its name includes the run's."""
        shared = self.config.eval.eval_dir
        path = self.path / "eval" / f"{weights}.csv"
        if shared:
            path = Path(shared).expanduser() / f"{self.path.resolve().name}_{weights}.csv"
        with writing(path.parent, SCORES, "eval.eval_dir" if shared else "--out"):
            add_rows(path, [{"step": step, "dataset": name} | values for name, values in scores.items()])
        return path

    def draw_reconstructions(self, models: ImageModels, path: Path) -> Path:
        images = next(iter(self.datasets.eval_sets.values()))[0]
        read = [sample for pick in images.subset(2 * COLUMNS) if (sample := images.read(pick, models.info.size))]
        rows = []
        for batch in stack_images(read).split(COLUMNS) if read else ():
            rows += [("real", batch.numpy()), ("decoded", models.reconstruct(batch).numpy(force=True))]
        write_grid(path, rows)
        return path

    def draw_samples(self, models: ImageModels, path: Path) -> Path:
        """Draw a row of samples for each example condition. The noise is fixed, so that steps can be compared."""
        rows, seed = [], self.config.eval.seed
        if models.info.condition == "nwm":
            samples = self.contexts(COLUMNS, models.info.size)
            rows.append(("context", np.stack([each.context[-1] for each in samples if each.context is not None])))
            rows.append(("real", stack_images(samples).numpy()))
            rows.append(("predicted", models.generate(samples, range(COLUMNS), seed).numpy(force=True)))
        else:
            for row, example in enumerate(models.info.examples or [""] * 4):
                samples = [ImageSample(None, example or None, example)] * COLUMNS
                numbers = range(row * COLUMNS, (row + 1) * COLUMNS)
                rows.append((example, models.generate(samples, numbers, seed).numpy(force=True)))
        write_grid(path, rows)
        return path

    def contexts(self, count: int, size: tuple[int, int]) -> list[ImageSample]:
        """Return `count` navigation samples of the first evaluation set, repeated if it has fewer."""
        images = next(iter(self.datasets.eval_sets.values()))[0]
        read = [sample for pick in images.subset(count) if (sample := images.read(pick, size, seed=0))]
        if not read:
            raise UserError(f"No frame in {images.parts[0].config.data_dir} can be read with its context.")
        return [read[index % len(read)] for index in range(count)]
