"""Building steps that all recipes share: checks, the flow, initial weights and absolute paths."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dreamloom.config.schema import SECTIONS, Config
from dreamloom.core.errors import UserError
from dreamloom.core.weights import load_weights, read_weights
from dreamloom.models.rae.autoencoder import RepresentationAutoencoder
from dreamloom.models.rae.ddt import DecoupledTransformer
from dreamloom.models.rae.ddt_weights import from_raev2, is_raev2
from dreamloom.models.rae.transformer import FlowTransformer
from dreamloom.nn.flow import Flow, shift_for
from dreamloom.training.checkpoints import is_checkpoint, newest_state


def require_attributes(module: nn.Module, section: str, names: Sequence[str]) -> None:
    if missing := [name for name in names if not hasattr(module, name)]:
        raise UserError(f"{section}.target lacks {', '.join(missing)}. docs/config.md lists what it must offer.")


def check_latent_size(config: Config, shape: tuple[int, ...], grid: tuple[int, int] | None = None) -> None:
    size = config.misc.latent_size
    if size and ((size[1] * size[2], size[0]) != shape or grid not in (None, size[1:])):
        tokens = "×".join(map(str, grid or shape[:1]))
        raise UserError(
            f"misc.latent_size is {list(size)}, but stage_1 makes {tokens} token(s) of {shape[1]} channels. "
            "Remove the key to have it derived."
        )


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


def load_initial_weights(config: Config, modules: Mapping[str, nn.Module], load_encoder: bool = True) -> None:
    """Load the weights that the config names. `load_encoder` makes a missing encoder fail here, not at first use."""
    for name, module in modules.items():
        if isinstance(module, RepresentationAutoencoder):
            _ = load_encoder and module.encoder.fingerprint
            module.load_pretrained()
        if ckpt := getattr(getattr(config, SECTIONS[name]), "ckpt", None):
            _load_ckpt(module, name, ckpt)


def read_ckpt(name: str, ckpt: str) -> Mapping[str, Any]:
    """Return the weights that a model's `ckpt` names: its EMA in a run or a checkpoint, or a file of weights."""
    path, source = Path(ckpt).expanduser(), f"{SECTIONS[name]}.ckpt ({ckpt})"
    if not (path.is_dir() or is_checkpoint(path)):
        return read_weights(path, source)
    state = newest_state(path) or {}
    if name not in state:
        raise UserError(f"{source} is not a run with a trained {name}.")
    return state[name]["ema"]


def _load_ckpt(module: nn.Module, name: str, ckpt: str) -> None:
    weights, source = read_ckpt(name, ckpt), f"{SECTIONS[name]}.ckpt ({ckpt})"
    if isinstance(module, RepresentationAutoencoder) and "decoder.decoder_embed.weight" in weights:
        decoder = {key.removeprefix("decoder."): value for key, value in weights.items() if key.startswith("decoder.")}
        module.load_raev2_decoder(decoder, source)
    elif is_raev2(weights) and isinstance(module, DecoupledTransformer):
        load_weights(module, from_raev2(weights, module, source), source)
    elif is_raev2(weights) and isinstance(module, FlowTransformer):
        raise UserError(f"{source} holds an RAEv2 transformer. Set stage_2.target=ddt, with its sizes.")
    else:
        load_weights(module, weights, source)


def pinned(name: Any) -> Any:
    """Make a local path absolute, so that the run works from any folder. A Hub name is returned unchanged."""
    path = Path(name).expanduser() if isinstance(name, str) and name else None
    return str(path.absolute()) if path and path.exists() else name


def pin_networks(config: Config) -> None:
    for key in config.stage_1.params.keys() & {"encoder_name", "vae_type"}:
        config.stage_1.params[key] = pinned(config.stage_1.params[key])
    config.repa.target_encoder = pinned(config.repa.target_encoder)
    text, features = config.conditioning.text_encoder, config.features
    text.model_name, features.encoder_name = pinned(text.model_name), pinned(features.encoder_name)
    features.inception_weights = pinned(features.inception_weights)
    if features.lpips_weights:
        features.lpips_weights = (pinned(features.lpips_weights[0]), pinned(features.lpips_weights[1]))
