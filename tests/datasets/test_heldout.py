"""Held-out episodes are never trained on, and a source that changed is noticed."""

import json
import os
import shutil

import numpy as np
import pytest
from clips import imported, numbered, numbers_of, write_json, write_lerobot, write_video

from dreamloom import UserError
from dreamloom.agents.offline import open_dataset, prepare_episodes, stored_image_size, write_trained
from dreamloom.cli.datasets import import_dataset, inspect
from dreamloom.config.resolve import resolve
from dreamloom.data.split import Segment, copy_segments
from dreamloom.data.store import EpisodeStore
from dreamloom.datasets.folders import folder_splits
from dreamloom.report.progress import Progress


def clips(folder, numbers, length=3):
    """Clip n starts with a frame that shows n."""
    for number in numbers:
        write_video(folder / f"{number}.mp4", range(number, number + length))
    return folder


def prepare(run, data=None, ckpt=None, size=32, **dataset):
    """Split the data into `run`, and return the first frame's number of each training and held-out episode."""
    layer = {"dataset": {"data_dir": data and str(data), **dataset}, "training": {"image_size": size}}
    config = resolve({"recipe": "video"}, layer | {"stage_2": {"ckpt": ckpt and str(ckpt)}}, False)
    run.mkdir(exist_ok=True)
    prepare_episodes(open_dataset(config, Progress(), run=run), config, run, Progress())
    return [first_frames(run / name) for name in ("episodes", "heldout")]


def first_frames(path):
    store = EpisodeStore(path) if path.exists() else ()
    return {numbers_of(store.episode(n)[f"observation/{store.spec.cameras[0]}"])[0] for n in range(len(store))}


def as_released(path):
    """Rewrite a store without what later releases added to its metadata."""
    store = EpisodeStore(path)
    for metadata in store.all_metadata():
        for key in ("digest", "source_sizes", "rows"):
            metadata.pop(key, None)
    copy = copy_segments([Segment(store, number) for number in range(len(store))], path.with_name("copy"))
    shutil.rmtree(path)
    copy.path.rename(path)


def test_adding_episodes_to_a_large_set_moves_none(tmp_path):
    data, trained = tmp_path / "data", set()
    for before, count in ((0, 40), (40, 43), (43, 60)):
        training, heldout = prepare(tmp_path / f"run{count}", clips(data, range(before, count)), heldout=0.5)
        assert not heldout & (trained := trained | training) and abs(len(heldout) - count / 2) < 10


def test_the_split_follows_content_and_not_names_or_sizes(tmp_path):
    training, heldout = prepare(tmp_path / "run", data := clips(tmp_path / "data", range(12)), heldout=0.25)
    assert (len(training), len(heldout)) == (9, 3)
    for path in list(data.iterdir()):
        path.rename(path.with_stem(f"take {99 - int(path.stem)}"))
    assert prepare(tmp_path / "renamed", data, size=16, heldout=0.25) == [training, heldout]


def test_twins_and_overlapping_sets_stay_on_one_side(tmp_path):
    shutil.copytree(clips(tmp_path / "all/a", range(6), 5), tmp_path / "all/b")
    clips(tmp_path / "all/c", range(6, 9), 5)
    mix = [{"data_dir": str(tmp_path / "all"), "params": {"episodes": "files"}, "heldout": 0.5}]
    mix += [{"data_dir": str(tmp_path / f"all/{name}"), "params": {"fps": 5}} for name in "ac"]
    training, heldout = prepare(tmp_path / "run", mix=mix)
    assert heldout and not training & heldout and training & {6, 7, 8}


def test_a_twin_of_a_validation_episode_is_not_trained_on(tmp_path):
    shutil.copytree(clips(tmp_path / "data/val", [3]), clips(tmp_path / "data/train", range(3)), dirs_exist_ok=True)
    assert prepare(tmp_path / "run", tmp_path / "data") == [{0, 1, 2}, {3}]


@pytest.mark.parametrize("parent", ["run", "checkpoint", "export", "released run", "released store"])
def test_fine_tuning_holds_out_nothing_that_its_weights_trained_on(tmp_path, parent):
    first = ckpt = tmp_path / "first"
    prepare(first, clips(tmp_path / "data", range(8)), heldout=0)
    data = clips(tmp_path / "data", range(8, 10))
    if parent == "checkpoint":
        ckpt = first / "checkpoints/000001.safetensors"
    elif parent == "export":
        write_trained(first, ckpt := tmp_path / "export")
        assert "mp4" not in (ckpt / "trained.json").read_text()
    elif parent == "released run":
        (first / "trained.json").rename(first / "config.yaml").write_text("recipe: video")
        as_released(first / "episodes")
    elif parent == "released store":
        as_released(data := imported(data, "training.image_size=32").path)
    training, heldout = prepare(tmp_path / "second", data, ckpt, heldout=0.9)
    assert (training, heldout) == (set(range(8)), {8, 9})
    shutil.rmtree(first)
    assert prepare(tmp_path / "third", data, tmp_path / "second", heldout=0.9) == [training, heldout]


