"""Assigning blobs to slots, so that an object keeps its slot from frame to frame.

Fitting tracks blobs through short clips, and clusters the tracks into *kinds* by appearance and screen region.
Naive Bayes then classifies each blob's kind from a single frame. A kind's members fill its slots in screen order.
"""

import itertools
from typing import NamedTuple, Self

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.optimize import linear_sum_assignment

from dreamloom.models.objects.blobs import COLOURS, Blobs, components, index_ranges

MIN_OCCUPANCY = 0.03  # the minimum fraction of frames in which a slot is occupied
MIN_MOTION = 0.015  # the minimum fraction of steps in which a kind moves independently

SIZE_BINS, POSITION_BINS = 32, 48
BINS = (COLOURS, SIZE_BINS, SIZE_BINS, POSITION_BINS, POSITION_BINS)
EDGES = np.cumsum((0, *BINS))
MAX_MOVE = 40  # the largest move per step, in pixels, that is still tracked


class Slots(NamedTuple):
    """The kind classifier and the slot layout. Kind 0 is the scenery, and also marks an unused slot."""

    tables: np.ndarray  # [slots + 1, bins]: log-likelihoods of the features, with the log-prior added to colour's
    axes: np.ndarray  # [slots + 1]: the axis (y or x) along which a kind's members are ordered
    kinds: np.ndarray  # [slots]
    ranks: np.ndarray  # [slots]: the slot's rank among the members of its kind

    @classmethod
    def fit(cls, blobs: Blobs, joins: np.ndarray, clips: int, length: int, shape: tuple[int, int], count: int) -> Self:
        """Find the kinds in `clips` clips of `length` frames of this `shape`, and share `count` slots among them."""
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


