import pytest
import torch
from helpers import learned
from tiny_runs import tiny_run

import dreamloom
from dreamloom.report import progress
from dreamloom.report.progress import TimeLeft


@pytest.fixture
def work(monkeypatch):
    """Return a function that records updates of the given durations, on a clock that only it advances."""
    clock, counts = [0.0], {}
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])

    def run(time_left, kind, durations):
        for seconds in durations:
            clock[0] += seconds
            counts[kind] = counts.get(kind, 0) + 1
            time_left.record(kind, counts[kind])

    return run


def test_compiling_is_not_taken_for_the_pace(work):
    work(time_left := TimeLeft(), "model", [500, 120, 0.1, 0.1])
    assert time_left.estimate({"model": 1000})[0] is None
    work(time_left, "model", [0.1] * 30)
    assert time_left.estimate({"model": 1000}) == (pytest.approx(100), False)


def test_the_estimate_is_a_lower_bound_until_every_kind_of_work_and_the_evaluation_are_measured(work):
    trials = []
    time_left, amounts = TimeLeft(lambda: trials.append(1) or 70.0), {"model": 100, "policy": 200, "unused": 0}
    work(time_left, "model", [1] * 8)
    assert time_left.estimate(amounts) == (pytest.approx(100), True) and not trials
    work(time_left, "policy", [2] * 8)
    assert time_left.estimate({"policy": 1}) == (pytest.approx(2), True) and not trials
    assert time_left.estimate(amounts) == (pytest.approx(570), False)
    assert time_left.estimate({"policy": 0}) == (70, False) and trials == [1]


def test_the_pace_follows_a_change(work):
    work(time_left := TimeLeft(), "model", [1] * 100 + [2] * 100)
    assert time_left.estimate({"model": 10})[0] == pytest.approx(20, rel=0.05)


@pytest.mark.parametrize("name", ["generate", "memory", "atari", "warp", "dreamer"])
def test_the_trial_of_the_evaluation_changes_no_weight(tmp_path, monkeypatch, tiny, language_model, name):
    recipe, settings = tiny_run(name, tmp_path / "data", tiny, language_model)
    settings |= {"memory.trigger_updates": 3} if name == "memory" else {}
    dreamloom.train(recipe, settings, tmp_path / "quiet", progress=False)
    shown = []
    for constant, value in {"WARM_UP_STEPS": 0, "MEASURED_SECONDS": 0, "TRIAL_SECONDS": -1}.items():
        monkeypatch.setattr(progress, constant, value)
    monkeypatch.setattr(progress.Pace, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress.Progress, "due", True)
    monkeypatch.setattr(progress.Progress, "show", lambda _, status, seconds, *left: shown.append((status, *left)))
    dreamloom.train(recipe, settings, tmp_path / "shown", progress=False)
    assert shown[-1][1] > 0 and not shown[-1][2]
    assert not any(status.startswith("encoding") and left == [0, False] for status, *left in shown)
    assert any(partial for *_, partial in shown) == (name != "warp")  # It has only one kind of stage.
    torch.testing.assert_close(*(learned(tmp_path / each) for each in ("quiet", "shown")), rtol=0, atol=0)
