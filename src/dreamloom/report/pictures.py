"""Pictures and videos: labelled grids, real frames beside predicted ones, and the files of `dreamloom sample`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from einops import rearrange
from PIL import Image, ImageDraw, ImageFont

from dreamloom.core.errors import UserError
from dreamloom.core.files import atomic

PANEL_HEIGHT, STILL_HEIGHT, GRID_HEIGHT, LABEL_HEIGHT, GAP = 320, 160, 100, 28, 4
CHART_HEIGHT, CHART_WIDTH, CHART_RANGE = 128, 256, 4.0
FRAMES_PER_SECOND = 15
STILL_STEPS = (1, 2, 4, 8, 15, 30)
PICTURE_SUFFIXES, CLIP_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp"), (".mp4", ".gif", ".png")
FONT = ImageFont.load_default(15)

Row = Sequence[tuple[str, np.ndarray]]  # pictures with their labels
Views = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""Camera name to its real and predicted frames, uint8 [clips, T, H, W, C]. An absent camera is black."""


def _sheet(rows: Sequence[Row], height: int) -> Image.Image:
    """Lay out pictures under their labels. Small ones are enlarged by a whole factor, to about `height`."""

    def enlarged(frame: np.ndarray) -> Image.Image:
        zoom = max(round(height / max(frame.shape[0], frame.shape[1] / 1.5)), 1)
        return Image.fromarray(as_rgb(frame).repeat(zoom, 0).repeat(zoom, 1))

    panels = [[(label, enlarged(frame)) for label, frame in row] for row in rows]
    width = GAP + max((picture.width for row in panels for _, picture in row), default=0)
    tops = [0, *itertools.accumulate(LABEL_HEIGHT + max(picture.height for _, picture in row) for row in panels)]
    size = (width * max(map(len, rows), default=1), tops[-1] + GAP)
    sheet = Image.new("RGB", [side - side % 2 for side in size], "#111111")  # H.264 needs even sides.
    for top, row in zip(tops, panels, strict=False):
        for column, (label, picture) in enumerate(row):
            ImageDraw.Draw(sheet).text((column * width + 6, top + 5), " ".join(label[:300].split()), "white", FONT)
            sheet.paste(picture, (column * width, top + LABEL_HEIGHT))
    return sheet


def _save(path: Path, picture: Image.Image) -> None:
    with atomic(path) as partial:
        picture.save(partial, quality=95)


def write_grid(path: Path, rows: Sequence[tuple[str, np.ndarray]]) -> None:
    """Write a grid whose rows are a label and images [B, H, W, C]."""
    labelled = [[("" if column else label, each) for column, each in enumerate(row)] for label, row in rows]
    _save(path, _sheet(labelled, GRID_HEIGHT))


def write_still(path: Path, views: Views) -> None:
    """Write a few steps of one clip, real above predicted. Uses the last clip among those with the most cameras."""
    present = np.sum([real.any((1, 2, 3, 4)) for real, _ in views.values()], 0)
    clip = np.flatnonzero(present == present.max())[-1]
    rows = [
        [(f"{kind}, step {step}", frame) for step, frame in enumerate(frames[clip], 1) if step in STILL_STEPS]
        for pair in views.values()
        for kind, frames in zip(("real", "model"), pair, strict=True)
        if pair[0][clip].any() or not present[clip]
    ]
    _save(path, _sheet(rows, STILL_HEIGHT))


def write_video(path: Path, views: Views) -> None:
    """Write the clips one after another, with a row for each camera."""

    def row(name: str, clip: int, t: int) -> Row:
        real, predicted = (frames[clip, t] for frames in views[name])
        if len(views) > 1 and not real.any():
            return [(f"no camera {name[-24:]}", real), ("", predicted)]
        return [("real" + f": {name[-24:]}" * (len(views) > 1), real), (f"model, step {t + 1}", predicted)]

    places = np.ndindex(next(iter(views.values()))[0].shape[:2])
    _write_frames(path, ([row(name, *place) for name in views] for place in places), FRAMES_PER_SECOND)


def write_film(path: Path, frames: Iterable[Row], rate: float) -> None:
    """Write a video in which each frame is one row of pictures."""
    _write_frames(path, ([row] for row in frames), rate)


def _write_frames(path: Path, frames: Iterator[Sequence[Row]], rate: float) -> None:
    sheets = (_sheet(rows, PANEL_HEIGHT) for rows in frames)
    first = next(sheets)
    with atomic(path) as partial:
        if path.suffix.lower() == ".gif":
            first.save(partial, save_all=True, append_images=sheets, duration=round(1000 / rate), loop=0)
            return
        with av.open(partial, "w") as container:
            fps = Fraction(rate).limit_denominator(1001)
            stream = container.add_stream("libx264", rate=fps, options={"crf": "20", "preset": "fast"})
            stream.cctx.pix_fmt = "yuv420p"
            stream.cctx.width, stream.cctx.height = first.size
            for sheet in itertools.chain([first], sheets):
                container.mux(stream.encode(av.VideoFrame.from_image(sheet)))
            container.mux(stream.encode())


def check_destination(path: Path, suffixes: Sequence[str] = PICTURE_SUFFIXES) -> None:
    if not path.is_dir() and (path.exists() or path.suffix) and path.suffix.lower() not in suffixes:
        raise UserError(f"--out must be a folder, or a file that ends in {', '.join(suffixes)}, but is {path}.")


def _next_numbered(folder: Path, suffix: str, count: int) -> list[Path]:
    """Return `count` new paths, numbered after the highest number in `folder`."""
    first = max((int(each.stem) + 1 for each in folder.glob(f"*{suffix}") if each.stem.isdecimal()), default=0)
    return [folder / f"{number:05d}{suffix}" for number in range(first, first + count)]


def write_pictures(path: Path, pictures: np.ndarray) -> list[Path]:
    """Write the images as one grid if `path` is a file, or as numbered files if it is a folder."""
    if path.suffix and not path.is_dir():
        columns = math.ceil(math.sqrt(len(pictures)))
        padded = np.pad(pictures, ((0, -len(pictures) % columns), (0, 0), (0, 0), (0, 0)), constant_values=68)
        _save(path, Image.fromarray(rearrange(padded, "(r c) h w rgb -> (r h) (c w) rgb", c=columns)))
        return [path]
    files = _next_numbered(path, ".png", len(pictures))
    for file, picture in zip(files, pictures, strict=True):
        _save(file, Image.fromarray(picture))
    return files


def write_clips(path: Path, views: Views) -> list[Path]:
    """Write all clips into one video or still if `path` is a file, or one MP4 for each if it is a folder."""
    if path.suffix and not path.is_dir():
        (write_still if path.suffix.lower() == ".png" else write_video)(path, views)
        return [path]
    files = _next_numbered(path, ".mp4", len(next(iter(views.values()))[0]))
    for clip, file in enumerate(files):
        write_video(file, {name: (real[[clip]], predicted[[clip]]) for name, (real, predicted) in views.items()})
    return files


def side_by_side(views: Views) -> np.ndarray:
    """Return real beside predicted frames as [clips, T, H, W, 3], unscaled, with a row for each camera."""
    width = max(real.shape[3] for real, _ in views.values())

    def padded(frames: np.ndarray) -> np.ndarray:
        return np.pad(as_rgb(frames), ((0, 0),) * 3 + ((0, width - frames.shape[3]), (0, 0)))

    return np.concatenate([np.concatenate([padded(each) for each in pair], 3) for pair in views.values()], 2)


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
