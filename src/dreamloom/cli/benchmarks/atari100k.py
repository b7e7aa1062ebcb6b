"""Training one config on several Atari games and seeds."""

import logging
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from dreamloom.agents.evaluation.atari100k import REFERENCE, departures, summarise, table
from dreamloom.cli.benchmarks import suite
from dreamloom.cli.benchmarks.suite import Entry
from dreamloom.config.resolve import read_request, resolve
from dreamloom.core.errors import UserError, suggest
from dreamloom.envs.atari import game_name
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.folders import writing

logger = logging.getLogger(__name__)


def run_suite(
    recipe: str, overrides: Sequence[str], games: str | None, seeds: str, out: Path, jobs: int, smoke: bool
) -> str:
    """Train the runs that are not finished, and return the table of scores."""
    layer = suite.read_overrides(overrides, "--games", "Boxing,Pong")
    entries = [Entry(game, seed, out) for seed in suite.read_seeds(seeds) for game in _games(games)]
    config = resolve(read_request(recipe), layer, smoke)
    if not config.env.atari_protocol or config.dataset.is_set or config.eval.kind == "static":
        raise UserError("The benchmark needs a recipe that plays under env.atari_protocol, such as atari-full.")
    if off_protocol := departures(config):
        logger.warning("%s", _mark(off_protocol))
    with writing(out, suite.benchmark_output("settings.yaml")):
        suite.fix_configs({out: config})
        command = [sys.executable, "-m", "dreamloom", "train", recipe, *overrides, *["--smoke"] * smoke]
        commands = {
            entry: [*command, f"env.id={entry.task}", f"training.global_seed={entry.seed}", f"--out={entry.path}"]
            for entry in entries
            if not entry.finished
        }
        threads = max(torch.get_num_threads() // max(min(jobs, len(commands)), 1), 1)
        suite.run_processes(commands, jobs, {"OMP_NUM_THREADS": str(threads)}, lambda each: _record(each, threads))
        return _conclude(entries, out, off_protocol, config.eval.episodes)


def _games(text: str | None) -> list[str]:
    known = {game.lower(): game for game in REFERENCE}
    names = suite.read_list(text, "--games") if text is not None else list(REFERENCE)
    if unknown := [name for name in names if game_name(name).lower() not in known]:
        advice = suggest(unknown[0], REFERENCE) or f" They are: {', '.join(REFERENCE)}."
        raise UserError(f"'{unknown[0]}' is not one of the benchmark's games.{advice}")
    return list(dict.fromkeys(known[game_name(name).lower()] for name in names))


def _record(entry: Entry, threads: int) -> None:
    """Write a run's result. Its minutes count training over all resumes, and the evaluation after it."""
    scores = entry.read_scores()
    saved = max(path.stat().st_mtime for path in Checkpoints(entry.path / "checkpoints").paths())
    minutes = (scores["train_seconds"] + time.time() - saved) / 60
    result = {"game": entry.task, "seed": entry.seed, "score": scores["return_mean"], "minutes": minutes}
    counts = {"env_steps": scores["env_steps"], "episodes": scores["episodes"], "threads": threads}
    entry.write_result(result | counts)


def _mark(off_protocol: Sequence[str]) -> str:
    return f"Off the Atari 100k protocol: {'; '.join(off_protocol)}."


def _conclude(entries: Sequence[Entry], out: Path, off_protocol: list[str], episodes: int) -> str:
    suite.require_finished(entries)
    scores: dict[str, dict[int, float]] = defaultdict(dict)
    minutes, results = defaultdict(list), [entry.read_result("minutes") for entry in entries]
    for entry, result in zip(entries, results, strict=True):
        scores[entry.task][entry.seed] = result["score"]
        minutes[entry.task].append(result["minutes"])
    cut = {
        entry.task
        for entry, result in zip(entries, results, strict=True)
        if result.get("episodes", episodes) < episodes
    }
    if cut:
        off_protocol = [*off_protocol, f"eval.max_seconds cut the evaluation short in {', '.join(sorted(cut))}"]
    summary = summarise({game: list(by_seed.values()) for game, by_seed in scores.items()})
    found = {"runs": results, "off_protocol": off_protocol} | {name: each._asdict() for name, each in summary.items()}
    text = table(scores, minutes) + (f"\n\n{_mark(off_protocol)}" if off_protocol else "")
    suite.write_results(out, found, text)
    return text
