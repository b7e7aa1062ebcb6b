"""Seeded damage to the files that dreamloom's own parsers read. Only `UserError` may come out."""

import contextlib
import io
import json
import os
import pickle
import random

import numpy as np
import pytest
from clips import write_lerobot, write_video, write_workbook

from dreamloom import UserError
from dreamloom.config.schema import DatasetConfig, DatasetParams
from dreamloom.datasets.recordings.action_tables import read_actions
from dreamloom.datasets.recordings.pickles import read_arrays
from dreamloom.datasets.recordings.recording import ReaderContext
from dreamloom.datasets.recordings.scan import DatasetScan
from dreamloom.language.tasks.static import Table

pytestmark = pytest.mark.slow

ROUNDS = int(os.environ.get("DREAMLOOM_FUZZ_ROUNDS", "150"))
TOKENS = [*',;\t|"\n #[]{}:%-.e\0é', "NA", "1e999", "null", "true", "sep=", "9" * 400, "action", "time", "[]", "left"]
VALUES = [None, True, -1, 0, 2, 1e308, 10**400, float("nan"), "", "x", "0:01", [], [[]], [1, "a"], {}, {"a": {}}, [{}]]


def damaged_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(content) + 1)
        new = rng.choice(
            [b"", rng.choice(TOKENS).encode(), rng.choice(TOKENS).encode(), content[start : start + 9] * 2]
        )
        content[start : start + rng.choice([0, 1, 1, 5])] = new
    return bytes(content)


def damaged_value(value, rng):
    """Replace or remove one part of a JSON value."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return rng.choice(VALUES)
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = damaged_value(value[key], rng)
    return value


def fuzz(path, read, rounds=ROUNDS):
    """The whole file must be read, so that the damaged ones get past the first check."""
    content, rng = path.read_bytes(), random.Random(path.name)
    read(path)
    for _ in range(rounds):
        if path.suffix == ".json" and rng.random() < 0.7:
            path.write_text(json.dumps(damaged_value(json.loads(content), rng)))
        elif path.suffix == ".jsonl" and rng.random() < 0.7:
            lines = [json.loads(line) for line in content.splitlines()]
            path.write_text(
                "\n".join(json.dumps(damaged_value(line, rng) if rng.random() < 0.5 else line) for line in lines)
            )
        else:
            path.write_bytes(damaged_bytes(content, rng))
        with contextlib.suppress(UserError):
            read(path)
    path.write_bytes(content)


def survey(root):
    return lambda path: DatasetScan(DatasetConfig(data_dir=str(root)), 32, lambda *_: None, quiet=True)


def actions(path):
    return read_actions(path, ReaderContext(DatasetParams(), str, str, {}))


def questions(path):
    return Table(DatasetConfig(data_dir=str(path)), choices_column="options" if "json" in path.suffix else None)


ROW = {"time": 0, "action": {"x": 1, "key": "up"}, "state": [1, 2], "reward": 1, "done": False, "task": "go"}
QUESTION = {"question": "Leaf?", "answer": "B", "options": ["red", "green"]}


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("a.csv", 'Run 7\nt,act_x,act_y,obs,done\ns,m,,,\n0:00,5%,up,"[1, 2]",no\n# c\n0:01,2,w,[3 4],yes\n', actions),
        ("b.csv", "0,5;1\n2;-3,25\n\n1;2\n", actions),
        ("c.csv", "# action_x action_y\n1 2\n3 4\n", actions),
        ("a.json", json.dumps({"fps": 5, "steps": [ROW, ROW]}), actions),
        ("b.json", json.dumps({"columns": ["t", "action"], "data": [[0, 1], [1, 2]]}), actions),
        ("q.csv", 'Quiz\nquestion,answer\n"a, ""b""",1\nc;d,2\n', questions),
        ("q.jsonl", "\n".join([json.dumps(QUESTION)] * 2), questions),
        ("q.json", json.dumps({"data": [QUESTION]}), questions),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_tables(tmp_path, name, text, read):
    (tmp_path / name).write_text(text)
    fuzz(tmp_path / name, read)


def test_binary_files(tmp_path):
    fuzz(write_workbook(tmp_path / "a.xlsx", data=[["action"], [1]]), actions, ROUNDS // 5)
    np.savez(content := io.BytesIO(), actions=np.eye(2))
    (tmp_path / "a.npz").write_bytes(content.getvalue())
    fuzz(tmp_path / "a.npz", actions)
    np.save(tmp_path / "a.npy", np.eye(2))
    fuzz(tmp_path / "a.npy", actions)
    for protocol in (2, 5):
        (path := tmp_path / f"{protocol}.pkl").write_bytes(pickle.dumps({"yaw": np.eye(2)}, protocol))
        fuzz(path, lambda path: read_arrays(path, ("yaw",)))


def test_the_metadata_of_recordings(tmp_path):
    data = write_lerobot(tmp_path / "lerobot", 1, shared=False, splits={"test": "0:1"}, total_frames=4)
    for path in (data / "meta").iterdir():
        fuzz(path, survey(data), ROUNDS // 3)
    camera = {"intrinsics": np.eye(3).tolist(), "camera_to_world": np.eye(4).tolist(), "size": [32, 48]}
    droid = {
        "videos": [{"video_path": "a.mp4"}],
        "texts": ["go"],
        "states": [[1]] * 3,
        "action.x": [1, 2],
        "raw_length": 2,
    }
    for name, value in {
        "plain/a.json": {"time": [0, 0.1], "frame": [0, 1], "act": [1, 2], "rew": [0, 1], "state": [1, 2], "fps": 10},
        "plain/calibration.json": {"video": camera},
        "plain/captions.json": [{"file_name": "a.mp4", "text": "go"}],
        "droid/annotation/0.json": droid,
    }.items():
        data = write_video(tmp_path / name.split("/")[0] / "a.mp4", range(3)).parent
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(value))
        fuzz(tmp_path / name, survey(data), ROUNDS // 3)
