"""Building an agent's three models from a config, and giving them weights."""

import math
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from dreamloom.autoencoder.small import SmallAutoencoder
from dreamloom.core.batched import LATENT, BatchedEnv, Mapped, Observation
from dreamloom.core.errors import UserError
from dreamloom.core.schema import Config
from dreamloom.core.spec import Spec
from dreamloom.core.targets import build
from dreamloom.dynamics.world_model import MlpWorldModel
from dreamloom.flow.matching import Flow, shift_for
from dreamloom.policy.actor_critic import ActorCritic
from dreamloom.training.checkpoints import Checkpoints

BUILTIN: dict[str, dict[str, type[nn.Module]]] = {
    "stage_1": {"small": SmallAutoencoder},
    "stage_2": {"mlp": MlpWorldModel},
    "policy": {"actor_critic": ActorCritic},
}
SECTIONS = {"autoencoder": "stage_1", "world_model": "stage_2", "policy": "policy"}
REQUIRED = {
    "stage_1": ("latent_shape", "encode", "decode"),
    "stage_2": ("context", "loss", "predict"),
    "policy": ("reads_latents", "initial_state", "distribution", "value", "adapt"),
}


@dataclass
class Models:
    """A model-free agent has no world model, and no autoencoder either if it reads pixels."""

    autoencoder: SmallAutoencoder | None
    world_model: MlpWorldModel | None
    policy: ActorCritic

    def named(self) -> dict[str, nn.Module]:
        return {name: module for name in SECTIONS if (module := getattr(self, name)) is not None}

    @torch.no_grad()
    def see(self, observation: Observation) -> Observation:
        """A real observation with its latent."""
        if self.autoencoder is None:
            return observation
        return observation | {LATENT: self.autoencoder.encode(observation)}

    def visible(self, imagined: BatchedEnv) -> BatchedEnv:
        """An imagined environment as the policy reads it: decoded, if that takes pixels."""
        autoencoder = self.autoencoder
        if self.policy.reads_latents or autoencoder is None:
            return imagined
        return Mapped(imagined, lambda observation: autoencoder.decode(observation[LATENT]))


def build_models(config: Config, spec: Spec) -> Models:
    def make(section: str, **offered: Any) -> Any:
        module = build(getattr(config, section), section, BUILTIN[section], spec=spec, **offered)
        if missing := [name for name in REQUIRED[section] if not hasattr(module, name)]:
            raise UserError(f"{section}.target lacks {', '.join(missing)}. docs/config.md lists what it must offer.")
        return module

    autoencoder = make("stage_1", image_size=config.training.image_size)
    shape = tuple(autoencoder.latent_shape)
    size = config.misc.latent_size
    if size and (size[1] * size[2], size[0]) != shape:
        raise UserError(
            f"misc.latent_size is {list(size)}, but stage_1 makes {shape[0]} token(s) of {shape[1]} channels. "
            "Remove the key to have it derived."
        )
    world_model = make("stage_2", latent_shape=shape, flow=make_flow(config, math.prod(shape)))
    policy = make("policy", latent_shape=shape)
    if getattr(getattr(policy, "head", None), "kind", None) == "delta" and not learns_through_dynamics(
        config, spec, policy
    ):
        raise UserError(
            "policy.params.head=delta has no log-probability. It needs latents and gradients through the model."
        )
    if config.agent.uncertainty_penalty and isinstance(world_model, MlpWorldModel) and world_model.ensemble is None:
        raise UserError("agent.uncertainty_penalty needs an ensemble to measure doubt. Set stage_2.params.ensemble=3.")
    if config.agent.model_free:
        return Models(autoencoder if policy.reads_latents else None, None, policy)
    return Models(autoencoder, world_model, policy)


def learns_through_dynamics(config: Config, spec: Spec, policy: ActorCritic) -> bool:
    """Gradients pass through the world model only to continuous actions, and not through decoded pixels."""
    possible = spec.action.kind == "vector" and policy.reads_latents and not config.agent.model_free
    return possible and config.agent.continuous_gradient == "dynamics"


def make_flow(config: Config, latent_dim: int) -> Flow:
    transport, number = config.transport, r"\d+(?:\.\d+)?"
    times = re.fullmatch(rf"logit-normal_(-?{number})_({number})", transport.time_dist_type)
    if not times:
        raise UserError(f"transport.time_dist_type must be logit-normal_MEAN_STD, but is '{transport.time_dist_type}'.")
    return Flow(
        prediction=transport.prediction,
        shift=shift_for(config.misc.time_dist_shift_dim or latent_dim, config.misc.time_dist_shift_base),
        t_eps=transport.t_eps,
        time_mean=float(times[1]),
        time_std=float(times[2]),
        pure_noise_share=transport.pure_noise_share,
        num_steps=config.sampler.num_steps,
        method=config.sampler.method,
    )


def load_initial_weights(config: Config, models: Models) -> None:
    for name, module in models.named().items():
        if ckpt := getattr(config, SECTIONS[name]).ckpt:
            source = f"{SECTIONS[name]}.ckpt ({ckpt})"
            load_weights(module, _read_weights(Path(ckpt).expanduser(), name, source), source)


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Every name and shape must agree."""
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()[:300]
        raise UserError(f"{source} does not fit the model that the config describes. {reason}") from None


def _read_weights(path: Path, name: str, source: str) -> Mapping[str, Tensor]:
    if not path.exists():
        raise UserError(f"{source} does not exist.")
    if path.is_dir():
        state = Checkpoints(path / "checkpoints").newest()
        if state is None or name not in state:
            raise UserError(f"{source} is not a run with a trained {name}.")
        return state[name]["ema"]
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        weights = torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        weights = None
    if not isinstance(weights, Mapping):
        raise UserError(f"{source} must be a run folder, or a safetensors or torch file that holds only a state dict.")
    return weights
