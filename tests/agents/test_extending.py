"""A new world model and a new learning rule, each one class from outside the package."""

import dataclasses
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import SMALL_CONTROL, Crash, assert_same_run, last_state, metrics, train_joint, without_models
from serving import client, serving

import dreamloom
from dreamloom import UserError
from dreamloom.agents import train as training
from dreamloom.cli.export import export
from dreamloom.config import registry
from dreamloom.training.loop import Loop

TOYS = {key: value for key, value in SMALL_CONTROL.items() if not key.startswith(("stage_2", "sampler"))} | {
    "stage_2.target": "plugins.Recurrent",
    "stage_2.training.optimizer.lr": 1e-2,
    "agent.algorithm": "plugins.GreedyCritic",
    "policy.params.frames": 1,
    "eval.episodes": 8,
}
BRIEF = {"env.steps": 180, "agent.warmup_steps": 60, "agent.round_steps": 60, "eval.episodes": 1}
BRIEF |= {"agent.world_model_updates": 2, "agent.policy_updates": 3}


def train(out, overrides=None):
    return dreamloom.train("control-imagination", TOYS | (overrides or {}), out, progress=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("toys") / "run", {"agent.world_model_updates": 40, "agent.policy_updates": 150}
    )


def test_they_train_and_are_evaluated(run):
    scores, state = dreamloom.load(run.path).evaluate(), last_state(run.path)
    assert scores["return_mean"] > max(scores["random_return_mean"], scores["noop_return_mean"]) / 2
    assert scores["mse"] < scores["mse_repeat_last"] and scores["reconstruction_mse"] < 0.1
    assert state["critic"]["updates"] == state["policy"]["updates"] == 300
    assert len(metrics(run.path, "stage/critic_and_policy")) == 2
    # The model trains its own encoder, so nothing is cached.
    assert run.autoencoder is None and not (run.path / "episodes" / "latents").exists()


def test_they_are_played(run):
    env = run.make_env()
    start = env.reset(seed=0)[0]
    assert [env.step(np.float32([12]))[0] for _ in range(2)][1] == pytest.approx(start + 1, abs=0.4)
    real, planner = gym.make("Slider-v0"), dreamloom.load(run.path, ["planner.horizon=3"]).make_planner(seed=0)
    observation = real.reset(seed=3)[0]
    assert abs(observation[0]) > 2
    for _ in range(8):
        observation = real.step(planner(observation))[0]
    assert abs(observation[0]) < 0.6
    with serving(run) as address, client(address) as page:
        before = page.ask("begin", episode=0, frame=2)["point"]["values"][0]
        after = page.ask("act", driver="you", action=[-1.0])["point"]["values"][0]
        assert after == pytest.approx(before - 0.5, abs=0.3)
        assert page.ask("act", driver="agent")["step"] == 2
        view = page.ask("begin", real=True)
        assert view["point"]["values"] == pytest.approx(view["point"]["real_values"], abs=0.6)


def test_they_are_exported(run, tmp_path):
    export(run.path, tmp_path, starting_frames=True)
    first, other = (each.make_env().reset(seed=1)[0] for each in (run, dreamloom.load(tmp_path)))
    np.testing.assert_array_equal(first, other)
    policy, session = run.make_policy(deterministic=True), onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = {"state": np.zeros((1, 1)), "model/hidden": np.zeros((1, 32)), "previous_action": np.zeros((1, 1))}
    for place in (2.0, 0.3, -0.1):
        inputs = {name: np.float32(value) for name, value in (state | {"observation/observation": [[place]]}).items()}
        action, _, *following = session.run(None, inputs)
        state = dict(zip(state, following, strict=True))
        np.testing.assert_allclose(action[0], policy(np.array([place])), atol=1e-4)
    hidden, action = torch.randn(3, 32), torch.rand(3, 1)
    session = onnxruntime.InferenceSession(tmp_path / "world_model.onnx")
    found = session.run(["next_model/hidden"], {"model/hidden": hidden.numpy(), "action": action.numpy()})[0]
    np.testing.assert_allclose(found, run.world_model.imagine({"hidden": hidden}, action)[1]["hidden"], atol=1e-4)


