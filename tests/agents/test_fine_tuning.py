"""A run that starts from trained weights, or goes on in a changed environment, keeps the meaning of its numbers."""

import json

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import zarr
from clips import raw_actions, write_video
from helpers import cli, metrics, stored_episodes, train_joint

import dreamloom
from dreamloom import UserError
from dreamloom.agents.fine_tuning import spec_to_train
from dreamloom.agents.models import navigation_spec
from dreamloom.agents.onnx import PolicyStep, write_graph
from dreamloom.config.schema import Config
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.spaces import Spaces
from dreamloom.training.checkpoints import write_checkpoint


def pushing(bound, taken):
    class Push(gym.Env):
        observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-bound, bound, (1,))

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            assert action in self.action_space
            taken.append(action[0])
            return np.zeros(1, np.float32), float(action[0]), False, False, {}

    return lambda: gym.wrappers.TimeLimit(Push(), 10)


@pytest.mark.parametrize("bound", [0.25, 5.0])
def test_stored_actions_keep_their_scale_when_the_bounds_change(tmp_path, bound):
    first = train_joint(tmp_path / "first", env=pushing(1.0, []))
    with pytest.raises(UserError, match=r"bounds .* have changed.* stage_2\.ckpt="):
        train_joint(first.path, {"env.steps": 80}, env=pushing(bound, []))
    more = {f"{name}.ckpt": str(first.path) for name in ("stage_2", "policy")}
    train_joint(tmp_path / "tuned", more, env=pushing(bound, []))
    run = train_joint(tmp_path / "tuned", more | {"env.steps": 80}, env=pushing(bound, []))
    store = EpisodeStore(run.path / "episodes")
    for episode in map(store.episode, range(len(store))):  # The reward is the action in the environment's units.
        np.testing.assert_allclose(episode["action"][:, 0], episode["reward"], atol=1e-6)
    assert run.make_env().action_space == gym.spaces.Box(-bound, bound, (1,))


def test_a_loaded_policy_acts_as_it_did_and_then_grows_into_wider_bounds(tmp_path):
    def action(run):
        return run.make_policy(deterministic=True)(np.zeros(1, np.float32)).item()

    fast = {"policy.training.optimizer.lr": 2e-2, "policy.params.actor_decay": 0.5, "agent.expansion_steps": 0}
    first = train_joint(tmp_path / "first", fast | {"agent.policy_updates": 20}, env=pushing(1.0, []))
    fast |= {f"{name}.ckpt": str(first.path) for name in ("stage_2", "policy")}
    frozen = {"agent.policy_updates": 0, "agent.world_model_updates": 0}
    assert action(train_joint(tmp_path / "same", fast | frozen, env=pushing(5.0, []))) == pytest.approx(action(first))
    longer = {"agent.policy_updates": 30, "env.steps": 140}
    assert action(train_joint(tmp_path / "tuned", fast | longer, env=pushing(5.0, []))) > 2


def test_the_policy_of_an_offline_run_plays_from_the_first_online_step(tmp_path):
    train_joint(tmp_path / "source", env=pushing(1.0, []))
    brief = {"agent.world_model_updates": 1, "agent.policy_updates": 1, "eval.episodes": 1}
    options = {"smoke": True, "progress": False, "env": pushing(1.0, [])}
    offline = {"dataset.data_dir": str(tmp_path / "source"), "policy.params.head": "delta"}
    loaded = dreamloom.train("control", brief | offline, tmp_path / "offline", **options)
    brief |= {"env.steps": 40, **{f"{name}.ckpt": str(loaded.path) for name in ("stage_1", "stage_2", "policy")}}
    played = stored_episodes(dreamloom.train("control", brief, tmp_path / "online", **options).path)
    expected = loaded.make_policy()(np.zeros(1, np.float32)).item()  # A delta head adds no noise.
    np.testing.assert_allclose(np.concatenate([each["reward"][1:] for each, _ in played]), expected, atol=1e-6)


def test_a_loaded_policy_waits_for_a_new_encoder(tmp_path):
    tuned = train_joint(tmp_path / "tuned", {"policy.ckpt": str(train_joint(tmp_path / "first").path)})
    assert metrics(tuned.path, "stage/explore")


def test_an_offline_run_is_scored_in_an_environment_with_other_bounds(tmp_path):
    train_joint(tmp_path / "source", env=pushing(1.0, []))
    brief = {"agent.world_model_updates": 1, "agent.policy_updates": 1, "eval.episodes": 1}
    options = {"smoke": True, "progress": False, "env": pushing(5.0, taken := [])}
    dreamloom.train("control", brief | {"dataset.data_dir": str(tmp_path / "source")}, tmp_path / "a", **options)
    agent, random = np.abs(taken[:10]), np.abs(taken[10:20])
    assert agent.max() <= 1 < random.max() <= 5


def test_navigation_keeps_the_spacing_of_its_weights(tmp_path):
    spec, first, tuned = Spaces(gym.spaces.Box(0, 1, (2,)), gym.spaces.Box(-1, 1, (3,))).spec, Config(), Config()
    first.dataset.params.waypoint_spacing = 0.25
    tuned.conditioning.type, tuned.stage_2.ckpt = "nwm", str(tmp_path / "w")
    write_checkpoint(tmp_path / "w", {"spec": navigation_spec(spec, first).to_json()})
    assert spec_to_train(tuned, tmp_path / "run", spec).difference(spec) is None
    assert tuned.dataset.params.waypoint_spacing == 0.25
    tuned.dataset.params.len_traj_pred += 1
    with pytest.raises(UserError, match="len_traj_pred"):
        spec_to_train(tuned, tmp_path / "run", spec)


