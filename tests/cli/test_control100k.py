"""The control benchmark: its tasks, its table, and the baseline beside it."""

import contextlib
import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from helpers import configured_env

from dreamloom import UserError
from dreamloom.agents.evaluation.episodes import first_returns
from dreamloom.cli.benchmarks import control100k, sb3, suite
from dreamloom.cli.benchmarks.control100k import TASKS, _resolve, run_suite
from dreamloom.cli.benchmarks.sb3 import SingleEnv, run_baseline, sb3_player, train_sb3
from dreamloom.cli.benchmarks.suite import Entry, read_tasks, run_jobs
from dreamloom.config.schema import Config
from dreamloom.envs.real import make_real_env

SHORT = ["env.steps=64", "agent.warmup_steps=32", "eval.kind=dynamic", "eval.heldout_steps=30"]


def run(out, overrides=(), tasks="memory", seeds="1", baseline=False):
    return run_suite(overrides, tasks, seeds, out, 1, baseline, True)


def test_recall_shows_its_cue_once_and_pays_for_it_20_steps_later():
    env, cues = gym.make("dreamloom/Recall-v0"), set()
    for seed in range(8):
        cue, right = env.reset(seed=seed)[0][0], seed % 2
        waiting = [env.step(seed // 4) for _ in range(20)]
        assert not any(step[0][0] or step[1] or step[2] for step in waiting)
        assert [step[0][2] for step in waiting] == [0] * 19 + [1]
        assert env.step(int((cue > 0) == right))[1:3] == (right, True)
        cues.add(cue)
    assert cues == {-1, 1}
    with pytest.raises(UserError, match="delay must be"):
        configured_env(None, id="dreamloom/Recall-v0", kwargs={"delay": 0})


def test_tasks_set_only_the_environment_and_have_one_budget():
    known = {"hopper": ["hopper"], "mujoco": ["hopper", "walker2d"]}
    assert len(TASKS) == 28 and read_tasks("Hopper, mujoco", known, "--tasks") == ["hopper", "walker2d"]
    assert all(key.startswith("env.") for task in TASKS.values() for key in task.overrides())
    names = ("walker-run", "cup-catch-pixels", "hopper")
    envs = [_resolve({"recipe": "control"}, TASKS[name].overrides(), False, False).env for name in names]
    found = [(env.steps, env.action_repeat, env.pixels) for env in envs]
    assert found == [(50_000, 2, False), (25_000, 4, True), (100_000, 1, False)]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"tasks": "hoper"}, "Did you mean 'hopper'"),
        ({"overrides": ["env.id=Ant-v5"]}, "--tasks sets"),
        ({"overrides": ["hopper"]}, "List tasks and seeds with commas"),
        ({"overrides": ["agent.gama=1"]}, "gamma"),
        ({"overrides": ["eval.kind=static"]}, "scores in the environment"),
        ({"baseline": True}, r"pip install '\.\[control100k\]'"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, monkeypatch, asked, message):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(UserError, match=message):
        run(tmp_path / "out", **asked)
    assert not (tmp_path / "out").exists()


def test_finished_runs_are_tabulated_even_if_another_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("dreamloom.cli.benchmarks.suite.TRAIN", [sys.executable, "-c", "exit('broken')"])
    with pytest.raises(UserError, match=r"1 of 1 runs failed; see .*seed-1\.log"):
        run(tmp_path, tasks="hopper")
    for seed, score in ((1, 0.002), (2, 0.004)):
        result = {
            "score": score,
            "random_score": 17,
            "env_steps": 1000,
            "cpu_minutes": seed,
            "peak_gigabytes": 1 / seed,
        }
        Entry("hopper", seed, tmp_path).write_result(result)
    Entry("hopper", 2, tmp_path, "baseline").write_result({"score": -5.0, "env_steps": 70, "algorithm": "SAC"})
    with pytest.raises(UserError, match="1 of 3 runs failed"):
        run(tmp_path, tasks="hopper", seeds="1,2,3")
    assert (tmp_path / "table.md").read_text(encoding="utf-8").splitlines()[2] == (
        "| hopper | 0.00300 | 1: 0.00200; 2: 0.00400 | 17.0 | 1,000 | 2.0 | 1.00 | SAC −5.00 | 2: −5.00 | 70 "
        "| DHMBPO 3,399; MBPO 3,315 |"
    )
    with pytest.raises(UserError, match=r"cannot change env\.steps"):
        run(tmp_path, ["env.steps=9000"], tasks="recall,hopper")
    assert not (tmp_path / "recall").exists()
    Entry("hopper", 1, tmp_path).write_result({"score": "high"})
    with pytest.raises(UserError, match=r"result\.json is damaged"):
        run(tmp_path, tasks="hopper")


