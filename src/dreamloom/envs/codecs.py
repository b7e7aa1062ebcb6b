"""Converting the values of one Gymnasium space to a field and back, and choosing the codec of an observation."""

import copy
import dataclasses
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from dreamloom.core.errors import UserError, suggest
from dreamloom.core.spec import Field
from dreamloom.envs.layout import bounds, exact_bounds

MIN_IMAGE_SIDE = 16
MIN_AMBIGUOUS_IMAGE_SIDE = 32  # for a Box with open or uneven bounds, which may as well be a table of features
MAX_LINEAR_BOUND = 256
MAX_IMAGE_VALUE = 2**16  # An image's wider bounds count as open.
MAX_OBSERVED_CLASSES = 2**16
MAX_GRID_CLASSES = 32
MAX_ONE_HOT_WIDTH = 4096
CHOICES = {  # the values of `env.read_as`, and the space that each needs
    "vector": "a Box or a discrete space",
    "image": f"a Box of H×W, H×W×C or C×H×W, with H and W of at least {MIN_IMAGE_SIDE}",
    "codes": "a shape of H×W or H×W×C, and bounds within 0 and 255",
    "window": "two axes or more, of which the first is time",
    "discrete": f"integers with up to {MAX_OBSERVED_CLASSES:,} classes in all",
}


