from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from helpers import CPU, assert_same_run, metrics, prediction_scores, real_env, train_joint
from toys import Counting

import dreamloom
from dreamloom.agents.agent import Agent
from dreamloom.agents.evaluation import episodes, prediction
from dreamloom.agents.evaluation.episodes import agent_player, first_returns, random_player
from dreamloom.config.schema import EvalConfig
from dreamloom.core.interfaces import LATENT, Prediction
from dreamloom.core.spec import Field, Spec
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.atari import AtariGame


def test_each_row_counts_one_whole_episode_whatever_its_length():
    def returns(limit):
        scores, cut, _ = first_returns(
            real_env(SyncVectorEnv([lambda: Counting(2), lambda: Counting(6)])), random_player, limit
        )
        return scores.tolist(), cut.sum()

    assert returns(100) == ([3, 21], 0)
    assert returns(4) == ([3, 10], 1)


@pytest.mark.slow
def test_finished_games_are_neither_stepped_nor_encoded_and_the_others_play_as_alone():
    def returns(count, seed):
        def act(features, model_state, state, deterministic):
            return (features[LATENT] + len(sizes) // torch.arange(seed, seed + count))[:, None] % 4, state

        def encode(observation):
            sizes.append(len(frames := observation["observation"]))
            return frames.flatten(1).sum(1)

        sizes, env = [], real_env(AtariGame("breakout", count, frame_skip=4, image_size=64))
        actor = SimpleNamespace(reads_model_state=False, initial_state=lambda batch: {}, act=act)
        agent = Agent(env.spaces.spec, CPU, {"autoencoder": SimpleNamespace(encode=encode)}, planner=actor)
        scores = first_returns(env, agent_player(agent, False), 5000, seed)[0].tolist()
        return scores, sizes, env.env.step(np.ones(count, int))[4]["lives"].tolist()

    scores, sizes, lives = returns(3, 5)
    alone = [returns(1, seed) for seed in (5, 6, 7)]
    assert scores == [each[0][0] for each in alone] and lives == [5, 5, 5]
    assert sum(sizes) == sum(len(each[1]) for each in alone) < 3 * len(sizes)


def test_doing_nothing_and_random_play_stand_beside_the_agent(tmp_path):
    scores = train_joint(
        tmp_path, {"env.id": "toys:StandStill-v0", "eval.episodes": 40, "eval.noop_episodes": 2}
    ).evaluate()
    assert scores["noop_return_mean"] == 10 and scores["random_return_mean"] == pytest.approx(2.5, abs=0.7)
    assert scores["episodes"] == len(scores["returns"]) == 40
    assert (scores["return_mean"], scores["return_std"]) == pytest.approx(
        (np.mean(scores["returns"]), np.std(scores["returns"]))
    )


class Brightness:
    """An autoencoder and a world model of a screen that brightens by 10 a step. The model believes in 9."""

    context = 2

    def encode(self, observation):
        return observation["screen"][:, :1, 0, :1].float()

    def decode(self, latents):
        return {"screen": latents.byte()[..., None].expand(-1, 2, 2, 1)}

    def predict(self, latents, actions):
        return Prediction(latents[:, -1] + 9, None, None)


@pytest.mark.parametrize("batch", [3, 16])
def test_static_scores_by_hand_at_any_batch_size(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(prediction, "BATCH", batch)
    store = EpisodeStore.create(tmp_path, Spec({"screen": Field("image", (2, 2, 1))}, Field("vector", (1,))))
    frames = np.arange(0, 200, 10, np.uint8)[:, None, None, None] * np.ones((2, 2, 1), np.uint8)
    store.append(
        {"observation/screen": frames, "action": np.zeros((20, 1), np.float32), "reward": np.zeros(20, np.float32)}
    )
    scores = prediction_scores(store, Brightness(), horizon=3)
    expected = 20 * np.log10(255 / np.array([1, 2, 3]))
    assert scores["psnr_by_horizon"] == pytest.approx(expected, abs=1e-3)
    assert scores["psnr_repeat_last"] == pytest.approx(expected.mean() - 20, abs=1e-3)
    assert scores["reconstruction_psnr"] == pytest.approx(100)
    changes = prediction_scores(store, Brightness(), horizon=10, changes=True)  # The error grows by 1 a step.
    assert changes["changed_pixels_predicted_by_horizon"] == [1] * 8 + [0] * 2
    assert changes["changed_pixels_predicted_repeat_last_by_horizon"] == [0] * 10


def test_errors_are_shares_of_the_whole_variance_where_all_episodes_end_alike(tmp_path):
    class Still(Brightness):
        def encode(self, observation):
            return observation["place"][:, None]

        def decode(self, latents):
            return {"place": latents[:, 0]}

    store = EpisodeStore.create(tmp_path, Spec({"place": Field("vector", (1,))}, Field("vector", (1,))))
    for start in (-4, 4):  # Over both episodes, the variance is 8.
        place = np.float32([[start], [0]])
        store.append({"observation/place": place, "action": place * 0, "reward": place[:, 0] * 0})
    scores = prediction_scores(store, Still(), horizon=1)
    assert scores["mse_repeat_last"] == pytest.approx(16 / 8)


def test_evaluating_on_the_way_does_not_change_training(tmp_path):
    train_joint(tmp_path / "watched", {"env.steps": 80, "eval.eval_interval": 20})
    assert [row["step"] for row in metrics(tmp_path / "watched", "eval")] == [40, 60, 80]
    assert_same_run(tmp_path / "watched", train_joint(tmp_path / "plain", {"env.steps": 80}).path)


def test_a_loaded_run_scores_the_same_and_leaves_the_callers_random_state(tmp_path):
    scores = train_joint(tmp_path).evaluate()
    state = torch.get_rng_state()
    both = dreamloom.load(tmp_path, ["eval.eval_model=true"]).evaluate()
    assert torch.equal(state, torch.get_rng_state())
    assert both.pop("without_ema")["mse"] != scores["mse"] and both == scores
    assert "return_mean" not in dreamloom.load(tmp_path, ["eval.kind=static"]).evaluate()
    with pytest.raises(dreamloom.UserError, match=r"cannot change agent\.gamma"):
        dreamloom.load(tmp_path, ["agent.gamma=0.1"])


def test_the_real_return_stops_at_a_termination_and_leaves_out_what_is_cut_short(tmp_path):
    store = EpisodeStore.create(tmp_path, Spec({}, Field("vector", (1,))))
    for rewards, end in (([0, 1, 2, 4], "terminated"), ([0, 10, 20, 40], "truncated")):
        store.append({"action": np.zeros((4, 1), np.float32), "reward": np.float32(rewards)}, end=end)
    replay = ReplayBuffer(store, CPU)
    assert replay.mean_return(0, 2) == np.mean([3, 6, 4, 30, 60])
    assert replay.mean_return(4, 3) == 70 and replay.mean_return(4, 4) is None


def test_the_real_return_stops_at_a_lost_life_as_the_imagined_one_does(tmp_path):
    store = EpisodeStore.create(tmp_path, Spec({}, Field("vector", (1,))))
    rows = {"action": np.zeros((5, 1), np.float32), "reward": np.float32([0, 1, 2, 4, 8])}
    store.append(rows | {"life_lost": np.arange(5) == 2}, end="terminated")
    assert ReplayBuffer(store, CPU, life_ends=True).mean_return(0, 3) == np.mean([3, 2, 12, 8])
    assert ReplayBuffer(store, CPU).mean_return(0, 3) == np.mean([7, 14, 12, 8])


def test_progress_goes_on_through_waves_and_baselines(monkeypatch, caplog):
    def make_env(count):
        return closing(real_env(SyncVectorEnv([lambda: Counting(2)] * count)))

    monkeypatch.setattr(episodes, "QUIET_SECONDS", 0)
    with caplog.at_level("INFO", "dreamloom"):
        episodes.EpisodeBenchmark(make_env, random_player, EvalConfig(episodes=17), 0).run()
    assert all(f"the {each} episodes" in caplog.text for each in ("agent · 16/17", "no-op policy · 0/8"))


def test_changed_pixels_count_what_stays_changed_since_the_first_frame(tmp_path):
    """A dot moves along row 0, and leaves a trail in row 1, which the autoencoder drops."""
    frames = np.zeros((5, 2, 5, 3), np.uint8)
    for t in range(5):
        frames[t, 0, t], frames[t, 1, :t] = 200, 100
    spec = Spec({"screen": Field("image", (2, 5, 3))}, Field("discrete", (1,), (2,)))
    store = EpisodeStore.create(tmp_path, spec)
    store.append({"observation/screen": frames, "action": np.zeros((5, 1), int), "reward": np.zeros(5, np.float32)})

    def reconstruct(observation):
        return {"screen": (observation["screen"] + 8) * torch.tensor([1, 0], dtype=torch.uint8)[:, None, None]}

    agent = SimpleNamespace(world_model=None, reconstruct=reconstruct)
    scores = prediction.PredictionBenchmark(lambda: ReplayBuffer(store, CPU), agent, 4, 1, changes=True).run()
    assert {name: value for name, value in scores.items() if "changed" in name} == pytest.approx(
        {
            "changed_pixels_reproduced_since_previous": 2 / 3,
            "changed_pixels_reproduced_since_first": 8 / 18,
            "changed_pixels_reproduced": 8 / 18,
        }
    )
