"""Limits on how deep and how large a config is, checked before anything recurses through it or expands it."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from dreamloom.core.errors import UserError

MAX_DEPTH, MAX_VALUES, MAX_BYTES = 32, 20_000, 2**20
REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|dict\.\w+)\s*:\s*)?['\"]?(\.*)([\w.\[\]-]*)")


def check_yaml(text: bytes | str, source: str) -> None:
    """Check a text's size and depth before libyaml recurses through it. OmegaConf limits what aliases expand to."""
    if len(text) > MAX_BYTES:
        raise UserError(f"{source} is larger than the limit of {MAX_BYTES:,} bytes for a config.")
    depth = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check(depth, 0, source)


def check_key(key: str, source: str) -> None:
    _check(1 + key.count(".") + key.count("["), 0, source)


def check_values(layer: Mapping[str, Any], source: str, interpolated: bool = False) -> None:
    """Check nested dicts and lists. With `interpolated`, each `${key}` counts as the value that it names."""
    waiting: list[tuple[Any, tuple[str, ...], int]] = [(layer, (), 0)]  # each value with its path and depth
    count = 0
    while waiting:
        value, path, depth = waiting.pop()
        count += 1
        _check(depth, count, f"{source}, at {'.'.join(path[:3])}," if path else source)
        if isinstance(value, Mapping | list | tuple):
            waiting += [(child, (*path, name), depth + 1) for name, child in _children(value).items()]
        elif interpolated and isinstance(value, str):
            for dots, key in REFERENCE.findall(value):
                target = (*(path[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", key))
                if key:
                    waiting.append((_find(layer, target), target, depth + 1))


def _children(value: Any) -> dict[str, Any]:
    pairs = value.items() if isinstance(value, Mapping) else enumerate(value if isinstance(value, list | tuple) else ())
    return {str(name): child for name, child in pairs}


def _find(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = _children(value).get(name)
    return value


def _check(depth: int, count: int, source: str) -> None:
    if depth > MAX_DEPTH:
        raise UserError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels, or refers to itself.")
    if count > MAX_VALUES:
        raise UserError(f"{source} expands to more than the limit of {MAX_VALUES:,} values.")