def find_kinds(
    blobs: Blobs, features: np.ndarray, first: np.ndarray, second: np.ndarray, joins: np.ndarray, min_blobs: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each blob's kind (0 for scenery), and each kind's fraction of steps with independent motion.

    `first` and `second` come from `match`. A kind needs about `min_blobs` blobs.
    """
    tracks, moves = components(len(features), first, second), _independent_motion(blobs, first, second)
    moving = np.bincount(tracks[first], moves > 0, tracks.max(initial=-1) + 1) > 1  # One move may be a mismatch.
    kind = _without_parts(blobs, _grow_kinds(features, tracks, moving, joins, min_blobs / 2))
    kind = _merge_exclusive(blobs, _split_by_colour(blobs, kind, tracks, first, second, min_blobs))
    return kind, _group_means(kind[first], moves, kind.max(initial=0) + 1)


def featurise(blobs: Blobs, shape: tuple[int, int]) -> np.ndarray:
    """Return [blobs, 5]: the bins of colour, height, width, y and x, as indices into the concatenated histogram."""
    size = np.minimum(4 * np.log2(blobs.size), SIZE_BINS - 1)
    return np.column_stack([blobs.colour, size, blobs.centre * POSITION_BINS / shape]).astype(int) + EDGES[:-1]


def match(blobs: Blobs, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Match blobs in consecutive frames: identical ones first, then mutual nearest neighbours."""
    keys = np.column_stack([blobs.frame // length, blobs.colour, blobs.corner, blobs.size, blobs.frame])
    order = np.lexsort(keys.T[::-1])
    still = (np.diff(keys[order], axis=0) == (0, 0, 0, 0, 0, 0, 1)).all(1)
    before, after = order[:-1][still], order[1:][still]
    ending = np.setdiff1d(np.flatnonzero((blobs.frame + 1) % length), before)
    beginning = np.setdiff1d(np.arange(len(keys)), after)
    frames, next_frames = blobs.frame[beginning], blobs.frame[ending] + 1
    first, second = index_ranges(frames.searchsorted(next_frames), frames.searchsorted(next_frames, "right"))
    first, second = ending[first], beginning[second]
    cost = np.abs(blobs.centre[first] - blobs.centre[second]).max(1) / MAX_MOVE
    cost += np.abs(np.log2((blobs.size[first] + 2) / (blobs.size[second] + 2))).sum(1) / 2
    cost += (blobs.colour[first] != blobs.colour[second]) / 3
    best = (cost < 1) & (ranks_within(first, cost) == 0) & (ranks_within(second, cost) == 0)
    return np.concatenate([before, first[best]]), np.concatenate([after, second[best]])


def histogram(features: np.ndarray) -> np.ndarray:
    """Return the frequency of each feature bin. Size and position bins are smoothed with the kernel [1, 2, 1] / 4."""
    colours, *others = np.split(np.bincount(features.ravel(), minlength=EDGES[-1]), EDGES[1:-1])
    smoothed = [(counts + uniform_filter1d(3 * counts, 3)) / 4 for counts in others]
    return np.concatenate([colours, *smoothed]) / max(len(features), 1)


def ranks_within(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the rank of each value within its group, from 0."""
    order = np.lexsort((values, groups))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return ranks


def _independent_motion(blobs: Blobs, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Score each match: 0 at rest, and 1/n for each of n blobs with the same shift, as in a scrolling background.

    Opposite edges must move in the same direction, so a changing digit does not count as moving.
    """
    shift = blobs.corner[second] - blobs.corner[first]
    moved = (shift * (shift + blobs.size[second] - blobs.size[first]) > 0).any(1)
    group = np.unique(np.column_stack([blobs.frame[first], shift * moved[:, None]]), axis=0, return_inverse=True)[1]
    return moved / np.bincount(group)[group]


def _grow_kinds(
    features: np.ndarray, tracks: np.ndarray, moving: np.ndarray, joins: np.ndarray, min_blobs: float
) -> np.ndarray:
    """Return each blob's kind, by region growing from the most frequent features among moving blobs.

    A kind absorbs tracks of partly similar appearance: moving ones in its rows or columns, and static ones in both.
    """
    kinds, unassigned, number = np.zeros(len(moving), int), np.ones_like(moving), 0
    cell = np.unique(features // (1, 1, 1, 4, 4), axis=0, return_inverse=True)[1]
    while len(seeds := np.flatnonzero((unassigned & moving)[tracks])) >= min_blobs:
        joining, members = tracks[seeds[cell[seeds] == np.bincount(cell[seeds]).argmax()]], np.zeros_like(unassigned)
        own, track = features[unassigned[tracks]], tracks[unassigned[tracks]]
        while not members[joining].all():
            members[joining] = True
            frequencies = histogram(own[members[track]])
            frequencies[:COLOURS] = joins @ frequencies[:COLOURS]
            matches = frequencies[own] > (0.02, 0.005, 0.005, 0, 0)
            inside = matches[:, :3].all(1) & (matches[:, 3:].sum(1) + moving[track] > 1)
            joining = np.flatnonzero(_group_means(track, inside) > 0.25)
        unassigned &= ~members
        if (members & moving)[tracks].sum() >= min_blobs:
            kinds[members] = number = number + 1
    return kinds[tracks]


def _without_parts(blobs: Blobs, kind: np.ndarray) -> np.ndarray:
    """Reassign to the scenery each kind that is mostly attached to a much larger blob, such as a wheel."""
    movers = np.flatnonzero(kind)
    frames = blobs.frame[movers]
    small, large = movers[np.stack(index_ranges(frames.searchsorted(frames), frames.searchsorted(frames, "right")))]
    gap = np.abs(blobs.centre[small] - blobs.centre[large]) - (blobs.size[small] + blobs.size[large]) / 2
    attached = np.isin(np.arange(len(kind)), small[(gap.max(1) <= 2) & (4 * blobs.area[small] < blobs.area[large])])
    return kind * (_group_means(kind, attached) < 0.6)[kind]


def _split_by_colour(
    blobs: Blobs, kind: np.ndarray, tracks: np.ndarray, first: np.ndarray, second: np.ndarray, min_blobs: float
) -> np.ndarray:
    """Split off each colour that is stable along tracks and co-occurs with the other colours of its kind.

    A mismatch at a collision can otherwise merge the player with its enemies.
    """
    kind, kind_colour = kind.copy(), kind * COLOURS + blobs.colour
    for each in np.flatnonzero(np.bincount(kind_colour)[COLOURS:] >= min_blobs) + COLOURS:
        own, same_kind = kind_colour == each, kind == each // COLOURS
        stable = (own[first] & own[second]).sum() > 0.9 * (own[first] | own[second]).sum()
        if stable and np.isin(blobs.frame[own], blobs.frame[same_kind & ~own]).mean() > 0.5:
            kind[same_kind & (_group_means(tracks, own) > 0.5)[tracks]] = kind.max() + 1
    return kind


def _merge_exclusive(blobs: Blobs, kind: np.ndarray) -> np.ndarray:
    """Merge kinds of one colour that rarely share a frame, such as a slow ball and a fast, elongated one."""
    kind = kind.copy()
    for earlier, later in itertools.combinations(np.unique(kind[kind > 0]), 2):
        pair = (kind == earlier, kind == later)
        if all(each.any() for each in pair):
            colours = [np.bincount(blobs.colour[each], minlength=COLOURS) / each.sum() for each in pair]
            fewer, more = sorted((blobs.frame[each] for each in pair), key=len)
            if np.minimum(*colours).sum() > 0.5 and np.isin(fewer, more).mean() < 0.1:
                kind[pair[1]] = earlier
    return kind


def _group_means(groups: np.ndarray, values: np.ndarray, count: int = 0) -> np.ndarray:
    return np.bincount(groups, values, count) / np.maximum(np.bincount(groups, minlength=count), 1)
