"""The data of a run's charts. `plots` draws them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dreamloom.report.results import HUMAN, results_of
from dreamloom.training.logs import METRICS, parse_row

REAL, IMAGINED, THIRD, BASELINE = "#1f6fb2", "#d9822b", "#2e9e6b", "#777777"
PALETTE = (REAL, IMAGINED, THIRD, "#9b59b6", "#c0392b", "#17a2b8", "#8d6e63", BASELINE)
LOSS_TERMS = {
    "autoencoder": ("l1", "perceptual", "pixels"),
    "discriminator": ("loss",),
    "world_model": ("flow", "dynamics", "reconstruction", "frames", "sketch"),
    "generator": ("flow", "early_flow", "repa"),
    "student": ("flow",),
}
TITLES = {
    "psnr": "PSNR, dB",
    "ssim": "SSIM",
    "moving_error": "Error of moving pixels",
    "mse": "Squared error / variance",
}
LANGUAGE_CHARTS = (
    ("Supervised loss, nats a token", "weaver", "loss"),
    ("Reward in the weaver's GRPO", "grpo", "reward"),
    ("Reward in the trigger's GRPO", "trigger", "reward"),
    ("The trigger's insertions a reply", "trigger", "insertions"),
)
MAX_ROUNDS = 40  # points in a curve of rounds. Those of many short rounds would be mostly noise.
DAMAGED = ""  # the task of damaged lines, each with its line number as the step

Rows = Mapping[str, list[dict[str, Any]]]


@dataclass
class Series:
    label: str
    x: Sequence[float]  # empty for a horizontal line
    y: Sequence[float]
    colour: str = REAL
    style: Literal["line", "dashed", "dotted", "points", "mark"] = "line"
    spread: Sequence[float] | None = None  # half-width of the interval around each y


@dataclass
class Chart:
    title: str
    x_label: str
    series: list[Series]
    log_x: bool = False
    log_y: bool = False
    note: str = ""


def read_metrics(run: Path) -> dict[str, list[dict[str, Any]]]:
    """Return the whole rows of metrics.jsonl by task. An unfinished last line is skipped, as the run may be live."""
    rows, path = defaultdict(list), run / METRICS
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
        if row := parse_row(line):
            rows[row["task"]].append(row)
        else:
            rows[DAMAGED].append({"step": number})
    return rows


def logged(rows: Rows, task: str, name: str) -> tuple[list[float], list[float]]:
    matching = [row for row in rows.get(task, ()) if row.get(name) is not None]
    return [row["step"] for row in matching], [row[name] for row in matching]


def is_online(rows: Rows) -> bool:
    """Return whether the run logged returns from the real environment while it trained."""
    return bool(rows.get("episode") or logged(rows, "round", "real_return")[0])


def agent_charts(rows: Rows, scores: Mapping[str, Any], horizon: int, clipped: bool = False) -> list[Chart]:
    """Return charts of the return against environment steps, or against policy updates in an offline run."""
    x_label = "real steps" if is_online(rows) else "policy updates"
    returns = [
        Series("training episodes", *logged(rows, "episode", "return"), style="points"),
        Series("evaluations", *logged(rows, "eval", "return_mean")),
    ]
    final = next((result for result in results_of(scores) if result.key == "return_mean"), None)
    if final and rows.get("round"):
        label = f"final: {final.show()} {final.interval()}"
        margin = [final.estimate.above] if final.interval() else None
        returns.append(Series(label, [rows["round"][-1]["step"]], [final.estimate.value], THIRD, "mark", margin))
        for name, baseline in final.baselines.items():
            if name != HUMAN:  # A human's score can be so far above the curves that it flattens them.
                returns.append(Series(name, [], [baseline.value], BASELINE, "dashed" if "random" in name else "dotted"))
    short = [
        Series("real", *_averaged(*logged(rows, "round", "real_return"))),
        Series("imagined", *_averaged(*logged(rows, "round", "imagined_return")), IMAGINED),
    ]
    note = f"The sum of rewards over {horizon} steps, or until a termination. It is not an episode's score."
    note += " Imagined well above real means that the agent exploits its model." * all(each.y for each in short)
    note += " Rewards are clipped." * clipped
    charts = [Chart("Episode score", x_label, returns), Chart(f"Return in {horizon} steps", x_label, short, note=note)]
    return _drop_empty([*charts, _action_errors(rows)])


def _averaged(x: list[float], y: list[float]) -> tuple[list[float], list[float]]:
    """Return the means of up to `MAX_ROUNDS` groups of neighbouring points, each at its group's last x."""
    groups = np.array_split(np.arange(len(x)), MAX_ROUNDS)[: len(x)]
    return [x[group[-1]] for group in groups], [np.take(y, group).mean().item() for group in groups]


