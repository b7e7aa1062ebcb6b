"""Poses in the plane. A pose is (x, y, yaw), with yaw in radians from the x axis toward the y axis."""

import numpy as np

POSE_COLUMNS = ("position_x", "position_y", "yaw")  # in RAEv2's table


def displacement(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return (dx, dy, dyaw) in the frame of `start`: forward, to the left, and the turn within [−π, π)."""
    x, y, turn = np.moveaxis(end - start, -1, 0)
    cos, sin = np.cos(start[..., 2]), np.sin(start[..., 2])
    return np.stack([cos * x + sin * y, cos * y - sin * x, (turn + np.pi) % (2 * np.pi) - np.pi], -1)


def step_length_p90(poses: np.ndarray) -> float:
    """Return the 90th percentile of the distance between consecutive poses."""
    return float(np.quantile(np.linalg.norm(np.diff(poses[:, :2], axis=0), axis=1), 0.9))


def moved(start: np.ndarray, move: np.ndarray) -> np.ndarray:
    """Return the pose after a `displacement`."""
    forward, left, turn = np.moveaxis(move, -1, 0)
    cos, sin = np.cos(start[..., 2]), np.sin(start[..., 2])
    return start + np.stack([cos * forward - sin * left, sin * forward + cos * left, turn], -1)
