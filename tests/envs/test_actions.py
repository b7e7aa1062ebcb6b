"""Dict and Tuple actions."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
import toys
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from helpers import configured_env, train_joint

from dreamloom.agents.onnx import PolicyStep, write_graph
from dreamloom.config.schema import Config
from dreamloom.envs.actions import action_codec
from dreamloom.studio.controls import describe_controls

MIXED = spaces.Dict(
    arm=spaces.Tuple([spaces.Box(0, 4, (2,)), spaces.MultiBinary(1)]), gear=spaces.Discrete(3, start=-1)
)
CASES = {
    "discrete of 3×2×4": spaces.Tuple([spaces.Discrete(3, start=2), spaces.Dict(a=spaces.MultiDiscrete([2, 4]))]),
    "vector 5": spaces.Dict(a=spaces.Box(2, 3, (2, 2)), b=spaces.Box(-9, 9, ())),
    "vector 7": MIXED,
}


@pytest.mark.parametrize("described", CASES)
def test_the_parts_share_one_field_and_come_back(described):
    space = copy.deepcopy(CASES[described])
    space.seed(0)
    codec, actions = action_codec(space), [space.sample() for _ in range(20)]
    assert codec.field.describe() == described
    for action, back in zip(actions, codec.decode(codec.encode(actions)), strict=True):
        np.testing.assert_allclose(spaces.flatten(space, back), spaces.flatten(space, action), atol=1e-5)
    env = configured_env(lambda: toys.Sampled(spaces.Discrete(2), space))
    env.reset()
    assert env.step(codec.field.random(2)).reward.tolist() == [1, 1]  # The toy checks each action.


def test_the_largest_score_wins_and_a_slider_can_select_each_class():
    env = configured_env(lambda: toys.Sampled(spaces.Discrete(2), MIXED))
    codec = env.spaces.action
    assert codec.encode([{"arm": ([0, 3], [1]), "gear": -1}]).tolist() == [[-1, 0.5, -1, 1, 1, -1, -1]]
    sliders = describe_controls(Config(), env.spaces.spec, codec)["sliders"]
    assert [each["name"] for each in sliders[4:]] == ["gear=-1", "gear=0", "gear=1"]
    values = np.float32([[each["rest"] for each in sliders]] * 2)
    values[1, 6] = 1
    assert [action["gear"] for action in codec.decode(values)] == [0, 1]


@pytest.mark.slow
def test_a_run_simulates_acts_and_exports_with_mixed_actions(tmp_path):
    run = train_joint(tmp_path, env=lambda: toys.Sampled(spaces.Box(0, 1, (2,)), MIXED))
    env, copies = run.make_env(), run.make_vector_env(3)
    check_env(env)
    copies.reset(seed=0)
    assert copies.step(copies.action_space.sample())[1].shape == (3,)
    for wrong in ({"gear": 0}, {"arm": ([0, 3], [1]), "gear": 2}):
        with pytest.raises(ValueError, match="Expected"):
            env.step(wrong)
    observation = env.reset(seed=0)[0]
    action = run.make_policy(deterministic=True)(observation)
    assert action in MIXED
    step = PolicyStep(run.agent, run.ctx.spaces)
    write_graph(step, tmp_path)
    inputs = {name: torch.zeros_like(value[:1]).numpy() for name, value in step.example.items()}
    session = onnxruntime.InferenceSession(str(tmp_path / "policy.onnx"))
    names = ["action.arm.0", "action.arm.1", "action.gear"]
    found = session.run(names, inputs | {"observation/observation": observation[None]})
    for exported, own in zip(found, (*action["arm"], action["gear"]), strict=True):
        np.testing.assert_allclose(exported[0], own, atol=1e-4)
