"""A key that an agent would not read is refused before training, and a mere size is accepted."""

import pytest
from helpers import train_joint

import dreamloom
from dreamloom import UserError
from dreamloom.agents import train as training
from dreamloom.cli.record import record

FREE, CATCH = {"agent.model_free": True}, {"env.id": "toys:Catch-v0", "env.action_repeat": 1}
PIXELS = FREE | CATCH | {"policy.params.input": "pixels"}


class Started(Exception):
    """Training would have begun."""


@pytest.fixture
def train(tmp_path, monkeypatch):
    def start(*arguments):
        raise Started

    monkeypatch.setattr(training, "AgentTrainer", start)
    return lambda recipe, settings: dreamloom.train(recipe, settings, tmp_path / "run", smoke=True, progress=False)


@pytest.mark.parametrize(
    ("recipe", "settings", "key", "value"),
    [
        ("control", FREE, "stage_2.ckpt", "weights.safetensors"),
        ("control", FREE, "stage_2.params.context", 3),
        ("control", FREE, "stage_2.training.optimizer.lr", 0.5),
        ("control", FREE, "sampler.num_steps", 2),
        ("control", FREE, "agent.uncertainty_penalty", 1.0),
        ("control", FREE, "agent.life_ends", True),
        ("control", FREE, "eval.actor", "planner"),
        ("control", FREE, "agent.algorithm", "imagination"),
        ("control", PIXELS, "stage_1.ckpt", "weights.safetensors"),
        ("control", PIXELS, "agent.recency", 2.0),
        ("control", PIXELS, "eval.kind", "static"),
        ("atari", CATCH, "agent.autoencoder_updates", 5),
        ("atari", CATCH, "stage_1.training.optimizer.lr", 0.5),
    ],
)
def test_a_key_of_a_part_that_the_agent_lacks_is_refused(train, tmp_path, recipe, settings, key, value):
    with pytest.raises(UserError, match=key):
        train(recipe, settings | {key: value})
    assert not (tmp_path / "run").exists()


def test_sizes_are_accepted_without_their_model(train):
    sizes = {"stage_2.params.width": 16, "stage_2.training.batch_size": 4, "agent.world_model_updates": 1}
    with pytest.raises(Started):
        train("control", PIXELS | sizes | {"training.optimizer.lr": 1e-3, "training.batch_size": 4})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env.keys": ["observation"]}, "not use env.keys"),
        ({"env.action_repeat": 2}, "not use env.action_repeat"),
        ({"eval.kind": "dynamic"}, "knows no environment"),
        ({"policy.target": "", "policy.params.head": "normal"}, "not use policy.params.head"),
        ({"policy.target": "", "agent.entropy_weight": 0.5}, "not use agent.entropy_weight"),
    ],
)
def test_offline_keys_need_their_environment_or_their_policy(train, tmp_path, settings, message):
    record("toys:Slider-v0", tmp_path / "data", {"env.steps": 30}, None, None, False)
    with pytest.raises(UserError, match=message):
        train("control", {"dataset.data_dir": str(tmp_path / "data"), "env.id": ""} | settings)


def test_the_progress_line_counts_rounds(tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(training.Progress, "due", True)
    monkeypatch.setattr(training.Progress, "show", lambda _, status, *times: shown.append(status[:9]))
    train_joint(tmp_path, {"env.steps": 94})
    assert {status for status in shown if status.startswith("round")} == {f"round {number}/3" for number in range(4)}


def test_a_loaded_run_refuses_a_key_of_another_model(tmp_path):
    with pytest.raises(UserError, match=r"not use sampler\.num_steps"):
        dreamloom.load(train_joint(tmp_path).path, ["sampler.num_steps=2"])
