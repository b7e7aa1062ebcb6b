"""Resolving a recipe, a file, overrides and a stored run into one checked config."""

import copy
import dataclasses
import functools
import json
import operator
from collections.abc import Sequence
from pathlib import Path

from dreamloom.config.catalog import recipe_path, recipes
from dreamloom.config.checks import checked
from dreamloom.config.defaults import SUCCESSIONS
from dreamloom.config.layers import DEFAULTS, Layer, apply_layer, escape, interpolate, merge, read_layer, section_of
from dreamloom.config.raev2.translate import is_raev2, translate
from dreamloom.config.schema import MODEL_SECTIONS, Config
from dreamloom.core.errors import UserError

ORIGIN = {"env": ("id", "kwargs", "keys", "pixels", "action_repeat", "atari_protocol"), "training": ("image_size",)}
TRAITS = ("with_cameras", "without_cameras", "model_free", "offline", "with_rewards", "new_decoder")


def read_request(recipe: str | Path, trains: bool = True) -> Layer:
    """Return the layer for a recipe's name or a YAML file."""
    path = Path(recipe).expanduser()
    if str(recipe) in recipes() or not (path.is_file() or path.suffix or len(path.parts) > 1):
        return {"recipe": recipe_path(str(recipe)).stem}
    if not path.is_file():
        raise UserError(f"The config file {path} does not exist.")
    layer = read_layer(path)
    layer = translate(layer, trains) if is_raev2(layer) else layer
    if not isinstance(layer.get("recipe"), str):
        raise UserError(f"{path} must name the recipe that it builds on. Add a line such as 'recipe: atari'.")
    return layer


def resolve(
    request: Layer,
    overrides: Layer,
    smoke: bool,
    stored: Config | None = None,
    traits: Sequence[str] = (),
    origin: Layer | None = None,
) -> Config:
    """Merge, with later layers winning: the packaged recipe or the stored run, the data set's recording settings,
    the user's file, the smoke sizes, the overrides. Each layer's sections named in `traits` override its other keys.
    """
    name = str(overrides.get("recipe", request["recipe"]))
    if succession := SUCCESSIONS.get(name):
        if stored:
            key, present = next(iter(succession.targets.items()))
            earlier = operator.attrgetter(key)(stored) != present
        else:
            earlier = bool(succession.earlier_key(merge(merge(origin or {}, request), overrides)))
            earlier |= name == "video" and "without_cameras" in traits
        name = succession.earlier if earlier else name
    packaged = copy.deepcopy(_packaged(name))
    first = packaged[0]
    if overrides.get("inherit", request.get("inherit")) is False:
        packaged = [{section: {"target": first[section]["target"]} for section in MODEL_SECTIONS if section in first}]
    packaged.append(_defaults_of(request, origin or {}, overrides))
    request = {key: value for key, value in request.items() if key != DEFAULTS}
    layers = [*([escape(dataclasses.asdict(stored))] if stored else packaged), escape(origin or {}), request, overrides]
    # A stored smoke run has its sizes already, with any overrides on top. Only a file could undo them.
    if len(request) > 1 if stored and stored.smoke else smoke or overrides.get("smoke") is True:
        sizes = read_layer(recipe_path(first["recipe"], smoke=True))
        for set_name, dataset in section_of(section_of(request, "eval"), "datasets").items():
            if isinstance(dataset, dict) and dataset.get("num_samples"):  # It would replace the smoke size.
                sizes = merge(sizes, {"eval": {"datasets": {set_name: {"num_samples": None}}}})
        layers.insert(-1, sizes)
    merged: Layer = {}
    for layer in layers:
        merged = apply_layer(merged, {key: value for key, value in layer.items() if key not in TRAITS})
        for trait in traits:
            if not isinstance(layer.get(trait, {}), dict):
                raise UserError(f"{trait} must hold sections, such as 'agent:'.")
            merged = apply_layer(merged, layer.get(trait, {}))
    return checked(interpolate(merged))


def _defaults_of(request: Layer, origin: Layer, overrides: Layer) -> Layer:
    """Return a translated file's defaults, except for a model that comes from a run or is given another target."""
    defaults = dict(request.get(DEFAULTS, {}))
    for name in defaults.keys() & MODEL_SECTIONS:
        if name in origin or section_of(overrides, name).get("target") not in (None, defaults[name]["target"]):
            del defaults[name]
    return defaults


@functools.cache
def _packaged(name: str) -> list[Layer]:
    """Return a packaged recipe's layer, after those of the recipes that it builds on."""
    layer = read_layer(recipe_path(name))
    return [layer] if layer["recipe"] == name else [*_packaged(layer["recipe"]), layer]


def origin_of(config: Config) -> Layer:
    return json.loads(json.dumps(only_origin(dataclasses.asdict(config))))


def only_origin(layer: Layer) -> Layer:
    """Keep only the keys that define a recorded step. A store is untrusted, so it may set no others."""
    sections = {name: values for name, values in layer.items() if name in ORIGIN and isinstance(values, dict)}
    return {name: {key: values[key] for key in ORIGIN[name] if key in values} for name, values in sections.items()}
