"""The training objectives of the decoder, the discriminator, the generator and its student."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dreamloom.config.schema import UpdateConfig
from dreamloom.config.updates import global_batch_size, update_config
from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import Metrics
from dreamloom.core.seeds import Draws
from dreamloom.datasets.images.sets import ImageSample, stack_images
from dreamloom.images.models import ImageModels
from dreamloom.images.stream import BatchStream
from dreamloom.models.rae.autoencoder import Tokenizer, View
from dreamloom.models.rae.generator import NoisyBatch
from dreamloom.models.rae.losses import AUGMENT_DRAWS, DecoderBatch, Discriminator, decoder_loss
from dreamloom.models.rae.vae import VaeView
from dreamloom.nn.pretrained.features import Perceptual
from dreamloom.nn.pretrained.vision import as_floats
from dreamloom.training.learner import Learner, Objective
from dreamloom.training.loop import Loop


def epoch_updates(config: UpdateConfig, stream: BatchStream) -> int:
    """Return the updates per epoch. The stream continues across epochs, so no partial batch is dropped."""
    return math.ceil(stream.images.epoch_size / global_batch_size(config, stream.dist.size))


class DecoderObjective:
    """Trains the decoder. After each of its updates, the discriminator trains on the same batch's reconstructions."""

    def __init__(
        self,
        models: ImageModels,
        stream: BatchStream,
        perceptual: Perceptual,
        discriminator: Discriminator | None,
        loop: Loop,
    ) -> None:
        self.models, self.stream, self.perceptual, self.loop = models, stream, perceptual, loop
        self.config, self.seed = models.config.gan, models.config.training.global_seed
        updates = update_config(models.config, "stage_1")
        epoch = epoch_updates(updates, stream)
        self.learner = loop.add(
            Objective("autoencoder", models.autoencoder, self._batch, self._loss, epoch, False), updates
        )
        self.disc_learner = None
        if discriminator is not None:
            # With decay 0 the EMA is an up-to-date copy without gradients, for use in the decoder's loss.
            updates = dataclasses.replace(
                updates, optimizer=self.config.optimizer, scheduler=self.config.scheduler, ema_decay=0
            )
            objective = Objective("discriminator", discriminator, self._gan_batch, discriminator.loss, epoch, False)
            self.disc_learner = loop.add(objective, updates)
        self._real: list[tuple[Tensor, Draws]] = []
        self._fake: list[Tensor] = []
        self._batches_used = 0

    @property
    def epoch(self) -> float:
        return self.learner.updates / self.learner.epoch_updates

    @property
    def _view(self) -> View:
        assert not isinstance(self.models.view, VaeView), "A VAE does not train."
        return self.models.view

    def after_update(self, last: bool) -> None:
        if self.disc_learner and self.epoch > self.config.loss.disc_upd_start:
            for _ in range(self.config.loss.disc_updates):
                self.loop.update(self.disc_learner, lambda: not last)
        self._real, self._fake, self._batches_used = [], [], 0

    def _batch(self, size: int) -> DecoderBatch:
        batch, view = self.stream.draw(size), self._view
        draws = Draws(batch.positions, self.loop.device, self.seed, "decoder")
        images = as_floats(to_device(stack_images(batch.samples), self.loop.device))
        self._real.append((images, draws))
        tokens = view.noised(batch.tokens, draws.uniform(), draws.normal(*view.mean.shape))
        return DecoderBatch(images, tokens, draws.uniform(AUGMENT_DRAWS), self.epoch)

    def _loss(self, batch: DecoderBatch) -> tuple[Tensor, Metrics]:
        disc, decoder = self.disc_learner.ema.module if self.disc_learner else None, self._view.decoder
        total, terms, fake = decoder_loss(decoder, batch, self.config.loss, self.perceptual, disc, self.loop.dist)
        self._fake.append(fake)
        return total, terms

    def _gan_batch(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
        index, self._batches_used = self._batches_used % len(self._fake), self._batches_used + 1
        images, draws = self._real[index]
        return images, self._fake[index].clamp(0, 1), draws.uniform(AUGMENT_DRAWS)


class GeneratorObjective:
    def __init__(self, models: ImageModels, stream: BatchStream, repa_target: Tokenizer | None, loop: Loop) -> None:
        assert models.generator is not None
        self.models, self.stream, self.config, self.repa_target = models, stream, models.config, repa_target
        self.generator = models.generator
        updates = update_config(self.config, "stage_2")
        epoch = epoch_updates(updates, stream)
        objective = Objective("generator", models.generator, self._batch, self._loss, epoch)
        self.learner = loop.add(objective, updates)

    def after_update(self, last: bool) -> None:
        """The generator has no discriminator to update."""

    def _loss(self, arguments: tuple[NoisyBatch, Tensor | None]) -> tuple[Tensor, Metrics]:
        batch, targets = arguments
        return self.generator.loss(batch) if targets is None else self.generator.loss(batch, targets)

    @torch.no_grad()
    def _batch(self, size: int) -> tuple[NoisyBatch, Tensor | None]:
        """Return a batch, and the tokens of REPA's target encoder if there is one."""
        batch = self.stream.draw(size)
        draws = Draws(batch.positions, self.models.device, self.config.training.global_seed, "generator")
        dropout, pure_noise = draws.uniform(2).unbind(1)
        condition = self.models.condition(batch.samples).dropped(dropout < self.config.conditioning.cfg_dropout_prob)
        t = self.models.flow.times(draws.normal(), pure_noise)[:, None, None]
        latents = self.models.view.standardise(batch.tokens)
        targets = None
        if self.repa_target is not None:
            rows, columns = (side // getattr(self.generator, "patch", 1) for side in self.models.view.grid)
            targets = self.repa_target(to_device(stack_images(batch.samples), latents.device), (rows, columns))
        return NoisyBatch(latents, condition, draws.normal(*latents.shape[1:]), t), targets


class StudentObjective:
    """Trains on random steps of a block of `distill.trajectories`, which is replaced after `distill.passes` passes.

    The data set supplies only conditions. A checkpoint holds the stream's position at the start of the block, from
    which a resumed run samples the same block again.
    """

    def __init__(self, models: ImageModels, stream: BatchStream, teacher: Learner, loop: Loop) -> None:
        assert models.student is not None and models.config.distill.steps
        self.models, self.stream, self.student, self.teacher = models, stream, models.student, teacher
        self.config, self.steps, self.dist = models.config, models.config.distill.steps, loop.dist
        updates = update_config(self.config, "distill")
        objective = Objective("student", self.student, self._batch, self.student.loss, epoch_updates(updates, stream))
        self.learner = loop.add(objective, updates)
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
        teacher: Any = self.teacher.ema.module
        weights = self.student.initial_weights(teacher, self.config)
        weights["settings"] *= trained_teacher
        self.learner.load_state_dict({"updates": 0, "model": weights, "ema": weights, "optimizer": {}})
        self._counts = [0] * len(self._counts)

    def after_update(self, last: bool) -> None:
        self._drawn = 0
        if self.learner.updates % self._block_updates == 0:
            self._block, self._counts = [], list(self.stream.counts)

    @torch.no_grad()
    def _batch(self, size: int) -> NoisyBatch:
        self._block = self._block or list(self._trajectories(size))
        first = self.learner.updates * self.learner.global_batch + self._drawn + self.dist.rank * size
        self._drawn += size * self.dist.size
        draws = Draws(range(first, first + size), torch.device("cpu"), self.config.training.global_seed, "student")
        rows, steps = (draws.uniform(2).double() * torch.tensor([len(self._block), self.steps])).long().unbind(1)
        samples, paths = zip(*(self._block[row] for row in rows), strict=True)
        pairs = torch.stack([path[step : step + 2] for path, step in zip(paths, steps, strict=True)], 1)
        start, end = to_device(pairs, self.models.device)
        return self.student.flow_batch(start, end, to_device(steps, start.device), self.models.condition(samples))

    def _trajectories(self, size: int) -> Iterator[tuple[ImageSample, Tensor]]:
        """Yield the block's conditions and states. Each rank samples its slice of a batch, and receives the others."""
        teacher: Any = self.teacher.ema.module
        self.stream.counts = list(self._counts)
        for _ in range(self._block_batches * self.learner.config.grad_accum_steps):
            batch = self.stream.draw(size)
            draws = Draws(batch.positions, self.models.device, self.config.training.global_seed, "teacher")
            noise, condition = draws.normal(*batch.tokens.shape[1:]), self.models.condition(batch.samples)
            paths = self.student.trace(teacher, noise, condition, self.config.guidance).cpu()
            for samples, states in self.dist.gather((batch.samples, paths)):
                yield from zip(samples, states, strict=True)
