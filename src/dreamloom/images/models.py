"""The models of an image run: building them from a config, and reconstructing and generating with them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dreamloom.config.checks import check_latent_size
from dreamloom.config.registry import GENERATORS, IMAGE_AUTOENCODERS
from dreamloom.config.schema import Config
from dreamloom.config.targets import require_attributes
from dreamloom.core.devices import choose_device, to_device
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import Draws
from dreamloom.datasets.images.sets import ImageSample
from dreamloom.images.dataset_info import CAMERA, DatasetInfo
from dreamloom.models.rae.autoencoder import RepresentationAutoencoder, Tokenizer, View
from dreamloom.models.rae.generator import Condition, ConditionSpec, FlowGenerator
from dreamloom.models.rae.student import Student
from dreamloom.models.rae.vae import FrozenVae, PretrainedVae
from dreamloom.nn.flow import Flow, make_flow
from dreamloom.nn.pretrained.hub import TextEncoder
from dreamloom.nn.pretrained.vision import VisionEncoder


def stack_images(samples: Sequence[ImageSample]) -> Tensor:
    return torch.from_numpy(np.stack([sample.picture for sample in samples if sample.picture is not None]))


@dataclasses.dataclass(frozen=True)
class ImageModels:
    config: Config
    info: DatasetInfo
    autoencoder: RepresentationAutoencoder | PretrainedVae
    generator: FlowGenerator | None
    text_encoder: TextEncoder
    flow: Flow
    student: Student | None = None

    @property
    def view(self) -> View | FrozenVae:
        return self.autoencoder.views[CAMERA]

    @property
    def device(self) -> torch.device:
        return self.autoencoder.calibrated.device

    def named(self) -> dict[str, nn.Module]:
        modules = {"autoencoder": self.autoencoder, "generator": self.generator, "student": self.student}
        return {name: module for name, module in modules.items() if module is not None}

    def condition(self, samples: Sequence[ImageSample]) -> Condition:
        """Encode the samples' labels, texts or contexts. A sample without one is unconditional."""
        info, device = self.info, self.device
        if info.condition == "nwm":
            return self._navigation_condition(samples)
        if info.condition == "text":
            texts = [info.caption(sample) or "" for sample in samples]
            return Condition(to_device(torch.tensor(list(map(bool, texts))), device), *self.text_encoder(texts, device))
        labels = [sample.label if info.condition == "label" else None for sample in samples]
        classes = [-1 if label is None else info.class_number(label) for label in labels]
        numbers = to_device(torch.tensor(classes), device)
        return Condition(numbers >= 0, numbers)

    def _navigation_condition(self, samples: Sequence[ImageSample]) -> Condition:
        blank = np.zeros((self.config.dataset.params.context_size, *self.info.size, 3), np.uint8)
        frames = np.stack([blank if each.context is None else each.context for each in samples])
        moves = np.stack([np.zeros(4, np.float32) if each.move is None else each.move for each in samples])
        given = np.array([each.context is not None for each in samples])
        context, move, mask = (to_device(torch.from_numpy(each), self.device) for each in (frames, moves, given))
        return Condition(mask, torch.stack([self.view.encode(each) for each in context.unbind(1)], 1), move=move)

    @torch.no_grad()
    def reconstruct(self, images: Tensor) -> Tensor:
        return self.view.decode(self.view.encode(images.to(self.device)))

    @torch.no_grad()
    def generate(self, samples: Sequence[ImageSample], numbers: Sequence[int], seed: int) -> Tensor:
        """Sample uint8 images [B, H, W, 3]. Each image's noise depends only on `seed` and its entry in `numbers`."""
        assert self.generator is not None
        noise = Draws(numbers, self.device, seed, "sampling").normal(*self.autoencoder.latent_shape)
        condition = self.condition(samples)
        if self.student is not None and self.student.imitates(self.config):
            return self.view.decode(self.student.sample(noise, condition))
        return self.view.decode(self.generator.sample(noise, condition, self.config.guidance))


