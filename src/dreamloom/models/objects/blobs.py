"""Segmenting flat-colour frames into blobs: connected components of the pixels that differ from the background."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

COLOURS = 256  # palette size. Colours are ordered by frequency, and the last index stands for all others.
CODES = 2**15
BACKGROUND_QUANTILE = 0.02  # the fraction of frames in which a pixel must show its background
DUPLICATE_GAP = 3  # pixels
ROUNDING = 2  # of 255: how far two copies of an RGB colour may differ, as after conversions to floats and back


class Runs(NamedTuple):
    """Run-length encoding of the foreground: horizontal runs of one colour."""

    frame: np.ndarray
    y: np.ndarray
    x: np.ndarray
    length: np.ndarray
    colour: np.ndarray
    blob: np.ndarray


class Blobs(NamedTuple):
    """Blob measurements, sorted by frame. Pairs are (y, x)."""

    frame: np.ndarray
    colour: np.ndarray  # the majority colour
    corner: np.ndarray
    size: np.ndarray
    area: np.ndarray
    centroid: np.ndarray

    @property
    def centre(self) -> np.ndarray:
        return self.corner + self.size / 2


class Segmenter(NamedTuple):
    background: np.ndarray  # uint8 [H, W, C]
    palette: np.ndarray  # [CODES]: the palette index of each colour code
    joins: np.ndarray  # [COLOURS, COLOURS]: whether two touching colours belong to one object

    @classmethod
    def fit(cls, frames: np.ndarray) -> "Segmenter":
        """Fit the background, palette and colour joins to uint8 frames [B, H, W, C].

        A pixel's background is the globally most frequent colour that it shows in over 2% of frames. Its own mode would
        pick up resting objects. Two colours join if most blobs of one touch the other, which keeps a striped sprite
        whole and a ball separate from what it hits.
        """
        sample = frames[:: max(len(frames) // 400, 1)]
        codes = _codes(sample)
        palette = _fit_palette(sample, codes)
        colours = palette[codes]
        rank = int(BACKGROUND_QUANTILE * len(sample))
        background_frame = (colours == np.partition(colours, rank, axis=0)[rank]).argmax(0)
        background = np.take_along_axis(sample, background_frame[None, :, :, None], 0)[0]

        unjoined = cls(background, palette, np.eye(COLOURS, dtype=bool))
        blobs, runs = unjoined.segment(sample)
        first, second = _touching(runs, *background.shape[:2])
        source, neighbour = np.concatenate([first, second]), np.concatenate([second, first])
        blob, colour = np.divmod(np.unique(runs.blob[source] * COLOURS + runs.colour[neighbour]), COLOURS)
        touches = np.zeros((COLOURS, COLOURS))
        np.add.at(touches, (blobs.colour[blob], colour), 1)
        joins = touches > np.bincount(blobs.colour, minlength=COLOURS)[:, None] / 2
        return unjoined._replace(joins=unjoined.joins | joins | joins.T)

    def colours(self, pixels: np.ndarray) -> np.ndarray:
        return self.palette[_codes(pixels)]

    def segment(self, frames: np.ndarray) -> tuple[Blobs, Runs]:
        """Segment uint8 frames [B, H, W, C]. After one comparison, the cost is linear in the foreground pixels."""
        height, width, channels = self.background.shape
        pixels = np.flatnonzero(_differ(frames, self.background)) // channels
        pixels = pixels[np.diff(pixels, prepend=-1) > 0]
        colour = self.colours(frames.reshape(-1, channels).take(pixels, 0)).astype(int)
        starts = np.flatnonzero((np.diff(pixels + pixels // width, prepend=-2) > 1) | (np.diff(colour, prepend=0) != 0))
        frame, y, x = np.unravel_index(pixels[starts], (len(frames), height, width))
        runs = Runs(frame, y, x, np.diff(starts, append=len(pixels)), colour[starts], starts)
        first, second = _touching(runs, height, width)
        joined = self.joins[runs.colour[first], runs.colour[second]]
        runs = runs._replace(blob=components(len(starts), first[joined], second[joined]))
        blobs = _measure(runs)
        first, second = _duplicates(blobs)
        if not len(first):
            return blobs, runs
        runs = runs._replace(blob=components(len(blobs.frame), first, second)[runs.blob])
        return _measure(runs), runs


def components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Label the connected components of `count` nodes with edges (first, second), in order of appearance."""
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return connected_components(graph, directed=False)[1].astype(int)


