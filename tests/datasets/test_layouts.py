"""Data sets in HDF5, zarr and npz, written as their own tools lay them out."""

import itertools
import json
import re
import shutil
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from clips import LFS_POINTER, imported, jpeg, numbered, numbers_of, raw_actions, write_json, write_video
from helpers import cli
from PIL import Image

from dreamloom import UserError
from dreamloom.cli.datasets import inspect
from dreamloom.data.store import EpisodeStore
from dreamloom.datasets.recordings import array_files
from dreamloom.datasets.recordings.importer import read_report

COLOUR = np.array([10, 0, 0])


def frames(count, first=0, height=24, width=32):
    """Frame t has the red value 10 t."""
    colours = (first + np.arange(count))[:, None] * COLOUR + [0, 90, 200]
    return np.broadcast_to(colours[:, None, None], (count, height, width, 3)).astype(np.uint8)


def shown(store, number, camera):
    pictures = store.episode(number)[f"observation/{camera}"]
    assert abs(pictures[..., 2].mean() - 200) < 4
    return (pictures[..., 0].mean((1, 2)) / 10).round().astype(int).tolist()


def ramp(count, width=2, first=0):
    return (first + np.arange(count, dtype=float))[:, None] + np.arange(width) / 10


def states(store, number=0):
    return store.episode(number)["observation/state"]


def rewards_of(store, number=0):
    return store.episode(number)["reward"][1:].tolist()


def ends(store):
    return [store.end(number) for number in range(len(store))]


def write_hdf5(path, arrays, prefix=""):
    with h5py.File(path, "a") as file:
        file.update({prefix + name: values for name, values in arrays.items()})
    return path


def write_zarr(path, arrays, ends, rows=4):
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.array(ends))
    for name, values in arrays.items():
        root.create_array(f"data/{name}", data=values, chunks=(rows, *values.shape[1:]))
    return path


def write_robomimic(path, next_obs=True, rewards=(1, 0, 1)):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs.update(total=15, env_args=json.dumps({"env_name": "Lift", "env_kwargs": {"control_freq": 20}}))
        for number, reward in zip((0, 2, 10), rewards, strict=True):
            demo = data.create_group(f"demo_{number}")
            demo.attrs["ep_meta"] = json.dumps({"lang": f"lift {number}"})
            demo.update(actions=ramp(5), actions_abs=-ramp(5, 3), states=ramp(5, 4))
            demo.update(rewards=[0, 0, 0, 0, reward], dones=[0, 0, 0, 0, 1])
            for first, group in enumerate(["obs", "next_obs"][: 1 + next_obs]):
                demo.create_dataset(f"{group}/agentview_image", data=frames(5, first), compression="gzip")
                demo[f"{group}/agentview_depth"] = np.ones((5, 24, 32, 1), np.float32)
                demo[f"{group}/object"], demo[f"{group}/robot0_eef_pos"] = ramp(5, 1, first), ramp(5, 3, first)
        file["mask/valid"] = np.array(["demo_2"], "S")
    return path


def write_aloha(path, rows=10, form="raw"):
    path.parent.mkdir(exist_ok=True)
    encoded = [jpeg(frame[..., ::-1]) for frame in frames(rows)]  # as OpenCV would
    strings, ragged = np.array(encoded, "S1000"), np.empty(rows, h5py.vlen_dtype(np.uint8))
    ragged[:] = [np.frombuffer(each, np.uint8) for each in encoded]
    padded = strings.view(np.uint8).reshape(rows, -1)
    pictures = {"raw": frames(rows), "padded": padded, "strings": strings, "ragged": ragged}[form]
    with h5py.File(path, "w") as file:
        file.update({"action": ramp(rows), "observations/qpos": ramp(rows), "observations/images/cam_high": pictures})
    return path


def write_buffer(path, pictures=None, ends=(4, 10), version=2):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_array("meta/episode_ends", data=np.array(ends))
    pictures = frames(10).astype(np.float32) if pictures is None else pictures
    root.create_array("data/img", data=pictures, chunks=(3, *pictures.shape[1:]))
    for name, values in {"action": ramp(10), "state": ramp(10, 5), "keypoint": np.ones((10, 9, 2))}.items():
        root.create_array(f"data/{name}", data=values)
    return path


