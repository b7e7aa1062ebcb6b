"""Building steps that all recipes share: checks, the flow, initial weights and absolute paths."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dreamloom.config.schema import SECTIONS, Config
from dreamloom.core.errors import UserError
from dreamloom.core.weights import load_weights, read_weights
from dreamloom.nn.flow import Flow, shift_for
from dreamloom.training.checkpoints import is_checkpoint, newest_state


def require_attributes(module: object, section: str, names: Sequence[str]) -> None:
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
    """Load the weights that the config names, through a model's `load_pretrained` and `load_ckpt` if it has them."""
    for name, module in modules.items():
        if load_pretrained := getattr(module, "load_pretrained", None):
            load_pretrained(load_encoder)
        if ckpt := getattr(getattr(config, SECTIONS[name]), "ckpt", None):
            load = getattr(module, "load_ckpt", functools.partial(load_weights, module))
            load(read_ckpt(name, ckpt), f"{SECTIONS[name]}.ckpt ({ckpt})")


def read_ckpt(name: str, ckpt: str) -> Mapping[str, Any]:
    """Return the weights that a model's `ckpt` names: its EMA in a run or a checkpoint, or a file of weights."""
    path, source = Path(ckpt).expanduser(), f"{SECTIONS[name]}.ckpt ({ckpt})"
    if not (path.is_dir() or is_checkpoint(path)):
        return read_weights(path, source)
    state = newest_state(path) or {}
    if name not in state:
        raise UserError(f"{source} is not a run with a trained {name}.")
    return state[name]["ema"]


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
