"""A stretch of a game as an MP4 file."""

import tempfile
from pathlib import Path

import numpy as np
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont, ImageOps

from dreamloom.core.interfaces import Observation
from dreamloom.report.pictures import PANEL_HEIGHT, draw, write_film
from dreamloom.studio.game import Game
from dreamloom.studio.messages import image_at
from dreamloom.studio.steps import GameStep

MAX_FRAMES, MAX_BARS = 450, 12
PANEL = (480, PANEL_HEIGHT)
NAME_WIDTH, BAR_WIDTH = 220, 120  # pixels before the bars, and of the longest bar to either side


def encode_clip(game: Game, steps: list[GameStep], curves: list[tuple[str, str]], rate: float) -> bytes:
    """Show the model, after the environment's own picture and the real observation if every step has those."""
    stepper = game.stepper
    fields = stepper.present_fields(game.snapshot(steps[0].number).state)
    cameras = [key for key in fields if key in stepper.spec.cameras]
    rendered = all(step.real and step.real.picture for step in steps)
    compared = all(step.kind != "model" for step in steps)
    scales = np.abs([values for step in steps for values in (step.point.values, step.point.real_values) if values])

    def picture(observation: Observation, values: tuple[float, ...]) -> np.ndarray:
        if cameras:
            return draw([observation[key][0].numpy(force=True) for key in cameras], np.zeros(0))
        entries = zip(curves, values, scales.max(0), strict=False)
        return _bars([(name, value, scale) for (key, name), value, scale in entries if key in fields][:MAX_BARS])

    def panels(step: GameStep) -> list[tuple[str, np.ndarray]]:
        row = []
        if rendered and step.real and step.real.picture:
            padded = ImageOps.pad(image_at(step.real.picture), PANEL, color="white")
            row.append(("real environment", np.asarray(padded)))
        if compared:
            row.append(("real", picture(stepper.reference(step) or {}, step.point.real_values or ())))
        imagined = picture(game.snapshot(step.number).observation, step.point.values)
        return [*row, (f"model, step {step.number}", imagined)]

    with tempfile.TemporaryDirectory(prefix="dreamloom-") as folder:
        path = Path(folder) / "clip.mp4"
        write_film(path, map(panels, steps), rate)
        return path.read_bytes()


def _bars(entries: list[tuple[str, float, float]]) -> np.ndarray:
    """Draw a row for each name, value and scale. A value as large as its scale gets the longest bar."""
    image = Image.new("RGB", PANEL, "white")
    pen, zero = ImageDraw.Draw(image), NAME_WIDTH + BAR_WIDTH + 10
    font = ImageFont.truetype(findfont("DejaVu Sans"), 13)  # Pillow's own font has no Greek letters.
    pen.line((zero, 0, zero, PANEL_HEIGHT), "gray")
    for row, (name, value, scale) in enumerate(entries):
        middle = PANEL_HEIGHT * (row + 0.5) / len(entries)
        pen.text((8, middle), name[:20], "black", font, anchor="lm")
        pen.text((NAME_WIDTH, middle), f"{value:.3g}", "black", font, anchor="rm")
        pen.line((zero, middle, zero + BAR_WIDTH * value / (scale or 1), middle), "#1f6fb2", 12)
    return np.asarray(image)
