"""The models of an image run, with reconstruction and generation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from dreamloom.config.schema import Config
from dreamloom.core.devices import to_device
from dreamloom.core.seeds import Draws
from dreamloom.datasets.images.sets import Sample
from dreamloom.images.dataset_info import CAMERA, DatasetInfo, caption_of
from dreamloom.models.rae.autoencoder import RepresentationAutoencoder, View
from dreamloom.models.rae.generator import Condition, FlowGenerator
from dreamloom.models.rae.student import Student
from dreamloom.models.rae.vae import PretrainedVae, VaeView
from dreamloom.nn.flow import Flow
from dreamloom.nn.pretrained.text import TextEncoder


@dataclass
class ImageModels:
    config: Config
    info: DatasetInfo
    autoencoder: RepresentationAutoencoder | PretrainedVae
    generator: FlowGenerator | None
    text_encoder: TextEncoder
    flow: Flow
    student: Student | None = None

    @property
    def view(self) -> View | VaeView:
        return self.autoencoder.views[CAMERA]

    @property
    def device(self) -> torch.device:
        return self.view.mean.device

    def named(self) -> dict[str, nn.Module]:
        modules = {"autoencoder": self.autoencoder, "generator": self.generator, "student": self.student}
        return {name: module for name, module in modules.items() if module is not None}

    def condition(self, samples: Sequence[Sample]) -> Condition:
        """Encode the samples' labels, texts or contexts. A sample without one is unconditional."""
        info, device = self.info, self.device
        if info.condition == "nwm":
            return self._navigation_condition(samples)
        if info.condition == "text":
            texts = [caption_of(sample) or "" for sample in samples]
            return Condition(to_device(torch.tensor(list(map(bool, texts))), device), *self.text_encoder(texts, device))
        labels = [sample.label if info.condition == "label" else None for sample in samples]
        classes = [-1 if label is None else info.class_number(label) for label in labels]
        numbers = to_device(torch.tensor(classes), device)
        return Condition(numbers >= 0, numbers)

    def _navigation_condition(self, samples: Sequence[Sample]) -> Condition:
        blank = np.zeros((self.config.dataset.params.context_size, *self.info.size, 3), np.uint8)
        frames, moves, given = (
            to_device(torch.from_numpy(np.stack(values)), self.device)
            for values in (
                [blank if each.context is None else each.context for each in samples],
                [np.zeros(4, np.float32) if each.move is None else each.move for each in samples],
                [np.array(each.context is not None) for each in samples],
            )
        )
        return Condition(given, torch.stack([self.view.encode(each) for each in frames.unbind(1)], 1), move=moves)

    @torch.no_grad()
    def reconstruct(self, images: Tensor) -> Tensor:
        return self.view.decode(self.view.encode(images.to(self.device)))

    @torch.no_grad()
    def generate(self, samples: Sequence[Sample], numbers: Sequence[int], seed: int) -> Tensor:
        """Sample uint8 images [B, H, W, 3]. Each image's noise depends only on `seed` and its entry in `numbers`."""
        assert self.generator is not None
        noise = Draws(numbers, self.device, seed, "sampling").normal(*self.autoencoder.latent_shape)
        condition = self.condition(samples)
        if self.student is not None and self.student.imitates(self.config):
            return self.view.decode(self.student.sample(noise, condition))
        return self.view.decode(self.generator.sample(noise, condition, self.config.guidance))
