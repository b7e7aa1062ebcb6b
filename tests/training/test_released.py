"""What a release stored opens, gives the outputs that it gave, and trains on. Nothing in `stored/` is rewritten."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
from helpers import last_state
from released import behaviour, default_behaviour

import dreamloom
from dreamloom import UserError
from dreamloom.cli.datasets import inspect
from dreamloom.report.page import write_report
from dreamloom.report.summary import Summary

STORED = Path(__file__).parents[1] / "stored"
EXPECTED = json.loads((STORED / "v1" / "expected.json").read_text())
EXPECTED["screen"] = json.loads(zipfile.Path(STORED / "v1-screen.zip", "screen/expected.json").read_text())
DEFAULTS = json.loads(zipfile.Path(STORED / "v1-defaults.zip", "expected-defaults.json").read_text())
RECIPES = {"screen": "atari", "joint": "control", "joint-pixels": "control", "warp": "video", "kv_weaver": "memory"}
RECIPES |= {"student": "generate", "ddt": "generate"}
MORE = {
    "control": {"env.steps": 140},
    "atari": {"env.steps": 140},
    "screen": {"env.steps": 140},
    "video": {"training.epochs": 2},
    "generate": {"training.epochs": 3},
    "memory": {"memory.trigger_updates": 3},
    "joint": {"env.steps": 80},
    "joint-pixels": {"env.steps": 80},
    "warp": {"training.epochs": 2},
    "clone": {"training.epochs": 2},
    "student": {"distill.training.epochs": 2},
    "ddt": {"training.epochs": 2},
    "kv_weaver": {"memory.trigger_updates": 3},
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "v1", tmp_path / "v1"))
    shutil.unpack_archive(STORED / "v1-screen.zip")  # Its tables are large, and nearly empty.
    shutil.unpack_archive(STORED / "v1-defaults.zip")
    networks = re.compile(r"(?<!target): (encoder|llama|vae)$", re.M)
    for config in Path().glob("*/config.yaml"):  # As they were written, with absolute paths.
        config.write_text(networks.sub(lambda name: f": {Path.cwd() / name[1]}", config.read_text()))


@pytest.mark.parametrize("name", EXPECTED)
def test_version_1_opens_and_does_what_it_did(stored, name):
    found = behaviour(Path(name))
    assert found == {key: pytest.approx(values, rel=2e-3, abs=1e-5) for key, values in EXPECTED[name].items()}


@pytest.mark.parametrize("name", DEFAULTS)
def test_a_default_model_of_version_1_opens_and_does_what_it_did(stored, name):
    if "ddt" in name:
        pytest.importorskip("diffusers", reason="It needs the extra 'vae'")
    found = default_behaviour(Path(name))
    assert found == {key: pytest.approx(values, rel=2e-3, abs=1e-5) for key, values in DEFAULTS[name].items()}


@pytest.mark.parametrize("name", MORE)
def test_a_run_of_version_1_is_reported_and_trains_on(stored, name):
    def updates():
        return sum(part["updates"] for part in last_state(run).values() if isinstance(part, dict) and "updates" in part)

    if name == "ddt":
        pytest.importorskip("diffusers", reason="It needs the extra 'vae'")
    run, recipe = Path(name), RECIPES.get(name, name)
    before, logged = updates(), (run / "metrics.jsonl").read_bytes()
    assert "image/svg+xml" in write_report([Summary.read(run)], Path("report.html")).read_text(encoding="utf-8")
    dreamloom.train(recipe, MORE[name], run, trust_code=True, progress=False)
    assert updates() > before and (run / "metrics.jsonl").read_bytes().startswith(logged)


def test_a_param_that_is_newer_than_the_run_cannot_be_changed_on_resuming(stored):
    with pytest.raises(UserError, match=r"decoder_overlap \(from 0.0 to 0.5\)"):
        dreamloom.train("generate", {"stage_1.params.decoder_overlap": 0.5}, "generate", trust_code=True)


@pytest.mark.parametrize(
    "file",
    [
        "control/config.yaml",
        "export/config.yaml",
        "export/model.safetensors",
        "control/checkpoints/*",
        "control/episodes/store.json",
    ],
)
def test_a_newer_version_is_named_before_anything_that_it_added(stored, file):
    (path,) = Path().glob(file)
    if path.suffix == ".safetensors":
        safetensors.torch.save_file({}, path, {"format_version": "3"})
    else:
        path.write_text('{"format_version": 3, "novelty": true}')
    folder, before = path.parts[0], path.read_bytes()
    attempts = [lambda: dreamloom.load(folder).make_env()]
    attempts += [lambda: dreamloom.train("control", MORE["control"], folder, progress=False)] * (folder == "control")
    attempts += [lambda: Summary.read(Path(folder))] * (path.suffix == ".yaml")
    attempts += [lambda: inspect(path.parent, None)] * (path.suffix == ".json")
    for attempt in attempts:
        with pytest.raises(UserError, match=r"format version 3, and this dreamloom reads up to version [12]\. Upgrade"):
            attempt()
    assert path.read_bytes() == before
