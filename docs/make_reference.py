"""Writes docs/config.md from config.md.in, the schema and the constructors of the built-in classes.

A key's meaning is its entry under `Args:` in the docstring of its class, or of a base class. A section without such an
entry is described by its own docstring.
"""

import dataclasses
import inspect
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from dreamloom.config import registry
from dreamloom.config.schema import Config, Section, TrainingConfig, UpdateConfig
from dreamloom.config.targets import Targets
from dreamloom.config.typed import Bounds, Limit

TEMPLATE, PAGE = (Path(__file__).with_name(name) for name in ("config.md.in", "config.md"))
LARGE_LIMITS = {10**9: "10⁹", 10**12: "10¹²", 2**63 - 1: "2⁶³ − 1", 1e30: "10³⁰"}
PER_MODEL = {field.name for field in dataclasses.fields(UpdateConfig)}


class Key(NamedTuple):
    name: str
    type: str
    default: str
    limits: str
    meaning: str


class Table(NamedTuple):
    heading: str
    introduction: str
    keys: list[Key]


def meanings(cls: type) -> dict[str, str]:
    """Return the entries under `Args:` by name. A class overrides its bases."""
    found = {}
    for base in reversed(cls.__mro__):
        entries = inspect.cleandoc(base.__doc__ or "").partition("\nArgs:\n")[2]
        for name, text in re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", entries, re.MULTILINE):
            found[name] = " ".join(text.split())
    return found


def summary(cls: type) -> str:
    """Return a dataclass's docstring up to `Args:`. The signature that stands in for a missing one does not count."""
    text = inspect.cleandoc(cls.__doc__ or "").partition("\nArgs:\n")[0]
    return "" if text.startswith(f"{cls.__name__}(") else " ".join(text.split())


def type_words(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return type_words(parts[0])
    if origin is Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin in (Union, UnionType):
        return " or ".join(map(type_words, parts))
    if origin is list or (origin is tuple and parts[-1] is ...):
        return f"list of {type_words(parts[0])}"
    if origin is tuple:
        return f"[{', '.join(map(type_words, parts))}]"
    if origin is dict:
        return "mapping"
    return "section" if dataclasses.is_dataclass(hint) else "null" if hint is NoneType else hint.__name__


def limit_words(hint: Any) -> str:
    """Return the range of a number, or the ranges of a collection's entries."""
    if get_origin(hint) is not Annotated:
        return "; ".join(dict.fromkeys(filter(None, map(limit_words, get_args(hint)))))
    bounds = [each for each in hint.__metadata__ if isinstance(each, Bounds)][-1]
    high = min((each.high for each in hint.__metadata__ if isinstance(each, Limit)), default=math.inf)
    if high >= bounds.high:
        return bounds.words
    low = f"{bounds.low:g} to" if bounds.words.startswith("at least") else f"{bounds.words}, up to"
    return f"{low} {LARGE_LIMITS.get(high, f'{high:,}')}"


def key(name: str, hint: Any, default: object, meaning: str) -> Key:
    if default is inspect.Parameter.empty:
        shown = "required"
    elif dataclasses.is_dataclass(default):
        shown = ""
    else:
        shown = f"`{default if default and isinstance(default, str) else json.dumps(default)}`"
    return Key(f"`{name}`", type_words(hint), shown, limit_words(hint), meaning)


def section_keys(cls: type, prefix: str, inherited: bool = True) -> Iterator[Key]:
    """Yield a section's keys, each followed by those below it. The sections of a whole config are not entered."""
    hints, described, defaults = get_type_hints(cls, include_extras=True), meanings(cls), cls()
    for name in hints if inherited else inspect.get_annotations(cls):
        hint = hints[name]
        below = next((each for each in (hint, *get_args(hint)) if Section in getattr(each, "__mro__", ())), None)
        meaning = described.get(name) or (summary(below) if below else "")
        row = key(prefix + name, hint, getattr(defaults, name), meaning)
        yield row._replace(name=f"{row.name} ∗") if cls is TrainingConfig and name in PER_MODEL else row
        if below and get_origin(hint) is dict:
            yield from section_keys(below, f"{prefix}{name}.NAME.", inherited=False)
        elif below and cls not in (below, Config):
            yield from section_keys(below, f"{prefix}{name}.")


def target_tables(section: str) -> Iterator[Table]:
    """Yield the parameters of each built-in class that the section can name."""
    families = [each for each in vars(registry).values() if isinstance(each, Targets) and each.section == section]
    for target, family in {name: each for each in families for name in each.builtin}.items():
        cls = resolve_name(family.builtin[target])
        hints, described = get_type_hints(cls.__init__, include_extras=True), meanings(cls)
        selector, prefix = (each.format(section) for each in family.keys)
        keys = [
            key(f"{prefix}.{name}", hints[name], parameter.default, described.get(name, ""))
            for name, parameter in inspect.signature(cls).parameters.items()
            if name not in (*family.offered, "image_size")
        ]
        yield Table(f"### `{selector}={target}`", "" if keys else "It has no parameters.", keys)


def tables() -> Iterator[Table]:
    top = {each.name.strip("`"): each for each in section_keys(Config, "")}
    sections = {name: hint for name, hint in get_type_hints(Config).items() if dataclasses.is_dataclass(hint)}
    yield Table("## Top-level keys", "", [each for name, each in top.items() if name not in sections])
    for name, cls in sections.items():
        yield Table(f"## {name}", top[name].meaning, list(section_keys(cls, f"{name}.")))
        yield from target_tables(name)


def markdown(table: Table) -> str:
    rows = [[name.capitalize() for name in Key._fields], ["---"] * len(Key._fields), *table.keys] if table.keys else []
    lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(filter(None, (table.heading, table.introduction, lines)))


def page() -> str:
    found = list(tables())
    sections = [table.heading.removeprefix("## ") for table in found[1:] if table.heading.startswith("## ")]
    text = TEMPLATE.read_text(encoding="utf-8").replace("<!-- keys -->", "\n\n".join(map(markdown, found)))
    return text.replace("<!-- sections -->", ", ".join(f"[{name}](#{name})" for name in sections))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
