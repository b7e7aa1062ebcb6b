"""The manual against the code."""

import re
import runpy
from pathlib import Path
from typing import get_type_hints

import pytest
from released import commands

import dreamloom
import dreamloom.nn
from dreamloom.config.catalog import recipes
from dreamloom.config.schema import Config
from dreamloom.config.typed import dotted_keys

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
USAGE, REFERENCE = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("usage.md", "config.md"))


def test_the_config_reference_is_current_and_describes_every_key():
    generator = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    missing = [(table.heading, key.name) for table in generator["tables"]() for key in table.keys if not key.meaning]
    assert missing == [], "Describe these under `Args:` in the docstrings of their classes."
    assert generator["page"]().splitlines() == REFERENCE.splitlines(), "Run `make docs`."
    assert [key for key in dotted_keys(get_type_hints(Config)) if f"| `{key}`" not in REFERENCE] == []


COMMANDS = dict(commands())


def test_every_command_option_recipe_and_public_name_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    options = {
        option
        for command in COMMANDS.values()
        for each in command.params
        for option in each.secondary_opts or each.opts
    }
    members = [name for name in dir(dreamloom.Run) if not name.startswith("_")]
    assert [words for words in COMMANDS if f"`dreamloom {' '.join(words)} " not in USAGE] == []
    assert [option for option in options if option.startswith("--") and option not in manual] == []
    names = [*recipes(), *dreamloom.__all__, *dreamloom.nn.__all__, *members]
    assert [name for name in names if not re.search(rf"`{name}[`(]", USAGE)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor
