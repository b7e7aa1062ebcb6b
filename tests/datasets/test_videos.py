"""Ordinary videos whose packets are not simply their frames, and the colours that a player shows."""

from fractions import Fraction

import av
import numpy as np
import pytest
from clips import imported, numbered, numbers_of, write_video

from dreamloom import UserError

OPEN_GOP = "open-gop=1:keyint=12:min-keyint=12:bframes=3:b-adapt=0:scenecut=0:log-level=0"
SETTINGS = {
    "libx264": {"x264-params": OPEN_GOP.removesuffix(":log-level=0")},
    "libx265": {"x265-params": OPEN_GOP},
    "mpeg2video": {"bf": "2", "g": "12", "sc_threshold": "1000000000"},
    "libvpx": {"auto-alt-ref": "1", "lag-in-frames": "16"},
}


def encoded(path, codec, **options):
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=25, options=options or SETTINGS[codec].copy())
        stream.cctx.height, stream.cctx.width = 64, 96
        for number in range(30):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(numbered(number, (64, 96)), "rgb24")))
        file.mux(stream.encode())
    return path


def copied(source, path, first=0, hidden=0):
    """Copy the packets from `first` on, as `ffmpeg -c copy` does. An MP4 hides the `hidden` frames by an edit list."""
    path.parent.mkdir(exist_ok=True)
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        packets = [packet for packet in old.demux(video=0) if packet.size]
        packets = packets[[n for n, each in enumerate(packets) if each.is_keyframe][1] if first is None else first :]
        start = packets[0].pts + round(hidden / 25 / packets[0].time_base)
        for packet in packets:
            packet.pts, packet.dts, packet.stream = packet.pts - start, packet.dts - start, stream
            new.mux(packet)
    return path


def shown(path):
    return numbers_of(imported(path.parent, "dataset.strict=true").episode(0)["observation/video"])


def test_a_tag_in_another_encoding_and_a_pattern_in_the_name_do_no_harm(tmp_path):
    content = encoded(tmp_path / "plain.mp4", "libx264").read_bytes()
    assert b"Lavf" in content
    (path := tmp_path / "data" / "take %d.mp4").parent.mkdir()
    path.write_bytes(content.replace(b"Lavf", "Café".encode("latin-1")))
    assert list(shown(path)) == list(range(30))


@pytest.mark.parametrize("first", [None, 5], ids=["at an open GOP", "between keyframes"])
@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.ts", "libx265"), ("a.mpg", "mpeg2video")],
)
def test_a_video_trimmed_without_encoding_starts_at_its_first_whole_frame(tmp_path, name, codec, first):
    path = copied(encoded(tmp_path / ("a.ts" if name == "a.ts" else "a.mp4"), codec), tmp_path / "data" / name, first)
    assert shown(path) == list(range(12, 30))


def test_an_edit_list_hides_frames(tmp_path):
    path = copied(encoded(tmp_path / "whole.mp4", "libx264"), tmp_path / "data/a.mp4", hidden=7)
    assert shown(path) == list(range(7, 30))


@pytest.mark.parametrize(
    ("name", "codec", "options"), [("a.webm", "libvpx", {}), ("a.mts", "libx264", {"x264-params": "interlaced=1"})]
)
def test_videos_that_may_have_packets_without_a_frame(tmp_path, name, codec, options):
    assert shown(encoded(tmp_path / "data" / name, codec, **options)) == list(range(30))


def test_a_hidden_vp8_frame_is_no_frame(tmp_path):
    content = bytearray(encoded(tmp_path / "whole.ivf", "libvpx").read_bytes())
    with av.open(str(tmp_path / "whole.ivf")) as file:
        content[content.rindex(bytes(list(file.demux())[29]))] &= ~0x10  # the bit show_frame
    (path := tmp_path / "data/a.ivf").parent.mkdir()
    path.write_bytes(content)
    assert shown(path) == list(range(29))


def test_an_avi_marks_a_dropped_frame_with_an_empty_chunk(tmp_path):
    (path := tmp_path / "data/a.avi").parent.mkdir()
    with av.open(str(path), "w") as file:
        stream = file.add_stream("mjpeg", rate=10, width=48, height=32, pix_fmt="yuvj420p")
        for number in (0, 1, 2, 5, 6, 7):
            frame = av.VideoFrame.from_ndarray(numbered(number), "rgb24")
            frame.pts, frame.time_base = number, Fraction(1, 10)
            file.mux(stream.encode(frame))
    assert shown(path) == [0, 1, 2, 2, 5, 5, 6, 7]
    write_video(path, range(30), codec="mjpeg").write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(UserError, match="is cut"):
        shown(path)


@pytest.mark.parametrize("full_range", [False, True])
def test_colours_follow_the_videos_matrix_and_range(tmp_path, full_range):
    colour = np.array([200, 60, 30])
    luma = colour @ [0.2126, 0.7152, 0.0722]  # BT.709
    blue, red = (colour[2] - luma) / 1.8556, (colour[0] - luma) / 1.5748
    scales = np.array([1, 1, 1] if full_range else [219 / 255, 224 / 255, 224 / 255])
    levels = (scales * [luma, blue, red] + [0 if full_range else 16, 128, 128]).round().astype(np.uint8)
    (tmp_path / "data").mkdir()
    with av.open(str(tmp_path / "data/a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", rate=10, width=32, height=32, pix_fmt="yuv444p")
        stream.cctx.colorspace, stream.cctx.color_range = 1, 1 + full_range
        for _ in range(2):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.tile(levels[:, None, None], (32, 32)), "yuv444p")))
    np.testing.assert_allclose(imported(tmp_path / "data").episode(0)["observation/video"][0, 9, 9], colour, atol=2)
