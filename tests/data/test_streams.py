"""The ring buffer of observations, and sequences from stored recurrent states."""

import numpy as np
import pytest
import torch

from dreamloom.core.spec import Field, Spec
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.ring import RingBuffer
from dreamloom.data.store import EpisodeStore
from dreamloom.data.streams import StreamReplay

CPU, SPEC = torch.device("cpu"), Spec({"x": Field("vector", (2,))}, Field("discrete", (1,), (3,)))


def append(store, episode, start, stop, end=None):
    """Each observation is its episode's number and its step, and the reward is the step."""
    steps = np.arange(start, stop)
    arrays = {"observation/x": np.float32(np.stack([0 * steps + episode, steps], 1)), "reward": np.float32(steps)}
    store.append(arrays | {"action": steps[:, None] % 3}, episode if start else None, end)


@pytest.fixture
def store(tmp_path):
    store = EpisodeStore.create(tmp_path, SPEC)
    for piece in ((0, 0, 10), (1, 0, 30), (0, 10, 41, "terminated"), (2, 0, 3, "truncated"), (1, 30, 50)):
        append(store, *piece)
    return store


def streams_of(store, rows=1000):
    return StreamReplay(ReplayBuffer(store, CPU), 16, {"at": torch.zeros(1, 2)}, rows)


def remember_places(replay, size=200):
    streams = replay.sample(size)
    replay.remember(streams, {"at": streams.observations["x"] + 1})


def test_the_ring_equals_the_store_as_it_grows_past_the_capacity(store, monkeypatch):
    monkeypatch.setattr("dreamloom.data.ring.HOST_BYTES", 220 * SPEC.observation_bytes)
    ring, random = RingBuffer(store, "x", CPU), np.random.default_rng(0)
    for start in range(50, 500, 60):
        for rows in random.integers(store.rows, size=(3, 5, 20)):
            np.testing.assert_array_equal(ring.read(rows), store.read("observation/x", rows))
        append(store, 1, start, start + 60)
    assert len(ring._values) == 220
    newest = ring.read(rows := np.arange(store.rows - 220, store.rows))
    monkeypatch.setattr(store, "read", None)
    assert ring.read(rows).equal(newest)


def test_a_sequence_runs_through_its_episode_and_on_into_the_next(store):
    torch.manual_seed(0)
    streams = streams_of(store).sample(4000)
    episode, step = streams.observations["x"].unbind(2)
    assert streams.first.equal(step == 0) and streams.rewards.equal(step) and (step[0] % 8 == 0).all()
    assert streams.terminated.equal((episode == 0) & (step == 40))
    assert streams.actions.equal(torch.eye(3)[step.long() % 3] * (step > 0)[..., None])
    goes_on = (episode[1:] == episode[:-1]) & (step[1:] == step[:-1] + 1)
    ended = step[:-1] == torch.tensor([40, 49, 2])[episode[:-1].long()]
    assert goes_on.equal(~ended) and streams.first[1:].equal(ended)
    counts = (100 * episode + step).unique(return_counts=True)[1]
    assert len(counts) == store.rows and counts.max() < 2.5 * counts.min()


def test_a_sequence_starts_from_the_state_that_was_stored_for_the_row_before(store):
    torch.manual_seed(0)
    replay = streams_of(store)
    assert not replay.sample(50).state["at"].any()
    remember_places(replay)
    streams = replay.sample(200)
    place = streams.observations["x"][0]
    assert streams.state["at"].equal((place + torch.tensor([1, 0])) * (place[:, 1:] > 0))


@pytest.mark.parametrize("rows_on_resuming", [32, 16, 1000])
def test_old_states_give_way_to_new_ones_and_none_lands_on_another_row(store, rows_on_resuming):
    torch.manual_seed(0)
    replay = streams_of(store, 32)
    remember_places(replay)
    resumed = streams_of(store, rows_on_resuming)
    resumed.load_state_dict(replay.state_dict())
    append(store, 1, 50, 60)
    resumed.replay.refresh()
    streams = resumed.sample(500)
    place, state = streams.observations["x"][0], streams.state["at"]
    kept = state.any(1)
    assert state[kept].equal(place[kept] + torch.tensor([1, 0]))
    assert len(state[kept].unique(dim=0)) == {32: 3, 16: 1, 1000: 3}[rows_on_resuming]
