"""The config as it may leave the machine: in an export, in the report, or to Weights & Biases.

Numbers and switches are shared. Text is shared only if it is a key's default, one of its declared choices, or the
value of a key that is listed here, so a key that is added later is private until it is listed.
"""

import inspect
import json
import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreamloom.config.checks import matches
from dreamloom.config.layers import Layer, as_layer, flatten, merge, parse_overrides
from dreamloom.config.schema import MODEL_SECTIONS, Config, Section, WandbConfig
from dreamloom.core.errors import UserError
from dreamloom.core.files import record_path, write_text

LEFT_OUT = "(left out)"

NAMES = (  # of recipes, classes, environments, fields and columns
    *("recipe", "*.target", "agent.algorithm", "transport.time_dist_type", "*.training.*"),
    *("env.id", "env.keys", "env.read_as", "env.required_kwargs", "dataset.params.*"),
    *("dataset.split", "dataset.splits", "dataset.subsets"),
    *(f"task.params.{name}" for name in ("name", "scorer", "describe", "*_column")),
)
PRETRAINED = ("*.encoder_name", "*.model_name", "*.vae_type", "repa.target_encoder")  # a Hub name, or a folder
UNNEEDED = (  # inputs and outputs of training that trained weights do without
    *("*.ckpt", "features.*_weights", "eval.eval_dir", "eval.start", "eval.checkpoint", "dataset.shared_tmpdir"),
    *("stage_1.params.pretrained_decoder_path", "stage_1.params.normalization_stat_path"),
    *("stage_1.params.encoder_dir", "conditioning.class_names", "conditioning.prompt_template"),
)


def shareable(config: Config, classes: Mapping[str, type] | None = None) -> Config:
    """Return the config with `LEFT_OUT` in place of private text, and with only the names of `env.kwargs`.

    `classes` gives the class of each section with `params`, whose constructor declares defaults and choices.
    """
    env, dataset = config.env, config.dataset
    config = replace(
        config,
        env=replace(env, required_kwargs=sorted({*env.required_kwargs, *env.kwargs}), kwargs={}),
        dataset=replace(dataset, data_dir=LEFT_OUT if dataset.mix else dataset.data_dir, mix=None),
        eval=replace(config.eval, datasets={}),
        wandb=WandbConfig(),
    )
    targets = {name: getattr(config, name).target for name in MODEL_SECTIONS} | {
        "agent": config.agent.algorithm or "default"
    }
    allowed = [*NAMES, *(f"{name}.params.*" for name, target in targets.items() if target.isidentifier())]  # built in
    on_hub = (*PRETRAINED, *(["dataset.data_dir"] if config.task.target else []))  # Only tasks read from the Hub.

    def shared(key: str, value: Any, parameter: inspect.Parameter | None) -> Any:
        if matches(key, UNNEEDED):
            return None
        texts = set(filter(None, texts_in(value))) - _declared(parameter)
        if matches(key, on_hub):
            public = all(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) and not Path(text).exists() for text in texts)
        else:
            public = not texts or matches(key, allowed)
        return value if public else [LEFT_OUT] if isinstance(value, list) else LEFT_OUT

    def visit(value: Any, key: str, parameter: inspect.Parameter | None) -> Any:
        if isinstance(value, Section):
            fields = _parameters(type(value)).items()
            return type(value)(
                **{name: visit(getattr(value, name), f"{key}.{name}".lstrip("."), each) for name, each in fields}
            )
        if isinstance(value, dict) and key.endswith((".params", ".training")):
            own = _parameters((classes or {}).get(key.removesuffix(".params"), object))
            return {name: shared(f"{key}.{name}", each, own.get(name)) for name, each in value.items()}
        return shared(key, value, parameter)

    return visit(config, "", None)


def left_out(config: Config) -> list[str]:
    """Return the keys whose values were left out and have not been given again."""
    return [key for key, value in flatten(as_layer(config)) if value in (LEFT_OUT, [LEFT_OUT])]


def require_given(config: Config, *patterns: str) -> None:
    """Refuse to go on without the left-out values of the keys that match the glob patterns."""
    if keys := [key for key in left_out(config) if matches(key, patterns)]:
        overrides = " ".join(f"{key}=..." for key in keys)
        raise UserError(f"This export leaves out values that may be private. Give them as overrides: {overrides}")


def remember_folders(weights: Path, config: Config, shared: Config) -> None:
    """Record on this machine, for the export with these weights, the folders of its pretrained models."""
    values = dict(flatten(as_layer(config)))
    if folders := {key: values[key] for key in left_out(shared) if matches(key, PRETRAINED)}:
        write_text(record_path("exports", weights), json.dumps(folders))


def recall_folders(weights: Path, layer: Layer) -> Layer:
    """Return a stored config with the folders that `remember_folders` recorded, if there are any."""
    missing = [key for key, value in flatten(layer) if value == LEFT_OUT and matches(key, PRETRAINED)]
    if not (missing and weights.is_file() and (record := record_path("exports", weights)).exists()):
        return layer
    folders = json.loads(record.read_text())
    return merge(layer, parse_overrides({key: folders[key] for key in missing if key in folders}))


def _parameters(cls: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(cls).parameters


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)


def _declared(parameter: inspect.Parameter | None) -> set[str]:
    """Return the texts in a parameter's default and in the `Literal`s of its annotation."""

    def choices(hint: Any) -> list[Any]:
        arguments = typing.get_args(hint)
        return list(arguments) if typing.get_origin(hint) is typing.Literal else list(map(choices, arguments))

    return set(texts_in([parameter.default, choices(parameter.annotation)])) if parameter else set()
