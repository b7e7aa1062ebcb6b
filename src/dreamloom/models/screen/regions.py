"""Segmenting a frame into *regions*, which are connected pixels of one colour, and counting how regions move.

*Backdrop* regions are pieces of ground or wall. They only seem to move, as sprites cut them off.
"""

from typing import NamedTuple, Self

import numpy as np
from numba import njit

from dreamloom.models.screen.latent import BASE

CODES = BASE**3
ROW, START, STOP, CODE, REGION = range(5)  # the columns of a run, which is a stretch of one colour in one row
TOP, LEFT, BOTTOM, RIGHT, AREA, COLOUR = range(6)  # the columns of a region

jit = njit(cache=True, nogil=True, error_model="numpy")

BUCKETS = 2**15
LEVELS = 3  # Regions are counted by colour alone, by colour and rough size, and by colour and band of rows.
TABLES = LEVELS + 2  # They are also counted by their exact place, under two hashes, since one would often collide.
RESTING_STEPS = 300  # A region that leaves its place less often than this is scenery while it is there.
MAX_SIDE = 56  # A larger region is scenery.
MAX_MOVE = 24  # pixels in one step
MAX_ALIKE = 8  # More regions of one colour or size than this, with the same shift, are likely scenery that scrolls.
PRIOR_RATE, PRIOR_STEPS = 0.25, 6.0
RESHAPING = 0.25  # the evidence of a region that changes in place
MAX_COMPARED = 1024  # changed regions in a pair of frames

COVER_LEVELS = 2  # by colour, and by colour and rough size
COVER_ROWS = 12  # rows above and below a region
# On average a sprite's colour fills less than this share of those rows: if it never moves, and if it always does.
RESTING_COVER, MOVING_COVER = 0.04, 0.24
PRIOR_REGIONS = 3.0
MIN_RATE = 0.03  # the share of steps in which a sprite's region moves
GAP = 2  # pixels between regions that are near each other
MAX_MOVING = 512  # moving regions in a frame


class RegionCounts(NamedTuple):
    """The counts from which regions are classified. Each fit adds to them."""

    palette: np.ndarray  # as in `extend_palette`
    moves: np.ndarray  # as in `move_rates`
    covers: np.ndarray  # as in `count_covers`
    contacts: np.ndarray  # [2, BUCKETS]: moving regions by colour, and by their own and a near region's colour

    @classmethod
    def empty(cls) -> Self:
        shapes = (TABLES, BUCKETS, 2), (COVER_LEVELS, BUCKETS, 2), (2, BUCKETS)
        return cls(np.full(CODES, -1, np.int32), *(np.zeros(shape, np.float32) for shape in shapes))

    def add(self, videos: np.ndarray) -> None:
        """Add the counts of RGB clips [B, T, H, W, 3], in place."""
        extend_palette(self.palette, np.ascontiguousarray(videos[:, 0]))
        for clip in videos:
            count_moves(clip, self.palette, self.moves)
            for frame in clip[::4]:
                count_covers(find_regions(frame, self.palette), self.covers)
        for frame in videos.reshape(-1, *videos.shape[2:]):
            count_contacts(frame, self)


class Regions(NamedTuple):
    runs: np.ndarray  # [runs, 5], in reading order
    boxes: np.ndarray  # [regions, 6]


def colour_codes(pixels: np.ndarray) -> np.ndarray:
    """Quantise RGB bytes [..., 3] to words of three digits."""
    red, green, blue = ((pixels[..., channel] >> 2).astype(np.int32) for channel in range(3))
    return red | green << 6 | blue << 12


def extend_palette(palette: np.ndarray, frames: np.ndarray) -> None:
    """Map the free codes next to each new colour to it, most frequent first, so that rounding splits no region.

    `palette` [CODES] holds the code that stands for each code, or −1.
    """
    counts = np.bincount(colour_codes(frames).ravel(), minlength=CODES)
    cube = palette.reshape(BASE, BASE, BASE)
    for code in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        if palette[code] < 0:
            near = cube[tuple(slice(max(digit - 1, 0), digit + 2) for digit in np.unravel_index(code, cube.shape))]
            near[near < 0] = code


