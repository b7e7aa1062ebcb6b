"""Recording episodes, and learning from them without an environment."""

import json
import re
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from helpers import Crash, assert_same_run, cli, metrics, stored_episodes, train_control, window_state

import dreamloom
from dreamloom import UserError
from dreamloom.agents.imagined_env import penalised
from dreamloom.cli.record import record
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.spaces import Spaces
from dreamloom.training.loop import Loop

OFFLINE = {"training.epochs": 2, "agent.world_model_updates": 100, "agent.policy_updates": 50}


def barely(store):
    """Overrides that train on a store for a few updates."""
    return {"dataset.data_dir": store, "agent.world_model_updates": 3, "agent.policy_updates": 2}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def returns(store):
    return [store.episode(number)["reward"].sum() for number in range(len(store))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data")
    record("toys:Slider-v0", path, ["env.steps=1500"], None, None, False)
    return path


def test_an_agent_learns_from_a_store_and_its_policy_can_be_recorded(data, tmp_path, monkeypatch):
    before, steps, step = files(data), [], toys.Slider.step
    with monkeypatch.context() as patch:
        patch.setattr(toys.Slider, "step", lambda self, action: steps.append(action) or step(self, action))
        run = train_control(tmp_path / "run", OFFLINE | {"dataset.data_dir": data, "eval.kind": "static"})
    assert not steps and files(data) == before
    train, heldout = (returns(EpisodeStore(run.path / name)) for name in ("episodes", "heldout"))
    assert len(heldout) == 10 and sorted(train + heldout) == sorted(returns(EpisodeStore(data)))
    scores = dreamloom.load(run.path, ["eval.kind=all"]).evaluate()
    assert scores["return_mean"] > -6 and scores["mse"] < scores["mse_repeat_last"] / 10

    result = cli(
        "data", "record", "toys:Slider-v0", "--policy", run.path, "--episodes", 20, "--out", tmp_path / "expert"
    )
    assert "300 steps and 20 whole episode(s)" in result.stdout, result.stderr
    expert = returns(EpisodeStore(tmp_path / "expert"))
    assert len(expert) == 20 and np.mean(expert) > np.mean(train) / 2

    # Far from all the data, the model is unsure and the reward is cut.
    model = run.simulator.model
    cautious = penalised(model.imagine, 1.0)
    for change, unsure in ((0.0, False), (4.0, True)):
        latents, actions = torch.tensor([0.0, change]).view(1, 2, 1, 1).expand(50, -1, -1, -1), torch.zeros(50, 2, 1)
        step = (window_state(model, latents, actions[:, :1]), actions[:, 1])
        cut = model.imagine(*step)[0].reward.mean() - cautious(*step)[0].reward.mean()
        assert cut > 1 if unsure else abs(cut) < 0.1


def test_the_store_brings_its_environment_and_the_run_outlives_it(tmp_path, monkeypatch):
    record("toys:Counting-v0", tmp_path / "data", ["env.kwargs.length=4"], 12, None, False)

    def train(name, *overrides, **options):
        settings = [f"{key}={value}" for key, value in barely(tmp_path / "data").items()] + list(overrides)
        return dreamloom.train("control", settings, tmp_path / name, smoke=True, progress=False, **options)

    assert train("whole", "training.epochs=3").evaluate()["return_mean"] == 1 + 2 + 3 + 4
    with monkeypatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
        with pytest.raises(UserError, match="--trust-code"):
            train("foreign")
        assert "return_mean" not in train("blind", "env.id=''").evaluate()

    def crash(loop):
        raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Loop, "tick", crash)
        train("broken")
    shutil.rmtree(tmp_path / "data")
    train("broken")
    train("broken", "training.epochs=3")
    assert len(metrics(tmp_path / "broken", "round")) == 3
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_policy_from_recordings_acts_in_their_units(data, tmp_path, monkeypatch):
    """They use only a part of the environment's range, and have another name for its observation."""
    store, taken, step = shutil.copytree(data, tmp_path / "data"), [], toys.Slider.step
    spaces = Spaces(gym.spaces.Dict(state=toys.Slider.observation_space), gym.spaces.Box(9, 9.5, (1,), np.float64))
    meta = json.loads((store / "store.json").read_text()) | {"spec": spaces.spec.to_json()}
    (store / "store.json").write_text(json.dumps(meta))
    index = store / "index.jsonl"
    lines = re.sub(r',"line_crc32":\d+', "", index.read_text())
    index.write_text(lines.replace("observation/observation", "observation/state"))
    monkeypatch.setattr(toys.Slider, "step", lambda self, action: taken.append(action[0]) or step(self, action))
    run = dreamloom.train("control", barely(store), tmp_path / "run", smoke=True, progress=False)
    taken.clear()
    record("toys:Slider-v0", tmp_path / "more", [], 1, run.path, False)
    assert 9 <= min(taken) < max(taken) <= 9.5
    recorded = EpisodeStore(tmp_path / "more")
    units = Spaces.from_spec(recorded.spec).action.decode(recorded.episode(0)["action"][1:])
    np.testing.assert_allclose(units[:, 0], taken)