class TestRobomimic:
    @pytest.mark.parametrize("next_obs", [True, False])
    def test_demos_keep_their_frames_rewards_ends_texts_and_split(self, tmp_path, next_obs, monkeypatch):
        monkeypatch.setattr(array_files, "BLOCK_BYTES", 2 * 24 * 32 * 3)
        store, count = imported(write_robomimic(tmp_path / "data" / "image.hdf5", next_obs).parent), 5 + next_obs
        assert shown(store, 2, "agentview_image") == list(range(count))
        np.testing.assert_allclose(raw_actions(store, 0), ramp(count - 1), atol=1e-5)
        episode = store.episode(0)
        np.testing.assert_allclose(episode["observation/state"], np.hstack([ramp(count, 1), ramp(count, 3)]), 1e-6)
        assert episode["reward"].tolist() == [0] * (count - 1) + [1]
        assert [store.end(number) for number in range(3)] == ["terminated", "truncated", "terminated"]
        found = [(each["text"], each["heldout"], each["fps"]) for each in store.all_metadata()]
        assert found == [("lift 0", False, 20), ("lift 2", True, 20), ("lift 10", False, 20)]

    def test_one_file_other_actions_and_what_is_left_out(self, tmp_path):
        path = write_robomimic(tmp_path / "image.hdf5")
        found = inspect(path, ["dataset.params.action_keys=[actions_abs]"])
        assert (found["format"], found["episodes"], found["action_size"]) == ("robomimic", 3, 3)
        assert found["warnings"] == ["'agentview_depth' is left out, since depth and segmentation are not cameras."]

    def test_the_test_mask_is_held_out_too(self, tmp_path):
        with h5py.File(write_robomimic(tmp_path / "data" / "a.hdf5"), "a") as file:
            file["mask/test"], file["mask/train"] = np.array(["demo_10"], "S"), np.array(["demo_0"], "S")
        assert [each["heldout"] for each in imported(tmp_path / "data").all_metadata()] == [False, True, True]

    @pytest.mark.parametrize(
        ("rewards", "dones", "settings", "end"),
        [
            ([1, 2, 3, 4, 5], [0, 0, 0, 0, 1], [], "truncated"),
            ([1, 1, 1, 1, 1], [0, 0, 0, 0, 1], [], "truncated"),
            ([1, 2, 3, 4, 5], [0, 0, 0, 0, 1], ["dataset.params.done=terminated"], "terminated"),
            ([1, 2, 3, 5, 5], [0, 0, 0, 1, 1], [], "terminated"),
        ],
    )
    def test_done_is_a_termination_only_where_it_marks_a_success(self, tmp_path, rewards, dones, settings, end):
        demo = {"obs/pos": ramp(5), "actions": ramp(5), "rewards": rewards, "dones": dones}
        assert imported(write_hdf5(tmp_path / "a.hdf5", demo, "data/demo_0/"), *settings).end(0) == end

    def test_grey_is_a_camera_and_depth_under_any_name_is_not(self, tmp_path):
        grey = frames(5)[..., 0]
        demo = {"obs/wrist": grey, "obs/side_seg": grey, "obs/sensor": grey * np.uint16(100), "actions": ramp(5)}
        path = write_hdf5(tmp_path / "a.hdf5", demo, "data/demo_0/")
        store = imported(path)
        assert list(store.spec.observations) == ["wrist"]
        assert store.episode(0)["observation/wrist"][:, 0, 0].tolist() == [[10 * t] * 3 for t in range(5)]
        assert "'sensor' may be depth" in inspect(path, [])["warnings"][0]
        assert inspect(path, ["dataset.params.cameras=[sensor]"])["cameras"] == ["sensor"]

    @pytest.mark.parametrize("original", [True, False])
    def test_libero_is_upright_and_its_actions_lead_to_the_next_frame(self, tmp_path, original):
        actions, sky = ramp(5, first=1), frames(5)
        sky[:, :4] = 255
        positions = actions.cumsum(0) - (0 if original else actions)  # OpenVLA's replay observes before it acts.
        demo = {"actions": actions, "rewards": np.eye(5, dtype="u1")[-1], "dones": np.eye(5, dtype="u1")[-1]}
        demo |= {"obs/ee_states": positions, "obs/agentview_rgb": sky[:, ::-1], "obs/eye_in_hand_rgb": sky[:, ::-1]}
        with h5py.File(write_hdf5(tmp_path / "a.hdf5", demo, "data/demo_0/"), "a") as file:
            file["data"].attrs["problem_info"] = json.dumps({"language_instruction": '"lift the bowl"'})
            file["data"].attrs.update({"macros_image_convention": "opengl"} if original else {})
        store = imported(tmp_path / "a.hdf5")
        np.testing.assert_allclose(raw_actions(store, 0), np.diff(states(store), axis=0), atol=1e-5)
        np.testing.assert_array_equal(store.episode(0)["observation/agentview_rgb"], sky)
        assert (rewards_of(store), store.end(0)) == ([0, 0, 0, 1], "terminated")
        assert store.metadata(0)["text"] == "lift the bowl"

    @pytest.mark.parametrize(
        ("zeros", "skipped"), [(["obs/wrist"], True), (["obs/x", "actions"], True), (["obs/x"], False)]
    )
    def test_an_array_without_chunks_may_be_partly_written(self, tmp_path, zeros, skipped):
        demo = {"obs/wrist": frames(8), "obs/x": ramp(8), "actions": ramp(8)}
        write_hdf5(path := tmp_path / "a.hdf5", demo, "data/demo_0/")
        for name in zeros:
            demo[name][5:] = 0
        assert inspect(write_hdf5(path, demo, "data/demo_1/"), [])["episodes"] == 2 - skipped
        assert inspect(path, ["dataset.params.fill_missing_chunks=true"])["episodes"] == 2

    def test_a_demo_that_lacks_its_actions_is_named(self, tmp_path):
        with h5py.File(write_robomimic(tmp_path / "a.hdf5"), "a") as file:
            del file["data/demo_2/actions"], file["data/demo_2/actions_abs"]
        assert "no actions, such as a.hdf5, demo_2" in inspect(tmp_path, [])["warnings"][-1]

    def test_blosc_compression_is_read(self, tmp_path):
        blosc = pytest.importorskip("hdf5plugin").Blosc()
        with h5py.File(write_hdf5(tmp_path / "a.hdf5", {"actions": ramp(5)}, "data/demo_0/"), "a") as file:
            file.create_dataset("data/demo_0/obs/wrist", data=frames(5), **blosc)
        cli("data", "import", tmp_path / "a.hdf5", "--out", tmp_path / "store", check=True)
        assert shown(EpisodeStore(tmp_path / "store"), 0, "wrist") == list(range(5))

    def test_a_file_without_observations_gives_its_states(self, tmp_path):
        with h5py.File(write_robomimic(tmp_path / "data" / "demo.hdf5", next_obs=False), "a") as file:
            for demo in file["data"].values():
                del demo["obs"]
        np.testing.assert_allclose(imported(tmp_path / "data").episode(0)["observation/state"], ramp(5, 4), 1e-6)


