"""The student's objective: blocks of the teacher's trajectories, each used for several updates."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dreamloom.config.updates import update_config
from dreamloom.core.devices import to_device
from dreamloom.core.seeds import Draws
from dreamloom.datasets.images.sets import Sample
from dreamloom.images.models import ImageModels
from dreamloom.images.objectives import epoch_updates
from dreamloom.images.stream import Stream
from dreamloom.models.rae.generator import NoisyBatch
from dreamloom.training.learner import Learner, Objective
from dreamloom.training.loop import Loop


class StudentObjective:
    """Trains on random steps of a block of `distill.trajectories`, which is replaced after `distill.passes` passes.

    The data set supplies only conditions. A checkpoint holds the stream's position at the start of the block, from
    which a resumed run samples the same block again.
    """

    def __init__(self, models: ImageModels, stream: Stream, teacher: Learner, loop: Loop) -> None:
        assert models.student is not None and models.config.distill.steps
        self.models, self.stream, self.student, self.teacher = models, stream, models.student, teacher
        self.config, self.steps, self.dist = models.config, models.config.distill.steps, loop.dist
        updates = update_config(self.config, "distill")
        objective = Objective("student", self.student, self._batch, self.student.loss, epoch_updates(updates, stream))
        self.learner = loop.add(objective, updates)
        self._block_batches = math.ceil(self.config.distill.trajectories / self.learner.global_batch)
        self._block_updates = self._block_batches * self.steps * self.config.distill.passes
        self._block: list[tuple[Sample, Tensor]] = []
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
        return self.student.chords(start, end, to_device(steps, start.device), self.models.condition(samples))

    def _trajectories(self, size: int) -> Iterator[tuple[Sample, Tensor]]:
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
