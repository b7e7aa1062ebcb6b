"""Training on an image data set: cache the latents, train the decoder, the generator, and then its student."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

from dreamloom.datasets.images.sets import ImageSet
from dreamloom.images.evaluator import ImageEvaluator
from dreamloom.images.models import ImageModels
from dreamloom.images.objectives import DecoderStage, GeneratorStage, Stage, StudentStage
from dreamloom.images.stream import BatchStream, TokenLoader
from dreamloom.models.rae.autoencoder import Tokenizer, View
from dreamloom.models.rae.losses import Discriminator
from dreamloom.report.progress import Pace, Progress, TimeLeft
from dreamloom.training.loop import Loop, is_due

logger = logging.getLogger(__name__)

MIN_CALIBRATION, MAX_CALIBRATION = 256, 10_000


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
        map_samples: Callable[..., Any],
    ) -> None:
        self.config, self.models, self.evaluator = models.config, models, evaluator
        self.loop, self.progress = loop, progress
        self.tokens = TokenLoader(images, models)
        stream = functools.partial(BatchStream, self.tokens, loop.dist, map_samples)
        decoder = DecoderStage(models, stream(with_pictures=True), loop, evaluator.features.perceptual, discriminator)
        self.stages: list[Stage] = [decoder]
        if models.generator is not None:
            self.stages.append(GeneratorStage(models, stream(with_pictures=repa_target is not None), loop, repa_target))
        if models.student is not None:
            teacher = self.stages[1].learner.ema.module
            self.stages.append(StudentStage(models, stream(with_pictures=False), loop, teacher))
        self._time_left = TimeLeft(lambda: evaluator.estimate_seconds(self._models("ema")) / loop.dist.size)
        loop.track("skipped", self)
        split = {"dataset_digests": images.listing, "image_ids": evaluator.datasets.ids}
        self._metadata = split | {"dataset_info": dataclasses.asdict(models.info)}

    @property
    def step(self) -> int:
        return sum(stage.learner.updates for stage in self.stages)

    def state_dict(self) -> dict[str, Any]:
        """Return the unreadable samples of all ranks."""
        by_rank = self.loop.dist.gather(dict(self.evaluator.datasets.skipped.reasons))
        return {"reasons": sorted({name: reason for each in by_rank for name, reason in each.items()}.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluator.datasets.skipped.reasons.update(state["reasons"])

    def restore(self, state: dict[str, Any]) -> None:
        """Restore a checkpoint. The student starts over if it is new, or if its teacher or its settings change."""
        stage = self.stages[-1] if isinstance(self.stages[-1], StudentStage) else None
        if stage and "student" not in state:
            state = state | {"student": stage.learner.state_dict(), "student_stream": stage.state_dict()}
        self.loop.restore(state)
        if stage and (self.stages[1].pending or not stage.student.imitates(self.config)):
            if stage.learner.updates:
                logger.info("The student starts over, since the generator or the way it samples changes.")
            stage.restart(trained_teacher=False)

    def run(self) -> None:
        loop, pending = self.loop, [stage for stage in self.stages if stage.pending]
        with loop.running(lambda: self._metadata | {"step": self.step}):
            if pending:
                samples = sum(stage.budget * stage.learner.global_batch for stage in self.stages)
                if samples > len(self.tokens.images):  # A cache only helps if samples repeat.
                    self.tokens.fill(self.config.dataset, loop.dist, self._ticker("encoding pictures"))
                self._calibrate(min(max(samples, MIN_CALIBRATION), MAX_CALIBRATION))
                if not self.step:
                    loop.end_stage("encoding", 0)
            for stage in pending:
                if isinstance(stage, StudentStage) and not stage.learner.updates:
                    stage.restart(trained_teacher=True)
                loop.save()
                self._fit(stage)
                loop.end_stage(stage.name, self.step)
            if pending or not loop.checkpoints.paths():
                loop.save()

    def _ticker(self, title: str) -> Callable[[int, int], None]:
        """Return a function of (done, total) that shows the progress, and lets the loop save or stop."""
        pace = Pace(self.progress, title, self.loop.seconds, self._time_left, {"training": 1})

        def tick(done: int, total: int) -> None:
            pace(done, total)
            self.loop.tick()

        return tick

    def _calibrate(self, count: int) -> None:
        """Compute the latent statistics. Every rank uses the same samples, so no synchronisation is needed."""
        if isinstance(view := self.models.view, View) and not self.models.autoencoder.calibrated:
            view.calibrate(self.tokens.of_subset(count, self._ticker("measuring the latents")))
            self.models.autoencoder.calibrated.fill_(True)
            self.stages[0].learner.ema.copy_buffers()

    def _fit(self, stage: Stage) -> None:
        learner, training, loop, generates = stage.learner, self.config.training, self.loop, stage is not self.stages[0]
        title = f"stage {self.stages.index(stage) + 1}/{len(self.stages)}: training the {stage.name}"

        def after() -> None:
            stage.after_update()
            goes_on = any(each.pending for each in self.stages)  # Else `ImageRun.conclude` evaluates and draws.
            if goes_on and is_due(self.step, self.config.eval.eval_interval):
                self._evaluate(generates)
            if goes_on and loop.dist.is_main and (not stage.pending or is_due(learner.updates, training.sample_every)):
                self.evaluator.draw("samples" if generates else "reconstructions", self._models("ema"), self.step)
            if is_due(learner.updates, training.checkpoint_interval * learner.epoch_updates):
                if training.keep_interval_checkpoints:
                    loop.save(f"{stage.name}-epoch-{learner.updates // learner.epoch_updates:04d}")
                elif goes_on:
                    loop.save()
            self._time_left.record(stage.phase(learner.updates - 1), learner.updates)
            if self.progress.due:
                left = self._time_left.estimate({key: n for each in self.stages for key, n in each.work_left().items()})
                self.progress.show(f"{title} · {learner.updates:,}/{stage.budget:,}", loop.seconds, *left)

        loop.fit(learner, lambda: stage.pending, after)

    def _evaluate(self, generates: bool) -> None:
        for weights in ("ema", "raw") if self.config.eval.eval_model else ("ema",):
            scores = self.evaluator.evaluate(self._models(weights), self.loop.dist, generates)
            if self.loop.dist.is_main:
                self.evaluator.write_table(weights, self.step, scores)
            for name, values in scores.items():
                self.loop.log.write(f"eval/{weights}/{name}", self.step, values | {"seconds": self.loop.seconds})

    def _models(self, weights: str) -> ImageModels:
        modules: dict[str, Any] = {stage.name: stage.learner.ema.module for stage in self.stages}
        if weights == "raw":  # Copy, since the training modules may be sharded.
            modules = copy.deepcopy(modules)
            for stage in self.stages:
                modules[stage.name].load_state_dict(stage.learner.weights())
        return dataclasses.replace(self.models, **modules)
