"""Resolving a recipe, a file, overrides and a stored run into one checked config."""

import dataclasses
import functools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dreamloom.config.catalog import recipe_path, recipes
from dreamloom.config.checks import checked, matches
from dreamloom.config.layers import (
    DEFAULTS,
    Layer,
    apply_layer,
    as_layer,
    escape,
    flatten,
    interpolate,
    merge,
    read_layer,
    section_of,
)
from dreamloom.config.raev2 import is_raev2, translate
from dreamloom.config.schema import MODEL_SECTIONS, Config
from dreamloom.config.sharing import require_given
from dreamloom.config.typed import structure
from dreamloom.config.updates import set_peak_rates
from dreamloom.core.errors import UserError, suggest

logger = logging.getLogger(__name__)

ORIGIN = {
    "env": ("id", "kwargs", "keys", "pixels", "action_repeat", "atari_protocol", "hardware"),
    "training": ("image_size",),
}
TRAITS = (
    "with_cameras",
    "without_cameras",
    "with_atari",
    "model_free",
    "offline",
    "with_rewards",
    "new_decoder",
    "other_weavers",
)
MUON_KEYS = ("momentum", "nesterov", "adamw_lr", "ns_coefficients_preset")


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


@dataclasses.dataclass(frozen=True)
class ConfigLayers:
    """The layers of a config. Later ones win: the packaged recipe or the `stored` run, the `origin`, the user's
    `file`, the smoke sizes, the `overrides`. Each layer's sections named in `traits` override its other keys.
    """

    file: Layer
    overrides: Layer = dataclasses.field(default_factory=dict)
    smoke: bool = False
    stored: Config | None = None
    origin: Layer = dataclasses.field(default_factory=dict)  # what the data and the runs named by `ckpt` supply
    traits: Sequence[str] = ()

    @property
    def asked(self) -> Layer:
        """The keys that the user set."""
        return merge(self.file, self.overrides)

    @property
    def recipe(self) -> str:
        return str(self.asked["recipe"])

    def for_data(self, traits: Sequence[str] = (), origin: Layer | None = None) -> "ConfigLayers":
        """Return these layers with the defaults that depend on the data."""
        return dataclasses.replace(self, traits=traits, origin=merge(self.origin, origin or {}))

    def peek(self, *sections: str) -> Config:
        """Return only these sections, to open the data with. The other defaults depend on what is found there."""
        merged = interpolate(self._whole)
        return structure(Config, {name: merged[name] for name in ("recipe", *sections) if name in merged})

    def resolve(self) -> Config:
        config = checked(interpolate(self._whole))
        require_given(config, "*")  # An export's config, or the params of a `ckpt` that names one.
        if config.env.hardware and section_of(self.overrides, "env").get("num_envs", 1) != 1:
            raise UserError("env.hardware=true opens one copy of the environment. Drop env.num_envs.")
        own = [self.overrides] if self._is_record else [self.file, self.overrides]
        set_peak_rates(config, [each for layer in own for each in self._with_traits(layer)])
        return config

    def refuse_unused(self, config: Config, patterns: Sequence[str]) -> None:
        """Refuse the keys that the user changes although the run does not read them. "!" marks an exception."""
        values = dict(flatten(as_layer(config)))
        patterns = [*patterns, "*optimizer.ns_use_kernels"]
        if "gmuon" not in values.values():
            patterns += [f"*optimizer.{key}" for key in MUON_KEYS]
        plain = {"recipe": self.file["recipe"]}
        below, with_file, above = (
            dict(flatten(merge(as_layer(Config()), layer)))
            for layer in (self._merged(plain, {}), self._merged(self.file, {}), self._whole)
        )
        unused = [key for key, value in above.items() if value != below.get(key) and matches(key, patterns)]
        if recorded := [key for key in unused if self._is_record and above[key] == with_file.get(key)]:
            logger.warning("The recipe '%s' does not use %s.", config.recipe, ", ".join(recorded))
        if refused := [key for key in unused if key not in recorded]:
            spelling = "" if refused[0] in below else suggest(refused[0], values.keys() - unused)
            advice = name_recipe_with(refused[0], near=config.recipe) or spelling
            subject = f"With these settings and this data, the recipe '{config.recipe}'"
            raise UserError(f"{subject} does not use {', '.join(refused)}. Drop that.{advice}")

    @functools.cached_property
    def _whole(self) -> Layer:
        return self._merged(self.file, self.overrides)

    @property
    def _is_record(self) -> bool:
        """Whether the file is RAEv2's or a run's config.yaml. Both list keys that need not have an effect."""
        return DEFAULTS in self.file or "format_version" in self.file

    def _with_traits(self, layer: Layer) -> list[Layer]:
        if wrong := [trait for trait in self.traits if not isinstance(layer.get(trait, {}), dict)]:
            raise UserError(f"{wrong[0]} must hold sections, such as 'agent:'.")
        own = {key: value for key, value in layer.items() if key not in (*TRAITS, DEFAULTS)}
        return [own, *(layer.get(trait, {}) for trait in self.traits)]

    def _merged(self, file: Layer, overrides: Layer) -> Layer:
        packaged = self._packaged()
        sizes = read_layer(recipe_path(packaged[0]["recipe"], smoke=True))
        if self.asked.get("inherit") is False:
            classes = (*((name, "target") for name in MODEL_SECTIONS), ("agent", "algorithm"))
            first = packaged[0]
            packaged = [{name: {key: first[name][key]} for name, key in classes if key in first.get(name, ())}]
        layers = [escape(as_layer(self.stored))] if self.stored else [*packaged, self._translated_defaults()]
        layers += [escape(self.origin), file]
        # A stored smoke run has its sizes already, with any overrides on top. Only a file could undo them.
        if len(self.file) > 1 if self.stored and self.stored.smoke else self.smoke or self.overrides.get("smoke"):
            for name, dataset in section_of(section_of(file, "eval"), "datasets").items():
                if isinstance(dataset, dict) and dataset.get("num_samples"):  # It would replace the smoke size.
                    sizes = merge(sizes, {"eval": {"datasets": {name: {"num_samples": None}}}})
            layers.append(sizes)
        merged: Layer = {}
        for layer in (*layers, overrides):
            merged = functools.reduce(apply_layer, self._with_traits(layer), merged)
        return merged | {"recipe": self.recipe}

    def _packaged(self) -> list[Layer]:
        """Return the recipe's layers, or those of the recipe to which one of its trait sections refers.

        That happens if the trait applies and the user names none of the recipe's own models, or if the weights that
        training starts from are of the other recipe's models.
        """
        own = _chain(self.recipe)
        weights = _targets(as_layer(self.stored) if self.stored else self.origin)
        for trait in TRAITS:
            if name := section_of(own[-1], trait).get("recipe"):
                ours, theirs = _targets(own[0]), _targets(_chain(name)[0])
                named = (weights | _targets(self.asked)) & (ours - theirs)
                if not named and (trait in self.traits or weights & (theirs - ours)):
                    return _chain(name)
        return own

    def _translated_defaults(self) -> Layer:
        """Return an RAEv2 file's defaults, except for a model that comes from a run or is given another target."""
        defaults = dict(self.file.get(DEFAULTS, {}))
        for name in defaults.keys() & MODEL_SECTIONS:
            target = section_of(self.overrides, name).get("target")
            if name in self.origin or target not in (None, defaults[name]["target"]):
                del defaults[name]
        return defaults


