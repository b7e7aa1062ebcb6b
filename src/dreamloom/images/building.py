"""Building an image run's models from a config."""

import math

from torch import nn

from dreamloom.config.registry import GENERATORS, IMAGE_AUTOENCODERS
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError
from dreamloom.images.dataset_info import CAMERA, DatasetInfo
from dreamloom.images.models import ImageModels
from dreamloom.models.rae.autoencoder import Tokenizer
from dreamloom.models.rae.generator import ConditionSpec, FlowGenerator
from dreamloom.models.rae.student import Student
from dreamloom.nn.pretrained.text import TextEncoder
from dreamloom.nn.pretrained.vision import VisionEncoder
from dreamloom.training.building import check_latent_size, make_flow, require_attributes


def has_stage_1_weights(config: Config) -> bool:
    stage_1 = config.stage_1
    return bool(stage_1.target == "vae" or stage_1.ckpt or stage_1.params.get("pretrained_decoder_path"))


def resolve_models(config: Config, info: DatasetInfo) -> None:
    """Complete the models' `params`, so that a stored run keeps them."""
    if config.stage_1.target in IMAGE_AUTOENCODERS.builtin:  # Stored for runs that reuse this stage 1.
        config.stage_1.params["resolution"] = list(info.size)
    IMAGE_AUTOENCODERS.resolve(config)
    if config.recipe != "rae":
        GENERATORS.resolve(config)
        target = build_repa_target(config)
        config.repa.z_dim = target.encoder.width if target else None


def build_repa_target(config: Config) -> Tokenizer | None:
    """Return the tokenizer of `repa.target_encoder`, which gives its last block unless its name lists others."""
    if config.recipe == "rae" or not (config.repa.use_repa and config.repa.target_encoder):
        return None
    encoder = VisionEncoder(
        config.repa.target_encoder, "repa.target_encoder", True, config.stage_1.params.get("encoder_dir")
    )
    return Tokenizer(encoder, None if encoder.published else [-1])


def build_models(config: Config, info: DatasetInfo) -> ImageModels:
    autoencoder = IMAGE_AUTOENCODERS.build(config, spec=info.spec, image_size=max(info.size))
    require_attributes(autoencoder, "stage_1", ("latent_shape", "views", "encoder", "calibrated"))
    shape, grid, conditioning = tuple(autoencoder.latent_shape), autoencoder.views[CAMERA].grid, config.conditioning
    check_latent_size(config, shape, grid)
    compiled = config.training.compile or config.training.cuda_graphs
    text_encoder = TextEncoder(conditioning.text_encoder, fixed_length=compiled)
    flow = make_flow(config, math.prod(shape))
    if config.recipe == "rae":
        return ImageModels(config, info, autoencoder, None, text_encoder, flow)
    if info.condition == "nwm" and config.stage_2.target == "transformer":
        raise UserError("The condition 'nwm' needs stage_2.target=ddt, or the recipe 'navigation'.")
    if info.condition == "text":
        size = info.text_width = info.text_width or text_encoder.width
    else:
        size = config.misc.num_classes or len(info.classes)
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
    return ImageModels(config, info, autoencoder, generator, text_encoder, flow, _build_student(config, generator))


def _build_student(config: Config, generator: nn.Module) -> Student | None:
    if not config.distill.steps:
        return None
    if not isinstance(generator, FlowGenerator):
        raise UserError("distill.steps needs stage_2.target=transformer or ddt, or a subclass of one.")
    return Student(generator, config.distill.steps)
