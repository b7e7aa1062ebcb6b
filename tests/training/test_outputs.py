"""Commands overwrite and delete only what dreamloom made."""

import errno
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import dreamloom
from dreamloom import UserError
from dreamloom.core.files import PARTIAL_PREFIX
from dreamloom.data.latent_cache import remove_caches
from dreamloom.data.store import EpisodeStore
from dreamloom.training.folders import (
    FILE,
    IMPORT,
    NEW,
    RUN,
    SCORES,
    STAGING,
    STORE,
    check_eval_dir,
    check_output,
    replacing,
    writing,
)

STORED = next(folder for folder in Path(__file__).parents if folder.name == "tests") / "stored" / "v1"
FOLDERS = pytest.mark.parametrize("output", [RUN, STORE, IMPORT, NEW], ids=lambda output: output.name)


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "control", tmp_path / "run")


@FOLDERS
@pytest.mark.parametrize(
    "name", ["import.json", "config.yaml", "data.bin", ".lock", ".partial-a", "eval/scores.json", "checkpoints/1.pt"]
)
def test_a_users_file_with_one_of_our_names_is_kept(tmp_path, output, name):
    put(tmp_path / name, "{}")
    with pytest.raises(UserError, match="a new or an empty folder"), writing(tmp_path, output):
        pass
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["{}"]


@FOLDERS
@pytest.mark.parametrize("target", ["elsewhere", "nothing"])
def test_a_link_within_a_new_folder_is_refused(tmp_path, output, target):
    (tmp_path / "elsewhere").mkdir(), (tmp_path / "out").mkdir()
    (tmp_path / "out" / "eval").symlink_to(tmp_path / target)
    with pytest.raises(UserError, match="such as eval"):
        check_output(tmp_path / "out", output)


@FOLDERS
def test_a_linked_folder_with_leftovers_is_written_and_cleaned(tmp_path, output):
    put(tmp_path / "disk" / ".DS_Store"), put(tmp_path / "disk" / STAGING / "data.bin")
    (tmp_path / "out").symlink_to(tmp_path / "disk")
    with writing(tmp_path / "out", output) as folder:
        put(folder / "a")
        with pytest.raises(UserError, match=r"Another process|holds"), writing(tmp_path / "out", output):
            pass
    assert sorted(path.name for path in (tmp_path / "disk").iterdir()) == [".DS_Store", "a"]


def test_a_project_with_a_runs_config_and_its_own_checkpoints_is_no_run(tmp_path):
    shutil.copy(STORED / "control" / "config.yaml", tmp_path)
    put(tmp_path / "checkpoints" / "best.pt")
    with pytest.raises(UserError, match="other files and no run"):
        check_output(tmp_path, RUN)
    check_output(tmp_path / "store", IMPORT)


def test_a_failed_command_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), writing(tmp_path / "a" / "b", NEW) as folder:
        put(folder / "half")
        raise KeyError
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["media", "eval", "episodes/latents", "episodes/data.bin", "metrics.jsonl"])
def test_a_link_in_a_run_is_not_written_through(run, tmp_path, name):
    if (run / name).exists():
        (run / name).rename(tmp_path / "moved")
    (run / name).symlink_to(tmp_path / "moved")
    with pytest.raises(UserError, match=f"{name}, which is a link"):
        dreamloom.train("control", None, run, trust_code=True, progress=False)


@pytest.mark.parametrize("name", ["report.html", "eval/scores.json", "metrics.jsonl", "media"])
def test_a_users_file_in_a_run_is_not_overwritten(run, name):
    shutil.rmtree(run / "media", ignore_errors=True)
    put(run / name, '{"mine": 1}')
    with pytest.raises(UserError, match=f"{name}, which it did not make"):
        check_output(run, RUN)


