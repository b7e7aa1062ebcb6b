"""The report of one or several runs, as a self-contained HTML file."""

import base64
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from dreamloom.core.files import write_text
from dreamloom.report.charts import Chart, agent_charts, horizon_charts, language_charts, loss_charts, stage_seconds
from dreamloom.report.compare import compare_groups, group_runs, merged_charts
from dreamloom.report.diagnosis import diagnose
from dreamloom.report.formatting import clock, number
from dreamloom.report.plot import interval_plot, plot
from dreamloom.report.results import plural
from dreamloom.report.summary import TRANSCRIPTS, Summary, read_examples
from dreamloom.report.verdict import METHOD, verdict

logger = logging.getLogger(__name__)

MEDIA = {
    "prediction.mp4": "Held-out episodes beside the model's prediction from the same actions",
    "prediction.png": "Real frames above predicted ones, at a few steps",
    "samples.png": "Samples",
    "reconstructions.png": "Pictures through the autoencoder",
    "traces.png": "Real and predicted values",
}
STAGES = {"explore": "random play", "collect": "play", "model_free": "model-free learning", "calibrate": "calibration"}
STAGES |= {"weaver": "weaver, supervised", "grpo": "weaver, by GRPO"}
# Autoescaping keeps text from a run or its data from becoming markup.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dreamloom.report"),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"number": number, "clock": clock, "plot": plot, "plural": plural}
_TEMPLATES.globals |= {"verdict": verdict, "interval_plot": interval_plot, "METHOD": METHOD}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def write_report(runs: Sequence[Summary], path: Path) -> Path:
    write_text(path, _render_run(runs[0]) if len(runs) == 1 else _render_comparison(runs))
    return path


def _learning_charts(run: Summary) -> list[Chart]:
    if run.is_language:
        return language_charts(run.rows)
    return agent_charts(run.rows, run.scores, int(run.settings.get("agent.horizon", 1))) + loss_charts(run.rows)


def _is_inside(run: Summary, file: Path) -> bool:
    """Return whether `file` resolves to a file inside the run. A symlink could embed the user's other files."""
    return file.is_file() and file.resolve().is_relative_to(run.path.resolve())


def _render_run(run: Summary) -> str:
    media = []
    for name, caption in MEDIA.items():
        if _is_inside(run, file := run.path / "media" / name):
            kind = "video/mp4" if file.suffix == ".mp4" else "image/png"
            media.append((caption, kind, base64.b64encode(file.read_bytes()).decode()))
    stages = {STAGES.get(name, name.replace("_", " ")): took for name, took in stage_seconds(run.rows).items()}
    file = run.path / "eval" / TRANSCRIPTS
    transcripts, problem = read_examples(file) if _is_inside(run, file) else ([], "")
    if problem:
        logger.warning("%s", problem)
    return render(
        "run.html",
        problems=[*run.problems, problem] if problem else run.problems,
        run=run,
        diagnosis=diagnose(run.scores, run.rows),
        learning=_learning_charts(run),
        horizons=horizon_charts(run.scores),
        media=media,
        stages={name: took for name, took in stages.items() if took > 0.002 * sum(stages.values())},
        transcripts=transcripts,
    )


def _render_comparison(runs: Sequence[Summary]) -> str:
    groups = group_runs(runs)
    comparisons = compare_groups(groups)
    return render(
        "runs.html",
        problems=[problem for run in runs for problem in run.problems],
        runs=runs,
        groups=groups,
        comparisons=comparisons,
        rankings=[(each.task, finding) for each in comparisons if (finding := each.finding())],
        learning=merged_charts(groups, _learning_charts),
        horizons=merged_charts(groups, lambda run: horizon_charts(run.scores)),
    )
