"""Evaluating an image run, and drawing its reconstructions and samples."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from dreamloom.core.devices import Distributed
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.datasets.images.sets import ImageSample
from dreamloom.datasets.images.splits import ImageSplits
from dreamloom.images.benchmark import ImageBenchmark
from dreamloom.images.models import ImageModels, stack_images
from dreamloom.nn.pretrained.features import Features
from dreamloom.report.pictures import write_grid
from dreamloom.report.progress import TRIAL_SHARE, seconds_of
from dreamloom.report.scores import add_rows
from dreamloom.training.folders import SCORES, writing
from dreamloom.training.run import Scores

COLUMNS = 8


class ImageEvaluator:
    """Scores a run's evaluation sets, and draws its grids of images. The constructor checks every set first."""

    def __init__(self, path: Path, models: ImageModels, datasets: ImageSplits) -> None:
        self.path, self.config, self.datasets, self.size = path, models.config, datasets, models.info.size
        self.features = Features(models.config, models.autoencoder.encoder)
        if self.config.eval.kind == "dynamic":
            raise UserError(f"The recipe '{self.config.recipe}' has only static benchmarks. Use eval.kind=static.")
        for images in filter(None, (datasets.training, *(images for images, _ in datasets.eval_sets.values()))):
            for part in images.parts:
                models.info.check_conditions(part)
        self._benchmarks = {
            name: ImageBenchmark(f"eval.datasets.{name}", images, settings, datasets.training, models, self.features)
            for name, (images, settings) in datasets.eval_sets.items()
        }

    @torch.no_grad()
    def evaluate(self, models: ImageModels, dist: Distributed, generates: bool) -> dict[str, Scores]:
        """Return the scores of each evaluation set. Training's random numbers stay unchanged."""
        with seeded(derive_seed(self.config.eval.seed, "evaluation", "static")):
            return {name: each.run(models, dist, generates) for name, each in self._benchmarks.items()}

    @torch.no_grad()
    def estimate_seconds(self, models: ImageModels) -> float:
        """Return the time that `evaluate` takes in one process, from that of a trial on a few samples of each set."""
        seconds = 0.0
        for each in self._benchmarks.values():
            count = min(each.count, len(each.images))
            trial = min(math.ceil(count / TRIAL_SHARE), self.config.eval.batch_size)
            run = functools.partial(each.run, models, Distributed(), models.generator is not None, trial)
            with seeded(0):
                seconds += seconds_of(run) * count / trial
        return seconds

    def write_table(self, weights: str, step: int, scores: dict[str, Scores]) -> Path:
        """Append the scores to a CSV file. In an `eval_dir`, which runs may share, its name includes the run's."""
        shared = self.config.eval.eval_dir
        path = self.path / "eval" / f"{weights}.csv"
        if shared:
            path = Path(shared).expanduser() / f"{self.path.resolve().name}_{weights}.csv"
        with writing(path.parent, SCORES, "eval.eval_dir" if shared else "--out"):
            add_rows(path, [{"step": step, "dataset": name} | values for name, values in scores.items()])
        return path

    def draw(self, kind: str, models: ImageModels, step: int | None = None) -> Path:
        """Write a grid of "samples" or of "reconstructions". Its noise is fixed, so that steps can be compared."""
        path = self.path / "media" / (f"{kind}.png" if step is None else f"{kind}_{step:07d}.png")
        rows = self._samples(models) if kind == "samples" else self._reconstructions(models)
        write_grid(path, [(title, images.numpy(force=True)) for title, images in rows])
        return path

    def contexts(self, count: int) -> list[ImageSample]:
        """Return `count` navigation samples of the first evaluation set, repeated if it has fewer."""
        if not (read := self._read(count)):
            raise UserError("No frame of the first evaluation set can be read with its context.")
        return [read[index % len(read)] for index in range(count)]

    def _reconstructions(self, models: ImageModels) -> Iterator[tuple[str, Tensor]]:
        for batch in stack_images(read).split(COLUMNS) if (read := self._read(2 * COLUMNS)) else ():
            yield from (("real", batch), ("decoded", models.reconstruct(batch)))

    def _samples(self, models: ImageModels) -> Iterator[tuple[str, Tensor]]:
        """Yield a row for each example condition, or in navigation the last context, real and predicted frames."""
        if models.info.condition == "nwm":
            samples = self.contexts(COLUMNS)
            yield "context", torch.stack([torch.tensor(sample.context)[-1] for sample in samples])
            yield "real", stack_images(samples)
            yield "predicted", models.generate(samples, range(COLUMNS), self.config.eval.seed)
            return
        for row, example in enumerate(models.info.examples or [""] * 4):
            samples = [ImageSample(None, example or None, example)] * COLUMNS
            yield example, models.generate(samples, range(row * COLUMNS, (row + 1) * COLUMNS), self.config.eval.seed)

    def _read(self, count: int) -> list[ImageSample]:
        images = next(iter(self._benchmarks.values())).images
        return [sample for pick in images.subset(count) if (sample := images.read(pick, self.size, seed=0))]
