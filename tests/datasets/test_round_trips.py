"""Seeded episodes, written with each format's own library (pandas for LeRobot), imported, and compared by value."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from clips import imported, numbered, numbers_of, raw_actions, write_lerobot, write_trajectory
from gymnasium import spaces

pytestmark = pytest.mark.parametrize("seed", range(3))


def test_lerobot(tmp_path, seed):
    random = np.random.default_rng(seed)
    count, length, width = random.integers(2, 6, 3).tolist()
    data, frames = write_lerobot(tmp_path / "data", count, length, shared=seed != 1), []
    for path in sorted(data.glob("data/*/*.parquet")):
        frame = pd.read_parquet(path)
        for name in ("action", "observation.state"):
            frame[name] = list(random.normal(0, 50, (len(frame), width)).astype(np.float32))
        frame["next.reward"] = random.integers(-5, 5, len(frame))
        frame.to_parquet(path)
        frames.append(frame)
    store = imported(data)
    assert len(store) == count
    for number, rows in pd.concat(frames).groupby("episode_index"):
        episode, rewards = store.episode(number), rows["next.reward"].tolist()
        assert numbers_of(episode["observation/observation.images.top"]) == rows["index"].tolist()
        np.testing.assert_array_equal(episode["observation/state"], np.stack(rows["observation.state"]))
        np.testing.assert_allclose(raw_actions(store, number), np.stack(rows["action"])[:-1], atol=1e-4)
        assert episode["reward"].tolist() == [0, *rewards[:-2], sum(rewards[-2:])]


def test_minari_even_with_actions_beyond_their_bounds(tmp_path, monkeypatch, seed):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    random, episodes = np.random.default_rng(seed), []
    for length in random.integers(1, 9, 4):
        last, terminated = np.arange(length) == length - 1, random.random() < 0.5
        ends = {"terminations": last & terminated, "truncations": last & (not terminated)}
        values = {"observations": (length + 1, 3), "actions": (length, 2), "rewards": (length,)}
        arrays = {name: random.normal(size=shape).astype(np.float32) for name, shape in values.items()}
        episodes.append(EpisodeBuffer(infos={}, **arrays, **ends))
    declared = {"observation_space": spaces.Box(-np.inf, np.inf, (3,)), "action_space": spaces.Box(-1, 1, (2,))}
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers("a-v0", episodes, data_format=["hdf5", "arrow"][seed % 2], **declared)
    store = imported(tmp_path / "sets")
    for number, written in enumerate(episodes):
        np.testing.assert_array_equal(store.episode(number)["observation/observation"], written.observations)
        np.testing.assert_array_equal(store.episode(number)["reward"][1:], written.rewards)
        np.testing.assert_allclose(raw_actions(store, number), written.actions, atol=1e-6)
        assert store.end(number) == ("terminated" if written.terminations[-1] else "truncated")


def test_diamond(tmp_path, seed):
    random, length = np.random.default_rng(seed), 2 + 3 * seed
    frames = torch.tensor(random.integers(0, 256, (length + 1, 3, 16, 24), np.uint8))
    actions, rewards = torch.tensor(random.integers(0, 18, (2, length)))
    episode = {"obs": frames[:-1], "act": actions, "rew": rewards.float(), "end": torch.zeros(length).byte()}
    (tmp_path / "data").mkdir()
    torch.save(episode | {"info": {"final_observation": frames[-1] / 127.5 - 1}}, tmp_path / "data/0.pt")
    store = imported(tmp_path / "data")
    np.testing.assert_array_equal(store.episode(0)["observation/observation"], frames.permute(0, 2, 3, 1))
    assert raw_actions(store, 0).tolist() == actions.tolist() and store.end(0) == "truncated"
    assert store.episode(0)["reward"][1:].tolist() == rewards.tolist()


def test_nwm(tmp_path, seed):
    random = np.random.default_rng(seed)
    poses = random.normal(0, 9, (random.integers(2, 13), 3)).astype(["<f4", ">f8", "<i8"][seed])
    write_trajectory(tmp_path / "data/a", poses, [numbered(n) for n in range(len(poses))], protocol=2 * seed)
    episode = imported(tmp_path / "data").episode(0)
    np.testing.assert_array_equal(episode["pose"], poses)
    assert numbers_of(episode["observation/image"]) == list(range(len(poses)))