class TestAloha:
    @pytest.mark.parametrize("form", ["raw", "padded", "strings", "ragged"])
    def test_episodes_are_resampled_and_previews_are_not_episodes(self, tmp_path, form):
        write_aloha(tmp_path / "data" / "episode_0.hdf5", form=form)
        write_video(tmp_path / "data" / "episode_0_video.mp4", range(9))
        store = imported(tmp_path / "data", "dataset.params.fps=25", "training.image_size=24")
        assert len(store) == 1 and shown(store, 0, "cam_high") == [0, 2, 4, 6, 8]
        assert store.spec.observations["cam_high"].shape == (18, 24, 3)
        np.testing.assert_allclose(raw_actions(store, 0), ramp(8).reshape(4, 4), atol=1e-5)

    def test_a_mobile_base_is_part_of_the_action(self, tmp_path):
        with h5py.File(write_aloha(tmp_path / "episode_0.hdf5"), "a") as file:
            file["base_action"] = ramp(10)
        assert inspect(tmp_path, [])["action_size"] == 4

    def test_each_damaged_episode_is_named_and_the_rest_are_read(self, tmp_path):
        content = write_aloha(tmp_path / "whole.hdf5").read_bytes()
        (tmp_path / "cut.hdf5").write_bytes(content[:3000])
        (tmp_path / "pointer.hdf5").write_bytes(LFS_POINTER)
        for name, values in {"short": ramp(7), "nan": ramp(10) * np.nan, "outside": None}.items():
            with h5py.File(write_aloha(tmp_path / f"{name}.hdf5"), "a") as file:
                del file["action"]
                external = [(str(tmp_path / "whole.hdf5"), 0, 160)] if values is None else None
                file.create_dataset("action", (10, 2) if values is None else None, "f8", values, external=external)
        with h5py.File(tmp_path / "latents.h5", "w") as file:
            file["latents"] = ramp(3)
        found = inspect(tmp_path, [])
        assert found["episodes"] == 1
        reasons = {"cut": "truncated", "pointer": "LFS", "short": "actions 7", "nan": "NaN", "outside": "other files"}
        for name, reason in (reasons | {"latents": "robomimic"}).items():
            assert any(f"{name}.h" in each and reason in each for each in found["warnings"]), name
        with pytest.raises(UserError, match=r"cut\.hdf5"):
            inspect(tmp_path, ["dataset.strict=true"])

    @pytest.mark.parametrize(
        ("name", "chunked", "rows"),
        [("observations/images/cam_high", True, 6), ("action", False, 0), ("observations/qpos", False, 6)],
    )
    def test_rows_that_were_never_written_are_not_zeros(self, tmp_path, name, chunked, rows):
        write_aloha(tmp_path / "episode_0.hdf5")
        arrays = {"action": ramp(10), "observations/qpos": ramp(10), "observations/images/cam_high": frames(10)}
        values = arrays.pop(name)
        with h5py.File(write_hdf5(tmp_path / "episode_1.hdf5", arrays), "a") as file:
            chunks = (1, *values.shape[1:]) if chunked else None
            file.create_dataset(name, values.shape, values.dtype, chunks=chunks)[:rows] = values[:rows]
        found = inspect(tmp_path, [])
        assert found["episodes"] == 1 and re.search("episode_1.*never written", found["warnings"][0])
        with pytest.raises(UserError, match="never written"):
            inspect(tmp_path, ["dataset.strict=true"])

    def test_a_cut_jpeg_is_not_completed_by_its_padding(self, tmp_path):
        with h5py.File(write_aloha(tmp_path / "data/episode_0.hdf5", form="padded"), "a") as file:
            file["observations/images/cam_high"][5, len(jpeg(frames(6)[5, ..., ::-1])) - 12 :] = 0
        with pytest.raises(UserError, match="frame 5: it is a cut JPEG"):
            imported(tmp_path / "data")

    def test_a_dark_episode_has_the_scale_of_the_others(self, tmp_path):
        (tmp_path / "data").mkdir()
        for number, level in enumerate((0.9, 200.25)):
            pictures = np.full((3, 16, 16, 3), level, np.float32)
            write_hdf5(tmp_path / f"data/{number}.hdf5", {"action": ramp(3), "observations/images/top": pictures})
        store = imported(tmp_path / "data")
        assert [store.episode(number)["observation/top"].mean() for number in range(2)] == [1, 200]


