"""Real frames beside predicted ones, as a video and as a still."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dreamloom.core.files import atomic
from dreamloom.imagination.drawing import as_rgb

PANEL_HEIGHT, LABEL_HEIGHT, GAP = 320, 28, 4
FRAMES_PER_SECOND = 15
STILL_STEPS = (1, 2, 4, 8, 15, 30)

Clips = Sequence[np.ndarray]
"""For each camera, uint8 frames [clips, T, H, W, C]."""


def write_video(path: Path, real: Clips, predicted: Clips) -> None:
    with atomic(path) as partial, av.open(str(partial), "w") as container:
        stream = container.add_stream("libx264", rate=FRAMES_PER_SECOND, options={"crf": "20"})
        stream.pix_fmt = "yuv420p"
        stream.width, stream.height = next(_frames(real, predicted)).size
        for image in _frames(real, predicted):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())


def write_still(path: Path, real: Clips, predicted: Clips) -> None:
    """The last clip at a few steps, real above predicted."""
    steps = [step for step in STILL_STEPS if step <= real[0].shape[1]]
    rows = [
        [_panel(clips[-1, step - 1], f"{name}, step {step}", 192) for step in steps]
        for pair in zip(real, predicted, strict=True)
        for name, clips in zip(("real", "model"), pair, strict=True)
    ]
    with atomic(path) as partial:
        _tile(rows).save(partial)


def _frames(real: Clips, predicted: Clips) -> Iterator[Image.Image]:
    for clip, t in np.ndindex(real[0].shape[:2]):
        yield _tile(
            [
                [_panel(seen[clip, t], "real"), _panel(guessed[clip, t], f"model, {t + 1} steps on its own")]
                for seen, guessed in zip(real, predicted, strict=True)
            ]
        )


def _panel(frame: np.ndarray, label: str, height: int = PANEL_HEIGHT) -> Image.Image:
    picture = Image.fromarray(as_rgb(frame))
    width = 2 * max(round(picture.width * height / picture.height / 2), 1)  # H.264 needs even sides.
    panel = Image.new("RGB", (width, height + LABEL_HEIGHT), "#111111")
    panel.paste(picture.resize((width, height), Image.Resampling.NEAREST), (0, LABEL_HEIGHT))
    ImageDraw.Draw(panel).text((6, 5), label, "white", ImageFont.load_default(15))
    return panel


def _tile(rows: list[list[Image.Image]]) -> Image.Image:
    width = max(sum(panel.width + GAP for panel in row) for row in rows) - GAP
    sheet, top = Image.new("RGB", (width, sum(row[0].height for row in rows)), "#111111"), 0
    for row in rows:
        for index, panel in enumerate(row):
            sheet.paste(panel, (index * (panel.width + GAP), top))
        top += row[0].height
    return sheet
