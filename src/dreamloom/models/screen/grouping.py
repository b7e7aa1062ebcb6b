"""Grouping the regions that move into sprites."""

from typing import NamedTuple

import numpy as np

from dreamloom.models.screen.backdrop import is_backdrop
from dreamloom.models.screen.motion import MAX_SIDE, bucket, move_rates
from dreamloom.models.screen.regions import (
    AREA,
    BOTTOM,
    COLOUR,
    LEFT,
    RIGHT,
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
SLOWER = 2.5  # the ratio of rates from which two regions do not move together
MAX_PARTS = 512  # moving regions in a frame


class Statistics(NamedTuple):
    """What `fit` has learned. It only ever adds to these."""

    palette: np.ndarray  # as in `extend_palette`
    moves: np.ndarray  # as in `move_rates`
    covers: np.ndarray  # as in `count_covers`
    contacts: np.ndarray  # [2, BUCKETS]: moving regions by colour, and by their own and a near region's colour


@native
def _parts(boxes: np.ndarray, rates: np.ndarray, covers: np.ndarray) -> np.ndarray:
    moves = rates >= MIN_RATE
    for region in range(len(boxes)):
        moves[region] = moves[region] and not is_backdrop(boxes, region, rates[region], covers)
    return np.flatnonzero(moves)[:MAX_PARTS]


@native
def _near(boxes: np.ndarray, first: int, second: int) -> bool:
    dy = max(boxes[first, TOP] - boxes[second, BOTTOM], boxes[second, TOP] - boxes[first, BOTTOM])
    return max(dy, boxes[first, LEFT] - boxes[second, RIGHT], boxes[second, LEFT] - boxes[first, RIGHT]) <= GAP


@native
def count_contacts(frame: np.ndarray, statistics: Statistics) -> None:
    boxes = find_regions(frame, statistics.palette).boxes
    parts = _parts(boxes, move_rates(boxes, statistics.moves), statistics.covers)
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
def _lies_behind(boxes: np.ndarray, rates: np.ndarray, part: int, other: int) -> bool:
    """Whether a region is larger than the other and moves far less often, as a tunnel does with the mole in it."""
    return boxes[part, AREA] > boxes[other, AREA] and SLOWER * rates[part] < rates[other]


@native
def group_sprites(regions: Regions, statistics: Statistics, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each region's owner, which is 0 for scenery, and the boxes [sprites, 4] of owners 1, 2 and so on.

    Where there are more sprites than `slots`, those with the fewest moving pixels are left in the scenery.
    """
    boxes = regions.boxes
    rates = move_rates(boxes, statistics.moves)
    parts = _parts(boxes, rates, statistics.covers)
    parents, merged = np.arange(len(parts)).astype(np.int32), boxes[parts]
    for index, part in enumerate(parts):
        for later in range(index + 1, len(parts)):
            other = parts[later]
            if boxes[other, TOP] > boxes[part, BOTTOM] + GAP:
                break
            own, theirs, contacts = boxes[part, COLOUR], boxes[other, COLOUR], statistics.contacts
            if (
                _near(boxes, part, other)
                and (_belongs_with(own, theirs, contacts) or _belongs_with(theirs, own, contacts))
                and not (_lies_behind(boxes, rates, part, other) or _lies_behind(boxes, rates, other, part))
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
