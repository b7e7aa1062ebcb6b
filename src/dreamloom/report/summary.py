"""A run's config, scores, metrics and transcripts, read without importing any code that the config names."""

import contextlib
import functools
import json
import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym

from dreamloom.config.catalog import product_of
from dreamloom.config.checks import checked
from dreamloom.config.layers import as_layer, flatten
from dreamloom.config.schema import Config, EnvConfig
from dreamloom.config.sharing import left_out, shareable
from dreamloom.core.errors import UserError
from dreamloom.data.store import EpisodeStore
from dreamloom.envs import atari
from dreamloom.report.charts import DAMAGED, Rows, horizon_charts, logged, read_metrics
from dreamloom.report.results import Result, results_of
from dreamloom.report.scores import describe_scores
from dreamloom.training.logs import METRICS
from dreamloom.training.migrations import read_stored_config

logger = logging.getLogger(__name__)

TRANSCRIPTS = "transcripts.jsonl"
SHOWN = 8
SIMULATORS = (  # packages
    *("dreamloom", "gymnasium", "gymnasium_robotics", "ale_py", "minigrid", "miniworld", "highway_env", "panda_gym"),
    *("gym_pusht", "gym_aloha", "gym_xarm", "metaworld", "popgym", "shimmy", "vizdoom"),
)
MEDIA = {
    "prediction.mp4": "Held-out episodes beside the model's prediction from the same actions",
    "prediction.png": "Real frames above predicted ones, at a few steps",
    "samples.png": "Samples",
    "reconstructions.png": "Pictures through the autoencoder",
    "traces.png": "Real and predicted values",
}


@dataclass
class Summary:
    path: Path
    config: Config
    scores: dict[str, Any]  # empty until the run has finished
    rows: Rows
    transcripts: list[dict[str, Any]]
    problems: list[str]  # damage to the run's files, which are named without the run's path

    @classmethod
    def read(cls, path: Path, scores: dict[str, Any] | None = None) -> "Summary":
        """Read all that is whole, and log the `problems`. `scores` replace those in the folder."""
        if not (path / "config.yaml").is_file():
            raise UserError(f"{path} is not a run: it has no config.yaml. Give a folder that 'dreamloom train' wrote.")
        config = checked(read_stored_config(path / "config.yaml"))
        scores, problem = read_scores(path) if scores is None else (scores, "")
        rows, (transcripts, broken) = read_metrics(path), _read_transcripts(path)
        problems = list(filter(None, (problem, _log_problem(rows, scores), broken)))
        for each in problems:
            logger.warning("%s: %s", path, each)
        return cls(path, config, scores, rows, transcripts, problems)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The whole config by dotted keys. It may be private, so pages show only `shared_settings`."""
        return dict(flatten(as_layer(self.config)))

    @functools.cached_property
    def shared_settings(self) -> dict[str, Any]:
        return dict(flatten(as_layer(shareable(self.config))))

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def is_language(self) -> bool:
        return product_of(self.config.recipe) == "language"

    @property
    def title(self) -> str:
        """The task's name. A data set has none, since the name of its folder may be private."""
        if self.config.dataset.is_set:
            return {"language": "Problems", "images": "Pictures"}.get(product_of(self.config.recipe), "Recordings")
        names = (self.shared_settings.get(key) for key in ("task.params.name", "env.id", "task.target", "recipe"))
        return str(next(filter(None, names), ""))

    @property
    def results(self) -> list[Result]:
        return results_of(self.scores)

    @functools.cached_property
    def inferred(self) -> list[str]:
        return inferred_labels(self.path) or list(self.scores.get("model_labelled", ()))

    @functools.cached_property
    def data_digest(self) -> str:
        """The digest of the imported files, if there is one. A relative path alone does not identify a data set."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads((self.path / "import.json").read_bytes())["listing"])
        return ""

    def media(self, with_data: bool) -> list[Path]:
        """Return the files of `MEDIA` that exist. Those that show private data need `with_data`."""
        shows_data = with_data or is_public(self.config)
        only_samples = self.scores.get("condition") in ("none", "label")  # Other samples come with captions or frames.
        files = [self.path / "media" / name for name in MEDIA if shows_data or (name == "samples.png" and only_samples)]
        return [file for file in files if _holds(self.path, file)]


def _holds(run: Path, file: Path) -> bool:
    """Return whether `file` resolves to a file inside the run. A symlink could share the user's other files."""
    return file.is_file() and file.resolve().is_relative_to(run.resolve())


