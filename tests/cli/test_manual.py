"""The manual against the code."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest
from omegaconf import OmegaConf
from released import commands

import dreamloom
import dreamloom.nn
from dreamloom.config.catalog import recipes
from dreamloom.config.layers import as_layer, flatten
from dreamloom.config.registry import POLICIES, builtin
from dreamloom.config.schema import MODEL_SECTIONS, Config, GanConfig, SchedulerConfig, TrainingConfig

BUILTIN = {
    section: {name: resolve_name(path) for name, path in builtin(section).items()}
    for section in ("agent", *MODEL_SECTIONS)
}
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
USAGE, REFERENCE = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("usage.md", "config.md"))
WHOLE = Config(training=TrainingConfig(scheduler=SchedulerConfig()), gan=GanConfig(scheduler=SchedulerConfig()))
DEFAULTS = dict(flatten(as_layer(WHOLE))) | {"env.kwargs": {}, "env.read_as": {}, "eval.datasets": None}
DEFAULTS |= {"task.params": None, "grpo.training": None, "distill.training": None}
INLINE_DEFAULT = r"`(\w+)` (\d[\d.e-]*\d|\d|true|false|\[.*?\])"


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def tables():
    """Of the config reference: the heading above each, its first cell, and its rows."""
    for section in REFERENCE.split("\n## ")[1:]:
        for table in re.findall(r"(?:^\|.*\n)+", section + "\n", re.MULTILINE):
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
            if header[1] == "Default":
                yield section.partition("\n")[0], header[0], rows


def stated(row):
    """Each key of a row with the text of its default."""
    keys, texts = quoted(row[0]), re.split(r", (?![^\[]*\])", row[1])
    return zip(keys, texts * len(keys) if len(texts) == 1 else texts, strict=True)


def agrees(text, default):
    """A default of None is told in words."""
    value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text.replace('`', '')}"]))["value"]
    if default in (None, ""):
        return value is None or isinstance(value, str)
    return value == (list(default) if isinstance(default, tuple) else default)


def test_the_config_reference_has_the_keys_and_defaults_of_the_schema():
    found, wrong = {"recipe", "smoke", "inherit", "format_version"}, []
    for heading, _, rows in (table for table in tables() if table[1] == "Key"):
        for row in rows:
            for name, text in stated(row):
                key = name if name in DEFAULTS or " " in heading else f"{heading}.{name}"
                below = [each for each in DEFAULTS if each.startswith(f"{key}.")]
                assert key in DEFAULTS or below, f"{key} is in the manual alone"
                wrong += [key] if not below and not agrees(text, DEFAULTS[key]) else []
                named = [each for each in below if each.split(".")[-1] in quoted(row[2]) or "As under" in row[2]]
                found |= {key, *named}
                inline = re.findall(INLINE_DEFAULT, row[2]) if below else []
                wrong += [f"{key}.{leaf}" for leaf, value in inline if not agrees(value, DEFAULTS[f"{key}.{leaf}"])]
    found |= {"dataset.target", "training.optimizer.ns_use_kernels"}  # They have a section of their own.
    assert wrong == []
    assert [key for key in DEFAULTS if key not in found and not key.startswith(MODEL_SECTIONS)] == []


def test_it_has_the_params_and_defaults_of_the_models():
    documented = {}
    for _, title, rows in tables():
        for row in rows if title != "Key" else ():
            section, *target = quoted(title)
            for each in [(section, target[0])] if target else [(s, t) for s in BUILTIN for t in quoted(row[2])]:
                documented.setdefault(each, {}).update(stated(row))
    for section, targets in BUILTIN.items():
        for target, model in targets.items():
            for name, parameter in inspect.signature(model).parameters.items():
                if parameter.default is not inspect.Parameter.empty and name not in POLICIES.offered:
                    assert agrees(documented[section, target].pop(name), parameter.default), (target, name)
            assert documented[section, target].keys() <= {"decoder_config_path"}  # It is turned into sizes.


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
