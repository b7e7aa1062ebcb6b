"""Drawing charts with matplotlib: into a PNG file, or as SVG for the report."""

import io
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from dreamloom.core.files import atomic
from dreamloom.report.charts import IMAGINED, Chart, Series

MAX_POINTS, MAX_DIMENSIONS, MAX_CLIPS = 400, 12, 3
INK = "#788294"  # readable on a light and on a dark page
STYLES: dict[str, dict[str, Any]] = {
    "line": {},
    "dashed": {"linestyle": "--"},
    "dotted": {"linestyle": ":"},
    "points": {"linestyle": "", "marker": ".", "alpha": 0.45},
    "mark": {"linestyle": "", "marker": "D"},
}


def draw_charts(path: Path, charts: Sequence[Chart], columns: int = 3, height: float = 3.6) -> Path:
    """Write a grid of charts, each `height` inches high. A chart with the previous one's labels gets no legend."""
    columns, rows, previous = max(min(len(charts), columns), 1), max(-(-len(charts) // columns), 1), None
    figure = Figure(figsize=(4.8 * columns, height * rows), layout="constrained")
    for index, chart in enumerate(charts, 1):
        axes = figure.add_subplot(rows, columns, index, xlabel=chart.x_label)
        _draw(axes, chart)
        axes.set_title(chart.title, parse_math=False, fontsize=11)
        if (labels := [series.label for series in chart.series]) != previous:
            axes.legend(fontsize=8)
        previous = labels
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)
    return path


def as_svg(chart: Chart) -> bytes:
    """Return the plot alone. The page adds the title, the x label and the legend as text."""
    figure, file = Figure(figsize=(3.8, 2.2)), io.BytesIO()
    _draw(figure.add_axes((0.15, 0.1, 0.81, 0.86)), chart)
    figure.savefig(file, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _draw(axes: Axes, chart: Chart) -> None:
    for series in chart.series:
        style: dict[str, Any] = STYLES[series.style] | {"color": series.colour, "label": series.label}
        if not len(series.x):
            axes.axhline(series.y[0], **style)
            continue
        kept = np.unique(np.linspace(0, len(series.x) - 1, MAX_POINTS).astype(int))
        x, y = np.take(series.x, kept), np.take(series.y, kept)
        spread = None if series.spread is None else np.take(series.spread, kept)
        if len(kept) == 1:
            style.setdefault("marker", "o")
            axes.errorbar(x, y, spread, **style)
            continue
        axes.plot(x, y, **style)
        if spread is not None:
            axes.fill_between(x, y - spread, y + spread, color=series.colour, alpha=0.16, linewidth=0)
    if chart.log_x:
        axes.set_xscale("log", base=2)
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    low, high = axes.dataLim.intervaly
    if chart.log_y and 0 < 10 * low < high:  # A narrower range would have too few ticks.
        axes.set_yscale("log")
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_formatter=_tick_label, minor_locator=NullLocator())
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=8.5, labelcolor=INK)
    axes.grid(color=INK, alpha=0.2)


def _tick_label(value: float, _: int) -> str:
    return (EngFormatter(sep="")(value) if abs(value) >= 1000 else f"{value:.5g}").replace("-", "−")


def draw_traces(
    path: Path, names: Mapping[str, Sequence[str]], real: Mapping[str, np.ndarray], predicted: Mapping[str, np.ndarray]
) -> None:
    """Plot the fields [clips, T, D] in `names`, with a row for each dimension and a column for each clip."""
    dimensions = [(key, index) for key in names for index in range(len(names[key]))]
    still = {key: (real[key][:MAX_CLIPS] == real[key][:MAX_CLIPS, :1]).all((0, 1)) for key in names}
    # If not all fit, those that change come before those that do not, and then each field's first ones.
    chosen = sorted(dimensions, key=lambda each: (still[each[0]][each[1]], each[1]))[:MAX_DIMENSIONS]
    shown, charts = sorted(chosen, key=dimensions.index), []
    clips, steps, _ = real[shown[0][0]][:MAX_CLIPS].shape
    some = f" ({len(shown)} of {len(dimensions)} values)" if len(shown) < len(dimensions) else ""
    for (key, index), clip in itertools.product(shown, range(clips)):
        series = [
            Series("real", range(1, steps + 1), real[key][clip, :, index].tolist()),
            Series("imagined", range(1, steps + 1), predicted[key][clip, :, index].tolist(), IMAGINED, "dashed"),
        ]
        x_label = f"steps ahead in sequence {clip + 1}{some}" if (key, index) == shown[-1] else ""
        charts.append(Chart(names[key][index], x_label, series))
    draw_charts(path, charts, clips, height=1.8)