@jit
def root(parents: np.ndarray, node: int) -> int:
    """Find a node's root in a union-find forest."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@jit
def unite(parents: np.ndarray, first: int, second: int) -> None:
    """Join two trees under the lower root."""
    first, second = root(parents, first), root(parents, second)
    parents[max(first, second)] = min(first, second)


@jit
def _runs(frame: np.ndarray, palette: np.ndarray) -> np.ndarray:
    height, width = frame.shape[:2]
    runs, count = np.empty((height * width, 5), np.int32), 0
    for y in range(height):
        row, last, code = frame[y].ravel(), -1, -1
        for x in range(width):
            pixel = row[3 * x] | row[3 * x + 1] << 8 | row[3 * x + 2] << 16
            if pixel != last:
                last, own = pixel, (pixel >> 2 & 63) | (pixel >> 10 & 63) << 6 | (pixel >> 18) << 12
                own = palette[own] if palette[own] >= 0 else own
                if own != code:
                    if x:
                        runs[count - 1, STOP] = x
                    runs[count, ROW], runs[count, START], runs[count, STOP], runs[count, CODE] = y, x, width, own
                    code, count = own, count + 1
    return runs[:count]


@jit
def find_regions(frame: np.ndarray, palette: np.ndarray) -> Regions:
    """Find the 8-connected regions of a frame [H, W, 3]."""
    runs = _runs(frame, palette)
    parents, above, row_start = np.arange(len(runs)).astype(np.int32), 0, 0
    for run in range(len(runs)):
        if runs[run, START] == 0:
            above, row_start = row_start, run
        while above < row_start and runs[above, STOP] < runs[run, START]:
            above += 1
        other = above
        while other < row_start and runs[other, START] <= runs[run, STOP]:
            if runs[other, CODE] == runs[run, CODE]:
                unite(parents, other, run)
            other += 1
    boxes, count = np.empty((len(runs), 6), np.int32), 0
    for run in range(len(runs)):
        y, start, stop, first = runs[run, ROW], runs[run, START], runs[run, STOP], root(parents, run)
        if first == run:
            region, count = count, count + 1
            boxes[region, TOP], boxes[region, LEFT], boxes[region, RIGHT] = y, start, stop
            boxes[region, AREA], boxes[region, COLOUR] = 0, runs[run, CODE]
        else:
            region = runs[first, REGION]
        runs[run, REGION], boxes[region, BOTTOM] = region, y + 1
        boxes[region, LEFT], boxes[region, RIGHT] = min(boxes[region, LEFT], start), max(boxes[region, RIGHT], stop)
        boxes[region, AREA] += stop - start
    return Regions(runs, boxes[:count])


@jit
def bucket(first: int, second: int) -> int:
    return ((first * 40503 + second) * 2654435761 >> 13) & (BUCKETS - 1)


@jit
def bucket_at(boxes: np.ndarray, region: int, level: int) -> int:
    """Hash a region's colour with the detail that the table of this `level` counts by."""
    height, width = boxes[region, BOTTOM] - boxes[region, TOP], boxes[region, RIGHT] - boxes[region, LEFT]
    detail = 0
    if level == 1:
        detail = int(np.sqrt(height)) * 64 + int(np.sqrt(width))
    elif level == 2:
        detail = (boxes[region, TOP] + boxes[region, BOTTOM]) // 32
    elif level >= LEVELS:
        detail = bucket(bucket(boxes[region, TOP] + 512 * level, boxes[region, LEFT]), height * 64 + width)
    return bucket(boxes[region, COLOUR], detail)


@jit
def is_small(boxes: np.ndarray, region: int) -> bool:
    return max(boxes[region, BOTTOM] - boxes[region, TOP], boxes[region, RIGHT] - boxes[region, LEFT]) <= MAX_SIDE


@jit
def move_rates(boxes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Estimate in what share of steps each region moves. `counts` [TABLES, BUCKETS, 2] holds moves and steps.

    The result is the higher of the rates by size and by band of rows, each with the colour's rate as its prior. So a
    player that rests in an unusual pose or place is still a sprite, and a score in the player's colour is not.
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


@jit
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


@jit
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
        moves[region] *= min(1.0, MAX_ALIKE / alike) ** 4
    return moves


@jit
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


@jit
def count_covers(regions: Regions, covers: np.ndarray) -> None:
    """Add each small region's *cover*, the share of the nearby rows that has its colour, to `covers`.

    `covers` [COVER_LEVELS, BUCKETS, 2] holds the sum of the covers and their number.
    """
    runs, boxes = regions
    starts = np.searchsorted(runs[:, ROW].copy(), np.arange(runs[-1, ROW] + COVER_ROWS + 2))
    for region in range(len(boxes)):
        if is_small(boxes, region):
            own = total = 0
            for run in range(
                starts[max(boxes[region, TOP] - COVER_ROWS, 0)], starts[boxes[region, BOTTOM] + COVER_ROWS]
            ):
                total += runs[run, STOP] - runs[run, START]
                own += (runs[run, STOP] - runs[run, START]) * (runs[run, CODE] == boxes[region, COLOUR])
            for level in range(COVER_LEVELS):
                covers[level, bucket_at(boxes, region, level), 0] += own / total
                covers[level, bucket_at(boxes, region, level), 1] += 1


@jit
def is_backdrop(boxes: np.ndarray, region: int, rate: float, covers: np.ndarray) -> bool:
    cover = 0.0
    for level in range(COVER_LEVELS):
        index = bucket_at(boxes, region, level)
        cover = (covers[level, index, 0] + PRIOR_REGIONS * cover) / (covers[level, index, 1] + PRIOR_REGIONS)
    return cover > RESTING_COVER + rate * (MOVING_COVER - RESTING_COVER)


@jit
def moving_regions(boxes: np.ndarray, rates: np.ndarray, covers: np.ndarray) -> np.ndarray:
    """Return the indices of the regions that move and are not backdrop."""
    moves = rates >= MIN_RATE
    for region in range(len(boxes)):
        moves[region] = moves[region] and not is_backdrop(boxes, region, rates[region], covers)
    return np.flatnonzero(moves)[:MAX_MOVING]


@jit
def are_near(boxes: np.ndarray, first: int, second: int) -> bool:
    dy = max(boxes[first, TOP] - boxes[second, BOTTOM], boxes[second, TOP] - boxes[first, BOTTOM])
    return max(dy, boxes[first, LEFT] - boxes[second, RIGHT], boxes[second, LEFT] - boxes[first, RIGHT]) <= GAP


@jit
def count_contacts(frame: np.ndarray, statistics: RegionCounts) -> None:
    boxes = find_regions(frame, statistics.palette).boxes
    parts = moving_regions(boxes, move_rates(boxes, statistics.moves), statistics.covers)
    for part in parts:
        statistics.contacts[0, bucket(boxes[part, COLOUR], 0)] += 1
        colours = []
        for other in parts:
            if are_near(boxes, part, other) and boxes[other, COLOUR] not in colours:
                colours.append(boxes[other, COLOUR])
                statistics.contacts[1, bucket(boxes[part, COLOUR], colours[-1])] += 1
