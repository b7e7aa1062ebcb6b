"""The ring buffer that keeps an episode store's newest observations on the device."""

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.devices import device_memory, to_device
from dreamloom.data.store import EpisodeStore, observation_name

HOST_BYTES, GPU_SHARE = 1_500_000_000, 0.25  # the limit on a CPU, and the share of a GPU's memory


class RingBuffer:
    """Holds row r of one observation field in slot r mod `capacity`, from the first time that it is read.

    The store stays the record: rows that are older than the newest `capacity` are read from it each time.
    """

    def __init__(self, store: EpisodeStore, key: str, device: torch.device) -> None:
        self._store, self._name, self._device, field = (
            store,
            observation_name(key),
            device,
            store.spec.observations[key],
        )
        limit = GPU_SHARE * device_memory(device).size if device.type == "cuda" else HOST_BYTES
        self.capacity = max(int(limit) // max(store.spec.observation_bytes, 1), 1)
        self._values = torch.empty(0, *field.shape, dtype=field.dtype, device=device)
        self._rows = np.zeros(0, int)  # the row in each slot, or −1

    def read(self, rows: np.ndarray) -> Tensor:
        """Return the field at these row numbers, as [*rows.shape, ...]. Never waits for the device."""
        self._grow()
        wanted = rows.ravel()
        slots, old = wanted % self.capacity, wanted < self._store.rows - self.capacity
        if len(missing := np.unique(wanted[(self._rows[slots] != wanted) & ~old])):
            self._values.index_copy_(0, self._upload(missing % self.capacity), self._from_store(missing))
            self._rows[missing % self.capacity] = missing
        found = self._values.index_select(0, self._upload(slots))
        if old.any():
            found.index_copy_(0, self._upload(np.flatnonzero(old)), self._from_store(wanted[old]))
        return found.unflatten(0, rows.shape)

    def _grow(self) -> None:
        """Make room for twice the store's rows, up to the capacity."""
        if (held := len(self._rows)) < min(self._store.rows, self.capacity):
            size = min(2 * self._store.rows, self.capacity)
            values = self._values.new_empty(size, *self._values.shape[1:])
            values[:held] = self._values
            self._values, self._rows = values, np.pad(self._rows, (0, size - held), constant_values=-1)

    def _from_store(self, rows: np.ndarray) -> Tensor:
        return self._upload(self._store.read(self._name, rows)).to(self._values.dtype)

    def _upload(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)
