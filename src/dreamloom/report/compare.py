"""Comparison of runs. Runs that differ only in their seed form a group, with intervals across the seeds."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from matplotlib.ticker import MaxNLocator

from dreamloom.config.checks import matches
from dreamloom.report.charts import PALETTE, Chart, Series
from dreamloom.report.estimates import Estimate
from dreamloom.report.formatting import plural
from dreamloom.report.results import Result, results_of
from dreamloom.report.summary import Summary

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
T = TypeVar("T")


@dataclass
class Group:
    task: str
    label: str
    colour: str
    runs: list[Summary]  # one for each seed
    copies: list[Summary]  # further runs of those seeds
    differences: dict[str, str]  # the values, as they may be shown, of the keys in which the groups differ

    @functools.cached_property
    def results(self) -> list[Result]:
        """The finished runs' scores, with intervals across the seeds if there are several."""
        results = [result for run in self.runs for result in results_of(run.scores)]
        return [_across_seeds(each) for each in _grouped(results, lambda result: (result.key, result.metric))]


@dataclass
class Comparison:
    """One score of all groups that share a task."""

    rows: list[tuple[Group, Result]]

    @functools.cached_property
    def ticks(self) -> list[float]:
        """Round values that span every score, and the seeds and the interval of a group that has several."""
        values = [result.estimate.value for _, result in self.rows]
        for estimate in (result.estimate for _, result in self.rows if result.seeds > 1):
            values += [*(estimate.interval or ()), *estimate.samples]
        margin = 0 if max(values) > min(values) else max(abs(values[0]), 1) / 2
        return list(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(min(values) - margin, max(values) + margin))

    @functools.cached_property
    def best(self) -> Result:
        """The best group's score, with the others as its baselines. One seed says nothing of the spread of seeds."""
        metric, unknown = self.rows[0][1].metric, (-math.inf, math.inf)
        group, result = (max if metric.higher_is_better else min)(self.rows, key=lambda row: row[1].estimate.value)
        others = {
            other.label: Estimate(each.estimate.value, each.estimate.interval if each.seeds > 1 else unknown)
            for other, each in self.rows
        }
        metric = metric._replace(subject=metric.subject and f"{metric.title}: {group.label}")
        return dataclasses.replace(result, metric=metric, estimate=others.pop(group.label), baselines=others)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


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
    return _grouped(runs, lambda run: (repr([run.settings.get(key) for key in keys]), by_data and run.data_digest))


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
    rows = [(group, result) for group in groups for result in group.results]
    return list(map(Comparison, _grouped(rows, lambda row: (row[0].task, row[1].key, row[1].metric, row[1].scope))))


def _across_seeds(results: Sequence[Result]) -> Result:
    """Merge one score of several runs. Each baseline stays paired with its run, since they share their seeds."""
    first = results[0]
    if len(results) == 1:
        return first
    shared = [name for name in first.baselines if all(name in result.baselines for result in results)]
    baselines = {name: Estimate.of_samples([result.baselines[name].value for result in results]) for name in shared}
    estimate = Estimate.of_samples([result.estimate.value for result in results])
    return Result(first.key, first.metric, estimate, baselines, plural(len(results), "seed"), first.scope, len(results))


def merged_charts(groups: Sequence[Group], charts_of: Callable[[Summary], list[Chart]]) -> list[Chart]:
    """Return each task's charts, with each group's mean of the first series and of the imagined return."""
    merged: dict[tuple[str, str], Chart] = {}
    named = len({group.task for group in groups}) > 1
    for group in groups:
        lines = [
            (chart, series.label == "imagined", series)
            for run in group.runs
            for chart in charts_of(run)
            for series in chart.series
            if len(series.x) and (series is chart.series[0] or series.label == "imagined")
        ]
        for seeds in _grouped(lines, lambda line: (line[0].title, line[0].x_label, line[1])):
            (chart, imagined, _), (x, values) = seeds[0], _resample([series for *_, series in seeds])
            mean, spread = np.nanmean(values, 0).tolist(), np.nanstd(values, 0).tolist() if len(values) > 1 else None
            style: Any = "dashed" if imagined else "line"
            empty = dataclasses.replace(chart, title=f"{group.task} · " * named + chart.title, series=[])
            line = Series(group.label + ", imagined" * imagined, x, mean, group.colour, style, spread)
            merged.setdefault((empty.title, chart.x_label), empty).series.append(line)
    return list(merged.values())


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
