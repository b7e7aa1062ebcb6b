"""Scores and their baselines as text: for the terminal, and as a CSV file."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamloom.core.files import atomic
from dreamloom.report.charts import read_metrics
from dreamloom.report.diagnosis import diagnose
from dreamloom.report.estimates import Estimate, sign_of_difference
from dreamloom.report.formatting import clock, number
from dreamloom.report.results import predicted_metrics, results_of
from dreamloom.report.verdict import METHOD, verdict

HORIZON_VARIANTS = {
    "_one_jump": "  in one jump",
    "_repeat_last": "  repeat last",
    "_shuffled_actions": "  other actions",
}


def describe_scores(scores: Mapping[str, Any], run: Path | None = None) -> str:
    """Return the verdict, any diagnosis, and a table of the scores. The metrics of `run` add to the diagnosis."""
    results = results_of(scores)
    lines = [str(finding) for finding in verdict(results)]
    if any(result.interval() for result in results):
        lines.append(METHOD)
    if diagnosis := diagnose(scores, read_metrics(run) if run else {}):
        lines += ["", str(diagnosis)]
    lines += ["", *_score_table(scores)]
    if "without_ema" in scores:
        lines += ["Without EMA:", *(f"  {line}" for line in _score_table(scores["without_ema"]))]
    if scores.get("skipped"):
        lines.append(f"Skipped {scores['skipped']:,} picture(s) or shard(s) that could not be read")
    if "train_seconds" in scores:
        work = f"on {scores['env_steps']:,} real steps" if "env_steps" in scores else f"for {scores['step']:,} updates"
        lines.append(f"Trained {work} in {clock(scores['train_seconds'])}")
    return "\n".join(lines).lstrip()


def _score_table(scores: Mapping[str, Any]) -> list[str]:
    rows = []
    for result in results_of(scores):
        unit = "" if result.metric.unit == "%" else result.metric.unit
        details = ", ".join(filter(None, [unit, result.scope, result.sample]))
        rows.append([result.metric.title, f"{result.show(result.estimate.value)} {result.interval()}", details])
        for name, each in result.baselines.items():
            rows.append([f"  {name}", f"{result.show(each.value)} {result.interval(each)}", ""])
    lines = _aligned(rows) + (_by_horizon(scores) if "ssim" in scores and "horizons" in scores else [])
    return lines + ["Predictions are scored on the training episodes."] * (scores.get("split") == "training")


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _by_horizon(scores: Mapping[str, Any]) -> list[str]:
    horizons = scores["horizons"]
    shown = [index for index, step in enumerate(horizons) if step.bit_count() == 1 or step == horizons[-1]]
    tables = [(metric, scores, metric) for metric in predicted_metrics(scores) if metric != "mse"]
    if len(scores["cameras"]) > 1:
        tables += [(f"psnr of {name[-18:]}", source, "psnr") for name, source in scores["cameras"].items()]
    lines = [f"{'Steps ahead':<26}" + "".join(f"{horizons[index]:>8}" for index in shown)]
    for title, source, metric in tables:
        for suffix, label in ({"": title} | HORIZON_VARIANTS).items():
            if values := source.get(f"{metric}{suffix}_by_horizon"):
                digits = 1 if metric == "psnr" else 3
                lines.append(f"{label:<26}" + "".join(f"{values[i]:>8.{digits}f}" for i in shown if i < len(values)))
    return lines


def describe_speed(scores: Mapping[str, Any]) -> str:
    rate = scores["imagined_frames_per_s"] * scores["flops_per_frame"]
    lines = [
        f"Imagination  {scores['imagined_frames_per_s']:,.0f} frames/s at batch {scores['batch_size']}, "
        f"{scores['flops_per_frame'] / 1e6:.2f} MFLOP a frame: {rate / 1e9:.0f} GFLOP/s in {scores['precision']}, "
        f"on {scores['device']} with {scores['threads']} thread(s)"
    ]
    for name, precision in (("", "fp32"), ("bf16_", "bf16")):
        if matmul := scores.get(f"{name}matmul_flops_per_s"):
            lines.append(
                f"Matmul       {matmul / 1e9:.0f} GFLOP/s in {precision}, of which that is {rate / matmul:.0%}"
            )
    return "\n".join(lines)


def ranked(scores: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort the results of `Run.score`, and add each one's 95% interval and the policies that it clearly beats."""
    estimates = {name: Estimate.of_samples(each["returns"]) for name, each in scores.items()}
    return [
        {"policy": name, "interval": own.interval}
        | {"better_than": [other for other, theirs in estimates.items() if sign_of_difference(own, theirs) > 0]}
        | scores[name]
        for name, own in sorted(estimates.items(), key=lambda item: -item[1].value)
    ]


def describe_ranking(result: Mapping[str, Any]) -> str:
    policies = result["policies"]
    places = {each["policy"]: place for place, each in enumerate(policies, 1)}
    rows = [["Policy", "Return", "95% interval", "Clearly above", "Model uncertainty"]]
    for each in policies:
        beaten = ", ".join(map(str, sorted(places[name] for name in each["better_than"])))
        rows.append(
            [
                f"{places[each['policy']]}. {each['policy']}",
                number(each["return_mean"]),
                " to ".join(map(number, each["interval"])),
                beaten or "none",
                number(each["uncertainty"]) if "uncertainty" in each else "no ensemble",
            ]
        )
    note = f"Each played the same {result['episodes']} starts. The intervals leave out the simulator's own errors."
    return "\n".join([*_aligned(rows), note])


def add_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Add rows, and any new columns. A row replaces an earlier one of the same step and data set."""
    keys = ("step", "dataset")
    table: dict[tuple[str, ...], dict[str, Any]] = {}
    earlier = path.read_bytes().decode("utf-8-sig", "replace") if path.exists() else ""
    new = [{name: _escape_formula(value) for name, value in row.items()} for row in rows]
    for index, row in enumerate([*csv.DictReader(io.StringIO(earlier, newline="")), *new]):
        table[tuple(str(row.get(key, index)) for key in keys)] = row
    columns = list(dict.fromkeys([*keys, *(name for row in table.values() for name in row)]))
    with atomic(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(table.values())


def _escape_formula(value: Any) -> Any:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
