"""The stored value is the observed value, to the precision that docs/environments.md states."""

import json
import logging
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import BRIEF, stored_episodes, train_joint, train_tiny

import dreamloom
from dreamloom import UserError
from dreamloom.cli.record import record
from dreamloom.config.layers import parse_overrides
from dreamloom.core.spec import Spec
from dreamloom.data.store import EpisodeStore
from dreamloom.envs import codecs
from dreamloom.envs.spaces import Spaces
from dreamloom.envs.workers import WorkerEnv

IMAGE_SHAPES = [(32, 40), (33, 32, 1), (32, 32, 3), (4, 32, 36), (40, 40, 16), (3, 32, 32, 3), (2, 2, 1, 32, 34)]
RANGES = {
    "float16": [(0, 1), (-1, 1)],
    "float32": [(0, 1), (-1, 1), (0, 255), (0.01, 1000), (0, np.inf), (-np.inf, np.inf), (0, 0), (1000, 1001)],
    "float64": [(0, 1e-3), (-5e4, 5e4), (-1e30, 1e30)],
    "uint8": [(0, 255), (0, 40), (0, 0)],
    "int8": [(-128, 127)],
    "uint16": [(0, 65535)],
    "int16": [(-32768, 32767), (100, 300)],
    "int64": [(-(2**63), 2**63 - 1)],
}


def reader(space, **options):
    return Spaces(space, spaces.Discrete(2), **options)


def through_a_store(path, space, values):
    """Encode, write, reopen, read and decode with nothing but the stored spec."""
    writer = reader(space)
    EpisodeStore.create(path, writer.spec).append(writer.encode(values))
    store = EpisodeStore(path)
    reopened = Spaces.from_spec(store.spec)
    reopened.open_bounds_for(store.episode(0))
    return reopened.decode(store.episode(0))


@pytest.mark.parametrize("shape", [(5,), (3, 4), *IMAGE_SHAPES])
@pytest.mark.parametrize("dtype", RANGES)
def test_any_box_comes_back_from_the_store_within_the_stated_precision(tmp_path, shape, dtype):
    random = np.random.default_rng(len(shape))
    for number, (low, high) in enumerate(RANGES[dtype]):
        space = spaces.Box(low, high, shape, np.dtype(dtype), seed=number)
        values = np.stack([space.sample(), space.sample()])
        if low < 1 and high > 2:  # Real values are often far smaller than the bounds.
            values = np.stack([random.uniform(1, 2, shape), random.uniform(1, min(high, 6e4), shape)]).astype(dtype)
        elif low == high:
            values = random.uniform(0, 200, values.shape).astype(dtype)
        back = through_a_store(tmp_path / str(number), space, values)
        assert back.dtype == values.dtype and bool(reader(space).spec.cameras) == (shape in IMAGE_SHAPES)
        if values.dtype.kind != "f":
            np.testing.assert_array_equal(back, values)
        elif 0 < max(-low, high) <= 256:
            np.testing.assert_allclose(back, values, rtol=0, atol=1e-7 * (high - low))
        else:
            np.testing.assert_allclose(back, values, rtol=1e-6, atol=1e-6)


def test_each_channel_has_its_own_bounds(tmp_path):
    space = spaces.Box(0, np.float32([255, 255, 255, 1000]) * np.ones((16, 16, 4), np.float32))
    values = np.float32([10, 20, 30, 1.25]) * np.ones((1, 16, 16, 4), np.float32)
    np.testing.assert_allclose(reader(space).encode(values)["observation"][0, 0, 0, :3], [10, 20, 30])
    np.testing.assert_allclose(through_a_store(tmp_path, space, values), values, rtol=1e-6)


def test_a_table_of_features_is_no_picture():
    high = np.arange(1, 21, dtype=np.float32) * np.ones((16, 20), np.float32)
    assert reader(spaces.Box(-high, high)).spec.cameras == []


@pytest.mark.parametrize("shape", [(4, 20, 24, 3), (4, 3, 20, 24)])
def test_a_stack_is_one_camera_for_each_frame(shape):
    space = spaces.Box(0, 255, shape, np.uint8, seed=0)
    stack = space.sample()
    frames = stack if shape[-1] == 3 else np.moveaxis(stack, 1, -1)
    fields = reader(space).encode(stack[None])
    assert list(fields) == [f"observation.{t}" for t in range(4)]
    np.testing.assert_array_equal(np.concatenate(list(fields.values())), frames)
    newest = reader(spaces.Dict(view=space), keys=["view.3"])
    np.testing.assert_array_equal(newest.decode(newest.encode({"view": stack[None]}))["view"][0], [stack[3]] * 4)


