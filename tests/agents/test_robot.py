"""A cloned policy on the robot's own observations: in Python, in ONNX, and in the environment that made the data."""

import re

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from clips import bar, warp_settings, write_lerobot
from gymnasium import spaces
from helpers import cli
from PIL import Image

import dreamloom
from dreamloom import UserError
from dreamloom.agents.onnx import write_graph
from dreamloom.envs.observations import resized

FRAME = bar(0.3, (64, 96))
OWN = {"front": FRAME, "qpos": np.float32([1, 2]), "grip": np.float32([3])}


def clone(out, data, tiny, overrides=None):
    settings = warp_settings(data, tiny["stage_1.params.encoder_name"]) | {"training.image_size": 24}
    settings |= {"agent.policy_updates": 3, "eval.kind": "none"}
    return dreamloom.train("clone", settings | (overrides or {}), out, progress=False)


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    folder, random = tmp_path_factory.mktemp("robot"), np.random.default_rng(0)
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for name in ("data/demo_0", "data/demo_1", "data/demo_2"):
            file[f"{name}/obs/front"] = [bar(place, (64, 96)) for place in random.random(8)]
            for key, width in {"obs/qpos": 2, "obs/grip": 1, "actions": 2}.items():
                file[f"{name}/{key}"] = random.normal(size=(8, width))
    return clone(folder / "run", folder / "demos.hdf5", tiny)


def action(run, observation):
    return run.make_policy(deterministic=True)(observation)


@pytest.mark.parametrize("size", [(32, 48), (21, 37), (90, 100)])
def test_frames_are_resized_by_their_areas(size):
    frames = torch.randint(256, (1, 64, 96, 3), dtype=torch.uint8)
    fine = frames[0].numpy().repeat(size[0], 0).repeat(size[1], 1).reshape(size[0], 64, size[1], 96, 3)
    np.testing.assert_allclose(resized(frames, *size)[0], fine.mean((1, 3)), atol=0.51)


def test_every_form_of_an_observation_gives_the_same_action(run):
    expected, tensor = action(run, OWN), torch.from_numpy(FRAME).permute(2, 0, 1)
    stored = {"front": np.array(Image.fromarray(FRAME).reduce(4)), "state": np.float32([3, 1, 2])}
    for changes in (
        {"front": FRAME / 255},
        {"front": FRAME.astype(np.float32), "qpos": [1, 2], "grip": 3, "unused": None},
        {"front": tensor},
        {"front": (tensor[None] / 255).requires_grad_(), "qpos": torch.tensor([[1.0, 2.0]])},
        {"front": FRAME.repeat(2, 0).repeat(2, 1)[::-1][::-1]},
    ):
        np.testing.assert_allclose(action(run, OWN | changes), expected, atol=1e-6)
    for other in (stored, {"observations": {"images": {"front": FRAME}, "qpos": (1, 2), "grip": [3]}}):
        np.testing.assert_allclose(action(run, other), expected, atol=1e-3)
    assert not np.allclose(action(run, OWN | {"qpos": [2, 1]}), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"wrist": FRAME, "state": [1, 2, 3]}, "lacks 'front' .* has 'wrist', 'state'"),
        ({"front": FRAME, "qvel": [1, 2], "grip": 3}, r"lacks 'qpos' \(2 value"),
        (OWN | {"qpos": [1, 2, 3]}, "'qpos' has 3 values, where the run has 2"),
        (OWN | {"qpos": "high"}, "is a str"),
        (OWN | {"qpos": [1, np.nan]}, "NaN"),
        (OWN | {"front": FRAME[:, :64]}, "another aspect ratio"),
        (OWN | {"front": FRAME[..., :2]}, "3 channel"),
        (OWN | {"front": FRAME / 127.5 - 1}, "holds -"),
        (None, "lacks"),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(run, observation, message):
    with pytest.raises(UserError, match=message):
        action(run, observation)


def test_text_is_never_ignored_in_silence(run, caplog):
    policy = run.make_policy()
    with pytest.raises(UserError, match="without instructions"):
        policy.reset(text="push")
    policy(OWN | {"task": "push"})
    assert "ignores the one that comes with the observation" in caplog.text


def run_card(folder, observation=None):
    """Run the card's code, and return its actions."""
    card, names, actions = (folder / "README.md").read_text(encoding="utf-8"), {}, []
    for code in re.findall(r"```python\n(.*?)```", card.replace("PATH", folder.as_posix()), re.DOTALL):
        exec(code.replace("make_policy()", "make_policy(deterministic=True)"), names)
        names |= {"act": actions.append} | ({"observe": lambda: observation} if observation else {})
    return np.reshape(actions, (2, 10, -1))


@pytest.mark.parametrize("options", [[], ["--float-frames", "--channels-first"]])
def test_the_cards_control_loops_run_and_agree(run, tmp_path, options, monkeypatch):
    monkeypatch.setattr("dreamloom.cli.export.write_graph", only_the_policy())
    cli("export", run.path, "--out", tmp_path / "out", "--starting-frames", *options, check=True)
    assert ("[3, 64, 96], np.float32" if options else "[64, 96, 3], np.uint8") in (
        tmp_path / "out/README.md"
    ).read_text()
    frame = bar(0.6, (40, 60))
    for observation in (None, OWN | {"front": np.float32(frame.transpose(2, 0, 1) / 255) if options else frame}):
        np.testing.assert_allclose(*run_card(tmp_path / "out", observation), atol=1e-3)


def only_the_policy(write=write_graph):
    return lambda step, folder: write(step, folder) if step.file == "policy.onnx" else None


class Arm(gym.Env):
    """Names its camera and its state as gym-pusht does."""

    observation_space = spaces.Dict(pixels=spaces.Box(0, 255, (64, 96, 3), np.uint8), agent_pos=spaces.Box(-9, 9))
    action_space = spaces.Box(-30, 30, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"pixels": FRAME, "agent_pos": np.ones(1, np.float32)}, {"task": "pull"}

    def step(self, action):
        return self.reset()[0], action[0], True, False, {}


def test_the_environment_that_made_the_data_evaluates_its_policy(run, tmp_path, tiny):
    cloned = clone(tmp_path / "run", write_lerobot(tmp_path / "data", length=6), tiny, {"conditioning.type": "none"})
    settings = {"eval": {"kind": "dynamic", "episodes": 2, "deterministic": True}}
    expected = action(cloned, {"observation.images.top": FRAME, "observation.state": 1})[0]
    assert dreamloom.load(cloned.path, settings, env=Arm).evaluate()["returns"] == pytest.approx([expected] * 2)
    with pytest.raises(UserError, match=r"other observations than the environment.* lacks 'grip'"):
        dreamloom.load(run.path, settings, env=Arm).evaluate()
