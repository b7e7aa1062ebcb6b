"""The summary of an image set for `data inspect`."""

from typing import Any

from dreamloom.config.schema import DatasetConfig
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.images.find import cache_folder
from dreamloom.datasets.images.sets import ImageSet
from dreamloom.datasets.images.source import Problems

MAX_DECODED = 1000


def summarise(config: DatasetConfig) -> dict[str, Any]:
    """Open the set as training would, and decode up to `MAX_DECODED` of its pictures."""
    problems = Problems(quiet=True)
    images = ImageSet.open(config, "dataset", problems)
    training, heldout = images.divide(cache_folder(config))
    source, account = images.parts[0].source, Inventory()
    picks = images.spread(MAX_DECODED)
    samples = [sample for pick in picks if (sample := images.read(pick, (8, 8)))]
    for each in (source.account, source.unselected):
        account.merge(each)
    return {
        "format": source.format,
        "pictures": len(training) + len(heldout or ()),
        "heldout": len(heldout or ()),
        "classes": list(source.labels),
        "captions": [sample.text for sample in samples if sample.text][:3],
        "decoded": len(picks),
        "unreadable": len(picks) - len(samples),
        "account": account.to_json(),
        "warnings": [f"Skipping {name}: {reason}." for name, reason in problems.reasons.items()],
    }
