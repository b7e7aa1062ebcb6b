"""Separating frames into sprites, which are groups of moving regions, and the scenery behind them."""

from typing import NamedTuple

import numpy as np

from dreamloom.models.screen.latent import BASE, CELL, SHAPE_DIGITS, SPOT_REACH
from dreamloom.models.screen.regions import (
    AREA,
    BOTTOM,
    CODE,
    CODES,
    COLOUR,
    GAP,
    LEFT,
    MAX_SIDE,
    REGION,
    RIGHT,
    ROW,
    START,
    STOP,
    TOP,
    RegionCounts,
    Regions,
    are_near,
    bucket,
    find_regions,
    jit,
    move_rates,
    moving_regions,
    root,
    unite,
)

TOGETHER = 0.7  # the share of a colour's regions that must be near another colour to be joined to it
SLOWER = 2.5  # the ratio of rates from which two regions do not move together


@jit
def _belongs_with(colour: int, other: int, contacts: np.ndarray) -> bool:
    """Return whether most regions of one colour are near one of the other. An unseen colour counts as near."""
    return contacts[1, bucket(colour, other)] + 1 >= TOGETHER * contacts[0, bucket(colour, 0)]


@jit
def _lies_behind(boxes: np.ndarray, rates: np.ndarray, part: int, other: int) -> bool:
    """Return whether a region is larger than the other and moves far less often, as a tunnel around a mole does."""
    return boxes[part, AREA] > boxes[other, AREA] and SLOWER * rates[part] < rates[other]


@jit
def group_sprites(regions: Regions, statistics: RegionCounts, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each region's sprite number, which is 0 for scenery, and the boxes [sprites, 4] of sprites 1, 2 and on.

    Where there are more sprites than `slots`, those with the fewest moving pixels are left in the scenery.
    """
    boxes = regions.boxes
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
        regions = find_regions(frames[index], statistics.palette)
        runs, (owners, boxes) = regions.runs, group_sprites(regions, statistics, separated.shapes.shape[1])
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
