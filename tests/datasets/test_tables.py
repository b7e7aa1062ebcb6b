"""The table reader and the account."""

import csv
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clips import LFS_POINTER, write_workbook

from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable
from dreamloom.datasets.tables import SUFFIXES, read_table

PIECES = ["a", "Où", "7", "0,5", ", ", ";", "\t", "|", '"', "'", "\\", "\n", "#", " ", "NA", "猫", "http://x.y"]


@pytest.mark.parametrize("seed", range(8))
def test_each_formats_own_writer_gives_the_same_cells(tmp_path, seed):
    random, names = np.random.default_rng(seed), ["question", "answer", "my note"]
    rows = [[f"x{''.join(random.choice(PIECES, 5))}y" for _ in names] for _ in range(random.integers(1, 9))]
    objects = [dict(zip(names, row, strict=True)) for row in rows]
    titles = [["Quiz 3, spring; draft"], [], ["Author", "Ada"]][: seed % 4]
    for index, delimiter in enumerate(",;\t|"):
        with (tmp_path / f"{index}.csv").open("w", newline="", encoding=["utf-8-sig", "utf-16"][index % 2]) as file:
            csv.writer(file, delimiter=delimiter).writerows([*titles, names, *rows])
    write_workbook(tmp_path / "a.xlsx", cover=[["Read me"]] * 20, data=[*titles, names, *rows])
    pq.write_table(pa.Table.from_pylist(objects), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps({"data": objects} if seed % 2 else objects, indent=seed or None))
    for name in ("b.jsonl", "b.json"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, objects)))
    for path in tmp_path.iterdir():
        assert read_table(path, ["question"]).rows == objects, path.name


def test_lines_that_are_no_rows_are_accounted_for(tmp_path):
    (path := tmp_path / "a.csv").write_text("Run 7\n\ntime,x\ns,m\n0,1\n# pause\n,\n1,2\n")
    table = read_table(path, numeric=True)
    assert (table.locations, table.gaps, table.find(["y", " X"])) == (["line 5", "line 8"], ["line 7"], "x")
    skipped = {group["reason"]: group["count"] for group in table.account.to_json()["rows"]["skipped"]}
    assert skipped == {"empty": 2, "comments": 1, "titles above the header": 1, "units": 1}


def test_a_workbook_keeps_percentages_and_errors(tmp_path):
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "a.xlsx", data=[["x", "y"], [0.07, "#N/A"]]))
    book["data"]["A2"].number_format = "0%"
    book.save(path)
    assert read_table(path).rows == [{"x": "7%", "y": "#N/A"}]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_git_lfs_pointer_is_named(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_bytes(LFS_POINTER)
    with pytest.raises(Unreadable, match="git lfs pull"):
        read_table(path)


def test_an_account_counts_files_by_kind_and_columns_by_name(tmp_path):
    account, other = Inventory(), Inventory()
    (tmp_path / "b.heic").write_bytes(LFS_POINTER)
    for name in ("1.HEIC", "2.heic", "3.heic", "4.heic", "b.heic"):
        other.skip_file(tmp_path / name)
    for each in (account, other):
        each.use("columns", "actions", "x")
    account.merge(other)
    found = account.to_json()
    assert [(each["count"], len(each["examples"])) for each in found["files"]["skipped"]] == [(4, 3), (1, 1)]
    assert found["columns"] == {"used": [{"reason": "actions", "count": 1, "examples": ["x"]}], "skipped": []}
    assert account.describe_skipped().startswith("4 file(s): .heic, not read (") and "LFS" in account.describe_skipped()
