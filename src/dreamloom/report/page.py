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
from dreamloom.report.plots import as_svg
from dreamloom.report.results import plural
from dreamloom.report.summary import MEDIA, TRANSCRIPTS, Summary, is_public, read_examples
from dreamloom.report.verdict import METHOD, verdict

logger = logging.getLogger(__name__)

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
_TEMPLATES.filters |= {"number": number, "clock": clock, "plural": plural, "svg": as_svg}
_TEMPLATES.filters["base64"] = lambda content: base64.b64encode(content).decode()
_TEMPLATES.globals |= {"verdict": verdict, "METHOD": METHOD}


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def write_report(runs: Sequence[Summary], path: Path, with_data: bool = False) -> Path:
    """Write the page. Frames, values and texts of private data are embedded only `with_data`."""
    write_text(path, _render_run(runs[0], with_data) if len(runs) == 1 else _render_comparison(runs))
    return path


def _learning_charts(run: Summary) -> list[Chart]:
    if run.is_language:
        return language_charts(run.rows)
    agent = run.config.agent
    return agent_charts(run.rows, run.scores, agent.horizon, agent.clip_rewards) + loss_charts(run.rows)


def _without_paths(run: Summary, problems: Sequence[str]) -> list[str]:
    return [each.replace(str(run.path), run.name) if run.path.parent.parts else each for each in problems]


def _render_run(run: Summary, with_data: bool) -> str:
    shows_data, file = with_data or is_public(run.config), run.path / "eval" / TRANSCRIPTS
    transcripts, problem = read_examples(file) if run.holds(file) else ([], "")
    if problem:
        logger.warning("%s", problem)
    media = run.media(with_data)
    stages = {STAGES.get(name, name.replace("_", " ")): took for name, took in stage_seconds(run.rows).items()}
    return render(
        "run.html",
        problems=_without_paths(run, [*run.problems, problem] if problem else run.problems),
        run=run,
        diagnosis=diagnose(run.scores, run.rows),
        learning=_learning_charts(run),
        horizons=horizon_charts(run.scores),
        media=[(MEDIA[file.name], file.suffix, file.read_bytes()) for file in media],
        stages={name: took for name, took in stages.items() if took > 0.002 * sum(stages.values())},
        transcripts=transcripts if shows_data else [],
        shows_data=shows_data and bool(media or transcripts),
        hides_data=not shows_data and bool(transcripts or media != run.media(with_data=True)),
    )


def _render_comparison(runs: Sequence[Summary]) -> str:
    groups = group_runs(runs)
    tasks = [[group for group in groups if group.task == task] for task in dict.fromkeys(each.task for each in groups)]
    learning, horizons = (
        [chart for task in tasks for chart in merged_charts(task, charts_of, named=len(tasks) > 1)]
        for charts_of in (_learning_charts, lambda run: horizon_charts(run.scores))
    )
    return render(
        "runs.html",
        problems=[problem for run in runs for problem in _without_paths(run, run.problems)],
        runs=runs,
        groups=groups,
        several_tasks=len(tasks) > 1,
        comparisons=compare_groups(groups),
        learning=learning,
        horizons=horizons,
    )
