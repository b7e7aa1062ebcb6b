"""Weighted mixes of data sets."""

import dataclasses
from collections.abc import Iterator

from dreamloom.config.schema import DatasetConfig
from dreamloom.core.errors import UserError

INHERITED = ("strict", "heldout", "shuffle_buffer", "seed")


def leaves(config: DatasetConfig, key: str, share: float = 1.0) -> Iterator[tuple[DatasetConfig, str, float]]:
    """Yield each set of a mix with its config key and share of draws. Settings left at their default are inherited."""
    if config.mix is None:
        yield config, key, share
        return
    if config.data_dir or not config.mix:
        raise UserError(f"{key} must have either a data_dir, or a mix of at least one set.")
    total, defaults = sum(child.weight for child in config.mix), DatasetConfig()
    for index, child in enumerate(config.mix):
        inherited = {
            name: getattr(config, name) for name in INHERITED if getattr(child, name) == getattr(defaults, name)
        }
        params = dataclasses.asdict(child.params)
        own = {name: value for name, value in params.items() if value != getattr(defaults.params, name)}
        inherited["params"] = dataclasses.replace(config.params, **own)
        yield from leaves(dataclasses.replace(child, **inherited), f"{key}.mix[{index}]", share * child.weight / total)
