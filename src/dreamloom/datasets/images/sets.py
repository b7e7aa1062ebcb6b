"""An image set: one source or a weighted mix of sources, with a held-out split."""

import dataclasses
import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dreamloom.config.mix import leaves
from dreamloom.config.schema import DatasetConfig
from dreamloom.core.errors import UserError
from dreamloom.datasets.images.decode import CorruptError, decode_picture
from dreamloom.datasets.images.find import NoSuchSplit, cache_folder, open_source
from dreamloom.datasets.images.navigation import NavigationSource
from dreamloom.datasets.images.order import Pick, Shuffle, interleave
from dreamloom.datasets.images.source import Problems, Source

logger = logging.getLogger(__name__)

MAX_HELDOUT = 5000
MEASURED_PICTURES = 25


class Sample(NamedTuple):
    picture: np.ndarray | None  # uint8 [H, W, 3]
    label: str | None
    text: str | None
    context: np.ndarray | None = None  # in navigation, the earlier frames [K, H, W, 3]
    move: np.ndarray | None = None  # and the move [4] from the last of them


@dataclass
class Part:
    source: Source
    config: DatasetConfig
    share: float
    excluded: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    only: np.ndarray | None = None  # a held-out part's sample indices; such a part is only evaluated

    def __post_init__(self) -> None:
        self.shuffle = Shuffle(self.source.bounds, self.excluded, self.config.shuffle_buffer, self.config.seed)
        self.size = len(self.shuffle if self.only is None else self.only)

    def nth(self, position: int) -> int:
        return self.shuffle.nth(position) if self.only is None else int(self.only[position])


class ImageSet:
    def __init__(self, parts: list[Part], problems: Problems) -> None:
        self.parts, self.problems = parts, problems

    @classmethod
    def open(cls, config: DatasetConfig, key: str, problems: Problems, cache: Path | None = None) -> "ImageSet":
        parts = []
        for leaf, leaf_key, share in leaves(config, key):
            source = open_source(leaf, leaf_key, cache or cache_folder(config))
            for name, reason in source.damaged.items():
                problems.report(name, reason, leaf.strict)
            if not len(source):
                causes = [f"{name}: {reason}" for name, reason in source.damaged.items()][:1]
                cause = f" Skipped: {each}." if (each := [*causes, source.account.describe_skipped()][0]) else ""
                raise UserError(f"{leaf_key}.data_dir: {leaf.data_dir} holds no readable sample.{cause}")
            parts.append(Part(source, leaf, share))
        return cls(parts, problems)

    def __len__(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def listing(self) -> list[list[Any]]:
        """The values that determine the sampling order and the held-out samples."""
        return [
            [part.source.listing, part.size, part.share, part.config.seed, part.config.shuffle_buffer]
            for part in self.parts
        ]

    def divide(self, cache: Path) -> tuple["ImageSet", "ImageSet | None"]:
        """Return (training, held-out) sets. Each part holds out its `val` split, else a random `heldout` share."""
        training, held = [], []
        for part in self.parts:
            config, size = part.config, len(part.source)
            validation = self._validation(part, cache)
            count = 0 if validation else min(round(config.heldout * size), MAX_HELDOUT, size - 1)
            chosen = np.sort(np.random.default_rng(config.seed).choice(size, count, replace=False))
            training.append(dataclasses.replace(part, excluded=chosen))
            if validation or count:
                held.append(validation or dataclasses.replace(part, only=chosen))
        return ImageSet(training, self.problems), ImageSet(held, self.problems) if held else None

    def following(self, counts: Sequence[int], size: int) -> list[Pick]:
        """Return the next `size` training samples, given the number already drawn from each part."""
        draws = interleave([part.share for part in self.parts], counts, size)
        return [(part, self.parts[part].shuffle[count]) for part, count in draws]

    def spread(self, limit: int) -> list[Pick]:
        """Return a fixed random subset of up to `limit` samples, in file order."""
        picks, left = [], min(limit, len(self))
        by_size = sorted(enumerate(self.parts), key=lambda each: each[1].size / each[1].share)
        for position, (number, part) in enumerate(by_size):
            count = min(round(left * part.share / sum(each.share for _, each in by_size[position:])), part.size)
            positions = np.random.default_rng(part.config.seed).choice(part.size, count, replace=False)
            picks += [(number, part.nth(int(each))) for each in positions]
            left -= count
        return sorted(picks)

    def read(
        self, pick: Pick, size: Sequence[int] | None, with_picture: bool = True, seed: int | None = None
    ) -> Sample | None:
        """Decode a sample, or report it as corrupt and return None. In navigation, a `seed` draws its context too."""
        part, index = self.parts[pick[0]], pick[1]
        try:
            picture = decode_picture(part.source.picture(index), size) if with_picture else None
            if seed is not None and isinstance(part.source, NavigationSource):
                frames, move = part.source.context(index, seed)
                return Sample(picture, None, None, np.stack([decode_picture(each, size) for each in frames]), move)
            return Sample(picture, *part.source.label_and_text(index))
        except (CorruptError, OSError) as error:
            reason = getattr(error, "strerror", None) or str(error)
            self.problems.report(part.source.describe(index), reason, part.config.strict)
            return None

    def usual_size(self, longest: int) -> tuple[int, int]:
        """Return (height, width) with the given longest side and the median aspect ratio of some pictures."""
        for limit in (MEASURED_PICTURES, 40 * MEASURED_PICTURES):
            samples = (self.read(pick, None) for pick in self.spread(limit))
            if shapes := [sample.picture.shape for sample in samples if sample and sample.picture is not None]:
                ratio = statistics.median_low(height / width for height, width, _ in shapes)
                return max(round(longest * min(ratio, 1)), 1), max(round(longest / max(ratio, 1)), 1)
        name, reason = list(self.problems.reasons.items())[-1]
        raise UserError(f"No picture in {self.parts[0].config.data_dir} can be read. {name}: {reason}.")

    def announce(self) -> None:
        """Log what each part has read, and warn of what it passed over."""
        for part in self.parts:
            logger.info("Read from %s: %s.", part.config.data_dir, part.source.account.describe("used"))
            if skipped := part.source.account.describe_skipped():
                logger.warning("Passed over in %s: %s.", part.config.data_dir, skipped)

    def _validation(self, part: Part, cache: Path) -> Part | None:
        config = part.config
        if config.splits or config.subsets or config.split != "train" or Path(str(config.data_dir)).is_file():
            return None
        try:
            found = ImageSet.open(dataclasses.replace(config, split="val"), "dataset", self.problems, cache).parts[0]
        except NoSuchSplit:
            return None
        return None if found.source.names == part.source.names else dataclasses.replace(found, share=part.share)


def stack_pictures(samples: Sequence[Sample]) -> Tensor:
    return torch.from_numpy(np.stack([sample.picture for sample in samples if sample.picture is not None]))