def test_resuming_keeps_a_users_other_files(run):
    own = [put(run / name) for name in ("import/a.mp4", "import.json", "episodes/latents/mine.f32", "media/a.png")]
    own += [put(run / "eval" / "notes.csv"), run / "set-aside" / "0-learning_curve.png"]
    put(run / "media" / "learning_curve.png")
    leftover = put(run / "checkpoints" / ".partial-000009.safetensors")
    dreamloom.train("control", {"env.steps": 140}, run, trust_code=True, progress=False)
    remove_caches(run / "episodes", None)
    assert [path.read_text() for path in own] == ["mine"] * 6 and not leftover.exists()


def test_a_runs_own_folders_take_no_other_output(run, tmp_path):
    offline = shutil.copytree(STORED / "video", tmp_path / "offline")  # It has an import.json.
    for path, output in (
        (run / "more", IMPORT),
        (run / "episodes", STORE),
        (run / "heldout/a", NEW),
        (offline, IMPORT),
    ):
        with pytest.raises(UserError, match="within the run"):
            check_output(path, output)
    check_output(run / "export", NEW)
    check_output(run / "demonstrations", STORE)


def test_a_file_is_replaced_only_as_dreamloom_left_it(tmp_path):
    for text in ("first", "second"):
        with writing(tmp_path / "a.txt", FILE) as file:
            file.write_text(text)
    (tmp_path / "b.png").symlink_to(tmp_path / "nothing")
    for path in (put(tmp_path / "a.txt", "edited"), put(tmp_path / "index.html"), tmp_path / "b.png"):
        with pytest.raises(UserError, match=r"Give --out (a new name|another path)"):
            check_output(path, FILE)
    check_output(put(tmp_path / "old.html", "<title>run · dreamloom</title>"), FILE)


def test_a_users_scores_are_refused_before_the_evaluation(run, tmp_path):
    check_output(run / "eval", SCORES)
    put(tmp_path / "results" / "scores.json", '{"accuracy": 1}')
    setting = {"eval.eval_dir": str(tmp_path / "results")}
    with pytest.raises(UserError, match=r"scores\.json, .* change eval\.eval_dir"):
        dreamloom.load(run, setting, trust_code=True)
    with pytest.raises(UserError, match=r"change eval\.eval_dir"):
        dreamloom.train("control", setting, tmp_path / "new", smoke=True, progress=False)
    assert not (tmp_path / "new").exists()


def test_a_users_tables_in_the_eval_dir_are_refused_only_under_the_runs_name(run, tmp_path):
    put(tmp_path / "results" / "survey_raw.csv")
    check_eval_dir(str(tmp_path / "results"), run)
    put(tmp_path / "results" / "run_raw.csv")
    with pytest.raises(UserError, match=r"run_raw\.csv, which it did not make"):
        check_eval_dir(str(tmp_path / "results"), run)


def test_a_picture_that_may_be_the_users_is_set_aside_and_ours_is_replaced(tmp_path):
    picture = put(tmp_path / "media" / "prediction.png")
    for text in ("first", "second"):
        with replacing([picture, picture.with_suffix(".mp4")], tmp_path):
            picture.write_text(text)
    assert [path.read_text() for path in (tmp_path / "set-aside").iterdir()] == ["mine"]


def test_a_killed_write_in_a_subfolder_does_not_block_the_next_command(tmp_path):
    put(tmp_path / "hopper" / f"{PARTIAL_PREFIX}settings.yaml")
    check_output(tmp_path, RUN)
    put(tmp_path / "hopper" / "settings.yaml")
    with pytest.raises(UserError, match="other files"):
        check_output(tmp_path, RUN)


def test_a_store_whose_creation_met_a_full_disk_is_created_again(tmp_path, monkeypatch):
    spec = EpisodeStore(STORED / "control" / "episodes").spec
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Free some space"), writing(tmp_path, STORE):
        patch.setattr("dreamloom.data.store.write_text", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        EpisodeStore.create(tmp_path, spec)
    with writing(tmp_path, STORE):
        assert not EpisodeStore.create(tmp_path, spec).warnings
