"""Translating between Gymnasium spaces and dreamloom's fields."""

import copy
import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from dreamloom.config.layers import flatten
from dreamloom.core.errors import NonFiniteError, UserError, suggest
from dreamloom.core.spec import Field, Spec
from dreamloom.envs import codecs, layout
from dreamloom.envs.actions import CompositeActionCodec, action_codec, action_misfit, action_parts, stored_action_codec
from dreamloom.envs.codecs import Codec
from dreamloom.envs.masks import MASK, mask_width, observed_mask

logger = logging.getLogger(__name__)

INFO: layout.Path = ("@info",)  # the path of a mask that is not part of the observation
LONG_VECTOR = 1024
ROLES = {
    "codes": "a {} grid of category codes",
    "window": "a window of {} steps and features",
    "frame": "one frame of a stack",
    "depth": "a depth image",
    "mask": "the action mask",
    "image": "an image",
    "vector": "a vector",
    "discrete": "discrete values",
}
LARGEST_EXACT = 2**24  # float32 holds every integer up to this


class ObservationPart(NamedTuple):
    """A part of the observation that can become one field: a leaf of the space, or one frame of a stacked leaf."""

    path: layout.Path
    space: spaces.Space
    frame: tuple[int, ...] = ()


class Spaces:
    """An environment's two spaces, with a codec for the action and for each usable part of the observation.

    `choices` is `env.read_as`. With `info_mask`, the environment gives an action mask beside its observation, which
    becomes the last field. A mask is a field even if `keys` leaves it out.
    """

    def __init__(
        self,
        observation: spaces.Space,
        action: spaces.Space,
        keys: Sequence[str] | None = None,
        max_episode_steps: int | None = None,
        choices: Mapping[str, Any] | None = None,
        info_mask: bool = False,
    ) -> None:
        self.observation_space, self.action_space = observation, action
        self.action = action_codec(action)
        self._leaves, self._choices = dict(layout.leaves(observation)), dict(flatten(choices or {}))
        parts = [part for path, leaf in self._leaves.items() for part in self._parts_of(path, leaf)]
        self.parts = {layout.key_of(part.path, part.frame): part for part in parts}
        if len(self.parts) < len(parts):
            names = [layout.key_of(part.path, part.frame) for part in parts]
            raise UserError(f"Two parts of the observation are both named '{max(names, key=names.count)}'. Rename one.")
        self._mask_path = observed_mask(observation, action)
        if info_mask and self._mask_path is None:
            self._mask_path, self._leaves[INFO] = INFO, spaces.MultiBinary(mask_width(action))
            self.parts[f"info.{MASK}" if MASK in self.parts else MASK] = ObservationPart(INFO, self._leaves[INFO])
        for setting, named in (("env.keys", keys or ()), ("env.read_as", self._choices)):
            for key in named:
                if not any(_selects(key, name) for name in self.parts):
                    advice = suggest(key, self.parts) or f" It has: {', '.join(self.parts)}."
                    raise UserError(f"{setting} names '{key}', which the observation lacks.{advice}")
        self.codecs: dict[str, Codec] = {}
        self.unusable: list[str] = []
        for name, part in self.parts.items():
            if keys is None or any(_selects(key, name) for key in keys) or part.path == self._mask_path:
                if codec := self._preferred_codec(name):
                    self.codecs[name] = codec
                else:
                    self.unusable.append(f"'{name}' ({type(part.space).__name__})")
        if all(self.parts[name].path == INFO for name in self.codecs) or (keys and self.unusable):
            raise UserError(
                f"The observation {', '.join(self.unusable) or 'is empty and'} cannot be used. Wrap the environment "
                "so that it gives Box, Discrete, MultiDiscrete or MultiBinary values, alone or in a Dict or Tuple."
            )
        described = {"observation": layout.describe(observation), "action": layout.describe(action)}
        self.spec = Spec({}, self.action.field, described, max_episode_steps)
        self._use(self.codecs)
        self._rounded: set[str] = set()

    @classmethod
    def from_spec(cls, spec: Spec) -> "Spaces":
        action = layout.rebuild(spec.spaces.get("action_limits", spec.spaces["action"]))
        keys = [spec.spaces.get("renamed", {}).get(key, key) for key in spec.observations]
        info_mask = spec.spaces.get("info_mask", False)
        if order := spec.spaces.get("action_order"):
            action = layout.permuted(action, np.argsort(order))
        rebuilt = cls(layout.rebuild(spec.spaces["observation"]), action, keys, info_mask=info_mask)
        rebuilt.read_as(spec)
        rebuilt.action, rebuilt.spec = stored_action_codec(spec), spec
        return rebuilt

    @property
    def info_mask(self) -> str | None:
        """The name of the field that holds a mask from outside the observation."""
        return next((name for name in self.codecs if self.parts[name].path == INFO), None)

    def read_as(self, stored: Spec) -> None:
        """Switch to the codecs that give a stored run's fields, so that its episodes and weights keep their meaning.

        Parts that cannot give the stored field keep their codec, and the two specs then differ. A mask that the
        stored run lacks is left out. A lone field takes the stored name, unless two environments both chose theirs.
        """
        names = [
            each for each in self.codecs if each in stored.observations or self.parts[each].path != self._mask_path
        ]
        lone, theirs = len(names) == len(stored.observations) == 1, next(iter(stored.observations))
        renames = lone and ("observation" in (*names, theirs) or stored.spaces.keys() & {"action_names", "renamed"})
        chosen: dict[str, Codec] = {}
        for name in names:
            codec, (path, _, frame) = self.codecs[name], self.parts[name]
            if frame and layout.key_of(path) in stored.observations:  # The whole stack was stored as one vector.
                name = layout.key_of(path)
                self.parts[name] = ObservationPart(path, self._leaves[path])
            elif renames:
                self.parts[name := theirs] = self.parts[names[0]]
            if name not in chosen:
                field = stored.observations.get(name)
                chosen[name] = (field and codecs.stored_codec(self.parts[name].space, field)) or codec
        self._use({name: chosen[name] for name in (*stored.observations, *chosen) if name in chosen})

    def adopt(self, trained: Spec, whose: str) -> None:
        """Take the fields and the action scale of a trained run, so that every number means what it meant there.

        Raises `UserError` if that is impossible. `whose` names the run in the message.
        """
        self.read_as(trained)
        theirs, recorded = action_codec(layout.rebuild(trained.spaces["action"])), "action_names" in trained.spaces
        space, order = self.action_space, trained.spaces.get("action_order")
        if order and space.shape == (len(order),):  # The environment takes actions in the order of the run's data.
            self.action = action_codec(space := layout.permuted(space, order))
        cause = trained.observation_difference(self.spec) or action_misfit(theirs, self.action)
        if not (cause or recorded) and sorted(theirs.field.classes) != sorted(self.action.field.classes):
            cause = f"the action is {theirs.field.describe()}, against {self.action.field.describe()}"
        if not cause and trained.spaces.get("action_words"):
            cause = "its actions are words, and an environment's are numbers"
        if cause:
            raise UserError(
                f"{whose} has other observations or actions than the environment: {cause}. "
                "Check env.* and training.image_size."
            )
        described = {
            key: value for key, value in trained.spaces.items() if key.startswith(("action", "observation_order"))
        }
        described.pop("action_limits", None)
        if (own := layout.describe(space)) != described["action"]:
            all_classes = theirs.field.width == self.action.field.width  # Recordings may not use every class.
            described |= {"action_limits": own} if all_classes else {}
            self.action = theirs.for_space(space)
        self.spec = dataclasses.replace(self.spec, action=self.action.field, spaces=self.spec.spaces | described)

    def announce(self) -> None:
        """Log how each part of the observation is read, and which parts are left out."""
        logger.info("Fields: %s", self.spec.describe())
        for name, codec in self.codecs.items():
            logger.info(
                "Observation '%s' is stored as %s: %s. It is read as %s, which env.read_as.%s overrides.",
                *(name, codec.field.describe(), codec.summary, _describe_role(codec.field), name),
            )
            path, space, frame = self.parts[name]
            is_stack = not frame and self._parts_of(path, space)[0].frame
            if is_stack or (self._preferred_codec(name) or codec).field != codec.field:
                logger.warning("'%s' keeps the form of the stored episodes, which a new run would not choose.", name)
            elif self._choice(name) is None and _is_long_vector(codec.field):
                logger.warning(
                    "'%s' is read as a long vector. If it is a picture, declare it as H×W×C with its bounds.", name
                )
        if self._mask_path and all(self.parts[name].path != self._mask_path for name in self.codecs):
            logger.warning("The stored episodes have no action mask, so it is ignored. A new run obeys it.")
        if self.unusable:
            logger.warning("Left out, as dreamloom cannot learn from it: observation %s", ", ".join(self.unusable))

    def encode(self, batch: Any, check_bounds: bool = True, masks: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Convert a vector environment's observations to fields, checking them against the declared space.

        Without `check_bounds`, a value outside the bounds is an error only where its field cannot hold it.
        `masks` [B, action.width] fills the field `info_mask`. Without them, it allows every action.
        """
        fields = {
            name: self._encode(name, batch, check_bounds) for name in self.codecs if self.parts[name].path != INFO
        }
        if name := self.info_mask:
            shape = len(next(iter(fields.values()))), self.action.field.width
            fields[name] = self.codecs[name].encode(np.ones(shape, np.int8) if masks is None else masks)
        return self.spec.reordered(fields)

    def encode_actions(self, actions: Any, leading: tuple[int, ...], clip: bool = True) -> np.ndarray:
        """Convert a caller's actions, with `leading` axes in each part, to a flat batch of the action's field.

        Raises `ValueError` for one outside its space. With `clip`, continuous ones are clipped, as environments do.
        """
        order, batches = self.spec.spaces.get("action_order"), []
        for path, codec in action_parts(self.action).items():
            values = layout.as_array(layout.pick(actions, path)).astype(np.float64)
            values = values.reshape(math.prod(leading), *codec.shape)
            values = values.reshape(len(values), -1)[:, order].reshape(values.shape) if order else values
            nearest = values.clip(codec.low, codec.high)
            fits = (
                np.array_equal(values, np.rint(nearest))
                if codec.field.classes
                else clip or np.allclose(values, nearest)
            )
            if not (fits and np.isfinite(values).all()):
                raise ValueError("an action lies outside its space.")
            batches.append(values)
        return (
            self.action.join(batches) if isinstance(self.action, CompositeActionCodec) else self.action.encode(*batches)
        )

    def decode_action(self, values: np.ndarray) -> np.ndarray:
        """Convert a batch of the action's field to one member of `action_space` for each row."""
        order = self.spec.spaces.get("action_order")
        return self.action.decode(values)[:, np.argsort(order)] if order else self.action.decode(values)

    def decode(self, fields: Mapping[str, np.ndarray]) -> Any:
        """Convert fields to a vector environment's observations. Parts that are not modelled get a fixed value."""
        count, fields = len(next(iter(fields.values()))), self.spec.reordered(fields, back=True)

        def leaf(path: layout.Path, space: spaces.Space) -> Any:
            own = {self.parts[name].frame: name for name in self.codecs if self.parts[name].path == path}
            decoded = {frame: self.codecs[name].decode(fields[name]) for frame, name in own.items()}
            if () in decoded:
                return decoded[()]
            if decoded:  # A stack's frames that are not modelled repeat the last one that is.
                stack = np.empty((count, *(space.shape or ())), space.dtype)
                for frame in np.ndindex(stack.shape[1:-3]):
                    stack[:, *frame] = decoded.get(frame, decoded[max(decoded)])
                return stack
            fixed = copy.deepcopy(space)
            fixed.seed(0)
            value = fixed.sample()
            return (value,) * count if isinstance(value, str) else np.stack([value] * count)

        return layout.assemble(self.observation_space, leaf)

    def open_bounds_for(self, typical: Mapping[str, np.ndarray]) -> None:
        """Stop clipping a field's [0, 0] entries in `decode` if a typical observation is not zero there."""
        for name, codec in self.codecs.items():
            if name in typical and codec.unclipped and codec.undeclared.any():
                opened = copy.copy(codec)
                opened.open_undeclared_bounds()
                if opened.decode(typical[name])[:, codec.undeclared].any():
                    self.codecs[name] = opened

    def _use(self, chosen: dict[str, Codec]) -> None:
        self.codecs = chosen
        sources = {name: layout.key_of(self.parts[name].path, self.parts[name].frame) for name in chosen}
        renamed = {name: source for name, source in sources.items() if name not in (source, self.info_mask)}
        optional = {"info_mask": bool(self.info_mask), "renamed": renamed}
        described = {key: value for key, value in (self.spec.spaces | optional).items() if value or key not in optional}
        fields = {name: each.field for name, each in chosen.items()}
        self.spec = dataclasses.replace(self.spec, observations=fields, spaces=described)

    def _parts_of(self, path: layout.Path, leaf: spaces.Space) -> list[ObservationPart]:
        """Split a stack of images into its frames, unless `env.read_as` reads it as something else."""
        frames = codecs.stacked_frames(leaf) if self._choice(layout.key_of(path)) in (None, "image") else {}
        return [ObservationPart(path, frame, index) for index, frame in frames.items()] or [ObservationPart(path, leaf)]

    def _choice(self, name: str) -> Any:
        return next((choice for key, choice in self._choices.items() if _selects(key, name)), None)

    def _preferred_codec(self, name: str) -> Codec | None:
        """Return the codec that a new run uses for a part, or None if none can read it."""
        (path, space, frame), choice = self.parts[name], self._choice(name)
        if choice is None and path == self._mask_path:
            return codecs.mask_codec(space)
        codec = codecs.best_codec(space) if choice is None else codecs.chosen_codec(name, space, choice)
        if codec and codec.field.kind == "image":
            codec.mark("frame" if frame else "depth" if choice is None and codecs.is_depth(name, codec) else "")
        return codec

    def _encode(self, name: str, batch: Any, check_bounds: bool) -> np.ndarray:
        codec, (path, _, frame) = self.codecs[name], self.parts[name]
        values = layout.checked_part(batch, path, self._leaves[path], batched=True)[:, *frame]
        if values.dtype == np.uint8 and codec.low.max() == 0 and codec.high.min() == 255:
            return codec.encode(values)
        if check_bounds or not codec.unclipped:
            self._check_range(name, values)
        with np.errstate(over="ignore"):
            encoded = codec.encode(values)
        if not np.isfinite(encoded).all():
            raise NonFiniteError(f"Observation '{name}' holds a NaN, an infinity or a value too large for float32.")
        if encoded.dtype == np.float32 and values.dtype != np.float32 and name not in self._rounded:
            self._warn_of_rounding(name, values, encoded)
        return encoded

    def _check_range(self, name: str, values: np.ndarray) -> None:
        codec = self.codecs[name]
        if not np.isfinite(values).all():
            raise NonFiniteError(f"The environment gave a NaN or an infinity in observation '{name}'. Fix it there.")
        slack = 1e-4 * (1 + np.abs(values)) if np.issubdtype(values.dtype, np.floating) else 0
        outside = (values + slack < codec.low) | (values - slack > codec.high)
        if (outside & codec.undeclared).any() and codec.unclipped:
            logger.warning("Observation '%s' is not zero where its bounds are [0, 0]. Those bounds are ignored.", name)
            codec.open_undeclared_bounds()
            outside &= ~codec.undeclared
        if outside.any():
            where = tuple(np.argwhere(outside)[0])
            raise UserError(
                f"Observation '{name}' holds {values[where]:g}, outside its declared range "
                f"[{codec.low[where[1:]]:g}, {codec.high[where[1:]]:g}]. Widen the environment's observation_space, "
                "or clip the value."
            )

    def _warn_of_rounding(self, name: str, values: np.ndarray, encoded: np.ndarray) -> None:
        """Warn once if float32 changes a value by a whole unit, as it does to large counters, ids and times."""
        if np.abs(values.astype(np.float64)).max() <= (codecs.MAX_IMAGE_VALUE if encoded.ndim > 2 else LARGEST_EXACT):
            return
        restored = self.codecs[name].decode(encoded)
        if (changed := np.maximum(restored, values) - np.minimum(restored, values) >= 1).any():
            self._rounded.add(name)
            logger.warning(
                "Observation '%s' holds %s, which float32 rounds to %s. If the last digits matter, subtract an offset.",
                *(name, values[changed][0], restored[changed][0]),
            )


def _describe_role(field: Field) -> str:
    return ROLES[field.role or field.kind].format("×".join(map(str, field.axes)))


def _is_long_vector(field: Field) -> bool:
    return field.kind == "vector" and field.width > LONG_VECTOR and field.role in ("", "window")


def _selects(key: str, name: str) -> bool:
    return name == key or name.startswith(f"{key}.")
