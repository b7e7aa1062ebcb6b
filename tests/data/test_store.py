import json
import os
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import CPU
from hypothesis import given
from hypothesis import strategies as st

from dreamloom import UserError
from dreamloom.core.spec import Field, Spec
from dreamloom.data.latent_cache import LatentCache
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import EpisodeStore

SPEC = Spec({"camera": Field("image", (4, 6, 3))}, Field("vector", (2,)))


def rows(count, seed=0, size=(4, 6, 3)):
    random = np.random.default_rng(seed)
    return {
        "observation/camera": random.integers(0, 256, (count, *size), np.uint8),
        "action": random.uniform(-1, 1, (count, 2)).astype(np.float32),
        "reward": random.normal(size=count).astype(np.float32),
    }


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 5), st.booleans()), min_size=1, max_size=12))
def test_interleaved_episodes_come_back_whole(tmp_path_factory, writes):
    store = EpisodeStore.create(tmp_path_factory.mktemp("store"), SPEC)
    running, expected = {}, {}
    for seed, (stream, count, ends) in enumerate(writes):
        number = store.append(rows(count, seed), running.pop(stream, None), "terminated" if ends else None)
        expected.setdefault(number, []).append(rows(count, seed))
        if not ends:
            running[stream] = number
    store = EpisodeStore(store.path)
    assert len(store) == len(expected)
    for number, parts in expected.items():
        np.testing.assert_equal(
            store.episode(number), {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}
        )
        assert store.end(number) == (None if number in running.values() else "terminated")


def test_episodes_may_differ_in_cameras_and_sizes(tmp_path):
    store = EpisodeStore.create(tmp_path, SPEC)
    other = rows(2, size=(9, 5, 1)) | {
        "observation/wrist": np.ones((2, 3, 3, 3), np.uint8),
        "observation/arm": np.eye(2),
    }
    store.append(rows(3))
    store.append(other)
    np.testing.assert_equal([EpisodeStore(tmp_path).episode(number) for number in (0, 1)], [rows(3), other])


@given(st.booleans(), st.integers(1, 150))
def test_a_torn_write_costs_only_its_own_chunk(tmp_path_factory, in_data, missing):
    path = tmp_path_factory.mktemp("store")
    store = EpisodeStore.create(path, SPEC)
    store.append(rows(3), end="truncated")
    committed = (path / "index.jsonl").stat().st_size
    store.append(rows(4, 1))
    if in_data:  # The index line comes after the data.
        os.truncate(path / "index.jsonl", committed)
    torn = path / ("data.bin" if in_data else "index.jsonl")
    os.truncate(torn, torn.stat().st_size - missing)
    EpisodeStore(path).append(rows(2, 2))
    store = EpisodeStore(path)
    np.testing.assert_equal([store.episode(number) for number in range(len(store))], [rows(3), rows(2, 2)])


def test_rewinding_hides_rows_and_never_loses_them(tmp_path):
    store = EpisodeStore.create(tmp_path, SPEC)
    for seed in range(3):
        store.append(rows(2, seed))
    size = (tmp_path / "data.bin").stat().st_size
    store.rewind(1)
    assert store.append(rows(2, 1)) == 1 and store.rows == 4
    assert store.conflicts(rows(2, 9), None, None)
    with pytest.raises(ValueError, match="rewound"):
        store.append(rows(2, 9))
    assert (tmp_path / "data.bin").stat().st_size == size and len(EpisodeStore(tmp_path)) == 3


def test_damage_and_newer_versions_are_named(tmp_path):
    EpisodeStore.create(tmp_path, SPEC).append(rows(2))
    with (tmp_path / "data.bin").open("r+b") as file:
        file.seek(20)
        file.write(b"damage")
    with pytest.raises(UserError, match="damaged in episode 0"):
        EpisodeStore(tmp_path).episode(0)
    meta = json.loads((tmp_path / "store.json").read_text())
    (tmp_path / "store.json").write_text(json.dumps(meta | {"format_version": 2}))
    with pytest.raises(UserError, match=r"format version 2.*Upgrade"):
        EpisodeStore(tmp_path)


def test_large_frames_stay_on_disk(tmp_path):
    chunk = rows(32) | {"observation/camera": np.zeros((32, 256, 256, 3), np.uint8)}
    tracemalloc.start()
    store = EpisodeStore.create(tmp_path, SPEC)
    for _ in range(32):
        store.append(chunk)
    replay = ReplayBuffer(EpisodeStore(tmp_path), CPU)
    assert replay.observations(replay.sample_indices(8))["camera"].shape == (8, 256, 256, 3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32 * chunk["observation/camera"].nbytes / 20


def test_the_latent_cache_keeps_only_the_rows_it_is_told_to(tmp_path):
    latents = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    LatentCache(tmp_path, "a", (2, 3)).extend(latents)
    cache = LatentCache(tmp_path, "a", (2, 3), rows=3)
    cache.extend(-latents[:1])
    assert torch.equal(cache.read(np.array([2, 3])), torch.tensor(np.stack([latents[2], -latents[0]])))
    assert LatentCache(tmp_path, "b", (2, 3), rows=3).rows == 0


def test_an_episode_has_life_lost_in_all_rows_if_one_chunk_has_it(tmp_path):
    store = EpisodeStore.create(tmp_path, Spec({}, Field("vector", (1,))))
    rows = {"action": np.zeros((2, 1), np.float32), "reward": np.zeros(2, np.float32)}
    store.append(rows | {"life_lost": np.array([False, True])}, store.append(rows))
    assert store.episode(0)["life_lost"].tolist() == [False, False, False, True]
