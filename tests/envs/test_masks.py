"""Action masks: where they are found, how they are stored, and who obeys them."""

import json

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import BRIEF, configured_env, final_scores, stored_episodes, train_joint, train_tiny

from dreamloom.agents.algorithms.transitions import ALLOWED, imagined_segments
from dreamloom.agents.evaluation.episodes import first_returns, noop_player, random_player
from dreamloom.core.errors import UserError
from dreamloom.core.spec import Field, Spec
from dreamloom.envs.masks import flat_mask, observed_mask
from dreamloom.envs.spaces import Spaces

MASKED = Spec({"legal": Field("discrete", (5,), (2,) * 5, role="mask")}, Field("discrete", (2,), (3, 2)))


def test_an_entry_with_nothing_allowed_allows_everything():
    allowed = MASKED.allowed({"legal": torch.tensor([[[0.1, 0.9, 0.2, 0, 0], [0, 0, 0, 1, 0]]])})
    assert allowed.tolist() == [[[False, True, False, True, True], [True, True, True, True, False]]]
    assert MASKED.allowed({}) is None


def test_random_actions_cover_the_allowed_ones_and_no_others():
    actions = MASKED.action.random(200, torch.tensor([True, False, True, False, True]).expand(200, 5))
    assert set(map(tuple, actions.tolist())) == {(0, 1), (2, 1)}


def test_a_spec_stored_without_readings_is_equal_and_has_no_mask():
    stored = json.loads(json.dumps(MASKED.to_json()))
    assert Spec.from_json(stored).mask_key == "legal"
    del stored["observations"]["legal"]["reading"], stored["observations"]["legal"]["axes"]
    assert Spec.from_json(stored) == MASKED
    assert Spec.from_json(stored).mask_key is None


def forbidden(env, observation):
    return env.spaces.spec.allowed(observation).int().argmin(-1).flatten().tolist()


@pytest.mark.parametrize("source", ["info", "method", "observation"])
@pytest.mark.parametrize("settings", [{}, {"pixels": True}, {"action_repeat": 3}])
def test_the_baselines_take_only_allowed_actions(source, settings):
    env = configured_env(lambda: toys.Turnstile(source), 4, **settings)
    for player in (random_player, noop_player):
        assert first_returns(env, player, 9)[0].tolist() == [5] * 4
    assert Spaces.from_spec(env.spaces.spec).spec.to_json() == env.spaces.spec.to_json()


@pytest.mark.parametrize("source", ["info", "method"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_each_observation_has_its_own_mask_when_episodes_end(source, mode):
    def make():
        return toys.Turnstile(source, strict=False)

    env = configured_env((lambda: SyncVectorEnv([make] * 2, autoreset_mode=mode)) if mode else make)
    env.reset()
    (env.env.env if mode else env.env).envs[1].unwrapped.t = 1  # The copies end at different steps.
    for _ in range(8):
        step = env.step(torch.zeros(2, 1))
        # A method cannot be called on the last observation once the vector environment has reset.
        lost = source == "method" and mode is AutoresetMode.SAME_STEP
        for observation in filter(None, [step.observation, None if lost else step.final]):
            assert forbidden(env, observation) == (observation["observation"][:, 0] % 3).tolist()


def test_keys_keep_the_mask_and_read_as_switches_it_off():
    env = configured_env(lambda: toys.Turnstile("observation"), keys=["t"])
    assert forbidden(env, env.reset()) == [0, 0]
    spec = configured_env(toys.Turnstile, read_as={"action_mask": "discrete"}).spaces.spec
    assert spec.mask_key is None and "action_mask" in Spaces.from_spec(spec).spec.observations


def test_a_run_stored_without_the_mask_keeps_its_fields_and_its_repeats():
    stored = configured_env(lambda: toys.Turnstile(None)).spaces.spec
    env = configured_env(lambda: toys.Turnstile(strict=False), action_repeat=3)
    env.spaces.read_as(stored)
    env.reset()
    assert env.spaces.spec.to_json() == stored.to_json()
    assert env.step(torch.ones(2, 1)).reward.tolist() == [3, 3]


def test_masks_may_be_nested_like_the_action():
    action = spaces.Dict(a=spaces.Discrete(2), b=spaces.MultiDiscrete([2, 3]))
    assert flat_mask({"b": ([1, 0], np.int8([0, 0, 1])), "a": [False, True]}, action).tolist() == [0, 1, 1, 0, 0, 0, 1]
    for mask in ({"a": [0, 1]}, [2] * 7, {"a": [0, 1], "b": ([0, 0, 1], [1, 0])}):
        with pytest.raises(UserError, match="must hold 7 values of 0 or 1"):
            flat_mask(mask, action)


def test_a_list_of_indices_is_no_mask():
    for space, path in ((spaces.MultiBinary(3), ("legal_actions",)), (spaces.Box(-1, 2, (3,), int), None)):
        assert observed_mask(spaces.Dict(legal_actions=space), spaces.Discrete(3)) == path


@pytest.mark.parametrize("source", ["info", "method", "observation"])
@pytest.mark.parametrize("vector", [False, True])
def test_a_mask_that_does_not_fit_is_refused(source, vector):
    class Wider(toys.Turnstile):
        action_space = spaces.Discrete(4)

    with pytest.raises(UserError, match="must hold 4 values"):
        configured_env(lambda: SyncVectorEnv([lambda: Wider(source)]) if vector else Wider(source))


@pytest.mark.parametrize("settings", [{}, {"agent.model_free": True}])
def test_the_other_agents_take_only_allowed_actions(tmp_path, settings):
    settings = BRIEF | settings | {"env.id": "toys:Turnstile-v0"}
    assert final_scores(train_tiny(tmp_path, settings, "control-imagination"))["returns"] == [5, 5]


def test_the_planner_takes_only_allowed_actions(tmp_path):
    planner = {"planner": {"samples": 8, "elites": 2, "horizon": 2}, "eval.actor": "planner"}
    assert final_scores(train_joint(tmp_path, planner | {"env.id": "toys:Turnstile-v0"}))["returns"] == [5, 5]


def test_a_run_obeys_and_stores_the_mask_and_its_simulator_returns_it_in_info(tmp_path):
    run = train_joint(tmp_path, {"env.id": "toys:Turnstile-v0"})
    imagined = imagined_segments(run.agent, run.simulator.sample_initial(64) | {ALLOWED: torch.ones(64, 3) > 0}, 4)
    allowed = imagined.states[ALLOWED][:, :-1]
    assert not allowed.all() and (imagined.actions <= allowed).all()
    assert stored_episodes(tmp_path)[0][0]["observation/action_mask"].argmin(1).tolist() == [0, 1, 2, 0, 1, 2]
    env = run.make_env()
    observation, info = env.reset(seed=0)
    assert env.observation_space == toys.Turnstile().observation_space and observation.shape == (1,)
    assert info["action_mask"].tolist() == [0, 1, 1] and env.action_space.sample(env.step(1)[4]["action_mask"]) < 3
    assert run.make_policy()(observation) in env.action_space
    policy = run.make_policy()
    assert [policy(observation, {"action_mask": mask}) for mask in np.eye(3, dtype=int)] == [0, 1, 2]
