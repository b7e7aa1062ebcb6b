"""The picture of real and predicted values."""

import numpy as np
from matplotlib.figure import Figure

from dreamloom.report.plots import MAX_DIMENSIONS, draw_traces


def test_values_that_change_are_drawn_before_constant_ones(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, dpi: (figures.append(figure), path.touch()))
    values = {"grid": np.zeros((1, 3, 40))}
    values["grid"][0, 2, 33] = 1
    draw_traces(tmp_path / "traces.png", {"grid": [f"cell {index}" for index in range(40)]}, values, values)
    titles = [axes.get_title("left") for axes in figures[0].axes]
    assert titles == [f"cell {index}" for index in (*range(MAX_DIMENSIONS - 1), 33)]