def test_large_values_are_exact_or_named(tmp_path, caplog):
    start = 2**60 + 1
    assert through_a_store(tmp_path, spaces.Discrete(3, start=start), np.array([start + 1])).tolist() == [start + 1]
    assert reader(spaces.Discrete(10**9)).spec.observations["observation"].describe() == "vector 1"
    counter = reader(spaces.Box(0, 2**63 - 1, (1,), np.int64))
    counter.encode(np.array([[2**24], [2**40]]))
    assert not caplog.text
    for _ in range(2):
        counter.encode(np.array([[2**24 + 1]]))
    assert caplog.text.count("holds 16777217, which float32 rounds to 16777216") == 1
    assert counter.decode({"observation": np.float32([[1e30]])}).item() > 2**62
    with pytest.raises(UserError, match="too large for float32"):
        reader(spaces.Box(-np.inf, np.inf, (1,), np.float64)).encode(np.array([[1e300]]))
    with pytest.raises(UserError, match=r"both named 'a\.b'"):
        reader(spaces.Dict({"a.b": spaces.Discrete(2), "a": spaces.Dict(b=spaces.Discrete(2))}))


class Robot(gym.Env):
    """Depths near 1 in a wide Box, stacked frames, and two goals with bounds of [0, 0], of which one is zero."""

    observation_space = spaces.Dict(
        depth=spaces.Box(0.01, 1000, (16, 16)),
        frames=spaces.Box(0, 255, (2, 16, 16, 3), np.uint8),
        goal=spaces.Box(np.float32([-1, 0]), np.float32([1, 0])),
        hidden_goal=spaces.Box(0, 0, (2,)),
    )
    action_space = spaces.Discrete(2)
    depth = np.linspace(1, 1.1, 256, dtype=np.float32).reshape(16, 16)

    def __init__(self, goal=0.7):
        self.goal = goal

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.t += 1
        frames = np.full((2, 16, 16, 3), self.t, np.uint8)
        goals = {"goal": np.float32([action, self.goal]), "hidden_goal": np.zeros(2, np.float32)}
        return {"depth": np.roll(self.depth, self.t, 0), "frames": frames} | goals, 0.0, False, self.t == 8, {}


gym.register("Robot-v0", Robot)


def test_a_run_stores_and_simulates_what_was_observed_and_logs_how(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        run = train_tiny(tmp_path, BRIEF, "control-imagination", env=Robot)
    episode = stored_episodes(tmp_path)[0][0]
    assert len(np.unique(episode["observation/depth"][0])) == 256
    assert episode["observation/frames.1"][2].max() == 3 and episode["observation/goal"][0, 1] == np.float32(0.7)
    assert "'depth' is stored as image 16×16×1: float32, with symlog of [0.01, 1000]" in caplog.text
    assert "'goal' is not zero where its bounds are [0, 0]" in caplog.text
    env = dreamloom.load(run.path).make_env(render_mode="rgb_array")
    first = env.reset(seed=0)[0]
    assert np.abs(first["depth"] - 1.05).max() < 0.3 and len(np.unique(first["depth"])) > 50
    assert first["goal"][1] == pytest.approx(0.7) and not env.step(0)[0]["hidden_goal"].any()
    assert env.render().dtype == np.uint8


def test_a_run_and_a_store_keep_the_encoding_that_they_were_made_with(tmp_path, monkeypatch, caplog):
    def first_release(space):
        return codecs.ImageCodec(space) if len(space.shape) == 2 else codecs.VectorCodec(space)

    settings = BRIEF | {"env.id": "Robot-v0", "env.kwargs.goal": 0, "eval.kind": "static"}
    recording = ("Robot-v0", tmp_path / "data", {"env.steps": 8, "env.kwargs.goal": 0}, None, None, False)
    with monkeypatch.context() as patch:
        patch.setattr("dreamloom.envs.codecs.best_codec", first_release)
        patch.setattr("dreamloom.envs.codecs.stacked_frames", lambda space: {})
        train_tiny(tmp_path / "run", settings, "control-imagination")
        record(*recording)
    run = train_tiny(tmp_path / "run", settings | {"env.steps": 80}, "control-imagination")
    record(*recording)
    assert "'depth' keeps the form of the stored episodes" in caplog.text
    for store in (EpisodeStore(run.path / "episodes"), EpisodeStore(tmp_path / "data")):
        newest = store.episode(len(store) - 1)
        assert newest["observation/depth"].dtype == np.uint8 and newest["observation/frames"].shape[1:] == (1536,)
    assert run.make_env().reset()[0]["frames"].max() == 1
    assert run.make_policy()(Robot(0).reset()[0]) in (0, 1)


def test_a_spec_without_the_key_fractional_means_8_bits():
    stored = json.loads(json.dumps(reader(spaces.Box(0, 1, (16, 16))).spec.to_json()))
    del stored["observations"]["observation"]["fractional"]
    old = Spaces.from_spec(Spec.from_json(stored))
    assert np.unique(old.encode(np.full((1, 16, 16), 0.25, np.float32))["observation"]).tolist() == [64]


@pytest.mark.slow
def test_a_worker_that_raises_or_exits_is_named(capfd):
    class Failing(gym.Env):
        observation_space = action_space = spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            if action == 1:
                raise KeyError("joint")
            return os._exit(3) if action == 2 else (0, 0.0, False, False, {})

    for actions, message in (([0, 1], r"worker 1 .* raised KeyError: 'joint' .*line \d+"), ([2, 0], "0 .* code 3")):
        env = WorkerEnv(Failing, 2)
        env.reset(seed=0)
        with pytest.raises(UserError, match=message):
            env.step(np.array(actions))
        assert not any(process.is_alive() for process in env.processes)
    assert "Traceback" not in capfd.readouterr().err


def test_a_run_resumes_after_its_worker_is_killed(tmp_path, monkeypatch):
    step, calls = WorkerEnv.step, iter(range(1000))

    def killing(env, actions):
        if next(calls) == 25:
            os.kill(env.processes[1].pid, signal.SIGKILL)
        return step(env, actions)

    monkeypatch.setattr(WorkerEnv, "step", killing)
    settings = {"env.id": "CartPole-v1", "env.num_envs": 2, "eval.kind": "static"}
    with pytest.raises(UserError, match=r"worker 1 \(process \d+\) was killed by SIGKILL"):
        train_joint(tmp_path, settings | {"env.parallel": True})
    train_joint(tmp_path, settings | {"env.parallel": False})
    assert EpisodeStore(tmp_path / "episodes").transitions == 60


GRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)


