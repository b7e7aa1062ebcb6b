"""The training objectives of the decoder, the discriminator, the generator and its student."""

import bisect
import dataclasses
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dreamloom.config.schema import SECTIONS
from dreamloom.config.updates import global_batch_size, update_config
from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import Metrics
from dreamloom.core.seeds import Draws
from dreamloom.datasets.images.sets import ImageSample
from dreamloom.images.models import ImageModels, stack_images, trains_decoder
from dreamloom.images.stream import BatchStream
from dreamloom.models.rae.autoencoder import Tokenizer
from dreamloom.models.rae.generator import NoisyBatch
from dreamloom.models.rae.losses import AUGMENT_DRAWS, DecoderBatch, Discriminator, decoder_loss
from dreamloom.nn.pretrained.features import Perceptual
from dreamloom.nn.pretrained.vision import as_floats
from dreamloom.training.learner import Objective
from dreamloom.training.loop import Loop


class Stage(ABC):
    """Trains the model of this `name` for `budget` updates. The stream continues across epochs, so batches are full."""

    name: str
    compilable = True
    _phase_starts: Sequence[int] = ()  # the updates at which terms join the loss

    def __init__(self, models: ImageModels, stream: BatchStream, loop: Loop, trains: bool = True) -> None:
        self.models, self.config, self.stream, self.loop = models, models.config, stream, loop
        updates = update_config(self.config, SECTIONS[self.name])
        epoch = math.ceil(stream.images.epoch_size / global_batch_size(updates, loop.dist.size))
        objective = Objective(self.name, models.named()[self.name], self._batch, self._loss, epoch, self.compilable)
        self.learner = loop.add(objective, updates)
        self.budget = trains * updates.epochs * self.learner.epoch_updates
        loop.track(f"{self.name}_stream", stream)

    @property
    def pending(self) -> bool:
        return self.learner.updates < self.budget

    def phase(self, update: int) -> str:
        """Name the part of the stage that an update is in. The updates of one phase take equally long."""
        return f"{self.name} {bisect.bisect(self._phase_starts, update)}"

    def work_left(self) -> dict[str, int]:
        """Return the updates that are left in each phase."""
        bounds = [min(max(each, self.learner.updates), self.budget) for each in (0, *self._phase_starts, self.budget)]
        return {self.phase(start): end - start for start, end in itertools.pairwise(bounds) if end > start}

    def after_update(self) -> None:  # noqa: B027
        """Do what follows each update."""

    @abstractmethod
    def _batch(self, size: int) -> Any: ...

    @abstractmethod
    def _loss(self, batch: Any) -> tuple[Tensor, Metrics]: ...

    def _draws(self, positions: range, purpose: str) -> Draws:
        return Draws(positions, self.loop.device, self.config.training.global_seed, purpose)


