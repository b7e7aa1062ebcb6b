"""An absurd size, count or nesting is refused by its key and its limit, and no command ends in a traceback."""

import dataclasses
import inspect
import pkgutil
import shutil
import sys
from pathlib import Path
from typing import get_type_hints

import numpy as np
import psutil
import pytest
import torch

import dreamloom
from dreamloom import UserError
from dreamloom.cli.main import main
from dreamloom.config.layers import flatten, interpolate, parse_overrides, read_layer
from dreamloom.config.registry import builtin
from dreamloom.config.resolve import read_request, resolve
from dreamloom.config.schema import Config
from dreamloom.config.typed import check_fields, structure
from dreamloom.core import memory

ROOT = Path(__file__).parents[2]
linux = pytest.mark.skipif(sys.platform != "linux", reason="These limits are Linux's")


def test_every_number_of_the_schema_and_of_the_built_in_models_has_a_limit():
    defaults = dict(flatten(dataclasses.asdict(Config())))
    keys = [key for key, value in defaults.items() if type(value) is int and key != "format_version"]
    assert len(keys) > 50
    for key in keys:
        with pytest.raises(UserError, match=rf"{key} (is about 10\^30, and the limit is|must be between)"):
            structure(Config, parse_overrides({key: 10**30}))
    for section in ("agent", "stage_1", "stage_2", "policy", "weaver", "trigger"):
        for cls in map(pkgutil.resolve_name, builtin(section).values()):
            hints = get_type_hints(cls.__init__, include_extras=True)
            for name, parameter in inspect.signature(cls).parameters.items():
                if type(parameter.default) is int and name not in ("text_width",):
                    with pytest.raises(UserError, match=f"params.{name} is 10,000,000,000, and the limit is"):
                        check_fields(hints, {name: 10**10}, "params")


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda file: file.stem)
def test_a_clusters_config_is_within_the_limits(file):
    large = ["env.steps=1e9", "env.num_envs=16384", "training.global_batch_size=65536", "eval.eval_interval=1e18"]
    assert resolve(read_request(file), parse_overrides(large), False).env.steps == 10**9


def repeated(form):
    """Twelve keys, each of which repeats the one before it nine times."""
    return "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([form % (n - 1)] * 9)}]\n" for n in range(1, 13))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a: " + "{a: " * 200 + "1" + "}" * 200, "32 levels"),
        ("a: " + "[" * 100_000, "32 levels|nesting depth"),
        ("".join(" " * n + "a:\n" for n in range(200)), "32 levels"),
        ("a." * 2 + "a: &a {b: *a}", "recursive aliases"),
        ("a." * 200 + "a: 1", "32 levels"),
        ("a: " + "${" * 200 + "b" + "}" * 200, "recursion depth"),
        ("a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99)), "32 levels"),
        ("a: ${b}\nb: ${a}", "refers to itself"),
        (repeated("*a%d"), "limit of 20000"),
        (repeated("'${a%d}'"), "20,000 values"),
        (repeated("'${..a%d}'"), "20,000 values"),
        ("#" * 2**21, "1,048,576 bytes"),
    ],
    ids=range(12),
)
def test_a_deep_or_self_multiplying_file_is_refused(tmp_path, text, limit):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=limit):
        interpolate(read_layer(tmp_path / "a.yaml"))


def test_ordinary_aliases_and_references_still_work(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &a {b: [1, 2]}\nc: {<<: *a, d: '${.b[1]}', e: '${a.b}'}")
    assert interpolate(read_layer(tmp_path / "a.yaml"))["c"] == {"b": [1, 2], "d": 2, "e": [1, 2]}


def test_reading_and_interpolating_return_copies(tmp_path):
    (tmp_path / "a.yaml").write_text("a: {b: [1, 2]}")
    layer = read_layer(tmp_path / "a.yaml")
    interpolate(layer)["a"]["b"].clear()
    assert layer["a"]["b"].pop() == 2 and read_layer(tmp_path / "a.yaml") == {"a": {"b": [1, 2]}}


def test_deep_overrides_are_refused():
    endless = {}
    endless["env"] = endless
    for overrides in (["a." * 500 + "a=1"], ["a=" + "[" * 500 + "]" * 500], {"a." * 500 + "a": 1}, endless):
        with pytest.raises(UserError, match="limit of 32 levels"):
            parse_overrides(overrides)


@pytest.fixture
def capped(tmp_path, monkeypatch):
    """Stages a cgroup whose parent has 1 GB, and works beside the stored runs."""
    for name, text in {"self/cgroup": "0::/a/b\n", "a/memory.max": "1000000000\n", "a/b/memory.max": "max\n"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "v1"))


