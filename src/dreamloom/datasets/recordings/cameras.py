"""Cameras, and those whose frames are picture files or the rows of an array."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dreamloom.datasets.files import Unreadable
from dreamloom.datasets.images.decode import CorruptError, decode_picture, picture_from
from dreamloom.datasets.recordings.array_files import Array
from dreamloom.envs.codecs import MIN_IMAGE_SIDE

LONGEST_SIDE = 8192
OVERSHOOT = 0.15  # how far resampling may take values past black and white, as a share of their span
_NOT_LIGHT = r"depth|disparity|distance|rgbd|segment|semantic|cloud|(?<![a-z])(seg|mask|normal|xyz|position)s?(?![a-z])"
_LIGHT = r"image|img|rgb|gr[ae]y|mono|pixels"

Key = TypeVar("Key")
Size = tuple[int, int]


class Camera(NamedTuple):
    shape: tuple[int, int, int]  # [H, W, C], upright
    frames: Callable[[Size], Iterator[np.ndarray]]  # at the given height and width
    resizable: bool = True  # false for an environment's own observations, which must keep their shape
    digest: bytes = b""  # of its encoded frames, where the reader has it without decoding them


def check_size(path: Path | str, height: int, width: int) -> None:
    if not all(0 < side <= LONGEST_SIDE for side in (height, width)):
        raise Unreadable(path, f"its frames are {width}×{height}, and a side must have 1 to {LONGEST_SIDE} pixels")


def picture_camera(keys: Sequence[Key], read: Callable[[Key], Any], name: Callable[[Key], object]) -> Camera:
    """Return a camera with one frame for each key. `read(key)` returns its bytes, and `name(key)` is for errors."""

    def decode(key: Key, size: Size | None = None) -> np.ndarray:
        try:
            return decode_picture(read(key), size, LONGEST_SIDE)
        except (CorruptError, OSError) as error:
            raise Unreadable(str(name(key)), str(error)) from None

    height, width, _ = decode(keys[0]).shape
    return Camera((height, width, 3), lambda size: (decode(key, size) for key in keys))


def is_depth_or_labels(name: str) -> bool:
    """Return whether a picture of this name holds depth, segmentation or other values that are not light."""
    return bool(re.search(_NOT_LIGHT, name.lower())) and not name.lower().endswith(("rgb", "color", "colour"))


def may_be_depth(name: str, array: Array) -> bool:
    """Return whether a picture has one channel of floats or wide integers, and a name that does not say it is grey."""
    return _frame_shape(array)[2:] == (1,) and array.dtype != np.uint8 and not re.search(_LIGHT, name.lower())


def is_picture(array: Array) -> bool:
    """Return whether the rows are grey, RGB or RGBA frames, or JPEG or PNG files in bytes of any kind."""
    if array.dtype.kind in "SO" or (len(array.shape) == 2 and array.dtype == np.uint8):
        return any(_bytes_of(row).startswith((b"\xff\xd8\xff", b"\x89PNG")) for row in array[:4].read())
    return bool(_frame_shape(array))


def black_and_white(arrays: Iterable[Array]) -> tuple[float, float]:
    """Return black and white for all these frames: the first usual range that holds them, or else their own."""
    low, high, usual = np.inf, -np.inf, [(0, 1), (-1, 1), (0, 255)]
    for array in arrays:
        usual += [(0, 65535)] * (array.dtype == np.uint16)
        with contextlib.suppress(Unreadable):  # Its episode is reported when it is read.
            for values in filter(len, (block[np.isfinite(block)] for block in array.blocks())):
                low, high = min(low, float(values.min())), max(high, float(values.max()))
    margin = OVERSHOOT * max(high - low, 0.01)
    return next((each for each in usual if each[0] - margin <= low and high <= each[1] + margin), (low, high))


def array_camera(
    parts: Sequence[Array], chosen: np.ndarray, levels: Callable[[], tuple[float, float]], flip: bool, bgr: bool
) -> Camera:
    """Return a camera of the `chosen` rows of the joined parts. `levels` gives black and white, except for uint8.

    `flip` says that frames are stored bottom row first, and `bgr` that encoded ones have red and blue swapped.
    """
    array, wanted = parts[0], set(chosen.tolist())
    for part in parts:
        part.check()

    def rows() -> Iterator[tuple[int, Any]]:
        every = enumerate(itertools.chain.from_iterable(block for part in parts for block in part.blocks()))
        return (each for each in every if each[0] in wanted)

    def frame(number: int, row: Any, size: Size | None) -> np.ndarray:
        try:
            if not _frame_shape(array):
                if (content := _bytes_of(row)).startswith(b"\xff\xd8") and b"\xff\xd9" not in content:
                    raise CorruptError("it is a cut JPEG")  # The zeros that pad it would decode as a picture.
                return decode_picture(content, size, LONGEST_SIDE)[..., :: -1 if bgr else 1]
            if row.dtype != np.uint8:
                if not np.isfinite(row).all():
                    raise CorruptError("it has NaN or infinite values")
                black, white = levels()
                row = ((row.astype(float) - black) * (255 / (white - black or 1))).clip(0, 255).round().astype(np.uint8)
            return picture_from(_channels_last(row), size or ())
        except CorruptError as error:
            raise Unreadable(f"{array.path}, {array.name}, frame {number}", str(error)) from None

    height, width, _ = _frame_shape(array) or frame(0, array[:1].read()[0], None).shape
    check_size(array.path, height, width)
    return Camera((height, width, 3), lambda size: (frame(*each, size)[:: -1 if flip else 1] for each in rows()))


def _frame_shape(array: Array) -> tuple[int, ...]:
    """Return [H, W, C] if the rows are frames of numbers, and otherwise ()."""
    if len(array.shape) not in (3, 4) or array.dtype.kind not in "biuf":
        return ()
    shape = _channels_last(np.broadcast_to(0, array.shape[1:])).shape
    return shape if shape[2] in (1, 3, 4) and min(shape[:2]) >= MIN_IMAGE_SIDE else ()


def _channels_last(frame: np.ndarray) -> np.ndarray:
    return frame[..., None] if frame.ndim == 2 else frame if frame.shape[2] <= 4 else np.moveaxis(frame, 0, 2)


def _bytes_of(row: Any) -> bytes:
    return row.tobytes() if isinstance(row, np.ndarray) else row if isinstance(row, bytes) else b""
