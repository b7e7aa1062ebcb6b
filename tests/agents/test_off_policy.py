"""Soft actor-critic on replayed transitions, its exploration bonus, and fine-tuning."""

import numpy as np
import pytest
import torch
import toys
from helpers import TINY_JOINT, final_scores, metrics, train_joint

import dreamloom
from dreamloom import UserError
from dreamloom.agents.algorithms.off_policy import novelty, remaining_share
from dreamloom.agents.algorithms.transitions import NEXT, Segments
from dreamloom.agents.policies.soft_actor_critic import Critics

LEARNING = {
    "env.steps": 1000,
    "agent.warmup_steps": 600,
    "agent.round_steps": 200,
    "agent.world_model_updates": 40,
    "agent.policy_updates": 100,
    "agent.gamma": 0.9,
    "stage_2.params": {"width": 32, "memory": 8, "memory_size": 4},
    "policy.params": {"width": 32, "actor_width": 32},
    "training.batch_size": 64,
    "eval.episodes": 16,
}


def test_n_step_transitions_stop_at_a_termination_and_at_the_segments_end():
    segments = Segments(
        states={"t": torch.arange(4.0).expand(2, 4)},
        actions=torch.zeros(2, 3, 1),
        rewards=torch.tensor([[1.0, 2, 4], [1, 2, 4]]),
        continues=torch.tensor([[1.0, 1, 1], [1, 1, 0]]),
        counted=torch.tensor([[True, True, True], [False, True, True]]),
    )
    assert {name: value.tolist() for name, value in segments.transitions(2, 0.5).items() if name != "action"} == {
        "t": [0, 1, 2, 1, 2],
        NEXT + "t": [2, 3, 3, 3, 3],
        "reward": [2, 4, 4, 4, 4],
        "discount": [0.25, 0.25, 0.5, 0, 0],
    }


def test_novelty_is_centred_and_highest_far_from_what_was_seen():
    seen = torch.randn(500, 2)
    bonus = novelty(torch.cat([seen, torch.full((1, 2), 4.0)]), seen)
    assert bonus[-1] == 5 and bonus.mean().abs() < 0.1


@pytest.mark.parametrize(
    ("usual", "rare", "count", "ends", "share"),
    [
        (0, 0, 0, False, 1),
        (0, 1, 4, True, 0.5),
        (-1, -1, 8, True, 0.25),
        (0, 0, 8, True, 1),
        (0, 1, 40, True, 0),
        (1, 1, 8, True, 0.25),
    ],
)
def test_the_bonus_fades_with_successes_and_with_endings_that_change_the_return(usual, rare, count, ends, share):
    special = np.arange(200) < count
    assert remaining_share(np.where(special, rare, usual), special & ends) == pytest.approx(share, abs=0.01)


def test_a_streak_of_rewards_is_one_success():
    steps, never = np.arange(1000), np.zeros(1000, bool)
    assert remaining_share(1.0 * (steps < 50), never) == pytest.approx(0.5 ** (1 / 4 + 50 / 1000))
    assert remaining_share(1.0 * (steps % 20 == 0), never) == 0


def test_bfloat16_does_not_round_large_values():
    critics = Critics(3, 8, 2, 1)
    torch.nn.init.constant_(critics.biases[-1], 20.03)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(critics(torch.randn(4, 3)), torch.full((2, 4, 1), 200.3))


@pytest.mark.slow
@pytest.mark.parametrize(("halving", "spread"), [(1000, 0.15), (1, 0.075)])
def test_the_entropy_follows_the_spread_which_narrows_to_a_quarter(tmp_path, halving, spread):
    settings = {"agent.policy_updates": 300, "policy.training.optimizer.lr": 0.01, "training.log_interval": 100}
    run = train_joint(tmp_path, LEARNING | settings | {"agent.spread_halving_steps": halving})
    assert metrics(run.path, "policy")[-1]["entropy_bits"] == pytest.approx(np.log2(2 * spread), abs=0.3)


class Slippery(toys.Slider):
    """One step, which pays 1 but costs 99 once in a hundred times."""

    steps = 0

    def step(self, action):
        self.steps += 1
        return self.x.copy(), 1.0 if self.steps % 100 else -99.0, True, False, {}


@pytest.mark.slow
def test_the_critics_count_a_rare_large_loss_in_full(tmp_path):
    settings = {"training.log_interval": 100, "training.batch_size": 256, "agent.exploration_bonus": 0}
    run = train_joint(tmp_path, LEARNING | settings, env=Slippery)
    paid = np.mean([row["return"] for row in metrics(run.path, "episode")])
    values = [row["value"] for row in metrics(run.path, "policy")]
    assert paid == pytest.approx(0.2) and np.mean(values) == pytest.approx(paid, abs=0.35)  # A delta of 3 gives 0.8.


@pytest.fixture(scope="module")
def slider(tmp_path_factory):
    return train_joint(tmp_path_factory.mktemp("slider"), LEARNING)


@pytest.mark.slow
def test_it_learns_continuous_actions(slider):
    scores = final_scores(slider)
    assert scores["return_mean"] > scores["random_return_mean"] / 4


@pytest.mark.slow
def test_it_learns_to_keep_a_cue(tmp_path):
    assert final_scores(train_joint(tmp_path, LEARNING | {"env.id": "toys:Cue-v0"}))["return_mean"] == 1


@pytest.mark.slow
def test_fine_tuning_takes_the_sizes_and_plays_well_from_its_first_step(slider, tmp_path):
    settings = {key: value for key, value in TINY_JOINT.items() if not key.endswith(".params")}
    settings |= {"stage_2.ckpt": str(slider.path), "policy.ckpt": str(slider.path)}
    changed = {"env.kwargs.pay": 2.0, "env.steps": 120, "agent.warmup_steps": 120}
    run = dreamloom.train("control", settings | changed, tmp_path / "tuned", progress=False)
    assert run.config.stage_2.params == slider.config.stage_2.params
    played = [row["return"] for row in metrics(run.path, "episode")]
    assert len(played) == 8 and np.mean(played) > final_scores(slider)["random_return_mean"]  # at twice the cost
    with pytest.raises(UserError, match=r"stage_2\.ckpt .* vector 1, against vector 2"):
        dreamloom.train("control", settings | {"env.id": "toys:Cue-v0"}, tmp_path / "other")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy.target": "actor_critic", "policy.params": {}}, "Set policy.target=soft_actor_critic"),
        ({"agent.algorithm": "imagination"}, "off_policy"),
        ({"agent.action_spread": 0}, "above 0 and at most 1"),
    ],
)
def test_parts_that_do_not_fit_are_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train_joint(tmp_path / "run", settings | {"stage_2.target": "joint"})
    assert not (tmp_path / "run").exists()
