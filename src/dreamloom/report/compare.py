"""Comparison of runs. Runs that differ only in their seed form a group, with intervals across the seeds."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from dreamloom.config.checks import matches
from dreamloom.report.charts import PALETTE, Chart, Series
from dreamloom.report.estimates import Estimate
from dreamloom.report.results import Metric, Result, plural
from dreamloom.report.summary import Summary
from dreamloom.report.verdict import Finding, judge

IGNORED_KEYS = (
    *("training.global_seed", "training.device", "eval.eval_dir", "dataset.shared_tmpdir", "wandb.*"),
    "env.required_kwargs",
)
TASK_KEYS = (
    *("env.id", "env.kwargs.*", "task.target", "task.params.*", "eval.datasets.*"),
    *(f"dataset.{name}" for name in ("data_dir", "mix", "split", "splits", "subsets")),
)
NAMING_KEYS = ("recipe", "*.target", "agent.algorithm")  # They change many other keys, so they name a group best.
BINS = 25


@dataclass
class Group:
    task: str
    label: str
    colour: str
    runs: list[Summary]  # one for each seed
    copies: list[Summary]  # further runs of those seeds
    differences: dict[str, str]  # the values, as they may be shown, of the keys in which the groups differ

    @functools.cached_property
    def results(self) -> dict[str, Result]:
        """The finished runs' scores by key, with intervals across the seeds if there are several."""
        by_key = defaultdict(list)
        for run in self.runs:
            for result in run.results():
                by_key[result.key].append(result)
        return {key: _across_seeds(results) for key, results in by_key.items()}


@dataclass
class Comparison:
    """One score of all groups that share a task."""

    task: str
    metric: Metric
    scope: str
    rows: list[tuple[Group, Result]]

    @functools.cached_property
    def ticks(self) -> list[float]:
        """Round values that span every seed and interval."""
        estimates = [result.across_seeds for _, result in self.rows]
        values = [value for each in estimates for value in (each.value, *(each.interval or ()), *each.samples)]
        margin = 0 if max(values) > min(values) else max(abs(values[0]), 1) / 2
        return list(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(min(values) - margin, max(values) + margin))

    def position(self, value: float) -> float:
        """Return the value's place on the scale, in percent of its width."""
        return round(5 + 90 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)

    def tick_label(self, value: float) -> str:
        return (f"{100 * value:g}%" if self.metric.unit == "%" else f"{value:g}").replace("-", "−")

    @functools.cached_property
    def finding(self) -> Finding | None:
        """How the best group compares with the others, unless this score has no place in the verdict."""
        if len(self.rows) < 2 or not self.metric.subject:
            return None
        pick = max if self.metric.higher_is_better else min
        best, result = pick(self.rows, key=lambda row: row[1].estimate.value)
        others = {group.label: _unpaired(each) for group, each in self.rows if group is not best}
        metric = self.metric._replace(subject=f"{self.metric.title}: {best.label}")
        finding = judge(dataclasses.replace(result, metric=metric, estimate=_unpaired(result), baselines=others))
        if any(each.seeds == 1 for _, each in self.rows):
            finding.caveat = "A group with one seed cannot show a difference: train at least two."
        return finding


def _unpaired(result: Result) -> Estimate:
    """Return the estimate for comparing configs. With one seed, its interval is infinite."""
    return Estimate(result.estimate.value, result.across_seeds.interval or (-math.inf, math.inf))


def group_runs(runs: Sequence[Summary]) -> list[Group]:
    """Group the runs by their config and data. Each group is named by the settings that set it apart in its task."""
    keys = dict.fromkeys(key for run in runs for key in run.settings if not matches(key, IGNORED_KEYS))
    differing = [key for key in keys if len(_partition(runs, [key])) > 1]
    tasks = _partition(runs, [key for key in differing if matches(key, TASK_KEYS)], by_data=True)
    groups: list[Group] = []
    for task in tasks:
        title, naming = task[0].title, list[str]()
        if sum(other[0].title == title for other in tasks) > 1:
            title += f" of {_name(task[0], runs)}"
        for key in sorted(differing, key=lambda key: not matches(key, NAMING_KEYS)):
            if len(_partition(task, [*naming, key])) > len(_partition(task, naming)):
                naming.append(key)
        for members in _partition(task, differing):
            finished_first = sorted(members, key=lambda run: not run.scores)
            by_seed = _partition(finished_first, ["training.global_seed"])
            differences = {key: _shown(members[0], key, runs) for key in differing}
            label = ", ".join(f"{key}={differences[key]}" for key in naming) or title
            counted, copies = [same[0] for same in by_seed], [run for same in by_seed for run in same[1:]]
            groups.append(Group(title, label, PALETTE[len(groups) % len(PALETTE)], counted, copies, differences))
    return groups


