"""Frames from video files, chosen by their timestamps."""

import contextlib
import re
import zlib
from collections.abc import Iterator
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
    trimmed: bool  # whether its first packets may refer to frames that were cut off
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
            with as_unreadable(path, av.FFmpegError):
                self._timelines[path] = _probe(path)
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
        self._stream, self._scaler = _open(timeline.path), VideoReformatter()
        self._stream.cctx.thread_type = "AUTO"
        if not timeline.trimmed:  # The frames that it lacks would count as damage.
            self._stream.cctx.options = {"err_detect": "crccheck+bitstream+buffer+explode"}
        self._frames = _decode(self._stream, timeline.stamped)

    def __del__(self) -> None:
        if hasattr(self, "_stream"):  # PyAV's reference cycles would keep it open until garbage collection.
            self._stream.container.close()

    def picture(self, number: int, size: Size) -> np.ndarray:
        """Return an upright frame. A corrupt or lost frame also spoils the frames after it, up to the next keyframe."""
        timeline, stamps = self.timeline, self.timeline.stamps
        if timeline.stamped and number - self.number > SEEK_FRAMES and "mov" in self._stream.container.format.name:
            self._stream.container.seek(int(stamps[number - SEEK_FRAMES // 10]), stream=self._stream)
            self._frames = _decode(self._stream, True)
        while self.number < number and (frame := next(self._frames, None)):
            check_size(timeline.path, frame.height, frame.width)
            self._frame, expected, stamp = frame, self.number + 1, frame.pts if timeline.stamped else None
            self.number = expected if stamp is None else int(stamps.searchsorted(stamp, "right")) - 1
            self._is_corrupt = frame.is_corrupt or (
                not frame.key_frame and (self._is_corrupt or self.number > expected)
            )
        if self.number != number or self._is_corrupt:
            raise Unreadable(timeline.path, f"it is cut or damaged at frame {number + 1} of {len(stamps)}")
        transposed, rows, columns = timeline.orientation
        height, width = size[::-1] if transposed else size
        picture = self._scaler.reformat(self._frame, width, height, "rgb24", interpolation="AREA").to_ndarray()
        return (picture.swapaxes(0, 1) if transposed else picture)[::rows, ::columns]


def _decode(stream: Any, skip_errors: bool) -> Iterator[av.VideoFrame]:
    """Yield the frames. Errors before the first are always skipped, since a trimmed video starts with such packets."""
    started = False
    for packet in stream.container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if started and not skip_errors:
                raise
        else:
            started |= bool(frames)
            yield from frames


def is_video(path: Path) -> bool:
    """Return whether a file has a video's suffix. A .ts file may also be TypeScript, which has no zero bytes."""
    if path.suffix.lower() != ".ts" or not path.is_file():
        return path.suffix.lower() in SUFFIXES
    with as_unreadable(path), path.open("rb") as file:
        return b"\0" in file.read(1024) or is_lfs_pointer(path)


def _open(path: Path) -> Any:
    """Return the file's video stream."""
    if not path.is_file():
        raise Unreadable(path, "there is no such file")
    check_fetched(path)
    stream: Any = av.open(path, options=_OPTIONS).streams.best("video")
    if stream is None or stream.cctx is None:
        raise Unreadable(path, "it holds no video that can be decoded")
    return stream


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


def _probe(path: Path) -> Timeline:
    """Read the packets and the first frame. A video whose packets may not be its frames is decoded whole."""
    with _logged_errors() as errors, (stream := _open(path)).container as container:
        if not stream.cctx.width:
            raise Unreadable(path, f"its frames are damaged, or have a side above the limit of {LONGEST_SIDE}")
        is_avi = container.format.name == "avi"  # It has decoding times, not presentation times.
        packets: list[tuple[Any, ...]] = []  # the time, whether it is a keyframe, whether it is hidden, the checksum
        for each in (each for each in container.demux(stream) if each.size):
            if each.is_corrupt:
                raise Unreadable(path, f"it is cut or damaged at frame {len(packets) + 1}")
            packets.append((each.dts if is_avi else each.pts, each.is_keyframe, each.is_discard, zlib.crc32(each)))
    # Matroska's reader skips damaged clusters, which would pass for dropped frames, and only logs that.
    if damage := [message.strip() for _, source, message in errors if source == "matroska,webm"]:
        raise Unreadable(path, f"it is cut or damaged ({damage[0]})")
    every = [stamp for stamp, *_ in packets]
    stamps, checksums = ([packet[index] for packet in packets if not packet[2]] for index in (0, 3))
    with (stream := _open(path)).container:
        frames, codec = _decode(stream, False), stream.cctx.codec.canonical_name
        if (first := next(frames, None)) is None:
            raise Unreadable(path, "it has no frame that can be decoded")
        trimmed = not (_are_times(every) and packets[0][1] and every[0] == min(every))
        # VP8 has packets of hidden frames, and an interlaced video may have one for each field.
        if trimmed or codec == "vp8" or first.interlaced_frame:
            shown = [first.pts, *(frame.pts for frame in frames)]
            stamps = stamps[-len(shown) :] if is_avi else shown
        if len(stamps) < 2:
            raise Unreadable(path, "it has fewer than two frames")
        timed, rate = _are_times(stamps), stream.average_rate or stream.guessed_rate or 25
        times, unit = (np.sort(stamps), stream.time_base) if timed else (np.arange(len(stamps)), 1 / rate)
        orientation, width = _orientation(first), round(first.width * (stream.sample_aspect_ratio or 1))
        check_size(path, first.height, width)
        timeline = Timeline(
            path=path,
            shape=(width, first.height, 3) if orientation[0] else (first.height, width, 3),
            orientation=orientation,
            codec=codec,
            stamps=times,
            unit=float(unit),
            stamped=timed and not is_avi,
            trimmed=trimmed,
            checksums=np.array(checksums, "<u4"),
            is_depth=[each.bits > 8 for each in first.format.components] == [True],
        )
        _check_complete(timeline, stream, len(packets))
    return timeline


def _are_times(stamps: list[int | None]) -> bool:
    return None not in stamps and len(set(stamps)) == len(stamps)


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """Read the display matrix, by which a player shows the pixel (x, y) at (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    down, across = (b, c) if abs(b) > abs(a) else (d, a)
    return abs(b) > abs(a), -1 if down < 0 else 1, -1 if across < 0 else 1


def _check_complete(timeline: Timeline, stream: Any, packets: int) -> None:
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
    is_short = (stated or np.inf) > seconds + slack
    if stream.container.format.name == "avi":  # Its count includes the empty chunks that stand for repeated frames.
        is_short = timeline.stamps[-1] + np.diff(timeline.stamps).max() < stream.frames
    if packets < stream.frames and is_short:
        raise Unreadable(path, f"it is cut: it has {packets} of its {stream.frames} frames")
    if clock and stated and stated > seconds + 2 * slack:
        raise Unreadable(path, f"it is cut: it has {seconds:.1f} of its {stated:.1f} seconds")
