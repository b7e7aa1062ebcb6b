"""The codebook of *prototypes*, which are typical sprites, and drawing sprites over the scenery."""

from typing import NamedTuple, Self

import numpy as np

from dreamloom.models.screen.latent import BASE, CHANNELS, POSITION, PROTOTYPE, PROTOTYPES, SHAPE, SHAPE_DIGITS, SOURCE
from dreamloom.models.screen.segmenter import CODES, MAX_SIDE, Separation, jit

CANDIDATES = 1024
MIN_GAIN = 2e-4  # A prototype is added if it lowers the mean distance by this much.
SIDE, COLOURS = MAX_SIDE + 2, 64


class Codebook(NamedTuple):
    """The prototypes. Each keeps its number in a refit, so the world model's embedding of it stays valid."""

    shapes: np.ndarray  # [PROTOTYPES, SHAPE_DIGITS], zero where unused
    pixels: np.ndarray  # [PROTOTYPES, SIDE, SIDE], centred: indices into `colours`, or 0 where transparent
    colours: np.ndarray  # [PROTOTYPES, COLOURS], as codes

    @classmethod
    def empty(cls) -> Self:
        drawings = np.zeros((PROTOTYPES, SIDE, SIDE), np.uint8), np.zeros((PROTOTYPES, COLOURS), np.int32)
        return cls(np.zeros((PROTOTYPES, SHAPE_DIGITS), np.uint8), *drawings)

    def encode(self, separated: Separation) -> np.ndarray:
        """Return the sprites' rows [B, slots, CHANNELS] of the latent, each with its nearest prototype."""
        shapes, present = separated.shapes, separated.shapes[..., 0] > 0
        rows, nearest = np.zeros((*present.shape, CHANNELS), np.float32), np.zeros(present.shape, int)
        if count := self.used:
            nearest[present] = 1 + _distances(shapes[present], self.shapes[1 : 1 + count]).argmin(1)
        rows[..., PROTOTYPE], rows[..., POSITION] = nearest, separated.positions
        rows[..., SOURCE] = present * np.arange(1, 1 + present.shape[1])
        rows[..., SHAPE] = (self.shapes.reshape(PROTOTYPES, -1, 4) @ BASE ** np.arange(4))[nearest]
        return rows

    @property
    def used(self) -> int:
        return int(np.count_nonzero(self.shapes[:, 0]))

    def extend(self, separated: Separation) -> None:
        """Add medoids of the sprites greedily. Half of the free numbers are left for later fits."""
        frames, slots = separated.shapes[..., 0].nonzero()
        seen = separated.shapes[frames, slots]
        shapes, first, counts = np.unique(seen, axis=0, return_index=True, return_counts=True)
        chosen = np.argsort(-counts, kind="stable")[:CANDIDATES]
        if not len(chosen):
            return
        weights, count = np.sqrt(counts[chosen]) / np.sqrt(counts[chosen]).sum(), self.used
        distances = np.sqrt(_distances(shapes[chosen], shapes[chosen]).clip(0)).astype(np.float32)
        errors = np.sqrt(_distances(shapes[chosen], self.shapes[1 : 1 + count]).clip(0)).min(1, initial=1e3)
        for prototype in range(1 + count, 1 + count + (len(self.shapes) - count) // 2):
            gains = (errors.astype(np.float32) - distances).clip(0) @ weights.astype(np.float32)
            if gains.max() < MIN_GAIN:
                break
            best = gains.argmax()
            errors, self.shapes[prototype] = np.minimum(errors, distances[best]), shapes[chosen[best]]
            self._copy_pixels(prototype, separated, frames[first[chosen[best]]], slots[first[chosen[best]]])

    def _copy_pixels(self, prototype: int, separated: Separation, frame: int, slot: int) -> None:
        y, x = (separated.sheet[frame] // CODES == slot + 1).nonzero()
        top, left = separated.positions[frame, slot].astype(int) - SIDE // 2
        colours, places = np.unique(separated.sheet[frame, y, x] % CODES, return_inverse=True)
        self.pixels[prototype, y - top, x - left] = np.minimum(places + 1, COLOURS - 1)
        self.colours[prototype, 1 : 1 + len(colours)] = colours[: COLOURS - 1]


def _distances(shapes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return squared distances, in which a doubled side or another colour counts about 1."""
    first, second = (
        np.concatenate([np.log2(each[:, :2] + 2.0) * 1.5, each[:, 2:5] / 16, each[:, 5:] / (2 * BASE)], 1)
        for each in (shapes, others)
    )
    return np.square(first).sum(1)[:, None] + np.square(second).sum(1) - 2 * first @ second.T


@jit
def draw_sprites(canvas: np.ndarray, sprites: np.ndarray, sheet: np.ndarray, prototypes: Codebook) -> None:
    """Draw `sprites` on a frame of colour codes: with their own pixels from `sheet`, or a prototype's."""
    height, width = canvas.shape
    boxes, rows = np.zeros((BASE, 4), np.int64), np.full(BASE, -1)
    boxes[:, :2] = max(height, width)
    for row in range(len(sprites)):
        prototype, source = sprites[row, PROTOTYPE], sprites[row, SOURCE]
        if 0 < source < BASE:
            rows[source] = row
        elif 0 < prototype < len(prototypes.pixels):
            top, left = sprites[row, 1] - SIDE // 2, sprites[row, 2] - SIDE // 2
            for y in range(max(top, 0), min(top + SIDE, height)):
                for x in range(max(left, 0), min(left + SIDE, width)):
                    if prototypes.pixels[prototype, y - top, x - left]:
                        canvas[y, x] = prototypes.colours[prototype, prototypes.pixels[prototype, y - top, x - left]]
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
