"""What a run's charts show. `curve` draws them as a picture, and `page` in HTML."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dreamloom.report.scores import predicted_metrics

REAL, IMAGINED, THIRD, BASELINE = "#1f6fb2", "#d9822b", "#2e9e6b", "#777777"
PALETTE = (REAL, IMAGINED, THIRD, "#9b59b6", "#c0392b", "#17a2b8", "#8d6e63", BASELINE)
TERMS = {
    "autoencoder": ("l1", "perceptual", "pixels"),
    "discriminator": ("loss",),
    "world_model": ("flow",),
    "generator": ("flow", "early_flow", "repa"),
}
TITLES = {"psnr": "PSNR, dB", "ssim": "SSIM", "mse": "Squared error / variance"}

Rows = Mapping[str, list[dict[str, Any]]]


@dataclass
class Series:
    label: str
    x: Sequence[float]  # empty for a level across the whole chart
    y: Sequence[float]
    colour: str = REAL
    style: Literal["line", "dashed", "dotted", "points", "mark"] = "line"
    spread: Sequence[float] | None = None  # half the height of an interval around each y


@dataclass
class Chart:
    title: str
    across: str
    series: list[Series]
    log_x: bool = False
    log_y: bool = False


def read_metrics(run: Path) -> dict[str, list[dict[str, Any]]]:
    """The lines of metrics.jsonl by task. A live run may be within its last line."""
    rows, path = defaultdict(list), run / "metrics.jsonl"
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        row = json.loads(line)
        rows[row["task"]].append(row)
    return rows


def logged(rows: Rows, task: str, name: str) -> tuple[list[float], list[float]]:
    having = [row for row in rows.get(task, ()) if row.get(name) is not None]
    return [row["step"] for row in having], [row[name] for row in having]


def agent_charts(rows: Rows, scores: Mapping[str, Any], horizon: int) -> list[Chart]:
    """Against real steps, or offline against the policy's updates."""
    online = bool(rows.get("episode") or logged(rows, "round", "real_return")[0])
    across = "real steps" if online else "policy updates"
    returns = [
        Series("training episodes", *logged(rows, "episode", "return"), style="points"),
        Series("evaluations", *logged(rows, "eval", "return_mean")),
    ]
    if "return_mean" in scores and rows.get("round"):
        final = f"final: {scores['return_mean']:.1f} ± {scores['return_std']:.1f}"
        returns += [
            Series(final, [rows["round"][-1]["step"]], [scores["return_mean"]], THIRD, "mark", [scores["return_std"]]),
            Series("random player", [], [scores["random_return_mean"]], BASELINE, "dashed"),
            Series("doing nothing", [], [scores["noop_return_mean"]], BASELINE, "dotted"),
        ]
    rates = [
        Series("real", *logged(rows, "round", "real_return")),
        Series("imagined", *logged(rows, "round", "imagined_return"), IMAGINED),
    ]
    return _filled([Chart("Episode score", across, returns), Chart(f"Return in {horizon} steps", across, rates)])


def loss_charts(rows: Rows) -> list[Chart]:
    """One for each model that has trained. A term is drawn from where it starts."""
    charts = []
    for task in (task for task in TERMS if rows.get(task)):
        series = []
        for term, colour in zip([t for t in TERMS[task] if t in rows[task][0]] or ["loss"], PALETTE, strict=False):
            started = [(x, y) for x, y in zip(*logged(rows, task, term), strict=True) if y > 0]
            series.append(Series(term, [x for x, _ in started], [y for _, y in started], colour))
        charts.append(Chart(f"{task.replace('_', ' ').capitalize()} loss", "updates", series, log_y=True))
    return _filled(charts)


def language_charts(rows: Rows) -> list[Chart]:
    panels = (
        ("Supervised loss, nats a token", "weaver", "loss"),
        ("Reward in the weaver's GRPO", "grpo", "reward"),
        ("Reward in the trigger's GRPO", "trigger", "reward"),
        ("The trigger's insertions a reply", "trigger", "insertions"),
    )
    return _filled([Chart(title, "updates", [Series(key, *logged(rows, task, key))]) for title, task, key in panels])


def horizon_charts(scores: Mapping[str, Any]) -> list[Chart]:
    """One for each metric, and with several cameras one for the PSNR of each."""
    panels = [(TITLES.get(metric, metric), scores, metric) for metric in predicted_metrics(scores)]
    if len(scores.get("cameras", ())) > 1:
        panels += [(f"PSNR of camera {name[-32:]}", own, "psnr") for name, own in scores["cameras"].items()]
    lines: dict[str, Any] = {
        "": ("model", REAL, "line"),
        "_one_jump": ("model, in one jump", THIRD, "line"),
        "_repeat_last": ("repeating the last frame", BASELINE, "dashed"),
        "_shuffled_actions": ("shuffled actions", IMAGINED, "dotted"),
    }
    charts = []
    for title, own, metric in panels if "horizons" in scores else ():
        found = [(own.get(f"{metric}{ending}_by_horizon", []), *look) for ending, look in lines.items()]
        series = [Series(label, scores["horizons"][: len(y)], y, colour, style) for y, label, colour, style in found]
        charts.append(Chart(title, "steps ahead", series, log_x=True))
    return _filled(charts)


def stage_seconds(rows: Rows) -> dict[str, float]:
    """Each stage is logged as it ends, with the training time so far."""
    ends = sorted((row["seconds"], task) for task in rows if task.startswith("stage/") for row in rows[task])
    totals: dict[str, float] = defaultdict(float)
    for (before, _), (end, task) in zip([(0.0, ""), *ends], ends, strict=False):
        totals[task.removeprefix("stage/")] += end - before
    return totals


def _filled(charts: list[Chart]) -> list[Chart]:
    for chart in charts:
        chart.series = [series for series in chart.series if len(series.y)]
    return [chart for chart in charts if chart.series]
