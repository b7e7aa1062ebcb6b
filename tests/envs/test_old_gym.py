"""Environments of the old gym package."""

import sys

import gym
import numpy as np
import pytest
import torch
from helpers import configured_env

from dreamloom import UserError


class Early(gym.Env):
    """Like Crafter: four results of `step`, no metadata, and a seed only in the constructor."""

    observation_space, action_space, metadata = gym.spaces.Box(0, 9, (2,)), gym.spaces.Discrete(2), {}

    def __init__(self, seed=9, length=9):
        self.given, self.length, self.metadata = seed, length, None

    def reset(self):
        self.t = 0
        return np.float32([self.given, 0])

    def step(self, action):
        self.t += 1
        return np.float32([self.given, self.t]), 1.0, self.t == self.length, {}

    def render(self, size=None):
        return np.full((16, 16, 3), self.t, np.uint8)


class Seedable(Early):
    def seed(self, seed):
        self.given = seed

    def render(self, mode="human"):
        return super().render() if mode == "rgb_array" else None


class Final(Early):
    def __init__(self, length=9, render_mode=None):
        self.length, self.render_mode = length, render_mode

    def reset(self, *, seed=None, options=None):
        self.given = self.given if seed is None else seed
        return super().reset(), {}

    def step(self, action):
        return *super().step(action)[:3], False, {}

    def render(self):
        return super().render() if self.render_mode else None


Final.metadata = {"render_modes": ["rgb_array"]}
for each in (Early, Seedable, Final):
    gym.register(f"{each.__name__}-v0", each, max_episode_steps=3)


@pytest.mark.parametrize("name", ["Early-v0", "Seedable-v0", "test_old_gym:Final-v0"])
def test_an_id_is_seeded_limited_and_rendered(name):
    env = configured_env(None, id=name)
    assert env.reset()["observation"][:, 0].tolist() == [0, 1] and env.spaces.spec.max_episode_steps == 3
    steps = [env.step(torch.zeros(2, 1)) for _ in range(3)]
    assert [bool(step.truncated[0]) for step in steps] == [False, False, True] and not steps[-1].terminated.any()
    env = configured_env(None, id=name, pixels=True, kwargs={"length": 1})
    env.reset()
    step = env.step(torch.zeros(2, 1))
    assert step.terminated.all() and step.final["observation"].unique().tolist() == [1]


@pytest.mark.parametrize("make", [Early, Final, lambda: gym.make("Early-v0")])
def test_a_factory_may_return_one(make):
    env = configured_env(make)
    env.reset()
    assert env.step(torch.zeros(2, 1)).observation["observation"][:, 1].tolist() == [1, 1]


@pytest.mark.parametrize(("missing", "make"), [("shimmy", Early), ("gym", Early), ("gym", None)])
def test_a_missing_package_is_named(monkeypatch, missing, make):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(UserError, match=r"old gym.*pip install '\.\[gym\]'"):
        configured_env(make, id="toys:Early-v0")
