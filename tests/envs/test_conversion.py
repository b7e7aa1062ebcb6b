"""Actions and states keep their meaning between runs, recordings and environments."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import CPU

from dreamloom import UserError
from dreamloom.agents.controller import Controller, as_batch
from dreamloom.core.spec import Spec
from dreamloom.envs.conversion import Conversion, aligned
from dreamloom.envs.spaces import Spaces

STATE = Box(-9, 9, (2,))
XY, YX = ["x", "y"], ["y", "x"]


def recorded(action, names=XY, states=XY, **labels):
    spec = Spaces(Dict(state=STATE), action).spec
    labels |= {"action_names": names, "observation_names": {"state": states}}
    return dataclasses.replace(spec, spaces=spec.spaces | labels)


def reopened(spec):
    return Spaces.from_spec(Spec.from_json(json.loads(json.dumps(spec.to_json()))))


@pytest.mark.parametrize("reach", [0.25, 4])
def test_new_recordings_take_the_trained_order_and_scale(reach):
    new, trained = recorded(Box(-reach, reach, (2,)), YX, YX), recorded(Box(-1, 1, (2,)))
    spec = aligned(new, trained)
    assert spec.difference(trained) is None
    rows = {"action": np.float32([[1, 0.1 / reach]] * 2), "observation/state": np.float32([[20, 10]] * 2)}
    arrays, _ = Conversion(new, spec).episode(rows, {})
    assert arrays["action"][1] == pytest.approx([0.1, reach]) and arrays["observation/state"][0].tolist() == [10, 20]
    assert reopened(spec).decode_action(arrays["action"])[1] == pytest.approx([reach, 0.1])
    assert reopened(spec).spec.action.clip(torch.full((2,), 9.0)).tolist() == [max(reach, 1)] * 2
    arrays, metadata = Conversion(new, spec).episode(rows, {"actions": [[0, 1]]})
    assert metadata == {"actions": [[1, 2]]} and arrays["action"][1].tolist() == [0, reach]


def test_a_reordered_run_and_its_environment_keep_the_order_of_its_own_data():
    action = Box(np.float32([-1, -2, -3]), np.float32([1, 2, 3]))
    trained = recorded(Box(np.float32([-3, -1, -2]), np.float32([3, 1, 2])), list("zxy"), YX)
    spec, env = aligned(recorded(action, list("xyz")), trained), Spaces(Dict(state=STATE), action)
    env.adopt(spec, "The run")
    for spaces in (reopened(spec), env, reopened(env.spec), reopened(aligned(spec, recorded(action, list("xyz"))))):
        fields = spaces.encode({"state": np.float32([[5, 7]])})
        assert spaces.action_space == action and spaces.decode(fields)["state"].tolist() == [[5, 7]]
        if spaces.spec.entry_names() == list("zxy"):
            assert fields["state"].tolist() == [[7, 5]]
            assert spaces.decode_action(np.float32([[1, 0, -1]])).tolist() == [[0, -2, 3]]
        else:  # Tuned again, on weights that have the data's order.
            assert spaces.decode_action(np.float32([[1, 0, -1]])).tolist() == [[1, 0, -3]]


def test_reordered_classes_come_back_in_the_order_of_the_data():
    action = MultiDiscrete([2, 3], start=[5, 0])
    spec = aligned(recorded(action), recorded(MultiDiscrete([3, 2], start=[0, 5]), YX))
    (env := Spaces(Dict(state=STATE), action)).adopt(spec, "The run")
    for spaces in (reopened(spec), env):
        assert spaces.action_space == action and spaces.decode_action(np.array([[2, 1]])).tolist() == [[6, 2]]


def test_an_action_that_never_varied_keeps_its_value_and_gains_a_scale():
    new = recorded(Box(-1, 1, (2,)))
    codec = reopened(aligned(new, recorded(Box(np.float32([-1, 0]), np.float32([1, 0]))))).action
    values = np.array([[0.5, 0], [0.5, -0.75]])
    assert codec.encode(values)[0].tolist() == [0.5, -1] and codec.decode(codec.encode(values)) == pytest.approx(values)


def test_classes_are_matched_by_value_and_by_word():
    new = recorded(MultiDiscrete([2, 2]), ["gear", "key"], action_words={"key": ["fire", "up"]})
    words = {"key": ["up", "left", "fire"]}
    trained = recorded(MultiDiscrete([3, 3], start=[0, -1]), ["key", "gear"], action_words=words)
    assert Conversion(new, aligned(new, trained)).action(np.array([[0, 0], [1, 1]])).tolist() == [[2, 1], [0, 2]]


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (recorded(MultiDiscrete([3, 3]), ["x", "z"]), "named"),
        (recorded(MultiDiscrete([3, 3]), states=["x", "speed"]), "'state' are named"),
        (recorded(MultiDiscrete([3, 4])), "runs from"),
        (recorded(Box(-1, 1, (2,))), "is vector 2, against discrete"),
        (recorded(MultiDiscrete([3, 3]), action_words={"x": ["a", "b", "c"]}), "words"),
    ],
)
def test_what_cannot_be_matched_is_refused(new, cause):
    with pytest.raises(UserError, match=cause):
        aligned(new, recorded(MultiDiscrete([3, 3])))


@pytest.mark.parametrize(("reach", "most"), [(0.5, 0.5), (5, 1)])
def test_an_environment_with_other_bounds_acts_on_the_trained_scale(reach, most):
    spaces = Spaces(STATE, Box(-reach, reach, (2,)))
    spaces.adopt(recorded(Box(-1, 1, (2,))), "The run")
    for each in (spaces, reopened(spaces.spec)):
        assert each.action.decode(np.float32([[0.1, 1]]))[0] == pytest.approx([0.1, most])
        assert (each.observation_space, each.action_space) == (STATE, Box(-reach, reach, (2,)))
        assert each.encode(np.ones((1, 2))).keys() == {"state"}
    assert 0.9 * reach < spaces.spec.action.random(200).max() <= reach


def test_the_parts_of_an_environment_are_matched_by_name():
    def spaces_in(order):
        return Spaces(Dict([(key, STATE) for key in order]), Dict([(key, Box(0, ord(key), ())) for key in order]))

    spaces = spaces_in("ba")
    spaces.adopt(spaces_in("ab").spec, "The run")
    assert list(spaces.spec.observations) == ["a", "b"]
    assert spaces.action.decode(np.float32([[1, -1]]))[0] == {"a": ord("a"), "b": 0}


@pytest.mark.parametrize(
    ("trained", "observation", "action", "cause"),
    [
        (Spaces(STATE, Discrete(3)).spec, STATE, Discrete(3, start=1), "runs from"),
        (Spaces(STATE, Discrete(3)).spec, STATE, Discrete(4), "discrete of 3, against discrete of 4"),
        (Spaces(Dict(a=STATE), Discrete(3)).spec, Dict(b=STATE), Discrete(3), "observations are"),
        (Spaces(Box(0, 5, (16, 16)), STATE).spec, Box(0, 50, (16, 16)), STATE, "range of 'observation'"),
    ],
)
def test_an_environment_that_means_something_else_is_refused(trained, observation, action, cause):
    with pytest.raises(UserError, match=cause):
        Spaces(observation, action).adopt(trained, "The run")


def test_a_policy_plays_in_a_simulator_with_another_order_and_scale():
    spec = recorded(Box(-1, 1, (2,)))
    agent = SimpleNamespace(text_encoder=None, spec=spec, device=CPU, initial_state=lambda batch: {})
    agent.act = lambda observation, state, deterministic: (observation["state"] * torch.tensor([0.1, -0.1]), state)
    policy = Controller(agent, reopened(spec), True, 0).for_spaces(reopened(recorded(Box(-4, 4, (2,)), YX, YX)))
    assert policy({"state": np.float32([2, 1])}) == pytest.approx([-0.2, 0.1], abs=1e-6)


def test_float_frames_mean_what_their_bytes_do_or_are_refused():
    spaces = Spaces(Box(0, 255, (16, 16), np.uint8), Discrete(2))
    frame = np.arange(256, dtype=np.uint8).reshape(16, 16)
    for given in (frame / 255, np.float32(frame) / 255, np.float32(frame)):
        assert (as_batch(given, spaces, CPU)["observation"][0, ..., 0].numpy() == frame).all()
    for given, cause in ((frame * np.nan, "holds nan"), (frame / 127.5 - 1, "holds -1")):
        with pytest.raises(UserError, match=cause):
            as_batch(given, spaces, CPU)
    with pytest.raises(UserError, match="holds float64 values"):
        spaces.encode(frame[None] / 255)
