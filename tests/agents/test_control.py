"""Continuous actions, the learned simulator and planning, on toys whose best play is known."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import final_scores, train_control, train_joint, window_model, window_state

import dreamloom
from dreamloom.agents.planner import Planner
from dreamloom.config.schema import PlannerConfig
from dreamloom.core.interfaces import Prediction
from dreamloom.core.spec import Field

# In Slider, the best play scores about -2.3 and doing nothing -22.
GOOD = -6
WIDE = {"env.num_envs": 20}  # The same steps in fewer calls.


@pytest.fixture(scope="module")
def slider(tmp_path_factory):
    return train_control(tmp_path_factory.mktemp("slider"), WIDE)


def to_zero(observation):
    return np.float32(np.clip(10 - 4 * observation, 8, 12))


@pytest.mark.parametrize(("pay", "gradient"), [(1e-4, {}), (1e4, {"agent.continuous_gradient": "reinforce"})])
def test_both_gradients_learn_at_any_scale_of_reward(tmp_path, pay, gradient):
    run = train_control(tmp_path, WIDE | gradient | {"env.kwargs.pay": pay})
    assert final_scores(run)["return_mean"] / pay > GOOD


@pytest.mark.parametrize(
    "overrides",
    [
        {
            "policy.params.head": "normal",
            "policy.params.scale": "independent",
            "policy.params.scale_mapping": "softplus",
        },
        # Without noise, an early critic can drive the action to its bound for good. With λ = 1 the rewards dominate.
        {
            "policy.params.head": "delta",
            "policy.params.core": "lstm",
            "policy.training": {"optimizer": {"lr": 2e-3}, "batch_size": 32},
            "agent.policy_updates": 60,
            "agent.return_lambda": 1,
        },
    ],
    ids=["plain normal", "delta with an lstm"],
)
def test_the_other_heads_learn_in_the_same_world_model(slider, tmp_path, overrides):
    models = {"stage_1.ckpt": slider.path, "stage_2.ckpt": slider.path, "agent.world_model_updates": 0}
    assert final_scores(train_control(tmp_path, WIDE | models | overrides))["return_mean"] > GOOD


def test_a_delta_head_is_refused_where_it_could_not_learn(tmp_path):
    with pytest.raises(dreamloom.UserError, match="no log-probability"):
        train_control(tmp_path, {"policy.params.head": "delta", "agent.continuous_gradient": "reinforce"})


def test_a_deterministic_policy_repeats_itself_and_a_sampling_one_does_not(slider):
    for deterministic, distinct in ((True, 1), (False, 4)):
        actions = {slider.make_policy(deterministic, seed)(np.array([0.1])).item() for seed in range(4)}
        assert len(actions) == distinct


def test_opposite_actions_move_the_prediction_as_they_move_the_world(slider):
    env = slider.make_env()
    for seed in range(5):
        for push in (-2, 2):
            start, _ = env.reset(seed=seed)
            after, reward, *_ = env.step(np.float32([10 + push]))
            assert after[0] - start[0] == pytest.approx(push / 4, abs=0.1)
            assert reward == pytest.approx(-abs(after[0]), abs=0.3)


def test_a_users_policy_scores_in_the_model_as_in_the_world(slider):
    good, idle = (slider.score(policy, episodes=30) for policy in (to_zero, lambda observation: np.float32([10])))
    assert good["return_mean"] == pytest.approx(-2.3, abs=2.5) and idle["return_mean"] == pytest.approx(-22, abs=6)


def test_the_vector_environment_keeps_the_time_limit_and_restarts_afresh(slider):
    def play(seed):
        env = slider.make_vector_env(4, render_mode="rgb_array")
        start = env.reset(seed=seed)[0]
        steps = [env.step(np.full((4, 1), 12.0)) for _ in range(16)]
        assert [step[3].all() for step in steps] == [False] * 14 + [True, False] and not steps[-1][1].any()
        assert (steps[-1][0] != start).all() and len(env.render()) == 4
        return np.stack([step[0] for step in steps])

    state = torch.get_rng_state()
    assert np.array_equal(play(1), play(1)) and not np.array_equal(play(1), play(2))
    assert torch.equal(state, torch.get_rng_state())


def test_a_misused_simulator_says_so(tmp_path):
    env = train_joint(tmp_path, {"env.id": "toys:Dot-v0"}).make_env()
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    for action in (3, 0.5, [0, 1], np.nan):
        with pytest.raises(ValueError, match="Discrete"):
            env.step(action)


def test_the_planner_earns_reward_and_reaches_a_goal_in_the_real_environment(slider):
    settings = ["planner.horizon=5", "planner.samples=48", "eval.episodes=8", "eval.kind=dynamic"]
    run = dreamloom.load(slider.path, [*settings, "eval.actor=planner"])
    assert run.evaluate()["return_mean"] > GOOD
    env, planner = gym.make("Slider-v0"), run.make_planner(goal=np.array([2.5]), seed=0)
    for seed in range(3):
        observation, _ = env.reset(seed=seed)
        planner.reset()
        for _ in range(15):
            observation, *_ = env.step(planner(observation))
        assert observation[0] == pytest.approx(2.5, abs=0.3)


def test_the_planner_solves_each_row_alone_and_minds_terminations():
    def predict(latents, actions):
        """The action that the state names pays 1. Action 2 pays 1.5 and ends the episode."""
        named = actions[:, -1].gather(1, latents[:, -1, 0].long())[:, 0]
        return Prediction(latents[:, -1], named + 1.5 * actions[:, -1, 2], actions[:, -1, 2])

    model = window_model(predict)
    planner = Planner(model.imagine, Field("discrete", (1,), (3,)), PlannerConfig(horizon=5), gamma=0.99)
    state = window_state(model, torch.tensor([0.0, 1.0]).view(2, 1, 1, 1), torch.zeros(2, 0, 3))
    plan = planner.plan(state, planner.initial_plan(2, "cpu"))
    assert plan.argmax(-1).tolist() == [[0, 0, 0, 0, 2], [1, 1, 1, 1, 2]]


def test_a_coin_is_sampled_at_its_rate_and_not_averaged(tmp_path):
    overrides = {"env.id": "toys:Coin-v0", "env.steps": 4000, "agent.warmup_steps": 4000, "agent.policy_updates": 0}
    overrides |= {"agent.world_model_updates": 400, "eval.episodes": 1, "eval.heldout_steps": 20}
    env = dreamloom.train("control-imagination", overrides, tmp_path, progress=False).make_vector_env(100)
    env.reset(seed=0)
    steps = [env.step(np.zeros(100, int)) for _ in range(40)]
    face, sign = (np.concatenate([step[0][key] for step in steps]).ravel() for key in ("face", "sign"))
    assert face.mean() == pytest.approx(0.3, abs=0.05)
    assert (np.abs(sign - (2 * face - 1)) < 0.25).mean() > 0.95
    assert np.abs(np.concatenate([step[1] for step in steps]) - face).mean() < 0.1, "the reward follows the flip"


@pytest.mark.parametrize(("core", "low", "high"), [("lstm", 0.95, 1), ("feedforward", 0.35, 0.65)])
def test_only_the_lstm_remembers_a_cue_from_beyond_its_frames(tmp_path, core, low, high):
    overrides = {
        "env.id": "toys:Cue-v0",
        "env.steps": 8000,
        "env.num_envs": 16,
        "agent.model_free": True,
        "agent.round_steps": 4000,
        "policy.training.optimizer.lr": 5e-3,
        "policy.params.width": 32,
        "policy.params.core": core,
        "eval.episodes": 128,
        "eval.kind": "dynamic",
        "eval.heldout_steps": 20,
    }
    assert low <= final_scores(dreamloom.train("control", overrides, tmp_path, progress=False))["return_mean"] <= high


def test_the_ppo_example_runs(tmp_path):
    example = runpy.run_path(Path(__file__).parents[2] / "examples" / "ppo_in_the_model.py")
    overrides = {"agent.policy_updates": 0, "agent.world_model_updates": 60, "sampler.num_steps": 1}
    run = train_control(tmp_path, WIDE | overrides | {"env.id": "CartPole-v1"})
    assert example["ppo_score"](run, steps=2048, episodes=6) > 2 * final_scores(run)["random_return_mean"]