def test_a_store_cannot_name_a_model(data, tmp_path):
    store = shutil.copytree(data, tmp_path / "data")
    meta = json.loads((store / "store.json").read_text())
    meta["origin"]["stage_2"] = {"target": "toys.WideWorldModel"}
    (store / "store.json").write_text(json.dumps(meta))
    run = dreamloom.train("control", barely(store), tmp_path / "run", smoke=True, progress=False)
    assert run.config.stage_2.target == "mlp"


@pytest.mark.parametrize("hold", ["agent.warmup_hold=50", "agent.longest_hold=50"])
@pytest.mark.parametrize(("pay", "ends", "held"), [(1, False, True), (0, True, True), (1, True, False)])
def test_a_changing_reward_ends_a_held_action(tmp_path, hold, pay, ends, held):
    settings = [hold, f"env.kwargs.pay={pay}", f"agent.reward_ends_hold={ends}"]
    record("toys:Slider-v0", tmp_path, settings, 4, None, False)
    store = EpisodeStore(tmp_path)
    repeats = np.mean([np.diff(store.episode(number)["action"][:, 0]) == 0 for number in range(4)])
    assert repeats > 0.5 if held else repeats < 0.05


def test_actions_are_held_again_once_an_episode_has_terminated(tmp_path):
    settings = ["agent.warmup_hold=50", "agent.reward_ends_hold=true", "env.kwargs.length=30"]
    record("toys:Counting-v0", tmp_path, settings, 4, None, False)
    store = EpisodeStore(tmp_path)
    first, last = (len(np.unique(store.episode(number)["action"])) for number in (0, 3))
    assert first > 20 and last < 8


def test_recording_again_adds_new_episodes_and_refuses_another_environment(tmp_path):
    for _ in range(2):
        record("toys:Slider-v0", tmp_path / "episodes", [], 3, None, False)
    assert len({episode["reward"].sum() for episode, _ in stored_episodes(tmp_path)}) == 6
    for env_id, overrides in (("CartPole-v1", []), ("toys:Slider-v0", ["env.action_repeat=2"])):
        with pytest.raises(UserError, match="another environment or other settings"):
            record(env_id, tmp_path / "episodes", overrides, 1, None, False)
    with pytest.raises(UserError, match="holds other files"):
        record("CartPole-v1", tmp_path, [], 1, None, False)


def test_recording_refuses_an_environment_whose_action_bounds_have_changed(tmp_path, monkeypatch):
    record("Pendulum-v1", tmp_path, ["env.steps=5"], None, None, False)
    make, before = gym.make, files(tmp_path)
    monkeypatch.setattr(gym, "make", lambda *args, **kwargs: gym.wrappers.RescaleAction(make(*args, **kwargs), -5, 5))
    with pytest.raises(UserError, match=r"range of the action is \[-2, 2\], against \[-5, 5\]"):
        record("Pendulum-v1", tmp_path, ["env.steps=5"], None, None, False)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dataset.data_dir": "nowhere"}, "is not a folder"),
        ({"dataset.data_dir": "."}, "not an episode store"),
        ({"env.id": "CartPole-v1"}, "other observations or actions"),
        ({"agent.model_free": True}, "model-free"),
        ({"stage_2.params.ensemble": 0}, "needs an ensemble"),
    ],
)
def test_offline_mistakes_are_named_before_any_work(data, tmp_path, monkeypatch, overrides, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        train_control(tmp_path / "run", {"dataset.data_dir": data} | overrides)
    assert not (tmp_path / "run").exists()
