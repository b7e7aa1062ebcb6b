"""Real and predicted values over time, for vector observations."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dreamloom.core.files import atomic
from dreamloom.report.charts import IMAGINED, REAL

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
