"""The recipe `clone`, and ranking policies in its simulator."""

import json

import numpy as np
import pytest
import torch
import zarr
from clips import warp_settings, write_robots, write_video
from helpers import assert_same_run, cli
from test_resume import crash
from toys import Slider

import dreamloom
from dreamloom import UserError
from dreamloom.agents.policies.flow import FlowPolicy
from dreamloom.cli.export import export
from dreamloom.core.interfaces import LATENT
from dreamloom.core.spec import Field, Spec
from dreamloom.report.formatting import render
from dreamloom.report.scores import ranked

SETTINGS = {
    "agent": {"world_model_updates": 60, "policy_updates": 30, "improvement_start": 1, "improved_share": 1.0},
    "agent.gamma": 0.5,
    "stage_2.params": {"width": 32, "depth": 1, "head_width": 32},
    "policy.params": {"width": 32, "depth": 1, "chunk": 2, "steps": 2},
    "training": {"epochs": 3, "batch_size": 48, "device": "cpu", "ema_decay": 0.8, "scheduler": {"base_lr": 0.02}},
    "eval": {"windows": 8, "horizon": 2, "long_horizon": 2},
}


def homing(observation):
    return 10 - np.clip(4 * observation["state"], -2, 2)


def fleeing(observation):
    return 20 - homing(observation)


def play(policy, seed):
    env, rows = Slider(), []
    state = env.reset(seed=seed)[0]
    getattr(policy, "reset", lambda: None)()
    for _ in range(12):
        action = np.float32(policy({"state": np.float32(state)}))
        following, reward, *_ = env.step(action)
        rows.append((state, action, reward))
        state = following
    return dict(zip(("state", "action", "reward"), map(np.array, zip(*rows, strict=True)), strict=True))


def real_return(policy):
    return np.mean([play(policy, seed)["reward"].sum() for seed in range(8)])


def train(out, data, overrides=None):
    return dreamloom.train("clone", SETTINGS | {"dataset.data_dir": str(data)} | (overrides or {}), out, progress=False)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noisy demonstrations that tend to drift to the right."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("demonstrations") / "data.zarr"
    episodes = [play(lambda _: np.clip(random.normal(10.5, 1.2, 1), 8, 12), 100 + seed) for seed in range(40)]
    root = zarr.open_group(path, mode="w")
    for name in episodes[0]:
        root[f"data/{name}"] = np.concatenate([each[name] for each in episodes])
    root["meta/episode_ends"] = 12 * np.arange(1, 41)
    return path


@pytest.fixture(scope="module")
def improved(data, tmp_path_factory):
    return train(tmp_path_factory.mktemp("improved") / "run", data)


def test_a_chunk_is_played_out_before_the_next_is_generated():
    policy = FlowPolicy(Spec({}, Field("vector", (1,))), (1, 1), chunk=4, executed=3, width=4)
    policy.regression.weight.data[:, 0] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    state, actions = policy.initial_state(1), []
    for seen in (1.0, 0.0, 0.0, -1.0, 0.0):
        hidden, state = policy({LATENT: torch.full((1, 1, 1), seen)}, state)
        actions.append(policy.distribution(hidden).mode.item())
    assert actions == pytest.approx([0.1, 0.2, 0.3, -0.1, -0.2])


def test_a_policy_is_clearly_above_another_only_by_the_paired_interval():
    returns = {"low": [0, 10, 20], "noisy": [9, 2, 25], "high": [3, 13.1, 23]}
    ranking = ranked({name: {"returns": each, "return_mean": np.mean(each)} for name, each in returns.items()})
    assert [(each["policy"], each["better_than"]) for each in ranking] == [
        ("high", ["low"]),
        ("noisy", []),
        ("low", []),
    ]
    assert render("ranking.txt", {"episodes": 3, "policies": ranking}).splitlines()[1].split()[:3] == [
        "1.",
        "high",
        "13.0",
    ]


@pytest.mark.slow
def test_cloning_keeps_the_demonstrators_drift_and_improvement_removes_it(data, improved, tmp_path):
    cloned = train(tmp_path, data, {"agent.improvement_start": None, "agent.world_model_updates": 0})
    sampler = cloned.make_policy(deterministic=False, seed=0)
    actions = np.concatenate([play(sampler, seed)["action"] for seed in range(8)])
    assert actions.mean() == pytest.approx(10.5, abs=0.3) and actions.std() > 0.4
    assert real_return(improved.make_policy()) > 0.8 * real_return(cloned.make_policy())


@pytest.mark.slow
def test_chunks_stop_at_an_episodes_end(improved):
    replay = improved.simulator.replay
    rows, taken = replay.sample_chunks(200, 3)
    steps = replay.episode_step[rows]
    assert (steps == np.minimum(steps[:, :1] + np.arange(4), 11)).all() and (taken == (steps[:, :-1] < 11)).all()
    last = np.flatnonzero(taken.sum(1) == 2)[0]
    total, discount = replay.discounted_rewards(rows, 0.5)
    rewards = replay.store.read("reward", rows[last, 1:3])
    assert (total[last].item(), discount[last].item()) == pytest.approx((rewards[0] + rewards[1] / 2, 0.25))


@pytest.mark.slow
def test_a_crash_during_improvement_resumes_to_the_same_run(data, tmp_path, monkeypatch):
    def short(path, overrides):
        train(path, data, {"agent.world_model_updates": 1, "agent.policy_updates": 3, "training.epochs": 2})

    short(tmp_path / "whole", {})
    assert not crash(monkeypatch, tmp_path / "run", {}, after=7, save_at=6, train=short)
    short(tmp_path / "run", {})
    assert_same_run(tmp_path / "whole", tmp_path / "run")


@pytest.mark.slow
def test_an_export_acts_and_is_ranked_among_functions(improved, tmp_path, caplog):
    assert "policy.onnx" in [file.name for file in export(improved.path, tmp_path / "out")]
    assert "WARNING" not in caplog.text
    policies = ["test_cloning:fleeing", "random", str(tmp_path / "out"), "test_cloning:homing"]
    ranking = json.loads(cli("score", improved.path, *policies, "--episodes", 8, "--json", check=True).stdout)
    assert [each["policy"] for each in ranking["policies"]][2:] == ["random", "test_cloning:fleeing"]
    assert all(each["uncertainty"] >= 0 for each in ranking["policies"])
    failed = cli("score", improved.path, "builtins:len", "builtins:repr", "--episodes", 2)
    assert failed.returncode == 2 and "The policy builtins:repr failed" in failed.stderr


@pytest.mark.slow
def test_mixed_cameras_without_rewards_are_cloned_and_cannot_be_scored(tiny, tmp_path):
    settings = warp_settings(write_robots(tmp_path / "data", episodes=4, length=7), tiny["stage_1.params.encoder_name"])
    run = dreamloom.train("clone", settings | {"agent.policy_updates": 2}, tmp_path / "run", progress=False)
    env = run.make_env()
    assert run.make_policy()(env.reset()[0]) in env.action_space
    assert "have no rewards" in cli("score", run.path, "random").stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"policy.params.frames": 3}, "keeps 2 frame"),
        ({"policy.params.executed": 3}, "at most policy.params.chunk"),
        ({"agent.algorithm": "imagination"}, "needs agent.algorithm=cloning"),
    ],
)
def test_settings_that_cannot_work_are_refused(data, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, data, overrides)


def test_videos_without_actions_are_refused(tmp_path):
    with pytest.raises(UserError, match="has actions for the policy"):
        dreamloom.train("clone", {"dataset.data_dir": str(write_video(tmp_path / "a.mp4", range(9)))}, tmp_path / "run")
