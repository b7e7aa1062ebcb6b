"""Whatever environment a user brings trains, or is refused with the cause."""

import copy
import json
import logging
import re
import warnings

import numpy as np
import pytest
import toys
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import TINY_JOINT, assert_same_run, cli, stored_episodes, train_joint
from hypothesis import given
from hypothesis import strategies as st

import dreamloom
from dreamloom import UserError
from dreamloom.core.spec import Spec
from dreamloom.envs.layout import pick, stack
from dreamloom.envs.old_gym import import_without_notice
from dreamloom.envs.spaces import Spaces


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def train_on(path, make, overrides=None):
    return train_joint(path, {"env.num_envs": 2} | (overrides or {}), env=make)


MIXTURE = spaces.Dict(
    front=image(24, 32, 3),
    wrist=spaces.Box(0, 1, (1, 17, 19), np.float32),
    arm=spaces.Tuple([spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(3, start=-1)]),
    mission=spaces.Text(8),
)
CASES = {
    "84×84 gray": (image(84, 84), spaces.Discrete(3, start=5)),
    "63×64 with a gray axis": (image(63, 64, 1), spaces.MultiDiscrete([[2, 3]], start=[[1, -1]])),
    "90×160 RGBA": (image(90, 160, 4), spaces.MultiBinary([2, 2])),
    "channels first": (image(3, 20, 30), spaces.Box(np.float32([-3, 0, 2]), np.float32([7, 1e-3, 2]))),
    "grid": (spaces.Box(0, 4, (5, 5), np.int8), spaces.Box(-np.inf, np.inf, (2, 1), np.float64)),
    "one float64": (spaces.Box(1e3, 2e3, (1,), np.float64), spaces.Box(0, np.inf, ())),
    "discrete": (spaces.Discrete(7, start=3), spaces.Box(-100, 100, (2,), np.int32)),
    "stack of float frames": (spaces.Box(0, 1, (2, 3, 16, 20), np.float32), spaces.Discrete(2)),
    "mixture": (MIXTURE, spaces.Box(-1, 1, (2,))),
}


@pytest.mark.parametrize("case", CASES)
def test_any_spaces_train_and_come_back_in_a_valid_learned_environment(tmp_path, case):
    train_on(tmp_path, lambda: toys.Sampled(*copy.deepcopy(CASES[case])))
    run = dreamloom.load(tmp_path)
    env = run.make_env()
    assert (env.observation_space, env.action_space) == CASES[case]
    check_env(env)
    assert env.action_space.contains(run.make_policy()(env.reset()[0]))
    copies = run.make_vector_env(3)
    copies.reset(seed=0)
    assert copies.observation_space.contains(copies.step(copies.action_space.sample())[0])


@pytest.mark.parametrize("case", CASES)
@given(seed=st.integers(0, 2**16))
def test_values_survive_the_way_to_fields_and_back(case, seed):
    observation_space, action_space = copy.deepcopy(CASES[case])
    observation_space.seed(seed), action_space.seed(seed)
    stored = json.loads(json.dumps(Spaces(observation_space, action_space).spec.to_json(), allow_nan=False))
    both = Spaces.from_spec(Spec.from_json(stored))
    observation, action = observation_space.sample(), action_space.sample()
    decoded = both.decode(both.encode(stack(observation_space, [observation])))
    for path, _, _ in map(both.parts.get, both.codecs):
        np.testing.assert_allclose(pick(decoded, path)[0], pick(observation, path), atol=1e-7, rtol=1e-6)
    if np.abs(action).max() < 4 or action_space.dtype.kind != "f" or action_space.is_bounded():
        np.testing.assert_allclose(both.action.decode(both.action.encode(np.array([action])))[0], action, atol=1e-3)


def test_scaling_follows_the_space_and_not_the_frame():
    dark = np.full((16, 16), 0.2, np.float32)
    for high, level in ((1, 51), (255, 0.2), (0.4, 127.5)):
        fields = Spaces(spaces.Box(0, high, (16, 16)), spaces.Discrete(2)).encode(dark[None])
        assert np.unique(fields["observation"]).tolist() == [pytest.approx(level)]
    for high in (np.inf, 3e38):
        assert Spaces(spaces.Box(0, high, (16, 16)), spaces.Discrete(2)).spec.cameras == []
    assert Spaces(*CASES["grid"]).spec.observations["observation"].classes == (5,) * 25


def test_the_log_names_used_and_unusable_keys_and_keys_can_be_chosen(tmp_path, caplog):
    def make():
        return toys.Sampled(copy.deepcopy(MIXTURE))

    with caplog.at_level(logging.INFO):
        train_on(tmp_path / "all", make)
    assert all(
        text in caplog.text
        for text in ("front (image 24×32×3)", "wrist (image 17×19×1)", "arm.0 (vector 3)", "'mission' (Text)")
    )
    chosen = train_on(tmp_path / "chosen", make, {"env.keys": ["arm"]})
    assert stored_episodes(chosen.path)[0][0].keys() == {"observation/arm.0", "observation/arm.1", "action", "reward"}
    assert MIXTURE.contains(chosen.make_env().reset()[0])
    for keys, message in ((["wrst"], "Did you mean 'wrist'"), (["arm", "mission"], "'mission' .Text. cannot be used")):
        with pytest.raises(UserError, match=message):
            train_on(tmp_path / "refused", make, {"env.keys": keys})


