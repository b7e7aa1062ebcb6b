"""Grouping the regions that move into sprites."""

from typing import NamedTuple

import numpy as np

from dreamloom.autoencoder.screen.motion import MAX_SIDE, bucket, move_rates
from dreamloom.autoencoder.screen.regions import (
    AREA,
    BOTTOM,
    CODE,
    COLOUR,
    LEFT,
    REGION,
    RIGHT,
    ROW,
    START,
    STOP,
    TOP,
    Regions,
    find_regions,
    native,
    root,
    unite,
)

MIN_RATE = 0.03  # the share of steps in which a sprite's region moves
GAP = 2  # pixels between regions that are near each other
TOGETHER = 0.7  # the share of a colour's regions that must be near another colour to be joined to it
GROUND_AREA = 1000  # pixels of a region whose colour counts as the ground's
GROUND_REACH = 8  # pixels
MAX_PARTS = 512  # moving regions in a frame


class Statistics(NamedTuple):
    """What `fit` has learned. It only ever adds to these."""

    palette: np.ndarray  # as in `extend_palette`
    moves: np.ndarray  # as in `move_rates`
    contacts: np.ndarray  # [2, BUCKETS]: moving regions by colour, and by their own and a near region's colour


@native
def _parts(rates: np.ndarray) -> np.ndarray:
    return np.flatnonzero(rates >= MIN_RATE)[:MAX_PARTS]


@native
def _near(boxes: np.ndarray, first: int, second: int) -> bool:
    dy = max(boxes[first, TOP] - boxes[second, BOTTOM], boxes[second, TOP] - boxes[first, BOTTOM])
    return max(dy, boxes[first, LEFT] - boxes[second, RIGHT], boxes[second, LEFT] - boxes[first, RIGHT]) <= GAP


@native
def count_contacts(frame: np.ndarray, statistics: Statistics) -> None:
    boxes = find_regions(frame, statistics.palette).boxes
    parts = _parts(move_rates(boxes, statistics.moves))
    for part in parts:
        statistics.contacts[0, bucket(boxes[part, COLOUR], 0)] += 1
        colours = []
        for other in parts:
            if _near(boxes, part, other) and boxes[other, COLOUR] not in colours:
                colours.append(boxes[other, COLOUR])
                statistics.contacts[1, bucket(boxes[part, COLOUR], colours[-1])] += 1


@native
def _belongs_with(colour: int, other: int, contacts: np.ndarray) -> bool:
    """Whether most regions of one colour are near one of the other. That holds for a colour that was never seen."""
    return contacts[1, bucket(colour, other)] + 1 >= TOGETHER * contacts[0, bucket(colour, 0)]


@native
def _is_by_ground(regions: Regions, part: int) -> bool:
    """Whether a large region of the same colour lies close by."""
    runs, boxes = regions
    top, left, bottom, right = boxes[part, :AREA]
    for run in range(np.searchsorted(runs[:, ROW], top - GROUND_REACH), len(runs)):
        if runs[run, ROW] >= bottom + GROUND_REACH:
            break
        is_ground = runs[run, CODE] == boxes[part, COLOUR] and boxes[runs[run, REGION], AREA] >= GROUND_AREA
        if is_ground and max(runs[run, START] - right, left - runs[run, STOP]) < GROUND_REACH:
            return True
    return False


@native
def _without_ground(regions: Regions, parts: np.ndarray, contacts: np.ndarray) -> np.ndarray:
    """Drop the pieces of ground that a sprite cuts off: those by a large region of their colour, and with a sprite."""
    boxes, is_ground = regions.boxes, np.zeros(len(parts), np.bool_)
    for index, part in enumerate(parts):
        is_ground[index] = _is_by_ground(regions, part)
    kept = np.ones(len(parts), np.bool_)
    for index, part in enumerate(parts):
        for place in range(len(parts) * is_ground[index]):
            if not is_ground[place] and _near(boxes, part, parts[place]):
                own, other = boxes[part], boxes[parts[place]]
                margin = min(
                    own[TOP] - other[TOP],
                    own[LEFT] - other[LEFT],
                    other[BOTTOM] - own[BOTTOM],
                    other[RIGHT] - own[RIGHT],
                )
                kept[index] &= margin < 0 and not _belongs_with(own[COLOUR], other[COLOUR], contacts)
    return parts[kept]


@native
def group_sprites(regions: Regions, statistics: Statistics, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each region's owner, which is 0 for scenery, and the boxes [sprites, 4] of owners 1, 2 and so on.

    Where there are more sprites than `slots`, those with the fewest moving pixels are left in the scenery.
    """
    boxes = regions.boxes
    rates = move_rates(boxes, statistics.moves)
    parts = _without_ground(regions, _parts(rates), statistics.contacts)
    parents, merged = np.arange(len(parts)).astype(np.int32), boxes[parts]
    for index, part in enumerate(parts):
        for later in range(index + 1, len(parts)):
            other = parts[later]
            if boxes[other, TOP] > boxes[part, BOTTOM] + GAP:
                break
            own, theirs, contacts = boxes[part, COLOUR], boxes[other, COLOUR], statistics.contacts
            if _near(boxes, part, other) and (
                _belongs_with(own, theirs, contacts) or _belongs_with(theirs, own, contacts)
            ):
                first, second = root(parents, index), root(parents, later)
                top, left = min(merged[first, TOP], merged[second, TOP]), min(merged[first, LEFT], merged[second, LEFT])
                bottom = max(merged[first, BOTTOM], merged[second, BOTTOM])
                right = max(merged[first, RIGHT], merged[second, RIGHT])
                if max(bottom - top, right - left) <= MAX_SIDE:
                    unite(parents, first, second)
                    merged[min(first, second), :AREA] = (top, left, bottom, right)
    weights = np.zeros(len(parts), np.float32)
    for index, part in enumerate(parts):
        weights[root(parents, index)] += rates[part] * np.sqrt(boxes[part, AREA])
    kept = np.argsort(-weights, kind="mergesort")[: min(slots, np.count_nonzero(weights))]
    numbers, owners = np.zeros(len(parts), np.int32), np.zeros(len(boxes), np.int32)
    for number, index in enumerate(kept):
        numbers[index] = number + 1
    for index, part in enumerate(parts):
        owners[part] = numbers[root(parents, index)]
    return owners, merged[kept]
