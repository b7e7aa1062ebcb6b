"""Upgrades of stored configs and checkpoints to today's formats. They are applied in memory, on reading.

Each step changes its argument in place from one version to the next. To add a version, raise `FORMAT_VERSION` in
`config.schema` or `training.checkpoints`, and append a step to `CONFIG_STEPS` or `CHECKPOINT_STEPS`.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dreamloom.config.layers import Layer, read_stored_layer, section_of
from dreamloom.config.registry import builtin, class_of
from dreamloom.config.schema import BUILT_SECTIONS, FORMAT_VERSION, Config, DatasetConfig

State = dict[str, Any]

RENAMED_ENTRIES = {
    "experience": "collector",
    "practice": "problem_sampler",
    "subject": "dataset_info",
    "listing": "dataset_digests",
}


def _config_1_to_2(config: Layer) -> None:
    """Any key may be absent, since a user's own file can state a version too."""
    if config.get("recipe") in ("video", "video-transformer", "navigation", "clone"):
        config["eval"] = {"perceptual": True} | section_of(config, "eval")
    for dataset in (config.get("dataset"), *section_of(section_of(config, "eval"), "datasets").values()):
        _drop_defaults_in_mix(dataset)


def _drop_defaults_in_mix(dataset: Any) -> None:
    """In version 1, a set of a mix inherited each setting that had its default value."""
    defaults = dataclasses.asdict(DatasetConfig())
    sets = dataset.get("mix") if isinstance(dataset, dict) else None
    for child in [each for each in sets if isinstance(each, dict)] if isinstance(sets, list) else ():
        for values, usual in ((child, defaults), (section_of(child, "params"), defaults["params"])):
            for key in [key for key in values.keys() & usual.keys() if values[key] == usual[key]]:
                del values[key]
        _drop_defaults_in_mix(child)


def _checkpoint_1_to_2(state: State) -> None:
    """Rename entries, and add those that the first releases lacked. An export has only some of the entries."""
    for old in RENAMED_ENTRIES.keys() & state.keys():
        state[RENAMED_ENTRIES[old]] = state.pop(old)
    if collector := state.get("collector"):
        collector["agent_state"] = {"policy": collector.pop("policy_state")} | collector.get("agent_state", {})
        collector.setdefault("explored_reward", collector["held_for"].float() * 0)
        collector.setdefault("terminates", False)
        collector["recorder"].setdefault("digest", None)
    if "position" in state:
        state.setdefault("algorithm", {})
    if "problem_sampler" in state:
        state["problem_sampler"] = {"trained": [], "digest": None} | state["problem_sampler"]
    for name in {"grpo", "trigger"} & state.keys():
        state.setdefault(f"{name}_reference", {})
    for name in {"generator", "student"} & state.keys():
        _add_fourier_parameters(state[name])


def _add_fourier_parameters(learner: State) -> None:
    """Renumber a `ddt`'s optimiser state, since its Fourier frequencies were buffers and are now parameters."""
    weights, moments = learner.get("model", {}), learner.get("optimizer")
    if moments and any(name.removeprefix("network.") == "time.frequencies" for name in weights):
        names = [name for name in weights if name != "settings"]
        if any("momentum" in entry for entry in moments.values()):  # `gmuon` numbers the matrices first.
            names.sort(key=lambda name: weights[name].ndim != 2)
        places = [place for place, name in enumerate(names) if not name.endswith(".frequencies")]
        learner["optimizer"] = {str(places[int(index)]): entry for index, entry in moments.items()}


CONFIG_STEPS: list[Callable[[Layer], None]] = [_config_1_to_2]
CHECKPOINT_STEPS: list[Callable[[State], None]] = [_checkpoint_1_to_2]


def upgrade_config(config: Layer) -> Layer:
    """Return a config in today's format. One that states no version is taken to be in it."""
    if "format_version" not in config:
        return config
    config = copy.deepcopy(config)
    for step in CONFIG_STEPS[config["format_version"] - 1 :]:
        step(config)
    return config | {"format_version": FORMAT_VERSION}


def upgrade_checkpoint(state: State, version: int) -> State:
    """Bring the state of a checkpoint of this `version` to today's format, in place, and return it."""
    for step in CHECKPOINT_STEPS[version - 1 :]:
        step(state)
    return state


def read_stored_config(path: Path) -> Layer:
    """Read the config file of a run, an export or a benchmark, in today's format."""
    return upgrade_config(read_stored_layer(path))


def with_newer_params(stored: Config, config: Config) -> Config:
    """Add the params of `config` that a built-in class has gained since a run was stored, at their defaults.

    A new param's default keeps the class's earlier behaviour, so it needs no step.
    """
    stored = copy.deepcopy(stored)
    for name in BUILT_SECTIONS:
        section = getattr(stored, name)
        if section.target in builtin(name):
            cls = class_of(stored, name)
            defaults = {key: each.default for key, each in inspect.signature(cls).parameters.items()}
            section.params = {key: defaults.get(key) for key in getattr(config, name).params} | section.params
    return stored
