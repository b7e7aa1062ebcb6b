"""An interrupted run equals a whole one."""

import errno
import itertools
import logging
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from helpers import Crash, assert_same_run, cli, command, last_state, learned, stored_episodes, train_joint, train_tiny

import dreamloom
from dreamloom import NonFiniteError, UserError
from dreamloom.data.store import EpisodeStore
from dreamloom.training.loop import Loop

SHORT = {"env.steps": 200, "agent.warmup_steps": 120, "agent.round_steps": 40, "eval.heldout_steps": 10}
SHORT |= {"eval.max_episode_steps": 5}
VARIANTS = {
    "default": {},
    "lstm on pixels": {"policy.params.core": "lstm", "policy.params.input": "pixels"},
    "model-free": {
        "agent.model_free": True,
        "policy.params.core": "lstm",
        "policy.params.input": "pixels",
        "env.steps": 400,
        "agent.round_steps": 100,
        "env.num_envs": 2,
    },
    "continuous": {"env.id": "toys:Slider-v0", "policy.params.core": "lstm"},
    "model-free on latents": {"agent.model_free": True, "env.steps": 400},
}


def train_short(out, overrides=None):
    return train_tiny(out, SHORT | (overrides or {}))


def crash(monkeypatch, path, overrides, after, save_at=None, train=train_short):
    """Train for some ticks and die without saving. Returns whether the run got to its end first."""
    ticks, tick = itertools.count(1), Loop.tick

    def dying(loop):
        now = next(ticks)
        if now == save_at:
            loop.save()
        if now == after:
            raise Crash
        tick(loop)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "tick", dying)
        try:
            train(path, overrides)
        except Crash:
            return False
    return True


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train_short(tmp_path_factory.mktemp("whole")).path


def test_the_seed_decides_the_weights(whole, tmp_path):
    torch.manual_seed(123)
    assert_same_run(whole, train_short(tmp_path / "same").path)
    other = learned(train_short(tmp_path / "other", {"training.global_seed": 1}).path)
    name = "policy.model.actor.1.weight"
    assert not torch.equal(other[name], learned(whole)[name])


@pytest.mark.parametrize("variant", VARIANTS)
def test_crashing_over_and_over_changes_nothing(tmp_path, monkeypatch, variant):
    overrides, crashes = {"env.num_envs": 5} | VARIANTS[variant], 0  # fewer ticks, so fewer restarts
    while not crash(monkeypatch, tmp_path / "broken", overrides, after=23, save_at=(2, 7, 20)[crashes % 3]):
        crashes += 1
    assert crashes >= 3
    assert_same_run(train_short(tmp_path / "whole", overrides).path, tmp_path / "broken")


@pytest.mark.parametrize("env", ["toys:Slider-v0", "toys:Dot-v0"])
def test_an_off_policy_run_resumes_in_the_middle_of_any_stage(tmp_path, monkeypatch, env):
    overrides, crashes = {"env.id": env, "env.steps": 80, "agent.policy_updates": 6}, 0
    while not crash(monkeypatch, tmp_path / "broken", overrides, after=9, save_at=7, train=train_joint):
        crashes += 1
    assert crashes >= 5
    assert_same_run(train_joint(tmp_path / "whole", overrides).path, tmp_path / "broken")


def test_a_moved_run_resumes_past_a_cut_checkpoint_and_says_from_where(whole, tmp_path, monkeypatch, caplog):
    crash(monkeypatch, tmp_path / "old", {}, after=59, save_at=30)
    finished = [episode for episode in stored_episodes(tmp_path / "old") if episode[1]]
    run = Path(shutil.move(tmp_path / "old", tmp_path / "né w"))
    os.truncate(max((run / "checkpoints").iterdir()), 1000)
    with caplog.at_level(logging.INFO):
        train_short(run)
    assert "damaged checkpoint" in caplog.text and "Resuming from step 0," in caplog.text
    assert len(finished) > 5
    assert_same_run(whole, run)


