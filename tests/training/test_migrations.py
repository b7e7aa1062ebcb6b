"""Stored data of earlier format versions is upgraded in memory."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors import safe_open

import dreamloom
from dreamloom.config import schema
from dreamloom.training import checkpoints, migrations
from dreamloom.training.checkpoints import Checkpoints, newest_state
from dreamloom.training.migrations import read_stored_config, upgrade_checkpoint, upgrade_config

STORED = next(folder for folder in Path(__file__).parents if folder.name == "tests") / "stored" / "v1"


def test_every_earlier_version_has_a_step():
    assert len(migrations.CONFIG_STEPS) == schema.FORMAT_VERSION - 1
    assert len(migrations.CHECKPOINT_STEPS) == checkpoints.FORMAT_VERSION - 1


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("control", {"collector"}),
        ("generate", {"dataset_info", "dataset_digests"}),
        ("memory", {"problem_sampler", "grpo_reference"}),
    ],
)
def test_a_version_1_run_is_read_with_todays_entries(name, entries):
    state = newest_state(STORED / name)
    assert entries <= state.keys() and not migrations.RENAMED_ENTRIES.keys() & state.keys()
    assert read_stored_config(STORED / name / "config.yaml")["format_version"] == schema.FORMAT_VERSION


def test_missing_entries_are_added_and_stored_ones_kept():
    old = {"policy_state": 1, "agent_state": {"model/a": 2}, "held_for": torch.tensor([3, 4]), "recorder": {}}
    state = upgrade_checkpoint({"experience": old | {"terminates": True}, "grpo": {}, "grpo_reference": {"w": 5}}, 1)
    collector = state["collector"]
    assert collector["agent_state"] == {"policy": 1, "model/a": 2} and collector["terminates"]
    assert collector["explored_reward"].tolist() == [0, 0] and collector["recorder"] == {"digest": None}
    assert state["grpo_reference"] == {"w": 5} and "trigger_reference" not in state


def test_todays_version_and_a_file_without_one_take_no_step(monkeypatch):
    monkeypatch.setattr(migrations, "CONFIG_STEPS", [lambda config: config.update(upgraded=True)])
    for version, expected in (({"format_version": 1}, True), ({"format_version": 2}, False), ({}, False)):
        assert ("upgraded" in upgrade_config(version)) == expected and "upgraded" not in version
    assert upgrade_checkpoint({"experience": 1}, checkpoints.FORMAT_VERSION) == {"experience": 1}


def test_a_version_1_run_trains_on_and_is_written_as_todays(tmp_path):
    run = shutil.copytree(STORED / "control", tmp_path / "run")
    dreamloom.train("control", {"env.steps": 140}, run, trust_code=True, progress=False)
    assert yaml.safe_load((run / "config.yaml").read_text())["format_version"] == schema.FORMAT_VERSION
    with safe_open(Checkpoints(run / "checkpoints").paths()[-1], "pt") as file:
        assert file.metadata()["format_version"] == str(checkpoints.FORMAT_VERSION)
    assert newest_state(run)["env_steps"] == 140
