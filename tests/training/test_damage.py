"""Damage to our own files is named, what is whole is kept, and no command makes it worse."""

import json
import logging
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from clips import write_video
from helpers import text_of
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import dreamloom
from dreamloom import UserError
from dreamloom.cli.datasets import import_dataset, inspect
from dreamloom.cli.export import export
from dreamloom.cli.record import record
from dreamloom.core.spec import Field, Spec
from dreamloom.data.latent_cache import LatentCache
from dreamloom.data.store import EpisodeStore
from dreamloom.report.page import write_report
from dreamloom.report.summary import Summary
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.logs import EVENTS, MetricsLog

STORED = Path(__file__).parents[1] / "stored" / "v1"
SPEC = Spec({"flat": Field("image", (8, 8, 3)), "noisy": Field("image", (4, 4, 3))}, Field("vector", (2,)))


def damages(path, count, seed=0):
    """Cuts the file or flips one bit, at random places, and yields after each. It ends as it was."""
    content, chance = path.read_bytes(), random.Random(seed)
    for trial in range(count):
        damaged, place = bytearray(content), chance.randrange(len(content))
        damaged[place] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged if trial % 2 else content[:place])
        yield "flip" if trial % 2 else "cut"
    path.write_bytes(content)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def chunk(number):
    """Three rows. Each reward is its row's own number."""
    chance = np.random.default_rng(number)
    return {
        "observation/flat": np.full((3, 8, 8, 3), number, np.uint8),
        "observation/noisy": chance.integers(0, 256, (3, 4, 4, 3), np.uint8),
        "action": chance.random((3, 2), np.float32),
        "reward": np.arange(3 * number, 3 * number + 3, dtype=np.float32),
    }


@pytest.fixture
def store(tmp_path):
    """Four episodes of two chunks each."""
    store = EpisodeStore.create(tmp_path / "store", SPEC)
    for number in range(0, 8, 2):
        store.append(chunk(number + 1), store.append(chunk(number)), "truncated")
    store.sync()
    return store.path


