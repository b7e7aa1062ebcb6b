"""Weighted mixes of data sets."""

from collections.abc import Iterator

from dreamloom.config.schema import DatasetConfig
from dreamloom.core.errors import UserError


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
