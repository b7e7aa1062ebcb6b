"""Checking plain values against type hints, with errors that name the key."""

import dataclasses
import functools
import math
import numbers
import types
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dreamloom.core.errors import UserError, suggest
from dreamloom.core.memory import MAX_COUNT

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The valid range of a setting, with its wording in errors."""

    words: str
    low: float
    high: float = math.inf


@dataclasses.dataclass(frozen=True)
class Limit:
    """The most that a setting may be, however large the machine. docs/config.md lists the limits."""

    high: float


_FROM_1, _FROM_0 = Bounds("at least 1", 1), Bounds("at least 0", 0)
Count = Annotated[int, _FROM_1, Limit(MAX_COUNT)]  # a size, which costs memory
Natural = Annotated[int, _FROM_0, Limit(MAX_COUNT)]
MAX_LENGTH = Limit(2**14)
Length = Annotated[int, _FROM_1, MAX_LENGTH]  # an image's side, or a number of layers, frames or tokens
Layers = Annotated[int, _FROM_0, MAX_LENGTH]
Samples = Annotated[int, _FROM_1, Limit(10**9)]  # processed a batch at a time
Steps = Annotated[int, _FROM_1, Limit(10**12)]  # an amount of work, which costs only time
Updates = Annotated[int, _FROM_0, Limit(10**12)]
LargeCount = Annotated[int, _FROM_1, Limit(2**63 - 1)]  # an interval or a cap, where a huge number means never
LargeNatural = Annotated[int, _FROM_0, Limit(2**63 - 1)]
Positive = Annotated[float, Bounds("above 0", math.ulp(0)), Limit(1e30)]
Weight = Annotated[float, _FROM_0, Limit(1e30)]
Fraction = Annotated[float, Bounds("between 0 and 1", 0, 1)]
Decay = Annotated[float, Bounds("at least 0 and below 1", 0, math.nextafter(1, 0))]

_TYPE_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}

_hints: Any = functools.cache(functools.partial(get_type_hints, include_extras=True))


def structure(schema: type[T], values: object, key: str = "") -> T:
    """Build the dataclass `schema` from nested dicts."""
    return schema(**check_fields(_hints(schema), values, key))


def check_fields(hints: Mapping[str, Any], values: object, key: str) -> dict[str, Any]:
    """Convert each value to its hint. A name without a hint is an error."""
    if not isinstance(values, Mapping):
        raise UserError(f"{key} is a section, but was given {values!r}. Set one of its keys: {', '.join(hints)}.")
    prefix = f"{key}." if key else ""
    for name, value in values.items():
        if name not in hints:
            raise UserError(_unknown_key(hints, prefix, str(name), value))
    return {name: _convert(hints[name], value, prefix + name) for name, value in values.items()}


def check_counts(limit: float = MAX_COUNT, /, **arguments: object) -> None:
    """Require that a public function's arguments are positive integers up to `limit`."""
    for name, value in arguments.items():
        if not isinstance(value, numbers.Integral) or int(value) < 1:
            raise UserError(f"{name} must be at least 1 and a whole number, but is {value!r}.")
        _check_limit(int(value), limit, name)


def _check_limit(value: float, limit: float, key: str) -> None:
    if value > limit:
        shown = f"{value:,}" if value < 10**20 else f"about 10^{math.log10(value):.0f}"
        raise UserError(f"{key} is {shown}, and the limit is {limit:,}. Lower it.")


def dotted_keys(hints: Mapping[str, Any], inside: tuple[type, ...] = ()) -> Iterator[str]:
    """Yield the dotted path of every leaf below the given fields."""
    for name, hint in hints.items():
        section = _without_none(hint)
        if isinstance(section, type) and dataclasses.is_dataclass(section) and section not in inside:
            yield from (f"{name}.{key}" for key in dotted_keys(get_type_hints(section), (*inside, section)))
        else:
            yield name