def whole_chunks(store):
    """Checks every value that the store gives, and returns the numbers of its chunks."""
    numbers = []
    for episode in range(len(store)):
        own = [int(arrays["reward"][0]) // 3 for arrays, _ in store.pieces(episode)]
        np.testing.assert_equal([arrays for arrays, _ in store.pieces(episode)], [chunk(number) for number in own])
        assert own in ([own[0]], [own[0] // 2 * 2, own[0] + 1])
        numbers += own
    return numbers


@pytest.mark.parametrize("name", ["data.bin", "index.jsonl"])
def test_a_damaged_store_gives_its_whole_chunks_and_takes_no_more(store, name):
    lines = (store / "index.jsonl").read_bytes().splitlines(keepends=True)
    ends = np.cumsum([len(line) if name == "index.jsonl" else json.loads(line)["bytes"] for line in lines])
    for kind in damages(store / name, 40):
        before, opened = contents(store), EpisodeStore(store, verify_from=0)
        kept = whole_chunks(opened)
        assert name in opened.warnings[0]
        if kind == "cut":
            assert kept == list(np.flatnonzero(ends <= (store / name).stat().st_size))
        assert kind == "cut" or len(kept) >= 6  # A flipped line end joins two lines.
        if len(kept) < 8:
            with pytest.raises(UserError, match=name):
                opened.append(chunk(9))
        assert contents(store) == before


def test_a_changed_value_is_never_read(store):
    for _ in damages(store / "data.bin", 40):
        opened = EpisodeStore(store)
        try:
            assert len(whole_chunks(opened)) == 8 or opened.damage
        except UserError as error:
            assert "data.bin is damaged in episode" in str(error)


@pytest.mark.parametrize("name", ["data.bin", "index.jsonl"])
def test_a_released_store_without_the_newer_checksums_gives_no_wrong_values(tmp_path, name):
    path = shutil.copytree(STORED / "atari" / "episodes", tmp_path / "store")

    def pieces(store):
        found = (arrays for number in range(len(store)) for arrays, _ in store.pieces(number))
        return {repr([(key, each.shape, each.tobytes()) for key, each in arrays.items()]) for arrays in found}

    original = pieces(EpisodeStore(path))
    for _ in damages(path / name, 40):
        opened = EpisodeStore(path, verify_from=0)
        try:
            assert pieces(opened) <= original and (opened.warnings or pieces(opened) == original)
        except UserError as error:
            assert "damaged" in str(error)


@pytest.mark.parametrize("order", [[0, 1, 2, 4, 5, 6, 7], [0, 1, 2, 2, 3, 4, 5, 6, 7], [0, 1, 3, 2, 4, 5, 6, 7]])
def test_lines_that_are_missing_repeated_or_swapped_are_named(store, order):
    lines = (store / "index.jsonl").read_bytes().splitlines(keepends=True)
    (store / "index.jsonl").write_bytes(b"".join(lines[number] for number in order))
    opened = EpisodeStore(store)
    kept = whole_chunks(opened)
    assert "damaged at line" in " ".join(opened.damage) and len(kept) == len(set(kept)) >= 7


@pytest.mark.parametrize("number", [0, 7])
def test_a_changed_episode_number_in_a_released_store_is_named(tmp_path, number):
    index = shutil.copytree(STORED / "atari" / "episodes", tmp_path / "store") / "index.jsonl"
    index.write_bytes(index.read_bytes().replace(b'"episode":3,', b'"episode":%d,' % number, 1))
    assert "damaged at line" in EpisodeStore(index.parent).damage[0]


def test_a_repair_erases_nothing(store):
    os.truncate(store / "data.bin", (store / "data.bin").stat().st_size // 2 + 9)
    before, opened = contents(store), EpisodeStore(store)
    opened.repair()
    for name in ("data.bin", "index.jsonl"):
        (kept,) = (store / "set-aside").glob(f"*{name}")
        assert (store / name).read_bytes() + kept.read_bytes() == before[store / name]
    opened.append(chunk(8))
    assert whole_chunks(EpisodeStore(store, verify_from=0)) == [0, 1, 2, 3, 8] and not EpisodeStore(store).warnings


def test_the_data_commands_name_a_cut_store_and_an_import_makes_it_whole_again(tmp_path):
    record("CartPole-v1", recorded := tmp_path / "recorded", None, 3, None, False)
    os.truncate(recorded / "data.bin", (recorded / "data.bin").stat().st_size - 5)
    before, summary = contents(recorded), inspect(recorded, None)
    assert summary["episodes"] == 2 and "of episode 2" in summary["warnings"][0]
    with pytest.raises(UserError, match=r"data\.bin was cut short"):
        record("CartPole-v1", recorded, None, 1, None, False)
    assert contents(recorded) == before
    (recorded / "store.json").unlink()
    with pytest.raises(UserError, match=r"lost its store\.json"):
        record("Pendulum-v1", recorded, None, 1, None, False)

    (tmp_path / "videos").mkdir()
    for name in "ab":
        write_video(tmp_path / "videos" / f"{name}.mp4", range(3))
    import_dataset(tmp_path / "videos", imported := tmp_path / "imported", None)
    whole = (imported / "data.bin").read_bytes()
    os.truncate(imported / "data.bin", len(whole) - 5)
    import_dataset(tmp_path / "videos", imported, None)
    assert (imported / "data.bin").read_bytes() == whole


def test_a_damaged_latent_cache_is_encoded_again(tmp_path, caplog):
    latents = np.random.default_rng(0).random((20, 2, 3), np.float32)
    cache = LatentCache(tmp_path, "a", (2, 3))
    cache.extend(latents)
    cache.sync()
    for _ in damages(cache.path, 20):
        caplog.clear()
        cache = LatentCache(tmp_path, "a", (2, 3), 20)
        assert "a.f32" in caplog.text and cache.rows == 0
        cache.extend(latents)
        cache.sync()
        np.testing.assert_equal(cache.read(np.arange(20)).numpy(), latents)


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    for number in (0, 1):
        checkpoints.save({"number": number, "weights": torch.full((2, 3), float(number))})
    newest = checkpoints.paths()[-1]
    for _ in damages(newest, 150):
        state = Checkpoints(checkpoints.folder).newest()
        torch.testing.assert_close(state["weights"], torch.full((2, 3), float(state["number"])))
    whole = newest.read_bytes()
    for old, new in ((b'"F32"', b'"I32"'), (b"[2,3]", b"[3,2]"), (b'version":"2"', b'version":"3"')):
        newest.write_bytes(whole.replace(old, new))
        assert checkpoints.newest()["number"] == 0
    checkpoints.save({"number": 2})
    assert [path.name for path in (tmp_path / "set-aside").iterdir()] == ["0-000001.safetensors"]


@pytest.mark.parametrize("name", ["metrics.jsonl", EVENTS])
def test_a_cut_log_goes_on_from_its_whole_entries(tmp_path, caplog, name):
    log = MetricsLog(tmp_path)
    for step in range(6):
        log.write("policy", step, {"loss": 0.5})
    state = log.state_dict()
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 3)
    log.load_state_dict(state)
    log.write("policy", 6, {"loss": 0.5})
    lines = [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").read_bytes().splitlines()]
    events = [event.step for event in LegacyEventFileLoader(str(tmp_path / EVENTS)).Load()]
    assert Path(name).name in caplog.text and (events if name == EVENTS else lines) == [0, 1, 2, 3, 4, 6]


def test_a_deleted_newest_checkpoint_is_noticed_and_a_users_files_stay(tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    checkpoints.save({"number": 0})
    own = [Path(shutil.copy(checkpoints.paths()[0], checkpoints.folder / f"{n}.safetensors")) for n in (0, 2024)]
    for number in (1, 2, 3):
        checkpoints.save({"number": number})
    assert all(path.exists() for path in own) and checkpoints.newest()["number"] == 3 and not caplog.text
    checkpoints.paths()[-1].unlink()
    assert checkpoints.newest()["number"] == 2 and "is lost, so the older 000002" in caplog.text


def test_the_scores_of_an_earlier_attempt_tell_of_a_lost_checkpoint_only_in_a_released_run(tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    checkpoints.save({"seconds": 1})
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval" / "scores.json").write_text('{"train_seconds": 2}')
    (checkpoints.folder / "000007.safetensors").mkdir()
    assert checkpoints.newest() and not caplog.text
    (checkpoints.folder / ".newest").unlink()
    assert checkpoints.newest() and "is lost" in caplog.text


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A released run that has trained on."""
    path = shutil.copytree(STORED / "control", tmp_path_factory.mktemp("damage") / "run")
    return dreamloom.train("control", {"env.steps": 140}, path, trust_code=True, progress=False).path


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize("name", ["config.yaml", "eval/scores.json", "metrics.jsonl"])
def test_the_report_names_a_damaged_file(run, caplog, name):
    assert Summary.read(run).problems == [] and not caplog.text
    for _ in range(2):
        (run / name).write_bytes((run / name).read_bytes()[: (run / name).stat().st_size // 2 - 3] + b"\n")
        caplog.clear()
        try:
            page = text_of(write_report([Summary.read(run)], run / "report.html"))
        except UserError as error:
            assert name == "config.yaml" and name in str(error)
        else:
            assert Path(name).name in caplog.text and "Verdict" in page


def test_a_run_resumes_past_cut_logs_and_a_lost_checkpoint(run, caplog):
    for path in (run / "metrics.jsonl", run / EVENTS):
        os.truncate(path, path.stat().st_size // 2)
    Checkpoints(run / "checkpoints").paths()[-1].unlink()
    dreamloom.load(run, trust_code=True)
    assert "is lost, so the older" in caplog.text
    dreamloom.train("control", None, run, trust_code=True, progress=False)
    assert "metrics.jsonl no longer holds" in caplog.text and Summary.read(run).problems == []


@pytest.mark.parametrize("harm", ["cut", "flip", "swap", "delete"])
def test_a_run_whose_store_is_damaged_is_refused_and_left_as_it_is(run, harm):
    data = (run / "episodes" / "data.bin").read_bytes()
    if harm in ("cut", "flip"):
        (run / "episodes" / "data.bin").write_bytes(data[:-9] if harm == "cut" else bytes([data[0] ^ 1]) + data[1:])
    else:
        spec = EpisodeStore(run / "episodes").spec
        shutil.rmtree(run / "episodes")
        for number in range(40 * (harm == "swap")):
            EpisodeStore.create(run / "episodes", spec).append(chunk(number))
    before = contents(run)
    with pytest.raises(UserError, match="episodes"):
        dreamloom.train("control", {"env.steps": 160}, run, trust_code=True, progress=False)
    assert contents(run) == before


def test_an_export_carries_no_damage_on_and_names_its_own(run, tmp_path, caplog):
    scores = run / "eval" / "scores.json"
    scores.write_text(scores.read_text()[:50])
    with caplog.at_level(logging.WARNING):
        export(run, out := tmp_path / "out", onnx=False, trust_code=True)
    assert "scores.json is damaged" in caplog.text and not (out / "eval").exists()
    for _ in damages(out / "model.safetensors", 4):
        with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
            dreamloom.load(out, trust_code=True)
    (out / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"lacks checkpoints/ and model\.safetensors"):
        dreamloom.load(out, trust_code=True)
