"""The Atari 100k benchmark: one config on several games, with aggregates of human-normalised scores."""

import logging
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dreamloom.agents.evaluation.atari100k import PUBLISHED, REFERENCE
from dreamloom.cli.benchmarks import suite
from dreamloom.cli.benchmarks.suite import Benchmark, Entry, markdown_table
from dreamloom.config.resolve import read_request, resolve
from dreamloom.config.schema import Config, EvalConfig
from dreamloom.core.errors import UserError
from dreamloom.envs.atari import game_name
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.migrations import upgrade_config

logger = logging.getLogger(__name__)

RESAMPLES = 5000
STEPS, FRAME_SKIP, EPISODES = 100_000, 4, 100
OFF_PROTOCOL = "Off the Atari 100k protocol: %s."


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # 95%


def run_suite(
    recipe: str, overrides: Sequence[str], games: str | None, seeds: str, out: Path, jobs: int, smoke: bool
) -> str:
    """Run `dreamloom atari100k`, and return the table of scores."""
    layer, numbers = suite.read_overrides(overrides, "--games", "Boxing,Pong"), suite.read_seeds(seeds)
    names = list(REFERENCE if games is None else map(game_name, suite.read_list(games, "--games")))
    names = suite.read_tasks(names, {game: [game] for game in REFERENCE}, "games")
    config = resolve(upgrade_config(read_request(recipe)), layer, smoke)
    if not config.env.atari_protocol or config.dataset.is_set or config.eval.kind == "static":
        raise UserError("The benchmark needs a recipe that plays under env.atari_protocol, such as atari-full.")
    if off_protocol := departures(config):
        logger.warning(OFF_PROTOCOL, "; ".join(off_protocol))
    waiting = sum(not Entry(game, seed, out).finished for game in names for seed in numbers)
    threads = max(torch.get_num_threads() // max(min(jobs, waiting), 1), 1)
    benchmark = Benchmark(
        arguments={game: [recipe, *overrides, f"env.id={game}", *["--smoke"] * smoke] for game in names},
        configs={"": config},
        variables={"OMP_NUM_THREADS": str(threads)},
        result=lambda entry, scores: _result(entry, scores) | {"threads": threads},
        summarise=lambda entries: _report(entries, config),
    )
    return suite.run_benchmark(benchmark, numbers, out, jobs)


def departures(config: Config) -> list[str]:
    """Name the settings that make scores incomparable with published ones."""
    fixed = {
        "env.steps": (config.env.steps, STEPS),
        "env.action_repeat": (config.env.action_repeat, FRAME_SKIP),
        "eval.max_episode_steps": (config.eval.max_episode_steps, EvalConfig.max_episode_steps),
        "eval.episodes": (min(config.eval.episodes, EPISODES), EPISODES),
    }
    found = [f"{key} is {value:,}, not {wanted:,}" for key, (value, wanted) in fixed.items() if value != wanted]
    trained = [name for name in ("stage_1", "stage_2", "policy") if getattr(config, name).ckpt]
    return found + [f"{name}.ckpt brings in earlier training" for name in trained]


def normalised(game: str, score: float) -> float:
    random, human = REFERENCE[game]
    return (score - random) / (human - random)


def summarise(scores: Mapping[str, Sequence[float]]) -> dict[str, Estimate]:
    """Aggregate each game's scores by seed: the mean and median over games, and the interquartile mean over runs.

    Intervals come from a stratified bootstrap over seeds (Agarwal et al., 2021), so every game needs two seeds.
    """
    games, resampled = [np.array([normalised(game, score) for score in scores[game]]) for game in sorted(scores)], None
    estimates = _summaries([runs[None] for runs in games])
    if min(map(len, games)) > 1:
        random = np.random.default_rng(0)
        resampled = _summaries([random.choice(runs, (RESAMPLES, len(runs))) for runs in games])
    return {
        name: Estimate(value.item(), tuple(np.percentile(resampled[name], (2.5, 97.5)).tolist()) if resampled else None)
        for name, value in estimates.items()
    }


def table(scores: Mapping[str, Mapping[int, float]], minutes: Mapping[str, Sequence[float]]) -> str:
    """Format the scores and their aggregates as Markdown tables."""
    games = [
        {
            "Game": game,
            "Score": _score(mean := statistics.fmean(by_seed.values())),
            "By seed": ", ".join(f"{seed}: {_score(score)}" for seed, score in by_seed.items()),
            "Random": str(REFERENCE[game][0]),
            "Human": str(REFERENCE[game][1]),
            "Normalised": f"{normalised(game, mean):.2f}",
            "Minutes": f"{max(minutes[game]):.1f}",
            "DIAMOND": str(PUBLISHED[game][2]),
        }
        for game, by_seed in scores.items()
    ]
    peer = summarise({game: PUBLISHED[game][2:] for game in scores})
    aggregates = [
        {
            f"Normalised, {len(scores)} of {len(PUBLISHED)} games": name.replace("_", " ").capitalize(),
            "Value": f"{value:.2f}",
            "95% interval": "{:.2f} to {:.2f}".format(*interval) if interval else "needs two seeds of each game",
            "DIAMOND": "" if name == "interquartile_mean" else f"{peer[name].value:.2f}",  # That needs its seeds.
        }
        for name, (value, interval) in summarise({game: list(each.values()) for game, each in scores.items()}).items()
    ]
    return f"{markdown_table(games)}\n\n{markdown_table(aggregates)}"


def _result(entry: Entry, scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's result. Its minutes count training over all resumes, and the evaluation after it."""
    saved = max(path.stat().st_mtime for path in Checkpoints(entry.path / "checkpoints").paths())
    minutes = (scores["train_seconds"] + time.time() - saved) / 60
    return {"game": entry.task, "minutes": minutes, "episodes": scores["episodes"]}


def _report(entries: Sequence[Entry], config: Config) -> tuple[dict[str, Any], str]:
    scores: dict[str, dict[int, float]] = {}
    minutes: dict[str, list[float]] = {}
    runs, off_protocol, cut = [entry.read_result("minutes") for entry in entries], departures(config), set()
    for entry, run in zip(entries, runs, strict=True):
        scores.setdefault(entry.task, {})[entry.seed] = run["score"]
        minutes.setdefault(entry.task, []).append(run["minutes"])
        if run.get("episodes", config.eval.episodes) < config.eval.episodes:
            cut.add(entry.task)
    if cut:
        off_protocol.append(f"eval.max_seconds cut the evaluation short in {', '.join(sorted(cut))}")
    summary = summarise({game: list(by_seed.values()) for game, by_seed in scores.items()})
    results = {"runs": runs, "off_protocol": off_protocol} | {name: each._asdict() for name, each in summary.items()}
    return results, table(scores, minutes) + ("\n\n" + OFF_PROTOCOL % "; ".join(off_protocol) if off_protocol else "")


def _score(value: float) -> str:
    """Format with one decimal, as the published scores are, or with two significant digits below 1."""
    return f"{value:.2g}" if 0 < abs(value) < 1 else f"{value:.1f}"


def _summaries(games: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Compute the aggregates for each resample. Each game's array is [resamples, seeds]."""
    means, runs = np.stack([each.mean(1) for each in games], 1), np.sort(np.concatenate(games, 1), 1)
    cut = runs.shape[1] // 4
    middle = runs[:, cut : runs.shape[1] - cut]
    return {"mean": means.mean(1), "median": np.median(means, 1), "interquartile_mean": middle.mean(1)}
