"""Tables of actions as people save them, and their alignment with a video."""

import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from clips import accounted, imported, numbers_of, raw_actions, write_json, write_video

from dreamloom import UserError
from dreamloom.cli.datasets import inspect
from dreamloom.config.schema import DatasetParams
from dreamloom.datasets.files import Unreadable
from dreamloom.datasets.recordings.action_tables import read_actions
from dreamloom.datasets.recordings.align import LAST_ACTIONS
from dreamloom.datasets.recordings.recording import ReaderContext

CLEAN = [[0.5, -1.25], [1500.0, 2.0], [0.0, 3.0]]


def table_of(tmp_path, content, name="a.csv", keys=None, warnings=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    warn = ([] if warnings is None else warnings).append
    try:
        return read_actions(tmp_path / name, ReaderContext(DatasetParams(action_keys=keys), warn, warn, {}))
    except UserError as error:  # Choose all the columns that a refusal offers.
        if not (offered := re.search(r"may be one: (.*)\. Choose", str(error))):
            raise
        return table_of(tmp_path, content, name, offered[1].split(", "), warnings)


def actions_of(*arguments, **options):
    return np.hstack(list(table_of(*arguments, **options).actions.values())).tolist()


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n0.5,-1.25\n1500,2\n0,3\n",
        "0.5,-1.25\n1500,2\n0,3",
        "x;y\r\n0,5;-1,25\r\n1500;2\r\n0;3\r\n",
        "0,5;-1,25\n1500;2\n0;3",
        "\ufeffx,y\n0.5,-1.25\n1.5e3,2\n0,3\n",
        "x\ty\n0,5\t\u22121,25\n1500\t2\n0\t3\n".encode("utf-16"),
        'x,y\n"0,5","-1,25"\n1500,2\n0,3\n',
        "Robot run 7,\n\nx,y\n0.5,-1.25\n,\n\n1500,2\n0,3\n\n",
        "Robot run 7\nx;y;;\n0,5;-1,25;;\n;;;\n1500;2;;\n0;3;;\n",
        "Robot run 7\n0.5,-1.25\n1500,2\n0,3\n",
        "time,x,y\ns,m,m\n0,0.5,-1.25\n1,1500,2\n2,0,3\n",
        "sep=;\nx;y\n0,5;-1,25\n1500;2\n0;3\n",
        "# x y\n0.5  -1.25\n1500 2\n0 3\n",
        ",0,1\n0,0.5,-1.25\n1,1500,2\n2,0,3\n",
        "0,1\n0.5,-1.25\n1500,2\n0,3\n",
        "Time (s), file, X, Y, Reward\n0, a.png, 0.5, -1.25, 1\n0.1, b.png, 1500, 2, 1\n0.2, c.png, 0, 3, 1\n",
        "obs,next_obs,x,y,done\n1,2,0.5,-1.25,0\n2,3,1500,2,0\n3,4,0,3,1\n",
        "speed,action_0,action_1\n9,0.5,-1.25\n9,1500,2\n9,0,3\n",
        'frame,action\n0,"[0.5, -1.25]"\n1,[1500 2]\n2,"[0, 3]"\n',
    ],
)
def test_a_sheet_gives_the_actions_of_the_clean_one(tmp_path, content):
    assert actions_of(tmp_path, content) == CLEAN


def test_one_column_with_decimal_commas_is_not_two(tmp_path):
    assert actions_of(tmp_path, "x\n0,5\n1,25\n") == [[0.5], [1.25]]
    assert actions_of(tmp_path, "x,y\n0,5\n1,25\n") == [[0, 5], [1, 25]]


