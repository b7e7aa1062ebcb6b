"""The benchmark command and its summaries."""

import json
import signal
import sys
import time

import numpy as np
import pytest

from dreamloom import UserError
from dreamloom.cli.benchmarks.atari100k import _score, aggregate, departures, report, run_suite
from dreamloom.cli.benchmarks.suite import Entry, run_jobs
from dreamloom.config.resolve import read_request, resolve
from dreamloom.envs.atari import PUBLISHED, find_rom

SHORT = ["env.steps=40", "eval.max_episode_steps=5", "eval.heldout_steps=5", "training.batch_size=8"]
SHORT += ["env.num_envs=2", "eval.episodes=1", "agent.warmup_steps=40", "eval.windows=2", "stage_2.params.width=32"]


def raw(game, *normalised):
    random, human, _ = PUBLISHED[game]
    return {game: [random + each * (human - random) for each in normalised]}


def test_summaries_by_hand():
    found = aggregate(raw("Boxing", 6, 8) | raw("Pong", 1, 1) | raw("Freeway", 0, 0.5) | raw("Alien", 0.1, 0.3))
    assert [each["value"] for each in found.values()] == pytest.approx([8.45 / 4, 0.625, 2.8 / 4])
    assert all(each["interval"][0] < each["value"] < each["interval"][1] for each in found.values())
    assert [each["interval"] for each in aggregate(raw("Boxing", 6, 8) | raw("Pong", 1)).values()] == [None] * 3


def test_the_interval_is_that_of_a_mean_of_seeds():
    runs = np.random.default_rng(0).normal(1, 0.5, 100)
    low, high = aggregate(raw("Pong", *runs) | raw("Boxing", 50, 50))["mean"]["interval"]
    assert high - low == pytest.approx(2 * 1.96 * runs.std() / 10 / 2, rel=0.05)


def test_every_game_exists():
    assert len(PUBLISHED) == 26 and all(map(find_rom, PUBLISHED))


def test_diamond_stands_beside_the_scores_with_its_published_aggregates(tmp_path):
    entries = [Entry(game, 1, tmp_path) for game in PUBLISHED]
    for entry in entries:
        entry.write_result({"score": 0.0, "minutes": 1.0})
    text = report(resolve(read_request("atari-full"), {}, False), entries)[1]
    last = {line.split(" | ")[0][2:]: line.split("|")[-2].strip() for line in text.splitlines() if "|" in line}
    assert [last[name] for name in ("Boxing", "Mean", "Median", "Interquartile mean")] == ["86.9", "1.46", "0.37", ""]


@pytest.mark.parametrize(
    ("key", "value"),
    [("steps", 200_000), ("action_repeat", 2), ("max_episode_steps", 100), ("episodes", 99), ("ckpt", "run")],
)
def test_each_departure_from_the_protocol_is_named(key, value):
    section = {"steps": "env", "action_repeat": "env", "ckpt": "policy"}.get(key, "eval")
    config = resolve(read_request("atari-full"), {"eval": {"episodes": 200}}, False)
    assert departures(config) == []
    setattr(getattr(config, section), key, value)
    assert [each.split()[0] for each in departures(config)] == [f"{section}.{key}"]


@pytest.mark.slow
def test_it_trains_what_is_missing_and_never_mixes_configs(tmp_path):
    done = tmp_path / "Pong" / "seed-1"
    with pytest.raises(UserError, match=r"1 of 1 runs failed; see .*seed-1\.log"):
        run_suite("atari", [*SHORT, "policy.ckpt=missing"], "pong", "1", tmp_path, 1, True)
    run_suite("atari", SHORT, "Pong", "2", tmp_path, 1, True)  # No run had begun, so the mistake can be corrected.
    done.mkdir()
    (done / "result.json").write_text(json.dumps({"score": 14.6, "minutes": 3}))
    text = run_suite("atari", SHORT, "ALE/Pong-v5", "1, 2", tmp_path, 2, True)
    score = json.loads((tmp_path / "Pong" / "seed-2" / "eval" / "scores.json").read_text())["return_mean"]
    assert f"| 1: 14.6, 2: {score:.1f} |" in text and (tmp_path / "table.md").read_text().strip() == text
    assert "Off the Atari 100k protocol: env.steps is 40, not 100,000;" in text
    assert not (done / "checkpoints").exists()
    mean = json.loads((tmp_path / "results.json").read_text())["mean"]
    assert mean["interval"] == pytest.approx([(score + 20.7) / 35.3, 1])
    with pytest.raises(UserError, match=r"cannot change agent\.gamma"):
        run_suite("atari", [*SHORT, "agent.gamma=0.5"], "Pong", "1", tmp_path, 1, True)


@pytest.mark.parametrize(
    ("recipe", "overrides", "games", "seeds", "message"),
    [
        ("atari", [], "Boxin", "1", "Did you mean 'Boxing'"),
        ("atari", [], " ", "1", "--games is empty"),
        ("atari", [], "Pong", "1-3", "whole numbers"),
        ("atari", ["env.id=Pong"], None, "1", "--games sets"),
        ("atari", ["Pong"], "Boxing", "1", "with commas"),
        ("atari", ["agent.gama=1"], "Pong", "1", "gamma"),
        ("control", [], None, "1", "atari_protocol"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, recipe, overrides, games, seeds, message):
    with pytest.raises(UserError, match=message):
        run_suite(recipe, overrides, games, seeds, tmp_path / "out", 1, False)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="SIGURG stands in for Windows' signal")
@pytest.mark.parametrize("windows", [False, True])
def test_stopping_sends_the_runs_a_signal_that_they_can_handle(tmp_path, monkeypatch, windows):
    number = signal.SIGURG if windows else signal.SIGTERM
    for name in ("SIGBREAK", "CTRL_BREAK_EVENT") if windows else ():
        monkeypatch.setattr(signal, name, number, raising=False)
    handle = f"signal.signal({number:d}, lambda *_: sys.exit('saved'))"
    script = f"import signal, sys, time; {handle}; print('ready'); time.sleep(9)"
    entry, sleep = Entry("Pong", 1, tmp_path), time.sleep
    monkeypatch.setattr(time, "sleep", lambda _: signal.raise_signal(number) if entry.log.read_text() else sleep(0.01))
    with pytest.raises(KeyboardInterrupt):
        run_jobs({entry: [sys.executable, "-uc", script]}, 1)
    assert entry.log.read_text().split() == ["ready", "saved"]


def test_a_small_score_keeps_its_digits():
    assert [_score(each) for each in (0.0015, 0, 12.14)] == ["0.0015", "0.0", "12.1"]