@pytest.mark.slow
def test_a_run_is_measured_and_its_baseline_gets_its_steps_or_its_time(tmp_path, monkeypatch):
    run(tmp_path, SHORT)
    entry = Entry("recall", 1, tmp_path)
    ours = entry.read_result()
    assert (
        ours["score"] == json.loads((entry.path / "eval/scores.json").read_text())["return_mean"]
        and ours["cpu_minutes"] > 0
    )
    assert ours["peak_gigabytes"] > 0.1
    for minutes, steps in ((ours["cpu_minutes"], 1), (0, 64)):
        monkeypatch.setattr(sb3, "cpu_minutes", lambda _, minutes=minutes: minutes)
        run_baseline("recall", 1, tmp_path)
        assert Entry("recall", 1, tmp_path, "baseline").read_result()["env_steps"] == steps
    monkeypatch.setattr("psutil.Popen", None)  # Nothing is left to train.
    assert "| PPO " in run(tmp_path, SHORT, baseline=True)
    assert json.loads((tmp_path / "results.json").read_text())["tasks"]["recall"]["baseline"]["env_steps"] == 64


def test_usage_adds_up_over_processes_that_fail(tmp_path):
    entry = Entry("recall", 1, tmp_path)
    for size in (10**8, 1):
        work = f"import time; held = b'a' * {size}\nwhile time.process_time() < 0.3: pass\ntime.sleep(0.3); exit(1)"
        run_jobs({entry: [sys.executable, "-c", work]}, 1)
    assert 0.55 < 60 * entry.read_usage()["cpu_minutes"] < 1.5 and 0.1 < entry.read_usage()["peak_gigabytes"] < 0.2


class Counter(gym.Env):
    """Shows the step's number in every pixel, and is truncated after four."""

    observation_space, action_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8), gym.spaces.Box(0, 9, (1,))

    def reset(self, *, seed=None, options=None):
        self.count = 1
        return np.ones((36, 36, 1), np.uint8), {}

    def step(self, action):
        self.count += 1
        return np.full((36, 36, 1), self.count, np.uint8), 1.0, False, self.count == 5, {}


def test_the_baseline_sees_the_same_stacks_in_training_and_in_evaluation(monkeypatch):
    def make_env(count):
        return make_real_env(Config(), count, Counter)

    env, stacks = SingleEnv(make_env(1)), [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]
    seen = [env.reset()[0], *(env.step(np.zeros(1, np.float32))[0] for _ in range(4)), env.reset()[0]]
    assert [each[:, 0, 0].tolist() for each in seen] == [*stacks, [3, 4, 5], [1, 1, 1]]
    model = train_sb3(make_env, 0, 6, lambda: True)
    assert (type(model).__name__, type(model.policy).__name__, model.num_timesteps) == ("SAC", "CnnPolicy", 6)
    seen, predict = [], model.predict
    monkeypatch.setattr(model, "predict", lambda inputs, **how: seen.append(inputs) or predict(inputs, **how))
    assert first_returns(make_env(2), sb3_player(model, True), 9)[0].tolist() == [4, 4]
    assert [each[1, :, 0, 0].tolist() for each in seen] == stacks


def test_another_recipe_gets_the_peers_action_repeat(tmp_path, monkeypatch):
    asked = {}
    monkeypatch.setattr(suite, "run_benchmark", lambda arguments, configs, *_, **__: asked.update(configs))
    control100k.run_suite([], "walker-walk-pixels,crafter", "1", tmp_path, 1, False, False, "dreamer")
    walker, crafter = asked.values()
    assert (walker.env.action_repeat, walker.env.steps, walker.policy.target) == (2, 50_000, "dreamer")
    assert (crafter.env.action_repeat, crafter.env.steps) == (1, 100_000)
    with pytest.raises(UserError, match="cannot learn these tasks"):
        control100k.run_suite([], "hopper", "1", tmp_path, 1, False, False, "atari")


@pytest.mark.slow
def test_runs_that_share_a_process_score_as_alone_and_outlive_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "shares_card", lambda config: True)
    monkeypatch.setitem(control100k.TASKS, "broken", control100k.Task("NoSuchTask-v0"))

    def scores(out, tasks, seeds, jobs):
        with contextlib.suppress(UserError):
            control100k.run_suite([], tasks, seeds, out, jobs, False, True, "dreamer-small")
        return (out / "recall/seed-2/eval/scores.json").read_text(), json.loads((out / "results.json").read_text())

    together, results = scores(tmp_path / "together", "broken,recall", "1,2", 3)
    alone, _ = scores(tmp_path / "alone", "recall", "2", 1)
    timeless = [
        {key: value for key, value in json.loads(each).items() if "seconds" not in key} for each in (together, alone)
    ]
    assert timeless[0] == timeless[1]
    assert [run["seed"] for run in results["runs"]] == [1, 2] and results["tasks"]["recall"]["cpu_minutes"] > 0
    assert "NoSuchTask" in (tmp_path / "together/broken/seed-1.log").read_text()
