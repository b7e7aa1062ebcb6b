"""Learning curves."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from dreamloom.core.files import atomic
from dreamloom.core.schema import Config

REAL, IMAGINED, BASELINE = "#1f6fb2", "#d9822b", "#777777"


def read_metrics(run: Path) -> dict[str, list[dict[str, Any]]]:
    """The lines of metrics.jsonl by task."""
    rows = defaultdict(list)
    for line in (run / "metrics.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        rows[row["task"]].append(row)
    return rows


def draw_curve(run: Path, path: Path, config: Config, scores: Mapping[str, Any]) -> None:
    """Against real steps, or offline against the policy's updates."""
    rows = read_metrics(run)
    end = max((row["step"] for row in rows["round"]), default=0) if config.dataset.data_dir else scores["env_steps"]
    figure = Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(config.dataset.data_dir or config.env.id, parse_math=False)
    returns, rates = figure.subplots(1, 2, sharex=True)

    def series(task: str, name: str) -> tuple[list[float], list[float]]:
        having = [row for row in rows[task] if name in row]
        return [row["step"] for row in having], [row[name] for row in having]

    if rows["episode"]:
        returns.plot(*series("episode", "return"), ".", color=REAL, alpha=0.45, label="training episodes")
    if series("eval", "return_mean")[0]:
        returns.plot(*series("eval", "return_mean"), "-", color=REAL, label="evaluations")
    if "return_mean" in scores:
        final = f"final: {scores['return_mean']:.1f} ± {scores['return_std']:.1f}"
        returns.errorbar(end, scores["return_mean"], scores["return_std"], fmt="D", color="k", label=final)
        returns.axhline(scores["random_return_mean"], color=BASELINE, linestyle="--", label="random player")
        returns.axhline(scores["noop_return_mean"], color=BASELINE, linestyle=":", label="doing nothing")
    returns.set_ylabel("episode score")
    for name, colour in (("real", REAL), ("imagined", IMAGINED)):
        if series("round", f"{name}_reward")[0]:
            rates.plot(*series("round", f"{name}_reward"), "o-", markersize=3, color=colour, label=name)
    rates.set_ylabel("training reward for each step")
    for axes in (returns, rates):
        axes.set_xlabel("policy updates" if config.dataset.data_dir else "real steps")
        axes.set_xlim(left=0, right=1.03 * max(end, 1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
        if axes.has_data():
            axes.legend(fontsize=9)
        else:
            axes.set_visible(False)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=110)


def draw_losses(run: Path, path: Path) -> Path:
    """A panel for each model that has trained. A term is drawn from where it starts."""
    rows = read_metrics(run)
    terms = {
        "autoencoder": ("l1", "perceptual"),
        "world_model": ("flow",),
        "discriminator": ("loss",),
        "generator": ("flow", "early_flow", "repa"),
    }
    tasks = [task for task in terms if rows[task]]
    figure = Figure(figsize=(4.5 * max(len(tasks), 1), 3.6), layout="constrained")
    for index, task in enumerate(tasks):
        axes = figure.add_subplot(
            1, len(tasks), index + 1, title=task.replace("_", " "), xlabel="updates", ylabel="loss", yscale="log"
        )
        for term in [term for term in terms[task] if term in rows[task][0]] or ["loss"]:
            if started := [row for row in rows[task] if row[term]]:
                axes.plot([row["step"] for row in started], [row[term] for row in started], ".-", label=term)
                axes.legend(fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2, which="both")
    with atomic(path) as partial:
        figure.savefig(partial, dpi=110)
    return path
