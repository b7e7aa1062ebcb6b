"""The table of the control benchmark."""

from collections.abc import Mapping
from typing import Any

from dreamloom.report.formatting import number


def table(tasks: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the tasks' summaries as a Markdown table. A column that no task fills is left out."""
    rows = [{"Task": name} | _cells(task) for name, task in tasks.items()]
    columns = [column for column in rows[0] if any(row[column] for row in rows)] if rows else ["Task"]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(task: Mapping[str, Any]) -> dict[str, str]:
    baseline = task["baseline"]
    return {
        "Score": number(task["score"]),
        "By seed": _by_seed(task),
        "Random": number(task["random_score"]),
        "Steps": number(task["env_steps"]),
        "CPU minutes": f"{task['cpu_minutes']:.1f}",
        "Peak GB": f"{task['peak_gigabytes']:.2f}" if task["peak_gigabytes"] else "",
        "SB3": f"{baseline['algorithm']} {number(baseline['score'])}" if baseline else "",
        "SB3 by seed": _by_seed(baseline) if baseline else "",
        "SB3 steps": number(baseline["env_steps"]) if baseline else "",
        "Published": "; ".join(f"{name} {number(score)}" for name, score in task["peers"].items()),
    }


def _by_seed(summary: Mapping[str, Any]) -> str:
    return "; ".join(f"{seed}: {number(score)}" for seed, score in summary["by_seed"].items())
