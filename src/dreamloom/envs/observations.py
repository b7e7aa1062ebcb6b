"""Reading a caller's own observations, whose names, frame sizes and layouts may differ from a run's fields."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.core.spec import Spec
from dreamloom.envs import layout
from dreamloom.envs.codecs import MIN_IMAGE_SIDE
from dreamloom.envs.spaces import Spaces

# The words of a name that do not say which camera or which state it is. gym-pusht and gym-aloha use `agent_pos`.
GENERIC = re.compile(r"obs|observations?|images?|img|pixels|rgb|frames?|cam|cameras?|states?|agent_pos")


class ObservationReader:
    """Converts observations to members of `spaces.observation_space`.

    Values may be arrays or tensors. A state that the import joined may come in its parts, under their own names.
    A uint8 camera may have any size at its aspect ratio, channels first or last, and floats from 0 to 1 or to 255.
    """

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self._fields = {spaces.parts[name].path: name for name in spaces.codecs if name != spaces.info_mask}
        self._leaves = dict(layout.leaves(spaces.observation_space))
        self._above_one: set[str] = set()  # the cameras whose floats run to 255, even if a later frame is dark

    def fields(self, observation: Any, axes: int = 0, masks: np.ndarray | None = None) -> dict[str, Tensor]:
        """Return the fields [B, ...] of observations with `axes` leading axes, which are flattened into B."""
        encoded = self.spaces.encode(self(observation, axes), masks=masks)
        return {key: torch.from_numpy(value) for key, value in encoded.items()}

    def __call__(self, observation: Any, axes: int = 0) -> Any:
        """Return a batch, nested as a vector environment's is."""
        given = _Given(observation, axes, {layout.key_of(path) for path in self._leaves}, len(self._fields) == 1)
        found = {path: self._read(path, given) for path in self._fields}
        if len(sizes := {len(each) for each in found.values()}) > 1:
            raise UserError(f"The parts of the observations differ in number: {', '.join(map(str, sorted(sizes)))}.")
        return layout.assemble(self.spaces.observation_space, lambda path, _: found.get(path))

    def is_camera(self, key: str) -> bool:
        """Whether a field is a uint8 camera that runs from black to white."""
        space = self.spaces.codecs[key]
        return key in self.spaces.spec.cameras and space.dtype == np.uint8 and space.high.min() == 255

    def _read(self, path: layout.Path, given: "_Given") -> np.ndarray:
        key, name, spec = self._fields[path], layout.key_of(path), self.spaces.spec
        shape, parts = self._leaves[path].shape or (), state_parts(spec, key)
        if key in spec.cameras:
            values = given.take(name, None, len(spec.cameras) == 1)
            if self.is_camera(key):
                values = self._levels(name, values) if values.dtype.kind == "f" else values
                values = values if len(shape) > 3 else self._fitted(key, name, values)
            return values
        lone = len(self._fields) - len(spec.cameras) == 1
        is_whole = given.named(name) or (len(parts) > 1 and not any(map(given.named, parts)) and given.has_lone(shape))
        if not parts or (is_whole and not all(map(given.named, parts))):
            parts = {name: math.prod(shape)}
        taken = [given.take(part, width, lone and len(parts) == 1) for part, width in parts.items()]
        for (part, width), values in zip(parts.items(), taken, strict=True):
            if values[0].size != width:
                raise UserError(f"Observation '{part}' has {values[0].size} values, where the run has {width}.")
        return taken[0] if len(shape) > 1 else np.hstack([each.reshape(len(each), -1) for each in taken])

    def _levels(self, name: str, frames: np.ndarray) -> np.ndarray:
        low, high = frames.min(), frames.max()
        if not -1e-3 < low <= high < 255.5:
            raise UserError(f"The frame '{name}' holds {low:g} to {high:g}. Give uint8, or floats from 0 to 1.")
        if high > 1.002:
            self._above_one.add(name)
        return np.rint(frames if name in self._above_one else frames * np.float32(255)).astype(np.uint8)

    def _fitted(self, key: str, name: str, frames: np.ndarray) -> np.ndarray:
        """Return frames in the size and the layout of the camera's space."""
        codec, shape = self.spaces.codecs[key], frames.shape[1:]
        if shape == codec.shape:
            return frames
        height, width, channels = codec.field.shape
        frames = (
            frames[:, 0] if frames.ndim == 5 and shape[0] == 1 else frames[..., None] if frames.ndim == 3 else frames
        )
        if frames.ndim == 4 and frames.shape[1] == channels != frames.shape[3]:
            frames = np.moveaxis(frames, 1, 3)
        if frames.ndim != 4 or frames.shape[3] != channels or not frames.size or frames.max() > 255 or frames.min() < 0:
            raise UserError(f"The frame '{name}' has shape {shape}. Give one of 8 bits with {channels} channel(s).")
        scale = max(height, width) / max(size := frames.shape[1:3])
        if np.abs(np.maximum(np.multiply(size, scale), MIN_IMAGE_SIDE) - (height, width)).max() > 1:
            raise UserError(
                f"The frame '{name}' is {size[0]}×{size[1]}, which has another aspect ratio than the run's "
                f"{height}×{width}. Crop it as the training data was cropped."
            )
        if size != (height, width):
            frames = resized(torch.from_numpy(np.array(frames, np.uint8)), height, width).numpy()
        return frames if frames.shape[1:] == codec.shape else codec.decode(frames)


