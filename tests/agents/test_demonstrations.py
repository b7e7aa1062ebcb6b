"""Online runs that begin with demonstrations."""

import h5py
import numpy as np
import pytest
from helpers import Crash, assert_same_run, cli, metrics, train_joint
from tiny_runs import tiny_run
from toys import Slider

import dreamloom
from dreamloom import Episodes, UserError


def without_warmup(settings):
    return {
        key: value for key, value in settings.items() if not key.endswith(("warmup_steps", "_hold")) or "stage" in key
    }


def train(out, data, overrides=None, **options):
    settings = {"dataset.demonstrations": str(data), "agent.warmup_steps": 2000, "eval.kind": "none"}
    return train_joint(out, settings | (overrides or {}), **options)


def write_demonstrations(path, rewards=True, width=1):
    """The expert pushes toward zero. Its state has another name than the environment's."""
    env = Slider()
    with h5py.File(path, "w") as file:
        for seed in range(12):
            state, rows = env.reset(seed=seed)[0], []
            for _ in range(6):
                action = np.float32(10 - np.clip(state, -2, 2))
                following, reward, *_ = env.step(action)
                rows.append((state.repeat(width), action, reward))
                state = following
            for key, values in zip(
                ["obs/x", "actions", "rewards"][: 2 + rewards], zip(*rows, strict=True), strict=False
            ):
                file[f"data/demo_{seed}/{key}"] = values
    return path


def test_recordings_are_converted_imitated_and_not_counted_as_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("dreamloom.core.spec.Field.random", None)
    data = write_demonstrations(tmp_path / "demos.hdf5")
    run = train(tmp_path / "run", data, {"env.hardware": True, "env.steps": 20, "agent.policy_updates": 60})
    episodes = Episodes(run.path)
    np.testing.assert_allclose(episodes[0].actions, 10 - episodes[0].observations[:-1].clip(-2, 2), atol=1e-5)
    assert sum(len(each.actions) for each in episodes[12:]) == metrics(run.path, "round")[-1]["step"] == 20
    policy = run.make_policy()
    assert policy([2.0]) < 9.5 < 10.5 < run.make_policy()([-2.0])


def test_such_a_run_resumes_exactly_without_the_source(tmp_path):
    def crash(row):
        if row["task"] == "policy" and row["step"] == 11:
            raise Crash

    data, settings = write_demonstrations(tmp_path / "demos.hdf5"), {"training.log_interval": 1}
    train(tmp_path / "whole", data, settings)
    with pytest.raises(Crash):
        train(tmp_path / "parts", data, settings | {"training.checkpoint_seconds": 1e-9}, callback=crash)
    data.unlink()
    train(tmp_path / "parts", data, settings)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("name", ["atari", "pixels", "control", "joint pixels", "dreamer", "model-free"])
def test_every_algorithm_imitates_a_store(name, tmp_path, tiny):
    recipe, settings = tiny_run(name.replace("model-free", "control"), tmp_path, tiny, None)
    if name == "model-free":
        settings = {"env.id": settings["env.id"], "env.steps": 48, "agent.model_free": True}
    cli("data", "record", settings["env.id"], "env.steps=60", "--out", tmp_path / "data", check=True)
    settings = without_warmup(settings) | {"dataset.demonstrations": str(tmp_path / "data"), "eval.kind": "none"}
    run = dreamloom.train(recipe, settings, tmp_path / "run", progress=False)
    assert (metrics(run.path, "policy") or metrics(run.path, "world_model"))[-1]["imitation"] > 0 and not metrics(
        run.path, "stage/explore"
    )


def test_demonstrations_that_do_not_fit_are_refused_before_anything_is_written(tmp_path):
    for data, overrides, message in (
        (write_demonstrations(tmp_path / "a.hdf5", rewards=False), {}, "has no rewards"),
        (write_demonstrations(tmp_path / "b.hdf5", width=2), {}, "do not fit the environment"),
        (write_demonstrations(tmp_path / "c.hdf5"), {"env.id": "toys:Dot-v0"}, "the action is"),
        (tmp_path / "c.hdf5", {"agent.warmup_steps": 5}, r"does not use agent\.warmup_steps"),
        (tmp_path / "absent", {}, "not a folder or a file"),
    ):
        with pytest.raises(UserError, match=message):
            train(tmp_path / "run", data, overrides)
        assert not (tmp_path / "run").exists()
