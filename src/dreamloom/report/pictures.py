"""Pictures: the frame that a simulator renders, labelled grids, and the files of `dreamloom sample`."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dreamloom.core.errors import UserError
from dreamloom.core.files import atomic

GAP, MIN_SIDE, LABEL_COLUMNS = 2, 100, 24
CHART_HEIGHT, CHART_WIDTH, CHART_RANGE = 128, 256, 4.0
WRITABLE = (".png", ".jpg", ".jpeg", ".webp", ".bmp")


def write_grid(path: Path, rows: Sequence[tuple[str, np.ndarray]]) -> None:
    """Write a grid whose rows are a label and uint8 images [B, H, W, 3]. Small images get an integer zoom."""
    height, width = (max((each.shape[axis] for _, each in rows), default=MIN_SIDE) for axis in (1, 2))
    zoom, font = math.ceil(MIN_SIDE / max(height, width)), ImageFont.load_default(14)
    height, width = height * zoom, width * zoom
    labels = [
        textwrap.wrap(label, LABEL_COLUMNS, max_lines=max(height // 19, 1), placeholder="...") for label, _ in rows
    ]
    left = max((int(font.getlength(line)) + 16 for lines in labels for line in lines), default=0)
    columns = max((len(pictures) for _, pictures in rows), default=1)
    grid = Image.new("RGB", (left + columns * (width + GAP), max(len(rows), 1) * (height + GAP)), "#444444")
    for row, (lines, (_, pictures)) in enumerate(zip(labels, rows, strict=True)):
        top = row * (height + GAP)
        ImageDraw.Draw(grid).text((8, top + height // 2), "\n".join(lines), "white", font, anchor="lm")
        for column, picture in enumerate(pictures):
            grid.paste(Image.fromarray(picture.repeat(zoom, 0).repeat(zoom, 1)), (left + column * (width + GAP), top))
    with atomic(path) as partial:
        grid.save(partial)


def check_destination(path: Path, suffixes: Sequence[str] = WRITABLE) -> None:
    if not path.is_dir() and (path.exists() or path.suffix) and path.suffix.lower() not in suffixes:
        raise UserError(f"--out must be a folder, or a file that ends in {', '.join(suffixes)}, but is {path}.")


def next_numbered(folder: Path, suffix: str, count: int) -> list[Path]:
    """Return `count` new paths, numbered after the highest number in `folder`."""
    first = max((int(each.stem) + 1 for each in folder.glob(f"*{suffix}") if each.stem.isdecimal()), default=0)
    return [folder / f"{number:05d}{suffix}" for number in range(first, first + count)]


def write_pictures(path: Path, pictures: np.ndarray) -> list[Path]:
    """Write the images as one grid if `path` is a file, or as numbered files if it is a folder."""
    if path.is_dir() or not path.suffix:
        files = dict(zip(next_numbered(path, ".png", len(pictures)), pictures, strict=True))
    else:
        columns = math.ceil(math.sqrt(len(pictures)))
        padded = np.pad(pictures, ((0, -len(pictures) % columns), (0, 0), (0, 0), (0, 0)), constant_values=68)
        files = {path: np.vstack([np.hstack(list(row)) for row in np.split(padded, len(padded) // columns)])}
    for file, picture in files.items():
        with atomic(file) as partial:
            Image.fromarray(picture).save(partial, quality=95)
    return list(files)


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
