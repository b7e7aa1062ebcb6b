"""The types and limits of settings. pydantic checks values against them, and its errors are worded here by key."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar, cast, get_args, get_type_hints

import pydantic
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, PydanticKnownError, core_schema

from dreamloom.core.errors import UserError, suggest
from dreamloom.core.memory import MAX_COUNT

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The valid range of a setting, with its wording in errors."""

    words: str
    low: float
    high: float = math.inf

    def __get_pydantic_core_schema__(self, source: Any, handler: pydantic.GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_wrap_validator_function(self._check, handler(source))

    def _check(self, given: object, convert: Any) -> Any:
        value = convert(given)
        if isinstance(given, bool):  # pydantic would read true as 1.
            raise PydanticKnownError("int_type" if isinstance(value, int) else "float_type")
        if not self.low <= value <= self.high:
            raise ValueError(f"must be {self.words}, but is {value}.")
        return value


@dataclasses.dataclass(frozen=True)
class Limit:
    """The most that a setting may be, however large the machine. docs/config.md lists the limits."""

    high: float

    def __get_pydantic_core_schema__(self, source: Any, handler: pydantic.GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def _check(self, value: float) -> float:
        if value > self.high:
            shown = f"{value:,}" if value < 10**20 else f"about 10^{math.log10(value):.0f}"
            raise ValueError(f"is {shown}, and the limit is {self.high:,}. Lower it.")
        return value


_FROM_1, _FROM_0 = Bounds("at least 1", 1), Bounds("at least 0", 0)
Count = Annotated[int, _FROM_1, Limit(MAX_COUNT)]  # a size, which costs memory
Natural = Annotated[int, _FROM_0, Limit(MAX_COUNT)]
MAX_LENGTH = Limit(2**14)
Length = Annotated[int, _FROM_1, MAX_LENGTH]  # an image's side, a layer's width, or a number of frames or tokens
LengthOrZero = Annotated[int, _FROM_0, MAX_LENGTH]
Parts = Annotated[int, _FROM_1, Limit(1024)]  # a number of layers, slots, sprites or heads
PartsOrZero = Annotated[int, _FROM_0, Limit(1024)]
Samples = Annotated[int, _FROM_1, Limit(10**9)]  # processed a batch at a time
Steps = Annotated[int, _FROM_1, Limit(10**12)]  # an amount of work, which costs only time
Updates = Annotated[int, _FROM_0, Limit(10**12)]
LargeCount = Annotated[int, _FROM_1, Limit(2**63 - 1)]  # an interval or a cap, where a huge number means never
LargeNatural = Annotated[int, _FROM_0, Limit(2**63 - 1)]
Positive = Annotated[float, Bounds("above 0", math.ulp(0)), Limit(1e30)]
Weight = Annotated[float, _FROM_0, Limit(1e30)]
Fraction = Annotated[float, Bounds("between 0 and 1", 0, 1)]
Share = Annotated[float, Bounds("above 0 and at most 1", 1e-9, 1)]
Decay = Annotated[float, Bounds("at least 0 and below 1", 0, math.nextafter(1, 0))]

_SETTINGS = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True)
_EXPECTED = {  # by the first word of pydantic's error type
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list such as [a, b]",
    "tuple": "a list such as [a, b]",
    "dict": "a mapping such as {name: value}",
}


def structure(hint: type[T], values: object, key: str = "") -> T:
    """Convert plain values to `hint`, such as a section of the schema. `key` is their place in the config."""
    try:
        return _adapter(cast(Any, hint)).validate_python([values])[0]
    except pydantic.ValidationError as error:
        # A union gives one error for each member. A member that fails only by its type is the least informative.
        worst = min(error.errors(), key=lambda each: each["type"].endswith("_type"))
        raise UserError(_explain(worst, values, key)) from None


def check_fields(hints: Mapping[str, Any], values: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Convert each value to its hint. A name without a hint is an error."""
    for name in values:
        if name not in hints:
            raise UserError(_unknown_key(hints, f"{key}.", str(name), values[name]))
    return {name: structure(hints[name], value, f"{key}.{name}") for name, value in values.items()}


def check_section(section: type, values: object) -> Mapping[str, Any]:
    """Return a section's values for pydantic to convert. A section whose lines are all commented out is empty."""
    names = [field.name for field in dataclasses.fields(section)]
    if not isinstance(values, Mapping | None):
        raise ValueError(f"is a section, but was given {values!r}. Set one of its keys: {', '.join(names)}.")
    if unknown := [name for name in values or () if name not in names]:
        raise PydanticCustomError("unknown_key", "", {"section": section, "name": unknown[0]})
    return values or {}


def check_counts(limit: float = MAX_COUNT, /, **arguments: object) -> None:
    """Require that a public function's arguments are positive integers up to `limit`."""
    for name, value in arguments.items():
        if not isinstance(value, numbers.Integral) or int(value) < 1:
            raise UserError(f"{name} must be at least 1 and a whole number, but is {value!r}.")
        if int(value) > limit:
            raise UserError(f"{name} is {int(value):,}, and the limit is {limit:,}. Lower it.")


def dotted_keys(hints: Mapping[str, Any]) -> Iterator[str]:
    """Yield the dotted path of every leaf below the given fields."""
    for name, hint in hints.items():
        section = get_args(hint)[0] if type(None) in get_args(hint) else hint
        if dataclasses.is_dataclass(section):
            yield from (f"{name}.{key}" for key in dotted_keys(get_type_hints(section)))
        else:
            yield name


@functools.cache
def _adapter(hint: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(list[hint], config=_SETTINGS)  # pydantic takes no settings for a bare dataclass.


def _explain(error: ErrorDetails, values: Any, key: str) -> str:
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    for part in error["loc"][1:]:  # The location also names the members of unions, which are no keys.
        if isinstance(values, Mapping) and part in values:
            key, values = f"{key}.{part}".lstrip("."), values[part]
        elif isinstance(values, list | tuple) and isinstance(part, int) and part < len(values):
            key, values = f"{key}[{part}]", values[part]
    if kind == "unknown_key":
        hints, name = get_type_hints(context["section"]), context["name"]
        return _unknown_key(hints, f"{key}." if key else "", str(name), given[name])
    if kind == "value_error":
        return f"{key} {context['error']}"
    if kind == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{key} must be one of {', '.join(choices)}, but is {given!r}.{suggest(str(given), choices)}"
    if kind in ("missing", "too_long"):
        return f"{key} has too {'few' if kind == 'missing' else 'many'} entries: {given!r}."
    expected = _EXPECTED.get(kind.partition("_")[0]) or error["msg"].removeprefix("Input should be ")
    return f"{key} must be {expected}, but is {'empty' if given is None else repr(given)[:200]}."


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
