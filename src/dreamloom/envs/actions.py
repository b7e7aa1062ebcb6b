"""The codecs of action spaces"""

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from dreamloom.core.errors import UserError
from dreamloom.core.spec import Field, Spec
from dreamloom.envs import layout
from dreamloom.envs.codecs import DISCRETE_SPACES, Codec, DiscreteCodec, is_small_grid

UNBOUNDED = 1e30  # Some environments use ±3.4e38 in place of infinity.


class BoxActionCodec(Codec):
    """Maps [-1, 1] onto each component's range: linearly where it is finite, else through atanh."""

    _EDGE = 1 - 1e-6

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        self.field = Field("vector", (math.prod(self.shape),))
        low, high = self.low.ravel(), self.high.ravel()
        has_low, has_high = np.abs(low) < UNBOUNDED, np.abs(high) < UNBOUNDED
        self._low, self._high = np.where(has_low, low, 0), np.where(has_high, high, 0)
        self._cases = [has_low & has_high, has_low, has_high]

    def encode(self, values: np.ndarray) -> np.ndarray:
        return self.from_units(values.reshape(len(values), len(self._low)).astype(np.float64)).astype(np.float32)

    def from_units(self, x: Any) -> Any:
        """Invert `in_units`. Also takes tensors, and keeps their gradient."""
        xp = _library_of(x)
        ends = self._low, self._high, self.low.ravel(), self.high.ravel()
        low, high, lowest, highest = (xp.asarray(end, dtype=x.dtype, device=x.device) for end in ends)
        x, span = x.clip(lowest, highest), high - low
        ranged = [2 * (x - low) / xp.where(span > 0, span, 1) - 1, 2 * xp.tanh(x - low) - 1, 1 - 2 * xp.tanh(high - x)]
        result = xp.tanh(x)
        for case, value in zip(self._cases[::-1], ranged[::-1], strict=True):
            result = xp.where(xp.asarray(case, device=x.device), value, result)
        return result

    def decode(self, values: np.ndarray) -> np.ndarray:
        return self._project(self.in_units(values.astype(np.float64)))

    def for_space(self, space: Any) -> Codec:
        """Keep the scale, and take the space's bounds. These may lie outside [-1, 1] on that scale."""
        codec = copy.copy(self)
        Codec.__init__(codec, space)
        ends = np.stack([codec.low.ravel(), codec.high.ravel()])
        with np.errstate(all="ignore"):
            limits = np.where(np.abs(ends) < UNBOUNDED, codec.encode(ends), [[-1], [1]])
        codec.field = dataclasses.replace(self.field, limits=tuple(map(tuple, limits.tolist())))
        return codec

    def in_units(self, u: Any) -> Any:
        """Map actions to the environment's units. Also takes tensors, for exported policies."""
        xp = _library_of(u)
        ends = self._low, self._high, self.low.ravel(), self.high.ravel()
        low, high, lowest, highest = (xp.asarray(end, dtype=u.dtype) for end in ends)

        def atanh(x: Any) -> Any:
            return xp.arctanh(x.clip(-self._EDGE, self._EDGE))

        result = atanh(u)
        ranged = [low + (u + 1) / 2 * (high - low), low + atanh((u + 1) / 2), high - atanh((1 - u) / 2)]
        for case, value in zip(self._cases[::-1], ranged[::-1], strict=True):
            result = xp.where(xp.asarray(case), value, result)
        return xp.minimum(xp.maximum(result, lowest), highest)


