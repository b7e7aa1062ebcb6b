"""Camera intrinsics and extrinsics, from the nearest `calibration.json` above an episode."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, read_json
from dreamloom.datasets.recordings.recording import Size

FILE = "calibration.json"


class Calibrations:
    def __init__(self, root: Path) -> None:
        self.root, self._read = root, functools.lru_cache(64)(read_json)
        self._file_in = functools.lru_cache(64)(_file_in)

    def file_for(self, place: Path) -> Path | None:
        folders = (folder for folder in (place, *place.parents) if folder.is_relative_to(self.root))
        return next(filter(None, map(self._file_in, folders)), None)

    def for_camera(self, path: Path, camera: str, original: Size, stored: Size) -> dict[str, Any] | None:
        """Return the camera's calibration, with its intrinsics rescaled from the `original` to the `stored` size."""
        with as_unreadable(path, KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError):
            stated = self._read(path).get(camera)
            if stated is None:
                return None
            intrinsics, pose = (as_rows(stated[key], path, key) for key in ("intrinsics", "camera_to_world"))
            if intrinsics.shape != (3, 3) or pose.shape not in ((3, 4), (4, 4)):
                raise Unreadable(path, f"'{camera}' must have 3×3 intrinsics and a 4×4 camera_to_world")
            if min(intrinsics[0, 0], intrinsics[1, 1]) <= 0 or intrinsics[1, 0] or intrinsics[2].tolist() != [0, 0, 1]:
                raise Unreadable(path, f"the intrinsics of '{camera}' must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]")
            if not np.allclose(pose[:3, :3].T @ pose[:3, :3], np.eye(3), atol=0.02) or pose[3:, :3].any():
                raise Unreadable(path, f"the camera_to_world of '{camera}' must be a rotation and a position")
            height, width = stated.get("size", original)
            resized = resized_intrinsics(intrinsics, (height, width), stored)
        return {"intrinsics": resized, "camera_to_world": pose[:3].tolist()}


def _file_in(folder: Path) -> Path | None:
    return next((path for path in folder.glob("[cC]*") if path.name.lower() == FILE and path.is_file()), None)


def resized_intrinsics(intrinsics: np.ndarray, old: tuple[int, ...], new: tuple[int, ...]) -> list[list[float]]:
    """Return the intrinsics after resizing: x' = scale · (x + ½) − ½, as pixel centres are integers in OpenCV."""
    scale_y, scale_x = new[0] / old[0], new[1] / old[1]
    return ([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]] @ intrinsics).tolist()