class Lying(toys.Sampled):
    def __init__(self, space, value):
        super().__init__(spaces.Dict(speed=space))
        self.value = value

    def step(self, action):
        return self.value, 0.0, False, False, {}


class OldReset(toys.Slider):
    def reset(self):
        return np.zeros(1)


class OldStep(toys.Slider):
    def step(self, action):
        return np.zeros(1), 0.0, False, {}


class NotGymnasium:
    def step(self, action): ...


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Lying(spaces.Box(0, 1, (2,)), {"speed": [0.5, 3]}),
            "'speed' holds 3, outside its declared range [0, 1]. Widen",
        ),
        (lambda: Lying(spaces.Discrete(3), {"speed": 3}), "'speed' holds 3, outside its declared range [0, 2]"),
        (
            lambda: Lying(spaces.Box(0, 1, (2,)), {"speed": [0.5]}),
            "'speed' has shape (1,), but its space declares (2,)",
        ),
        (lambda: Lying(image(16, 16), {"speed": np.full((16, 16), 0.5)}), "'speed' holds float64 values"),
        (lambda: Lying(spaces.Box(0, 1, (2,)), {"sped": [0, 0]}), "lacks 'speed'"),
        (lambda: toys.Sampled(spaces.Sequence(spaces.Discrete(2))), "'observation' (Sequence) cannot be used. Wrap"),
        (
            lambda: toys.Sampled(spaces.Discrete(2), spaces.Dict(a=spaces.Text(2))),
            "action space Text(1, 2, ",
        ),
        (OldReset, "reset has the old gym interface"),
        (OldStep, "step has the old gym interface"),
        (NotGymnasium, "NotGymnasium is not a gymnasium.Env. Port it"),
        (toys.Slider(), "env must be a function"),
        (lambda shared=toys.Slider(): shared, "same environment twice"),  # noqa: B008
    ],
)
def test_what_cannot_work_names_the_key_and_the_fix(tmp_path, make, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train_on(tmp_path, make)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.kwargs.lenght": 3}, "unexpected keyword argument 'lenght'. Check env.kwargs"),
        ({"env.pixels": True}, "env.pixels needs a render_mode"),
    ],
)
def test_settings_that_the_environment_lacks_are_named(tmp_path, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        train_joint(tmp_path, {"env.id": "toys:Counting-v0"} | overrides)


def test_kwargs_and_action_repeat_reach_the_environment(tmp_path):
    train_joint(tmp_path, {"env.id": "toys:Counting-v0", "env.kwargs.length": 5, "env.action_repeat": 2})
    episode, end = stored_episodes(tmp_path)[0]
    assert (episode["reward"].tolist(), end) == ([0, 1 + 2, 3 + 4, 5], "terminated")


def test_worker_processes_give_the_same_run(tmp_path):
    settings = {"env.num_envs": 2, "eval.kind": "static"}
    assert_same_run(*(train_joint(tmp_path / str(on), settings | {"env.parallel": on}).path for on in (False, True)))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_factory_may_give_a_vector_environment(tmp_path, mode):
    def make():
        return SyncVectorEnv([lambda n=n: toys.Counting(n) for n in (3, 5, 5)], autoreset_mode=mode)

    run = train_on(tmp_path, make, {"eval.episodes": 4})
    assert all(len(set(episode["observation/observation"][:, 0])) == 1 for episode, _ in stored_episodes(tmp_path))
    assert run.evaluate()["returns"] == dreamloom.load(tmp_path, env=make).evaluate()["returns"] == [6, 15, 15, 6]
    with pytest.raises(UserError, match="came from a factory"):
        dreamloom.load(tmp_path).evaluate()


def test_pixels_come_from_render_and_bring_the_defaults_for_cameras(tmp_path):
    run = train_joint(tmp_path, {"env.id": "CartPole-v1", "env.pixels": True, "eval.kind": "static"})
    frames = stored_episodes(tmp_path)[0][0]["observation/observation"]
    assert frames.shape[1:] == (43, 64, 3) == run.make_env().observation_space.shape and (frames[0] != frames[-1]).any()
    assert run.config.agent.pessimism == 0.5


@pytest.mark.slow
def test_deepmind_control_renders_without_a_screen(tmp_path):
    settings = TINY_JOINT | {"env.id": "dm_control/cartpole-balance-v0", "env.pixels": True, "eval.kind": "static"}
    result = cli(
        "train",
        "control",
        *(f"{key}={json.dumps(value)}" for key, value in settings.items()),
        "--out",
        tmp_path,
    )
    if "finds no OpenGL" in result.stderr:
        pytest.skip("MuJoCo needs an OpenGL library, such as Debian's libosmesa6")
    assert result.returncode == 0, result.stderr
    frames = stored_episodes(tmp_path)[0][0]["observation/observation"]
    assert frames.shape[1:] == (64, 64, 3) and frames.std() > 10


def test_a_package_cannot_turn_on_warnings_as_it_is_imported(tmp_path, monkeypatch):
    (tmp_path / "noisy.py").write_text("import warnings; warnings.simplefilter('always', DeprecationWarning)")
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        import_without_notice("noisy", "dmc", "The test")
        warnings.warn("at every step", DeprecationWarning, stacklevel=1)
    assert not caught
