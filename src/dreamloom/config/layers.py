"""Configs as layers of plain dicts: reading them from YAML and overrides, and merging them."""

import copy
import dataclasses
import functools
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dreamloom.config.nesting import MAX_BYTES, MAX_DEPTH, MAX_VALUES, check_key, check_values, check_yaml
from dreamloom.config.schema import BUILT_SECTIONS, FORMAT_VERSION, TRAINED_SECTIONS, Config
from dreamloom.core.errors import UserError, check_version

Layer = dict[str, Any]
Overrides = Sequence[str] | Mapping[str, Any] | None

DEFAULTS = ".defaults"  # A translated file's own defaults. No file can state this key, since dots make sections.


def read_layer(path: Path) -> Layer:
    try:
        with path.open("rb") as file:  # As bytes, so that the YAML reader finds the encoding from a BOM.
            text = file.read(MAX_BYTES + 1)
        check_yaml(text, str(path))
        layer = copy.deepcopy(_parse_yaml(text))
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        invisible = b"\t" in path.read_bytes() or "\N{NO-BREAK SPACE}".encode() in path.read_bytes()
        advice = " The file has tabs or no-break spaces: use plain spaces." if invisible else ""
        problem = str(error.problem).partition(". See")[0].rstrip(".")  # The rest is advice on OmegaConf's options.
        raise UserError(f"{path} is not valid YAML{line}: {problem}.{advice}") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise UserError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except (OSError, OmegaConfBaseException, ValueError) as error:
        raise UserError(f"{path} cannot be read as a config: {_first_line(error)}.") from None
    if not isinstance(layer, dict):
        raise UserError(f"{path} must hold a mapping of sections, such as 'env:' and 'training:'.")
    # Before any key is looked at, since a later version may have others.
    check_version(layer.get("format_version", FORMAT_VERSION), FORMAT_VERSION, str(path))
    # A section whose lines are all commented out reads as null.
    return _nest({str(key): value for key, value in layer.items() if value is not None or "." in str(key)}, str(path))


def read_stored_layer(path: Path) -> Layer:
    """Read a config that `to_yaml` wrote. One that was cut short would otherwise get defaults for its lost keys."""
    layer = read_layer(path)
    last_section = layer.get("wandb")
    if not (isinstance(last_section, dict) and "mode" in last_section):
        raise UserError(f"{path} was cut short or damaged: it lacks its last key, wandb.mode. Restore it from a copy.")
    return layer


def parse_overrides(overrides: Overrides) -> Layer:
    """Accept `["env.steps=500"]`, `{"env.steps": 500}` or `{"env": {"steps": 500}}`."""
    if isinstance(overrides, Mapping):
        return _nest(overrides, "An override")
    layer: Layer = {}
    for override in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise UserError(f"The override '{override}' must have the form KEY=VALUE, such as env.steps=50000.")
        source = f"The override of {key[:40]}"
        try:
            check_key(key, source)
            check_yaml(value, source)
            layer = merge(layer, cast(Layer, OmegaConf.to_container(OmegaConf.from_dotlist([override]))))
        except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError):
            raise UserError(f"The override '{override[:99]}' cannot be read. Check its brackets and quotes.") from None
    return layer


def merge(base: Layer, layer: Layer) -> Layer:
    """Merge `layer` into a copy of `base`. Unlike `OmegaConf.merge`, type errors are left for the schema to name."""
    merged = copy.deepcopy(base)
    for key, value in layer.items():
        below = merged.get(key)
        merged[key] = merge(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return merged


def apply_layer(base: Layer, layer: Layer) -> Layer:
    """Merge a layer, and drop the lower values that would override or contradict it.

    A shared `training` key replaces the value that a lower layer gave to one model, and a new `target`
    drops the `params` that were meant for the old one. So does a task's new `name` with its `options`.
    """
    base = copy.deepcopy(base)
    for section in {*BUILT_SECTIONS, *TRAINED_SECTIONS}:
        below, above = base.get(section), layer.get(section)
        if isinstance(below, dict):
            _remove(below.get("training"), layer.get("training"))
            if isinstance(above, dict) and above.get("target", below.get("target")) != below.get("target"):
                below.pop("params", None)
            if section == "task" and _name_in(below) and _name_in(above) not in (None, _name_in(below)):
                below["params"].pop("options", None)
    return merge(base, layer)


def interpolate(layer: Layer) -> Layer:
    """Expand each `${...}`."""
    check_values(layer, "The config", interpolated=True)
    if "${" not in repr(layer):  # OmegaConf would take a tenth of a second to return the same values.
        return copy.deepcopy(layer)
    try:
        return cast(Layer, OmegaConf.to_container(OmegaConf.create(layer), resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {_first_line(error)}.") from None


def escape(value: Any) -> Any:
    """Escape `${`, so that `interpolate` returns this value unchanged."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def section_of(layer: Layer, name: str) -> Layer:
    """Return the section of that name, or an empty one if it is absent or no mapping."""
    return layer[name] if isinstance(layer.get(name), dict) else {}


def flatten(layer: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in layer.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def changed_keys(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    old, new = (dict(flatten(as_layer(config))) for config in (before, after))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def as_layer(config: Config) -> Layer:
    """Return the config's keys as users write them, with the algorithm's parameters directly under `agent`."""
    layer = dataclasses.asdict(config)
    layer["agent"] |= layer["agent"].pop("params")
    return layer


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(as_layer(config))


@functools.lru_cache(maxsize=16)
def _parse_yaml(text: bytes) -> Any:
    """Parse a config. It is cached, since resuming, loading and reporting all read a run's config."""
    return OmegaConf.to_container(OmegaConf.load(io.BytesIO(text), max_yaml_expanded_nodes=MAX_VALUES))


def _nest(values: Mapping[str, Any], source: str) -> Layer:
    """Turn dotted keys at the top into sections, and values into plain ones."""
    check_values(values, source)
    layer: Layer = {}
    for key, value in values.items():
        check_key(str(key), source)
        value = as_plain(value)
        for part in reversed(str(key).split(".")):
            value = {part: value}
        layer = merge(layer, value)
    return layer


def as_plain(value: Any) -> Any:
    """Convert paths, tuples and NumPy's values, at any depth, to what YAML holds."""
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_plain, value))
    return str(value) if isinstance(value, Path) else value.tolist() if hasattr(value, "tolist") else value


def _name_in(section: object) -> object:
    params = section.get("params") if isinstance(section, dict) else None
    return params.get("name") if isinstance(params, dict) else None


def _remove(own: object, shared: object) -> None:
    if isinstance(own, dict) and isinstance(shared, dict):
        for key, value in shared.items():
            if isinstance(value, dict):
                _remove(own.get(key), value)
            else:
                own.pop(key, None)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
