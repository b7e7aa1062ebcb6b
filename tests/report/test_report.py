"""The verdict, its intervals, and the report's pages."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import text_of
from PIL import Image
from serving import HOSTILE, chromium
from typer.testing import CliRunner

from dreamloom.cli.main import app
from dreamloom.config.layers import merge, parse_overrides
from dreamloom.config.schema import EnvConfig
from dreamloom.core.spec import Field, Spec
from dreamloom.envs.atari import human_score
from dreamloom.envs.layout import entry_names
from dreamloom.report.charts import agent_charts
from dreamloom.report.compare import group_runs, merged_charts
from dreamloom.report.estimates import Estimate, sign_of_difference
from dreamloom.report.formatting import number, percent
from dreamloom.report.page import write_report
from dreamloom.report.results import results_of
from dreamloom.report.scores import describe_scores
from dreamloom.report.summary import Summary

STORED = Path(__file__).parents[1] / "stored" / "v1"


def said(scores):
    return " ".join(f"{each.sentence} {each.caveat}" for each in results_of(scores) if each.sentence).strip()


def played(returns, **baselines):
    scores = {"return_mean": np.mean(returns), "returns": list(returns), "episodes": len(returns)}
    for name, each in baselines.items():
        scores |= {f"{name}_return_mean": np.mean(each), f"{name}_returns": list(each)}
    return scores


def test_intervals_match_the_tables():
    assert Estimate.of_samples([1, 3]).above == pytest.approx(12.706, abs=0.01)
    assert Estimate.of_samples(range(10)).above == pytest.approx(2.262 * np.std(range(10), ddof=1) / 10**0.5, 1e-3)
    assert Estimate.of_share(81 / 263, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe, 1998
    assert Estimate.of_share(0, 20).interval == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize("others", [32, 8])
def test_equal_players_are_told_apart_one_time_in_twenty_at_most(others):
    random = np.random.default_rng(0)

    def share(gap):
        pairs = ((random.normal(gap, 1, 32), random.normal(0, 1, others)) for _ in range(600))
        return np.mean([sign_of_difference(*(Estimate.of_samples(x.tolist()) for x in pair)) != 0 for pair in pairs])

    assert 0.01 < share(0) < 0.07 and share(1.5) > 0.85


def test_the_verdict_names_each_baseline_with_its_relation():
    luck = np.arange(8) * 50.0
    scores = played(luck + 3 + luck % 3, random=luck, noop=luck[::-1]) | {"human_return_mean": 900}
    assert said(scores) == (
        "The agent's score, 179 ± 103 over 8 episodes, is better than random play (175), "
        "not distinguishable from doing nothing (175), and worse than a human (900)."
    )


@pytest.mark.parametrize(
    ("scores", "words"),
    [
        (played([9], random=[1]), "not distinguishable from random play (1.00). One sample"),
        (played([1, 1], random=[0, 0]), "not distinguishable from random play (0). With 2 episodes"),
        (played([1] * 6, random=[0] * 6), "better than random play"),
        (played([60, 62, 64], noop=[9]), "better than doing nothing (9.00). The spread of doing nothing is not known"),
        (played([0.0041, 0.0042, 0.0043], random=[0.0001] * 3), "0.00420 ± 0.00025 over 3 episodes, is better"),
        (played([-182.36, -182.37], noop=[-182.41, -182.41]), "−182.37 ± 0.064"),
        ({"mse": 0.1, "mse_repeat_last": 0.5}, "better than repeating the last frame (0.500). This score has no"),
        ({"psnr": 20.1, "psnr_repeat_last": 20.0}, "not distinguishable from repeating"),
        ({"psnr": 3, "psnr_repeat_last": 2, "blocks": {"psnr": [1, 5], "psnr_repeat_last": [3, 1]}}, "not disting"),
        ({"accuracy": 0.55, "accuracy_no_memory": 0.5, "problems": 100}, "not distinguishable from the same model"),
        ({"accuracy": 0.55, "accuracy_no_memory": 0.5, "problems": 2000}, "better than the same model"),
        ({"datasets": {"a": {"fid": 9, "fid_training_set": 2}, "b": {}}}, "FID of samples on a, 9.00, is worse"),
    ],
)
def test_the_verdict_claims_what_the_samples_show(scores, words):
    assert words in said(scores)


def test_small_numbers_stay_readable():
    assert [number(x) for x in (0.00004, -0.0, 3e-9, 12345.6, -99.96)] == [
        "0.0000400",
        "0",
        "3.00×10⁻⁹",
        "12,346",
        "−100",
    ]
    assert number(10) == "10"
    assert [percent(x) for x in (0, 0.0004, 0.5, 0.99996, 1)] == ["0%", "0.04%", "50%", "99.996%", "100%"]


def test_a_human_score_needs_the_protocol():
    settings = [("ALE/Boxing-v5", True), ("Boxing", False), ("Tennis", True)]
    assert [human_score(EnvConfig(name, atari_protocol=protocol)) for name, protocol in settings] == [12.1, None, None]


def test_vector_entries_are_named():
    action = Field("vector", (1,))
    assert (
        entry_names(Spec({"observation": Field("vector", (4,))}, action), "CartPole-v1")["observation"][2]
        == "pole angle"
    )
    fields = {"arm": Field("vector", (2,)), "open": Field("discrete", (1,), (2,)), "eye": Field("image", (8, 8, 3))}
    assert entry_names(Spec(fields, action), "") == {"arm": ["arm[0]", "arm[1]"], "open": ["open"]}


@pytest.mark.parametrize("name", ["control", "atari", "video", "generate", "memory", "export"])
def test_the_page_and_the_terminal_open_with_the_same_verdict(name, tmp_path):
    run = Summary.read(STORED / name)
    assert run.problems == []
    page, first = write_report([run], tmp_path / "report.html"), describe_scores(run.scores).splitlines()[0]
    assert re.search("better than|worse than|not distinguishable", first) and f"Verdict {first}" in text_of(page)
    assert not re.search(r"<script|(src|href)=\"(?!data:)", page.read_text(encoding="utf-8"))


@pytest.mark.slow
def test_a_click_enlarges_a_still_and_escape_puts_it_back(tmp_path):
    run = shutil.copytree(STORED / "generate", tmp_path / "run")
    (run / "media").mkdir()
    Image.new("RGB", (120, 40)).save(run / "media" / "samples.png")
    with chromium() as browser:
        page = browser.new_page(java_script_enabled=False, viewport={"width": 1000, "height": 600})
        page.goto(write_report([Summary.read(run)], tmp_path / "report.html", with_data=True).as_uri())
        still = page.get_by_alt_text("Samples")
        still.click()
        assert still.bounding_box()["width"] > 900
        page.keyboard.press("Escape")
        assert still.bounding_box()["width"] == 120


def copy_run(path, seed, score, rounds=None, **settings):
    """Copy a stored run with other settings. With `rounds` it is unfinished, and has logged only that many."""
    shutil.copytree(STORED / "control", path)
    config = merge(yaml.safe_load((path / "config.yaml").read_text()), parse_overrides(settings))
    config["training"]["global_seed"] = seed
    (path / "config.yaml").write_text(yaml.safe_dump(config))
    scores = json.loads((path / "eval/scores.json").read_text())
    (path / "eval/scores.json").write_text(json.dumps(scores | {"return_mean": score}))
    rows = [{"task": "round", "step": 100 * step, "real_return": score} for step in range(1, (rounds or 4) + 1)]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if rounds:
        shutil.rmtree(path / "eval")
    return path


def compared(folder, *runs):
    assert CliRunner().invoke(app, ["report", *map(str, runs), "--out", str(folder)]).exit_code == 0
    return text_of(folder / "report.html")


def test_groups_of_seeds_are_compared_within_their_environment(tmp_path):
    def copy(seed, score, gamma, env=HOSTILE):
        return copy_run(tmp_path / f"{seed}", seed, score, **{"agent.gamma": gamma, "env.id": env})

    low = [copy(seed, score, 0.9) for seed, score in enumerate([10, 20, 30])]
    high = [copy(3, 77, 0.5), copy(4, 79, 0.5)]
    text = compared(tmp_path, *low, *high, copy(5, 500, 0.9, "Other-v0"))
    assert "Real score: agent.gamma=0.5, 78.0 ± 13 over 2 seeds, is better than agent.gamma=0.9 (20.0)." in text
    assert "20.0 ± 25 over 3 seeds, is better than random play (−184)" in text and "By seed: 10.0, 20.0, 30.0" in text
    assert HOSTILE in text and HOSTILE not in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Other-v0 · Return in" in text and re.search(r"−50\W*0\W*50\W*100", text)
    assert "not distinguishable from agent.gamma=0.9 (20.0). A group with one seed" in compared(tmp_path, *low, high[0])


@pytest.mark.parametrize("key", ["dataset.data_dir", "env.kwargs.scene"])
def test_tasks_with_one_name_are_neither_ranked_together_nor_named_by_private_values(key, tmp_path):
    runs = [copy_run(tmp_path / name, 0, 1, **{key: f"/secret/{name}/data"}) for name in ("one", "two")]
    text = compared(tmp_path, *runs)
    assert "Between the groups" not in text and "secret" not in text and "of one" in text and "(as in two)" in text


def test_runs_on_other_data_at_one_relative_path_are_not_seeds_of_a_group(tmp_path):
    runs = [copy_run(tmp_path / name, seed, 1, **{"dataset.data_dir": "data"}) for seed, name in enumerate("abc")]
    for run, digest in zip(runs, "xxy", strict=True):
        (run / "import.json").write_text(json.dumps({"listing": digest}))
    assert [len(group.runs) for group in group_runs(list(map(Summary.read, runs)))] == [2, 1]


def test_a_copy_is_no_second_seed_and_an_unfinished_seed_cuts_no_curve(tmp_path):
    runs = [("early", 0, 4, 1), ("first", 0, 4, None), ("copy", 0, 4, None), ("live", 1, 8, 2)]
    (group,) = group_runs([Summary.read(copy_run(tmp_path / name, *rest)) for name, *rest in runs])
    assert [run.name for run in group.runs] == ["first", "live"] and group.results[0].seeds == 1
    (line,) = merged_charts([group], lambda run: agent_charts(run.rows, {}, 5))[0].series
    assert (line.x, line.y, line.spread) == ([100, 200, 300, 400], [6, 6, 4, 4], [2, 2, 0, 0])


def test_scores_name_their_horizon_and_sketches_get_no_verdict():
    scores = {"psnr": 30, "psnr_repeat_last": 20, "horizons": [1, 2, 4], "cameras": {"wrist": {}}}
    scores |= {"reconstruction_psnr": 15, "reconstruction_psnr_mean_frame": 18}
    assert results_of(scores)[0].scope == "1 to 2 steps ahead, camera wrist" and "mean of the data" in said(scores)
    assert "mean of the data" not in said(scores | {"sketches": True})


def test_two_episodes_of_a_baseline_do_not_hide_a_large_difference():
    assert "better than doing nothing" in said(played(-212 + 100 * np.sin(np.arange(32)), noop=[-1100, -1386]))


@pytest.mark.parametrize(("rounds", "steps", "means"), [(3, [1, 2, 3], [1, 0, 1]), (80, range(2, 81, 2), [0.5] * 40)])
def test_many_rounds_are_averaged_in_the_chart_of_short_returns(rounds, steps, means):
    rows = {"round": [{"step": step, "real_return": step % 2} for step in range(1, rounds + 1)]}
    (line,) = agent_charts(rows, {}, 5)[0].series
    assert (line.x, line.y) == (list(steps), means)
