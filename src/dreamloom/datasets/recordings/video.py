"""Frames from video files, chosen by their timestamps."""

import contextlib
import re
import zlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from dreamloom.datasets.files import Unreadable, as_unreadable, check_fetched, is_lfs_pointer
from dreamloom.datasets.recordings.cameras import LONGEST_SIDE, Camera, Size, check_size

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".asf", ".ogv"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".dv", ".y4m", ".nut", ".ivf"),
)
# FFmpeg finds the format from the content, and playlists and the like would make it open other files or addresses.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf,dv,yuv4mpegpipe,nut,ivf",
    "protocol_whitelist": "file",
    "max_pixels": str((LONGEST_SIDE + 64) ** 2),
}
MAX_REPEATS = 100  # frames after resampling, for each frame in the file
SEEK_FRAMES = 300  # Up to this many unwanted frames are decoded rather than sought past.


class Timeline(NamedTuple):
    """A video's frame times and shape, read from its packets and its first frame."""

    path: Path
    shape: tuple[int, int, int]  # upright, in square pixels
    orientation: tuple[bool, int, int]  # whether to transpose a frame, then the step along its rows and its columns
    codec: str
    stamps: np.ndarray  # each frame's time in `unit` seconds, ascending
    unit: float
    stamped: bool  # false where frames have no times of their own and are counted instead
    checksums: np.ndarray  # of each frame's packet
    is_depth: bool  # one channel of more than 8 bits

    @property
    def times(self) -> np.ndarray:
        return self.times_of(slice(None))

    def times_of(self, numbers: np.ndarray | slice) -> np.ndarray:
        """Return the times of these frames, in seconds from the first frame."""
        return (self.stamps[numbers] - self.stamps[0]) * self.unit

    @property
    def fps(self) -> float:
        """The mean frame rate if the frames are evenly spaced, and otherwise the median rate."""
        times = self.times
        mean = times[-1] / (len(times) - 1)
        gaps = np.diff(times)
        even = np.abs(times / mean - np.arange(len(times))).max() < 0.5 and gaps.max() < 1.75 * mean
        return float(1 / (mean if even else np.median(gaps)))

    def nearest(self, times: np.ndarray) -> np.ndarray:
        """Return the indices of the frames nearest to these times."""
        wanted = self.stamps[0] + times / self.unit
        after = self.stamps.searchsorted(wanted.astype(np.int64), "right").clip(1, len(self.stamps) - 1)
        return after - (wanted - self.stamps[after - 1] <= self.stamps[after] - wanted)


class Videos:
    """The open files of one data set. Consecutive episodes in a file are decoded in one pass."""

    def __init__(self) -> None:
        self._timelines: dict[Path, Timeline] = {}
        self._decoders: dict[str, _Decoder] = {}

    def timeline(self, path: Path) -> Timeline:
        if path not in self._timelines:
            with as_unreadable(path, av.FFmpegError), _open(path) as container, _logged_errors() as errors:
                timeline = _probe(path, container)
            # Matroska's reader skips damaged clusters, which would pass for dropped frames, and only logs that.
            if damage := [message.strip() for _, source, message in errors if source == "matroska,webm"]:
                raise Unreadable(path, f"it is cut or damaged ({damage[0]})")
            self._timelines[path] = timeline
        return self._timelines[path]

    def camera(self, name: str, timeline: Timeline, numbers: np.ndarray, span: slice = slice(None)) -> Camera:
        """Return a camera of the frames with these indices, which must not decrease. `span` is the episode's frames."""

        def frames(size: Size) -> Iterator[np.ndarray]:
            decoder = self._decoders.pop(name, None)
            with as_unreadable(timeline.path, av.FFmpegError):
                if decoder is None or decoder.timeline is not timeline or decoder.number > numbers[0]:
                    decoder = _Decoder(timeline)
                for count, number in enumerate(numbers.tolist(), 1):
                    picture = decoder.picture(number, size)
                    if count == len(numbers) and number < len(timeline.stamps) - 1:
                        self._decoders[name] = decoder
                    yield picture

        return Camera(timeline.shape, frames, digest=timeline.checksums[span].tobytes())


