"""A held-out image is never trained on, under any name, in any set of a mix, or by an earlier run."""

import numpy as np
import pytest
from pictures import numbered, write
from raev2_files import write_walks
from test_image_sets import numbers, open_splits, table, write_shard


def write_numbers(folder, values, name="{}.png"):
    for value in values:
        write(folder / name.format(value), numbered(value))
    return folder


def sides(splits):
    """The numbers that three epochs draw, and those of the first evaluation set."""
    training = splits.training
    drawn = training.next_picks([0] * len(training.parts), 3 * len(training))
    return set(numbers(training, drawn)), set(numbers(next(iter(splits.eval_sets.values()))[0]))


def state_of(splits):
    return {"dataset_digests": splits.training.listing, "image_ids": splits.ids}


def test_the_choice_depends_on_neither_names_nor_the_format_nor_copies(tmp_path):
    trained, held = sides(open_splits(write_numbers(tmp_path / "a", range(40))))
    assert len(held) == 4 and trained == set(range(40)) - held
    write_numbers(write_numbers(tmp_path / "b", range(40), "copy of {}.png"), range(0, 40, 2))
    write_shard(tmp_path / "c" / "0.tar", reversed(range(40)))
    table([*range(40)] * 2).to_parquet(tmp_path / "d" / "0.parquet")
    assert [sides(open_splits(tmp_path / name)) for name in "bcd"] == [(trained, held)] * 3
    assert sides(open_splits(tmp_path / "a", seed=1))[1] != held


@pytest.mark.parametrize("compared", [1000, 20])
def test_sets_of_a_mix_that_overlap(tmp_path, monkeypatch, compared):
    monkeypatch.setattr("dreamloom.datasets.images.source.MAX_COMPARED", compared)
    sets = [write_numbers(tmp_path / str(start), range(start, 60)) for start in (0, 5, 10)]
    mix = [{"data_dir": str(path)} | own for path, own in zip(sets, ({}, {"seed": 1}, {"heldout": 0}), strict=True)]
    trained, held = sides(open_splits(mix=mix))
    assert len(held) >= 6 and trained == set(range(60)) - held


def test_copies_of_validation_or_evaluation_images_leave_the_training_set(tmp_path):
    write_numbers(tmp_path / "train", range(6))
    write_numbers(tmp_path / "val", range(4, 8))
    named = open_splits(tmp_path / "train", evaluated=tmp_path / "val")
    assert sides(open_splits(tmp_path)) == sides(named) == ({0, 1, 2, 3}, {4, 5, 6, 7})
    write_numbers(tmp_path / "val", range(4))  # Now nothing would be left to train on.
    assert sides(open_splits(tmp_path)) == (set(range(6)), {6, 7})


def test_a_run_keeps_its_split_in_a_set_that_grew_and_its_descendants_hold_out_nothing_that_it_saw(tmp_path):
    first = open_splits(write_numbers(tmp_path, range(30)))
    trained, held = sides(first)
    write_numbers(tmp_path, range(30, 60), "0 {}.png")
    assert sides(open_splits(tmp_path, state_of(first)))[1] == held
    second = open_splits(tmp_path, parents=[state_of(first)], seed=1, heldout=0.2)
    assert len(sides(second)[1]) == 12 and held < sides(second)[1] and not trained & sides(second)[1]
    assert sides(open_splits(tmp_path, parents=[state_of(second)], heldout=0.9)) == sides(second)
    everything = open_splits(tmp_path, heldout=0)
    assert list(open_splits(tmp_path, parents=[state_of(everything)]).eval_sets) == ["training"]


def test_a_set_too_large_to_hash_holds_out_nothing_that_a_parent_saw_after_it_grew(tmp_path, monkeypatch):
    monkeypatch.setattr("dreamloom.datasets.images.source.MAX_COMPARED", 40)
    first = open_splits(write_numbers(tmp_path / "a", range(60)), heldout=0.2)
    write_numbers(tmp_path / "a", range(60, 70), "0 {}.png")
    assert set() < sides(open_splits(tmp_path / "a", parents=[state_of(first)], seed=1))[1] <= sides(first)[1]
    other = open_splits(write_numbers(tmp_path / "b", range(100, 130)), parents=[state_of(first)])
    assert len(sides(other)[1]) == 3


@pytest.mark.parametrize("folders", [["", ""], ["images/train", "images/val"], ["invalid", "valid"]])
def test_a_run_that_chose_by_position_keeps_that_split(tmp_path, folders):
    for folder, values in zip(folders, (range(20), range(20, 30)), strict=True):
        write_numbers(tmp_path / folder, values)
    listing = [[open_splits(tmp_path, split="all").training.listing[0][0], 27, 1.0, 42, 10000]]
    held = set(np.random.default_rng(42).choice(30, 3, replace=False).tolist())
    resumed = open_splits(tmp_path, {"dataset_digests": listing})
    assert sides(resumed) == (set(range(30)) - held, held) and resumed.training.listing == listing
    assert sides(open_splits(tmp_path, parents=[state_of(resumed)], split="all"))[1] == held
    grown = open_splits(write_numbers(tmp_path, [30]), {"dataset_digests": listing}, split="all")
    assert list(grown.eval_sets) == ["dataset"]


def test_navigation_holds_out_whole_trajectories(tmp_path):
    settings = {"target": "nwm", "condition_type": "nwm", "params": {"context_size": 2}, "heldout": 0.5}
    found = sides(open_splits(write_walks(tmp_path), splits=["train"], **settings))
    assert sorted(map(sorted, found)) == [[2, 3, 4], [102, 103, 104, 105]]
