"""The whole pipeline learns a toy game from pixels. The best score is about 37, and a random player's about 10."""

import shutil

import pytest
from helpers import final_scores, metrics, train_brief, train_tiny

pytestmark = pytest.mark.slow

LEARN = {
    "env.steps": 1600,
    "env.num_envs": 8,
    "agent.warmup_steps": 800,
    "agent.round_steps": 400,
    "agent.autoencoder_updates": 150,
    "agent.refit_rounds": [],
    "agent.world_model_updates": 75,
    "agent.policy_updates": 30,
    "agent.horizon": 8,
    "agent.clip_rewards": True,
    "stage_1.params.sprites": 2,
    "stage_2.params.width": 64,
    "stage_2.params.outcome_weight": 1,
    "stage_2.params.head_width": 256,
    "stage_1.training.batch_size": 16,
    "training.batch_size": 32,
    "eval.episodes": 16,
    "eval.heldout_steps": 60,
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("learned"), LEARN)


def test_an_agent_learns_in_imagination_and_more_steps_keep_its_score(run, tmp_path):
    scores = final_scores(run)
    assert scores["return_mean"] > 33 > 2 * scores["random_return_mean"]
    assert scores["reconstruction_psnr"] > scores["reconstruction_psnr_mean_frame"] + 1
    left, right = (run.score(lambda frame, action=action: action, episodes=8)["return_mean"] for action in (1, 2))
    assert right > left + 10, "the simulator follows its actions"
    assert 4 < metrics(run.path, "round")[-1]["real_return"] <= 8, "training sees the sign of a reward of 2"
    longer = final_scores(train_tiny(shutil.copytree(run.path, tmp_path / "run"), LEARN | {"env.steps": 2000}))
    assert longer["env_steps"] == 2000 and longer["return_mean"] >= scores["return_mean"] - 1


@pytest.mark.parametrize(
    "overrides",
    [
        {"policy.params.core": "lstm"},
        {"policy.params.input": "pixels", "policy.params.conv_channels": [8], "training.batch_size": 16},
    ],
    ids=["lstm", "decoded pixels"],
)
def test_the_other_cores_and_inputs_learn_in_the_same_world_model(run, tmp_path, overrides):
    models = {"stage_1.ckpt": run.path, "stage_2.ckpt": run.path, "env.steps": 800, "agent.warmup_steps": 400}
    models |= {"agent.autoencoder_updates": 0, "agent.world_model_updates": 0, "eval.kind": "dynamic"}
    assert final_scores(train_tiny(tmp_path, LEARN | models | overrides))["return_mean"] > 30


def test_a_model_free_agent_learns_from_pixels(tmp_path):
    settings = {"agent.model_free": True, "policy.params.input": "pixels", "policy.params.conv_channels": [8]}
    settings |= {"env.steps": 3200, "env.num_envs": 4, "policy.training.optimizer.lr": 3e-3}
    assert final_scores(train_tiny(tmp_path, LEARN | settings))["return_mean"] > 30


@pytest.mark.parametrize("overrides", [{"policy.params.core": "lstm"}, {"env.id": "toys:Slider-v0"}])
def test_bfloat16_follows_float32(tmp_path, overrides):
    losses = []
    for precision in ("fp32", "bf16"):
        train_brief(tmp_path / precision, overrides | {"training.precision": precision, "env.steps": 40})
        losses.append([metrics(tmp_path / precision, task)[0]["loss"] for task in ("world_model", "policy")])
    assert losses[0] != losses[1] and losses[1] == pytest.approx(losses[0], rel=0.2, abs=0.2)