def test_percentages_truth_values_and_words_are_actions(tmp_path):
    assert actions_of(tmp_path, "gas,brake\n40%,yes\n2.5 %,No\n") == [[0.4, 1], [0.025, 0]]
    assert actions_of(tmp_path, "x,arm\n3,Up\n4,down\n5,up\n") == [[3, 0], [4, 1], [5, 0]]
    for name, keys in (("a", "left\nup"), ("b", "fire\nＬeft.")):
        write_video(tmp_path / f"data/{name}.mp4", range(3)).with_suffix(".csv").write_text(f"key\n{keys}")
    store = imported(tmp_path / "data")
    assert [raw_actions(store, number).tolist() for number in (0, 1)] == [[0, 1], [2, 0]]
    assert inspect(store.path, [])["action_words"] == {"key": ["left", "up", "fire"]}


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("timestamp_ns", ["1700000000000000000", "1700000001500000000"]),
        ("Time (µs)", ["0", "1500000"]),
        ("elapsedMs", ["0", "1500"]),
        ("header.stamp.sec,header.stamp.nanosec", ["7,0", "8,500000000"]),
        ("time", ["0:00", "00:01.5"]),
        ("Timestamp", ["2024-02-29T23:59:59Z", "2024-03-01T00:00:00.5Z"]),
    ],
)
def test_a_time_in_any_unit_is_no_action(tmp_path, name, cells):
    table = table_of(tmp_path, f"{name},x\n{cells[0]},1\n{cells[1]},2\n")
    assert list(table.actions) == ["x"] and np.diff(table.times) * table.time_unit == pytest.approx([1.5])


def test_done_at_a_time_limit_is_no_termination(tmp_path):
    assert table_of(tmp_path, "x,done,truncated\n1,0,0\n2,1,0\n").terminated
    assert not table_of(tmp_path, "x,done,TimeLimit.truncated\n1,0,0\n2,1,1\n").terminated


def episodes_of(folder, *tables, options=()):
    """Import a video beside each table, with a frame for each row."""
    for number, table in enumerate(tables):
        write_video(folder / f"data/{number}.mp4", range(table.count("\n"))).with_suffix(".csv").write_text(table)
    return imported(folder / "data", *options)


@pytest.mark.parametrize(("column", "cells"), [("done", "0010001"), ("episode", "7778888"), ("is_first", "1001000")])
def test_a_table_may_hold_several_episodes(tmp_path, column, cells):
    store = episodes_of(tmp_path, f"action,reward,{column}" + "".join(f"\n{n},1,{c}" for n, c in enumerate(cells)))
    assert [numbers_of(store.episode(n)["observation/video"]) for n in (0, 1)] == [[0, 1, 2], [3, 4, 5, 6]]
    assert [raw_actions(store, n).tolist() for n in (0, 1)] == [[0, 1], [3, 4, 5]]
    assert [store.episode(n)["reward"].sum() for n in (0, 1)] == [3, 4]
    assert store.metadata(0)["digest"] != store.metadata(1)["digest"]


@pytest.mark.parametrize(("done", "ends"), [("null", [1, 0, 0]), ("terminated", [1, 1, 1]), ("truncated", [0, 0, 0])])
def test_done_in_the_longest_episodes_may_be_a_time_limit(tmp_path, done, ends):
    tables = ["action,done" + "\n1,0" * steps + "\n1,1" for steps in (2, 4, 4)]
    store = episodes_of(tmp_path, *tables, options=[f"dataset.params.done={done}"])
    assert [store.end(number) == "terminated" for number in range(3)] == ends


def test_columns_are_matched_by_name_or_refused(tmp_path):
    first = "action_a,action_b,state_x,state_y" + "\n1,2,10,20" * 3
    store = episodes_of(tmp_path, first, "State_Y,action_b,action_a,state_x" + "\n20,2,1,10" * 3)
    assert store.episode(1)["observation/state"][0].tolist() == [10, 20] and raw_actions(store, 1)[0].tolist() == [1, 2]
    with pytest.raises(UserError, match=r"0\.mp4 and 1\.mp4 has state_y, state_z"):
        episodes_of(tmp_path, first, first.replace("state_y", "state_z"))


def test_only_columns_named_as_actions_are_actions(tmp_path):
    with pytest.raises(UserError, match=r"steer, temperature\. Choose with dataset\.params\.action_keys"):
        episodes_of(tmp_path, "time,steer,temperature\n0,1,20\n0.1,0,21")
    assert imported(tmp_path / "data", "dataset.params.action_keys=[]").spec.action.width == 0
    for header in ("action_steer,temperature", "key_w,note", "action_a,action_log_prob", "key_w,key_frame"):
        assert raw_actions(episodes_of(tmp_path, f"{header}\n1,20\n0,21"), 0).tolist() == [1]


