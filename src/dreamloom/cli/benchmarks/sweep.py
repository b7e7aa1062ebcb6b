"""The command `sweep`: one recipe on a grid of config values and seeds."""

import functools
import itertools
import json
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from dreamloom.cli.benchmarks import suite
from dreamloom.cli.benchmarks.suite import Entry
from dreamloom.config.layers import flatten
from dreamloom.config.resolve import ConfigLayers, read_request
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError, suggest
from dreamloom.report.estimates import Estimate
from dreamloom.report.formatting import number
from dreamloom.report.results import results_of
from dreamloom.training.migrations import upgrade_config

MAX_POINTS, MAX_NAME = 1000, 100
VALUE = r"""(?:[^,\[\]{}'"]|\[[^\]]*\]|\{[^}]*\}|'[^']*'|"[^"]*")+"""  # Brackets and quotes may hold commas.


def run_sweep(
    recipe: str,
    overrides: Sequence[str],
    varied: Sequence[str],
    seeds: str,
    out: Path,
    jobs: int,
    metric: str | None,
    smoke: bool,
) -> str:
    """Train each combination of the `varied` values with each seed, and return the table of `metric`."""
    fixed, axes = dict(flatten(suite.read_overrides(overrides))), dict[str, list[str]]()
    for text in varied:
        key, _, values = text.partition("=")
        if not re.fullmatch(f"{VALUE}(,{VALUE})*", values):
            raise UserError(f"--vary takes KEY=A,B, such as agent.gamma=0.95,0.99, but got '{text}'.")
        if key in axes or key in fixed:
            raise UserError(f"{key} is set twice. Give all its values in one --vary.")
        axes[key] = list(dict.fromkeys(each.strip() for each in re.findall(VALUE, values)))
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise UserError(f"The grid has {count:,} points, and the limit is {MAX_POINTS:,}.")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    grid = {_folder_name(point): point for point in points}
    settings = {name: [*overrides, *map("=".join, point.items())] for name, point in grid.items()}
    configs = {name: _resolve(recipe, each, smoke) for name, each in settings.items()}
    if jobs > 1 and any(config.env.hardware for config in configs.values()):
        raise UserError("With env.hardware=true, only one run may use the environment at a time. Drop --jobs.")
    arguments = {name: [recipe, *each, *["--smoke"] * smoke] for name, each in settings.items()}
    summarise = functools.partial(_report, grid, metric)
    return suite.run_benchmark(arguments, configs, summarise, seeds, out, jobs, torch.get_num_threads())


def _folder_name(point: Mapping[str, str]) -> str:
    name = ",".join(f"{quote(key, '')}={quote(value, '')}" for key, value in sorted(point.items())) or "default"
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 9]}-{zlib.crc32(name.encode()):08x}"


def _resolve(recipe: str, overrides: Sequence[str], smoke: bool) -> Config:
    layers = ConfigLayers(upgrade_config(read_request(recipe)), suite.read_overrides(overrides), smoke)
    first = layers.peek("agent", "dataset", "eval")
    if first.eval.kind == "none":
        raise UserError("A sweep compares the runs' scores. Drop eval.kind=none.")
    return suite.resolve_run(
        layers.for_data(["model_free"] * first.agent.model_free + ["offline"] * first.dataset.is_set)
    )


def _report(
    grid: Mapping[str, Mapping[str, str]], metric: str | None, entries: Sequence[Entry]
) -> tuple[dict[str, Any], str]:
    """Summarise each point over its seeds, the best first."""
    scores = {entry: json.loads((entry.path / "eval" / "scores.json").read_bytes()) for entry in entries}
    metric = metric or suite.headline(scores[entries[0]]).key
    values = {entry: _numbers(each) for entry, each in scores.items()}
    if lacking := next((entry for entry in entries if metric not in values[entry]), None):
        advice = suggest(metric, values[lacking]) or f" It has: {', '.join(values[lacking])}."
        raise UserError(f"{lacking.path} has no score '{metric}'. The runs are kept, so only change --metric.{advice}")
    lower = any(each.key == metric and not each.metric.higher_is_better for each in results_of(scores[entries[0]]))
    points: list[dict[str, Any]] = []
    for name in dict.fromkeys(entry.task for entry in entries):
        by_seed = {entry.seed: values[entry][metric] for entry in entries if entry.task == name}
        estimate = Estimate.of_samples(list(by_seed.values()))
        interval = estimate.interval if len(by_seed) > 1 else None
        points.append(
            {"folder": name, "values": grid[name], "mean": estimate.value, "interval": interval, "by_seed": by_seed}
        )
    points.sort(key=lambda point: point["mean"], reverse=not lower)
    rows = [
        {key: value.replace("|", "\\|") for key, value in point["values"].items()}
        | {metric: number(point["mean"]), "95% interval": " to ".join(map(number, point["interval"] or ()))}
        | {"By seed": suite.by_seed(point)}
        for point in points
    ]
    return {
        "metric": metric,
        "points": points,
        "runs": [entry.read_result() for entry in entries],
    }, suite.markdown_table(rows)


def _numbers(scores: Mapping[str, Any]) -> dict[str, float]:
    """Return the single numbers among scores. Those of an image run's first data set count as its own."""
    merged = {**scores, **next(iter(scores.get("datasets", {}).values()), {})}
    return {key: value for key, value in merged.items() if isinstance(value, int | float)}
