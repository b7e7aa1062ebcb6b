"""Choosing the codec of an action space, and joining the parts of a Dict or a Tuple into one field."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from dreamloom.core.errors import UserError
from dreamloom.core.spec import Field
from dreamloom.envs import layout
from dreamloom.envs.codecs import DISCRETE_SPACES, BoxActionCodec, Codec, DiscreteCodec, is_small_grid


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
                split[path] = (np if isinstance(values, np.ndarray) else torch).stack(chosen, 1)
        return split

    def batched(self, actions: np.ndarray) -> Any:
        """Convert decoded actions to the nested arrays that a vector environment takes."""
        return layout.assemble(self.space, lambda path, _: np.array([layout.pick(each, path) for each in actions]))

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


def action_parts(codec: Codec) -> dict[layout.Path, Codec]:
    """Return the codec of each part of the action. A plain action is its own only part, at the empty path."""
    return codec.parts if isinstance(codec, CompositeActionCodec) else {(): codec}
