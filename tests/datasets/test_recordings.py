"""Each format, read into a store."""

import itertools
import json
import os
import pickle
import shutil
import warnings

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from clips import (
    LFS_POINTER,
    accounted,
    imported,
    jpeg,
    numbered,
    numbers_of,
    raw_actions,
    write_json,
    write_lerobot,
    write_parquet,
    write_trajectory,
    write_video,
)
from gymnasium import spaces
from helpers import REAL, Crash, cli, needs_real_data, stored_episodes
from pictures import write

from dreamloom import UserError
from dreamloom.cli.datasets import import_dataset, inspect
from dreamloom.data.store import EpisodeStore
from dreamloom.datasets.recordings import video
from dreamloom.envs.spaces import Spaces
from dreamloom.report.formatting import render


def shown(store, number, camera="video"):
    return numbers_of(store.episode(number)[f"observation/{camera}"])


def names(store):
    return [metadata["name"] for metadata in store.all_metadata()]


def change_columns(data, columns):
    path = next(data.glob("data/*/*.parquet"))
    write_parquet(path, pq.read_table(path).to_pydict() | columns)


def change_episodes(data, **columns):
    path = next(data.glob("meta/episodes/*/*.parquet"))
    named = {f"videos/{TestLeRobot.CAMERA}/{key}": values for key, values in columns.items()}
    write_parquet(path, pq.read_table(path).to_pydict() | named)


