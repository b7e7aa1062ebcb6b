"""Learning which regions are *backdrop*: pieces of ground or wall, which seem to move as sprites cut them off."""

import numpy as np

from dreamloom.models.screen.motion import bucket_at, is_small
from dreamloom.models.screen.regions import BOTTOM, CODE, COLOUR, ROW, START, STOP, TOP, Regions, native

COVER_LEVELS = 2  # by colour, and by colour and rough size
REACH = 12  # rows above and below a region
# On average a sprite's colour fills less than this share of those rows: if it never moves, and if it always does.
RESTING_COVER, MOVING_COVER = 0.04, 0.24
PRIOR_REGIONS = 3.0


@native
def count_covers(regions: Regions, covers: np.ndarray) -> None:
    """Add each small region's cover to `covers` [COVER_LEVELS, BUCKETS, 2], which holds their sum and number."""
    runs, boxes = regions
    starts = np.searchsorted(runs[:, ROW].copy(), np.arange(runs[-1, ROW] + REACH + 2))
    for region in range(len(boxes)):
        if is_small(boxes, region):
            own = total = 0
            for run in range(starts[max(boxes[region, TOP] - REACH, 0)], starts[boxes[region, BOTTOM] + REACH]):
                total += runs[run, STOP] - runs[run, START]
                own += (runs[run, STOP] - runs[run, START]) * (runs[run, CODE] == boxes[region, COLOUR])
            for level in range(COVER_LEVELS):
                covers[level, bucket_at(boxes, region, level), 0] += own / total
                covers[level, bucket_at(boxes, region, level), 1] += 1


@native
def is_backdrop(boxes: np.ndarray, region: int, rate: float, covers: np.ndarray) -> bool:
    cover = 0.0
    for level in range(COVER_LEVELS):
        index = bucket_at(boxes, region, level)
        cover = (covers[level, index, 0] + PRIOR_REGIONS * cover) / (covers[level, index, 1] + PRIOR_REGIONS)
    return cover > RESTING_COVER + rate * (MOVING_COVER - RESTING_COVER)