class TestDiffusionPolicy:
    @pytest.mark.parametrize(
        ("pictures", "version"),
        [
            (None, 2),
            (frames(10) / 255, 3),
            (frames(10) / 127.5 - 1, 2),
            (frames(10) + 0.25, 2),
            (frames(10).transpose(0, 3, 1, 2), 2),
        ],
    )
    def test_episodes_are_cut_at_their_ends(self, tmp_path, pictures, version):
        store = imported(write_buffer(tmp_path / "pusht.zarr", pictures, version=version))
        assert [shown(store, number, "img") for number in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7, 8, 9]]
        np.testing.assert_allclose(raw_actions(store, 1), ramp(5, first=4), atol=1e-5)
        np.testing.assert_allclose(store.episode(1)["observation/state"], ramp(6, 5, 4), 1e-6)

    def test_a_zip_is_read_and_a_given_rate_allows_resampling(self, tmp_path):
        shutil.make_archive(tmp_path / "data" / "set.zarr", "zip", write_buffer(tmp_path / "set.zarr"))
        store = imported(tmp_path / "data", "dataset.params.action_rate=10", "dataset.params.fps=5")
        assert shown(store, 1, "img") == [4, 6, 8]

    def test_wrong_ends_and_lost_chunks_are_named(self, tmp_path):
        with pytest.raises(UserError, match="never fall"):
            inspect(write_buffer(tmp_path / "a", ends=(6, 4)), [])
        (write_buffer(tmp_path / "b", ends=(2, 4, 12)) / "data" / "img" / "1.0.0.0").unlink()
        chunks, rows = inspect(tmp_path / "b", [])["warnings"]
        assert "rows 4 to 6 of 'data/img' are missing" in chunks and "an episode ends at row 12" in rows

    @pytest.mark.parametrize("name", ["action", "state", "reward", "img"])
    def test_a_lost_chunk_skips_only_its_episode(self, tmp_path, name):
        arrays = {"action": ramp(8), "state": ramp(8), "reward": np.arange(8.0), "img": frames(8)}
        path = write_zarr(tmp_path / "a.zarr", arrays, [4, 8])
        next((path / "data" / name).glob("1*")).unlink()
        assert list(read_report(imported(path).path)["skipped"]) == ["episode 1"]
        with pytest.raises(UserError, match=f"'data/{name}' are missing.*fill_missing_chunks"):
            inspect(path, ["dataset.strict=true"])
        assert inspect(path, ["dataset.params.fill_missing_chunks=true"])["episodes"] == 2

    def test_chunks_that_zarr_omitted_as_zeros_are_zeros(self, tmp_path):
        arrays = {"action": ramp(8), "pos": ramp(8), "gripper": np.zeros((8, 2)), "reward": np.eye(8)[-1]}
        arrays["contact"] = np.arange(8) > 3
        path = write_zarr(tmp_path / "a.zarr", arrays, [4, 8])
        assert not (path / "data/reward/0").exists()
        store = imported(path, "dataset.strict=true")
        assert [rewards_of(store, number) for number in range(2)] == [[0, 0, 0], [0, 0, 1]]
        metadata = path / "data/reward/.zarray"  # as zarr 2 writes it, which omits no chunk
        metadata.write_text(json.dumps(json.loads(metadata.read_text()), indent=4, sort_keys=True))
        assert "'data/reward' are missing" in inspect(path, [])["warnings"][0]

    def test_a_frame_with_nan_skips_its_episode(self, tmp_path):
        pictures = frames(10) / 255
        pictures[1, 0, 0] = np.nan
        store = imported(write_buffer(tmp_path / "a.zarr", pictures))
        assert len(store) == 1 and shown(store, 0, "img") == [4, 5, 6, 7, 8, 9]

    def test_a_real_robot_has_its_videos_at_the_times_of_its_rows(self, tmp_path):
        arrays = {"action": ramp(12), "robot_eef_pose": -ramp(12), "stage": np.zeros(12, int)}
        arrays["timestamp"] = 1.7e9 + np.repeat([0, 60, 120], 4) + np.arange(12) / 10
        path = write_zarr(tmp_path / "data/replay_buffer.zarr", arrays, [4, 8, 12])
        for number, length in enumerate((13, 12, 3)):
            for camera in range(2):
                write_video(tmp_path / f"data/videos/{number}/{camera}.mp4", 100 * camera + np.arange(length), 30)
        for store in (imported(path.parent), imported(path)):
            assert len(store) == 2 and store.metadata(1)["fps"] == 10
            assert numbers_of(store.episode(1)["observation/camera_1"]) == [100, 103, 106, 109]
            np.testing.assert_allclose(raw_actions(store, 1), -states(store, 1)[:-1], atol=1e-5)

    def test_umi_acts_by_its_next_pose_and_does_not_see_its_last(self, tmp_path):
        poses = {"eef_pos": ramp(8, 3), "eef_rot_axis_angle": -ramp(8, 3), "gripper_width": ramp(8, 1) / 100}
        arrays = {f"robot0_{name}": values for name, values in poses.items()}
        arrays |= {"robot0_demo_end_pose": np.ones((8, 6)), "camera0_rgb": frames(8)}
        path, whole = write_zarr(tmp_path / "umi.zarr", arrays, [4, 8]), np.hstack(list(poses.values()))
        store = imported(Path(shutil.make_archive(path, "zip", tmp_path, path.name)))
        np.testing.assert_allclose(states(store, 1), whole[4:], 1e-6)
        np.testing.assert_allclose(raw_actions(store, 1), whole[5:], atol=1e-5)
        metadata = path / "data/camera0_rgb/.zarray"
        write_json(metadata, json.loads(metadata.read_text()) | {"compressor": {"id": "imagecodecs_absent"}})
        with pytest.raises(UserError, match=r"camera0_rgb' needs the codec .*imagecodecs_absent.*pip install"):
            inspect(path, [])
        assert inspect(path, ["dataset.params.cameras=[]"])["episodes"] == 2

    def test_pickled_chunks_are_refused_unread(self, tmp_path, monkeypatch):
        metadata = write_buffer(tmp_path / "a") / "data" / "action" / ".zarray"
        pickled = {"dtype": "|O", "fill_value": "", "filters": [{"id": "vlen-utf8"}, {"id": "pickle"}]}
        metadata.write_text(json.dumps(json.loads(metadata.read_text()) | pickled))
        monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("unpickled"))
        with pytest.raises(UserError, match="is pickled"):
            inspect(tmp_path / "a", [])


