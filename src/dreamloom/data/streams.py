"""Replay for a recurrent model: unpadded sequences that run on into the next episode, from stored states."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import State, Streams
from dreamloom.data.replay import ReplayBuffer

STRIDE = 8  # A sequence starts at a multiple of this many steps into its episode, so only those rows need a state.
MAX_STATE_BYTES = 2**28
ZEROS, UNUSED = 0, 1  # two further slots: one is never written, and the other never read


class StreamReplay:
    """Samples `Streams`, and keeps the recurrent state before each possible start, as R2D2 and DreamerV3 do.

    An update that passes a start overwrites its state, so states follow the weights. They lie on the device, in a ring
    buffer for the newest of at most `rows` rows. An older start, or one that no update has passed, gets zeros.
    """

    def __init__(self, replay: ReplayBuffer, length: int, example: State, rows: int) -> None:
        self.replay, self.length, self._stride = replay, length, max(min(STRIDE, length // 2), 1)
        size = 2 * sum(value[0].numel() for value in example.values())
        self._capacity = max(min(rows // self._stride, MAX_STATE_BYTES // size), 1)
        self._states = {
            name: torch.zeros(2 + self._capacity, *value.shape[1:], dtype=torch.bfloat16, device=replay.device)
            for name, value in example.items()
        }
        self._indexed, self._starts = 0, 0  # the numbers of rows, and of starts that have a state

    def sample(self, size: int) -> Streams:
        replay = self.replay
        if self._indexed != len(replay.episode_step):
            self._index()
        rows = np.empty((self.length, size), int)
        rows[0] = replay.previous_row[replay.sample_indices(size)]
        for _ in range(self._stride - 1):
            rows[0] = np.where(replay.episode_step[rows[0]] % self._stride, replay.previous_row[rows[0]], rows[0])
        for t in range(1, self.length):
            rows[t] = self._following[rows[t - 1]]
        slots = self._slots[rows]
        writes = np.full(slots[1:].size, UNUSED)
        distinct, places = np.unique(slots[1:], return_index=True)  # Two writes to one slot would race on a GPU.
        writes[places[distinct != ZEROS]] = distinct[distinct != ZEROS]
        actions, rewards, terminated = replay.arrivals(rows)
        reads, first = self._upload(slots[0]), self._upload(replay.episode_step[rows] == 0)
        return Streams(
            observations=replay.observations(rows),
            actions=actions * ~first[..., None],
            rewards=rewards,
            terminated=terminated,
            first=first,
            rewarded=self._upload(self._rewarded[replay.episodes[rows]]),
            state={name: values.index_select(0, reads).float() for name, values in self._states.items()},
            slots=self._upload(writes),
        )

    def remember(self, streams: Streams, states: State) -> None:
        """Store those of the sequences' states [T, B, ...] that precede a start."""
        assert streams.slots is not None
        for name, values in self._states.items():
            values.index_copy_(0, streams.slots, states[name][:-1].detach().flatten(0, 1).to(values.dtype))

    def state_dict(self) -> dict[str, Any]:
        used = {name: values[2 : 2 + self._starts] for name, values in self._states.items()}
        return {"states": used, "starts": self._starts, "stride": self._stride}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the states that still belong in their slots. With other settings, the rest begin at zero again."""
        if state["stride"] != self._stride:
            return
        self._starts = state["starts"]
        for name, saved in state["states"].items():
            starts = torch.arange(max(self._starts - min(len(saved), self._capacity), 0), self._starts)
            table = torch.zeros(self._states[name].shape, dtype=saved.dtype)
            table[2 + starts % self._capacity] = saved[starts % max(len(saved), 1)]
            self._states[name].copy_(table)

    def _index(self) -> None:
        """Link each episode's last row to the next one's first, and give each new start an empty slot."""
        replay, steps = self.replay, self.replay.episode_step
        following = np.roll(replay.first_rows, -1)[replay.episodes]
        self._following = np.where(replay.next_row[:-1] < 0, following, replay.next_row[:-1])
        self._rewarded = np.array([each.get("rewarded", True) for each in replay.store.all_metadata()])
        starts = np.flatnonzero((steps > 0) & (steps % self._stride == 0))
        kept = np.arange(max(len(starts) - self._capacity, 0), len(starts))
        self._slots = np.full(len(steps), ZEROS)
        self._slots[starts[kept]] = 2 + kept % self._capacity
        reused = self._upload(2 + kept[kept >= self._starts] % self._capacity)
        for values in self._states.values():
            values.index_fill_(0, reused, 0)
        self._indexed, self._starts = len(steps), len(starts)

    def _upload(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self.replay.device)