@pytest.mark.parametrize("stage", ["collect", "critic_and_policy"])
def test_they_resume_exactly(tmp_path, monkeypatch, stage):
    tick, ticks = Loop.tick, []

    def crashing(loop):
        trainer = loop._on_tick.__self__
        position = trainer.position
        ticks.append((position.round, trainer.algorithm.stages(position.round, 0)[position.stage].name))
        if ticks.count((1, stage)) == 2:
            loop.save()
            raise Crash
        tick(loop)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Loop, "tick", crashing)
        train(tmp_path / "resumed", BRIEF)
    assert last_state(tmp_path / "resumed")["collector"]["agent_state"].keys() == {
        "policy",
        "model/hidden",
        "previous_action",
    }
    assert_same_run(train(tmp_path / "resumed", BRIEF).path, train(tmp_path / "whole", BRIEF).path)


def test_one_registry_entry_gives_each_a_short_name_and_any_model_suits_any_algorithm(tmp_path, monkeypatch):
    monkeypatch.setitem(registry.WORLD_MODELS.builtin, "gru", "plugins:RecurrentOnLatents")
    monkeypatch.setitem(registry.ALGORITHMS.builtin, "greedy", "plugins:GreedyCritic")
    for algorithm in ("greedy", "imagination"):
        run = train(tmp_path / algorithm, BRIEF | {"stage_2.target": "gru", "agent.algorithm": algorithm})
        assert run.config.stage_2.params == {"width": 32} and last_state(run.path)["policy"]["updates"] == 9
        assert run.autoencoder is not None and run.make_env().reset()[0].shape == (1,)
    assert all("imagined_return" in row for row in metrics(run.path, "round"))


def test_an_algorithm_by_class_path_needs_trust_elsewhere(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with pytest.raises(UserError, match=r"agent\.algorithm=plugins\.GreedyCritic.*--trust-code"):
        dreamloom.load(run.path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"agent.algorithm": "imagnation"}, "Did you mean 'imagination'"),
        ({"agent.algorithm": "plugins.Recurrent"}, "no Algorithm subclass 'Recurrent'"),
        ({"agent.algorithm": "plugins.Forgetful"}, "no objective named policy"),
        ({"agent.uncertainty_penalty": 1}, "needs an ensemble"),
        ({"policy.params.input": "pixels"}, "gives the policy its features"),
    ],
)
def test_mistakes_are_named(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, BRIEF | overrides)


def test_a_resolved_config_is_read_only_and_a_runs_copy_is_not(tmp_path, monkeypatch):
    build_agent = training.build_agent

    def building(config, *rest):
        with pytest.raises(dataclasses.FrozenInstanceError):
            config.dataset.params.waypoint_spacing = 1.0
        before = dataclasses.asdict(config)
        agent = build_agent(config, *rest)
        assert dataclasses.asdict(config) == before
        return agent

    monkeypatch.setattr(training, "build_agent", building)
    settings = without_models(TOYS | BRIEF | {"stage_2.target": "mlp", "agent.algorithm": "model_free"})
    run = dreamloom.train("control-imagination", settings, tmp_path, progress=False)
    run.config.eval.episodes = 3
    assert run.world_model is None and run.evaluate()["episodes"] == 3


def test_the_manuals_examples_train(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    (tmp_path / "mine.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"stage_2.target": "mine.Linear", "agent.algorithm": "mine.Clone", "agent.world_model_updates": 60}
    scores = train(tmp_path / "run", BRIEF | settings).evaluate()
    assert scores["mse"] < scores["mse_repeat_last"] / 4
    with pytest.raises(UserError, match=r"latents, which are empty.*'control-imagination'"):
        train_joint(tmp_path / "joint", {"agent.algorithm": "mine.Clone"})