class TestD4rl:
    """Row t of an episode has the observation t, the action t + 10 and the reward t."""

    STEPS = np.tile(np.arange(4.0), 2)[:, None]

    def write(self, path, **arrays):
        common = {"observations": self.STEPS, "actions": self.STEPS + 10, "rewards": self.STEPS[:, 0]}
        return write_hdf5(path / "a.hdf5", common | {"metadata/algorithm": "SAC"} | arrays)

    @pytest.mark.parametrize("marks", [{"timeouts": np.arange(8) == 3}, {}])
    def test_episodes_end_at_terminals_timeouts_and_jumps(self, tmp_path, marks):
        store = imported(self.write(tmp_path, next_observations=self.STEPS + 1, terminals=np.arange(8) == 7, **marks))
        assert ends(store) == ["truncated", "terminated"]
        assert states(store, 1).ravel().tolist() == [0, 1, 2, 3, 4] and rewards_of(store, 1) == [0, 1, 2, 3]
        np.testing.assert_allclose(raw_actions(store, 1).ravel(), [10, 11, 12, 13], atol=1e-5)

    def test_a_run_of_terminals_is_one_ending(self, tmp_path):
        path = self.write(tmp_path, terminals=np.isin(np.arange(8), (2, 3)), timeouts=np.arange(8) == 7)
        assert ends(imported(path, "dataset.strict=true")) == ["terminated", "truncated"]

    def test_terminals_alone_are_refused_until_their_meaning_is_given(self, tmp_path):
        path = self.write(tmp_path, terminals=np.arange(8) % 4 == 3)
        with pytest.raises(UserError, match=r"no 'timeouts'.*dataset\.params\.done"):
            inspect(path, [])
        assert ends(imported(path, "dataset.params.done=truncated")) == ["truncated"] * 2


