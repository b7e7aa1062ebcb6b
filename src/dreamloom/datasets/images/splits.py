"""A run's training and evaluation images, split by content so that no copy of a held-out image is trained on."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.config.schema import DatasetConfig, EvalDatasetConfig, leaves
from dreamloom.core.errors import UserError
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.images.find import ALL_SPLITS, SplitError, cache_folder
from dreamloom.datasets.images.sets import ImageSet, MixPart, SkippedFiles
from dreamloom.datasets.images.source import hash_bytes

logger = logging.getLogger(__name__)

MAX_HELDOUT = 5000
MAX_INSPECTED = 1000
NO_IDS = np.zeros(0, np.int64)

State = Mapping[str, Any]  # a checkpoint, of which `dataset_digests` and `image_ids` are read
# A run's `trained` and `held`-out identities. If it is `partial`, a set was so large that only a part was hashed.
Record = Mapping[str, Any]


class ImageSplits:
    """The training set, and the named evaluation sets. Without `eval_sets`, a part of `dataset` is held out.

    `state` is the run's own checkpoint, whose split is kept. `parents` are those that its weights come from, and
    what they trained on is never held out. `ids` is the record for its checkpoints.
    """

    def __init__(
        self,
        dataset: DatasetConfig,
        eval_sets: Mapping[str, EvalDatasetConfig],
        state: State | None = None,
        parents: Sequence[State] = (),
        quiet: bool = False,
    ) -> None:
        self.skipped, self._cache = SkippedFiles(quiet), cache_folder(dataset)
        self.eval_sets: dict[str, tuple[ImageSet, EvalDatasetConfig]] = {}
        for name, settings in eval_sets.items():
            inherited = dataclasses.replace(settings, strict=settings.strict or dataset.strict)
            self.eval_sets[name] = self._open(inherited, f"eval.datasets.{name}"), settings
        self.training: ImageSet | None = None
        self.ids: Record | None = None
        on_hub = dataset.type == "hf" and not str(dataset.data_dir).startswith(("/", ".", "~"))
        available = dataset.data_dir and (on_hub or Path(dataset.data_dir).expanduser().exists())
        if self.eval_sets and not dataset.mix and not available:
            return
        by_position = state and not state.get("image_ids") and self._by_position(dataset, state)
        states = () if by_position else [state] if state else parents
        records = [each.get("image_ids") or self._recover(dataset, each) for each in states]
        self.training, scored = by_position or self._by_content(self._open(dataset, "dataset"), records, bool(state))
        name = "heldout" if by_position or not state or state.get("image_ids") else "dataset"
        heldout = ImageSet([part for part in scored if part.size], self.skipped)
        if not self.eval_sets:
            self.eval_sets = {name if heldout else "training": (heldout or self.training, EvalDatasetConfig())}

    def _by_content(self, images: ImageSet, records: list[Record], keeps: bool) -> tuple[ImageSet, list[MixPart]]:
        """Return the training set and the held-out parts. A run `keeps` the split in its own record."""
        own = [(part, *part.source.identities(self._cache)) for part in images.parts]
        trained, held = (_union(record[kind] for record in records) for kind in ("trained", "held"))
        named = [part for each, _ in self.eval_sets.values() for part in each.parts if not keeps]
        scored = [(part, *part.source.identities(self._cache)) for part in named]
        for part, indices, ids in () if self.eval_sets else own:
            if validation := self._validation(part):
                indices, ids = validation.source.identities(self._cache)
            for record in records:  # Where a partial record overlaps a set, only its held-out images are surely new.
                if record.get("partial") and np.isin(ids, record["trained"]).any():
                    trained = _union([trained, np.setdiff1d(ids, record["held"])])
            chosen = np.isin(ids, ids if validation else _choose(part, ids, trained, held, keeps))
            scored.append((validation or part, indices[chosen], ids[chosen]))
        wanted = _union([held if keeps else NO_IDS, *(ids for *_, ids in scored)])
        held = np.setdiff1d(wanted, trained)
        for *_, ids in own:
            if np.isin(ids, held).all():  # Nothing of this part would be left to train on.
                held = np.setdiff1d(held, ids)
        if count := len(wanted) - len(held):
            outcome = "are scored all the same" if self.eval_sets else "are not scored"
            logger.warning("%d evaluation image(s) are also training images, and %s.", count, outcome)
        training, partial = [], any(record.get("partial") for record in records)
        for part, indices, ids in own:
            partial |= (large := len(indices) < len(part.source))
            barred = frozenset(held.tolist() if large else ())
            training.append(dataclasses.replace(part, excluded=indices[np.isin(ids, held)], barred=barred))
        trained = np.setdiff1d(_union([trained, *(ids for *_, ids in own)]), held)
        self.ids = {"trained": trained, "held": held, "partial": partial}
        heldout = [dataclasses.replace(part, only=indices[np.isin(ids, held)]) for part, indices, ids in scored]
        return ImageSet(training, self.skipped), heldout

    def _by_position(self, dataset: DatasetConfig, state: State) -> tuple[ImageSet, list[MixPart]] | None:
        """Return the split of a run from before identities were recorded, or None if its files have changed."""
        parts = self._parts_by_position(dataset, state)
        if not len(parts) == len(state["dataset_digests"]) == len(list(leaves(dataset, "dataset"))):
            return None
        own = [dataclasses.replace(part, only=part.excluded) for part in parts]
        heldout = [(not part.size and self._validation(part)) or part for part in own]
        return ImageSet(parts, self.skipped, by_position=True), heldout

    def _recover(self, dataset: DatasetConfig, state: State) -> Record:
        """Return the record of such a run, for those of its sets that `dataset` has too."""
        trained, held, partial = [], [], False
        if not (parts := self._parts_by_position(dataset, state)):
            logger.warning("An earlier release trained these weights. Scored images may be among those that it used.")
        for part in parts:
            indices, ids = part.source.identities(self._cache)
            trained.append(ids[~np.isin(indices, part.excluded)])
            held.append(ids[np.isin(indices, part.excluded)])
            partial |= len(indices) < len(part.source)
        return {"trained": _union(trained), "held": _union(held), "partial": partial}

    def _parts_by_position(self, dataset: DatasetConfig, state: State) -> list[MixPart]:
        """Return the sets that such a run read, without what it held out. It took more folders for classes."""
        parts, entries = [], list(state["dataset_digests"])
        for leaf, key, share in leaves(dataset, "dataset"):
            for config in (leaf, dataclasses.replace(leaf, split=ALL_SPLITS, splits=None)):
                with contextlib.suppress(UserError):  # The caller then opens the set, and reports its error.
                    part = self._open(config, key).parts[0]
                    if entry := next((each for each in entries if each[0] == part.source.listing), None):
                        (_, size, _, seed, *_), total = entries.pop(entries.index(entry)), len(part.source)
                        excluded = np.sort(np.random.default_rng(seed).choice(total, total - size, replace=False))
                        parts.append(dataclasses.replace(part, share=share, excluded=excluded))
                    if entry or part.source.format != "folder":
                        break
        return parts

    def _validation(self, part: MixPart) -> MixPart | None:
        config = part.config
        if config.splits or config.subsets or config.split != "train" or Path(str(config.data_dir)).is_file():
            return None
        if part.source.format == "folder" and not part.source.unselected.to_json():  # It has no other images.
            return None
        try:
            found = self._open(dataclasses.replace(config, split="val"), part.key).parts[0]
        except SplitError:
            return None
        return None if found.source.names == part.source.names else dataclasses.replace(found, share=part.share)

    def _open(self, config: DatasetConfig, key: str) -> ImageSet:
        return ImageSet.open(config, key, self.skipped, self._cache)


def _union(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([NO_IDS, *arrays]))


def _choose(part: MixPart, ids: np.ndarray, trained: np.ndarray, held: np.ndarray, keeps: bool) -> np.ndarray:
    """Return the identities to hold out: those in `held`, then the untrained ones with the lowest seeded hashes."""
    distinct = np.unique(ids)
    if keeps and np.isin(distinct, held).any():
        return held
    count = min(round(part.config.heldout * len(distinct) * len(part.source) / len(ids)), MAX_HELDOUT)
    earlier, fresh = set(held.tolist()), np.setdiff1d(distinct, trained).tolist()
    fresh.sort(key=lambda each: (each not in earlier, hash_bytes(b"%d %d" % (part.config.seed, each))))
    return np.array(fresh[: min(count, len(distinct) - 1)], np.int64)


def summarise(config: DatasetConfig) -> dict[str, Any]:
    """Open the set as training would, and decode up to `MAX_INSPECTED` of its images, for `data inspect`."""
    datasets, account = ImageSplits(config, {}, quiet=True), Inventory()
    assert datasets.training is not None
    part, heldout = datasets.training.parts[0], len(datasets.eval_sets.get("heldout", [()])[0])
    images = ImageSet([MixPart(part.source, part.config, part.key, 1)], datasets.skipped)
    picks = images.subset(MAX_INSPECTED)
    samples = [sample for pick in picks if (sample := images.read(pick, (8, 8)))]
    for each in (part.source.account, part.source.unselected):
        account.merge(each)
    return {
        "format": part.source.format,
        "pictures": part.size + heldout,
        "heldout": heldout,
        "classes": list(part.source.labels),
        "captions": [sample.text for sample in samples if sample.text][:3],
        "decoded": len(picks),
        "unreadable": len(picks) - len(samples),
        "account": account.to_json(),
        "warnings": [f"Skipping {name}: {reason}." for name, reason in datasets.skipped.reasons.items()],
    }
