"""robomimic's and ALOHA's HDF5 and Diffusion Policy's zarr, written as their own tools lay them out."""

import io
import json
import shutil

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from clips import LFS_POINTER, imported, raw_actions, write_video
from PIL import Image

from dreamloom import UserError
from dreamloom.cli.datasets import inspect
from dreamloom.datasets.recordings import arrays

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


def write_aloha(path, rows=10, jpeg=False):
    path.parent.mkdir(exist_ok=True)
    pictures = frames(rows)
    if jpeg:
        pictures = np.zeros((rows, 1000), np.uint8)
        for row, frame in zip(pictures, frames(rows), strict=True):
            Image.fromarray(frame[..., ::-1]).save(content := io.BytesIO(), "JPEG")  # as OpenCV would
            row[: content.tell()] = list(content.getvalue())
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
        monkeypatch.setattr(arrays, "BLOCK_BYTES", 2 * 24 * 32 * 3)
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
        assert found["warnings"] == ["The depth 'agentview_depth' is left out, since 8 bits do not hold it."]
        shutil.copy(path, tmp_path / "low_dim.hdf5")
        assert any("seem to hold the same episodes" in each for each in inspect(tmp_path, [])["warnings"])

    def test_a_file_without_observations_gives_its_states(self, tmp_path):
        with h5py.File(write_robomimic(tmp_path / "data" / "demo.hdf5", next_obs=False), "a") as file:
            for demo in file["data"].values():
                del demo["obs"]
        np.testing.assert_allclose(imported(tmp_path / "data").episode(0)["observation/state"], ramp(5, 4), 1e-6)


class TestAloha:
    @pytest.mark.parametrize("jpeg", [False, True])
    def test_episodes_are_resampled_and_previews_are_not_episodes(self, tmp_path, jpeg):
        write_aloha(tmp_path / "data" / "episode_0.hdf5", jpeg=jpeg)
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


class TestDiffusionPolicy:
    @pytest.mark.parametrize(
        ("pictures", "version"), [(None, 2), (frames(10) / 255, 3), (frames(10).transpose(0, 3, 1, 2), 2)]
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
        (write_buffer(tmp_path / "b", ends=(4, 12)) / "data" / "img" / "1.0.0.0").unlink()
        chunks, rows = inspect(tmp_path / "b", [])["warnings"]
        assert "3 of the 4 chunks" in chunks and "an episode ends at row 12" in rows

    def test_pickled_chunks_are_refused_unread(self, tmp_path, monkeypatch):
        metadata = write_buffer(tmp_path / "a") / "data" / "action" / ".zarray"
        pickled = {"dtype": "|O", "fill_value": "", "filters": [{"id": "vlen-utf8"}, {"id": "pickle"}]}
        metadata.write_text(json.dumps(json.loads(metadata.read_text()) | pickled))
        monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("unpickled"))
        with pytest.raises(UserError, match="is pickled"):
            inspect(tmp_path / "a", [])
