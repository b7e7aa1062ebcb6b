"""A robot is opened once at a time, and with `env.hardware` takes only the policy's actions."""

import gymnasium as gym
import pytest
from helpers import cli, metrics, train_joint
from toys import Slider

import dreamloom
from dreamloom import UserError


class Robot(Slider):
    open = most = steps = 0

    def __init__(self):
        super().__init__()
        Robot.open += 1
        Robot.most = max(Robot.most, Robot.open)

    def step(self, action):
        Robot.steps += 1
        return super().step(action)

    def close(self):
        Robot.open -= 1


gym.register("CountedRobot-v0", Robot, max_episode_steps=15)
ONE = {"env.id": "CountedRobot-v0", "env.num_envs": 1, "eval.episodes": 3}


@pytest.fixture(autouse=True)
def _counted():
    Robot.open = Robot.most = Robot.steps = 0
    yield
    assert (Robot.most, Robot.open) == (1, 0)


def test_every_command_opens_one_copy(tmp_path):
    run, settings = tmp_path / "run", ONE | {"eval.eval_interval": 20, "eval.eval_model": True}
    train_joint(run, settings)
    assert train_joint(run, settings | {"env.steps": 80}).scores["episodes"] == 3
    assert len(metrics(run, "eval")) == 3
    cli("eval", run, "eval.episodes=17", check=True)
    cli("export", run, "--out", tmp_path / "export", "--no-onnx", check=True)
    dreamloom.load(tmp_path / "export", ["eval.start=real"]).make_env().reset()
    cli("data", "record", "CountedRobot-v0", "--policy", run, "--episodes", 2, "--out", tmp_path / "data", check=True)


def test_hardware_takes_no_random_action_plays_no_baseline_and_replays_nothing(tmp_path, monkeypatch):
    robot = {"env.id": "CountedRobot-v0", "env.hardware": True, "eval.episodes": 3}
    with pytest.raises(UserError, match="no random actions"):
        train_joint(tmp_path / "new", robot)
    with pytest.raises(UserError, match=r"Drop env\.num_envs"):
        train_joint(tmp_path / "new", robot | {"env.num_envs": 2})
    refused = cli("data", "record", "CountedRobot-v0", "env.hardware=true", "--out", tmp_path / "data")
    assert "no random actions" in refused.stderr
    first = str(train_joint(tmp_path / "simulated", {"eval.kind": "none"}).path)
    with pytest.raises(UserError, match="no random actions"):  # The policy alone cannot read the new model's latents.
        train_joint(tmp_path / "half", robot | {"policy.ckpt": first})
    assert Robot.steps == 0
    monkeypatch.setattr("dreamloom.core.spec.Field.random", None)
    robot |= {"policy.ckpt": first, "stage_2.ckpt": first}
    assert train_joint(tmp_path / "run", robot | {"eval.kind": "none"}).scores == {}
    assert Robot.steps == 60
    scores = train_joint(tmp_path / "run", robot | {"env.steps": 80, "eval.kind": "all"}).scores
    assert Robot.steps == 80 + 3 * 15
    assert (scores["split"], [key for key in scores if "random" in key or "noop" in key]) == ("training", [])
    cli(
        "data",
        "record",
        "CountedRobot-v0",
        "--policy",
        tmp_path / "run",
        "--episodes",
        2,
        "--out",
        tmp_path / "d",
        check=True,
    )
    assert dreamloom.data.store.EpisodeStore(tmp_path / "d").origin["env"]["hardware"]