def has_stage_1_weights(config: Config) -> bool:
    stage_1 = config.stage_1
    return bool(stage_1.target == "vae" or stage_1.ckpt or stage_1.params.get("pretrained_decoder_path"))


def trains_decoder(config: Config) -> bool:
    """Whether stage 1 trains. Given weights are fine-tuned only without a stage 2, and only with training data."""
    fine_tunes = not config.stage_2.target and config.dataset.is_set
    return config.stage_1.target != "vae" and (fine_tunes or not has_stage_1_weights(config))


def resolve_models(config: Config, info: DatasetInfo) -> None:
    """Complete the models' `params`, so that a stored run keeps them."""
    if config.stage_1.target in IMAGE_AUTOENCODERS.builtin:  # Stored for runs that reuse this stage 1.
        config.stage_1.params["resolution"] = list(info.size)
    IMAGE_AUTOENCODERS.resolve(config)
    if config.stage_2.target:
        GENERATORS.resolve(config)
        target = build_repa_target(config)
        config.repa.z_dim = target.encoder.width if target else None


def build_repa_target(config: Config) -> Tokenizer | None:
    """Return the tokenizer of `repa.target_encoder`, which gives its last block unless its name lists others."""
    if not config.stage_2.target or not (config.repa.use_repa and config.repa.target_encoder):
        return None
    folder = config.stage_1.params.get("encoder_dir")
    encoder = VisionEncoder(config.repa.target_encoder, "repa.target_encoder", raev2=True, folder=folder)
    return Tokenizer(encoder, None if encoder.published else [-1])


def build_models(config: Config, info: DatasetInfo) -> ImageModels:
    autoencoder = IMAGE_AUTOENCODERS.build(config, spec=info.spec, image_size=max(info.size))
    require_attributes(autoencoder, "stage_1", ("latent_shape", "views", "encoder", "calibrated"))
    shape, grid, conditioning = tuple(autoencoder.latent_shape), autoencoder.views[CAMERA].grid, config.conditioning
    check_latent_size(config, shape, grid)
    compiled = config.training.compiles(choose_device(config.training.device).type)
    text_encoder = TextEncoder(conditioning.text_encoder, fixed_length=compiled)
    flow = make_flow(config, math.prod(shape))
    if not config.stage_2.target:
        return ImageModels(config, info, autoencoder, None, text_encoder, flow)
    if info.condition == "nwm" and config.stage_2.target == "transformer":
        raise UserError("The condition 'nwm' needs stage_2.target=ddt, or the recipe 'navigation'.")
    if info.condition == "text":
        info = dataclasses.replace(info, text_width=info.text_width or text_encoder.width)
    size = info.text_width or config.misc.num_classes or len(info.classes)
    condition = ConditionSpec(info.condition, size, conditioning.arch.num_t_tokens, conditioning.arch.num_c_tokens)
    generator = GENERATORS.build(
        config, grid=grid, latent_shape=shape, flow=flow, condition=condition, repa=config.repa
    )
    require_attributes(generator, "stage_2", ("loss", "sample"))
    internal = config.guidance.ig.scale != 1 or config.guidance.ig.unconditional_scale not in (None, 1)
    if internal and isinstance(generator, FlowGenerator) and not generator.early_depth:
        raise UserError(
            "guidance.ig needs an early output. Set stage_2.params.base_model_depth, or guidance.ig.scale=1."
        )
    if config.guidance.cfg.scale != 1 and info.condition != "none" and not conditioning.cfg_dropout_prob:
        raise UserError(
            "guidance.cfg needs conditioning.cfg_dropout_prob above 0. Raise it, or set guidance.cfg.scale=1."
        )
    if config.distill.steps and not isinstance(generator, FlowGenerator):
        raise UserError("distill.steps needs stage_2.target=transformer or ddt, or a subclass of one.")
    student = Student(generator, config.distill.steps) if config.distill.steps else None
    return ImageModels(config, info, autoencoder, generator, text_encoder, flow, student)
