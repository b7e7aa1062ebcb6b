"""The recipes `video` and `navigation`, from files to a loaded run."""

import shutil

import av
import numpy as np
import pytest
import torch
from clips import bar, imported, train_recordings, write_json, write_robots, write_trajectory, write_video
from helpers import Crash, assert_same_run, final_scores
from pictures import write, write_encoder, write_text_encoder
from typer.testing import CliRunner

import dreamloom
from dreamloom import UserError
from dreamloom.cli.main import app
from dreamloom.cli.record import record
from dreamloom.data.store import EpisodeStore
from dreamloom.training.loop import Loop

pytestmark = pytest.mark.slow

LEARN = {
    "agent.autoencoder_updates": 120,
    "agent.world_model_updates": 100,
    "training.scheduler.base_lr": 0.02,
    "eval.windows": 32,
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def robots(tmp_path_factory):
    return write_robots(tmp_path_factory.mktemp("robots") / "data", episodes=18)


def test_mixed_robots_are_learnt_scored_sampled_and_played(robots, encoder, tmp_path):
    data = shutil.copytree(robots, tmp_path / "data")
    (data / "val").mkdir()
    for number in (1, 5, 9, 13):  # A split by content would change with the video encoder's version.
        shutil.move(data / f"run{number}", data / "val")
    run = train_recordings(tmp_path / "run", data, encoder, LEARN)
    scores = final_scores(run)
    assert scores["psnr"] > max(scores["psnr_repeat_last"], scores["psnr_shuffled_actions"]) + 3
    assert scores["ssim"] > scores["ssim_repeat_last"] and set(scores["cameras"]) == {"front", "side"}
    assert scores["horizons"] == [1, 2, 4] and scores["split"] == "heldout" and run.policy is None
    assert dreamloom.load(run.path, ["eval.split=training"]).evaluate()["psnr"] != scores["psnr"]

    clips = run.sample(2, seed=1)
    assert clips.shape == (2, 15, 32, 64, 3) and np.array_equal(clips, run.sample(2, seed=1))
    assert np.abs(clips[:, 0, :, :32].astype(int) - clips[:, 0, :, 32:]).mean() < 20
    for out in ("a.mp4", "a.gif", "a.png", "folder"):
        assert CliRunner().invoke(app, ["sample", str(run.path), "--out", str(tmp_path / out)]).exit_code == 0
    assert len(list(av.open(tmp_path / "folder/00000.mp4").decode())) == len(list(av.open(tmp_path / "a.gif").decode()))

    env = run.make_env()
    for push, end in ((1, 27), (-1, 4)):
        env.reset(seed=0)
        for _ in range(5):
            observation = env.step(np.array([push, 0]))[0]
        assert observation["front"].mean((0, 2)).argmax() == pytest.approx(end, abs=4)
    for call, message in (
        (run.make_policy, "no policy"),
        (run.make_planner, "Give a goal"),
        (lambda: run.sample(text="a"), "no text"),
    ):
        with pytest.raises(UserError, match=message):
            call()


def test_a_crash_resumes_to_the_same_run_and_an_import_trains_as_its_source(robots, encoder, tmp_path, monkeypatch):
    small = {"stage_1.target": "small", "training.checkpoint_seconds": 1e-9}
    train_recordings(tmp_path / "whole", imported(robots).path, encoder, small | {"training.checkpoint_seconds": 99})
    data, calls = shutil.copytree(robots, tmp_path / "data"), []
    for cls, name, fatal in ((EpisodeStore, "append", 5), (Loop, "update", 5)):
        method = getattr(cls, name)

        def dying(*arguments, method=method, fatal=fatal, **options):
            calls.append(method)
            if calls.count(method) == fatal:
                raise Crash
            return method(*arguments, **options)

        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(cls, name, dying)
            train_recordings(tmp_path / "broken", data, encoder, small)
    shutil.rmtree(data)
    with pytest.raises(UserError, match=r"cannot change dataset\.params\.fps"):
        train_recordings(tmp_path / "broken", data, encoder, small | {"dataset.params.fps": 5})
    train_recordings(tmp_path / "broken", data, encoder, small)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    assert not (tmp_path / "broken/.partial-dreamloom-import").exists()


def test_one_video_without_actions_trains_and_its_end_is_held_out(encoder, tmp_path):
    path = write_video(tmp_path / "clip.mp4", [bar(n / 40, (16, 16)) for n in range(40)])
    run = train_recordings(tmp_path / "run", path, encoder)
    assert [EpisodeStore(run.path / name).rows for name in ("episodes", "heldout")] == [23, 17]
    assert "psnr_repeat_last" in final_scores(run) and "psnr_shuffled_actions" not in final_scores(run)
    env = run.make_env()
    env.reset()
    assert env.step(env.action_space.sample())[0] in env.observation_space


def test_a_text_steers_where_there_are_no_actions(encoder, tmp_path):
    for number in range(8):
        places = 0.5 + (-1) ** number * np.arange(3) / 4
        write_video(tmp_path / f"data/{number}.mp4", [bar(place, (16, 16)) for place in places])
        write(tmp_path / f"data/{number}.txt", b"green" if number % 2 else b"red")
    text = {"conditioning.text_encoder.model_name": write_text_encoder(tmp_path / "text")}
    short = {"agent.world_model_updates": 50, "dataset.heldout": 0}  # Holding out one clip would take its copies too.
    run = train_recordings(tmp_path / "run", tmp_path / "data", encoder, text | LEARN | short)
    red, green = (run.sample(text=word)[0, -1, :, 16:].mean((0, 2)).argmax() for word in ("red", "green"))
    assert red > 10 and green < 5


def test_an_agent_learns_offline_in_the_transformer(encoder, tmp_path):
    record("toys:Slider-v0", tmp_path / "data", ["env.steps=900"], None, None, False)
    settings = {"stage_1.params": {}, "agent.world_model_updates": 100, "agent.policy_updates": 35}
    settings |= {"stage_2.params.context": 1, "stage_2.params.outcome_weight": 1, "policy.training.optimizer.lr": 1e-2}
    run = train_recordings(tmp_path / "run", tmp_path / "data", encoder, settings)
    scores = final_scores(run)
    assert scores["return_mean"] > max(scores["random_return_mean"], scores["noop_return_mean"]) / 2


def test_navigation_plans_toward_a_goal_picture(encoder, tmp_path):
    """A corridor that runs north, in which a bar shows how far along one is."""
    random = np.random.default_rng(0)
    for number in range(12):
        places = np.abs((random.uniform(0, 10) + random.normal(0, 1.5, 25).cumsum() + 10) % 20 - 10)
        poses = np.stack([np.zeros(25), places, np.full(25, np.pi / 2)], 1)
        write_trajectory(tmp_path / f"data/{number}", poses, [bar(place / 10, (16, 32)) for place in places])
    settings = {"dataset.params": {"context_size": 2, "len_traj_pred": 3}, "eval.goals": 16, "training.batch_size": 8}
    run = train_recordings(tmp_path / "run", tmp_path / "data", encoder, LEARN | settings, "navigation")
    scores = final_scores(run)
    assert scores["goal_distance"] < scores["goal_distance_standing_still"] / 2 and run.world_model.context == 2
    assert scores["psnr_one_jump"] > scores["psnr_repeat_last"] + 3
    for goal in (2, 8):
        move = run.make_planner({"image": bar(goal / 10, (16, 32))}, seed=0)({"image": bar(0.5, (16, 32))})
        assert move[0] == pytest.approx(goal - 5, abs=1.5)


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("video-transformer", {"dataset.data_dir": None}, "data_dir is not set"),
        ("video-transformer", {"dataset.mix": [{"data_dir": "a"}]}, "either a data_dir, or a mix"),
        ("video-transformer", {"policy.target": "actor_critic"}, "No episode .* has actions and rewards"),
        ("video-transformer", {"stage_2.params.num_heads": [3, 3]}, "does not suit 3 heads"),
        ("navigation", {}, "needs the position and yaw"),
    ],
)
def test_mistakes_are_named_before_any_work(robots, encoder, tmp_path, recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        train_recordings(tmp_path / "run", robots, encoder, overrides, recipe)
    assert not (tmp_path / "run").exists()


def test_a_bad_calibration_is_named(encoder, tmp_path):
    write_video(tmp_path / "data/a.mp4", range(4))
    stretched = {"intrinsics": torch.eye(3).tolist(), "camera_to_world": (2 * torch.eye(4)).tolist()}
    write_json(tmp_path / "data/calibration.json", {"video": stretched})
    with pytest.raises(UserError, match=r"calibration\.json: the camera_to_world of 'video' must be a rotation"):
        train_recordings(tmp_path / "run", tmp_path / "data", encoder)
