"""The learning curve."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from dreamloom.core.files import atomic

REAL, IMAGINED, BASELINE = "#1f6fb2", "#d9822b", "#777777"


def read_metrics(run: Path) -> dict[str, list[dict[str, Any]]]:
    """The lines of metrics.jsonl by task."""
    rows = defaultdict(list)
    for line in (run / "metrics.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        rows[row["task"]].append(row)
    return rows


def draw_curve(run: Path, path: Path, title: str, scores: Mapping[str, Any]) -> None:
    rows = read_metrics(run)
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    returns, rates = figure.subplots(1, 2, sharex=True)

    def series(task: str, name: str) -> tuple[list[float], list[float]]:
        having = [row for row in rows[task] if name in row]
        return [row["step"] for row in having], [row[name] for row in having]

    returns.plot(*series("episode", "return"), ".", color=REAL, alpha=0.45, label="training episodes")
    if rows["eval"]:
        returns.plot(*series("eval", "return_mean"), "-", color=REAL, label="evaluations")
    if "return_mean" in scores:
        final = f"final: {scores['return_mean']:.1f} ± {scores['return_std']:.1f}"
        returns.errorbar(
            scores["env_steps"], scores["return_mean"], scores["return_std"], fmt="D", color="k", label=final
        )
        returns.axhline(scores["random_return_mean"], color=BASELINE, linestyle="--", label="random player")
        returns.axhline(scores["noop_return_mean"], color=BASELINE, linestyle=":", label="doing nothing")
    returns.set_ylabel("episode score")
    rates.plot(*series("round", "real_reward"), "o-", markersize=3, color=REAL, label="real")
    if series("round", "imagined_reward")[0]:
        rates.plot(*series("round", "imagined_reward"), "o-", markersize=3, color=IMAGINED, label="imagined")
    rates.set_ylabel("training reward for each step")
    for axes in (returns, rates):
        axes.set_xlabel("real steps")
        axes.set_xlim(left=0, right=1.03 * scores["env_steps"])
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        axes.legend(fontsize=9)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=110)