def test_a_lone_episodes_end_stays_held_out(tmp_path):
    data = clips(tmp_path / "data", [0], 40)
    assert prepare(tmp_path / "first", data) == [{0}, {23}]
    assert prepare(tmp_path / "more", data, tmp_path / "first", heldout=0.9) == [{0}, {23}]
    assert prepare(tmp_path / "run", tmp_path / "first", tmp_path / "first") == [{0}, {23}]
    prepare(tmp_path / "whole", data, heldout=0)
    assert prepare(tmp_path / "none", data, tmp_path / "whole") == [{0}, set()]


def test_a_run_as_a_data_set_keeps_its_split(tmp_path):
    split = prepare(tmp_path / "first", clips(tmp_path / "data", range(8)), heldout=0.5)
    assert prepare(tmp_path / "second", tmp_path / "first") == split
    assert [inspect(tmp_path / "first", [])[key] for key in ("episodes", "heldout")] == [8, len(split[1])]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: clips(data, [7]), "1 episode(s) added, such as 7.mp4"),
        (lambda data: (data / "1.mp4").unlink(), "1 episode(s) removed, such as 1.mp4"),
        (lambda data: write_video(data / "1.mp4", [1, 9, 3]), "were edited"),
        (lambda data: write_json(data / "1.json", [0, 2]), "were edited"),
    ],
)
def test_a_changed_source_is_noticed(tmp_path, caplog, change, message):
    write_json(clips(data := tmp_path / "data", range(3)) / "1.json", [0, 1])
    split, store = prepare(tmp_path / "run", data), imported(data)
    os.utime(data / "0.mp4", (0, 0))
    prepare(tmp_path / "run", data)
    import_dataset(data, store.path, [])
    assert "has changed" not in caplog.text
    change(data)
    assert prepare(tmp_path / "run", data) == split and message in caplog.text
    with pytest.raises(UserError) as refusal:
        import_dataset(data, store.path, [])
    assert message in str(refusal.value)


def test_a_lerobot_episode_keeps_its_digest_at_another_rate(tmp_path):
    data = write_lerobot(tmp_path / "data", length=6)
    digests = [
        [each["digest"] for each in imported(data, *more).all_metadata()] for more in ([], ["dataset.params.fps=5"])
    ]
    assert digests[0] == digests[1] and len(set(digests[0])) == 3


def test_a_store_is_trained_on_at_the_size_that_is_asked_for(tmp_path, caplog):
    data = tmp_path / "data"
    for number in range(2):
        write_video(data / f"{number}.mp4", [numbered(number + n, (128, 256)) for n in range(3)])
    camera = {"intrinsics": [[200, 0, 127.5], [0, 200, 63.5], [0, 0, 1]], "camera_to_world": np.eye(4).tolist()}
    write_json(data / "calibration.json", {"video": camera})
    store = imported(data)
    assert store.spec.observations["video"].shape == (64, 128, 3)
    assert inspect(imported(data, "training.image_size=256").path, [])["fields"]["video"]["shape"] == [128, 256, 3]
    assert prepare(tmp_path / "shrunk", store.path) == prepare(tmp_path / "direct", data)
    shrunk, direct = (EpisodeStore(tmp_path / name / "episodes") for name in ("shrunk", "direct"))
    assert json.dumps(shrunk.spec.to_json()) == json.dumps(direct.spec.to_json())
    assert shrunk.all_metadata() == direct.all_metadata() and shrunk.field_shapes(0) == {"video": (16, 32, 3)}
    layer = {"dataset": {"data_dir": str(store.path)}, "training": {"image_size": 200}}
    source = open_dataset(resolve({"recipe": "video"}, layer, False), Progress())
    assert stored_image_size(source, 200, explicit=False) == 128 and "frames of 128 pixels" in caplog.text
    with pytest.raises(UserError, match="Set it to 128"):
        stored_image_size(source, 200, explicit=True)


def test_a_folder_is_a_split_by_its_name_or_beside_its_like():
    splits = {
        "a/Val/b": "val",
        "train2017": "train",
        "x/seg_test": "test",
        "x/seg_train/y": "train",
        "val/test": "test",
    }
    splits |= dict.fromkeys(["test_tube", "freight train", "contest", "seg_val", "."])
    assert folder_splits(splits) == splits