def inferred_labels(run: Path) -> list[str]:
    """Return which of "action" and "reward" `data label` inferred in some training episode."""
    with contextlib.suppress(UserError, NotADirectoryError):  # An export has no store, nor has a YAML file.
        episodes = EpisodeStore(run / "episodes").all_metadata()
        return sorted({name for metadata in episodes for name in metadata.get("model_labelled", ())})
    return []


def is_public(config: Config) -> bool:
    """Whether anyone can make what the run saw: it has no data set, and only known simulators and tasks.

    A user's own environment may be a real robot, and text among `env.kwargs` may name a private scene.
    """
    env, private = config.env, [key for key in left_out(shareable(config)) if key.startswith("task.")]
    if (
        config.dataset.is_set
        or config.dataset.demonstrations
        or private
        or not (config.task.target or "none").isidentifier()
    ):
        return False
    if not all(isinstance(value, int | float) for value in env.kwargs.values()):
        return False
    return is_known_simulator(env) if env.id else bool(config.task.target)


def is_known_simulator(env: EnvConfig) -> bool:
    module, _, name = env.id.rpartition(":")
    if not module and (name.startswith(("dm_control/", "ALE/")) or (env.atari_protocol and atari.find_rom(name))):
        return True
    entries = [spec.entry_point for spec in gym.registry.values() if name in (spec.id, spec.name)]
    sources = [module] if module else [each.__module__ if callable(each) else str(each) for each in entries]
    return bool(sources) and all(re.split(r"[.:]", source)[0] in SIMULATORS for source in sources)


def read_scores(run: Path) -> tuple[dict[str, Any], str]:
    """Return a run's scores, which are empty if they are missing or unreadable, and a message if they are damaged."""
    file = run / "eval" / "scores.json"
    try:
        scores = dict(json.loads(file.read_bytes())) if file.exists() else {}
        describe_scores(scores)  # These two read every key that the report shows.
        horizon_charts(scores)
        float(scores["train_seconds"] if scores else 0)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return {}, "eval/scores.json is damaged. To score the run again, repeat its train command."
    return scores, ""


def _log_problem(rows: Rows, scores: dict[str, Any]) -> str:
    """Return a message if metrics.jsonl is damaged, or out of step with the scores."""
    if damaged := rows.get(DAMAGED):
        return f"{METRICS} has {len(damaged):,} damaged line(s), from line {damaged[0]['step']} on."
    newest = max((seconds for task in rows for seconds in logged(rows, task, "seconds")[1]), default=0)
    if scores and newest > scores["train_seconds"] + 1e-6:
        return "The run has trained on since it was scored, so its scores are those of earlier weights."
    return ""


def _read_transcripts(run: Path) -> tuple[list[dict[str, Any]], str]:
    """Return the first `SHOWN` problems' episodes, with and without memory, and a message if the file is damaged."""
    file, problem = run / "eval" / TRANSCRIPTS, ""
    by_seed: dict[int, dict[str, Any]] = defaultdict(dict)
    for line in file.read_bytes().splitlines() if _holds(run, file) else ():
        try:
            episode = json.loads(line)
            turns = [(turn["user"], _pieces(turn), turn["cut_off"], turn["invalid"]) for turn in episode["turns"]]
            read = {"success": episode["success"], "return": float(episode["return"]), "turns": turns}
            by_seed[episode["seed"]][episode["agent"]] = episode | read
        except (ValueError, KeyError, TypeError, RecursionError):
            problem = f"eval/{TRANSCRIPTS} has damaged lines."
    return [each for each in by_seed.values() if each.keys() >= {"memory", "no_memory"}][:SHOWN], problem


def _pieces(turn: dict[str, Any]) -> list[tuple[str, str]]:
    """Split the reply into (mark, text) pairs. The mark precedes its text and is "woven", "skipped" or ""."""
    marks = [(0, ""), *sorted((offset, kind) for kind in ("woven", "skipped") for offset in turn[kind])]
    ends = [*(offset for offset, _ in marks[1:]), None]
    return [(kind, turn["reply"][start:end]) for (start, kind), end in zip(marks, ends, strict=True)]