@pytest.mark.parametrize("observed", [True, False])
def test_maniskill_keeps_its_last_observation_and_its_control_modes_apart(tmp_path, observed):
    path, last = tmp_path / "data/trajectory.h5", np.arange(3) == 2
    write_video(path.with_name("0.mp4"), range(4))
    trajectory = {"actions": ramp(3), "rewards": [1, 2, 3], "env_states/actors/cube": ramp(4)}
    if observed:
        trajectory |= {"obs/agent/qpos": ramp(4), "obs/sensor_param/base/extrinsic_cv": np.ones((4, 3, 4))}
        trajectory |= {"obs/sensor_data/base/rgb": frames(4), "obs/sensor_data/base/segmentation": frames(4)[..., :1]}
    for number in range(2):
        flags = {"terminated": last & (number == 0), "truncated": last & (number == 1)}
        write_hdf5(path, trajectory | flags, f"traj_{number}/")
    modes = [{"episode_id": n, "control_mode": mode} for n, mode in enumerate(["pd_joint_pos", "pd_ee_pose"])]
    write_json(path.with_suffix(".json"), {"episodes": modes})
    store = imported(path.parent)
    assert ends(store) == ["terminated", "truncated"] and rewards_of(store) == [1, 2, 3]
    assert list(store.spec.cameras) == ["base"] * observed
    assert [each["actions"] for each in store.all_metadata()] == [[[0, 2]], [[2, 4]]]
    np.testing.assert_allclose(states(store), ramp(4), 1e-6)
    np.testing.assert_allclose(raw_actions(store, 0)[:, :2], ramp(3), atol=1e-5)


