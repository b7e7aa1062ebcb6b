"""Scores and their baselines as text: for the terminal, and as a CSV file."""

import csv
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamloom.core.files import atomic
from dreamloom.report.charts import read_metrics
from dreamloom.report.diagnosis import diagnose
from dreamloom.report.estimates import Estimate, sign_of_difference
from dreamloom.report.formatting import clock, number, percent
from dreamloom.report.results import predicted_metrics, results_of, scored_steps
from dreamloom.report.verdict import METHOD, verdict


def describe_scores(scores: Mapping[str, Any], run: Path | None = None) -> str:
    """Return the verdict, any diagnosis, and a table of the scores. The metrics of `run` add to the diagnosis."""
    results = results_of(scores)
    lines = [str(finding) for finding in verdict(results)]
    if any(result.interval() for result in results):
        lines.append(METHOD)
    if diagnosis := diagnose(scores, read_metrics(run) if run else {}):
        lines += ["", str(diagnosis)]
    if "datasets" in scores:
        table = _describe_image_scores(scores)
    elif "insertions" in scores:
        table = _describe_language_scores(scores)
    else:
        table = _describe_agent_scores(scores)
    return "\n".join([*lines, "", table]).lstrip()


def _describe_agent_scores(scores: Mapping[str, Any]) -> str:
    lines = []
    for result in results_of(scores):
        if result.key == "return_mean":
            for label, each in {"Real score": result.estimate, **result.baselines}.items():
                label = label if each is result.estimate else f"  {label}"
                lines.append(f"{label:<18}{result.show(each.value)} {result.interval(each)}".rstrip())
    where = "on the training episodes" if scores.get("split") == "training" else "held out"
    for metric, unit in (("psnr", "dB"), ("mse", "of the variance")):
        rows = (
            ("Reconstruction", f"reconstruction_{metric}", f", {where}"),
            ("  mean frame", f"reconstruction_{metric}_mean_frame", ""),
            ("Prediction", metric, f", 1 to {scored_steps(scores)} steps ahead"),
            ("  in one jump", f"{metric}_one_jump", ""),
            ("  repeat last", f"{metric}_repeat_last", ""),
            ("  other actions", f"{metric}_shuffled_actions", ""),
        )
        lines += [
            f"{label:<18}{number(round(scores[key], 9))} {unit}{note}" for label, key, note in rows if key in scores
        ]
    if "ssim" in scores:
        lines += _by_horizon(scores)
    if "goal_distance" in scores:
        lines += [
            f"Plans end         {scores['goal_distance']:.3g} from their goals",
            f"  standing still  {scores['goal_distance_standing_still']:.3g}",
            f"  random moves    {scores['goal_distance_random']:.3g}",
            f"  the mean move   {scores['goal_distance_mean_move']:.3g}",
        ]
    if "without_ema" in scores:
        raw = _describe_agent_scores(scores["without_ema"])
        lines += ["Without EMA:", *(f"  {line}" for line in raw.splitlines())]
    if "env_steps" in scores:
        lines.append(f"Trained on {scores['env_steps']:,} real steps in {clock(scores['train_seconds'])}")
    return "\n".join(lines)


def _by_horizon(scores: Mapping[str, Any]) -> list[str]:
    horizons = scores["horizons"]
    shown = [index for index, step in enumerate(horizons) if step.bit_count() == 1 or step == horizons[-1]]
    tables = [(metric, scores, metric) for metric in predicted_metrics(scores) if metric != "mse"]
    if len(scores["cameras"]) > 1:
        tables += [(f"psnr of {name[-18:]}", source, "psnr") for name, source in scores["cameras"].items()]
    lines = [f"{'Steps ahead':<26}" + "".join(f"{horizons[index]:>8}" for index in shown)]
    for title, source, metric in tables:
        for label, suffix in ((title, ""), ("  repeat last", "_repeat_last"), ("  other actions", "_shuffled_actions")):
            if values := source.get(f"{metric}{suffix}_by_horizon"):
                digits = 1 if metric == "psnr" else 3
                lines.append(f"{label:<26}" + "".join(f"{values[i]:>8.{digits}f}" for i in shown if i < len(values)))
    return lines


def _describe_image_scores(scores: Mapping[str, Any]) -> str:
    baselines = {"_mean_frame": "mean picture", "_training_set": "training pictures"}
    lines = []
    for note, sets in (("", scores), (", without EMA", scores.get("without_ema", {}))):
        for name, values in sets.get("datasets", {}).items():
            lines.append(f"{name} ({values['samples']:,} pictures{note})")
            for metric in (key for key in values if key != "samples" and not key.endswith(tuple(baselines))):
                stems = (metric, metric.removeprefix("r"))  # Both Fréchet distances have one baseline.
                compared = {
                    word: values[stem + end]
                    for end, word in baselines.items()
                    for stem in stems
                    if stem + end in values
                }
                line = f"  {metric:<26}{values[metric]:<10.4g}" + "".join(
                    f"{word} {value:.4g}" for word, value in compared.items()
                )
                lines.append(line.rstrip())
    if scores["skipped"]:
        lines.append(f"Skipped {scores['skipped']:,} picture(s) or shard(s) that could not be read")
    return "\n".join([*lines, f"Trained for {scores['step']:,} updates in {clock(scores['train_seconds'])}"])


def _describe_language_scores(scores: Mapping[str, Any]) -> str:
    static = "accuracy" in scores
    columns: dict[str, tuple[str, Callable[[float], str]]]
    if static:
        columns = {"accuracy": ("accuracy", percent), "loss": ("loss", "{:.3f}".format)}
    else:
        columns = {"success": ("success", percent), "return_mean": ("return", number)}
        columns |= {"invalid_actions": ("invalid", "{:,}".format)}
    columns |= {"insertions": ("insertions", number), "cut_off": ("cut off", percent)}
    agents = {
        "": "With memory",
        "_no_memory": "  no memory",
        "_majority": "  commonest answer",
        "_random": "  random actions",
        "_always_firing": "  always firing",
        "_random_firing": "  firing at random",
    }
    scores = {**scores, "return_mean_random": scores.get("random_return_mean")}
    title = f"{scores['problems']} held-out problems" if static else f"{scores['episodes']} held-out episodes"
    lines = [f"{title:<24}" + "".join(f"{name:>12}" for name, _ in columns.values())]
    for suffix, label in agents.items():
        values = [(scores.get(key + suffix), form) for key, (_, form) in columns.items()]
        if values[0][0] is not None:
            cells = "".join(" " * 12 if value is None else f"{form(value):>12}" for value, form in values)
            lines.append(f"{label:<24}{cells}".rstrip())
    return "\n".join([*lines, f"Trained for {scores['step']:,} updates in {clock(scores['train_seconds'])}"])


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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    note = f"Each played the same {result['episodes']} starts. The intervals leave out the simulator's own errors."
    return "\n".join([*lines, note])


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
