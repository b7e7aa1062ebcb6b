"""Every reader of text gets the same files as people save them, and every writer a disk that will not have it."""

import errno
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from clips import imported, raw_actions, write_lerobot, write_video
from pictures import numbered, write

from dreamloom import UserError
from dreamloom.cli.main import main
from dreamloom.config.resolve import read_request
from dreamloom.config.schema import DatasetConfig
from dreamloom.datasets.images.sets import ImageSet, SkippedFiles
from dreamloom.language.tasks.dynamic import _passages, _read_documents
from dreamloom.language.tasks.static import Table

SAVED = {
    "windows": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "empty lines": lambda text: f"\n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "windows-1252": lambda text: text.encode("cp1252"),
}


def episode(path):
    root = next(each for each in path.parents if each.name == "data")
    store = imported(root, "dataset.strict=true")
    metadata = store.metadata(0)
    return raw_actions(store, 0).round(3).tolist(), metadata["text"], list(metadata["calibration"])


def beside_video(path):
    write_video(path.with_name("a.mp4"), range(3))
    return episode(path)


def in_lerobot(path):
    content = path.read_bytes()
    write_lerobot(path.parents[1], 1, 2, shared=False)
    path.write_bytes(content)
    return episode(path)


def in_droid(path):
    write_video(path.parents[2] / "0.mp4", range(3), fps=5)
    return episode(path)


def caption(path):
    write(path.with_name("a.png"), numbered(1))
    images = ImageSet.open(DatasetConfig(data_dir=str(path.parent), strict=True), "dataset", SkippedFiles())
    return images.read((0, 0), None).text


def questions(path):
    problems = Table(DatasetConfig(data_dir=str(path)), heldout=str(path)).problems("training")
    return [(each.prompt, each.answer) for each in problems]


def documents(path):
    return [passage for text in _read_documents(path.parent, "text") for passage in _passages(text, 9)]


CAMERA = {"intrinsics": np.eye(3).tolist(), "camera_to_world": np.eye(4).tolist(), "note": "é"}
DROID = {"texts": ["é"], "videos": [{"video_path": "0.mp4"}], "action.joint": [0.5, 1, 2, 3, 4, 5, 6]}
MOVED, ASKED, STILL = ([[0.5, 1], [2, 3]], "", []), [("Où, là?", "1"), ("b", "2")], [[], []]
READERS = {
    "run.yaml": (read_request, "recipe: atari\nenv:\n  id: é\n", {"recipe": "atari", "env": {"id": "é"}}),
    "a.csv": (beside_video, "action_x,action_é\n0.5,1\n2,3\n", MOVED),
    "A.CSV": (beside_video, "Action_0;Action_é\n0,5;1\n2;3\n", MOVED),
    "a.tsv": (beside_video, "action_x\taction_é\n0.5\t1\n2\t3\n", MOVED),
    "a.jsonl": (beside_video, '{"action_x": 0.5, "action_é": 1}\n{"action_x": 2, "action_é": 3}\n', MOVED),
    "a.JSON": (beside_video, '{"Action_X": [0.5, 2],\n"action_é": [1, 3]}\n', MOVED),
    "a.TXT": (beside_video, "ouvre\nla porte é\n", (STILL, "ouvre la porte é", [])),
    "Calibration.JSON": (
        beside_video,
        json.dumps({"video": CAMERA}, indent=1, ensure_ascii=False),
        (STILL, "", ["video"]),
    ),
    "meta/episodes.jsonl": (in_lerobot, '{"episode_index": 0, "tasks": ["é"]}\n', ([[0, 0]], "é", [])),
    "annotation/train/0.json": (
        in_droid,
        json.dumps(DROID, indent=1, ensure_ascii=False),
        ([[0.5, 1, 2], [3, 4, 5]], "é", []),
    ),
    "A.txt": (caption, "un café\nnoir\n", "un café noir"),
    "q.csv": (questions, 'question,answer\n"Où, là?",1\nb,2\n', ASKED),
    "Q.CSV": (questions, "Question; Answer\nOù, là?;1\nb;2\n", ASKED),
    "q.tsv": (questions, "question\tanswer\nOù, là?\t1\nb\t2\n", ASKED),
    "q.JSONL": (questions, '{"Question": "Où, là?", "answer": 1}\n{"question": "b", "answer": 2}\n', ASKED),
    "q.json": (questions, '[{"question": "Où, là?", "answer": 1},\n{"question": "b", "answer": 2}]\n', ASKED),
    "notes.MD": (documents, "un\ncafé\n\nnoir\n", ["un café", "noir"]),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", READERS)
def test_a_file_gives_the_clean_ones_result_or_names_the_cause(tmp_path, name, saved):
    read, text, expected = READERS[name]
    write(path := tmp_path / "Mes données [1]" / "data" / name, SAVED[saved](text))
    if saved == "windows-1252":
        with pytest.raises(UserError, match=rf"(?i){re.escape(path.stem)}\..*not UTF-8"):
            read(path)
    else:
        assert read(path) == expected


WRITERS = [
    "train control env.id=CartPole-v1 --smoke --out {}",
    "data record CartPole-v1 --episodes 20 --out {}",
    "data import robot --out {}",
    "export control --no-onnx --out {}",
    "report control --out {}/a.html",
    "sample generate --out {}/a.png",
    "sample video --out {}/a.mp4",
    "eval control eval.eval_dir={}",
    "eval generate eval.eval_dir={}",
    "eval memory eval.eval_dir={}",
    "atari100k atari --smoke --out {}",
]


@pytest.fixture
def failing(tmp_path, monkeypatch, capsys):
    """Runs a command beside the stored fixtures, and gives the one line with which it fails."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored" / "v1", tmp_path / "v1"))
    write_lerobot(Path("robot"))

    def run(command):
        monkeypatch.setattr(sys, "argv", ["dreamloom", *command.split()])
        with pytest.raises(SystemExit, match="2"):
            main()
        return capsys.readouterr().err.splitlines()[-1]

    return run


@pytest.mark.parametrize("command", WRITERS)
def test_a_full_disk_is_named_and_leaves_no_half_file(failing, monkeypatch, command):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The limit would cut the cached bytecode of a late import.
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60, before[0][1]))
    try:
        message = failing(command.format("out"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before[0])
        signal.signal(signal.SIGXFSZ, before[1])
    assert message.startswith("Error: ") and "Free some space" in message
    assert [path for path in Path("out").rglob("*") if path.is_file() and path.stat().st_size] == []


@pytest.mark.parametrize("command", WRITERS)
def test_a_read_only_folder_is_named(failing, monkeypatch, command):
    """Root may write anywhere, so the refusal is staged."""
    mkdir = os.mkdir

    def refusing(path, *arguments, **options):
        if "locked" in Path(path).parts[:-1]:
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(os, "mkdir", refusing)
    assert re.fullmatch(
        r"Error: Cannot write to locked/out\S*: Read-only file system\. Give \S+ a folder.*",
        failing(command.format("locked/out")),
    )
