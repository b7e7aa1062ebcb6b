"""The report of one or several runs, as a self-contained HTML file."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dreamloom.core.files import write_text
from dreamloom.report.charts import Chart, agent_charts, horizon_charts, language_charts, loss_charts, stage_seconds
from dreamloom.report.compare import compare_groups, group_runs, merged_charts
from dreamloom.report.diagnosis import diagnose
from dreamloom.report.formatting import TEMPLATES, render
from dreamloom.report.plots import as_svg
from dreamloom.report.summary import MEDIA, Summary, is_public

TEMPLATES.filters |= {"svg": as_svg, "base64": lambda content: base64.b64encode(content).decode()}


def write_report(runs: Sequence[Summary], path: Path, with_data: bool = False) -> Path:
    """Write the page. Frames, values and texts of private data are embedded only `with_data`."""
    template, values = ("run.html", _of_run(runs[0], with_data)) if len(runs) == 1 else ("runs.html", _of_runs(runs))
    write_text(path, render(template, values))
    return path


def _learning_charts(run: Summary) -> list[Chart]:
    if run.is_language:
        return language_charts(run.rows)
    agent = run.config.agent
    return agent_charts(run.rows, run.scores, agent.horizon, agent.clip_rewards) + loss_charts(run.rows)


def _of_run(run: Summary, with_data: bool) -> dict[str, Any]:
    shows_data, media = with_data or is_public(run.config), run.media(with_data)
    return {
        "run": run,
        "runs": [run],
        "diagnosis": diagnose(run.scores, run.rows),
        "learning": _learning_charts(run),
        "horizons": horizon_charts(run.scores),
        "media": [(MEDIA[file.name], file.suffix, file.read_bytes()) for file in media],
        "stages": stage_seconds(run.rows),
        "transcripts": run.transcripts if shows_data else [],
        "shows_data": shows_data and bool(media or run.transcripts),
        "hides_data": not shows_data and bool(run.transcripts or media != run.media(with_data=True)),
    }


def _of_runs(runs: Sequence[Summary]) -> dict[str, Any]:
    groups = group_runs(runs)
    return {
        "runs": runs,
        "groups": groups,
        "comparisons": compare_groups(groups),
        "learning": merged_charts(groups, _learning_charts),
        "horizons": merged_charts(groups, lambda run: horizon_charts(run.scores)),
    }