def _action_errors(rows: Rows) -> Chart:
    styles: dict[str, Any] = {
        "training_action_error": ("training", IMAGINED, "line"),
        "heldout_action_error": ("held out", REAL, "line"),
        "heldout_action_error_mean_action": ("taking the mean action", BASELINE, "dashed"),
        "heldout_action_error_last_action": ("repeating the last action", BASELINE, "dotted"),
    }
    series = [Series(label, *logged(rows, "round", key), *style) for key, (label, *style) in styles.items()]
    return Chart("Action error / variance", "policy updates", series, log_y=True)


def loss_charts(rows: Rows) -> list[Chart]:
    """Return a loss chart for each trained model. Zeros, logged before a loss term is switched on, are left out."""
    charts = []
    for task in (task for task in LOSS_TERMS if rows.get(task)):
        series = []
        for term, colour in zip([t for t in LOSS_TERMS[task] if t in rows[task][0]] or ["loss"], PALETTE, strict=False):
            positive = [(x, y) for x, y in zip(*logged(rows, task, term), strict=True) if y > 0]
            series.append(Series(term, [x for x, _ in positive], [y for _, y in positive], colour))
        charts.append(Chart(f"{task.replace('_', ' ').capitalize()} loss", "updates", series, log_y=True))
    return _drop_empty(charts)


def language_charts(rows: Rows) -> list[Chart]:
    charts = [Chart(title, "updates", [Series(key, *logged(rows, task, key))]) for title, task, key in LANGUAGE_CHARTS]
    return _drop_empty(charts)


def horizon_charts(scores: Mapping[str, Any]) -> list[Chart]:
    """Return a chart of each prediction metric against the horizon, and of each camera's PSNR if there are several."""
    metrics = [key.removesuffix("_repeat_last") for key in scores if key.endswith("_repeat_last")]
    panels = [(TITLES.get(metric, metric), scores, metric) for metric in metrics]
    if len(scores.get("cameras", ())) > 1:
        panels += [(f"PSNR of camera {name[-32:]}", source, "psnr") for name, source in scores["cameras"].items()]
    styles: dict[str, Any] = {
        "": ("model", REAL, "line"),
        "_one_jump": ("model, in one jump", THIRD, "line"),
        "_repeat_last": ("repeating the last frame", BASELINE, "dashed"),
        "_shuffled_actions": ("shuffled actions", IMAGINED, "dotted"),
    }
    charts = []
    for title, source, metric in panels if "horizons" in scores else ():
        curves = [(source.get(f"{metric}{suffix}_by_horizon", []), *style) for suffix, style in styles.items()]
        series = [Series(label, scores["horizons"][: len(y)], y, colour, style) for y, label, colour, style in curves]
        charts.append(Chart(title, "steps ahead", series, log_x=True))
    return _drop_empty(charts)


def stage_seconds(rows: Rows) -> dict[str, float]:
    """Return the seconds spent in each stage, from the cumulative training time that is logged when a stage ends."""
    ends = sorted((end, task) for task in rows if task.startswith("stage/") for end in logged(rows, task, "seconds")[1])
    totals: dict[str, float] = defaultdict(float)
    for (before, _), (end, task) in zip([(0.0, ""), *ends], ends, strict=False):
        totals[task.removeprefix("stage/")] += end - before
    return totals


def _drop_empty(charts: list[Chart]) -> list[Chart]:
    for chart in charts:
        chart.series = [series for series in chart.series if len(series.y)]
    return [chart for chart in charts if chart.series]
