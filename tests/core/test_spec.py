"""Specs of equal shapes are told apart by what their numbers mean."""

import dataclasses

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from dreamloom.envs.spaces import Spaces

STATE, MOVE = Box(-9, 9, (2,)), Box(-1, 1, (2,))


def spec_of(observation=STATE, action=MOVE, **names):
    spec = Spaces(Dict(state=observation), action).spec
    return dataclasses.replace(spec, spaces=spec.spaces | names)


@pytest.mark.parametrize(
    ("one", "other", "cause"),
    [
        ({"action": Box(-5, 5, (2,))}, {}, "the range of the action is [-5, 5], against [-1, 1]"),
        ({"action": Box(-1, np.float32([1, 2]))}, {}, "[-1, 1], [-1, 2] from entry 1, against [-1, 1]"),
        ({"action": Discrete(3, start=-1)}, {"action": Discrete(3)}, "[-1, 1], against [0, 2]"),
        ({"action": Dict([("a", MOVE), ("b", MOVE)])}, {"action": Dict([("b", MOVE), ("a", MOVE)])}, "parts are"),
        ({"action_names": ["x", "y"]}, {"action_names": ["y", "x"]}, "named ['x', 'y'], against ['y', 'x']"),
        ({"action_names": ["j 1", "j 2"]}, {"action_names": ["j 2", "j 1"]}, "named"),
        ({"action_words": {"key": ["up", "down"]}}, {"action_words": {"key": ["down", "up"]}}, "words"),
        ({"observation_names": {"state": ["x", "y"]}}, {"observation_names": {"state": ["y", "x"]}}, "'state' are"),
        ({"observation": Discrete(3, start=1)}, {"observation": Discrete(3)}, "range of 'state' is [1, 3]"),
        ({"observation": Box(0, 10, (16, 16))}, {"observation": Box(0, 20, (16, 16))}, "[0, 10], against [0, 20]"),
        ({"observation": Box(-9, 9, (3,))}, {}, "'state' is vector 3, against vector 2"),
    ],
)
def test_a_difference_names_its_cause(one, other, cause):
    assert cause in spec_of(**one).difference(spec_of(**other))
    assert spec_of(**one).difference(spec_of(**one)) is None


def test_what_changes_no_stored_number_is_no_difference():
    assert spec_of(Box(-np.inf, np.inf, (2,)), Box(-1, 1, (2,), np.float64)).difference(spec_of()) is None
    assert spec_of(action_names=["action 0", "action 1"]).difference(spec_of(action_names=["x", "y"])) is None
