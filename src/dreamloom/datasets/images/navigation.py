"""RAEv2's navigation table as an image set: each sample is a frame, with earlier frames and a move as its condition."""

from pathlib import Path

import numpy as np

from dreamloom.config.schema import DatasetParams
from dreamloom.data.poses import POSE_COLUMNS, displacement
from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, read_json
from dreamloom.datasets.images.source import ImageSource, hash_bytes
from dreamloom.datasets.images.tables import TableSource

STATISTICS = "recon_action_stats.json"
TIME_UNIT = 128  # steps


class NavigationSource(ImageSource):
    """A shard is a trajectory. Its samples are the frames that have `context_size` frames before them."""

    format = "hf"

    def __init__(self, table: TableSource, params: DatasetParams) -> None:
        super().__init__(table.root, table.names)
        self.table, self.params, self.damaged = table, params, table.damaged
        self.random_access = table.random_access
        path, names = table.root / table.names[0], ("traj_id", "frame_idx", *POSE_COLUMNS)
        for damaged, reason in table.damaged.items():  # Any trajectory may have had rows in it.
            raise Unreadable(damaged, reason)
        with as_unreadable(path, KeyError):
            trajectories = np.unique(table.column(names[0]).astype(str), return_inverse=True)[1]
            numbers = np.hstack([as_rows(table.column(name).tolist(), path, name) for name in names[1:]])
        self._rows = np.lexsort((numbers[:, 0], trajectories))  # the table's rows, by trajectory and time
        self._poses = numbers[self._rows, 1:]
        lengths = np.bincount(trajectories)
        self._starts = np.cumsum(lengths) - lengths
        self.bounds = np.cumsum([0, *np.maximum(lengths - params.context_size, 0)])
        self._low, self._high, self._spacing = _read_statistics(table.root / STATISTICS, params.waypoint_spacing)
        self.account.use("files", "tables and action statistics", count=len(table.names) + 1)
        self.account.use("rows", "frames to predict", count=len(self))
        self.account.use("rows", "frames that are only context", count=len(table) - len(self))

    @property
    def listing(self) -> str:
        return f"{super().listing} after {self.params.context_size} frames"

    def picture(self, index: int) -> bytes:
        return self.table.picture(int(self._rows[self._frame(index)]))

    def identity(self, index: int) -> int:
        """Return a hash of the trajectory's first and last frames, since its samples are each other's context."""
        trajectory = self._locate(index)[0]
        ends = (self._starts[trajectory], self._frame(int(self.bounds[trajectory + 1]) - 1))
        return hash_bytes(repr([self.table.identity(int(self._rows[frame])) for frame in ends]).encode())

    def describe(self, index: int) -> str:
        return self.table.describe(int(self._rows[self._frame(index)]))

    def context(self, index: int, seed: int) -> tuple[list[bytes], np.ndarray]:
        """Return consecutive frames that end 1 to `len_traj_pred` steps before the sample, and the move from there.

        The move is (dx, dy, dyaw, steps / 128). dx and dy are in waypoints, scaled to [−1, 1] by the statistics.
        """
        longest = min(self.params.len_traj_pred, self._locate(index)[1] + 1)
        steps = int(np.random.default_rng([index, seed]).integers(1, longest + 1))
        last = self._frame(index) - steps
        move = displacement(self._poses[last], self._poses[last + steps])
        move[:2] = 2 * (move[:2] / self._spacing - self._low) / (self._high - self._low) - 1
        frames = [self.table.picture(int(row)) for row in self._rows[last + 1 - self.params.context_size : last + 1]]
        return frames, np.append(move, steps / TIME_UNIT).astype(np.float32)

    def _frame(self, index: int) -> int:
        trajectory, position = self._locate(index)
        return int(self._starts[trajectory]) + self.params.context_size + position


def _read_statistics(path: Path, spacing: float | None) -> tuple[np.ndarray, np.ndarray, float]:
    with as_unreadable(path, KeyError, TypeError, ValueError):
        stated = read_json(path)
        low, high = (np.array(stated[end], float).reshape(2) for end in ("min", "max"))
        spacing = spacing or float(stated["metric_waypoint_spacing"])
    if not (np.isfinite([*low, *high, spacing]).all() and (low < high).all() and spacing > 0):
        raise Unreadable(path, "each 'min' must be below its 'max', and 'metric_waypoint_spacing' above 0")
    return low, high, spacing
