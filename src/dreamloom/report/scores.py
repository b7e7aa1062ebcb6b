"""Scores as tables: for the terminal, as a ranking of policies, and as a CSV file."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamloom.core.files import atomic
from dreamloom.report.charts import horizon_charts, read_metrics
from dreamloom.report.diagnosis import diagnose
from dreamloom.report.estimates import Estimate, sign_of_difference
from dreamloom.report.formatting import render
from dreamloom.report.results import results_of


def describe_scores(scores: Mapping[str, Any], run: Path | None = None) -> str:
    """Return the verdict, any diagnosis, and a table of the scores. The metrics of `run` add to the diagnosis."""
    steps = scores.get("horizons", [])
    values = {
        "scores": scores,
        "results": results_of(scores),
        "without_ema": results_of(scores.get("without_ema", {})),
        "diagnosis": diagnose(scores, read_metrics(run) if run else {}),
        "horizons": horizon_charts(scores) if "ssim" in scores else [],
        "steps": [step for step in steps if step.bit_count() == 1 or step == steps[-1]],
    }
    return render("scores.txt", values)


def ranked(scores: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort the results of `Run.score`, and add each one's 95% interval and the policies that it clearly beats."""
    estimates = {name: Estimate.of_samples(each["returns"]) for name, each in scores.items()}
    return [
        {"policy": name, "interval": own.interval}
        | {"better_than": [other for other, theirs in estimates.items() if sign_of_difference(own, theirs) > 0]}
        | scores[name]
        for name, own in sorted(estimates.items(), key=lambda item: -item[1].value)
    ]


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
