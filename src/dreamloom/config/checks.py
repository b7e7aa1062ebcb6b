"""Config checks: rules across keys, and keys that a stored run cannot change."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

from dreamloom.config.layers import Layer, changed_keys
from dreamloom.config.raev2 import translate_params
from dreamloom.config.schema import (
    FORMAT_VERSION,
    TRAINED_SECTIONS,
    Config,
)
from dreamloom.config.typed import structure
from dreamloom.config.updates import check_schedule, micro_batch_size, update_config
from dreamloom.core.errors import UserError, check_version

# The keys that stored weights, episodes or random streams depend on.
FIXED_ON_RESUME = (
    "smoke",
    "*.target",
    "*.params.*",
    "*.ckpt",
    "*optimizer.type",
    "transport.prediction",
    "training.global_seed",
    "training.image_size",
)


def matches(key: str, patterns: Sequence[str]) -> bool:
    """Return whether the last glob pattern that matches the key is one without a leading "!"."""
    found = [pattern for pattern in patterns if fnmatch.fnmatchcase(key, pattern.removeprefix("!"))]
    return bool(found) and not found[-1].startswith("!")


def checked(values: Layer) -> Config:
    """Build a `Config`, checking types, bounds and the rules that span several keys."""
    config = structure(Config, values)
    check_version(config.format_version, FORMAT_VERSION, "The config")
    config.format_version = FORMAT_VERSION
    translate_params(config)
    config.agent.model_free |= config.agent.algorithm == "model_free"
    if config.env.hardware:
        config.env.num_envs = 1
    if config.eval.kind == "none":
        config.eval.eval_interval = None
    check_schedule(config.gan.scheduler, "gan.scheduler")
    for section in TRAINED_SECTIONS:
        updates = update_config(config, section)
        micro_batch_size(updates)
        check_schedule(updates.scheduler, f"{section}.training.scheduler")
        if config.training.cuda_graphs is True and (updates.grad_accum_steps > 1 or config.training.fsdp):
            raise UserError("training.cuda_graphs works with neither grad_accum_steps nor training.fsdp. Drop one.")
    return config


def check_resumable(
    stored: Config, config: Config, run: Path, also_fixed: Sequence[str]
) -> dict[str, tuple[object, object]]:
    """Return the keys that a resume changes, with their old and new values. Refuse any that is fixed."""
    changes = changed_keys(stored, config)
    fixed = [key for key in changes if matches(key, (*FIXED_ON_RESUME, *also_fixed))]
    if fixed:
        named = ", ".join(f"{key} (from {changes[key][0]} to {changes[key][1]})" for key in fixed)
        raise UserError(f"The run in {run} cannot change {named}. Drop that, or train into a new --out.")
    return changes


def check_settable(before: Config, after: Config, settable: Sequence[str], refusal: str) -> None:
    """Refuse changed keys that are not `settable`, with a message that begins with `refusal`."""
    if others := [key for key in changed_keys(before, after) if not matches(key, settable)]:
        raise UserError(f"{refusal} {', '.join(others)}. It takes {', '.join(settable)}.")


def check_latent_size(config: Config, shape: tuple[int, ...], grid: tuple[int, int] | None = None) -> None:
    size = config.misc.latent_size
    if size and ((size[1] * size[2], size[0]) != shape or grid not in (None, size[1:])):
        tokens = "×".join(map(str, grid or shape[:1]))
        raise UserError(
            f"misc.latent_size is {list(size)}, but stage_1 makes {tokens} token(s) of {shape[1]} channels. "
            "Remove the key to have it derived."
        )
