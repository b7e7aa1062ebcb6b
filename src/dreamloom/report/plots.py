"""Drawing charts with matplotlib: into a PNG file, or as SVG for the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator, ScalarFormatter

from dreamloom.core.files import atomic
from dreamloom.report.charts import IMAGINED, REAL, Chart

COLUMNS = 3
STYLES = {"line": ".-", "dashed": "--", "dotted": ":", "points": ".", "mark": "D"}


def draw_charts(path: Path, charts: Sequence[Chart]) -> Path:
    columns, rows = max(min(len(charts), COLUMNS), 1), max(-(-len(charts) // COLUMNS), 1)
    figure = Figure(figsize=(4.8 * columns, 3.6 * rows), layout="constrained")
    for index, chart in enumerate(charts, 1):
        axes = figure.add_subplot(rows, columns, index, xlabel=chart.x_label, yscale="log" if chart.log_y else "linear")
        for series in chart.series:
            alpha = 0.45 if series.style == "points" else 1
            style: dict[str, Any] = {"color": series.colour, "label": series.label, "alpha": alpha}
            if len(series.x):
                axes.errorbar(series.x, series.y, series.spread, fmt=STYLES[series.style], **style)
            else:
                axes.axhline(series.y[0], linestyle=STYLES[series.style], **style)
        if chart.log_x:
            axes.set_xscale("log", base=2)
            axes.xaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())
        else:
            axes.set_xlim(left=0)
            integers = MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True)
            axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=integers)
        axes.set_title(chart.title, parse_math=False, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        axes.legend(fontsize=8)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)
    return path


MAX_DIMENSIONS, MAX_CLIPS = 12, 3


def draw_traces(
    path: Path, names: Mapping[str, Sequence[str]], real: Mapping[str, np.ndarray], predicted: Mapping[str, np.ndarray]
) -> None:
    """Plot the fields [clips, T, D] in `names`, with a row for each dimension and a column for each clip."""
    dimensions = [(key, index) for key in names for index in range(len(names[key]))]
    values = _shown(dimensions, real)
    clips, steps, _ = real[values[0][0]].shape
    clips = min(clips, MAX_CLIPS)
    figure = Figure(figsize=(1.5 + 3 * clips, 1.2 + 1.4 * len(values)), layout="constrained")
    grid = figure.subplots(len(values), clips, sharex=True, sharey="row", squeeze=False)
    for row, (key, index) in zip(grid, values, strict=True):
        row[0].set_title(names[key][index], loc="left", parse_math=False, fontsize=10)
        for clip, axes in enumerate(row):
            axes.plot(range(1, steps + 1), real[key][clip, :, index], ".-", color=REAL, label="real")
            axes.plot(range(1, steps + 1), predicted[key][clip, :, index], ".--", color=IMAGINED, label="imagined")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.spines[["top", "right"]].set_visible(False)
    shown = f" ({len(values)} of {len(dimensions)} values)" if len(values) < len(dimensions) else ""
    figure.supxlabel(f"steps predicted from the same actions, a column for each sequence{shown}", fontsize=10)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=110)


def _shown(dimensions: list[tuple[str, int]], real: Mapping[str, np.ndarray]) -> list[tuple[str, int]]:
    """Choose the dimensions that fit: those that change before those that do not, and each field's first ones."""

    def rank(dimension: tuple[str, int]) -> tuple[bool, int]:
        values = real[dimension[0]][:MAX_CLIPS, :, dimension[1]]
        return bool((values == values[:, :1]).all()), dimension[1]

    return sorted(sorted(dimensions, key=rank)[:MAX_DIMENSIONS], key=dimensions.index)