class Codec:
    """Converts batches of one array-valued space to its field and back."""

    field: Field
    summary = ""  # how values are stored, for the log
    _channels_first = False

    def __init__(self, space: Any) -> None:
        self.shape: tuple[int, ...] = space.shape
        self.dtype = space.dtype
        self.low, self.high = bounds(space)
        self.undeclared = (self.low == 0) & (self.high == 0)  # placeholder bounds, as of Meta-World's goals

    @property
    def unclipped(self) -> bool:
        """Whether an observation's field also holds values outside the space's bounds."""
        return self.field.kind == "vector" or self.field.fractional

    def encode(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def decode(self, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def mark(self, role: str, axes: tuple[int, ...] = ()) -> None:
        """Set the field's hints, which change no value."""
        self.field = dataclasses.replace(self.field, role=role, axes=axes)

    def open_undeclared_bounds(self) -> None:
        """Accept and decode any value in the entries whose bounds are [0, 0]."""
        self.low, self.high = np.where(self.undeclared, -np.inf, self.low), np.where(self.undeclared, np.inf, self.high)

    def for_space(self, space: Any) -> "Codec":
        """Return an action codec with this one's field and scale, which decodes to members of another space."""
        codec = copy.copy(self)
        codec.shape, codec.dtype = space.shape, space.dtype
        codec.low, codec.high = self.low.reshape(space.shape), self.high.reshape(space.shape)
        return codec

    def nearest_to_zero(self, count: int) -> np.ndarray:
        return self._project(np.zeros((count, *self.shape)))

    def _project(self, values: np.ndarray) -> np.ndarray:
        """Reshape, round and clip values to the nearest members of the space."""
        values = values.reshape(len(values), *self.shape)
        if self.dtype.kind != "f":
            values = np.rint(values)
        if self.dtype.kind in "iu":  # The largest 64-bit integer rounds up as a float, and would then overflow.
            limits = np.iinfo(self.dtype)
            values = np.clip(values, limits.min, np.nextafter(limits.max + 1.0, 0), dtype=np.float64)
        return np.clip(values, self.low, self.high).astype(self.dtype)

    def _channels_last(self, values: np.ndarray) -> np.ndarray:
        if len(self.shape) == 2:
            return values[..., None]
        return np.moveaxis(values, 1, -1) if self._channels_first else values

    def _own_order(self, values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values, -1, 1) if self._channels_first else values


class DiscreteCodec(Codec):
    """Counts classes from each entry's lower bound, in integer arithmetic so that large values stay exact."""

    summary = "exact, as one-hot codes"

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        self._first, last = (np.asarray(bound).astype(np.int64).ravel() for bound in exact_bounds(space))
        classes = last - self._first + 1
        self._last_class = classes - 1
        self.field = Field("discrete", (len(classes),), tuple(classes.tolist()))

    def encode(self, values: np.ndarray) -> np.ndarray:
        whole = np.floor(values) if values.dtype.kind == "f" else values
        return whole.astype(np.int64).reshape(len(values), -1) - self._first

    def decode(self, values: np.ndarray) -> np.ndarray:
        classes = np.rint(values).clip(0, self._last_class).astype(np.int64)
        return (classes + self._first).astype(self.dtype).reshape(len(values), *self.shape)


class VectorCodec(Codec):
    """Keeps the environment's units. The autoencoder standardises them. A `window` has time as its first axis."""

    summary = "float32, in its own units"

    def __init__(self, space: Any, window: bool = False) -> None:
        super().__init__(space)
        self.field = Field("vector", (math.prod(self.shape),))
        if window:
            self.mark("window", (self.shape[0], math.prod(self.shape[1:])))

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32).reshape(len(values), -1)

    def decode(self, values: np.ndarray) -> np.ndarray:
        return self._project(values)


class CodesCodec(VectorCodec):
    """A vector that holds a grid of category codes, with channels last. A square grid may come with them first."""

    summary = "exact"

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        self._channels_first = len(self.shape) == 3 and self.shape[0] < self.shape[1] == self.shape[2]
        self.mark("codes", self._channels_last(self.low[None]).shape[1:])

    def encode(self, values: np.ndarray) -> np.ndarray:
        return super().encode(self._channels_last(values))

    def decode(self, values: np.ndarray) -> np.ndarray:
        return self._project(self._own_order(values.reshape(len(values), *self.field.axes)))


class ImageCodec(Codec):
    """Maps the space's bounds to the levels 0 and 255 of a uint8 image, with channels last."""

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        self._channels_first = len(self.shape) == 3 and self.shape[0] < self.shape[2]
        self.field = Field("image", self._channels_last(self.low[None]).shape[1:])
        low, high = float(self.low.min()), float(self.high.max())
        self._zero: Any = low
        self._unit: Any = (high - low) / 255 or 1.0
        precision = "exact" if _fits_a_byte(space) else f"rounded to steps of {self._unit:.3g}"
        self.summary = f"{precision}, with [{low:g}, {high:g}] as 8-bit levels"

    def encode(self, values: np.ndarray) -> np.ndarray:
        if (values.dtype, self._zero, self._unit) != (np.uint8, 0, 1):
            values = np.rint((values - self._zero) / self._unit).clip(0, 255)
        return self._channels_last(values).astype(np.uint8, order="C")

    def decode(self, values: np.ndarray) -> np.ndarray:
        if (values.dtype, self.dtype, self._unit) == (np.uint8, np.uint8, 1) and (self.high - self.low).min() == 255:
            return self._own_order(values).copy().reshape(len(values), *self.shape)
        return self._project(self._own_order(values) * self._unit + self._zero)


class FractionalImageCodec(ImageCodec):
    """Maps each channel's bounds to 0 and 255 as float32, without rounding or clipping.

    A channel with a bound beyond ±256 goes through symlog (Hafner et al. 2023) first, so that values far below the
    bound, such as depths near 1 m with a far plane at 1000 m, keep their contrast.
    """

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        self.field = dataclasses.replace(self.field, fractional=True)
        low = self._channels_last(self.low[None]).min((0, 1, 2))
        high = self._channels_last(self.high[None]).max((0, 1, 2))
        is_open = ~((low >= -MAX_IMAGE_VALUE) & (low < high) & (high <= MAX_IMAGE_VALUE))
        low = np.where(is_open, np.where((low >= 0) & (high > 0), 0, -MAX_IMAGE_VALUE), low)
        high = np.where(is_open, MAX_IMAGE_VALUE, high)
        if self.dtype.kind in "iu":
            low, high = low.clip(min=np.iinfo(self.dtype).min), high.clip(max=np.iinfo(self.dtype).max)
        self._logarithmic = np.maximum(-low, high) > MAX_LINEAR_BOUND
        self._zero = self._compress(low)
        self._unit = (self._compress(high) - self._zero) / 255
        ranges = (
            f"{'symlog of ' * symlog}[{start:g}, {end:g}]"
            for symlog, start, end in zip(self._logarithmic.tolist(), low, high, strict=True)
        )
        self.summary = f"float32, with {' and '.join(dict.fromkeys(ranges))} as levels 0 to 255"

    def encode(self, values: np.ndarray) -> np.ndarray:
        compressed = self._compress(self._channels_last(values).astype(np.float64))
        return ((compressed - self._zero) / self._unit).astype(np.float32, order="C")

    def decode(self, values: np.ndarray) -> np.ndarray:
        compressed = values * self._unit + self._zero
        logarithmic = compressed[..., self._logarithmic]
        largest = np.log(np.finfo(np.float32).max / 2)
        compressed[..., self._logarithmic] = np.sign(logarithmic) * np.expm1(np.abs(logarithmic).clip(max=largest))
        return self._project(self._own_order(compressed))

    def _compress(self, values: np.ndarray) -> np.ndarray:
        if not self._logarithmic.any():
            return values
        return np.where(self._logarithmic, np.sign(values) * np.log1p(np.abs(values)), values)


DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def is_small_grid(space: spaces.Box) -> bool:
    classes = space.high.astype(np.float64) - space.low + 1
    integer = not np.issubdtype(space.dtype, np.floating)
    return bool(integer and classes.max(initial=0) <= MAX_GRID_CLASSES and classes.sum() <= MAX_ONE_HOT_WIDTH)


def _fits_a_byte(space: spaces.Box) -> bool:
    low, high = float(space.low.min()), float(space.high.max())
    return space.dtype.kind != "f" and high - low <= 255 and max(-low, high) <= MAX_IMAGE_VALUE


def _has_image_shape(shape: tuple[int, ...], min_side: int = MIN_IMAGE_SIDE) -> bool:
    """Whether the shape is H×W, H×W×C or C×H×W, with C smaller than H and W."""
    if len(shape) != 3:
        return len(shape) == 2 and min(shape) >= min_side
    channels, *sides = shape if shape[0] < shape[2] else shape[::-1]
    return min(sides) >= min_side and channels < min(sides)


def _is_image(space: spaces.Box) -> bool:
    if not _has_image_shape(space.shape):
        return False
    channels = 1 if len(space.shape) == 2 else min(space.shape)
    even = all(len(np.unique(bound)) <= channels and np.abs(bound).max() <= MAX_IMAGE_VALUE for bound in bounds(space))
    return even or _fits_a_byte(space) or _has_image_shape(space.shape, MIN_AMBIGUOUS_IMAGE_SIDE)


def _is_declared(space: spaces.Box) -> bool:
    """Whether no entry has the placeholder bounds [0, 0], under which it may hold any value."""
    return not ((space.low == 0) & (space.high == 0)).any()


def _holds_codes(space: Any) -> bool:
    low, high = bounds(space)
    return len(space.shape) in (2, 3) and low.min() >= 0 and 0 < high.max() <= 255


def best_codec(space: spaces.Space) -> Codec | None:
    """Return the codec for an observation, or None for an unsupported space. Observed values play no part."""
    if isinstance(space, DISCRETE_SPACES):
        return codec_for(space, "discrete") or VectorCodec(space)
    if not isinstance(space, spaces.Box) or 0 in space.shape:
        return None
    exact = space.dtype.kind != "f" and _is_declared(space)
    if exact and is_small_grid(space):
        return DiscreteCodec(space)
    if _is_image(space):
        return codec_for(space, "image")
    if exact and _holds_codes(space):
        return CodesCodec(space)
    return VectorCodec(space, window=len(space.shape) == 2 and space.shape[0] > 1)


def codec_for(space: Any, choice: str) -> Codec | None:
    """Return the codec for one of the keys of `CHOICES`, or None if the space does not meet its condition."""
    if not isinstance(space, (spaces.Box, *DISCRETE_SPACES)) or 0 in (shape := np.shape(bounds(space)[0])):
        return None
    low, high = bounds(space)
    if choice == "image" and isinstance(space, spaces.Box) and _has_image_shape(shape):
        return ImageCodec(space) if _fits_a_byte(space) and _is_declared(space) else FractionalImageCodec(space)
    if choice == "codes" and _holds_codes(space):
        return CodesCodec(space)
    if choice == "window" and len(shape) > 1:
        return VectorCodec(space, window=True)
    if choice == "discrete" and np.dtype(space.dtype).kind != "f" and (high - low + 1).sum() <= MAX_OBSERVED_CLASSES:
        return DiscreteCodec(space)
    return VectorCodec(space) if choice == "vector" else None


def stacked_frames(space: spaces.Space) -> dict[tuple[int, ...], spaces.Box]:
    """Return each frame's index and space if `space` is a stack of images, such as [T, H, W, C] or [T, C, H, W]."""
    if not isinstance(space, spaces.Box) or len(space.shape) < 4 or not _has_image_shape(space.shape[-3:]):
        return {}
    frames: dict[tuple[int, ...], spaces.Box] = {
        index: spaces.Box(space.low[index], space.high[index], dtype=space.dtype.type)
        for index in np.ndindex(space.shape[:-3])
    }
    return frames if all(map(_is_image, frames.values())) else {}


def chosen_codec(name: str, space: spaces.Space, choice: object) -> Codec:
    """Return the codec that `env.read_as` asks for."""
    if not isinstance(choice, str) or choice not in CHOICES:
        advice = suggest(str(choice), CHOICES)
        raise UserError(f"env.read_as.{name} must be one of {', '.join(CHOICES)}, but is {choice!r}.{advice}")
    if codec := codec_for(space, choice):
        return codec
    possible = [each for each in CHOICES if codec_for(space, each)]
    advice = f"can be read as {' or '.join(possible)}" if possible else "cannot be read at all"
    raise UserError(f"env.read_as.{name}={choice} needs {CHOICES[choice]}. This {type(space).__name__} {advice}.")


def mask_codec(space: spaces.Space) -> Codec:
    """Return a codec whose field holds the mask's own zeros and ones."""
    codec = best_codec(space)
    if not codec or not codec.field.classes or codec.low.any():
        codec = VectorCodec(space)
    codec.mark("mask")
    return codec


def stored_codec(space: spaces.Space, stored: Field) -> Codec | None:
    """Return the codec that gives a stored field, which may be an encoding that new runs no longer choose."""
    image = FractionalImageCodec if stored.fractional else ImageCodec
    kinds = {"image": image, "discrete": DiscreteCodec, "vector": CodesCodec if stored.role == "codes" else VectorCodec}
    choice = "codes" if stored.role == "codes" else stored.kind
    if not (isinstance(space, DISCRETE_SPACES) and choice == "discrete") and not codec_for(space, choice):
        return None
    codec = kinds[stored.kind](space)
    codec.mark(stored.role, stored.axes)
    return codec if codec.field == stored else None


def is_depth(name: str, codec: Codec) -> bool:
    """Whether an image has one channel, and either the name or the bounds of distances and not of brightness."""
    if codec.field.kind != "image" or codec.field.shape[2] != 1:
        return False
    distances = codec.field.fractional and codec.low.min() >= 0 and codec.high.max() > 1 and codec.high.max() != 255
    return bool(distances) or "depth" in name.lower()