def test_words_and_numbers_do_not_share_an_action(tmp_path):
    with pytest.raises(UserError, match="words in some episodes and numbers in others"):
        episodes_of(tmp_path, "action\n1\n0", "action\nleft\nup")


def test_actions_joined_within_a_step_are_not_the_components_of_a_wider_one(tmp_path):
    write_json(write_video(tmp_path / "data/a.mp4", range(3)).with_suffix(".json"), [0.5, 1, 2, 3])
    write_json(write_video(tmp_path / "data/b.mp4", range(3)).with_suffix(".json"), [[0.5, 1], [2, 3]])
    assert [each["actions"] for each in imported(tmp_path / "data").all_metadata()] == [[[0, 2]], [[2, 4]]]


def test_metadata_beside_a_video_is_no_action_table(tmp_path):
    write_json(tmp_path / "data/0.json", {"resolution": [48, 32], "tags": ["a", "b"], "caption": "go"})
    store = episodes_of(tmp_path, "action\n1\n0")
    assert (store.metadata(0)["text"], raw_actions(store, 0).tolist()) == ("go", [1])


@pytest.mark.parametrize("seed", range(6))
def test_each_formats_own_writer_gives_the_same_values(tmp_path, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(random.integers(2, 30), random.integers(1, 5))) * 10.0 ** random.integers(-6, 6)
    frame = pd.DataFrame(values).add_prefix("joint ").assign(reward=random.integers(0, 3, len(values)))
    index = bool(seed % 2)
    frame.to_csv(tmp_path / "a.csv", index=index)
    frame.to_csv(tmp_path / "b.csv", sep=";", decimal=",", index=index, encoding="utf-8-sig")
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=index, encoding="utf-16")
    frame.to_excel(tmp_path / "a.xlsx", index=index, startrow=seed, startcol=seed % 3)
    frame.to_parquet(tmp_path / "a.parquet", index=index)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True, double_precision=15)
    frame.to_json(tmp_path / "a.json", orient=["columns", "records", "split"][seed % 3], double_precision=15)
    np.savez(tmp_path / "a.npz", actions=values, rewards=frame["reward"])
    header = " ".join(frame.columns.str.replace(" ", "_"))
    np.savetxt(tmp_path / "c.csv", frame, header=header)
    for path in tmp_path.iterdir():
        table = table_of(tmp_path, path.read_bytes(), path.name)
        np.testing.assert_allclose(np.hstack(list(table.actions.values())), values, 1e-12, 1e-14, err_msg=path.name)
        assert table.rewards.tolist() == frame["reward"].tolist()


@pytest.mark.parametrize("name", ["actions.xlsx", "actions.parquet", "a.xlsx"])
def test_workbooks_and_parquet_beside_a_video_are_read_and_accounted_for(tmp_path, name):
    video = write_video(tmp_path / "data/a.mp4", range(3))
    frame = pd.DataFrame({"step": [0, 1, 2], "action": [2, 1, 0], "note": "ok"})
    (frame.to_excel if name.endswith("xlsx") else frame.to_parquet)(video.with_name(name), index=False)
    assert raw_actions(imported(video.parent), 0).tolist() == [2, 1]
    summary = inspect(video, [])
    assert accounted(summary, "used")["rows"] == {"steps": 2} and accounted(summary, "skipped") == {
        "rows": {LAST_ACTIONS: 1},
        "columns": {"not modelled": 2},
    }


def test_an_empty_row_that_may_be_a_missing_action_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", range(4)).with_suffix(".csv")
    path.write_text("action_x,action_y\n1,2\n,\n3,4\n5,6\n")
    with pytest.raises(UserError, match="line 3 is empty, and may stand for a missing action"):
        inspect(tmp_path, [])
    path.write_text("action_x,action_y\n1,2\n,\n3,4\n5,6\n7,8\n")
    assert accounted(inspect(tmp_path, []), "skipped")["rows"] == {"empty": 1, LAST_ACTIONS: 1}


