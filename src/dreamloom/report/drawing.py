"""The picture that the learned environment renders."""

from collections.abc import Sequence

import numpy as np

CHART_HEIGHT, CHART_WIDTH, CHART_RANGE = 128, 256, 4.0


def as_rgb(frame: np.ndarray) -> np.ndarray:
    """Convert [H, W, C] to three channels: drop alpha, and show gray or stacked frames by their last channel."""
    frame = frame if frame.dtype == np.uint8 else frame.round().clip(0, 255).astype(np.uint8)
    return frame[..., :3] if frame.shape[-1] in (3, 4) else frame[..., -1:].repeat(3, -1)


def draw(frames: Sequence[np.ndarray], latent: np.ndarray) -> np.ndarray:
    """Return the cameras side by side, or without cameras a bar chart of the standardised latent."""
    if frames:
        height = max(len(frame) for frame in frames)
        return np.concatenate(
            [np.pad(as_rgb(frame), ((0, height - len(frame)), (0, 0), (0, 0))) for frame in frames], 1
        )
    place = (np.arange(CHART_WIDTH) + 0.5) * len(latent) / CHART_WIDTH
    values = np.where(np.abs(place % 1 - 0.5) < 0.4, latent[place.astype(int)], 0)
    level = np.linspace(CHART_RANGE, -CHART_RANGE, CHART_HEIGHT)[:, None]
    picture = np.full((CHART_HEIGHT, CHART_WIDTH, 3), 255, np.uint8)
    picture[(level * values > 0) & (np.abs(level) <= np.abs(values))] = (31, 111, 178)
    picture[CHART_HEIGHT // 2] = 120
    return picture