@pytest.mark.parametrize(
    ("space", "choice", "expected"),
    [
        (GRID, None, ("vector", "codes", (7, 7, 3))),
        (spaces.Box(0, 255, (3, 7, 7), np.uint8), None, ("vector", "codes", (7, 7, 3))),
        (spaces.Box(0, 99, (5, 6), np.int64), None, ("vector", "codes", (5, 6, 1))),
        (spaces.Box(0, 999, (5, 6), np.int64), None, ("vector", "window", (5, 6))),
        (spaces.Box(-np.inf, np.inf, (30, 8)), None, ("vector", "window", (30, 8))),
        (spaces.Box(0.01, 10, (16, 16)), None, ("image", "depth", ())),
        (spaces.Box(0, 1, (16, 16)), None, ("image", "", ())),
        (spaces.Box(0, 255, (2, 16, 16, 3), np.uint8), None, ("image", "frame", ())),
        (spaces.Box(0, 255, (2, 16, 16, 3), np.uint8), "window", ("vector", "window", (2, 768))),
        (spaces.Box(0, 255, (19, 19, 3), np.uint8), "codes", ("vector", "codes", (19, 19, 3))),
        (spaces.Box(0, np.inf, (16, 16)), "image", ("image", "", ())),
        (spaces.Box(0, 255, (3, 7, 7), np.uint8), "vector", ("vector", "", ())),
        (GRID, "discrete", ("discrete", "", ())),
        (spaces.Discrete(9, start=2), "vector", ("vector", "", ())),
    ],
)
def test_each_space_has_its_reading_which_the_stored_spec_restores(space, choice, expected):
    writer, values = reader(space, choices=choice and {"observation": choice}), np.stack([space.sample()])
    assert {(each.kind, each.role, each.axes) for each in writer.spec.observations.values()} == {expected}
    reopened = Spaces.from_spec(Spec.from_json(json.loads(json.dumps(writer.spec.to_json()))))
    assert reopened.spec.to_json() == writer.spec.to_json()
    np.testing.assert_allclose(reopened.decode(writer.encode(values)), values, rtol=1e-5, atol=1e-5)


def test_codes_are_flattened_with_channels_last():
    grid = GRID.sample()[None]
    for space, values in ((GRID, grid), (spaces.Box(0, 255, (3, 7, 7), np.uint8), np.moveaxis(grid, -1, 1))):
        np.testing.assert_array_equal(reader(space).encode(values)["observation"], grid.reshape(1, -1))


def test_the_log_gives_each_reading_and_its_key(caplog):
    nested = spaces.Dict(view=GRID, arm=spaces.Tuple([GRID]))
    with caplog.at_level(logging.INFO):
        reader(nested, choices=parse_overrides(["env.read_as.arm.0=vector"])["env"]["read_as"]).announce()
    assert "read as a 7×7×3 grid of category codes, which env.read_as.view overrides" in caplog.text
    assert "read as a vector, which env.read_as.arm.0 overrides" in caplog.text


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"veiw": "codes"}, "env.read_as names 'veiw'.* Did you mean 'view'"),
        ({"view": "code"}, "must be one of vector, .* Did you mean 'codes'"),
        ({"view": "image"}, "at least 16. This Box can be read as vector or codes or window or discrete"),
        ({"speed": "discrete"}, "env.read_as.speed=discrete needs integers"),
        ({"mission": "vector"}, "This Text cannot be read at all"),
    ],
)
def test_an_impossible_reading_is_refused(choices, message):
    with pytest.raises(UserError, match=message):
        reader(spaces.Dict(view=GRID, speed=spaces.Box(0, 1, (2,)), mission=spaces.Text(3)), choices=choices)
