"""Segmenting frames into sprites and scenery, by counting how their *regions*, connected pixels of one colour, move.

All compiled functions that call one another are in this file, since Numba's cache notices no change in another.
"""

from typing import NamedTuple, Self

import numpy as np
from numba import njit

from dreamloom.models.screen.latent import BASE, CELL, SHAPE_DIGITS, SPOT_REACH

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
RESHAPING = 0.25  # the fraction of a move that a change in place counts as
MAX_COMPARED = 1024  # changed regions in a pair of frames

COVER_LEVELS = 2  # by colour, and by colour and rough size
COVER_ROWS = 12  # rows above and below a region
# The largest share of those rows that a sprite's colour may fill, at a move rate of 0 and at a rate of 1.
RESTING_COVER, MOVING_COVER = 0.04, 0.24
PRIOR_REGIONS = 3.0
MIN_RATE = 0.03  # the share of steps in which a sprite's region moves
GAP = 2  # pixels between regions that are near each other
MAX_MOVING = 512  # moving regions in a frame
TOGETHER = 0.7  # the share of a colour's regions that must be near another colour to be joined to it
SLOWER = 2.5  # the ratio of rates from which two regions do not move together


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
                count_covers(*find_regions(frame, self.palette), self.covers)
        for frame in videos.reshape(-1, *videos.shape[2:]):
            count_contacts(frame, self)