def resolve(file: Layer, overrides: Layer, smoke: bool = False) -> Config:
    """Return a config whose defaults depend on no data."""
    return ConfigLayers(file, overrides, smoke).resolve()


def name_recipe_with(key: str, *values: Any, near: str) -> str:
    """Return a sentence that names a packaged recipe which sets `key`, to one of `values` if any are given.

    The variants of the recipe `near` come first. The sentence is empty if no other recipe has the key, or `near` has.
    """
    layers = {name: functools.reduce(merge, _chain(name)) for name in recipes()}
    stated = {name: dict(flatten(merge(layer.get("with_cameras", {}), layer))) for name, layer in layers.items()}
    if values:
        owners = [name for name in stated if stated[name].get(key) in values]
    elif key == (target := f"{key.partition('.')[0]}.target"):
        owners = [name for name in stated if stated[name].get(key)]
    else:  # A recipe has all keys of a model that it names.
        owners = [
            name for name in stated if key not in stated[near] and (key in stated[name] or stated[name].get(target))
        ]
    others = sorted(set(owners) - {near}, key=lambda name: (not name.startswith(near.split("-")[0]), name))
    return f" The recipe '{others[0]}' has it." if others else ""


def _targets(layer: Layer) -> set[tuple[str, str]]:
    return {(name, str(target)) for name in MODEL_SECTIONS if (target := section_of(layer, name).get("target"))}


@functools.cache
def _chain(name: str) -> list[Layer]:
    """Return a packaged recipe's layer, after those of the recipes that it builds on."""
    layer = read_layer(recipe_path(name))
    return [layer] if layer["recipe"] == name else [*_chain(layer["recipe"]), layer]


def origin_of(config: Config) -> Layer:
    origin = json.loads(json.dumps(only_origin(as_layer(config))))
    if not config.env.hardware:  # Only `true` is recorded, so that a run may turn it on later.
        del origin["env"]["hardware"]
    return origin


def only_origin(layer: Layer) -> Layer:
    """Keep only the keys that define a recorded step. A store is untrusted, so it may set no others."""
    sections = {name: values for name, values in layer.items() if name in ORIGIN and isinstance(values, dict)}
    return {name: {key: values[key] for key in ORIGIN[name] if key in values} for name, values in sections.items()}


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
