"""An image set: one source or a weighted mix of sources, and the order in which its samples are drawn.

The order is a pure function of the number of samples drawn, so a run resumes exactly.
"""

import dataclasses
import functools
import itertools
import logging
import statistics
import threading
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dreamloom.config.schema import DatasetConfig, leaves
from dreamloom.core.errors import UserError
from dreamloom.datasets.images.decode import CorruptError, decode_picture, reason_of
from dreamloom.datasets.images.find import cache_folder, open_source
from dreamloom.datasets.images.navigation import NavigationSource
from dreamloom.datasets.images.source import ImageSource

logger = logging.getLogger(__name__)

MEASURED_PICTURES = 25
MAX_LOGGED = 20

Pick = tuple[int, int]  # the index of a part in a mix, and of a sample in that part's source


class ImageSample(NamedTuple):
    picture: np.ndarray | None  # uint8 [H, W, 3]
    label: str | None
    text: str | None
    context: np.ndarray | None = None  # in navigation, the earlier frames [K, H, W, 3]
    move: np.ndarray | None = None  # and the move [4] from the last of them


class SkippedFiles:
    """Unreadable images and shards. Each is counted once, and the first few are logged."""

    def __init__(self, quiet: bool = False) -> None:
        self.reasons: dict[str, str] = {}
        self._quiet, self._lock = quiet, threading.Lock()

    def report(self, name: str, reason: str, strict: bool) -> None:
        if strict:
            raise UserError(f"{name} cannot be read: {reason}. Move it out of the data set, or drop dataset.strict.")
        with self._lock:
            logs = name not in self.reasons and not self._quiet
            self.reasons.setdefault(name, reason)
            if logs and len(self.reasons) <= MAX_LOGGED:
                logger.warning("Skipping %s: %s.", name, reason)
            elif logs and len(self.reasons) == MAX_LOGGED + 1:
                logger.warning("More files are skipped. The run's eval/skipped.json will list them all.")


@dataclass
class MixPart:
    source: ImageSource
    config: DatasetConfig
    key: str  # in the config
    share: float
    excluded: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    barred: frozenset[int] = frozenset()  # held-out identities, which a source too large to hash checks as it reads
    only: np.ndarray | None = None  # a held-out part's sample indices; such a part is only evaluated

    def __post_init__(self) -> None:
        bounds = np.arange(len(self.source) + 1) if self.source.random_access else self.source.bounds
        self.shuffle = Shuffle(bounds, self.excluded, self.config.shuffle_buffer, self.config.seed)
        self.size = len(self.shuffle if self.only is None else self.only)

    def nth(self, position: int) -> int:
        return self.shuffle.nth(position) if self.only is None else int(self.only[position])


