"""Training on an image data set: cache the latents, train the decoder, the generator, and then its student."""

import copy
import dataclasses
import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any

from torch import Tensor

from dreamloom.datasets.images.find import cache_folder
from dreamloom.datasets.images.sets import ImageSet
from dreamloom.images.evaluator import ImageEvaluator
from dreamloom.images.models import ImageModels, has_stage_1_weights
from dreamloom.images.objectives import DecoderObjective, GeneratorObjective, StudentObjective
from dreamloom.images.stream import BATCH, BatchStream, TokenLoader
from dreamloom.models.rae.autoencoder import Tokenizer
from dreamloom.models.rae.losses import Discriminator
from dreamloom.models.rae.vae import VaeView
from dreamloom.report.progress import Pace, Progress
from dreamloom.training.loop import Loop, is_due

logger = logging.getLogger(__name__)

MIN_CALIBRATION, MAX_CALIBRATION = 256, 10_000


def trains_decoder(models: ImageModels) -> bool:
    """Whether stage 1 trains. Given weights are fine-tuned only by the recipe `rae`, and only with training data."""
    config = models.config
    fine_tunes = models.generator is None and config.dataset.is_set
    return config.stage_1.target != "vae" and (fine_tunes or not has_stage_1_weights(config))


class ImageTrainer:
    """Runs the stages in order. `step` counts the updates of all."""

    def __init__(
        self,
        models: ImageModels,
        images: ImageSet,
        evaluator: ImageEvaluator,
        discriminator: Discriminator | None,
        repa_target: Tokenizer | None,
        loop: Loop,
        progress: Progress,
        workers: Executor | None,
    ) -> None:
        self.config, self.models, self.evaluator = models.config, models, evaluator
        self.loop, self.progress = loop, progress
        self.tokens = TokenLoader(images, models.view, models.info.size)
        with_pictures = {"autoencoder": True} | ({"generator": repa_target is not None} if models.generator else {})
        streams = {name: BatchStream(self.tokens, each, loop.dist, workers) for name, each in with_pictures.items()}
        decoder = DecoderObjective(models, streams["autoencoder"], evaluator.features.perceptual, discriminator, loop)
        self.stages: dict[str, DecoderObjective | GeneratorObjective | StudentObjective] = {"autoencoder": decoder}
        if models.generator is not None:
            self.stages["generator"] = GeneratorObjective(models, streams["generator"], repa_target, loop)
        self.distillation = None
        if models.student is not None:
            conditions, teacher = BatchStream(self.tokens, False, loop.dist, workers), self.stages["generator"].learner
            self.stages["student"] = self.distillation = StudentObjective(models, conditions, teacher, loop)
        for name, stream in streams.items():
            loop.track(f"{name}_stream", stream)
        loop.track("skipped", self)
        split = {"dataset_digests": images.listing, "image_ids": evaluator.datasets.ids}
        self._metadata = split | {"dataset_info": dataclasses.asdict(models.info)}

    @property
    def step(self) -> int:
        return sum(stage.learner.updates for stage in self.stages.values())

    def state_dict(self) -> dict[str, Any]:
        """Return the unreadable samples of all ranks."""
        by_rank = self.loop.dist.gather(dict(self.evaluator.datasets.skipped.reasons))
        return {"reasons": sorted({name: reason for each in by_rank for name, reason in each.items()}.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluator.datasets.skipped.reasons.update(state["reasons"])

    def restore(self, state: dict[str, Any]) -> None:
        """Restore a checkpoint. The student starts over if it is new, or if its teacher or its settings change."""
        stage = self.distillation
        if stage and "student" not in state:
            state = state | {"student": stage.learner.state_dict(), "student_stream": stage.state_dict()}
        self.loop.restore(state)
        if stage and (self._pending("generator") or not stage.student.imitates(self.config)):
            if stage.learner.updates:
                logger.info("The student starts over, since the generator or the way it samples changes.")
            stage.restart(trained_teacher=False)

    def run(self) -> None:
        dataset, loop = self.config.dataset, self.loop
        pace = Pace(self.progress, "encoding pictures", loop.seconds)

        def encoded(done: int, total: int) -> None:
            pace(done, total)
            loop.tick()

        pending = [name for name in self.stages if self._pending(name)]
        with loop.running(lambda: self._metadata | {"step": self.step}):
            if pending:
                samples = sum(self._budget(name) * stage.learner.global_batch for name, stage in self.stages.items())
                if samples > len(self.tokens.images):  # A cache only helps if samples repeat.
                    self.tokens.fill(cache_folder(dataset), dataset.cache_gb, loop.dist, encoded)
                self._calibrate(min(max(samples, MIN_CALIBRATION), MAX_CALIBRATION))
                if not self.step:
                    loop.end_stage("encoding", 0)
            for name in pending:
                if name == "student" and self.distillation and not self.distillation.learner.updates:
                    self.distillation.restart(trained_teacher=True)
                loop.save()
                self._fit(name, last=name == pending[-1])
                loop.end_stage(name, self.step)
            if pending or not loop.checkpoints.paths():
                loop.save()

    def _pending(self, name: str) -> bool:
        return self.stages[name].learner.updates < self._budget(name)

    def _budget(self, name: str) -> int:
        learner = self.stages[name].learner
        trains = name != "autoencoder" or trains_decoder(self.models)
        return learner.config.epochs * learner.epoch_updates if trains else 0

    def _calibrate(self, count: int) -> None:
        """Compute the latent statistics. Every rank uses the same samples, so no synchronisation is needed."""
        view = self.models.view
        if self.models.autoencoder.calibrated or isinstance(view, VaeView):
            return
        picks, pace = self.tokens.images.subset(count), Pace(self.progress, "measuring the latents", self.loop.seconds)

        def batches() -> Iterator[Tensor]:
            for start in range(0, len(picks), BATCH):
                loaded = [self.tokens.load(pick, False) for pick in picks[start : start + BATCH]]
                if readable := list(filter(None, loaded)):
                    yield self.tokens.stack(readable)
                pace(start, len(picks))
                self.loop.tick()

        view.calibrate(batches())
        self.models.autoencoder.calibrated.fill_(True)
        self.stages["autoencoder"].learner.ema.copy_buffers()

    def _fit(self, name: str, last: bool) -> None:
        stage, budget, training, loop = self.stages[name], self._budget(name), self.config.training, self.loop
        learner, interval = stage.learner, self.config.eval.eval_interval
        title = f"stage {list(self.stages).index(name) + 1}/{len(self.stages)}: training the {name}"
        pace = Pace(self.progress, title, loop.seconds)

        def after() -> None:
            done = learner.updates == budget
            stage.after_update(done)
            if not (done and last):  # After the last update, `ImageRun.conclude` does this.
                if is_due(self.step, interval):
                    self._evaluate(name)
                if (done or is_due(learner.updates, training.sample_every)) and loop.dist.is_main:
                    kind = "samples" if name != "autoencoder" else "reconstructions"
                    draw = self.evaluator.draw_samples if name != "autoencoder" else self.evaluator.draw_reconstructions
                    draw(self._models("ema"), self.evaluator.path / "media" / f"{kind}_{self.step:07d}.png")
            if is_due(learner.updates, training.checkpoint_interval * learner.epoch_updates):
                if training.keep_interval_checkpoints:
                    loop.save(f"{name}-epoch-{learner.updates // learner.epoch_updates:04d}")
                elif not (done and last):
                    loop.save()
            pace(learner.updates, budget)

        loop.fit(learner, lambda: learner.updates < budget, after)

    def _evaluate(self, stage: str) -> None:
        for weights in ("ema", "raw") if self.config.eval.eval_model else ("ema",):
            scores = self.evaluator.evaluate(self._models(weights), self.loop.dist, generates=stage != "autoencoder")
            if self.loop.dist.is_main:
                self.evaluator.write_table(weights, self.step, scores)
            for name, values in scores.items():
                self.loop.log.write(f"eval/{weights}/{name}", self.step, values | {"seconds": self.loop.seconds})

    def _models(self, weights: str) -> ImageModels:
        modules: dict[str, Any] = {name: stage.learner.ema.module for name, stage in self.stages.items()}
        if weights == "raw":  # Copy, since the training modules may be sharded.
            modules = copy.deepcopy(modules)
            for name, module in modules.items():
                module.load_state_dict(self.stages[name].learner.weights())
        return dataclasses.replace(self.models, **modules)
