"""Batching samples whose keys, cameras, sizes and types differ."""

import functools
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from dreamloom.core.errors import UserError

logger = logging.getLogger(__name__)

MAX_DEPTH = 32
MISSING = "is missing from some samples, so the batch has None"
KeyPath = tuple[Any, ...]

_reported: set[tuple[str, str]] = set()


def collate(
    samples: Sequence[Any],
    *,
    impute_missing_keys: bool = True,
    pad_tensors: bool = True,
    norm_str_lists: bool = True,
    ragged_as_list: bool = False,
    strict: bool = False,
    quiet: bool = False,
    return_masks: bool = False,
) -> Any:
    """Batch nested dicts, as any DataLoader's `collate_fn`. docs/collate.md has the rules.

    With `return_masks`, returns the batch and a tree of the same form that is false where a value is padding.
    """
    if not len(samples):
        raise UserError("collate needs at least one sample.")
    collator = _Collator(impute_missing_keys, pad_tensors, norm_str_lists, ragged_as_list, strict, quiet, return_masks)
    result = collator.batch(list(samples), ())
    return result if return_masks else result[0]


@dataclass
class _Collator:
    impute: bool
    pad: bool
    normalise_strings: bool
    ragged_as_list: bool
    strict: bool
    quiet: bool
    masks: bool

    def batch(self, values: list[Any], path: KeyPath, zero_fills: Callable[[], bool] = bool) -> tuple[Any, Any]:
        """Return the batched values and their mask. If `zero_fills()`, absent and smaller arrays are zero-padded."""
        kinds = set(map(type, values))
        if kinds != {Tensor} and any(issubclass(kind, Mapping) for kind in kinds):
            return self._dicts(values, kinds, path)
        if len(kinds) == 1 and (stacked := _stack_regular(values)) is not None:
            return stacked, stacked.new_ones((), dtype=torch.bool).expand(stacked.shape) if self.masks else None
        if NoneType in kinds and not (len(kinds) > 1 and zero_fills()):
            if len(kinds) > 1:
                self._report(path, MISSING, values)
            return None, None
        if kinds != {str} and all(value is None or _is_numeric(value) for value in values):
            try:
                return self._stack_irregular(values, path, zero_fills)
            except (RuntimeError, TypeError, ValueError) as error:
                problem = f"cannot be batched ({str(error).splitlines()[0]})"
                if self.ragged_as_list:
                    self._report(path, f"stays a list, since it {problem}", values)
                    return values, self._list_mask(values)
                if self.strict:
                    raise UserError(f"{_name(path)} {problem}. It has {_describe(values)}.") from error
                self._report(path, problem, values, logging.ERROR)
                return None, None
        some_strings = {issubclass(kind, str) for kind in kinds} == {True, False}
        if self.normalise_strings and some_strings and all(map(_is_text, values)):
            self._report(path, "has lists of strings, so single strings become lists", values)
            values = [[value] if isinstance(value, str) else list(value) for value in values]
        return values, self._list_mask(values)

    def _list_mask(self, values: list[Any]) -> Tensor | None:
        return torch.tensor([value is not None for value in values]) if self.masks else None

    def _dicts(self, values: list[Any], kinds: set[type], path: KeyPath) -> tuple[Any, Any]:
        if len(path) > MAX_DEPTH:
            raise UserError(f"A sample is nested more than {MAX_DEPTH} deep at {_name(path[:3])}, or holds itself.")
        dicts = values if len(kinds) == 1 else [value for value in values if isinstance(value, Mapping)]
        columns = _regular_columns(values) if kinds == {dict} else None
        keys = sorted(columns or set().union(*dicts), key=_order) if self.impute else list(dicts[0])
        others = [value for value in values if not isinstance(value, Mapping)] if len(kinds) > 1 else []

        @functools.cache  # Only an irregular batch needs it.
        def zero_fills() -> bool:
            return bool(path) and _are_images([*others, *(value for each in dicts for value in each.values())])

        if NoneType in kinds and not zero_fills():
            self._report(path, MISSING, values)
            return None, None
        if any(value is not None for value in others):
            self._report(path, "is a dict in some samples only, so each other value stands for all its keys", values)
        if others:
            values = [value if isinstance(value, Mapping) else dict.fromkeys(keys, value) for value in values]
        batch, masks = {}, {}
        for key in keys:
            column = columns[key] if columns else [value.get(key) for value in values]
            batch[key], masks[key] = self.batch(column, (*path, key), zero_fills)
        return batch, masks

    def _stack_irregular(self, values: list[Any], path: KeyPath, zero_fills: Callable[[], bool]) -> tuple[Any, Any]:
        tensors = {row: _as_tensor(value) for row, value in enumerate(values) if value is not None}
        shapes = {tensor.shape for tensor in tensors.values()}
        if len(shapes) > 1 and not (zero_fills() and self.pad and len(set(map(len, shapes))) == 1):
            raise ValueError("its shapes differ")
        if len(shapes) > 1:
            self._report(path, "has several sizes, so the smaller are padded with zeros", values)
        if len(tensors) < len(values):
            self._report(path, "is missing from some samples, which get zeros", values)
        dtype = functools.reduce(torch.promote_types, sorted({tensor.dtype for tensor in tensors.values()}, key=str))
        shape = (len(values), *map(max, zip(*shapes, strict=True)))
        stacked = next(iter(tensors.values())).new_zeros(shape, dtype=dtype)
        mask = torch.zeros_like(stacked, dtype=torch.bool) if self.masks else None
        for row, tensor in tensors.items():
            region: Any = (row, *map(slice, tensor.shape))
            stacked[region] = tensor
            if mask is not None:
                mask[region] = True
        return stacked, mask

    def _report(self, path: KeyPath, problem: str, values: list[Any], level: int = logging.WARNING) -> None:
        """Log a problem, once in each process for each path and kind of problem."""
        entry = (_name(path), problem.partition("(")[0])
        if entry not in _reported and not (self.quiet and level < logging.ERROR):
            _reported.add(entry)
            logger.log(level, "%s %s. It has %s.", entry[0], problem, _describe(values))


