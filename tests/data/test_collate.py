import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

from dreamloom import UserError, collate


@pytest.fixture(autouse=True)
def _nothing_reported_yet(monkeypatch):
    monkeypatch.setattr("dreamloom.data.collate._reported", set())


def plain(tree, order=None):
    """Lists that can be compared, with the rows in `order`."""
    if isinstance(tree, dict):
        return [(key, plain(value, order)) for key, value in tree.items()]
    if tree is None:
        return None
    rows = tree.tolist() if isinstance(tree, torch.Tensor) else [repr(row) for row in tree]
    return getattr(tree, "dtype", None), rows if order is None else [rows[index] for index in order]


def test_regular_samples_are_stacked_as_by_torch_in_a_loader():
    samples = [
        {"x": torch.rand(2), "deep": {"a": np.eye(2) * n, "n": n, "f": n / 2, "b": n > 0, "s": np.float32(n)}}
        for n in range(3)
    ]
    torch.testing.assert_close(next(iter(DataLoader(samples, 3, collate_fn=collate))), default_collate(samples))


def test_a_key_that_some_lack_is_none():
    samples = [{"a": 1, "b": 1, "d": {"x": 1}}, {"a": 2, "b": None, "c": 2}]
    assert plain(collate(samples)) == [("a", (torch.int64, [1, 2])), ("b", None), ("c", None), ("d", None)]
    assert list(collate(samples, impute_missing_keys=False)) == ["a", "b", "d"]


def test_cameras_are_joined_filled_and_padded():
    samples = [
        {"images": {(0, "a"): torch.ones(1, 2), (0, "b"): np.full((1, 1), 3)}},
        {"images": {(0, "a"): torch.ones(2, 1)}},
        {},
    ]
    batch, masks = (tree["images"] for tree in collate(samples, return_masks=True))
    assert batch[0, "a"].tolist() == masks[0, "a"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]], [[0, 0], [0, 0]]]
    assert (batch[0, "b"].flatten().tolist(), masks[0, "b"].flatten().tolist()) == ([3, 0, 0], [True, False, False])
    assert collate(samples, pad_tensors=False)["images"][0, "a"] is None


def test_a_plain_value_stands_for_each_key_of_a_dict():
    batch = collate([{"fps": 5}, {"fps": {"left": 10, "right": 7.5}}])["fps"]
    assert (batch["left"].tolist(), batch["right"].tolist()) == ([5, 10], [5, 7.5])


def test_strings_and_other_things_stay_lists():
    things = [np.array([{}], object), np.array([None, 1], object)]
    samples = [{"s": "a", "mixed": "b", "thing": things[0]}, {"s": "c", "mixed": ["d", "e"], "thing": things[1]}]
    batch = collate(samples)
    assert (batch["s"], batch["mixed"]) == (["a", "c"], [["b"], ["d", "e"]])
    assert all(ours is theirs for ours, theirs in zip(batch["thing"], things, strict=True))
    assert collate(samples, norm_str_lists=False)["mixed"] == ["b", ["d", "e"]]


def test_a_key_that_fails_is_none_and_logged_even_when_quiet(caplog):
    samples = [{"arm": {"q": torch.zeros(6), "ok": 1}}, {"arm": {"q": torch.zeros(7), "ok": 2}, "extra": 1}]
    assert plain(collate(samples, quiet=True)["arm"]) == [("ok", (torch.int64, [1, 2])), ("q", None)]
    (record,) = caplog.records
    assert (
        record.levelno == logging.ERROR
        and "arm/q" in record.message
        and "1 × Tensor[6], 1 × Tensor[7]" in record.message
    )
    with pytest.raises(UserError, match="arm/q cannot be batched"):
        collate(samples, strict=True)


def test_arrays_that_do_not_stack_can_stay_a_list(caplog):
    samples = [{"q": torch.zeros(6), "ok": np.ones(2)}, {"q": np.zeros(7), "ok": np.ones(2)}]
    batch, masks = collate(samples, ragged_as_list=True, strict=True, quiet=True, return_masks=True)
    assert all(kept is sample["q"] for kept, sample in zip(batch["q"], samples, strict=True))
    assert batch["ok"].shape == (2, 2) and masks["q"].tolist() == [True, True] and not caplog.records


def test_unpadded_cameras_in_a_list_keep_their_rows(caplog):
    samples = [{"images": {"a": torch.ones(1, 2)}}, {}, {"images": {"a": torch.ones(2, 1)}}]
    assert collate(samples, ragged_as_list=True)["images"]["a"].shape == (3, 2, 2)
    batch, masks = collate(samples, ragged_as_list=True, pad_tensors=False, return_masks=True)
    assert [getattr(each, "shape", None) for each in batch["images"]["a"]] == [(1, 2), None, (2, 1)]
    assert masks["images"]["a"].tolist() == [True, False, True] and "images/a stays a list" in caplog.text


def test_a_camera_is_reported_once_for_all_its_time_steps(caplog):
    samples = [
        {"images": {(t, camera): torch.zeros(2, 2) for t in range(4) for camera in cameras}} for cameras in ("ab", "a")
    ]
    for _ in range(2):
        collate(samples)
    (record,) = caplog.records
    assert "images/(*, b) is missing" in record.message


def test_a_sample_that_holds_itself_is_refused():
    sample = {}
    sample["self"] = sample
    with pytest.raises(UserError, match="nested more than 32"):
        collate([sample])


shapes = st.lists(st.integers(1, 3), min_size=2, max_size=2)
grids = st.builds(
    lambda shape, dtype: torch.arange(1, shape[0] * shape[1] + 1).view(shape).to(dtype),
    shapes,
    st.sampled_from([torch.uint8, torch.float32]),
)
cameras = st.dictionaries(st.tuples(st.integers(0, 1), st.sampled_from("ab")), grids | grids.map(torch.Tensor.numpy))
leaves = (
    st.none() | st.integers(0, 3) | st.just(0.5) | st.booleans() | st.just("s") | st.just(["s", "t"]) | grids | cameras
)
trees = st.dictionaries(st.sampled_from("xy"), leaves | st.dictionaries(st.sampled_from("pq"), leaves), min_size=1)


@given(st.lists(trees, min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_the_order_of_the_samples_only_orders_the_rows(samples, random):
    order = random.sample(range(len(samples)), len(samples))
    shuffled = collate([samples[index] for index in order], return_masks=True)
    assert [plain(tree, order) for tree in collate(samples, return_masks=True)] == [plain(tree) for tree in shuffled]


@given(st.lists(cameras.filter(bool), min_size=1, max_size=3))
def test_the_mask_selects_each_samples_values_and_the_rest_is_zero(views):
    batch, masks = (tree["images"] for tree in collate([{"images": each} for each in views], return_masks=True))
    assert set(batch) == {key for each in views for key in each}
    for key, stacked in batch.items():
        assert not stacked[~masks[key]].any()
        for row, each in enumerate(views):
            assert stacked[row][masks[key][row]].tolist() == (each[key].flatten().tolist() if key in each else [])