class DecoderStage(Stage):
    """After each update of the decoder, the discriminator trains on the same batch's reconstructions."""

    name, compilable = "autoencoder", False

    def __init__(
        self, models: ImageModels, stream: BatchStream, loop: Loop, perceptual: Perceptual, disc: Discriminator | None
    ) -> None:
        super().__init__(models, stream, loop, trains_decoder(models.config))
        self.perceptual, self.gan, self.disc_learner = perceptual, self.config.gan, None
        self.view: Any = models.view
        if disc is not None:
            # With decay 0 the EMA is an up-to-date copy without gradients, for use in the decoder's loss.
            updates = dataclasses.replace(
                self.learner.config, optimizer=self.gan.optimizer, scheduler=self.gan.scheduler
            )
            objective = Objective("discriminator", disc, self._gan_batch, disc.loss, self.learner.epoch_updates, False)
            self.disc_learner = loop.add(objective, dataclasses.replace(updates, ema_decay=0))
        loss = self.gan.loss
        epochs = [loss.lpips_start] * bool(loss.perceptual_weight) + [loss.disc_upd_start, loss.disc_start] * bool(disc)
        self._phase_starts = sorted(math.ceil(epoch * self.learner.epoch_updates) for epoch in epochs)
        self._real: list[tuple[Tensor, Draws]] = []
        self._fake: list[Tensor] = []
        self._batches_used = 0

    @property
    def epoch(self) -> float:
        return self.learner.updates / self.learner.epoch_updates

    def after_update(self) -> None:
        if self.disc_learner and self.epoch > self.gan.loss.disc_upd_start:
            for _ in range(self.gan.loss.disc_updates):
                self.loop.update(self.disc_learner, lambda: self.pending)
        self._real, self._fake, self._batches_used = [], [], 0

    def _batch(self, size: int) -> DecoderBatch:
        batch, view = self.stream.draw(size), self.view
        draws = self._draws(batch.positions, "decoder")
        images = as_floats(to_device(stack_images(batch.samples), self.loop.device))
        self._real.append((images, draws))
        tokens = view.noised(batch.tokens, draws.uniform(), draws.normal(*view.mean.shape))
        return DecoderBatch(images, tokens, draws.uniform(AUGMENT_DRAWS), self.epoch)

    def _loss(self, batch: DecoderBatch) -> tuple[Tensor, Metrics]:
        disc, decoder = self.disc_learner.ema.module if self.disc_learner else None, self.view.decoder
        total, terms, fake = decoder_loss(decoder, batch, self.gan.loss, self.perceptual, disc, self.loop.dist)
        self._fake.append(fake)
        return total, terms

    def _gan_batch(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        index, self._batches_used = self._batches_used % len(self._fake), self._batches_used + 1
        images, draws = self._real[index]
        return images, self._fake[index].clamp(0, 1), draws.uniform(AUGMENT_DRAWS)


class GeneratorStage(Stage):
    name = "generator"

    def __init__(self, models: ImageModels, stream: BatchStream, loop: Loop, repa_target: Tokenizer | None) -> None:
        super().__init__(models, stream, loop)
        self.generator: Any = models.generator
        self.repa_target = repa_target

    def _loss(self, batch: tuple[NoisyBatch, Tensor | None]) -> tuple[Tensor, Metrics]:
        noisy, targets = batch
        return self.generator.loss(noisy) if targets is None else self.generator.loss(noisy, targets)

    @torch.no_grad()
    def _batch(self, size: int) -> tuple[NoisyBatch, Tensor | None]:
        """Return a batch, and the tokens of REPA's target encoder if there is one."""
        batch = self.stream.draw(size)
        draws = self._draws(batch.positions, "generator")
        dropout, pure_noise = draws.uniform(2).unbind(1)
        condition = self.models.condition(batch.samples).dropped(dropout < self.config.conditioning.cfg_dropout_prob)
        t = self.models.flow.times(draws.normal(), pure_noise)[:, None, None]
        latents = self.models.view.standardise(batch.tokens)
        targets = None
        if self.repa_target is not None:
            rows, columns = (side // getattr(self.generator, "patch", 1) for side in self.models.view.grid)
            targets = self.repa_target(to_device(stack_images(batch.samples), latents.device), (rows, columns))
        return NoisyBatch(latents, condition, draws.normal(*latents.shape[1:]), t), targets


class StudentStage(Stage):
    """Trains on random steps of a block of `distill.trajectories`, which is replaced after `distill.passes` passes.

    The data set supplies only conditions. A checkpoint holds the stream's position at the start of the block, from
    which a resumed run samples the same block again.
    """

    name = "student"

    def __init__(self, models: ImageModels, stream: BatchStream, loop: Loop, teacher: Any) -> None:
        """`teacher` is the generator's EMA."""
        assert models.student is not None and models.config.distill.steps
        super().__init__(models, stream, loop)
        self.student, self.teacher, self.steps = models.student, teacher, models.config.distill.steps
        self._block_batches = math.ceil(self.config.distill.trajectories / self.learner.global_batch)
        self._block_updates = self._block_batches * self.steps * self.config.distill.passes
        self._block: list[tuple[ImageSample, Tensor]] = []
        self._counts, self._drawn = list(stream.counts), 0
        loop.track("student_stream", self)

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts = list(state["counts"])

    def restart(self, trained_teacher: bool) -> None:
        """Start over from the teacher's EMA. Until the teacher is trained, the student is marked as having none."""
        weights = self.student.initial_weights(self.teacher, self.config)
        weights["settings"] *= trained_teacher
        self.learner.load_state_dict({"updates": 0, "model": weights, "ema": weights, "optimizer": {}})
        self._counts = [0] * len(self._counts)

    def after_update(self) -> None:
        self._drawn = 0
        if self.learner.updates % self._block_updates == 0:
            self._block, self._counts = [], list(self.stream.counts)

    def _loss(self, batch: NoisyBatch) -> tuple[Tensor, Metrics]:
        return self.student.network.loss(batch)

    @torch.no_grad()
    def _batch(self, size: int) -> NoisyBatch:
        self._block = self._block or list(self._trajectories(size))
        first = self.learner.updates * self.learner.global_batch + self._drawn + self.loop.dist.rank * size
        self._drawn += size * self.loop.dist.size
        draws = Draws(range(first, first + size), torch.device("cpu"), self.config.training.global_seed, "student")
        rows, steps = (draws.uniform(2).double() * torch.tensor([len(self._block), self.steps])).long().unbind(1)
        samples, paths = zip(*(self._block[row] for row in rows), strict=True)
        pairs = torch.stack([path[step : step + 2] for path, step in zip(paths, steps, strict=True)], 1)
        start, end = to_device(pairs, self.models.device)
        return self.student.flow_batch(start, end, to_device(steps, start.device), self.models.condition(samples))

    def _trajectories(self, size: int) -> Iterator[tuple[ImageSample, Tensor]]:
        """Yield the block's conditions and states. Each rank samples its slice of a batch, and receives the others."""
        self.stream.counts = list(self._counts)
        for _ in range(self._block_batches * self.learner.config.grad_accum_steps):
            batch = self.stream.draw(size)
            draws = self._draws(batch.positions, "teacher")
            noise, condition = draws.normal(*batch.tokens.shape[1:]), self.models.condition(batch.samples)
            paths = self.student.trace(self.teacher, noise, condition, self.config.guidance).cpu()
            for samples, states in self.loop.dist.gather((batch.samples, paths)):
                yield from zip(samples, states, strict=True)
