import os

import pytest

from dreamloom.core.threads import map_slices


@pytest.mark.parametrize(("cores", "count", "parts"), [(2, 0, 1), (2, 1, 1), (None, 5, 1), (3, 20, 3), (64, 20, 8)])
def test_the_slices_cover_every_row_once_and_in_order(monkeypatch, cores, count, parts):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    rows = list(range(count))
    results = map_slices(rows.__getitem__, count)
    assert len(results) == parts and [row for part in results for row in part] == rows


def test_an_error_in_another_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    with pytest.raises(ZeroDivisionError):
        map_slices(lambda rows: 1 / (rows.start - 1), 2)
