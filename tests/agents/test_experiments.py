"""What experiments need: the callback, the best checkpoint, stored scores and the success rate."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_run, cli, configured_env, final_scores, last_state, metrics, train_joint
from toys import Slider

import dreamloom
from dreamloom import UserError
from dreamloom.agents.algorithms.off_policy import OffPolicy
from dreamloom.agents.evaluation.episodes import first_returns, noop_player
from dreamloom.training.checkpoints import read_checkpoint

ROUNDS = {"env.steps": 120, "eval.kind": "dynamic"}


class Pruned(Exception):
    pass


def test_a_callback_gets_every_row_and_stops_a_run_that_then_resumes_exactly(tmp_path):
    rows = []
    whole = train_joint(tmp_path / "whole", ROUNDS, callback=lambda row: rows.append(row) or torch.rand(3))
    assert [row for row in rows if row["task"] == "episode"] == metrics(whole.path, "episode") != []
    stopped = train_joint(tmp_path / "parts", ROUNDS, callback=lambda row: row["task"] == "round")
    assert stopped.scores["env_steps"] < whole.scores["env_steps"] == 120

    def prune(row):
        if row["task"] == "round":
            raise Pruned

    with pytest.raises(Pruned):
        train_joint(tmp_path / "parts", ROUNDS, callback=prune)
    assert dreamloom.load(tmp_path / "parts").scores in ({}, stopped.scores)
    train_joint(tmp_path / "parts", ROUNDS)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    with pytest.raises(UserError, match="callback must be a function"):
        train_joint(tmp_path / "other", callback="print")


def test_a_run_that_stops_at_its_first_row_is_still_evaluated(tmp_path):
    assert train_joint(tmp_path, {"env.num_envs": 1}, callback=lambda row: True).scores["env_steps"] == 15


def test_the_best_checkpoint_is_chosen_on_other_episodes_than_score_it(tmp_path):
    run = train_joint(tmp_path / "run", ROUNDS | {"eval.eval_interval": 20})
    assert run.scores == final_scores(run) == dreamloom.load(run.path).scores
    rows, file = metrics(run.path, "eval"), run.path / "checkpoints" / "best.safetensors"
    top = max(rows, key=lambda row: row["return_mean"])
    assert [row["step"] for row in rows] == [40, 60, 80, 100, 120]
    assert read_checkpoint(file)["selected_by"] == {"return_mean": top["return_mean"]}
    best = dreamloom.load(run.path, ["eval.checkpoint=best"])
    scores = best.evaluate()
    assert (scores["env_steps"], scores["selected_by"], best.scores) == (top["step"], "return_mean", {})
    assert scores["noop_return_mean"] != top["noop_return_mean"]
    cli("export", file, "--out", tmp_path / "export", "--no-onnx", check=True)
    torch.testing.assert_close(dreamloom.load(tmp_path / "export").policy.state_dict(), best.policy.state_dict())
    assert dreamloom.load(run.path, [f"eval.checkpoint={int(min(file.parent.glob('0*')).stem)}"]).policy
    with pytest.raises(UserError, match=r"no checkpoint 'worst', only: 0000.*best"):
        dreamloom.load(run.path, ["eval.checkpoint=worst"])
    with pytest.raises(UserError, match="Drop it to train"):
        train_joint(run.path, ROUNDS | {"eval.checkpoint": "best"})


def test_an_algorithms_own_metric_selects_across_resumes_and_the_scores_say_so(tmp_path, monkeypatch, caplog):
    errors = iter([3.0, 1.0, float("nan"), 2.0, 1.5])
    monkeypatch.setattr(OffPolicy, "validation_metric", "error")
    monkeypatch.setattr(OffPolicy, "round_metrics", lambda self: {"error": next(errors)})
    for steps in (80, 120):
        train_joint(tmp_path, ROUNDS | {"env.steps": steps})
    scores = dreamloom.load(tmp_path / "checkpoints" / "best.safetensors").evaluate()
    assert (scores["env_steps"], scores["selected_by"], last_state(tmp_path)["env_steps"]) == (60, "error", 120)
    assert "held-out scores are optimistic" in caplog.text


class Succeeding(Slider):
    """Reports a success in its third step if its seed was odd, and always in its first."""

    def reset(self, *, seed=None, options=None):
        self.odd, self.steps = bool((seed or 0) % 2), 0
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        info = {"is_success": np.float32(1)} if self.steps == 1 or (self.odd and self.steps == 3) else {}
        return *super().step(action)[:2], False, self.steps == 3, info


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_a_success_is_that_of_the_last_step(mode):
    make = Succeeding if mode is None else lambda: gym.vector.SyncVectorEnv([Succeeding] * 4, autoreset_mode=mode)
    assert first_returns(configured_env(make, 4), noop_player, 9).successes.tolist() == [0, 1, 0, 1]


def test_the_success_rate_is_scored_and_logged(tmp_path):
    run = train_joint(tmp_path, {"eval.episodes": 4}, env=Succeeding)
    assert (run.scores["success_rate"], run.scores["random_success_rate"], len(run.scores["successes"])) == (
        0.5,
        0.5,
        4,
    )
    assert {row["success"] for row in metrics(tmp_path, "episode")} == {0, 1}