def index_ranges(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every pair (i, j) with low[i] ≤ j < high[i]."""
    counts = high - low
    first = np.repeat(np.arange(len(low)), counts)
    return first, np.arange(len(first)) + (high - counts.cumsum())[first]


def _differ(pixels: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return where uint8 channels differ by more than rounding. Gray images are compared exactly."""
    if pixels.shape[-1] < 3:
        return pixels != others
    low = others.clip(min=ROUNDING) - ROUNDING
    return pixels - low > others.clip(max=255 - ROUNDING) + ROUNDING - low  # Values below `low` wrap around.


def _fit_palette(pixels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Number the colours by frequency. A colour near the edge of its code also gets the codes that it may round to."""
    counts, palette = np.bincount(codes.ravel(), minlength=CODES), np.full(CODES, COLOURS - 1, np.uint8)
    examples, number = np.zeros((CODES, pixels.shape[-1]), np.uint8), 0
    examples[codes] = pixels
    corners = np.array(list(itertools.product((-ROUNDING, ROUNDING), repeat=3)))
    for code in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        if palette[code] == COLOURS - 1 and number < COLOURS - 1:
            near = _codes((examples[code, :3] + corners).clip(0, 255)) if pixels.shape[-1] >= 3 else code[None]
            is_other = (counts[near] > 0) & _differ(examples[near], examples[code]).any(1)
            palette[near[~is_other & (palette[near] == COLOURS - 1)]] = palette[code] = number
            number += 1
    return palette


def _codes(pixels: np.ndarray) -> np.ndarray:
    """Quantise colours to 5 bits for each of the first three channels. Gray images keep all 8 bits."""
    if pixels.shape[-1] < 3:
        return pixels[..., 0].astype(np.int16)
    red, green, blue = ((pixels[..., channel] >> 3).astype(np.int16) for channel in range(3))
    return red << 10 | green << 5 | blue


def _touching(runs: Runs, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of 8-connected runs. Padding in the flat index separates rows and frames."""
    row = width + 2
    start = (runs.frame * (height + 1) + runs.y) * row + runs.x
    stop = start + runs.length
    above, below = index_ranges(stop.searchsorted(start + row), start.searchsorted(stop + row, "right"))
    left = np.flatnonzero(stop[:-1] == start[1:])
    return np.concatenate([above, left]), np.concatenate([below, left + 1])


def _duplicates(blobs: Blobs) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs of identical blobs that nearly touch. Max-pooling two frames shows a small, fast object twice."""
    keys = np.column_stack([blobs.frame, blobs.colour, blobs.size, blobs.area])
    order = np.lexsort(keys.T[::-1])
    first, second = order[:-1], order[1:]
    gap = (np.abs(blobs.corner[first] - blobs.corner[second]) - blobs.size[first]).max(1)
    same = (keys[first] == keys[second]).all(1) & (gap <= DUPLICATE_GAP)
    return first[same], second[same]


def _measure(runs: Runs) -> Blobs:
    order = np.argsort(runs.blob, kind="stable")
    firsts = np.flatnonzero(np.diff(runs.blob[order], prepend=-1))
    frame, y, x, length, colour, blob = (values[order] for values in runs)
    pairs, pair = np.unique(blob * COLOURS + colour, return_inverse=True)
    colour = np.maximum.reduceat(np.bincount(pair, length, len(pairs)).astype(int)[pair] * COLOURS + colour, firsts)
    corner = np.stack([y[firsts], np.minimum.reduceat(x, firsts)], 1)
    end = np.maximum.reduceat(np.stack([y + 1, x + length], 1), firsts)
    area = np.add.reduceat(length, firsts)
    centroid = np.add.reduceat(length[:, None] * np.stack([y + 0.5, x + length / 2], 1), firsts) / area[:, None]
    return Blobs(frame[firsts], colour % COLOURS, corner, end - corner, area, centroid)