def clone(tmp_path, name, scale, **overrides):
    """Clone a policy that always pushes a point by `scale`, from recordings in which it once pulls."""
    group, actions = zarr.open_group(tmp_path / f"{name}.zarr", mode="w"), np.full((120, 1), scale)
    actions[0] = -scale
    for key, values in {"data/action": actions, "data/state": np.cumsum(actions, 0) - actions}.items():
        group.create_array(key, data=values)
    group.create_array("meta/episode_ends", data=np.arange(20, 121, 20))
    settings = {"dataset.data_dir": str(tmp_path / f"{name}.zarr"), "training.epochs": 1, "agent.policy_updates": 40}
    settings |= {"agent.world_model_updates": 1, "policy.training.ema_decay": 0.5}
    return dreamloom.train("clone", settings | overrides, tmp_path / name, smoke=True, progress=False)


def test_a_clone_of_wider_recordings_reaches_beyond_the_loaded_scale(tmp_path):
    first = clone(tmp_path, "first", 1.0)
    tuned = clone(tmp_path, "tuned", 2.0, **{f"stage_{stage}.ckpt": str(first.path) for stage in (1, 2)})
    assert tuned.ctx.spaces.action.encode(np.array([[0.1], [2.0]]))[:, 0] == pytest.approx([0.1, 2.0])
    assert EpisodeStore(tuned.path / "episodes").episode(0)["action"][-1] == pytest.approx(2.0)
    assert tuned.make_policy()({"state": np.float32([30])}) > 1.5


@pytest.mark.slow
def test_columns_are_matched_by_name_in_fine_tuning_and_in_scoring(tmp_path):
    def train(name, header, row, *overrides):
        for number in range(3):
            write_video(tmp_path / name / f"{number}.mp4", range(number, number + 6))
            (tmp_path / name / f"{number}.csv").write_text(f"{header},reward\n" + f"0.5,0.5,0\n{row},1\n" * 3)
        brief = ["--smoke", "agent.world_model_updates=1", "agent.policy_updates=1"]
        return cli("train", "video", *brief, f"dataset.data_dir={tmp_path / name}", *overrides, "--out", run(name))

    def run(name):
        return tmp_path / "runs" / name

    assert train("xy", "action_x,action_y", "1,20").returncode == 0
    assert train("yx", "action_y,action_x", "30,2", f"stage_2.ckpt={run('xy')}").returncode == 0
    np.testing.assert_allclose(raw_actions(EpisodeStore(run("yx") / "episodes"), 0)[1], [2, 30], rtol=1e-5)
    assert dreamloom.load(run("yx")).make_env().action_space.high == pytest.approx([30, 2])
    scores = json.loads(cli("score", run("xy"), run("yx"), "--episodes", 2, "--json", check=True).stdout)
    assert len(scores["policies"]) == 1
    refused = train("xz", "action_x,action_z", "1,20", f"stage_2.ckpt={run('xy')}")
    assert refused.returncode == 2 and "named ['action_x', 'action_z']" in refused.stderr


@pytest.mark.slow
def test_a_reordered_and_wider_run_acts_in_its_own_order_in_python_in_its_simulator_and_as_onnx(tmp_path):
    def train(name, columns, reach, **overrides):
        spec = Spaces(gym.spaces.Dict(state=gym.spaces.Box(-9, 9, (2,))), gym.spaces.Box(-reach, reach)).spec
        spec.spaces.update(action_names=columns, observation_names={"state": columns})
        rows = np.random.default_rng(0).uniform(-1, 1, (20, 2)).astype(np.float32)
        store = EpisodeStore.create(tmp_path / "data" / name, spec)
        store.append({"observation/state": rows, "action": rows, "reward": rows.sum(1)}, end="truncated")
        overrides |= {"dataset.data_dir": str(store.path), "dataset.heldout": 0, "training.epochs": 1}
        return dreamloom.train("control", overrides, tmp_path / name, smoke=True, progress=False)

    first = train("xy", ["x", "y"], np.float32([1, 10]), **{"agent.world_model_updates": 2, "agent.policy_updates": 3})
    frozen = {f"{name}.ckpt": str(first.path) for name in ("stage_1", "stage_2", "policy")}
    frozen |= {"agent.world_model_updates": 0, "agent.policy_updates": 0}
    tuned, state = train("yx", ["y", "x"], np.float32([30, 1]), **frozen), np.float32([0.5, -0.25])
    action = first.make_policy()({"state": state})
    assert action.all() and tuned.make_policy()({"state": state[::-1]}) == pytest.approx(action[::-1])
    reached = []
    for run, order in ((first, [0, 1]), (tuned, [1, 0])):
        env = run.make_env()
        env.reset(seed=0, options={"observation": {"state": state[order]}})
        reached.append(env.step(np.float32([0.5, 8])[order])[0]["state"][order])
    np.testing.assert_allclose(*reached, atol=1e-5)
    write_graph(step := PolicyStep(tuned.agent, tuned.ctx.spaces), tmp_path)
    inputs = dict(zip(step.observed, state[::-1, None, None].copy(), strict=True))
    inputs |= {"state": 0 * step.example["state"][:1].numpy()}
    exported = onnxruntime.InferenceSession(str(tmp_path / "policy.onnx")).run(["action"], inputs)[0]
    np.testing.assert_allclose(exported[0], action[::-1], atol=1e-4)