class _Given:
    """The arrays of observations by dotted name, each with one leading axis."""

    def __init__(self, observation: Any, axes: int, declared: set[str], has_one_field: bool) -> None:
        is_tuple = any(name.partition(".")[0] == "0" for name in declared)
        self._values, self._axes = dict(named_values(observation, is_tuple)), axes
        self._declared, self._has_one_field = declared, has_one_field

    def named(self, name: str) -> str | None:
        """Return the given name that is `name`, or else the only one that differs from it by generic words."""
        if name in self._values:
            return name
        words = _words(name)
        alike = [each for each in self._values.keys() - self._declared if words and _words(each) == words]
        return alike[0] if len(alike) == 1 else None

    def has_lone(self, shape: tuple[int, ...]) -> bool:
        """Whether a value without a name of its own has this shape."""
        return any(not _words(name) and np.shape(value)[self._axes :] == shape for name, value in self._values.items())

    def take(self, name: str, size: int | None, lone: bool) -> np.ndarray:
        """Return the camera `name`, or the vector of `size` values.

        If it is the run's `lone` one, the only given value of that kind stands for it, unless both have other names.
        """
        if found := self.named(name):
            return self._array(found)
        others = [each for each, value in self._values.items() if each not in self._declared and _is_numeric(value)]
        kinds = {each: self._array(each)[0] for each in others}
        fitting = [each for each, x in kinds.items() if (x.size == size if size else sum(n > 4 for n in x.shape) > 1)]
        chosen = others if self._has_one_field and len(others) == 1 else fitting * lone
        if len(chosen) == 1 and not (_words(name) and _words(chosen[0])):
            return self._array(chosen[0])
        kind = f"{size} value(s)" if size else "a camera"
        has = ", ".join(f"'{each}'" for each in self._values)
        raise UserError(f"The observation lacks '{name}' ({kind}). It has {has or 'nothing'}. Rename or add it.")

    def _array(self, name: str) -> np.ndarray:
        if not _is_numeric(self._values[name]):
            raise UserError(f"Observation '{name}' is a {type(self._values[name]).__name__}. Give an array of numbers.")
        values = layout.as_array(self._values[name])
        if values.ndim < self._axes or not math.prod(values.shape[: self._axes]):
            raise UserError(f"Observation '{name}' has shape {values.shape}, and needs {self._axes} leading axes.")
        return values.reshape(-1, *values.shape[self._axes :]) if self._axes else values[None]


def named_values(value: Any, is_tuple: bool = False, path: layout.Path = ()) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts and tuples under their dotted names."""
    nests = isinstance(value, tuple | list) and (is_tuple or (isinstance(value, tuple) and len(value) > 0))
    if isinstance(value, Mapping) or nests:
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_values(child, False, (*path, key))
    if not isinstance(value, Mapping) and not is_tuple and not (nests and not _is_numeric(value)):
        yield layout.key_of(path), value  # A tuple of numbers may be one vector.


def state_parts(spec: Spec, key: str) -> dict[str, int]:
    """Return the names and widths of the columns that an import joined into a field, in the data's order."""
    names = spec.spaces.get("observation_names", {}).get(key)
    entries = spec.reordered({key: np.array(names)}, back=True)[key].tolist() if names else []
    stems = [re.sub(r" \d+$", "", each) for each in entries]
    numbered = {stem for stem, count in Counter(stems).items() if count > 1 and f"{stem} 0" in entries}
    return dict(Counter(stem if stem in numbered else each for stem, each in zip(stems, entries, strict=True)))


def in_parts(batch: Any, spec: Spec) -> dict[str, Any]:
    """Return a batch of decoded observations by dotted name. A joined state comes whole, and also in its parts."""
    values = dict(named_values(batch, isinstance(batch, tuple)))
    for key in values.keys() & spec.observations.keys():
        if len(parts := state_parts(spec, key)) > 1:
            values |= zip(parts, np.split(values[key], np.cumsum([*parts.values()])[:-1], 1), strict=True)
        elif parts:
            values[next(iter(parts))] = values.pop(key)
    return values


def resized(frames: Tensor, height: int, width: int) -> Tensor:
    """Resize frames [B, H, W, C] to uint8 by averaging over areas, as the import does. ONNX keeps H and W free."""
    for size in (height, width):
        count = frames.shape[1]
        edges = torch.arange(size + 1) * count / size
        rows = edges[:-1, None].long() + torch.arange(count // size + 2)  # all that each new row may overlap
        overlaps = (edges[1:, None].minimum(rows + 1.0) - edges[:-1, None].maximum(rows.float())).clamp(min=0)
        nearby = frames.flatten(2).index_select(1, rows.clamp(max=count - 1).flatten()).unflatten(1, (size, -1))
        mixed = (overlaps / overlaps.sum(1, keepdim=True))[:, None] @ nearby.float()
        frames = mixed[:, :, 0].unflatten(2, (-1, frames.shape[3])).transpose(1, 2)
    return frames.round().to(torch.uint8)


def _is_numeric(value: Any) -> bool:
    try:
        return isinstance(value, Tensor) or np.asarray(value).dtype.kind in "biuf"
    except ValueError:  # It is ragged.
        return False


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[./]", name.lower()) if not GENERIC.fullmatch(word)]
