"""Learning which regions move, from counts over consecutive frames."""

import numpy as np

from dreamloom.models.screen.regions import AREA, BOTTOM, COLOUR, LEFT, RIGHT, TOP, find_regions, native

BUCKETS = 2**15
LEVELS = 3  # Regions are counted by colour alone, by colour and rough size, and by colour and band of rows.
TABLES = LEVELS + 2  # They are also counted by their exact place, under two hashes, since one would often collide.
RESTING_STEPS = 300  # A region that leaves its place less often than this is scenery while it is there.
MAX_SIDE = 56  # A larger region is scenery.
MAX_MOVE = 24  # pixels in one step
CROWD = 8  # More regions of one colour or size than this, with the same shift, are likely scenery that scrolls.
PRIOR_RATE, PRIOR_STEPS = 0.25, 6.0
RESHAPING = 0.25  # the evidence of a region that changes in place
MAX_COMPARED = 1024  # changed regions in a pair of frames


@native
def bucket(first: int, second: int) -> int:
    return ((first * 40503 + second) * 2654435761 >> 13) & (BUCKETS - 1)


@native
def bucket_at(boxes: np.ndarray, region: int, level: int) -> int:
    height, width = boxes[region, BOTTOM] - boxes[region, TOP], boxes[region, RIGHT] - boxes[region, LEFT]
    detail = 0
    if level == 1:
        detail = int(np.sqrt(height)) * 64 + int(np.sqrt(width))
    elif level == 2:
        detail = (boxes[region, TOP] + boxes[region, BOTTOM]) // 32
    elif level >= LEVELS:
        detail = bucket(bucket(boxes[region, TOP] + 512 * level, boxes[region, LEFT]), height * 64 + width)
    return bucket(boxes[region, COLOUR], detail)


@native
def is_small(boxes: np.ndarray, region: int) -> bool:
    return max(boxes[region, BOTTOM] - boxes[region, TOP], boxes[region, RIGHT] - boxes[region, LEFT]) <= MAX_SIDE


@native
def move_rates(boxes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Estimate in what share of steps each region moves. `counts` [TABLES, BUCKETS, 2] holds moves and steps.

    The colour's rate is the prior of the other two, and the higher of those counts. So a player that rests in an
    unusual pose or place is still a sprite, and a score in the player's colour is not.
    """
    rates = np.zeros(len(boxes), np.float32)
    for region in range(len(boxes)):
        prior, rests = PRIOR_RATE, True
        for level in range(LEVELS, TABLES):
            index = bucket_at(boxes, region, level)
            rests &= counts[level, index, 1] > RESTING_STEPS * (counts[level, index, 0] + 1)
        for level in range(LEVELS * (is_small(boxes, region) and not rests)):
            index = bucket_at(boxes, region, level)
            rate = (counts[level, index, 0] + PRIOR_STEPS * prior) / (counts[level, index, 1] + PRIOR_STEPS)
            if level:
                rates[region] = max(rates[region], rate)
            else:
                prior = rate
    return rates


@native
def _changed(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the small regions that have no equal among `others`. Both lists are ordered by their top row."""
    changed, start = np.zeros(len(boxes), np.bool_), 0
    for region in range(len(boxes)):
        while start < len(others) and others[start, TOP] < boxes[region, TOP]:
            start += 1
        changed[region], other = is_small(boxes, region), start
        while changed[region] and other < len(others) and others[other, TOP] == boxes[region, TOP]:
            differences = 0
            for column in (LEFT, BOTTOM, RIGHT, COLOUR):
                differences += others[other, column] != boxes[region, column]
            changed[region], other = differences > 0, other + 1
    return np.flatnonzero(changed)[:MAX_COMPARED]


@native
def _moves(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return each region's evidence of having moved, from 0 to 1.

    Opposite edges must move the same way, so that a changing digit or a half-covered wall counts little.
    """
    gone, come = _changed(before, after), _changed(after, before)
    shifts, moves = np.zeros(len(gone), np.int64), np.zeros(len(before), np.float32)
    for index, region in enumerate(gone):
        best = 2.0 * MAX_MOVE
        for other in come:
            if before[region, COLOUR] == after[other, COLOUR]:
                top, left = after[other, TOP] - before[region, TOP], after[other, LEFT] - before[region, LEFT]
                bottom = after[other, BOTTOM] - before[region, BOTTOM]
                right = after[other, RIGHT] - before[region, RIGHT]
                growth = abs(np.log2((after[other, AREA] + 2) / (before[region, AREA] + 2)))
                distance = max(abs(top + bottom), abs(left + right)) / 2
                cost = distance + 2 * (abs(top - bottom) + abs(left - right))
                if cost < best and distance <= MAX_MOVE and growth < 1:
                    best, shifts[index] = cost, top * 256 + left
                    moves[region] = 1.0 if top * bottom > 0 or left * right > 0 else RESHAPING
    for index, region in enumerate(gone):
        alike = 0
        for place, other in enumerate(gone):
            similar = before[other, COLOUR] == before[region, COLOUR] or before[other, AREA] == before[region, AREA]
            alike += similar and shifts[place] == shifts[index]
        moves[region] *= min(1.0, CROWD / alike) ** 4
    return moves


@native
def count_moves(clip: np.ndarray, palette: np.ndarray, counts: np.ndarray) -> None:
    """Add the steps of one clip [T, H, W, 3] to `counts`."""
    after = find_regions(clip[0], palette).boxes
    for t in range(1, len(clip)):
        before, after = after, find_regions(clip[t], palette).boxes
        moves = _moves(before, after)
        for region in range(len(before)):
            for level in range(TABLES * is_small(before, region)):
                index = bucket_at(before, region, level)
                counts[level, index, 0] += moves[region]
                counts[level, index, 1] += 1
