"""Weighted mixes of recordings, and fine-tuning on new ones."""

import contextlib

import numpy as np
import pytest
import torch
from clips import numbered, train_warp, warp_settings, write_lerobot, write_robots, write_trajectory
from helpers import cli

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.config.checks import checked
from dreamloom.config.schema import DatasetConfig, leaves
from dreamloom.data.store import EpisodeStore
from dreamloom.datasets.recordings.importer import import_episodes
from dreamloom.datasets.recordings.scan import DatasetScan
from dreamloom.training.migrations import upgrade_config


@pytest.fixture(scope="module")
def robots(tmp_path_factory):
    return write_robots(tmp_path_factory.mktemp("robots") / "data", episodes=6, length=8)


@pytest.mark.slow
def test_each_set_is_read_split_and_sampled_by_its_own_settings(robots, tiny, tmp_path):
    write_lerobot(tmp_path / "arm")
    mix = [{"data_dir": str(robots), "params": {"cameras": ["front"]}, "heldout": 0.5}]
    mix.append({"data_dir": str(tmp_path / "arm"), "weight": 3})
    settings = warp_settings("", tiny["stage_1.params.encoder_name"])
    settings |= {"dataset.data_dir": None, "dataset.mix": mix, "conditioning.type": "none", "policy.target": ""}
    run = dreamloom.train("video", settings, tmp_path / "run", progress=False)
    replay = run.simulator.replay
    assert len(replay.spec.cameras) == 2 and replay.spec.action.width == 4
    held = [each["mix"]["set"] for each in EpisodeStore(run.path / "heldout").all_metadata()]
    assert held == [0, 0, 0, 1]
    sets = np.array([each["mix"]["set"] for each in replay.store.all_metadata()])
    assert sets[replay.episodes[replay.sample_indices(4000)]].mean() == pytest.approx(0.75, abs=0.03)
    export(run.path, tmp_path / "out", onnx=False)
    assert str(robots) not in (tmp_path / "out/config.yaml").read_text()
    assert dreamloom.load(tmp_path / "out").make_env().observation_space.keys() == replay.spec.observations.keys()
    with pytest.raises(UserError, match=r"dataset\.mix"):
        dreamloom.train("video", {"dataset.mix": mix[:1]}, run.path)


@pytest.mark.parametrize(("version", "own"), [(2, (0.1, False, None)), (1, (0.5, True, 5))])
def test_a_set_inherits_what_it_does_not_state(version, own):
    """Runs of version 1 stored every key, and inherited those at their default."""
    explicit = {"data_dir": "a", "heldout": 0.1, "strict": False, "params": {"fps": None}}
    dataset = {"heldout": 0.5, "strict": True, "params": {"fps": 5}, "mix": [explicit, {"mix": [{"data_dir": "b"}]}]}
    config = checked(upgrade_config({"format_version": version, "dataset": dataset}))
    found = [(leaf.heldout, leaf.strict, leaf.params.fps) for leaf, *_ in leaves(config.dataset, "dataset")]
    assert found == [own, (0.5, True, 5)]


def test_a_store_or_a_missing_folder_in_a_mix_is_named(robots, tmp_path):
    cli("data", "import", robots, "--out", tmp_path / "store", check=True)
    for name, message in [("store", r"mix\[1\] is an episode store"), ("absent", "absent' is not a folder")]:
        mix = [{"data_dir": str(robots)}, {"data_dir": str(tmp_path / name)}]
        with pytest.raises(UserError, match=message):
            dreamloom.train("video", {"dataset.mix": mix}, tmp_path / "run")


@pytest.mark.parametrize("strict", [(True, False), (False, True)])
def test_each_set_of_a_mix_is_imported_as_strictly_as_it_asks(tmp_path, strict):
    for folder in ("first/a", "first/b", "second/a"):
        write_trajectory(tmp_path / folder, np.eye(3)[:2], [numbered(0), numbered(1)])
    (tmp_path / "first/b/1.jpg").write_bytes(b"cut")  # Only the import reads this frame.
    mix = [
        DatasetConfig(data_dir=str(tmp_path / name), strict=each)
        for name, each in zip(("first", "second"), strict, strict=True)
    ]
    survey = DatasetScan(DatasetConfig(mix=mix), 32, lambda *_: None)
    with pytest.raises(UserError, match=r"1\.jpg cannot be used") if strict[0] else contextlib.nullcontext():
        assert len(import_episodes(survey, tmp_path / "store", lambda *_: None)) == 2


@pytest.mark.slow
def test_fine_tuning_starts_from_the_runs_model(robots, tiny, tmp_path):
    encoder = tiny["stage_1.params.encoder_name"]
    first = train_warp(tmp_path / "first", robots, encoder, {"training.epochs": 1})
    settings = warp_settings(write_robots(tmp_path / "new", episodes=4, length=6), encoder)
    del settings["stage_2.params"]
    settings |= {"stage_2.ckpt": str(first.path), "training.scheduler": {"base_lr": 1e-8, "final_lr": 1e-8}}
    tuned = dreamloom.train("video", settings | {"training.global_seed": 5}, tmp_path / "tuned", progress=False)
    torch.testing.assert_close(list(tuned.world_model.parameters()), list(first.world_model.parameters()))
