"""Assigning blobs to slots, so that an object keeps its slot from frame to frame.

Naive Bayes classifies each blob's kind from a single frame. A kind's members fill its slots in screen order.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from dreamloom.models.objects.blobs import COLOURS, Blobs
from dreamloom.models.objects.kinds import BINS, EDGES, featurise, find_kinds, histogram, match, ranks_within

MIN_OCCUPANCY = 0.03  # the minimum fraction of frames in which a slot is occupied
MIN_MOTION = 0.015  # the minimum fraction of steps in which a kind moves independently


class Slots(NamedTuple):
    """The kind classifier and the slot layout. Kind 0 is the scenery, and also marks an unused slot."""

    tables: np.ndarray  # [slots + 1, bins]: log-likelihoods of the features, with the log-prior added to colour's
    axes: np.ndarray  # [slots + 1]: the axis (y or x) along which a kind's members are ordered
    kinds: np.ndarray  # [slots]
    ranks: np.ndarray  # [slots]: the slot's rank among the members of its kind

    @classmethod
    def of(
        cls, blobs: Blobs, joins: np.ndarray, clips: int, length: int, shape: tuple[int, int], count: int
    ) -> "Slots":
        features = featurise(blobs, shape)
        first, second = match(blobs, length)
        kind, motion = find_kinds(blobs, features, first, second, joins, MIN_OCCUPANCY * clips * length)
        members = np.zeros((kind.max(initial=0) + 1, clips * length), int)
        np.add.at(members, (kind, blobs.frame), 1)
        occupancy = (members[1:, :, None] > np.arange(count)).mean(1)
        motion = motion[1:, None]
        # Priority = occupancy × motion / √(1 + rank), so a kind's first member precedes another kind's later ones.
        eligible = (occupancy >= MIN_OCCUPANCY) & (motion >= MIN_MOTION)
        priority = (occupancy * motion / np.sqrt(1 + np.arange(count)) * eligible).ravel()
        chosen, ranks = np.divmod(np.argsort(-priority, kind="stable")[: min(count, np.count_nonzero(priority))], count)
        kept, kinds = np.unique(chosen + 1, return_inverse=True)
        kind = np.where(np.isin(kind, kept), kept.searchsorted(kind) + 1, 0)
        tables = np.full((count + 1, EDGES[-1]), -1e4, np.float32)
        axes = np.zeros(count + 1, int)
        for each in range(len(kept) + 1):
            tables[each] = _log_table(features[kind == each], 0.01 if each else 0.2)
            axes[each] = _ordering_axis(blobs, kind == each, first, second)
        return cls(tables, axes, *(np.pad(values, (0, count - len(values))) for values in (kinds + 1, ranks)))

    def fill(self, blobs: Blobs, frames: int, shape: tuple[int, int]) -> np.ndarray:
        """Return the blob in each slot, or −1, as [frames, slots]. Surplus members of a kind drop out by likelihood."""
        scores = self.tables.T[featurise(blobs, shape)].sum(1)
        kind, count = scores.argmax(1), len(self.kinds)
        group = blobs.frame * (count + 1) + kind
        capacity = np.bincount(self.kinds, minlength=count + 1) * (np.arange(count + 1) > 0)
        kept = np.flatnonzero(ranks_within(group, -scores.max(1)) < capacity[kind])
        found = np.full((frames, count + 1, count), -1)
        rank = ranks_within(group[kept], blobs.centre[kept, self.axes[kind[kept]]])
        found[blobs.frame[kept], kind[kept], rank] = kept
        return found[:, self.kinds, self.ranks]

    def aligned(self, agreement: np.ndarray) -> "Slots":
        """Permute the slots to match an earlier fit. `agreement[i, j]` counts frames where old slot i is new slot j."""
        order = linear_sum_assignment(agreement, maximize=True)[1]
        return self._replace(kinds=self.kinds[order], ranks=self.ranks[order])


def _log_table(features: np.ndarray, smoothing: float) -> np.ndarray:
    table = np.log((1 - smoothing) * histogram(features) + smoothing / np.repeat(BINS, BINS))
    table[:COLOURS] += np.log(len(features) + 1)
    return table


def _ordering_axis(blobs: Blobs, members: np.ndarray, first: np.ndarray, second: np.ndarray) -> int:
    """Return the axis along which the members' order changes less often."""
    linked, swaps = members[first] & members[second], []
    for axis in range(2):
        rank = ranks_within(np.where(members, blobs.frame, -1), blobs.centre[:, axis])
        swaps.append(np.count_nonzero((rank[first] != rank[second]) & linked))
    return int(swaps[1] < swaps[0])
