"""The codebook of *prototypes*, which are typical sprites, and drawing sprites over the scenery."""

from typing import NamedTuple

import numpy as np

from dreamloom.models.screen.latent import BASE, LOOK, SOURCE
from dreamloom.models.screen.regions import CODES, MAX_SIDE, native
from dreamloom.models.screen.separation import Layers

CANDIDATES = 1024
MIN_GAIN = 2e-4  # the least fall of the mean distance for which a look is added
SIDE, COLOURS = MAX_SIDE + 2, 64


class Looks(NamedTuple):
    """A look keeps its number for good, so that a refit does not undo what the world model knows of it."""

    shapes: np.ndarray  # [LOOKS, SHAPE_DIGITS], zero where unused
    pixels: np.ndarray  # [LOOKS, SIDE, SIDE], centred: places in `colours`, or 0 where the look has no pixel
    colours: np.ndarray  # [LOOKS, COLOURS], as codes

    def nearest(self, shapes: np.ndarray) -> np.ndarray:
        """Return the look of each of the shapes [..., SHAPE_DIGITS], or 0 for an empty one."""
        found, present = np.zeros(shapes.shape[:-1], int), shapes[..., 0] > 0
        if count := self.used:
            found[present] = 1 + _distances(shapes[present], self.shapes[1 : 1 + count]).argmin(1)
        return found

    @property
    def used(self) -> int:
        return int(np.count_nonzero(self.shapes[:, 0]))

    def extend(self, layers: Layers) -> None:
        """Add medoids of the sprites greedily. Half of the free numbers are left for later fits."""
        frames, slots = layers.shapes[..., 0].nonzero()
        shapes, first, counts = np.unique(layers.shapes[frames, slots], axis=0, return_index=True, return_counts=True)
        chosen = np.argsort(-counts, kind="stable")[:CANDIDATES]
        if not len(chosen):
            return
        weights, count = np.sqrt(counts[chosen]) / np.sqrt(counts[chosen]).sum(), self.used
        distances = np.sqrt(_distances(shapes[chosen], shapes[chosen]).clip(0)).astype(np.float32)
        errors = np.sqrt(_distances(shapes[chosen], self.shapes[1 : 1 + count]).clip(0)).min(1, initial=1e3)
        for look in range(1 + count, 1 + count + (len(self.shapes) - count) // 2):
            gains = (errors.astype(np.float32) - distances).clip(0) @ weights.astype(np.float32)
            if gains.max() < MIN_GAIN:
                break
            best = gains.argmax()
            errors, self.shapes[look] = np.minimum(errors, distances[best]), shapes[chosen[best]]
            self._copy_pixels(look, layers, frames[first[chosen[best]]], slots[first[chosen[best]]])

    def _copy_pixels(self, look: int, layers: Layers, frame: int, slot: int) -> None:
        y, x = (layers.sheet[frame] // CODES == slot + 1).nonzero()
        top, left = layers.positions[frame, slot].astype(int) - SIDE // 2
        colours, places = np.unique(layers.sheet[frame, y, x] % CODES, return_inverse=True)
        self.pixels[look, y - top, x - left] = np.minimum(places + 1, COLOURS - 1)
        self.colours[look, 1 : 1 + len(colours)] = colours[: COLOURS - 1]


def _distances(shapes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return squared distances, in which a doubled side or another colour counts about 1."""
    first, second = (
        np.concatenate([np.log2(each[:, :2] + 2.0) * 1.5, each[:, 2:5] / 16, each[:, 5:] / (2 * BASE)], 1)
        for each in (shapes, others)
    )
    return np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T


@native
def draw_sprites(canvas: np.ndarray, sprites: np.ndarray, sheet: np.ndarray, looks: Looks) -> None:
    """Draw the rows `sprites` on a frame of colour codes: with their own pixels from `sheet`, or else their look."""
    height, width = canvas.shape
    boxes, rows = np.zeros((BASE, 4), np.int64), np.full(BASE, -1)
    boxes[:, :2] = max(height, width)
    for row in range(len(sprites)):
        look, source = sprites[row, LOOK], sprites[row, SOURCE]
        if 0 < source < BASE:
            rows[source] = row
        elif 0 < look < len(looks.pixels):
            top, left = sprites[row, 1] - SIDE // 2, sprites[row, 2] - SIDE // 2
            for y in range(max(top, 0), min(top + SIDE, height)):
                for x in range(max(left, 0), min(left + SIDE, width)):
                    if looks.pixels[look, y - top, x - left]:
                        canvas[y, x] = looks.colours[look, looks.pixels[look, y - top, x - left]]
    owned = np.flatnonzero(sheet >= CODES)
    for pixel in owned:
        y, x = divmod(pixel, width)
        box = boxes[sheet[y, x] // CODES % BASE]
        box[0], box[1], box[2], box[3] = min(box[0], y), min(box[1], x), max(box[2], y + 1), max(box[3], x + 1)
    for pixel in owned:
        y, x = divmod(pixel, width)
        owner, code = sheet[y, x] // CODES % BASE, sheet[y, x] % CODES
        y += sprites[rows[owner], 1] - (boxes[owner, 0] + boxes[owner, 2]) // 2
        x += sprites[rows[owner], 2] - (boxes[owner, 1] + boxes[owner, 3]) // 2
        if rows[owner] >= 0 and 0 <= y < height and 0 <= x < width:
            canvas[y, x] = code
