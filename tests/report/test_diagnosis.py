"""The warning for an agent that is no better than random play or doing nothing."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import text_of
from typer.testing import CliRunner

from dreamloom.cli.main import app
from dreamloom.report.diagnosis import diagnose
from dreamloom.report.page import write_report
from dreamloom.report.summary import Summary

NOISE = np.random.default_rng(0).normal(0, 1, 60)


def scored(agent=(0,) * 16, random=(0, 1) * 8, noop=(0,) * 16, **more):
    scores = {"episodes": len(agent)} | more
    for who, returns in (("", agent), ("random_", random), ("noop_", noop)):
        scores |= {f"{who}return_mean": float(np.mean(returns)), f"{who}returns": list(returns)}
    return scores


def trained(returns, real_return=0.0):
    episodes = [{"step": step, "return": float(each)} for step, each in enumerate(returns)]
    return {"episode": episodes, "round": [{"step": 1, "real_return": real_return}]}


def test_only_a_lead_beyond_the_noise_counts_as_learning():
    assert diagnose(scored(agent=NOISE[:16] + 5), trained([0] * 30)) is None
    assert diagnose({"mse": 2.0, "mse_repeat_last": 1.0}, {}) is None
    assert "no better than doing nothing. " in diagnose(scored(agent=NOISE[:16] + 5, noop=[9] * 16), {}).headline
    lucky = diagnose(scored(agent=(-9, 11) * 8), {})
    assert "random play or doing nothing" in lucky.headline and "vary too much" in lucky.causes[0]


@pytest.mark.parametrize(
    ("scores", "rows", "causes"),
    [
        (scored(), trained([0] * 30), ["No reward was seen"]),
        (scored(), trained([]), ["No reward was seen", "No episode ended"]),
        (scored(), trained([], real_return=0.1), ["No episode ended"]),
        (scored(), trained([-200] * 30), ["All 30 training episodes scored −200"]),
        (scored(), trained([0.003] + [0] * 59), ["Rewards were very rare: 1 of 60"]),
        (scored(), trained(NOISE[:5]), ["Only 5 episodes ended"]),
        (scored(), trained(NOISE + np.arange(-60, 0)), ["still rising, from −30"]),
        (scored(), trained(NOISE - np.arange(60)), ["The score fell"]),
        (scored(), trained(NOISE + 3), ["eval.deterministic=false"]),
        (scored(), trained(NOISE - 3), ["None stands out"]),
        (scored(mse=1.0, mse_repeat_last=0.9), {}, ["no better than repeating the last frame"]),
        (scored(psnr=30, psnr_repeat_last=20, psnr_shuffled_actions=30), {}, ["shuffled actions"]),
        (scored(psnr=30, psnr_repeat_last=20), {}, ["None stands out"]),
        (scored([1, 5], [0, 1], [0, 0]), {}, ["Too few episodes were evaluated"]),
    ],
)
def test_the_causes_are_those_that_the_run_measured(scores, rows, causes):
    found = diagnose(scores, rows).causes
    assert len(found) == len(causes) and all(words in cause for words, cause in zip(causes, found, strict=True))


def test_eval_and_the_report_give_the_same_causes(tmp_path, monkeypatch):
    run, scores = shutil.copytree(Path(__file__).parents[1] / "stored" / "v1" / "control", tmp_path / "run"), scored()
    rows = [{"task": "episode", "step": step, "return": 0.0} for step in range(30)]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setattr("dreamloom.agents.run.AgentRun.evaluate", lambda _: scores)
    printed = CliRunner().invoke(app, ["eval", str(run), "--trust-code"]).stdout
    page = text_of(write_report([Summary.read(run, scores | {"train_seconds": 1.0})], tmp_path / "report.html"))
    for words in ("no better than random play or doing nothing", "No reward was seen in training"):
        assert words in printed and words in page