POLE = "control env.id=CartPole-v1 "
SQUARES = "generate dataset.data_dir=squares stage_1.params.encoder_name=encoder "


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (POLE + "env.parallel=true env.num_envs=500", "env.num_envs"),
        (POLE + "eval.actor=planner planner.samples=100000 planner.horizon=100000", "planner.horizon"),
    ],
)
def test_sizes_that_do_not_fit_together_are_refused_before_anything_is_written(capped, settings, key):
    recipe, *overrides = f"{settings} training.device=cpu".split()
    with pytest.raises(UserError, match=rf"the limit is 1\.00 GB \(the cgroup's memory limit\)\. Lower .*{key} \(now"):
        dreamloom.train(recipe, overrides, "out", smoke=True, progress=False)
    assert not Path("out").exists()


def test_counts_of_samples_and_of_tokens_are_refused(capped):
    for name in ("generate", "video"):
        run = dreamloom.load(name)
        with pytest.raises(UserError, match="count is 1,000,000,000, and the limit is 1,048,576"):
            run.sample(10**9)
        with pytest.raises(UserError, match=r"Sampling needs at least .* Lower count"):
            run.sample(10**6)
    with pytest.raises(UserError, match=r"limit is 65,536 in all\. Lower training\.image_size"):
        dreamloom.train("generate", [*SQUARES.split()[1:], "training.image_size=16000"], "out", progress=False)


@linux
@pytest.mark.parametrize("setting", ["stage_2.params.width=16384", "stage_2.training.batch_size=1000000"])
def test_a_huge_model_or_batch_fails_with_a_message(tmp_path, monkeypatch, setting):
    used = psutil.Process().memory_info().data
    monkeypatch.setattr(memory, "_own_cap", lambda: used + 5 * 10**8)
    monkeypatch.setattr(memory, "GPU_FILES", ())
    with pytest.raises(UserError, match=r"Out of memory .* Lower training.batch_size, .* a model's width"):
        dreamloom.train("control", [setting, "training.device=cpu"], tmp_path, smoke=True, progress=False)


@linux
def test_what_ulimit_leaves_is_the_limit(monkeypatch):
    import resource

    used = psutil.Process().memory_info().vms
    limits = {resource.RLIMIT_AS: (used + 10**8,) * 2, resource.RLIMIT_DATA: (resource.RLIM_INFINITY,) * 2}
    monkeypatch.setattr(resource, "getrlimit", limits.get)
    assert str(memory.process_memory()) == "0.10 GB (left under ulimit -v)"


def raising(error):
    raise error


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), 2, "Out of memory"),
        (lambda: torch.empty(2**40, 2**40), 2, "Out of memory"),
        (lambda: np.empty(2**58), 2, "Out of memory"),
        (lambda: raising(torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")), 2, "Out of memory"),
        (lambda: Path("x" * 5000).read_text(), 2, "cannot be used"),
        (lambda: {}["key"], 1, "KeyError: 'key' (in "),
    ],
)
def test_a_command_fails_with_one_line(monkeypatch, capsys, failure, status, words):
    monkeypatch.setattr(dreamloom, "load", lambda *arguments, **options: failure(), raising=False)
    monkeypatch.setattr(sys, "argv", ["dreamloom", "eval", "run"])
    monkeypatch.delenv("DREAMLOOM_TRACEBACK", raising=False)
    with pytest.raises(SystemExit, match=str(status)):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: ") and words in line
    monkeypatch.setenv("DREAMLOOM_TRACEBACK", "1")
    with pytest.raises((RuntimeError, MemoryError, OSError, KeyError)):
        main()


@linux
def test_an_allocation_past_a_cgroups_limit_fails_instead_of_being_granted(capped, monkeypatch):
    monkeypatch.setattr(memory, "GPU_FILES", ())
    monkeypatch.setattr(memory, "UNTOUCHED_BYTES_PER_CORE", 0)
    with pytest.raises(MemoryError), memory.limiting_memory():
        np.empty(10**9, np.uint8)
    assert np.empty(10**9, np.uint8).size  # The pages are never touched.