def _regular_columns(dicts: list[dict[Any, Any]]) -> dict[Any, list[Any]] | None:
    """Return the values by key if all dicts have the same keys, or else None. This is the fast path."""
    try:
        same_size = len(set(map(len, dicts))) == 1
        return {key: list(map(operator.itemgetter(key), dicts)) for key in dicts[0]} if same_size else None
    except KeyError:
        return None


def _stack_regular(values: list[Any]) -> Tensor | None:
    """Stack values of one type, or return None if that fails. Trying is faster than comparing their shapes first."""
    first = values[0]
    promotes = isinstance(first, Tensor) and get_worker_info() is None  # A worker would cast to the first dtype.
    if not promotes and (not _is_numeric(first) or len({getattr(value, "dtype", None) for value in values}) > 1):
        return None
    try:
        if promotes:
            return torch.stack(values)
        # default_collate stacks into shared memory in a worker, but cannot take every array, such as a flipped one.
        return torch.from_numpy(np.stack(values)) if isinstance(first, np.ndarray) else default_collate(values)
    except (RuntimeError, TypeError, ValueError, OverflowError):
        return None


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | int | float)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list | tuple) and all(isinstance(each, str) for each in value))


def _are_images(values: list[Any]) -> bool:
    """Return whether all values but None are numeric arrays of two or more dimensions."""
    present = [value for value in values if value is not None]
    return bool(present) and all(getattr(value, "ndim", 0) >= 2 and _is_numeric(value) for value in present)


def _as_tensor(value: Any) -> Tensor:
    """Convert a value to a tensor. A Python float becomes float64, as in `default_collate`."""
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


@functools.lru_cache(4096)
def _order(key: Any) -> tuple[Any, ...]:
    """Return a sort key for dict keys of mixed types. Numbers sort by value."""
    if isinstance(key, tuple):
        return 2, [_order(part) for part in key]
    return (0, key) if isinstance(key, int | float) else (1, str(key), type(key).__name__)


def _name(path: KeyPath) -> str:
    """Format a key path. Numbers in a key such as (time, camera) become *, so a camera's time steps share a name."""

    def masked(key: tuple[Any, ...]) -> str:
        return ", ".join("*" if isinstance(part, int | float | np.number) else str(part) for part in key)

    return "/".join(f"({masked(key)})" if isinstance(key, tuple) else str(key) for key in path) or "The sample"


def _describe(values: list[Any]) -> str:
    kinds = [type(value).__name__ + (str(list(value.shape)) if hasattr(value, "shape") else "") for value in values]
    counted = [f"{kinds.count(kind)} × {kind}" for kind in sorted(set(kinds))]
    return ", ".join(counted[:5]) + (", …" if counted[5:] else "")
