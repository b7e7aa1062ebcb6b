"""Building an agent's autoencoder, world model and policy from a config."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import nn

from dreamloom.agents.agent import Agent
from dreamloom.config.checks import check_latent_size
from dreamloom.config.registry import ALGORITHMS, AUTOENCODERS, POLICIES, WORLD_MODELS
from dreamloom.config.resolve import pin_networks
from dreamloom.config.schema import Config, navigates
from dreamloom.config.targets import Targets, require_attributes
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import ModelInfo, WorldModel
from dreamloom.core.spec import Field, Spec
from dreamloom.envs import layout
from dreamloom.models.adapters import EncoderInfo, as_world_model
from dreamloom.nn.flow import make_flow
from dreamloom.nn.pretrained.hub import TextEncoder

OTHER_MODELS = "Set both, or use the recipe 'atari-objects' for other models."


def resolve_models(config: Config) -> None:
    """Check the parameters of the models and of the algorithm, and add their defaults and absolute paths."""
    pin_networks(config)
    if getattr(WORLD_MODELS.find(config), "trains_encoder", False):
        config.stage_1.target, config.stage_1.params = "", {}
    if config.stage_1.target:
        AUTOENCODERS.resolve(config)
    WORLD_MODELS.resolve(config, *_also_offered(config))
    if config.policy.target or not config.dataset.is_set:
        POLICIES.resolve(config, *_image_size(POLICIES, config))
    ALGORITHMS.resolve(config)


def navigation_spec(spec: Spec, config: Config) -> Spec:
    """Replace the action with (dx, dy, dyaw, steps), bounded by `len_traj_pred` steps of `waypoint_spacing`."""
    params = config.dataset.params
    reach = (params.waypoint_spacing or 1) * params.len_traj_pred
    low, high = np.array([-reach, -reach, -np.pi, 1]), np.array([reach, reach, np.pi, params.len_traj_pred])
    action = layout.describe(Box(low, high, dtype=np.float64))
    spaces = spec.spaces | {"action": action, "action_names": ["dx", "dy", "dyaw", "steps"]}
    return dataclasses.replace(spec, action=Field("vector", (4,)), spaces=spaces)


def build_agent(config: Config, spec: Spec, device: torch.device) -> Agent:
    """Build every section in order and then drop the unused ones, so that a seed gives a policy the same weights."""
    autoencoder: Any = None
    shape = (1, 1)
    if config.stage_1.target:
        autoencoder = AUTOENCODERS.build(config, spec=spec, image_size=config.training.image_size)
        require_attributes(autoencoder, "stage_1", ("latent_shape", "encode", "decode"))
        shape = tuple(autoencoder.latent_shape)
        check_latent_size(config, shape)
    encoder_info = EncoderInfo(autoencoder)
    text_encoder = TextEncoder(config.conditioning.text_encoder) if config.conditioning.type == "text" else None
    text_width = text_encoder.width if text_encoder else 0
    dynamics = _build_dynamics(config, spec, shape, encoder_info, text_width)
    info = ModelInfo() if config.agent.model_free else as_world_model(dynamics, autoencoder, spec).info
    if autoencoder is None and not info.trains_encoder:
        advice = "Set stage_1.target=small, or use the recipe 'video-transformer' or 'control-imagination'"
        raise UserError(f"{config.stage_2.target} reads the latents of an autoencoder. {advice}.")
    modules = {"autoencoder": autoencoder, "world_model": dynamics}
    if config.policy.target:
        stack = None if info.feature_shape else encoder_info.policy_stack
        offered = {"latent_shape": info.feature_shape or shape, "objects": stack is not None, "policy_stack": stack}
        modules["policy"] = POLICIES.build(
            config, spec=spec, text_width=text_width, **offered, **_image_size(POLICIES, config)
        )
        require_attributes(modules["policy"], "policy", ("reads_latents", "initial_state", "distribution", "value"))
        _check_policy(config, modules["policy"], dynamics, info)
    if config.agent.model_free:
        del modules["world_model"]
    if info.trains_encoder or (config.agent.model_free and not modules["policy"].reads_latents):
        del modules["autoencoder"]
    return Agent(spec, device, modules, text_encoder)


def _also_offered(config: Config) -> dict[str, Any]:
    """Return the world model's arguments that come from other sections in some runs only."""
    offered = {"context": config.dataset.params.context_size} if navigates(config) else {}
    return offered | _image_size(WORLD_MODELS, config)


def _image_size(targets: Targets, config: Config) -> dict[str, int]:
    """Offer `training.image_size` only to a class that asks, since a user's may have a parameter of that name."""
    asks = getattr(targets.find(config), "reads_image_size", False)
    return {"image_size": config.training.image_size} if asks else {}


def _build_dynamics(config: Config, spec: Spec, shape: tuple[int, ...], encoder: EncoderInfo, text_width: int) -> Any:
    cls, target = WORLD_MODELS.find(config), config.stage_2.target
    if hasattr(cls, "prefill") and encoder.layout is None:
        advice = "docs/config.md describes it, and the recipe 'video-transformer' has such an autoencoder"
        raise UserError(f"stage_1.target lacks layout, which {target} needs. {advice}.")
    needed, offered = getattr(cls, "latent_format", None), encoder.latent_format
    if config.stage_1.target and needed not in (None, offered):
        raise UserError(f"stage_2.target={target} needs stage_1.target={needed}. Set that, or stage_2.target=mlp.")
    if encoder.compact_shape and needed != offered:
        raise UserError(f"Only stage_2.target={offered} reads the latents of this stage_1. {OTHER_MODELS}")
    if encoder.compact_shape and config.agent.model_free:
        raise UserError(f"agent.model_free cannot read {offered} latents. Use the recipe 'atari-objects'.")
    dynamics = WORLD_MODELS.build(
        config,
        spec=spec,
        latent_shape=shape,
        layout=encoder.layout,
        flow=make_flow(config, math.prod(shape)),
        denoising_steps=config.sampler.num_steps,
        text_width=text_width,
        text_dropout=config.conditioning.cfg_dropout_prob,
        **_also_offered(config),
    )
    native = isinstance(dynamics, WorldModel)
    require_attributes(dynamics, "stage_2", ("info",) if native else ("context", "loss", "predict"))
    if native and dynamics.info.trains_encoder and dynamics.info.feature_shape is None:
        raise UserError(f"{target} trains its own encoder, so its ModelInfo must give feature_shape.")
    return dynamics


def _check_policy(config: Config, policy: Any, dynamics: nn.Module, info: ModelInfo) -> None:
    if info.feature_shape and not (policy.reads_latents or getattr(policy, "trained_by", None) == "cloning"):
        raise UserError(f"{config.stage_2.target} gives the policy its features. Set policy.params.input=latent.")
    target, needed = config.policy.target, getattr(policy, "latent_format", None)
    if needed not in (None, getattr(dynamics, "latent_format", None)):
        raise UserError(f"policy.target={target} reads the features of stage_2.target={needed}. {OTHER_MODELS}")
    # A user's `predict` may return an uncertainty without declaring it.
    declares = config.stage_2.target in WORLD_MODELS.builtin or isinstance(dynamics, WorldModel)
    if config.agent.uncertainty_penalty and declares and not (info.has_uncertainty or config.agent.model_free):
        fix = "Set stage_2.params.ensemble=3" if WORLD_MODELS.takes(config, "ensemble") else "Set it to 0"
        raise UserError(f"agent.uncertainty_penalty needs an ensemble to measure uncertainty. {fix}.")