class TestVideos:
    def test_less_common_containers_are_read_and_other_files_are_named(self, tmp_path):
        codecs = {"a.ts": "libx264", "b.3gp": "libx264", "c.mxf": "mpeg2video", "d.nut": "ffv1", "e.y4m": "rawvideo"}
        for name, codec in codecs.items():
            write_video(tmp_path / "data" / name, range(9), fps=25, codec=codec)
        for name in ("f.h264", "g.H264", "code.ts", "thumb.jpg"):
            write(tmp_path / "data" / name, b"text")
        store = imported(tmp_path / "data")
        assert names(store) == list(codecs) and all(shown(store, n) == list(range(9)) for n in range(5))
        text = render("dataset.txt", inspect(tmp_path / "data", []))
        assert "Warning: 2 .h264 file(s) are passed over" in text and "1 file(s): .jpg, not part of an episode" in text

    @pytest.mark.parametrize(
        "files",
        [
            {"videos/é.mp4.txt": "one", "videos/2_caption.txt": "two"},
            {"captions/E\u0301.txt": "one", "videos/2.caption": "two"},
            {"videos/é.json": '{"Caption": "one", "width": 48}', "metas/2.json": '{"prompt": "two", "box": [1, 2]}'},
            {"videos/metadata.jsonl": '{"file_name": "2.mp4", "text": "two"}\n{"file_name": "é.mp4", "text": "one"}'},
            {"metadata.csv": "My clips\nfile_name;caption\nvideos\\2.mp4;two\n./videos/é.mp4;one"},
            {"list.tsv": "video_id\tlabel\n2\ttwo\n/home/me/videos/é.mp4\tone"},
            {"annotations/captions.json": '{"2.mp4": "two", "é": ["one", "uno"]}'},
            {"prompts.txt": "two\none\n", "videos.txt": "videos/2.mp4\nvideos/é.mp4"},
        ],
        ids=lambda files: ascii(next(iter(files))),
    )
    def test_each_usual_way_pairs_a_video_with_its_text(self, tmp_path, files):
        for name in ("2", "é"):
            write_video(tmp_path / f"data/videos/{name}.mp4", range(3))
        for name, text in files.items():
            write(tmp_path / "data" / name, text.encode())
        store = imported(tmp_path / "data")
        assert [each["text"] for each in store.all_metadata()] == ["two", "one"]
        summary = inspect(store.path, [])
        assert not summary["warnings"] and "files" not in accounted(summary, "skipped")

    def test_captions_and_tables_without_a_video_are_named(self, tmp_path):
        for name in ("train/1.mp4", "val/2.mp4"):
            write_video(tmp_path / name, range(3))
        write(tmp_path / "train/metadata.csv", b"file_name,text\n1.mp4,one\n2.mp4,two")
        write(tmp_path / "val/3.csv", b"1\n2")
        write(tmp_path / "videos.txt", b"train/1.mp4\nval/2.mp4")
        summary = inspect(tmp_path, [])
        assert summary["with_text"] == 1
        assert "line 3 (2.mp4)" in summary["warnings"][0] and "3.csv" in summary["warnings"][2]

    def test_files_in_any_container_come_in_numeric_order_without_actions(self, tmp_path):
        data = tmp_path / "my clips é"
        for name in ("10.MP4", "2.mkv", "3.avi", "val/1.mov"):
            write_video(data / name, range(12))
        write(data / "._2.mkv", b"junk")
        write(data / "2.txt", "\ufeffopen the\r\ndoor".encode())
        store = imported(data)
        assert names(store) == ["2.mkv", "3.avi", "10.MP4", "val/1.mov"]
        assert all(shown(store, number) == list(range(12)) for number in range(4))
        assert [(each["text"], each["heldout"]) for each in store.all_metadata()[::3]] == [
            ("open the door", 0),
            ("", 1),
        ]
        assert store.spec.action.width == 0 and inspect(data / "2.mkv", [])["with_text"] == 1

    def test_folders_are_episodes_with_cameras_at_their_own_rates_and_sizes(self, tmp_path):
        data = tmp_path / "data"
        write_video(data / "a/wrist.mp4", range(12), fps=20)
        write_video(data / "a/top.mp4", [numbered(n, (64, 128)) for n in range(6)])
        write_video(data / "b/top.mp4", range(6))
        write(data / "a/actions.csv", b"action\n0\n2\n1\n1\n3\n")
        store = imported(data, "training.image_size=64")
        assert shown(store, 0, "wrist") == [0, 2, 4, 6, 8, 10] and shown(store, 0, "top") == list(range(6))
        assert [store.field_shapes(n) for n in (0, 1)] == [
            {"top": (32, 64, 3), "wrist": (32, 48, 3)},
            {"top": (32, 48, 3)},
        ]
        assert store.spec.action.classes == (4,) and raw_actions(store, 0).tolist() == [0, 2, 1, 1, 3]
        assert "1 of 2 episodes have no actions, such as b" in inspect(data, [])["warnings"][0]
        assert inspect(data, ["dataset.params.episodes=files"])["episodes"] == 3
        assert inspect(data, ["dataset.params.cameras=[top]"])["cameras"] == ["top"]
        with pytest.raises(UserError, match="'wrst', which no episode has"):
            inspect(data, ["dataset.params.cameras=[top,wrst]"])

    @pytest.mark.parametrize("mirrored", [False, True])
    @pytest.mark.parametrize("degrees", [0, 90, -90, 180])
    def test_a_video_is_oriented_as_a_player_shows_it(self, tmp_path, degrees, mirrored):
        upright = np.zeros((32, 48, 3), np.uint8)
        upright[:16, :16] = 255
        # FFmpeg's angle is the counterclockwise turn that a player gives the stored frames, before it mirrors them.
        stored = np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90)
        write_video(tmp_path / "data/a.mp4", [stored] * 2, rotation=degrees, mirrored=mirrored)
        np.testing.assert_allclose(imported(tmp_path / "data").episode(0)["observation/video"][0], upright, atol=30)

    @pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
    @pytest.mark.parametrize("frame", [1, 20, 39])
    def test_a_corrupt_frame_never_becomes_data(self, tmp_path, name, frame):
        write_video(tmp_path / "data/good.mp4", range(3))
        noise = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8)
        with av.open(path := write_video(tmp_path / "data" / name, noise, codec="mpeg4")) as file:
            packet = bytes(list(file.demux())[frame])
        write(path, path.read_bytes().replace(packet, packet[:40] + bytes(len(packet) - 40)))
        assert names(imported(path.parent)) == ["good.mp4"]
        with pytest.raises(UserError, match=f"{name} cannot be used"):
            imported(path.parent, "dataset.strict=true")

    def test_a_damaged_matroska_cluster_does_not_pass_for_dropped_frames(self, tmp_path):
        with av.open(path := write_video(tmp_path / "a.mkv", range(200), fps=5)) as file:
            start = list(file.demux())[90].pos - 8
        write(path, (content := path.read_bytes())[:start] + bytes(32) + content[start + 32 :])
        with pytest.raises(UserError, match="cut or damaged"):
            inspect(tmp_path, [])

    @pytest.mark.parametrize(
        ("files", "episodes"),
        [
            ("clip_000 clip_001", 4),
            ("front_take1 front_take2", 4),
            ("cam0 cam1", 2),
            ("left_wrist top depth", 2),
            ("0 1", None),
            ("walk jump", None),
            ("front_1 front_2", None),
        ],
    )
    def test_recurring_names_are_cameras_only_if_they_say_so(self, tmp_path, files, episodes):
        for folder, name in itertools.product("ab", files.split()):
            write_video(tmp_path / folder / f"{name}.mp4", range(3))
        if episodes:
            summary = inspect(tmp_path, [])
            assert (summary["episodes"], len(summary["cameras"])) == (episodes, 4 // episodes)
        else:
            with pytest.raises(UserError, match=r"dataset\.params\.episodes=folders"):
                inspect(tmp_path, [])
            assert inspect(tmp_path, ["dataset.params.episodes=folders"])["episodes"] == 2

    @pytest.mark.parametrize(
        ("files", "refused"),
        [
            ("front wrist", True),
            ("ep0_cam0 ep0_cam1 ep1_cam0 ep1_cam1", True),
            ("top/ep0 top/ep1 left_wrist/ep0 left_wrist/ep1", True),
            ("clip_0 clip_1 actions", True),
            ("walk_left walk_right", False),
            ("cam0_take1 cam0_take2 cam_001 cam_002", False),
        ],
    )
    def test_files_that_may_be_views_of_one_episode_are_refused(self, tmp_path, files, refused):
        for name in files.split():
            if name == "actions":
                write_json(tmp_path / "actions.json", [0, 1])
            else:
                write_video(tmp_path / f"{name}.mp4", range(3))
        if refused:
            with pytest.raises(UserError, match=r"dataset\.params\.episodes=files"):
                inspect(tmp_path, [])
        summary = inspect(tmp_path, ["dataset.params.episodes=files"] * refused)
        assert summary["episodes"] == len(list(tmp_path.rglob("*.mp4")))

    def test_cameras_beside_their_actions_may_repeat_the_episodes_name(self, tmp_path):
        for episode, camera in itertools.product(("ep0", "ep1"), ("front", "wrist")):
            write_video(tmp_path / episode / f"{episode}_{camera}.mp4", range(3))
            write_json(tmp_path / episode / "actions.json", [0, 1])
            write_json(tmp_path / episode / f"{episode}_{camera}.json", {"exposure": 3})
        assert [inspect(tmp_path, [])[key] for key in ("episodes", "with_actions")] == [2, 2]

    def test_a_variable_rate_is_resampled_with_its_actions(self, tmp_path):
        times = [0, 0.1, 0.2, 0.3, 0.6, 0.7, 0.73, 0.76, 0.8, 0.9, 1.0]
        write_video(tmp_path / "data/a.mp4", range(11), times=times)
        assert shown(imported(tmp_path / "data"), 0) == [0, 1, 2, 3, 3, 4, 4, 5, 8, 9, 10]
        write_json(tmp_path / "data/a.json", np.arange(0.5, 11).tolist())
        actions = raw_actions(imported(tmp_path / "data"), 0).ravel() - 0.5
        assert actions[:7] == pytest.approx([0, 1, 2, 3, 3, 3, 4], abs=1e-5)

    def test_bad_files_are_named_and_skipped_or_fatal(self, tmp_path):
        data = tmp_path / "data"
        noise = np.random.default_rng(0).integers(0, 256, (90, 32, 32, 3), np.uint8)
        write_video(data / "good.mp4", range(5))
        for name, options in (("cut.mp4", {}), ("cut-fast.mp4", {"movflags": "faststart"}), ("cut.mkv", {})):
            path = write_video(data / name, noise, **options)
            os.truncate(path, path.stat().st_size // 2)
        content = bytearray(write_video(data / "holed.mp4", noise).read_bytes())
        start = len(content) * 8 // 10
        content[start : start + 8000] = b"\xff" * 8000
        write(data / "holed.mp4", content)
        write(data / "empty.mp4", b"")
        write(data / "playlist.mp4", b"ffconcat version 1.0\nfile good.mp4\n")
        write_video(data / "wide.mp4", np.zeros((2, 16, 8208, 3), np.uint8))
        store = imported(data)
        skipped = json.loads((store.path / "import.json").read_text())["skipped"]
        assert names(store) == ["good.mp4"] and store.rows == 5 and len(skipped) == 7
        assert all(name in reason for name, reason in skipped.items())
        assert "is cut" in skipped["cut-fast.mp4"] and "is cut" in skipped["cut.mkv"] and "8192" in skipped["wide.mp4"]
        with pytest.raises(UserError, match=r"cut-fast\.mp4 cannot be used"):
            imported(data, "dataset.strict=true")

    def test_folders_may_not_nest_without_end(self, tmp_path):
        write_video(tmp_path / "a/b.mp4", range(3))
        (tmp_path / "a/again").symlink_to(tmp_path)
        assert inspect(tmp_path, [])["episodes"] == 1
        tmp_path.joinpath(*"x" * 17).mkdir(parents=True)
        with pytest.raises(UserError, match="more than 16 folders deep"):
            inspect(tmp_path, [])


class TestLeRobot:
    CAMERA = "observation.images.top"

    def test_fifty_episodes_in_one_file_with_jitter_and_a_dropped_frame_take_one_pass(self, tmp_path, monkeypatch):
        data, opened, real_open = write_lerobot(tmp_path / "data", 50, dropped=101), [], av.open
        monkeypatch.setattr(av, "open", lambda *args, **options: opened.append(args) or real_open(*args, **options))
        store = imported(data)
        frames = [frame for number in range(50) for frame in shown(store, number, self.CAMERA)]
        assert frames.pop(101) in (100, 102) and frames == [n for n in range(200) if n != 101]
        assert len(opened) == 3  # for its timestamps, for its first frame, and to decode
        np.testing.assert_allclose(raw_actions(store, 49), [[196, -196], [197, -197], [198, -198]], atol=1e-3)
        assert "lacks some frames" in inspect(data, [])["warnings"][0]

    @pytest.mark.parametrize("options", [{"shared": False}, {"codec": "libsvtav1", "size": (64, 64)}])
    def test_both_versions_and_av1(self, tmp_path, options):
        store = imported(write_lerobot(tmp_path / "data", splits={"train": "0:2", "test": "2:3"}, **options))
        episode = store.episode(2)
        assert shown(store, 2, self.CAMERA) == [8, 9, 10, 11] and episode["reward"].tolist() == [0, 1, 1, 2]
        assert episode["observation/state"].ravel().tolist() == [4, 4.5, 5, 5.5]
        assert [(each["text"], each["heldout"]) for each in store.all_metadata()] == [
            ("push", 0),
            ("pull", 0),
            ("push", 1),
        ]

    def test_two_episodes_that_claim_the_same_frames_are_refused(self, tmp_path):
        change_episodes(write_lerobot(tmp_path), from_timestamp=[0, 0.4, 0.6])
        with pytest.raises(UserError, match="episode 1 and episode 2 both claim"):
            inspect(tmp_path, [])

    def test_an_episode_may_end_at_its_last_frame(self, tmp_path):
        change_episodes(data := write_lerobot(tmp_path / "data"), to_timestamp=[0.3, 0.7, 1.1])
        store = imported(data)
        assert [frame for number in range(3) for frame in shown(store, number, self.CAMERA)] == list(range(12))

    def test_tasks_that_change_are_kept_in_their_order(self, tmp_path):
        change_columns(data := write_lerobot(tmp_path / "data", 1), {"task_index": [1, 1, 0, 0]})
        assert imported(data).metadata(0)["text"] == "pull; push"

    def test_joints_are_matched_by_name_across_sets(self, tmp_path):
        for folder, order in (("a", 1), ("b", -1)):
            joints = {"dtype": "float32", "names": {"motors": ["pan", "lift"][::order]}}
            features = {self.CAMERA: {"dtype": "video"}, "action": joints, "observation.state": joints}
            data = write_lerobot(tmp_path / "data" / folder, 1, features=features)
            change_columns(data, dict.fromkeys(("action", "observation.state"), [[1.0, 7.0][::order]] * 4))
        write_lerobot(tmp_path / "data/other", 1)
        store = imported(tmp_path / "data", "dataset.params.cameras=[]")
        assert store.episode(1)["observation/state"][0].tolist() == raw_actions(store, 1)[0, :2].tolist() == [1, 7]
        assert store.spec.spaces["observation_names"] == {"state": ["pan", "lift"], "state_2": ["state"]}
        assert store.spec.spaces["action_components"] == ["pan", "lift", "action 0", "action 1"]

    def test_a_corrupt_frame_costs_only_the_episodes_that_depend_on_it(self, tmp_path):
        data = write_lerobot(tmp_path / "data", 3, 12)
        noise = np.random.default_rng(0).integers(0, 256, (36, 32, 32, 3), np.uint8)
        with av.open(path := write_video(next(data.rglob("*.mp4")), noise, codec="mjpeg")) as file:
            packet = bytes(list(file.demux())[15])
        write(path, path.read_bytes().replace(packet, bytes(len(packet))))
        assert names(imported(data)) == ["episode 0", "episode 2"]

    def test_a_set_with_damaged_metadata_is_skipped_beside_others(self, tmp_path):
        write_lerobot(tmp_path / "a", 2)
        write(write_lerobot(tmp_path / "b") / "meta/info.json", b"{")
        summary = inspect(tmp_path, [])
        assert summary["episodes"] == 2 and "b/meta/info.json" in summary["warnings"][0]

    def test_pictures_within_the_table(self, tmp_path):
        data = write_lerobot(tmp_path / "data", 1, shared=False, features={"eye": {"dtype": "image"}})
        cells = [{"bytes": jpeg(numbered(n)), "path": "x.jpg"} for n in (5, 6, 7, 8)]
        write_parquet(data / "data/chunk-000/episode_000000.parquet", {"eye": cells, "action": [0.5] * 4})
        assert shown(imported(data), 0, "eye") == [5, 6, 7, 8]

    def test_a_video_that_does_not_match_costs_only_the_episodes_that_it_affects(self, tmp_path):
        data = write_lerobot(tmp_path / "data")
        write_video(next(data.rglob("*.mp4")), range(8))
        summary = inspect(data, [])
        assert summary["episodes"] == 2 and "file-002.mp4: episode 2 runs from" in summary["warnings"][0]
        data = write_lerobot(tmp_path / "own files", shared=False)
        write_video(next(data.rglob("*000001.mp4")), range(12))
        assert "000001.mp4: episode 1 runs from" in inspect(data, [])["warnings"][0]

    @pytest.mark.parametrize(
        ("template", "message"),
        [
            ("../secret.mp4", "lies outside"),
            ("/etc/secret.mp4", "lies outside"),
            ("..\\secret.mp4", "lies outside"),
            ("link.mp4", "lies outside"),
            ("{video_key.__class__}.mp4", "not known"),
            ("{file_index:999999999d}.mp4", "not known"),
        ],
    )
    def test_a_path_may_not_lead_out_of_the_folder(self, tmp_path, template, message):
        data = write_lerobot(tmp_path / "data", video_path=template)
        (data / "link.mp4").symlink_to(write_video(tmp_path / "secret.mp4", range(12)))
        with pytest.raises(UserError, match=rf"info\.json.*{message}"):
            inspect(data, [])

    @pytest.mark.parametrize(("lost", "last"), [(1, [0, 1, 2, 3, 4, 5, 6, 6]), (3, None)])
    def test_rows_beyond_an_episodes_frames_do_not_show_the_next_ones(self, tmp_path, lost, last):
        data = write_lerobot(tmp_path / "data", 2, 8)
        path = next(data.glob("meta/episodes/*/*.parquet"))
        cut, key = 0.8 - lost / 10, f"videos/{self.CAMERA}"
        spans = {f"{key}/from_timestamp": [0, cut], f"{key}/to_timestamp": [cut, cut + 0.8]}
        write_parquet(path, pq.read_table(path).to_pydict() | spans)
        assert shown(imported(data), 0, self.CAMERA) == (last or list(range(5, 13)))
        assert ("lacks some" if last else "episode 0 runs from") in inspect(data, [])["warnings"][0]

    def test_the_quirks_of_converted_sets(self, tmp_path):
        """Rows lie in another file than is listed, the last repeats its reward, and there is a depth camera."""
        features = {self.CAMERA: {"dtype": "video"}, "depth": {"dtype": "image", "shape": [32, 48, 1]}}
        data = write_lerobot(tmp_path / "data", 2, features=features)
        path = next(data.glob("data/*/*.parquet"))
        more = {"next.done": [False, False, True, True] * 2, "observation.environment_state": [7.0] * 8}
        table = pa.table(pq.read_table(path).to_pydict() | more)
        pq.write_table(table[:4], path)
        pq.write_table(table[4:], path.with_name("file-001.parquet"))
        episode = imported(data).episode(1)
        assert episode["reward"].tolist() == [0, 1, 1, 1] and episode["observation/state"][0].tolist() == [2, 7]
        assert "'depth' is left out" in inspect(data, [])["warnings"][0]

    @pytest.mark.parametrize("shared_blobs", [False, True])
    def test_a_snapshot_of_the_hub_cache_may_link_to_its_blobs(self, tmp_path, shared_blobs):
        repository = tmp_path / "hub/datasets--lab--arm"
        data = write_lerobot(repository / "snapshots/abc")
        shutil.copytree(data, repository / "snapshots/older")
        write(repository / "refs/main", b"abc")
        for number, path in enumerate([path for path in data.rglob("*") if path.is_file()]):
            for blob in [repository / f"blobs/{number}", tmp_path / f"hub/blobs/0f/{number}"][: 1 + shared_blobs]:
                blob.parent.mkdir(parents=True, exist_ok=True)
                path.symlink_to(os.path.relpath(path.rename(blob), path.parent))
                path = blob
        assert [inspect(path, [])["frames"] for path in (data, repository)] == [12, 12]

    def test_depth_in_any_form_is_named_as_left_out(self, tmp_path):
        features = {self.CAMERA: {"dtype": "video"}, "observation.depth": {"dtype": "uint16", "shape": [2, 2]}}
        features["range"] = {"dtype": "video", "video_info": {"video.is_depth_map": True}}
        features["z"] = {"dtype": "video", "info": {"is_depth_map": True}}
        features["wrist_depth"] = {"dtype": "video", "shape": [32, 48, 3]}
        data = write_lerobot(tmp_path / "data", 1, features=features)
        change_columns(data, {"observation.depth": [[[1, 2], [3, 4]]] * 4, "observation.effort": [1.0] * 4})
        summary = inspect(data, [])
        assert list(summary["fields"]) == [self.CAMERA, "state"]
        assert accounted(summary, "skipped")["columns"] == {"depth or segmentation": 4, "not modelled": 1}
        assert sum("is left out" in warning for warning in summary["warnings"]) == 5

    @pytest.mark.parametrize(
        ("more", "terminated"),
        [
            ({}, [False, False]),
            ({"next.success": [0, 0, 0, 1, 0, 0, 0, 0]}, [True, False]),
            ({"next.truncated": [0, 0, 0, 1, 0, 0, 0, 0]}, [False, True]),
            ({"next.terminated": [0, 0, 0, 1, 0, 0, 0, 0]}, [True, False]),
        ],
    )
    def test_a_time_limit_is_a_truncation(self, tmp_path, more, terminated):
        data = write_lerobot(tmp_path / "data", 2)
        change_columns(data, {"next.done": [False, False, False, True] * 2} | more)
        store = imported(data)
        assert [store.end(number) == "terminated" for number in (0, 1)] == terminated

    def test_an_episode_that_is_done_before_the_longest_terminated(self, tmp_path):
        data = write_lerobot(tmp_path / "data", 2, shared=False)
        for path, length in zip(sorted(data.rglob("*.parquet")), (3, 4), strict=True):
            columns = pq.read_table(path)[:length].to_pydict()
            write_parquet(path, columns | {"next.done": np.arange(length) == length - 1})
        write(data / "meta/episodes.jsonl", b'{"episode_index": 0, "length": 3}\n{"episode_index": 1, "length": 4}')
        assert list(map(imported(data).end, (0, 1))) == ["terminated", "truncated"]

    def test_the_state_is_stored_once_beside_its_parts_and_compared_with_its_metadata(self, tmp_path):
        features = {
            self.CAMERA: {"dtype": "video"},
            "action": {"dtype": "float32", "shape": [3]},
            "gone": {"dtype": "bool"},
        }
        data = write_lerobot(tmp_path / "data", 1, features=features, total_frames=5)
        parts = {"observation.state.arm": [1.0] * 4, "observation.state.grip": [2.0] * 4}
        change_columns(data, {"observation.state": [[1.0, 2.0]] * 4} | parts)
        assert imported(data).episode(0)["observation/state"].tolist() == [[1, 2]] * 4
        frames, width, column = inspect(data, [])["warnings"]
        assert "counts 5 frames" in frames and "3 number(s), and it has 2" in width and "column gone" in column

    @pytest.mark.parametrize("cut", ["meta/episodes.jsonl", "data/chunk-001/episode_000002.parquet"])
    def test_an_interrupted_recording_of_v2_keeps_its_whole_episodes(self, tmp_path, cut):
        data = write_lerobot(tmp_path / "data", shared=False)
        os.truncate(data / cut, (data / cut).stat().st_size - 9)
        summary = inspect(data, [])
        assert summary["episodes"] == 2 and cut in summary["warnings"][0]
        assert sum(accounted(summary, "skipped")["episodes"].values()) == 1
        with pytest.raises(UserError, match="cannot be used"):
            inspect(data, ["dataset.strict=true"])

    def test_an_interrupted_recording_of_v3_keeps_its_whole_episodes(self, tmp_path):
        """LeRobot writes a Parquet file's footer only when it closes the file."""
        data = write_lerobot(tmp_path / "data")
        listed, rows = next(data.glob("meta/episodes/*/*")), next(data.glob("data/*/*"))
        for path, whole in ((listed, 2), (rows, 8)):
            table = pq.read_table(path)
            pq.write_table(table[:whole], path)
            pq.write_table(table[whole:], last := path.with_name("file-001.parquet"))
            os.truncate(last, last.stat().st_size - 9)
        summary = inspect(data, [])
        assert summary["episodes"] == 2 and "interrupted" in summary["warnings"][0]
        os.truncate(listed, 50)
        assert shown(imported(data), 1, self.CAMERA) == [4, 5, 6, 7]
        os.truncate(rows, 50)
        with pytest.raises(UserError, match="interrupted"):
            inspect(data, [])

    @needs_real_data
    def test_the_real_set_reads_whole_and_warns_of_its_missing_cameras(self):
        result = cli("data", "inspect", REAL / "lerobot-v3", "--json")
        summary = json.loads(result.stdout)
        assert (summary["format"], summary["episodes"], summary["frames"]) == ("lerobot-v3.0", 1, 722)
        assert summary["cameras"] == ["observation.image.exterior_image_2_left"]
        assert sum("is missing" in warning for warning in summary["warnings"]) == 2


class TestDroid:
    def test_three_actions_lie_between_two_frames(self, tmp_path):
        data, videos = tmp_path / "data", [{"video_path": f"videos/val/7/{n}.mp4"} for n in (0, 1)]
        write_video(data / videos[0]["video_path"], range(4), fps=5)
        annotation = {"texts": ["wipe"], "videos": videos, "states": [[1], [2], [3], [4]], "joints": [9] * 4}
        write_json(data / "annotation/val/7.json", annotation | {"action.gripper_position": list(range(10))})
        store = imported(data)
        np.testing.assert_allclose(raw_actions(store, 0), np.arange(9).reshape(3, 3), atol=1e-5)
        assert store.episode(0)["observation/state"].ravel().tolist() == [1, 2, 3, 4] and store.metadata(0)["heldout"]
        assert "1.mp4, which is missing" in inspect(data, [])["warnings"][0]
        write_json(data / "annotation/val/7.json", {"videos": [{"video_path": "../x.mp4"}]})
        with pytest.raises(UserError, match=r"7\.json names the file \.\./x\.mp4"):
            inspect(data, [])

    @needs_real_data
    def test_the_real_set(self):
        summary = inspect(REAL / "droid", [])
        assert [summary[key] for key in ("episodes", "frames", "heldout", "warnings")] == [11, 854, 4, []]
        assert summary["cameras"] == ["0", "1", "2"]


@pytest.mark.parametrize("form", ["hdf5", "arrow"])
def test_minari_keeps_its_spaces_and_its_last_observation(tmp_path, monkeypatch, form, caplog):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    observed = spaces.Dict(pixels=spaces.Box(0, 255, (32, 48, 3), np.uint8), mood=spaces.Discrete(5))
    acted = spaces.Box(-2, 2, (1,))
    observations = {"pixels": np.stack([numbered(n) for n in range(4)]), "mood": np.array([4, 3, 2, 1])}
    steps = {"rewards": [1.0, 2.0, 3.0], "terminations": [False, False, True], "truncations": [False] * 3}
    episode = EpisodeBuffer(observations=observations, actions=np.float32([[1], [-1], [0]]), infos={}, **steps)
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            "a-v0", [episode], None, None, action_space=acted, observation_space=observed, data_format=form
        )
    store = imported(tmp_path / "sets/a-v0")
    assert store.spec == Spaces(observed, acted).spec and store.end(0) == "terminated"
    assert shown(store, 0, "pixels") == [0, 1, 2, 3]
    found = [store.episode(0)[name].ravel().tolist() for name in ("observation/mood", "action", "reward")]
    assert found == [[4, 3, 2, 1], [0, 0.5, -0.5, 0], [0, 1, 2, 3]]
    shutil.copytree(tmp_path / "sets/a-v0", tmp_path / "sets/b-v0")
    assert imported(tmp_path / "sets").spec.to_json() == store.spec.to_json()
    path = tmp_path / "sets/a-v0/data/metadata.json"
    summary = inspect(tmp_path / "sets/a-v0", [])
    assert not summary["warnings"] and not accounted(summary, "skipped")
    write_json(path, json.loads(path.read_text()) | {"total_steps": 9, "env_spec": '{"id": "Pendulum-v1"}'})
    with caplog.at_level("INFO", "dreamloom"):
        assert "counts 9 steps, and its episodes have 3" in inspect(tmp_path / "sets/a-v0", [])["warnings"][0]
    assert "train with env.id=Pendulum-v1" in caplog.text
    write_json(path, {key: value for key, value in json.loads(path.read_text()).items() if key != "action_space"})
    with pytest.raises(UserError, match="does not state its spaces"):
        inspect(tmp_path / "sets/a-v0", [])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_diamond_episodes_with_and_without_their_final_frame(tmp_path):
    frames = torch.tensor(np.stack([numbered(n) for n in range(4)])).permute(0, 3, 1, 2)
    episode = {"obs": frames[:3], "act": torch.tensor([2, 0, 5]), "rew": torch.tensor([1.0, 0, -1]), "info": {}}
    episode |= {"end": torch.tensor([0, 0, 1]).byte(), "trunc": torch.zeros(3).byte()}
    final = {"info": {"final_observation": frames[3] / 127.5 - 1}}
    for name, value in {
        "test/0.pt": episode,
        "train/000/10/2.pt": episode | final,
        "train/3.pt": Trap(tmp_path / "ran"),
    }.items():
        (tmp_path / "dataset" / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(value, tmp_path / "dataset" / name)
    store = imported(tmp_path / "dataset")
    assert len(store) == 2 and not (tmp_path / "ran").exists() and store.spec.action.classes == (6,)
    assert shown(store, 1, "observation") == [0, 1, 2, 3] and raw_actions(store, 1).tolist() == [2, 0, 5]
    assert store.episode(0)["reward"].tolist() == [0, 1, -1] and store.end(0) == "terminated"
    assert [each["heldout"] for each in store.all_metadata()] == [True, False]
    torch.save(torch.ones(3), write_video(tmp_path / "dataset/clip/7.mp4", range(3)).with_suffix(".pt"))
    summary = inspect(tmp_path / "dataset", [])
    assert (summary["format"], summary["episodes"]) == ("videos + diamond", 3) and "7.pt" not in str(
        summary["warnings"]
    )


class TestNavigationData:
    # Eleven steps north while facing west, and a last turn across ±π.
    POSES = np.array([[1.0, y, np.pi - 0.1 if y == 11 else -np.pi] for y in range(12)])

    def check(self, store, number=0):
        assert shown(store, number, "image") == list(range(12))
        np.testing.assert_array_equal(store.episode(number)["pose"], self.POSES)
        np.testing.assert_allclose(raw_actions(store, number)[-2:], [[0, -1, 0], [0, -1, -0.1]], atol=1e-6)

    def test_folders_in_each_pickle_protocol(self, tmp_path):
        frames = [numbered(n) for n in range(12)]
        for protocol in (2, 4, 5):
            write_trajectory(tmp_path / f"data/{protocol}", np.asfortranarray(self.POSES), frames, protocol)
        objects = {"position": self.POSES[:, :2].astype(object), "yaw": [np.array([yaw]) for yaw in self.POSES[:, 2]]}
        write(shutil.copytree(tmp_path / "data/2", tmp_path / "data/6") / "traj_data.pkl", pickle.dumps(objects))
        store = imported(tmp_path / "data")
        for number in range(4):
            self.check(store, number)

    def test_a_table_with_unordered_rows(self, tmp_path):
        order = np.random.default_rng(0).permutation(24)
        columns = {"image": [{"bytes": jpeg(numbered(n % 12))} for n in order], "traj_id": order // 12}
        columns |= {"frame_idx": order % 12} | dict(
            zip(("position_x", "position_y", "yaw"), self.POSES[order % 12].T, strict=True)
        )
        (tmp_path / "data").mkdir()
        for index, part in enumerate((pa.table(columns)[:10], pa.table(columns)[10:])):
            with pa.ipc.new_stream(str(tmp_path / f"data/data-{index}.arrow"), part.schema) as writer:
                writer.write(part)
        self.check(imported(tmp_path / "data"), 1)
        shutil.copy(tmp_path / "data/data-0.arrow", tmp_path / "data/cache-0f.arrow")
        write_parquet(tmp_path / "data/validation-0.parquet", columns)
        assert [each["heldout"] for each in imported(tmp_path / "data").all_metadata()] == [False, False, True, True]

    def test_a_pickle_runs_nothing_and_cannot_swell(self, tmp_path):
        write_trajectory(tmp_path / "a", self.POSES, [numbered(n) for n in range(11)])
        swollen = [0.0]
        for _ in range(7):
            swollen = [swollen] * 100
        for value, message in (
            (None, "12 poses do not match the 11 pictures"),
            (Trap(tmp_path / "ran"), r"calls \w+\.mkdir"),
            ({"position": swollen, "yaw": []}, "too many values"),
            ({"position": []}, "lacks 'yaw'"),
        ):
            if value:
                write(tmp_path / "a/traj_data.pkl", pickle.dumps(value))
            with pytest.raises(UserError, match=rf"traj_data\.pkl: .*{message}"):
                inspect(tmp_path, [])
        assert not (tmp_path / "ran").exists()
        write(tmp_path / "a/traj_data.pkl", b"\x80\x02}r\0\0\0\x01.")
        with pytest.raises(UserError, match="memo index"):
            inspect(tmp_path, [])


def test_nwm_holds_out_the_walks_of_its_test_list(tmp_path):
    for name in "abc":
        write_trajectory(tmp_path / f"nwm/data/recon/{name}", np.eye(3), [numbered(n) for n in range(3)])
    write(tmp_path / "nwm/data_splits/recon/train/traj_names.txt", b"a\n")
    write(tmp_path / "nwm/data_splits/recon/test/traj_names.txt", b"b\r\ngone\r\n")
    for path in (tmp_path / "nwm", tmp_path / "nwm/data/recon"):
        assert [each["heldout"] for each in imported(path).all_metadata()] == [False, True, False]
    missing, unlisted = inspect(tmp_path / "nwm/data/recon", [])["warnings"]
    assert "such as gone" in missing and "1 trajectories are in no traj_names.txt" in unlisted


def test_every_file_is_accounted_for_and_any_git_lfs_pointer_is_named(tmp_path):
    write_lerobot(tmp_path / "v3", 1)
    write_lerobot(tmp_path / "v2", 1, shared=False)
    write_trajectory(tmp_path / "nwm/a", np.eye(3)[:2], [numbered(0), numbered(1)])
    write_parquet(write_video(tmp_path / "plain/a.mp4", range(3)).with_suffix(".parquet"), {"action": [0, 1]})
    write_video(tmp_path / "droid/0.mp4", range(3))
    write_json(tmp_path / "droid/annotation/0.json", {"videos": [{"video_path": "0.mp4"}]})
    (tmp_path / "diamond").mkdir()
    episode = {"obs": torch.zeros(2, 3, 16, 16).byte()} | dict.fromkeys(("act", "rew", "end"), torch.zeros(2))
    torch.save(episode, tmp_path / "diamond/0.pt")
    for data in tmp_path.iterdir():
        files, summary = [path for path in data.rglob("*") if path.is_file()], inspect(data, [])
        assert sum(accounted(summary, "used")["files"].values()) == len(files) and not summary["warnings"]
        for path in [path for path in files if path.name != "1.jpg"]:  # Later frames are first read in the import.
            content = path.read_bytes()
            path.write_bytes(LFS_POINTER)
            with pytest.raises(UserError, match="git lfs pull"):
                inspect(data, ["dataset.strict=true"])
            path.write_bytes(content)


class TestImport:
    def test_sets_side_by_side_keep_their_own_actions(self, tmp_path):
        write_lerobot(tmp_path / "data/arm", 1)
        write_json(write_video(tmp_path / "data/cart/a.mp4", range(3)).with_suffix(".json"), [0.25, 0.75])
        store = imported(tmp_path / "data")
        assert inspect(tmp_path / "data", [])["format"] == "lerobot-v3.0 + videos"
        assert [each["actions"] for each in store.all_metadata()] == [[[0, 2]], [[2, 3]]]
        assert store.episode(1)["action"][1:].tolist() == [[0, 0, -1], [0, 0, 1]]

    def test_an_interrupted_import_resumes_and_the_source_is_untouched(self, tmp_path, monkeypatch):
        data = write_lerobot(tmp_path / "data", 3, 80)
        before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in data.rglob("*") if path.is_file()}
        import_dataset(data, tmp_path / "whole/episodes", [])
        out, append, calls = tmp_path / "broken/episodes", EpisodeStore.append, []

        def dying(store, *arguments):
            calls.append(arguments)
            if len(calls) == 4:  # within the second episode
                raise Crash
            return append(store, *arguments)

        monkeypatch.setattr(EpisodeStore, "append", dying)
        monkeypatch.setattr(video, "SEEK_FRAMES", 30)
        with pytest.raises(Crash):
            import_dataset(data, out, [])
        with pytest.raises(UserError, match="not finished"):
            inspect(out, [])
        assert "3 episode(s) of 240 frames" in import_dataset(data, out, []) and len(calls) == 8
        np.testing.assert_equal(stored_episodes(tmp_path / "broken"), stored_episodes(tmp_path / "whole"))
        assert inspect(out, []) == inspect(data, []) | {"format": "dreamloom"}
        for target, overrides, message in (
            (out, ["training.image_size=32"], "other settings"),
            (data / "store", [], "never changed"),
            (tmp_path, [], "holds other files"),
            (tmp_path / "new", ["env.steps=5"], "does not use env.steps"),
        ):
            with pytest.raises(UserError, match=message):
                import_dataset(data, target, overrides)
        assert before == {
            path: (path.read_bytes(), path.stat().st_mtime_ns) for path in data.rglob("*") if path.is_file()
        }
