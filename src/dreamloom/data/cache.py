"""An in-memory copy of the observations that training reads again and again."""

import numpy as np

from dreamloom.data.store import EpisodeStore

MAX_BYTES = 1_500_000_000


class RowCache:
    """Keeps each row that was read from the store's first `MAX_BYTES` of observations. Later rows stay on disk."""

    def __init__(self, store: EpisodeStore) -> None:
        self._store, self._limit = store, MAX_BYTES // max(store.spec.observation_bytes, 1)
        self._arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # the values, and which rows are filled

    def read(self, name: str, rows: np.ndarray) -> np.ndarray:
        inside = rows < self._limit
        if not inside.any():
            return self._store.read(name, rows)
        values, filled = self._room(name, int(rows[inside].max()) + 1)
        if len(missing := np.unique(rows[inside][~filled[rows[inside]]])):
            values[missing], filled[missing] = self._store.read(name, missing), True
        found = values.take(rows, 0, mode="clip")
        if not inside.all():
            found[~inside] = self._store.read(name, rows[~inside])
        return found

    def _room(self, name: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Grow an array eightfold if it has under `rows` rows. Memory is only taken where a row is written."""
        old, filled = self._arrays.get(name) or (self._store.read(name, np.zeros(1, int)), np.ones(1, bool))
        if len(old) < rows or name not in self._arrays:
            values = np.empty((min(8 * rows, self._limit), *old.shape[1:]), old.dtype)
            values[: len(old)] = old
            self._arrays[name] = values, np.pad(filled, (0, len(values) - len(old)))
        return self._arrays[name]