class TestDreamer:
    def test_row_zero_has_a_dummy_action_and_evaluation_episodes_are_held_out(self, tmp_path):
        rows = np.arange(4)
        for folder, terminal in (("eval_eps", False), ("train_eps", True)):
            (tmp_path / "data" / folder).mkdir(parents=True)
            arrays = {"image": frames(4), "reward": rows * 1.0, "action": np.eye(3)[[0, 2, 0, 1]] * (rows > 0)[:, None]}
            arrays |= {"is_first": rows == 0, "is_terminal": (rows == 3) & terminal, "logprob": -rows, "pos": ramp(4)}
            np.savez_compressed(tmp_path / "data" / folder / "20240101T000000-ab-4.npz", **arrays)
        store = imported(tmp_path / "data")
        assert ends(store) == ["truncated", "terminated"] and shown(store, 1, "image") == [0, 1, 2, 3]
        assert raw_actions(store, 1).tolist() == [2, 0, 1] and rewards_of(store, 1) == [1, 2, 3]
        assert [each["heldout"] for each in store.all_metadata()] == [True, False] and states(store).shape == (4, 2)

    def test_a_replay_chunk_has_the_action_taken_at_its_row(self, tmp_path):
        rows = np.arange(7)
        arrays = {"pos": ramp(7), "action": ramp(7), "reward": rows * 1.0, "dyn/deter": np.ones((7, 8))}
        arrays |= {"is_first": rows == 3, "is_terminal": rows == 2, "stepid": np.ones((7, 20), np.uint8)}
        np.savez_compressed(tmp_path / "chunk.npz", **arrays)
        store = imported(tmp_path / "chunk.npz")
        assert ends(store) == ["terminated", "truncated"] and rewards_of(store, 1) == [4, 5, 6]
        np.testing.assert_allclose(raw_actions(store, 1), states(store, 1)[:-1], atol=1e-5)

    def test_an_action_table_beside_its_video_stays_a_table(self, tmp_path):
        table = write_video(tmp_path / "a.mp4", range(4)).with_suffix(".npz")
        np.savez(table, action=ramp(4), reward=np.ones(4), discount=np.ones(4), state=ramp(4))
        assert inspect(tmp_path, [])["format"] == "videos"


@pytest.mark.parametrize("form", ["hdf5", "video", "folder"])
def test_stable_worldmodel_has_no_last_action_and_no_first_reward(tmp_path, form):
    steps, path = np.tile(np.arange(4.0), 2), tmp_path / "data"
    arrays = {"ep_len": [4, 4], "ep_offset": [0, 4], "proprio": ramp(8), "goal_proprio": ramp(8), "id": np.ones(8)}
    arrays |= {"action": np.where(steps[:, None] < 3, ramp(8), np.nan), "reward": np.where(steps > 0, steps, np.nan)}
    arrays |= {"terminated": np.arange(8) == 7, "truncated": np.arange(8) == 3, "n_contacts": steps}
    pictures = np.stack([numbered(row) for row in range(8)])
    path.mkdir()
    if form == "hdf5":
        write_hdf5(path / "a.h5", arrays | {"pixels": pictures, "goal": pictures})
    else:
        for name, values in arrays.items():
            np.savez(path / f"{name}.npz", values)
        for camera, (number, own) in itertools.product(("pixels", "goal"), enumerate(np.split(pictures, 2))):
            (path / camera).mkdir(exist_ok=True)
            if form == "video":
                write_video(path / camera / f"ep_{number}.mp4", own, 25)
            for step in range(4 * (form == "folder")):
                Image.fromarray(own[step]).save(path / camera / f"ep_{number}_step_{step}.jpeg")
    store = imported(path, "dataset.strict=true")
    assert ends(store) == ["truncated", "terminated"] and rewards_of(store, 1) == [1, 2, 3]
    assert list(store.spec.cameras) == ["pixels"] and numbers_of(store.episode(1)["observation/pixels"]) == [4, 5, 6, 7]
    np.testing.assert_allclose(states(store, 1), ramp(4, first=4), 1e-6)
    np.testing.assert_allclose(raw_actions(store, 1), ramp(3, first=4), atol=1e-5)


@pytest.mark.parametrize(
    ("names", "named"),
    [
        (["meta_data/info.json"], "LeRobot v1"),
        (["dataset_info.json", "arm-train.tfrecord-00000-of-00001"], "RLDS"),
        (["metadata.yaml", "run_0.mcap"], "ROS bag"),
    ],
)
def test_a_format_to_convert_is_named_and_its_videos_are_not_read(tmp_path, names, named):
    write_video(tmp_path / "old/videos/a.mp4", range(3))
    for name in names:
        write_json(tmp_path / "old" / name, {})
    with pytest.raises(UserError, match=f"{named}.*Convert"):
        inspect(tmp_path, [])
    write_video(tmp_path / "new/a.mp4", range(3))
    found = inspect(tmp_path, [])
    assert found["episodes"] == 1 and named in found["warnings"][0]
