"""Action masks: where they are found, how they are stored, and who obeys them."""

import json

import torch

from dreamloom.core.spec import Field, Spec

MASKED = Spec({"legal": Field("discrete", (5,), (2,) * 5, reading="mask")}, Field("discrete", (2,), (3, 2)))


def test_an_entry_with_nothing_allowed_allows_everything():
    allowed = MASKED.allowed({"legal": torch.tensor([[[0.1, 0.9, 0.2, 0, 0], [0, 0, 0, 1, 0]]])})
    assert allowed.tolist() == [[[False, True, False, True, True], [True, True, True, True, False]]]
    assert MASKED.allowed({}) is None


def test_random_actions_cover_the_allowed_ones_and_no_others():
    actions = MASKED.action.random(200, torch.tensor([True, False, True, False, True]).expand(200, 5))
    assert set(map(tuple, actions.tolist())) == {(0, 1), (2, 1)}


def test_a_spec_stored_without_readings_is_equal_and_has_no_mask():
    stored = json.loads(json.dumps(MASKED.to_json()))
    assert Spec.from_json(stored).mask_key == "legal"
    del stored["observations"]["legal"]["reading"], stored["observations"]["legal"]["axes"]
    assert Spec.from_json(stored) == MASKED
    assert Spec.from_json(stored).mask_key is None