def test_json_and_numpy_forms_agree(tmp_path):
    rows = [{"t": index, "action": {"x": x, "y": y}} for index, (x, y) in enumerate(CLEAN)]
    for value in (
        CLEAN,
        rows,
        {"actions": CLEAN, "fps": 10},
        {"steps": rows},
        {"x": [0.5, 1500, 0], "y": [-1.25, 2, 3]},
    ):
        assert actions_of(tmp_path, json.dumps(value), "a.json") == CLEAN
    assert actions_of(tmp_path, "\r\n".join(map(json.dumps, rows)), "a.jsonl") == CLEAN
    assert actions_of(tmp_path, json.dumps(rows, indent=1), "a.jsonl") == CLEAN
    for arrays, named in (([CLEAN], {}), ([], {"actions": CLEAN, "rewards": [1, 2, 3], "task": "push"})):
        np.savez(content := io.BytesIO(), *arrays, **named)
        assert actions_of(tmp_path, content.getvalue(), "a.npz") == CLEAN
    assert actions_of(tmp_path, "a,b,c\n1,2,3\n", keys=["c", "a"]) == [[3, 1]]


def npz(**arrays):
    np.savez_compressed(content := io.BytesIO(), **arrays)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "x,y\n0.5,1\n1,oops\n", "line 3 has 'oops', which is not a number, in column 'y'"),
        ("a.csv", "x,y\n0.5,1\n,2\n", "line 3 is empty in column 'x'"),
        ("a.csv", "x,y\n0,5,1,25\n", "line 2 has 4 cells, and the header has 2. If it has decimal commas"),
        ("a.csv", "x;y\n1,500;2.5\n", "both 1,500 in line 2 and 2.5 in line 2"),
        ("a.csv", "x;y\n1.500,5;2\n1;2\n", "'1.500,5', which is not a number"),
        ("a.csv", "x,y\n1,2\n3,nan\n", "line 3 has 'nan', which is not a number"),
        ("a.csv", "action,reward\n1,0\n2,\n1,1\n", "line 3 is empty in column 'reward'"),
        ("a.csv", "x,y\nNA,NA\n1,2\n3,4\n", "line 2 has 'NA'"),
        ("a.csv", "x\n1\n#N/A\n3\n", "line 3 has '#N/A'"),
        ("a.csv", "x\nNA\n1\n3\n", "line 2 has 'NA'"),
        ("a.csv", "NA,NA\n1,2\n3,4\n", "line 1 has 'NA'"),
        ("a.csv", "x,y\n5 m,1\n6 m,2\n", "line 2 has '5 m'"),
        ("a.csv", "key\nleft\nN/A\nup\n", "line 3 has 'N/A', which is not an action"),
        ("a.csv", 'x,y\n"1,500",2\n3,4\n', "1,500 in column 'x', where ',' may mark thousands"),
        ("a.csv", "time,x\n0:01,1\nsoon,2\n", "line 3 has 'soon', which is not a time"),
        ("a.csv", "x\n(0.5)\n(2)\n", r"line 2 has '\(0.5\)'"),
        ("a.csv", "action,speed\n,1\n,2\n", "line 2 is empty in column 'action'"),
        ("a.xls", "", r"Save it as one of \.csv"),
        ("a.json", '{"action": [1, null]}', "NaN or infinite in data row 2"),
        ("a.json", '{"action": [1, 2], "reward": [[1, 2], [3, 4]]}', "'reward' must have one number in each row"),
        ("a.csv", "x,y\n#DIV/0!,1\n1,2\n", "line 2 has '#DIV/0!'"),
        ("a.csv", "0,5\n0,25\n", "0,25 may be one number or two"),
        ("a.csv", "x,x\n1,2\n", "two columns named 'x'"),
        ("a.csv", "x,y\n", "no row of numbers"),
        ("a.csv", "Müller,y\n1,2\n".encode("latin-1"), "not UTF-8"),
        ("a.json", '{"actions": [[1, 2], [3]]}', "equally many numbers"),
        ("a.json", '{"actions": [[1, 2],\n[3', "not valid JSON at line 2"),
        ("a.json", "[" * 40 + "]" * 40, "nested more than 32 deep"),
        ("a.json", "[" * 100_000, "nested more than 32 deep"),
        ("a.npz", npz(actions=np.array([{}], object)), "Object arrays cannot be loaded"),
        ("a.npz", npz(actions=CLEAN)[:-30], "cut, damaged"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_names_the_file_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(Unreadable, match=f"{name} cannot be read: .*{message}"):
        actions_of(tmp_path, content, name)


def test_an_archive_that_unpacks_past_the_limit_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr("dreamloom.datasets.files.LARGEST_FILE", 2**20)
    with pytest.raises(Unreadable, match="more than 1 MB"):
        actions_of(tmp_path, npz(actions=np.zeros(2**18)), "a.npz")


HALVES = np.arange(18) + 0.5


@pytest.mark.parametrize(
    ("table", "options", "actions", "rewards"),
    [
        ({"action": HALVES[:5], "reward": [1, 2, 3, 4, 5]}, [], [[0], [1], [2], [3], [4]], [1, 2, 3, 4, 5]),
        ({"action": HALVES[:6], "reward": [1, 2, 3, 4, 5, 6]}, [], [[0], [1], [2], [3], [4]], [1, 2, 3, 4, 11]),
        ({"action": HALVES[:16], "reward": [1] * 16}, [], np.arange(15).reshape(5, 3), [3, 3, 3, 3, 4]),
        ({"action": HALVES[:3], "time": [0, 0.2, 0.4]}, [], [[0], [0], [1], [1], [2]], None),
        ({"action": HALVES[:3]}, ["dataset.params.action_rate=5"], [[0], [0], [1], [1], [2]], None),
        (
            {"action": HALVES[:5], "time_ms": 1.7e12 + np.array([0, 120, 190, 310, 400])},
            [],
            [[0], [1], [2], [3], [4]],
            None,
        ),
        ({"action": HALVES[:3], "timestamp": 1.7e15 + np.array([0, 2e5, 4e5])}, [], [[0], [0], [1], [1], [2]], None),
        ({"action": HALVES[:6], "frame": [1, 2, 3, 4, 5, 6]}, [], [[0], [1], [2], [3], [4]], None),
        ({"action": HALVES[:6], "reward": [1] * 6}, ["dataset.params.fps=5"], [[0, 1], [2, 3]], [2, 4]),
    ],
)
def test_rows_at_any_rate_reach_their_steps(tmp_path, table, options, actions, rewards):
    write_video(tmp_path / "data/a.mp4", range(6))
    write_json(tmp_path / "data/a.json", {name: np.array(values).tolist() for name, values in table.items()})
    store = imported(tmp_path / "data", *options)
    np.testing.assert_allclose(raw_actions(store, 0) - 0.5, actions, atol=1e-5)
    assert store.metadata(0)["rewarded"] == bool(rewards)
    assert store.episode(0)["reward"].tolist() == [0, *(rewards or [0] * len(actions))]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"action": [0.5] * 10}, r"its 10 rows do not match the 20 frames of a\.mp4"),
        ({"action": [0.5] * 27}, "its 27 rows do not match"),
        ({"action": [0.5] * 5, "time": [0, 0.1, 0.2, 0.3, 0.4]}, "run from 0.00 to 0.40 s, which does not match"),
        ({"state": [1] * 12, "frame": [*range(6), *range(14, 20)]}, "rows are missing after data row 6"),
        ({"action": [0.5] * 3, "time": [0, 1.9, 1]}, "runs backward in data row 3"),
    ],
)
def test_actions_that_do_not_match_their_video_are_named(tmp_path, table, message):
    write_video(tmp_path / "a.mp4", range(20))
    write_json(tmp_path / "a.json", table)
    with pytest.raises(UserError, match=rf"a\.json: .*{message}"):
        inspect(tmp_path, [])
