"""Charts, and the picture of real and predicted values."""

import numpy as np
from matplotlib.figure import Figure

from dreamloom.report.charts import Chart, Series
from dreamloom.report.plots import MAX_DIMENSIONS, as_svg, draw_traces


def test_values_that_change_are_drawn_before_constant_ones(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, dpi: (figures.append(figure), path.touch()))
    values = {"grid": np.zeros((1, 3, 40))}
    values["grid"][0, 2, 33] = 1
    draw_traces(tmp_path / "traces.png", {"grid": [f"cell {index}" for index in range(40)]}, values, values)
    titles = [axes.get_title() for axes in figures[0].axes]
    assert titles == [f"cell {index}" for index in (*range(MAX_DIMENSIONS - 1), 33)]


def test_a_chart_with_a_band_a_mark_and_a_baseline_is_drawn_as_svg(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: figure.canvas.print_figure(file, format="svg"))
    series = [Series("mean", [1, 2], [3, 4], spread=[1, 1]), Series("final", [2], [5], style="mark", spread=[1])]
    picture = as_svg(Chart("Score", "steps", [*series, Series("random", [], [0], "#777777", "dashed")]))
    assert picture.count(b"#1f6fb2") >= 3 and b"#777777" in picture and b"stroke-dasharray" in picture