class _Decoder:
    """Decodes one video, forward only. The file is closed when the decoder is deleted."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.number, self._is_corrupt = timeline, -1, False
        self._container, self._scaler = _open(timeline.path), VideoReformatter()
        self._stream = _video_stream(timeline.path, self._container)
        self._stream.thread_type = "AUTO"
        self._stream.codec_context.options = {"err_detect": "crccheck+bitstream+buffer+explode"}
        self._frames = self._decode()

    def __del__(self) -> None:
        if hasattr(self, "_container"):  # PyAV's reference cycles would keep it open until garbage collection.
            self._container.close()

    def picture(self, number: int, size: Size) -> np.ndarray:
        """Return an upright frame. A corrupt or lost frame also spoils the frames after it, up to the next keyframe."""
        timeline, stamps = self.timeline, self.timeline.stamps
        if timeline.stamped and number - self.number > SEEK_FRAMES and "mov" in self._container.format.name:
            self._container.seek(int(stamps[number - SEEK_FRAMES // 10]), stream=self._stream)
            self._frames = self._decode()
        while self.number < number and (frame := next(self._frames, None)):
            check_size(timeline.path, frame.height, frame.width)
            self._frame, expected, known = frame, self.number + 1, timeline.stamped and frame.pts is not None
            self.number = int(stamps.searchsorted(frame.pts, "right")) - 1 if known else expected
            self._is_corrupt = frame.is_corrupt or (
                not frame.key_frame and (self._is_corrupt or self.number > expected)
            )
        if self.number != number or self._is_corrupt:
            raise Unreadable(timeline.path, f"it is cut or damaged at frame {number + 1} of {len(stamps)}")
        transposed, rows, columns = timeline.orientation
        height, width = size[::-1] if transposed else size
        picture = self._scaler.reformat(self._frame, width, height, "rgb24", interpolation="AREA").to_ndarray()
        return (picture.swapaxes(0, 1) if transposed else picture)[::rows, ::columns]

    def _decode(self) -> Iterator[av.VideoFrame]:
        """Yield the frames that can be decoded. Only timestamps can show which are missing."""
        for packet in self._container.demux(self._stream):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if not self.timeline.stamped:
                    raise


def is_video(path: Path) -> bool:
    """Return whether a file has a video's suffix. A .ts file may also be TypeScript, which has no zero bytes."""
    if path.suffix.lower() != ".ts" or not path.is_file():
        return path.suffix.lower() in SUFFIXES
    with as_unreadable(path), path.open("rb") as file:
        return b"\0" in file.read(1024) or is_lfs_pointer(path)


def _open(path: Path) -> Any:
    if not path.is_file():
        raise Unreadable(path, "there is no such file")
    check_fetched(path)
    return av.open(str(path.absolute()), options=_OPTIONS, metadata_errors="replace")


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[tuple[int, str, str]]]:
    level, skips = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as logs:
            yield logs
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips)


def _video_stream(path: Path, container: Any) -> Any:
    stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise Unreadable(path, "it holds no video that can be decoded")
    return stream


def _probe(path: Path, container: Any) -> Timeline:
    stream, first, stamps, checksums, packets = _video_stream(path, container), None, [], [], 0
    if not stream.width:
        raise Unreadable(path, f"its frames are damaged, or have a side above the limit of {LONGEST_SIDE}")
    check_size(path, stream.height, stream.width)
    stream.codec_context.thread_count = 1
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise Unreadable(path, f"it is cut or damaged at frame {packets + 1}")
        if first is None:  # The display matrix is available only on a decoded frame.
            first = next(iter(packet.decode()), None)
        packets += bool(packet.size)
        if packet.size and not packet.is_discard:
            stamps.append(packet.pts)
            checksums.append(zlib.crc32(packet))
    if first is None or len(stamps) < 2:
        raise Unreadable(path, "it has fewer than two frames")
    # An AVI has decoding times, not presentation times.
    stamped = None not in stamps and len(set(stamps)) == len(stamps) and container.format.name != "avi"
    unit = float(stream.time_base if stamped else 1 / (stream.average_rate or stream.guessed_rate or Fraction(25)))
    orientation, width = _orientation(first), round(first.width * (stream.sample_aspect_ratio or 1))
    check_size(path, first.height, width)
    shape = (width, first.height, 3) if orientation[0] else (first.height, width, 3)
    ordered, codec = np.sort(stamps) if stamped else np.arange(len(stamps)), stream.codec_context.codec.canonical_name
    is_depth = [each.bits > 8 for each in first.format.components] == [True]
    timeline = Timeline(path, shape, orientation, codec, ordered, unit, stamped, np.array(checksums, "<u4"), is_depth)
    _check_complete(timeline, container, stream, packets)
    return timeline


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Read the display matrix, by which a player shows the pixel (x, y) at (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    down, across = (b, c) if abs(b) > abs(a) else (d, a)
    return abs(b) > abs(a), -1 if down < 0 else 1, -1 if across < 0 else 1


def _check_complete(timeline: Timeline, container: Any, stream: Any, packets: int) -> None:
    """Refuse a video that is shorter than its header states. A truncated file often decodes without an error."""
    path, seconds = timeline.path, timeline.times[-1]
    if seconds * timeline.fps > MAX_REPEATS * packets:
        raise Unreadable(path, f"its {packets} frames are spread too unevenly, over {seconds:.0f} s")
    # An edit list may hide frames of a complete file, but the stated duration then excludes them too.
    stated = float(stream.duration * stream.time_base) if stream.duration else None
    if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        stated = sum(float(part) * scale for part, scale in zip(clock.groups(), (3600, 60, 1), strict=True))
        stated -= timeline.stamps[0] * timeline.unit
    slack = 1.5 * np.diff(timeline.times).max()
    if packets < stream.frames and (container.format.name == "avi" or (stated or np.inf) > seconds + slack):
        raise Unreadable(path, f"it is cut: it has {packets} of its {stream.frames} frames")
    if clock and stated and stated > seconds + 2 * slack:
        raise Unreadable(path, f"it is cut: it has {seconds:.1f} of its {stated:.1f} seconds")