def _unknown_key(hints: Mapping[str, Any], prefix: str, name: str, value: object) -> str:
    path = name
    while isinstance(value, Mapping) and value:
        child, value = next(iter(value.items()))
        path += f".{child}"
    keys = list(dotted_keys(hints))
    misplaced = [key for key in keys if key.endswith((f".{path}", f"_{path}"))]
    advice = suggest(path, keys) or suggest(name, hints)
    if misplaced and not suggest(name, hints):
        advice = " Did you mean " + " or ".join(f"'{key}'" for key in misplaced[:3]) + "?"
    advice = advice.replace(" '", f" '{prefix}") or f" The keys there are: {', '.join(hints) or 'none'}."
    return f"Unknown key '{prefix}{path}'.{advice}"


def _without_none(hint: Any) -> Any:
    if get_origin(hint) in (Union, types.UnionType):
        others = [member for member in get_args(hint) if member is not type(None)]
        if len(others) == 1:
            return others[0]
    return hint


def _convert(hint: Any, value: Any, key: str) -> Any:
    if value is None and type(None) in get_args(hint):
        return None
    hint = _without_none(hint)
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, types.UnionType):
        lists = [member for member in args if get_origin(member) in (list, tuple)]
        if lists:  # One value or several, such as a side or [height, width].
            return _convert(lists[0] if isinstance(value, list | tuple) else args[0], value, key)
    if origin is Annotated:
        value = _convert(args[0], value, key)
        for bounds in args[1:]:
            if isinstance(bounds, Bounds) and not bounds.low <= value <= bounds.high:
                raise UserError(f"{key} must be {bounds.words}, but is {value}.")
        if limits := [each.high for each in args if isinstance(each, Limit)]:
            _check_limit(value, min(limits), key)
        return value
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return structure(hint, {} if value is None else value, key)
    if origin is Literal:
        if value not in args:
            choices = [str(choice) for choice in args]
            raise UserError(
                f"{key} must be one of {', '.join(choices)}, but is {value!r}.{suggest(str(value), choices)}"
            )
        return value
    if (origin or hint) in (list, tuple):
        return _convert_sequence(origin or hint, args, value, key)
    if (origin or hint) is dict:
        if not isinstance(value, Mapping | None):
            raise UserError(f"{key} must be a mapping such as {{name: value}}, but is {value!r}.")
        return {name: _convert(args[1] if args else Any, item, f"{key}.{name}") for name, item in (value or {}).items()}
    return _convert_scalar(hint, value, key) if hint in _TYPE_WORDS else value


def _convert_sequence(kind: type, args: tuple[Any, ...], value: Any, key: str) -> Any:
    if not isinstance(value, list | tuple):
        raise UserError(f"{key} must be a list such as [a, b], but is {value!r}.")
    if kind is list or not args or args[-1] is Ellipsis:
        args = (args[:1] or (Any,)) * len(value)
    if len(args) != len(value):
        raise UserError(f"{key} must have {len(args)} entries, but has {len(value)}.")
    return kind(_convert(args[index], item, f"{key}[{index}]") for index, item in enumerate(value))


def _convert_scalar(kind: type, value: Any, key: str) -> Any:
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # YAML reads 1e5 as a float.
    wrong = UserError(f"{key} must be {_TYPE_WORDS[kind]}, but is {'empty' if value is None else repr(value)}.")
    if isinstance(value, Mapping | list) or (kind is bool and not isinstance(value, str) and value not in (0, 1)):
        raise wrong
    if kind is str and isinstance(value, str):
        return value  # OmegaConf would expand a ${...} in a stored run's text.
    if type(value) is kind and (not isinstance(value, float) or math.isfinite(value)):
        return value  # The common case; OmegaConf takes milliseconds for each value.
    if kind is float and type(value) is int and abs(value) < 2**53:
        return float(value)
    node = OmegaConf.structured(dataclasses.make_dataclass("Setting", [("value", kind)]))
    try:
        if isinstance(value, str) and "${" in value:
            raise wrong
        OmegaConf.update(node, "value", value)
        converted = node.value
    except (OmegaConfBaseException, OverflowError):
        raise wrong from None
    if kind is float and not math.isfinite(converted):
        raise UserError(f"{key} must be a finite number, but is {converted}.")
    return converted
