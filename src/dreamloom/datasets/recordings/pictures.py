"""A camera whose frames are pictures in files or in a table."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from dreamloom.datasets.files import LFS_ADVICE, Unreadable, is_lfs_pointer
from dreamloom.datasets.images.decode import CorruptError, decode_picture
from dreamloom.datasets.recordings.recording import LONGEST_SIDE, Camera, Size

Key = TypeVar("Key")


def picture_camera(keys: Sequence[Key], read: Callable[[Key], Any], name: Callable[[Key], object]) -> Camera:
    """Return a camera with one frame for each key. `read(key)` returns its bytes, and `name(key)` is for errors."""

    def decode(key: Key, size: Size | None = None) -> np.ndarray:
        try:
            if is_lfs_pointer(content := read(key)):
                raise CorruptError(f"it is a Git LFS pointer. {LFS_ADVICE}")
            return decode_picture(content, size, LONGEST_SIDE)
        except (CorruptError, OSError) as error:
            raise Unreadable(str(name(key)), str(error)) from None

    height, width, _ = decode(keys[0]).shape
    return Camera((height, width, 3), lambda size: (decode(key, size) for key in keys))
