"""Each family of models is whole in its folder, and its sizes have limits that it can run."""

import re
from pathlib import Path

import pytest

import dreamloom
from dreamloom import UserError

SOURCE = Path(dreamloom.__file__).parent
FAMILIES = sorted(path.parent.name for path in SOURCE.glob("models/*/__init__.py"))


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_registry_names_a_family(family):
    named = re.compile(rf"dreamloom\.models(\.| import ){family}\b")
    users = {
        path.relative_to(SOURCE).as_posix() for path in SOURCE.rglob("*.py") if named.search(path.read_text("utf-8"))
    }
    own = (f"models/{family}/", *["images/"] * (family == "rae"))  # The image recipes exist to train that family.
    assert {name for name in users if not name.startswith(own)} == {"config/registry.py"}


@pytest.mark.parametrize(
    ("recipe", "key", "value", "limit"),
    [
        ("control", "stage_2.params.memory", 16385, "16,384"),
        ("control", "stage_2.params.sprites", 10**7, "1,024"),
        ("control", "policy.params.width", 10**6, "16,384"),
        ("control-imagination", "stage_2.params.ensemble", 16384, "1,024"),
        ("control-imagination", "policy.params.depth", 16384, "1,024"),
    ],
)
def test_a_size_that_no_machine_can_run_is_refused(tmp_path, recipe, key, value, limit):
    with pytest.raises(UserError, match=f"{key} is {value:,}, and the limit is {limit}"):
        dreamloom.train(recipe, {key: value}, tmp_path / "run", progress=False)
    assert not (tmp_path / "run").exists()