@dataclass(eq=False)
class ImageSet:
    parts: list[MixPart]
    skipped: SkippedFiles
    by_position: bool = False  # true for a run whose checkpoints record no held-out identities

    @classmethod
    def open(cls, config: DatasetConfig, key: str, skipped: SkippedFiles, cache: Path | None = None) -> "ImageSet":
        if config.mix and (config.split != "train" or config.splits or config.subsets or config.type):
            raise UserError(f"{key} is a mix, which has no split, splits, subsets or type. Set those for each set.")
        parts = []
        for leaf, leaf_key, share in leaves(config, key):
            source = open_source(leaf, leaf_key, cache or cache_folder(config))
            for name, reason in source.damaged.items():
                skipped.report(name, reason, leaf.strict)
            if not len(source):
                first = next(map(": ".join, source.damaged.items()), source.account.describe_skipped())
                cause = f" Skipped: {first}." if first else ""
                raise UserError(f"{leaf_key}.data_dir: {leaf.data_dir} holds no readable sample.{cause}")
            parts.append(MixPart(source, leaf, leaf_key, share))
        return cls(parts, skipped)

    def __len__(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def epoch_size(self) -> int:
        """The samples in an epoch: the weighted mean of a mix's sizes, as in RAEv2. An inner mix counts as its sum."""
        if self.by_position:  # The run's schedule began with the sum.
            return len(self)
        entries = [list(parts) for _, parts in itertools.groupby(self.parts, lambda part: part.key.partition("]")[0])]
        return round(sum(sum(part.share for part in each) * sum(part.size for part in each) for each in entries))

    @property
    def listing(self) -> list[list[Any]]:
        """For each part, the values that determine the sampling order and the held-out samples."""
        return [
            [part.source.listing, part.size, part.share, part.config.seed, part.config.shuffle_buffer]
            + ([] if self.by_position else [part.config.heldout, zlib.crc32(part.excluded.astype("<i8").tobytes())])
            for part in self.parts
        ]

    def next_picks(self, counts: Sequence[int], size: int) -> list[Pick]:
        """Return the next `size` training samples, given the number already drawn from each part.

        The part that is furthest behind its share goes next, so every batch has about the mix's proportions.
        """
        taken, picks = list(counts), []
        for _ in range(size):
            part = min(range(len(taken)), key=lambda each: (taken[each] + 0.5) / self.parts[each].share)
            picks.append((part, self.parts[part].shuffle[taken[part]]))
            taken[part] += 1
        return picks

    def subset(self, limit: int) -> list[Pick]:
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
    ) -> ImageSample | None:
        """Decode a sample, or return None if it is corrupt or barred. In navigation, `seed` draws its context too."""
        part, index = self.parts[pick[0]], pick[1]
        if part.barred and part.source.identity(index) in part.barred:
            return None
        try:
            picture = decode_picture(part.source.picture(index), size) if with_picture else None
            if seed is not None and isinstance(part.source, NavigationSource):
                frames, move = part.source.context(index, seed)
                return ImageSample(picture, None, None, np.stack([decode_picture(each, size) for each in frames]), move)
            return ImageSample(picture, *part.source.label_and_text(index))
        except (CorruptError, OSError) as error:
            self.skipped.report(part.source.describe(index), reason_of(error), part.config.strict)
            return None

    def median_size(self, longest: int) -> tuple[int, int]:
        """Return (height, width) with the given longest side and the median aspect ratio of some images."""
        for limit in (MEASURED_PICTURES, 40 * MEASURED_PICTURES):
            samples = (self.read(pick, None) for pick in self.subset(limit))
            if shapes := [sample.picture.shape for sample in samples if sample and sample.picture is not None]:
                ratio = statistics.median_low(height / width for height, width, _ in shapes)
                return max(round(longest * min(ratio, 1)), 1), max(round(longest / max(ratio, 1)), 1)
        name, reason = list(self.skipped.reasons.items())[-1]
        raise UserError(f"No picture in {self.parts[0].config.data_dir} can be read. {name}: {reason}.")

    def log_inventory(self) -> None:
        """Log what each part has read, and warn of what it passed over."""
        for part in self.parts:
            logger.info("Read from %s: %s.", part.config.data_dir, part.source.account.describe("used"))
            if skipped := part.source.account.describe_skipped():
                logger.warning("Passed over in %s: %s.", part.config.data_dir, skipped)


class Shuffle:
    """Permutes the shards in each epoch, then shuffles within blocks of `buffer` samples.

    An epoch has every sample once, except those in `excluded`. A buffer of 0 keeps the files' order.
    """

    def __init__(self, bounds: np.ndarray, excluded: np.ndarray, buffer: int, seed: int) -> None:
        self.buffer, self.seed = buffer, seed
        # Positions in this class do not count the excluded samples.
        self._bounds = bounds - np.searchsorted(excluded, bounds)
        self._gaps = excluded - np.arange(len(excluded))
        self._epoch = functools.lru_cache(2)(self._plan_epoch)
        self._block = functools.lru_cache(2)(self._plan_block)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, count: int) -> int:
        """The index of the sample drawn after `count` others."""
        epoch, position = divmod(count, len(self))
        if not self.buffer:
            return self.nth(position)
        block, within = divmod(position, self.buffer)
        return self.nth(int(self._block(epoch, block)[within]))

    def nth(self, position: int) -> int:
        """The index of the sample at `position` in file order, skipping excluded samples."""
        return position + int(np.searchsorted(self._gaps, position, side="right"))

    def _plan_epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        shards = np.random.default_rng([self.seed, epoch]).permutation(len(self._bounds) - 1)
        return shards, np.cumsum(np.concatenate([[0], np.diff(self._bounds)[shards]]))

    def _plan_block(self, epoch: int, block: int) -> np.ndarray:
        shards, starts = self._epoch(epoch)
        positions = np.arange(block * self.buffer, min((block + 1) * self.buffer, len(self)))
        which = np.searchsorted(starts, positions, side="right") - 1
        samples = self._bounds[shards[which]] + positions - starts[which]
        return np.random.default_rng([self.seed, epoch, block + 1]).permutation(samples)