@pytest.mark.parametrize("victim", ["data.bin", "index.jsonl", ".safetensors", "metrics.jsonl", ".f32"])
def test_a_full_disk_is_explained_and_costs_nothing(whole, tmp_path, monkeypatch, victim):
    real_open, writes = Path.open, itertools.count(1)

    class Filling:
        def __init__(self, file):
            self.file = file

        def __getattr__(self, name):
            return getattr(self.file, name)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def write(self, content):
            if next(writes) == 6:
                self.file.write(content[: len(content) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")
            self.file.write(content)

    def opening(path, *args, **kwargs):
        file = real_open(path, *args, **kwargs)
        return Filling(file) if path.name.endswith(victim) and file.writable() else file

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left.*Free some space"):
        patch.setattr(Path, "open", opening)
        train_short(tmp_path)
    assert_same_run(whole, train_short(tmp_path).path)


def test_an_environment_that_does_not_replay_starts_new_episodes_and_keeps_the_old(tmp_path, monkeypatch, caplog):
    overrides = {"env.id": "toys:Unrepeatable-v0"}
    crash(monkeypatch, tmp_path, overrides, after=50, save_at=31)
    before = stored_episodes(tmp_path)
    train_short(tmp_path, overrides)
    after = stored_episodes(tmp_path)
    assert "does not replay the same" in caplog.text
    np.testing.assert_equal(after[: len(before)], before)
    tickets = np.concatenate([episode["observation/observation"] for episode, _ in after])
    assert len(np.unique(tickets)) == len(tickets) and max(len(episode["reward"]) for episode, _ in after) == 8
    assert EpisodeStore(tmp_path / "episodes").transitions == 200


def test_steps_that_come_out_differently_do_not_replace_the_stored_ones(tmp_path, monkeypatch, caplog):
    crash(monkeypatch, tmp_path, {}, after=55, save_at=10)
    before = stored_episodes(tmp_path)
    train_short(tmp_path, {"agent.warmup_hold": 9})
    assert "came out differently" in caplog.text
    np.testing.assert_equal(stored_episodes(tmp_path)[: len(before)], before)


def test_deleted_latents_are_encoded_again(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(run / "episodes" / "latents")
    train_short(run, {"env.steps": 240})
    assert last_state(run)["latents"]["rows"] == EpisodeStore(run / "episodes").rows


def test_overrides_apply_where_they_can_and_are_refused_by_name_where_not(whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    config = (run / "config.yaml").read_text()
    for override in ("stage_2.params.width=64", "env.id=toys:Counting-v0", "training.global_seed=5", "env.steps=160"):
        with pytest.raises(UserError, match=override.split("=")[0]):
            dreamloom.train("atari-objects", [override], run)
    assert (run / "config.yaml").read_text() == config
    longer = dreamloom.train("atari-objects", ["env.steps=280"], run, progress=False)
    assert_same_run(longer.path, train_short(tmp_path / "long", {"env.steps": 280}).path)


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("recipe: atari")
    with pytest.raises(UserError, match="holds other files"):
        train_short(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["recipe: atari"]


@pytest.mark.parametrize(
    ("overrides", "source"),
    [
        ({"env.id": "toys:NanObservation-v0"}, "observation 'speed'"),
        ({"env.id": "toys:NanReward-v0"}, "as a reward"),
        ({"stage_2.target": "toys.FailingWorldModel"}, "world_model.*'reward' term"),
    ],
)
def test_a_nan_is_named_and_the_last_checkpoint_is_good(tmp_path, overrides, source):
    toys.FailingWorldModel.calls.clear()
    overrides = overrides | {"agent.warmup_steps": 40}
    with pytest.raises(NonFiniteError, match=source):
        train_short(tmp_path, overrides | {"training.checkpoint_seconds": 1e-9, "stage_2.params.width": 8})
    assert last_state(tmp_path)["world_model"]["updates"] >= 8
    assert all(torch.as_tensor(value).isfinite().all() for value in learned(tmp_path).values())
    assert dreamloom.load(tmp_path).policy is not None


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_boxing_survives_kill_and_ctrl_c_and_refuses_a_second_process(tmp_path):
    arguments = ["train", "atari", "env.num_envs=2", "env.steps=340", "agent.warmup_steps=40", "agent.round_steps=150"]
    arguments += ["training.batch_size=16", "eval.max_episode_steps=5", "eval.heldout_steps=8", "eval.episodes=1"]
    arguments += ["stage_2.target=screen", "stage_2.params.width=32", "stage_2.training.batch_size=16"]
    arguments += ["policy.params.width=32", "policy.training.batch_size=16", "agent.pool_size=48"]
    arguments += ["eval.windows=2", "eval.horizon=2", "training.device=cpu", "--smoke", "--out"]
    run, index = tmp_path / "broken", tmp_path / "broken" / "episodes" / "index.jsonl"

    def chunks():
        return len(index.read_bytes().splitlines()) if index.exists() else 0

    with subprocess.Popen(command(*arguments, run), stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: chunks() > 0, process)
            process.send_signal(signal.SIGSTOP)
            second = cli(*arguments, run)
            assert second.returncode == 2 and "Another process is writing" in second.stderr
            process.send_signal(signal.SIGCONT)
            wait_for(lambda: chunks() > 2, process)
        finally:
            process.kill()

    with subprocess.Popen(command(*arguments, run), stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: chunks() > 6, process)
        process.send_signal(signal.SIGINT)
        messages = process.communicate(timeout=300)[1]
    assert process.returncode == 130 and "Traceback" not in messages
    assert "Resuming from step" in messages and "Stopped, and saved" in messages

    assert cli(*arguments, run).returncode == cli(*arguments, tmp_path / "whole").returncode == 0
    assert_same_run(tmp_path / "whole", run)