class CompositeActionCodec(Codec):
    """Concatenates the parts of a Dict or a Tuple. A batch of actions is an object array, with one in each row.

    If all parts are discrete, so is the field. Otherwise it is a vector, in which a discrete entry of n classes takes
    n scores, and the largest one wins. `low`, `high`, `names` and `is_score` describe each entry of the field.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.parts = {path: action_codec(leaf) for path, leaf in layout.leaves(space)}
        self._mixed = not all(part.field.classes for part in self.parts.values())
        entries = [self._entries(layout.key_of(path), part) for path, part in self.parts.items()]
        self._ends = np.cumsum([0, *map(len, entries)]).tolist()
        names, low, high, is_score = zip(*(entry for part in entries for entry in part), strict=True)
        self.names, self.low, self.high, self.is_score = list(names), np.array(low), np.array(high), np.array(is_score)
        self.shape = (len(names),)
        classes = tuple(count for part in self.parts.values() for count in part.field.classes)
        self.field = Field("vector", self.shape) if self._mixed else Field("discrete", self.shape, classes)

    def encode(self, values: Any) -> np.ndarray:
        return self.join([np.array([layout.pick(action, path) for action in values]) for path in self.parts])

    def decode(self, values: np.ndarray) -> np.ndarray:
        return self._rows({path: self.parts[path].decode(each) for path, each in self.split(values).items()})

    def nearest_to_zero(self, count: int) -> np.ndarray:
        return self._rows({path: part.nearest_to_zero(count) for path, part in self.parts.items()})

    def for_space(self, space: Any) -> Codec:
        codec = copy.copy(self)
        codec.parts = {path: part.for_space(layout.pick(space, path)) for path, part in self.parts.items()}
        return codec

    def join(self, batches: Sequence[np.ndarray]) -> np.ndarray:
        """Encode one batch for each part, in the environment's units."""
        columns = []
        for part, batch in zip(self.parts.values(), batches, strict=True):
            values = part.encode(batch)
            if self._mixed and part.field.classes:
                chosen = [values[:, [entry]] == np.arange(count) for entry, count in enumerate(part.field.classes)]
                values = 2 * np.concatenate(chosen, 1).astype(np.float32) - 1
            columns.append(values)
        return np.concatenate(columns, 1)

    def split(self, values: Any) -> dict[layout.Path, Any]:
        """Return the values of each part's own field. Also takes tensors, for exported policies."""
        split = {}
        for (path, part), start, end in zip(self.parts.items(), self._ends, self._ends[1:], strict=False):
            split[path] = values[:, start:end]
            if self._mixed and part.field.classes:
                ends = np.cumsum([start, *part.field.classes]).tolist()
                chosen = [values[:, first:last].argmax(1) for first, last in itertools.pairwise(ends)]
                split[path] = _library_of(values).stack(chosen, 1)
        return split

    def _rows(self, batches: dict[layout.Path, np.ndarray]) -> np.ndarray:
        def action(row: int) -> Any:
            return layout.assemble(self.space, lambda path, _: batches[path][row])

        return np.fromiter(map(action, range(len(next(iter(batches.values()))))), object)

    def _entries(self, key: str, part: Codec) -> list[tuple[str, float, float, bool]]:
        entries = []
        for index, (low, high) in enumerate(zip(part.low.flat, part.high.flat, strict=True)):
            name = key if part.low.size == 1 else f"{key} {index}"
            if self._mixed and part.field.classes:
                entries += [(f"{name}={value}", -1.0, 1.0, True) for value in range(int(low), int(high) + 1)]
            else:
                entries.append((name, low, high, False))
        return entries


def action_codec(space: spaces.Space) -> Codec:
    if isinstance(space, DISCRETE_SPACES) or (isinstance(space, spaces.Box) and is_small_grid(space)):
        return DiscreteCodec(space)
    if isinstance(space, spaces.Box):
        return BoxActionCodec(space)
    if isinstance(space, spaces.Dict | spaces.Tuple) and any(leaf.shape != (0,) for _, leaf in layout.leaves(space)):
        return CompositeActionCodec(space)
    raise UserError(
        f"The action space {space} is not supported. Wrap the environment, for example in "
        "gymnasium.wrappers.TransformAction, so that it takes Box, Discrete, MultiDiscrete or MultiBinary actions, "
        "alone or in a Dict or Tuple."
    )


def stored_action_codec(spec: Spec) -> Codec:
    """Return the codec that gives a spec's actions in the data's units."""
    codec, limits = action_codec(layout.rebuild(spec.spaces["action"])), spec.spaces.get("action_limits")
    return codec.for_space(layout.rebuild(limits)) if limits else codec


def action_misfit(giver: Codec, taker: Codec, order: Any = slice(None)) -> str | None:
    """Return why the actions of `giver`, with their entries in `order`, cannot be converted for `taker`, or None."""
    given, taken = action_parts(giver), action_parts(taker)
    if given.keys() != taken.keys():
        return f"the action has the parts {list(map(layout.key_of, given))}, against {list(map(layout.key_of, taken))}"
    for path, own in given.items():
        other, name = taken[path], f"the action {layout.key_of(path) if path else ''}".strip()
        if own.low.size != other.low.size or (other.field.classes and not own.field.classes):
            return f"{name} is {own.field.describe()}, against {other.field.describe()}"
        low, high = own.low.ravel()[order], own.high.ravel()[order]
        if other.field.classes and ((low < other.low.ravel()) | (high > other.high.ravel())).any():
            return f"{name} runs from {low} to {high}, against {other.low.ravel()} to {other.high.ravel()}"
    return None


def action_parts(codec: Codec) -> dict[layout.Path, Codec]:
    """Return the codec of each part of the action. A plain action is its own only part, at the empty path."""
    return codec.parts if isinstance(codec, CompositeActionCodec) else {(): codec}


def _library_of(values: Any) -> Any:
    """Return NumPy for an array and torch for a tensor. Reading recordings does not import torch."""
    if isinstance(values, np.ndarray):
        return np
    import torch

    return torch
