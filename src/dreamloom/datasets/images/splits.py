"""A run's training and evaluation images, split by content so that no copy of a held-out image is trained on."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.config.schema import DatasetConfig, EvalDatasetConfig
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.images.find import ALL_SPLITS, NoSuchSplit, cache_folder
from dreamloom.datasets.images.sets import ImageSet, MixPart
from dreamloom.datasets.images.source import SkippedFiles, hash_bytes

logger = logging.getLogger(__name__)

MAX_HELDOUT = 5000
MAX_INSPECTED = 1000
NO_IDS = np.zeros(0, np.int64)

State = Mapping[str, Any]  # a checkpoint, of which `dataset_digests` and `image_ids` are read


class ImageSplits:
    """The training set, and the named evaluation sets. Without `eval_sets`, a part of `dataset` is held out.

    `state` is the run's own checkpoint, whose split is kept. `parents` are those that its weights come from, and
    what they trained on is never held out. `ids` records the trained and the held-out identities for a checkpoint.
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
        self.ids: dict[str, np.ndarray] | None = None
        on_hub = dataset.type == "hf" and not str(dataset.data_dir).startswith(("/", ".", "~"))
        available = dataset.data_dir and (on_hub or Path(dataset.data_dir).expanduser().exists())
        if self.eval_sets and not dataset.mix and not available:
            return
        images, name = self._open(dataset, "dataset"), "heldout"
        if state and not state.get("image_ids"):
            found = self._repeat_split(images, state["dataset_digests"])
            if not found and not self.eval_sets:
                logger.warning("The run's training images are unknown, so the scored ones may be among them.")
            (self.training, heldout), name = found or self._split(images), name if found else "dataset"
        elif state:
            self.training, heldout = self._split(images, **state["image_ids"], keeps=True)
        else:
            records = [each.get("image_ids") or self._recover_ids(images, each) for each in parents]
            trained, held = (
                np.concatenate([NO_IDS, *(each[kind] for each in records)]) for kind in ("trained", "held")
            )
            self.training, heldout = self._split(images, trained, held)
        if not self.eval_sets:
            self.eval_sets = {name if heldout else "training": (heldout or self.training, EvalDatasetConfig())}

    def _split(
        self, images: ImageSet, trained: np.ndarray = NO_IDS, held: np.ndarray = NO_IDS, keeps: bool = False
    ) -> tuple[ImageSet, ImageSet | None]:
        """Return (training, held-out), given what was `trained` on and `held` out. A run `keeps` its own split."""
        own = [(part, *part.source.identities(self._cache)) for part in images.parts]
        named = [part for each, _ in self.eval_sets.values() for part in each.parts if not keeps]
        scored = [(part, *part.source.identities(self._cache)) for part in named]
        for part, indices, ids in () if self.eval_sets else own:
            if validation := self._validation(part):
                scored.append((validation, *validation.source.identities(self._cache)))
            else:
                chosen = np.isin(ids, _choose(part, ids, trained, held, keeps))
                scored.append((part, indices[chosen], ids[chosen]))
        wanted = np.unique(np.concatenate([held if keeps else NO_IDS, *(ids for *_, ids in scored)]))
        held = np.setdiff1d(wanted, trained)
        for *_, ids in own:
            if np.isin(ids, held).all():  # Nothing of this part would be left to train on.
                held = np.setdiff1d(held, ids)
        if count := len(wanted) - len(held):
            outcome = "are scored all the same" if self.eval_sets else "are not scored"
            logger.warning("%d evaluation image(s) are also training images, and %s.", count, outcome)
        self.ids = {"trained": np.setdiff1d(np.concatenate([trained, *(ids for *_, ids in own)]), held), "held": held}
        training = []
        for part, indices, ids in own:
            barred = frozenset(held.tolist() if len(indices) < len(part.source) else ())
            training.append(dataclasses.replace(part, excluded=indices[np.isin(ids, held)], barred=barred))
        heldout = [dataclasses.replace(part, only=indices[np.isin(ids, held)]) for part, indices, ids in scored]
        return ImageSet(training, self.skipped), self._nonempty(heldout)

    def _repeat_split(self, images: ImageSet, listing: list[list[Any]]) -> tuple[ImageSet, ImageSet | None] | None:
        """Return the split of a state that has no identities, as in an export, or None if the images differ."""
        if len(listing[0]) > 5:
            split = self._split(images)
            return split if split[0].listing == listing else None
        training, heldout = [], []  # The first releases chose by position, and found fewer folders of splits.
        for part, (digest, size, _, seed, _) in zip(images.parts, listing, strict=False):
            if part.source.listing != digest and part.source.format == "folder":
                whole = self._open(dataclasses.replace(part.config, split=ALL_SPLITS, splits=None), part.key).parts[0]
                part = dataclasses.replace(whole, share=part.share)
            if part.source.listing != digest:
                return None
            chosen = np.sort(np.random.default_rng(seed).choice(len(part.source), len(part.source) - size, False))
            training.append(dataclasses.replace(part, excluded=chosen))
            heldout.append((not len(chosen) and self._validation(part)) or dataclasses.replace(part, only=chosen))
        split = ImageSet(training, self.skipped, by_position=True), self._nonempty(heldout)
        return split if len(images.parts) == len(listing) else None

    def _recover_ids(self, images: ImageSet, parent: State) -> dict[str, np.ndarray]:
        """Return what a parent without recorded identities trained on, in the sources that it shares."""
        split, digests = self._repeat_split(images, parent["dataset_digests"]), parent["dataset_digests"]
        trained = [NO_IDS]
        for part in (split[0] if split else images).parts:
            if any(part.source.listing == entry[0] for entry in digests):
                indices, ids = part.source.identities(self._cache)
                trained.append(ids[~np.isin(indices, part.excluded)])
        return {"trained": np.concatenate(trained), "held": NO_IDS}

    def _validation(self, part: MixPart) -> MixPart | None:
        config = part.config
        if config.splits or config.subsets or config.split != "train" or Path(str(config.data_dir)).is_file():
            return None
        if part.source.format == "folder" and not part.source.unselected.to_json():  # It has no other images.
            return None
        try:
            found = self._open(dataclasses.replace(config, split="val"), part.key).parts[0]
        except NoSuchSplit:
            return None
        return None if found.source.names == part.source.names else dataclasses.replace(found, share=part.share)

    def _open(self, config: DatasetConfig, key: str) -> ImageSet:
        return ImageSet.open(config, key, self.skipped, self._cache)

    def _nonempty(self, parts: list[MixPart]) -> ImageSet | None:
        return ImageSet([part for part in parts if part.size], self.skipped) or None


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