def extend_palette(palette: np.ndarray, frames: np.ndarray) -> None:
    """Map the free codes next to each new colour to it, most frequent first, so that rounding splits no region.

    A colour's code has 6 bits for each channel. `palette` [CODES] holds the code that replaces each code, or −1.
    """
    red, green, blue = ((frames[..., channel] >> 2).astype(np.int32) for channel in range(3))
    counts = np.bincount((red | green << 6 | blue << 12).ravel(), minlength=CODES)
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
def find_regions(frame: np.ndarray, palette: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the runs [runs, 5] of a frame [H, W, 3] in reading order, and its 8-connected regions [regions, 6]."""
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
    return runs, boxes[:count]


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
    """Return a score of each region's motion between two frames, from 0 to 1.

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
    after = find_regions(clip[0], palette)[1]
    for t in range(1, len(clip)):
        before, after = after, find_regions(clip[t], palette)[1]
        moves = _moves(before, after)
        for region in range(len(before)):
            for level in range(TABLES * is_small(before, region)):
                index = bucket_at(before, region, level)
                counts[level, index, 0] += moves[region]
                counts[level, index, 1] += 1


@jit
def count_covers(runs: np.ndarray, boxes: np.ndarray, covers: np.ndarray) -> None:
    """Add each small region's *cover*, the share of the nearby rows that has its colour, to `covers`.

    `covers` [COVER_LEVELS, BUCKETS, 2] holds the sum of the covers and their number.
    """
    starts = np.searchsorted(runs[:, ROW].copy(), np.arange(runs[-1, ROW] + COVER_ROWS + 2))
    for region in range(len(boxes)):
        if is_small(boxes, region):
            own = total = 0
            top, bottom = max(boxes[region, TOP] - COVER_ROWS, 0), boxes[region, BOTTOM] + COVER_ROWS
            for run in range(starts[top], starts[bottom]):
                total += runs[run, STOP] - runs[run, START]
                own += (runs[run, STOP] - runs[run, START]) * (runs[run, CODE] == boxes[region, COLOUR])
            for level in range(COVER_LEVELS):
                covers[level, bucket_at(boxes, region, level), 0] += own / total
                covers[level, bucket_at(boxes, region, level), 1] += 1


@jit
def moving_regions(boxes: np.ndarray, rates: np.ndarray, covers: np.ndarray) -> np.ndarray:
    """Return the indices of the regions that move and have a low cover. Ground seems to move as sprites cut it off."""
    moves = rates >= MIN_RATE
    for region in np.flatnonzero(moves):
        cover = 0.0
        for level in range(COVER_LEVELS):
            index = bucket_at(boxes, int(region), level)
            cover = (covers[level, index, 0] + PRIOR_REGIONS * cover) / (covers[level, index, 1] + PRIOR_REGIONS)
        moves[region] = cover <= RESTING_COVER + rates[region] * (MOVING_COVER - RESTING_COVER)
    return np.flatnonzero(moves)[:MAX_MOVING]


@jit
def are_near(boxes: np.ndarray, first: int, second: int) -> bool:
    dy = max(boxes[first, TOP] - boxes[second, BOTTOM], boxes[second, TOP] - boxes[first, BOTTOM])
    return max(dy, boxes[first, LEFT] - boxes[second, RIGHT], boxes[second, LEFT] - boxes[first, RIGHT]) <= GAP


@jit
def count_contacts(frame: np.ndarray, statistics: RegionCounts) -> None:
    """Count each moving region by its colour, and once more for each colour of the moving regions near it."""
    boxes = find_regions(frame, statistics.palette)[1]
    parts = moving_regions(boxes, move_rates(boxes, statistics.moves), statistics.covers)
    for part in parts:
        statistics.contacts[0, bucket(boxes[part, COLOUR], 0)] += 1
        colours = []
        for other in parts:
            if are_near(boxes, part, other) and boxes[other, COLOUR] not in colours:
                colours.append(boxes[other, COLOUR])
                statistics.contacts[1, bucket(boxes[part, COLOUR], colours[-1])] += 1


@jit
def _belongs_with(colour: int, other: int, contacts: np.ndarray) -> bool:
    """Return whether most regions of one colour are near one of the other. An unseen colour counts as near."""
    return contacts[1, bucket(colour, other)] + 1 >= TOGETHER * contacts[0, bucket(colour, 0)]


@jit
def _lies_behind(boxes: np.ndarray, rates: np.ndarray, part: int, other: int) -> bool:
    """Return whether a region is larger than the other and moves far less often, as a tunnel around a mole does."""
    return boxes[part, AREA] > boxes[other, AREA] and SLOWER * rates[part] < rates[other]


@jit
def group_sprites(boxes: np.ndarray, statistics: RegionCounts, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each region's sprite number, which is 0 for scenery, and the boxes [sprites, 4] of sprites 1, 2 and on.

    Where there are more sprites than `slots`, those with the fewest moving pixels are left in the scenery.
    """
    rates = move_rates(boxes, statistics.moves)
    parts = moving_regions(boxes, rates, statistics.covers)
    parents, merged = np.arange(len(parts)).astype(np.int32), boxes[parts]
    for index, part in enumerate(parts):
        for later in range(index + 1, len(parts)):
            other = parts[later]
            if boxes[other, TOP] > boxes[part, BOTTOM] + GAP:
                break
            own, theirs, contacts = boxes[part, COLOUR], boxes[other, COLOUR], statistics.contacts
            if (
                are_near(boxes, part, other)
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


class Separation(NamedTuple):
    """The sprites and the scenery of B frames, as in `ScreenLatent`. For a compact latent, the planes are empty."""

    positions: np.ndarray  # [B, slots, 2]
    shapes: np.ndarray  # [B, slots, SHAPE_DIGITS], zero for an empty slot
    cells: np.ndarray
    scenery: np.ndarray
    sheet: np.ndarray


@jit
def _fill_scenery(runs: np.ndarray, owners: np.ndarray, height: int, width: int, scenery: np.ndarray) -> None:
    """Draw the scenery, and continue it to the plane's edges.

    Behind a sprite it takes the colour that lies on both sides, or else continues the row above.
    """
    run = 0
    while run < len(runs):
        y, start, code, last = runs[run, ROW], runs[run, START], runs[run, CODE], run
        if owners[runs[run, REGION]]:
            while runs[last, STOP] < width and owners[runs[last + 1, REGION]]:
                last += 1
            left = runs[run - 1, CODE] if start else -1
            right = runs[last + 1, CODE] if runs[last, STOP] < width else -1
            code = max(left, right, 0) if left == right or y == 0 else -1
        for x in range(start, runs[last, STOP]):
            scenery[y, x] = code if code >= 0 else scenery[y - 1, x]
        if runs[last, STOP] == width:
            scenery[y, width:] = scenery[y, width - 1]
        run = last + 1
    for y in range(height, len(scenery)):
        scenery[y] = scenery[height - 1]


@jit
def _summarise(scenery: np.ndarray, cells: np.ndarray) -> None:
    """Write each cell's mean colour and number of spots. `scenery.summarise` does the same in torch."""
    height, width = scenery.shape
    reach, columns = SPOT_REACH, np.empty((4, width), np.int32)
    red, green, blue, spots = columns[0], columns[1], columns[2], columns[3]
    for row in range(len(cells)):
        columns[:] = 0
        for y in range(row * CELL, (row + 1) * CELL):
            line = scenery[y]
            for x in range(width):
                red[x] += line[x] & 63
                green[x] += line[x] >> 6 & 63
                blue[x] += line[x] >> 12
            if reach <= y < height - reach:
                own, left, right, found = line[reach:], line, line[2 * reach :], spots[reach:]
                above, below = scenery[y - reach, reach:], scenery[y + reach, reach:]
                for x in range(width - 2 * reach):
                    found[x] += (own[x] != left[x]) & (own[x] != right[x]) & (own[x] != above[x]) & (own[x] != below[x])
        for column in range(cells.shape[1]):
            word = 0
            for digit in range(4):
                total = 0
                for x in range(column * CELL, (column + 1) * CELL):
                    total += columns[digit, x]
                word |= (total // CELL**2 if digit < 3 else min(total, BASE - 1)) << 6 * digit
            cells[row, column] = word


@jit
def _describe(runs: np.ndarray, owners: np.ndarray, boxes: np.ndarray, shapes: np.ndarray) -> None:
    """Write each sprite's shape descriptor."""
    # The area; the sums of red, green and blue; the areas of the 3×3 parts; two moments of the brightness.
    sums = np.zeros((len(boxes), 15), np.float32)
    for run in range(len(runs)):
        sprite = owners[runs[run, REGION]] - 1
        if sprite < 0:
            continue
        height, width = boxes[sprite, BOTTOM] - boxes[sprite, TOP], boxes[sprite, RIGHT] - boxes[sprite, LEFT]
        y, start = runs[run, ROW] - boxes[sprite, TOP], runs[run, START] - boxes[sprite, LEFT]
        length, brightness = runs[run, STOP] - runs[run, START], 0.0
        sums[sprite, 0] += length
        for channel in range(3):
            digit = runs[run, CODE] >> 6 * channel & 63
            sums[sprite, 1 + channel] += length * digit
            brightness += digit / 3
        for row in range(3):
            tall = max(min(y + 1, (row + 1) * height / 3) - max(y, row * height / 3), 0)
            for column in range(3):
                wide = max(min(start + length, (column + 1) * width / 3) - max(start, column * width / 3), 0)
                sums[sprite, 4 + 3 * row + column] += tall * wide
        sums[sprite, 13] += length * brightness**2
        sums[sprite, 14] += length * brightness * ((y + 0.5) / height - 0.5)
    for sprite in range(len(boxes)):
        height, width = boxes[sprite, BOTTOM] - boxes[sprite, TOP], boxes[sprite, RIGHT] - boxes[sprite, LEFT]
        area, shape = sums[sprite, 0], np.empty(SHAPE_DIGITS, np.float32)
        shape[0], shape[1] = height, width
        for index in range(1, 13):
            shape[1 + index] = sums[sprite, index] * (1 / area if index < 4 else 9 * (BASE - 1) / (height * width))
        shape[14] = 2 * np.sqrt(max(sums[sprite, 13] / area - ((shape[2] + shape[3] + shape[4]) / 3) ** 2, 0))
        shape[15] = BASE / 2 + 2 * sums[sprite, 14] / area
        for index in range(SHAPE_DIGITS):
            shapes[sprite, index] = min(max(round(shape[index]), 0), BASE - 1)


@jit
def separate(frames: np.ndarray, statistics: RegionCounts, separated: Separation) -> None:
    """Fill zeroed `separated` from frames [B, H, W, 3]."""
    scenery = np.empty(separated.scenery.shape[1:], np.int32)
    for index in range(len(frames)):
        runs, regions = find_regions(frames[index], statistics.palette)
        owners, boxes = group_sprites(regions, statistics, separated.shapes.shape[1])
        for sprite in range(len(boxes)):
            separated.positions[index, sprite, 0] = (boxes[sprite, TOP] + boxes[sprite, BOTTOM]) // 2
            separated.positions[index, sprite, 1] = (boxes[sprite, LEFT] + boxes[sprite, RIGHT]) // 2
        _describe(runs, owners, boxes, separated.shapes[index])
        _fill_scenery(runs, owners, frames.shape[1], frames.shape[2], scenery)
        _summarise(scenery, separated.cells[index])
        if len(separated.scenery):
            for y in range(len(scenery)):
                for x in range(len(scenery[y])):
                    separated.scenery[index, y, x] = scenery[y, x]
            for run in range(len(runs)):
                owner = owners[runs[run, REGION]]
                if owner:
                    word = runs[run, CODE] + CODES * owner
                    separated.sheet[index, runs[run, ROW], runs[run, START] : runs[run, STOP]] = word
