"""From an environment's steps to the windows that models learn from."""

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import CPU, real_env
from toys import Counting

from dreamloom.core.spec import Field, Spec
from dreamloom.data.recorder import Recorder
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.atari import AtariGame, find_rom


def record(path, lengths, steps, mode=AutoresetMode.SAME_STEP):
    """Each action is the number of the step that it is taken at."""
    env = real_env(SyncVectorEnv([lambda n=n: Counting(n) for n in lengths], autoreset_mode=mode))
    recorder = Recorder(EpisodeStore.create(path, env.spaces.spec), len(lengths))
    observation = env.reset()
    recorder.begin(observation)
    taken = 0
    for _ in range(steps):
        action = observation["observation"][:, 1:].long()
        step = env.step(action)
        recorder.add(action, step)
        observation, taken = step.observation, taken + int(step.valid.sum())
    assert recorder.transitions == taken
    recorder.flush()
    return EpisodeStore(path)


def windows_of(store, count, length):
    replay = ReplayBuffer(store, CPU, encoder=lambda observation: observation["observation"])
    return replay.sample(count, length, every_step=False)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_no_transition_crosses_a_reset_and_final_observations_are_kept(tmp_path, mode):
    store = record(tmp_path, (3, 5), 20, mode)
    finished = []
    for number in range(len(store)):
        episode = store.episode(number)
        which, t = episode["observation/observation"].T
        assert len(set(which)) == 1
        assert t.tolist() == episode["reward"].tolist() == list(range(len(t)))
        if store.end(number):
            assert store.end(number) == ("truncated" if which[0] % 2 else "terminated")
            finished.append(t[-1])
    assert sorted(finished) == ([3] * 5 + [5] * 3 if mode is AutoresetMode.NEXT_STEP else [3] * 6 + [5] * 4)


def test_an_action_in_a_window_is_the_one_that_led_to_the_next_frame(tmp_path):
    window = windows_of(record(tmp_path, (150, 7), 300), 500, 5)
    t, real = window.latents[..., 1], window.mask[:, :-1]
    assert torch.equal(window.actions.argmax(-1)[real].float(), t[:, :-1][real])
    assert torch.equal(window.rewards[real], t[:, 1:][real])
    assert window.actions[~real].abs().sum() == 0 and (~real).any()


def test_only_a_termination_is_marked_as_one(tmp_path):
    window = windows_of(record(tmp_path, (3,), 12), 200, 2)
    episode, t = window.latents[:, -1].T
    assert torch.equal(window.terminated[:, 0], (t == 3) & (episode % 2 == 0))


@pytest.mark.slow
def test_episodes_shorter_than_a_window_are_sampled_with_masks(tmp_path):
    store = EpisodeStore.create(tmp_path, real_env(SyncVectorEnv([Counting])).spaces.spec)
    for steps in (1, 10, 200):
        frames = np.float32([[steps, t] for t in range(steps + 1)])
        store.append(
            {"observation/observation": frames, "action": np.zeros((steps + 1, 1), int), "reward": frames[:, 1]}
        )
    window = windows_of(store, 20_000, 50)
    length, t = window.latents[:, -1].T
    for steps in (1, 10, 200):
        assert (length == steps).float().mean() == pytest.approx(steps / 211, rel=0.3)
    assert torch.equal(window.mask.sum(1), (t + 1).clamp(max=50).long())
    assert (window.latents[..., 0] == length[:, None]).all()


def test_games_go_by_many_names():
    names = ["ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4", "MsPacman", "ms_pacman"]
    assert {find_rom(name) for name in names} == {"ms_pacman"}
    assert find_rom("CartPole-v1") is None


@pytest.mark.slow
def test_atari_follows_the_100k_protocol():
    boxing = AtariGame("boxing", 8, frame_skip=4, image_size=64)
    _, info = boxing.reset(seed=0)
    start = info["episode_frame_number"]
    assert start.max() <= 30 and len(set(start)) > 1
    actions = np.random.default_rng(0).integers(0, 18, (200, 8))
    steps = [boxing.step(action) for action in actions]
    assert max(abs(step[1]).max() for step in steps) == 2, "rewards are not clipped"
    assert (steps[-1][4]["episode_frame_number"] - start == 4 * 200).all()

    breakout = AtariGame("breakout", 2, frame_skip=4, image_size=64)
    assert breakout.single_action_space.n == 4
    breakout.reset(seed=0)
    lives = [breakout.step(np.zeros(2, int))[4]["lives"] for _ in range(100)][-1]
    assert (lives == 5).all(), "nothing presses fire for the player"
    ended = [breakout.step(np.ones(2, int))[2:] for _ in range(60)]
    assert ended[-1][2]["lives"].max() < 5 and not any(step[0].any() for step in ended), "a lost life ends nothing"


def test_draws_can_favour_recent_and_early_steps(tmp_path):
    store = record(tmp_path, (1000,), 1000)
    assert np.median(ReplayBuffer(store, CPU, recency=2).sample_indices(10_000)) == pytest.approx(
        1000 * 0.5 ** (1 / 3), abs=15
    )
    assert (ReplayBuffer(store, CPU, early_share=0.3).sample_indices(10_000) <= 25).mean() == pytest.approx(
        0.3 + 0.7 / 40, abs=0.01
    )


@pytest.mark.parametrize("steps", [3, 20])
def test_sequences_hold_every_transition_and_so_terminations_at_the_true_rate(tmp_path, steps):
    store = EpisodeStore.create(tmp_path, Spec({}, Field("vector", (1,))))
    for end in ("terminated", "truncated") * 5:
        count = np.arange(steps + 1, dtype=np.float32)
        store.append({"action": count[:, None], "reward": count}, end=end)
    batch = ReplayBuffer(store, CPU).sample(40_000, 6)
    real = batch.mask[:, :-1]
    assert batch.terminated[real].float().mean() == pytest.approx(0.5 / steps, rel=0.05)
    assert np.bincount(batch.rewards[real].long())[1:] / real.sum().item() == pytest.approx(1 / steps, rel=0.05)
    assert (batch.rewards.diff()[real[:, :-1]] == 1).all() and not batch.actions[~real].any()
