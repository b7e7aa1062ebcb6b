"""Prediction scores against the steps ahead."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, ScalarFormatter

from dreamloom.core.files import atomic
from dreamloom.report.curve import BASELINE, IMAGINED, REAL
from dreamloom.report.scores import predicted_metrics

LINES = {
    "": ("model", REAL, "-"),
    "_one_jump": ("model, in one jump", "#2e9e6b", "-"),
    "_repeat_last": ("repeating the last frame", BASELINE, "--"),
    "_shuffled_actions": ("shuffled actions", IMAGINED, ":"),
}
TITLES = {"psnr": "PSNR, dB", "ssim": "SSIM", "mse": "squared error / variance"}


def draw_horizons(path: Path, scores: Mapping[str, Any]) -> Path:
    """A panel for each metric, and with several cameras a row of their PSNR below."""
    rows = [[(TITLES.get(metric, metric), scores, metric) for metric in predicted_metrics(scores)]]
    if len(scores.get("cameras", ())) > 1:
        rows.append([(f"PSNR of {name[-32:]}", own, "psnr") for name, own in scores["cameras"].items()])
    columns = max(map(len, rows))
    figure = Figure(figsize=(max(3.8 * columns, 5.5), 3.2 * len(rows)), layout="constrained")
    for row, panels in enumerate(rows):
        for column, (title, own, metric) in enumerate(panels):
            axes = figure.add_subplot(len(rows), columns, row * columns + column + 1, xlabel="steps ahead")
            for ending, (label, colour, style) in LINES.items():
                if values := own.get(f"{metric}{ending}_by_horizon"):
                    axes.plot(scores["horizons"][: len(values)], values, style, color=colour, marker=".", label=label)
            axes.set_title(title, parse_math=False, fontsize=11)
            axes.set_xscale("log", base=2)
            axes.xaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.2)
    figure.axes[0].legend(fontsize=8)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=110)
    return path
