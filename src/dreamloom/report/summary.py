"""A run's config, scores, metrics and transcripts, read without importing any code that the config names."""

import json
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dreamloom.config.layers import flatten
from dreamloom.core.errors import UserError
from dreamloom.report.charts import DAMAGED, Rows, horizon_charts, logged, read_metrics
from dreamloom.report.results import Result, results_of
from dreamloom.report.scores import describe_scores
from dreamloom.training.logs import METRICS
from dreamloom.training.migrations import read_stored_config

logger = logging.getLogger(__name__)

TRANSCRIPTS = "transcripts.jsonl"
SHOWN = 8
EPISODE_KEYS, TURN_KEYS = {"success", "return"}, {"user", "cut_off", "invalid"}


@dataclass
class Summary:
    path: Path
    settings: dict[str, Any]  # the config by dotted keys
    scores: dict[str, Any]  # empty until the run has finished
    rows: Rows
    problems: list[str]  # damage to the run's files

    @classmethod
    def read(cls, path: Path, scores: dict[str, Any] | None = None) -> "Summary":
        """Read all that is whole, and log the `problems`. `scores` replace those in the folder."""
        if not (path / "config.yaml").is_file():
            raise UserError(f"{path} is not a run: it has no config.yaml. Give a folder that 'dreamloom train' wrote.")
        settings = dict(flatten(read_stored_config(path / "config.yaml")))
        scores, problem = read_scores(path) if scores is None else (scores, "")
        rows = read_metrics(path)
        problems = [each for each in (problem, _log_problem(path, rows, scores)) if each]
        for each in problems:
            logger.warning("%s", each)
        return cls(path, settings, scores, rows, problems)

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def is_language(self) -> bool:
        return self.settings.get("recipe") == "memory"

    @property
    def is_offline(self) -> bool:
        return "env_steps" not in self.scores or any(map(self.settings.get, ("dataset.data_dir", "dataset.mix")))

    @property
    def title(self) -> str:
        data = self.settings.get("dataset.data_dir")
        names = (self.settings.get(key) for key in ("task.params.name", "env.id", "task.target"))
        return Path(str(data)).name if data else str(next(filter(None, names), "a mix of data sets"))

    def results(self) -> list[Result]:
        return results_of(self.scores)


def read_scores(run: Path) -> tuple[dict[str, Any], str]:
    """Return a run's scores, which are empty if they are missing or unreadable, and a message if they are damaged."""
    file = run / "eval" / "scores.json"
    try:
        scores = dict(json.loads(file.read_bytes())) if file.exists() else {}
        describe_scores(scores)  # These two read every key that the report shows.
        horizon_charts(scores)
        float(scores["train_seconds"] if scores else 0)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return {}, f"{file} is damaged. To score the run again, repeat its train command."
    return scores, ""


def _log_problem(run: Path, rows: Rows, scores: dict[str, Any]) -> str:
    """Return a message if metrics.jsonl is damaged, or out of step with the scores."""
    if damaged := rows.get(DAMAGED):
        return f"{run / METRICS} has {len(damaged):,} damaged line(s), from line {damaged[0]['step']} on."
    newest = max((seconds for task in rows for seconds in logged(rows, task, "seconds")[1]), default=0)
    if scores and newest > scores["train_seconds"] + 1e-6:
        return f"The run in {run} has trained on since it was scored, so its scores are those of earlier weights."
    return ""


def read_examples(file: Path) -> tuple[list[dict[str, Any]], str]:
    """Return the first `SHOWN` problems, each with and without memory, and a message if the file is damaged.

    They are not sorted, so that they are a fair sample.
    """
    by_seed: dict[int, dict[str, Any]] = defaultdict(dict)
    problem = ""
    with file.open("rb") as lines:
        for line in lines:
            try:
                episode = json.loads(line)
                if episode["seed"] in by_seed or len(by_seed) < SHOWN:
                    turns = [turn | {"pieces": _pieces(turn)} for turn in episode["turns"]]
                    if not (episode.keys() >= EPISODE_KEYS and all(turn.keys() >= TURN_KEYS for turn in turns)):
                        raise KeyError
                    by_seed[episode["seed"]][episode["agent"]] = episode | {"turns": turns}
            except (ValueError, KeyError, TypeError, RecursionError):
                problem = f"{file} has damaged lines."
    pairs = [each for each in by_seed.values() if each.keys() >= {"memory", "no_memory"}]
    return [{"With memory": each["memory"], "Without": each["no_memory"]} for each in pairs], problem


def _pieces(turn: dict[str, Any]) -> list[tuple[str, str]]:
    """Split the reply into (mark, text) pairs. The mark precedes its text and is "woven", "skipped" or ""."""
    marks = [(0, ""), *sorted((offset, kind) for kind in ("woven", "skipped") for offset in turn[kind])]
    ends = [*(offset for offset, _ in marks[1:]), None]
    return [(kind, turn["reply"][start:end]) for (start, kind), end in zip(marks, ends, strict=True)]