def _partition(runs: Sequence[Summary], keys: Sequence[str], by_data: bool = False) -> list[list[Summary]]:
    parts = defaultdict(list)
    for run in runs:
        parts[repr([run.settings.get(key) for key in keys]), by_data and run.data_digest].append(run)
    return list(parts.values())


def _shown(run: Summary, key: str, runs: Sequence[Summary]) -> str:
    """Return a setting as text. A private value is shown as the name of the first run that has it."""
    value = run.settings.get(key)
    if run.shared_settings.get(key) == value:
        return "unset" if value is None else str(value)
    return f"(as in {_name(next(other for other in runs if other.settings.get(key) == value), runs)})"


def _name(run: Summary, runs: Sequence[Summary]) -> str:
    """Return the run's name, with its place among the runs if another has the same name."""
    place = next(place for place, other in enumerate(runs, 1) if other is run)
    return run.name + (f", run {place}" if sum(other.name == run.name for other in runs) > 1 else "")


def compare_groups(groups: Sequence[Group]) -> list[Comparison]:
    """Return a comparison for each score and task. Scores of different tasks or horizons are never compared."""
    comparisons: dict[tuple[str, ...], Comparison] = {}
    for group in groups:
        for key, result in group.results.items():
            empty = Comparison(group.task, result.metric, result.scope, [])
            comparisons.setdefault((group.task, key, result.scope), empty).rows.append((group, result))
    return list(comparisons.values())


def _across_seeds(results: Sequence[Result]) -> Result:
    """Merge one score of several runs. Each baseline stays paired with its run, since they share their seeds."""
    first = results[0]
    if len(results) == 1:
        return first
    shared = [name for name in first.baselines if all(name in result.baselines for result in results)]
    baselines = {name: Estimate.of_samples([result.baselines[name].value for result in results]) for name in shared}
    estimate = Estimate.of_samples([result.estimate.value for result in results])
    return Result(first.key, first.metric, estimate, baselines, plural(len(results), "seed"), first.scope, len(results))


def merged_charts(groups: Sequence[Group], charts_of: Callable[[Summary], list[Chart]], named: bool) -> list[Chart]:
    """Return one task's charts, with each group's mean of the first series and of the imagined return.

    With `named`, their titles begin with the task.
    """
    merged: dict[tuple[str, str], Chart] = {}
    for group in groups:
        by_line: dict[tuple[str, str, bool], list[Series]] = {}
        for chart in (chart for run in group.runs for chart in charts_of(run)):
            title = f"{group.task} · " * named + chart.title
            merged.setdefault((title, chart.x_label), dataclasses.replace(chart, title=title, series=[]))
            for index, series in enumerate(chart.series):
                if len(series.x) and (index == 0 or series.label == "imagined"):
                    by_line.setdefault((title, chart.x_label, series.label == "imagined"), []).append(series)
        for (title, x_label, imagined), seeds in by_line.items():
            x, values = _resample(seeds)
            mean, spread = np.nanmean(values, 0).tolist(), np.nanstd(values, 0).tolist() if len(values) > 1 else None
            style: Any = "dashed" if imagined else "line"
            line = Series(group.label + ", imagined" * imagined, x, mean, group.colour, style, spread)
            merged[title, x_label].series.append(line)
    return [chart for chart in merged.values() if chart.series]


def _resample(seeds: list[Series]) -> tuple[list[float], np.ndarray]:
    """Interpolate the series onto the longest one's x values, with NaN after their ends. Points are binned first."""
    end, curves = max(max(series.x) for series in seeds), []
    for series in seeds:
        x, y = np.array(series.x, float), np.array(series.y, float)
        if series.style == "points":
            bins = np.ceil(x * BINS / max(end, 1))
            x, y = np.unique(bins) * end / BINS, np.array([y[bins == each].mean() for each in np.unique(bins)])
        curves.append((x, y))
    longest = max((x for x, _ in curves), key=lambda x: x[-1])
    return longest.tolist(), np.array([np.interp(longest, x, y, right=np.nan) for x, y in curves])
