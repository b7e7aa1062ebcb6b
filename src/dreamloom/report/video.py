"""Real frames beside predicted ones, as a video and as a still."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dreamloom.core.files import atomic
from dreamloom.report.pictures import as_rgb, next_numbered

PANEL_HEIGHT, LABEL_HEIGHT, GAP = 320, 28, 4
FRAMES_PER_SECOND = 15
STILL_STEPS = (1, 2, 4, 8, 15, 30)
CLIP_SUFFIXES = (".mp4", ".gif", ".png")

Views = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""Camera name to its real and predicted frames, uint8 [clips, T, H, W, C]. An absent camera is black."""


def side_by_side(views: Views) -> np.ndarray:
    """Return real beside predicted frames as [clips, T, H, W, 3], unscaled, with a row for each camera."""
    width = max(real.shape[3] for real, _ in views.values())
    margins = [((0, 0),) * 3 + ((0, width - real.shape[3]), (0, 0)) for real, _ in views.values()]
    rows = [
        [np.pad(as_rgb(each), margin) for each in pair] for pair, margin in zip(views.values(), margins, strict=True)
    ]
    return np.concatenate([np.concatenate(row, 3) for row in rows], 2)


def write_clips(path: Path, views: Views) -> list[Path]:
    """Write all clips into one video or still if `path` is a file, or one MP4 for each if it is a folder."""
    if path.suffix and not path.is_dir():
        (write_still if path.suffix.lower() == ".png" else write_video)(path, views)
        return [path]
    files = next_numbered(path, ".mp4", len(next(iter(views.values()))[0]))
    for clip, file in enumerate(files):
        write_video(file, {name: (real[[clip]], predicted[[clip]]) for name, (real, predicted) in views.items()})
    return files


def write_video(path: Path, views: Views) -> None:
    _write_frames(path, _frames(views), FRAMES_PER_SECOND)


def write_film(path: Path, frames: Iterable[list[tuple[str, np.ndarray]]], rate: float) -> None:
    """Write a video in which each frame is a row of labelled images."""
    _write_frames(
        path, (_tile([[_panel(picture, label, PANEL_HEIGHT) for label, picture in row]]) for row in frames), rate
    )


def _write_frames(path: Path, frames: Iterator[Image.Image], rate: float) -> None:
    first = next(frames)
    with atomic(path) as partial:
        if path.suffix.lower() == ".gif":
            first.save(partial, save_all=True, append_images=frames, duration=round(1000 / rate), loop=0)
            return
        with av.open(str(partial.absolute()), "w") as container:
            fps = Fraction(rate).limit_denominator(1001)
            stream = container.add_stream("libx264", rate=fps, options={"crf": "20", "preset": "fast"})
            stream.pix_fmt = "yuv420p"
            stream.width, stream.height = first.size
            for image in itertools.chain([first], frames):
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
            container.mux(stream.encode())


def write_still(path: Path, views: Views) -> None:
    """Write a few steps of one clip, real above predicted. Uses the last clip among those with the most cameras."""
    present = np.sum([real.any((1, 2, 3, 4)) for real, _ in views.values()], 0)
    clip, length = np.flatnonzero(present == present.max())[-1], next(iter(views.values()))[0].shape[1]
    rows = [
        [
            _panel(frames[clip, step - 1], f"{kind}, step {step}", 192 if len(views) == 1 else _height_at(frames, 200))
            for step in STILL_STEPS
            if step <= length
        ]
        for pair in views.values()
        for kind, frames in zip(("real", "model"), pair, strict=True)
        if pair[0][clip].any() or not present[clip]
    ]
    with atomic(path) as partial:
        _tile(rows).save(partial)


def _frames(views: Views) -> Iterator[Image.Image]:
    for clip, t in np.ndindex(next(iter(views.values()))[0].shape[:2]):
        rows = []
        for name, (real, predicted) in views.items():
            height = PANEL_HEIGHT if len(views) == 1 else _height_at(real, 280)
            labels = ("real" if len(views) == 1 else f"real: {name[-24:]}", f"model, step {t + 1}")
            labels = labels if real[clip, t].any() or len(views) == 1 else (f"no camera {name[-24:]}", "")
            rows.append([_panel(x[clip, t], label, height) for x, label in zip((real, predicted), labels, strict=True)])
        yield _tile(rows)


def _height_at(frames: np.ndarray, width: int) -> int:
    """Return the even height that keeps the aspect ratio at `width`, so that different cameras line up."""
    return 2 * max(round(width * frames.shape[2] / frames.shape[3] / 2), 1)


def _panel(frame: np.ndarray, label: str, height: int) -> Image.Image:
    picture = Image.fromarray(as_rgb(frame))
    width = 2 * max(round(picture.width * height / picture.height / 2), 1)  # H.264 needs even sides.
    panel = Image.new("RGB", (width, height + LABEL_HEIGHT), "#111111")
    panel.paste(_label(label, width))
    panel.paste(picture.resize((width, height), Image.Resampling.NEAREST), (0, LABEL_HEIGHT))
    return panel


@functools.lru_cache(maxsize=128)
def _label(text: str, width: int) -> Image.Image:
    """Draw the strip above a panel. It is cached, since every clip of a video repeats the same labels."""
    strip = Image.new("RGB", (width, LABEL_HEIGHT), "#111111")
    ImageDraw.Draw(strip).text((6, 5), text, "white", ImageFont.load_default(15))
    return strip


def _tile(rows: list[list[Image.Image]]) -> Image.Image:
    width = max(sum(panel.width + GAP for panel in row) for row in rows) - GAP
    sheet, top = Image.new("RGB", (width, sum(row[0].height for row in rows)), "#111111"), 0
    for row in rows:
        for index, panel in enumerate(row):
            sheet.paste(panel, (index * (panel.width + GAP), top))
        top += row[0].height
    return sheet
