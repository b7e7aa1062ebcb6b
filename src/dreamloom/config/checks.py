"""Config checks: rules across keys, unused keys, and keys that a stored run cannot change."""

import fnmatch
import logging
from collections.abc import Sequence
from pathlib import Path

from dreamloom.config.catalog import IMAGE_RECIPES, LANGUAGE_RECIPES, RECORDING_RECIPES
from dreamloom.config.layers import Layer, changed_keys
from dreamloom.config.mix import with_inherited
from dreamloom.config.raev2.params import translate_params
from dreamloom.config.schema import (
    FORMAT_VERSION,
    LANGUAGE_SECTIONS,
    MODEL_SECTIONS,
    TRAINED_SECTIONS,
    Config,
    OptimizerConfig,
)
from dreamloom.config.typed import structure
from dreamloom.config.updates import check_schedule, micro_batch_size, update_config
from dreamloom.core.errors import UserError, check_version

logger = logging.getLogger(__name__)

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
MUON_KEYS = ("momentum", "nesterov", "adamw_lr", "ns_coefficients_preset")


def matches(key: str, patterns: Sequence[str]) -> bool:
    """Whether a glob pattern matches the key, and none that starts with "!" does."""
    found = [pattern for pattern in patterns if fnmatch.fnmatchcase(key, pattern.removeprefix("!"))]
    return bool(found) and not any(pattern.startswith("!") for pattern in found)


def checked(values: Layer) -> Config:
    """Build a `Config`, checking types, bounds and the rules that span several keys."""
    config = structure(Config, with_inherited(values))
    check_version(config.format_version, FORMAT_VERSION, "The config")
    translate_params(config)
    config.agent.model_free |= config.agent.algorithm == "model_free"
    check_schedule(config.gan.scheduler, "gan.scheduler")
    for section in TRAINED_SECTIONS:
        updates = update_config(config, section)
        micro_batch_size(updates)
        check_schedule(updates.scheduler, f"{section}.training.scheduler")
        if config.training.cuda_graphs and (updates.grad_accum_steps > 1 or config.training.fsdp):
            raise UserError("training.cuda_graphs works with neither grad_accum_steps nor training.fsdp. Drop one.")
    if config.env.steps < config.env.num_envs:
        raise UserError(f"env.steps ({config.env.steps}) must be at least env.num_envs ({config.env.num_envs}).")
    if config.agent.model_free and update_config(config, "policy").grad_accum_steps > 1:
        raise UserError("A model-free update takes one window of real play. Raise agent.horizon, not grad_accum_steps.")
    if config.agent.model_free and config.dataset.is_set:
        raise UserError("A model-free agent learns in the real environment. Drop dataset.data_dir or agent.model_free.")
    if config.recipe in RECORDING_RECIPES and not config.dataset.is_set:
        raise UserError("dataset.data_dir is not set. Give a folder of recordings, such as dataset.data_dir=videos.")
    if not config.env.id and not config.dataset.is_set and config.recipe not in IMAGE_RECIPES + LANGUAGE_RECIPES:
        raise UserError("env.id is empty. Name a game or a Gymnasium environment, such as env.id=Pong.")
    return config


def warn_of_unused_keys(config: Config, patterns: Sequence[str]) -> None:
    patterns = [*patterns, "*optimizer.ns_use_kernels"]
    if config.recipe not in LANGUAGE_RECIPES:
        patterns += [f"{section}.*" for section in LANGUAGE_SECTIONS]
    if config.recipe != "generate":
        patterns += ["distill.*"]
    changed = {key: new for key, (_, new) in changed_keys(Config(), config).items()}
    if "gmuon" not in changed.values():
        patterns += [f"*optimizer.{key}" for key in MUON_KEYS]
    if unused_keys := [key for key in changed if matches(key, patterns)]:
        logger.warning("The recipe '%s' does not use %s.", config.recipe, ", ".join(unused_keys))
    for section in MODEL_SECTIONS:
        updates = update_config(config, section)
        unused_rate = updates.scheduler and updates.optimizer.lr not in (OptimizerConfig.lr, updates.scheduler.base_lr)
        if unused_rate and getattr(config, section).target:
            logger.warning("%s has a scheduler, so %s.training.scheduler.base_lr replaces its lr.", section, section)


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
