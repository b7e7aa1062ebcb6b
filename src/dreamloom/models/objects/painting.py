"""Rendering frames from stored pieces: a few sceneries, and a few prototype sprites for each slot."""

from typing import NamedTuple, Self

import numpy as np

from dreamloom.models.objects.blobs import COLOURS, Blobs, Runs, Segmenter, index_ranges

SCENERIES, PROTOTYPES = 16, 24
SIDE = 64  # a sprite's side in pixels. Larger objects are cropped.
CELLS = 16  # cells per side of the grid on which sceneries are compared
TRANSPARENT = COLOURS - 1


class SpriteAtlas(NamedTuple):
    """Stored sceneries and sprites, as palette indices. `paints` maps the indices to colours."""

    paints: np.ndarray  # uint8 [COLOURS, C]
    sceneries: np.ndarray  # uint8 [SCENERIES, H, W]
    outlines: np.ndarray  # the `scenery_histograms`, [SCENERIES, CELLS²]
    looks: np.ndarray  # the prototypes, uint8 [slots, PROTOTYPES, SIDE, SIDE], centred
    shapes: np.ndarray  # [slots, PROTOTYPES, 4], as `blob_shapes`

    @classmethod
    def fit(cls, frames: np.ndarray, segmenter: Segmenter, blobs: Blobs, runs: Runs, assigned: np.ndarray) -> Self:
        """Collect representative sceneries and sprites. `assigned` [frames, slots] is each slot's blob, or −1."""
        paints = np.zeros((COLOURS, frames.shape[-1]), np.uint8)
        paints[background := segmenter.colours(segmenter.background)] = segmenter.background
        paints[runs.colour] = frames[runs.frame, runs.y, runs.x]
        in_scenery = ~np.isin(runs.blob, assigned)
        outlines = scenery_histograms(runs, assigned, background.shape)
        sceneries = np.repeat(background[None], SCENERIES, 0)
        for image, frame in zip(sceneries, chosen := _medoids(outlines, SCENERIES), strict=True):
            _paint_runs(image, runs, in_scenery & (runs.frame == frame), (0, 0))
        looks = np.full((assigned.shape[1], PROTOTYPES, SIDE, SIDE), TRANSPARENT, np.uint8)
        shapes, all_shapes = np.zeros((assigned.shape[1], PROTOTYPES, 4), np.float32), blob_shapes(blobs)
        for slot, members in enumerate(each[each >= 0] for each in assigned.T):
            typical = members[_medoids(all_shapes[members], PROTOTYPES)] if len(members) else members
            for prototype, blob in enumerate(typical):
                shapes[slot, prototype] = all_shapes[blob]
                corner = blobs.corner[blob] - (SIDE - blobs.size[blob]) // 2
                _paint_runs(looks[slot, prototype], runs, runs.blob == blob, corner)
        return cls(paints, sceneries, outlines[chosen], looks, shapes)

    def nearest_scenery(self, outlines: np.ndarray) -> np.ndarray:
        return np.abs(outlines[:, None] - self.outlines).sum(-1).argmin(1)

    def paint(self, scenery: np.ndarray, present: np.ndarray, centres: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        """Render uint8 [B, H, W, C]. `scenery` is [B], and the other arguments are [B, slots, ...]."""
        height, width = self.sceneries.shape[1:]
        canvas = np.pad(self.sceneries[scenery.clip(0, SCENERIES - 1)], ((0, 0), (SIDE, SIDE), (SIDE, SIDE)))
        for frame, slot in zip(*present.nonzero(), strict=True):
            prototype = np.square(self.shapes[slot] - shapes[frame, slot]).sum(1).argmin()
            size, image = self.shapes[slot, prototype, :2], self.looks[slot, prototype]
            corner = np.round(centres[frame, slot].clip(0, (height, width)) - size / 2) - (SIDE - size) // 2
            y, x = corner.astype(int) + SIDE
            np.copyto(canvas[frame, y : y + SIDE, x : x + SIDE], image, where=image != TRANSPARENT)
        return self.paints.take(canvas[:, SIDE:-SIDE, SIDE:-SIDE], 0)


def blob_shapes(blobs: Blobs) -> np.ndarray:
    """Return [blobs, 4] in pixels: the box size, and the centroid's offset from the box centre."""
    return np.column_stack([blobs.size, blobs.centroid - blobs.centre])


def scenery_histograms(runs: Runs, assigned: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Count the pixels of each grid cell that are neither background nor in a slot, as [frames, CELLS²]."""
    cell = runs.y * CELLS // shape[0] * CELLS + (runs.x + runs.length // 2) * CELLS // shape[1]
    pixels = runs.length * ~np.isin(runs.blob, assigned)
    counts = np.bincount(runs.frame * CELLS**2 + cell, pixels, len(assigned) * CELLS**2)
    return counts.reshape(len(assigned), -1).astype(np.float32)


def _medoids(points: np.ndarray, count: int) -> np.ndarray:
    """Select `count` indices by greedy k-medoids under the L1 distance, starting from the first point."""
    sample = np.arange(len(points))[:: max(len(points) // 200, 1)]
    distances, chosen = np.stack([np.abs(points[sample] - point).sum(1) for point in points[sample]]), [0]
    for _ in range(count - 1):
        chosen.append(int(np.minimum(distances, distances[chosen].min(0)).sum(1).argmin()))
    return sample[chosen]


def _paint_runs(image: np.ndarray, runs: Runs, mask: np.ndarray, corner: np.ndarray | tuple[int, int]) -> None:
    run, x = index_ranges(runs.x[mask] - corner[1], (runs.x + runs.length)[mask] - corner[1])
    y = runs.y[mask][run] - corner[0]
    inside = (y >= 0) & (y < image.shape[0]) & (x >= 0) & (x < image.shape[1])
    image[y[inside], x[inside]] = runs.colour[mask][run][inside]
