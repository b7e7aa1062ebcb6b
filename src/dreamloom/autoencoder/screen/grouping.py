"""Grouping the regions that move into sprites."""

from typing import NamedTuple

import numpy as np

from dreamloom.autoencoder.screen.motion import MAX_SIDE, bucket, move_rates
from dreamloom.autoencoder.screen.regions import (
    AREA,
    BOTTOM,
    COLOUR,
    LEFT,
    RIGHT,
    TOP,
    find_regions,
    native,
    root,
    unite,
)

MIN_RATE = 0.03  # the share of steps in which a sprite's region moves
GAP = 2  # pixels between regions that are near each other
GROUND_AREA = 1000  # pixels of a region whose colour counts as the ground's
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
    return 2 * contacts[1, bucket(colour, other)] + 2 >= contacts[0, bucket(colour, 0)]


@native
def _without_ground(boxes: np.ndarray, parts: np.ndarray, contacts: np.ndarray) -> np.ndarray:
    """Drop the pieces of ground that a sprite cuts off: those in a large region's colour that belong with a sprite."""
    is_ground = np.zeros(len(parts), np.bool_)
    for region in range(len(boxes)):
        for index in range(len(parts) * (boxes[region, AREA] >= GROUND_AREA)):
            is_ground[index] |= boxes[parts[index], COLOUR] == boxes[region, COLOUR]
    kept = np.ones(len(parts), np.bool_)
    for index, part in enumerate(parts):
        for place in range(len(parts) * is_ground[index]):
            if not is_ground[place] and _near(boxes, part, parts[place]):
                kept[index] &= not _belongs_with(boxes[part, COLOUR], boxes[parts[place], COLOUR], contacts)
    return parts[kept]


@native
def group_sprites(boxes: np.ndarray, statistics: Statistics, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each region's owner, which is 0 for scenery, and the boxes [sprites, 4] of owners 1, 2 and so on.

    Where there are more sprites than `slots`, those with the fewest moving pixels are left in the scenery.
    """
    rates = move_rates(boxes, statistics.moves)
    parts = _without_ground(boxes, _parts(rates), statistics.contacts)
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
