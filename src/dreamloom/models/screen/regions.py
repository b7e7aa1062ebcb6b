"""Cutting a frame into *regions*: connected pixels of one colour."""

from typing import NamedTuple

import numpy as np
from numba import njit

from dreamloom.models.screen.latent import BASE

CODES = BASE**3
ROW, START, STOP, CODE, REGION = range(5)  # the columns of a run, which is a stretch of one colour in one row
TOP, LEFT, BOTTOM, RIGHT, AREA, COLOUR = range(6)  # the columns of a region

native = njit(cache=True, nogil=True, error_model="numpy")


class Regions(NamedTuple):
    runs: np.ndarray  # [runs, 5], in reading order
    boxes: np.ndarray  # [regions, 6]


def colour_codes(pixels: np.ndarray) -> np.ndarray:
    """Quantise RGB bytes [..., 3] to words of three digits."""
    red, green, blue = ((pixels[..., channel] >> 2).astype(np.int32) for channel in range(3))
    return red | green << 6 | blue << 12


def extend_palette(palette: np.ndarray, frames: np.ndarray) -> None:
    """Let each new colour, most frequent first, claim the codes next to its own, so that rounding splits no region.

    `palette` [CODES] holds the code that stands for each code, or −1.
    """
    counts = np.bincount(colour_codes(frames).ravel(), minlength=CODES)
    cube = palette.reshape(BASE, BASE, BASE)
    for code in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        if palette[code] < 0:
            near = cube[tuple(slice(max(digit - 1, 0), digit + 2) for digit in np.unravel_index(code, cube.shape))]
            near[near < 0] = code


@native
def root(parents: np.ndarray, node: int) -> int:
    """Find a node's root in a union-find forest."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@native
def unite(parents: np.ndarray, first: int, second: int) -> None:
    """Join two trees under the lower root."""
    first, second = root(parents, first), root(parents, second)
    parents[max(first, second)] = min(first, second)


@native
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


@native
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
