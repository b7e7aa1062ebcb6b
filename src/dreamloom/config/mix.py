"""Weighted mixes of data sets."""

from collections.abc import Iterator
from typing import Any

from dreamloom.config.schema import DatasetConfig
from dreamloom.core.errors import UserError

INHERITED = ("strict", "heldout", "shuffle_buffer", "seed")


def with_inherited(section: Any) -> Any:
    """Return a config's plain values, with each set of a mix given the mix's settings that it does not state."""
    if not isinstance(section, dict):
        return section
    if not isinstance(section.get("mix"), list):
        return {key: value if key in ("params", "kwargs") else with_inherited(value) for key, value in section.items()}
    shared, params, sets = {key: section[key] for key in INHERITED if key in section}, section.get("params"), []
    for child in section["mix"]:
        if isinstance(child, dict) and isinstance(params, dict) and isinstance(child.get("params") or {}, dict):
            child = child | {"params": params | (child.get("params") or {})}
        sets.append(with_inherited(shared | child) if isinstance(child, dict) else child)
    return section | {"mix": sets}


def leaves(config: DatasetConfig, key: str, share: float = 1.0) -> Iterator[tuple[DatasetConfig, str, float]]:
    """Yield each set of a mix with its config key and share of draws."""
    if config.mix is None:
        yield config, key, share
        return
    if config.data_dir or not config.mix:
        raise UserError(f"{key} must have either a data_dir, or a mix of at least one set.")
    total = sum(child.weight for child in config.mix)
    for index, child in enumerate(config.mix):
        yield from leaves(child, f"{key}.mix[{index}]", share * child.weight / total)
