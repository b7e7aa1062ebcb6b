"""The Atari 100k benchmark: one config on several games, with aggregates of human-normalised scores."""

import functools
import logging
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import trim_mean

from dreamloom.cli.benchmarks import suite
from dreamloom.cli.benchmarks.suite import Entry, markdown_table
from dreamloom.config.resolve import ConfigLayers, read_request
from dreamloom.config.schema import Config, EvalConfig
from dreamloom.core.errors import UserError
from dreamloom.envs.atari import PUBLISHED, game_name
from dreamloom.training.migrations import upgrade_config

logger = logging.getLogger(__name__)

RESAMPLES = 5000
STEPS, FRAME_SKIP, EPISODES = 100_000, 4, 100
TRAITS = ("with_cameras", "with_atari", "with_rewards")
OFF_PROTOCOL = "Off the Atari 100k protocol: %s."


def run_suite(
    recipe: str, overrides: Sequence[str], games: str | None, seeds: str, out: Path, jobs: int, smoke: bool
) -> str:
    """Run `dreamloom atari100k`, and return the table of scores."""
    layer, known = suite.read_overrides(overrides, "--games", "Boxing,Pong"), {game: [game] for game in PUBLISHED}
    names = known if games is None else suite.read_tasks(games, known, "--games", game_name)
    config = suite.resolve_run(ConfigLayers(upgrade_config(read_request(recipe)), layer, smoke, traits=TRAITS))
    if not config.env.atari_protocol or config.dataset.is_set or config.eval.kind in ("static", "none"):
        raise UserError("The benchmark needs a recipe that plays under env.atari_protocol, such as atari-full.")
    if off_protocol := departures(config):
        logger.warning(OFF_PROTOCOL, "; ".join(off_protocol))
    arguments = {game: [recipe, *overrides, f"env.id={game}", *["--smoke"] * smoke] for game in names}
    summarise = functools.partial(report, config)
    cores, together = torch.get_num_threads(), suite.shares_card(config)
    return suite.run_benchmark(arguments, {"": config}, summarise, seeds, out, jobs, cores, together=together)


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
    random, human, _ = PUBLISHED[game]
    return (score - random) / (human - random)


def aggregate(scores: Mapping[str, Sequence[float]]) -> dict[str, dict[str, Any]]:
    """Aggregate each game's scores by seed: the mean and median over games, and the interquartile mean over runs.

    Each has a `value` and a 95% `interval`, from a stratified bootstrap (Agarwal et al., 2021) that needs two seeds.
    """

    def compute(games: list[np.ndarray]) -> np.ndarray:  # each [..., seeds] -> [3, ...]
        means = np.stack([runs.mean(-1) for runs in games])
        return np.stack([means.mean(0), np.median(means, 0), trim_mean(np.concatenate(games, -1), 0.25, -1)])

    games = [np.array([normalised(game, score) for score in scores[game]]) for game in sorted(scores)]
    random, intervals = np.random.default_rng(0), [None] * 3
    if min(map(len, games)) > 1:
        resampled = compute([random.choice(runs, (RESAMPLES, len(runs))) for runs in games])
        intervals = np.percentile(resampled, (2.5, 97.5), 1).T.tolist()
    rows = zip(("mean", "median", "interquartile_mean"), compute(games).tolist(), intervals, strict=True)
    return {name: {"value": value, "interval": interval} for name, value, interval in rows}


def report(config: Config, entries: Sequence[Entry]) -> tuple[dict[str, Any], str]:
    """Return the results, and Markdown tables of the games and of the aggregates."""
    runs: list[dict[str, Any]] = [entry.read_result("minutes") | {"game": entry.task} for entry in entries]
    off_protocol = departures(config)
    if cut := {run["game"] for run in runs if run.get("episodes", config.eval.episodes) < config.eval.episodes}:
        off_protocol.append(f"eval.max_seconds cut the evaluation short in {', '.join(sorted(cut))}")
    games = {entry.task: [run for run in runs if run["game"] == entry.task] for entry in entries}
    ours = aggregate({game: [run["score"] for run in own] for game, own in games.items()})
    peer = aggregate({game: PUBLISHED[game][2:] for game in games})
    aggregates = [
        {
            f"Normalised, {len(games)} of {len(PUBLISHED)} games": name.replace("_", " ").capitalize(),
            "Value": f"{each['value']:.2f}",
            "95% interval": " to ".join(f"{end:.2f}" for end in each["interval"] or ())
            or "needs two seeds of each game",
            "DIAMOND": "" if name == "interquartile_mean" else f"{peer[name]['value']:.2f}",  # That needs its seeds.
        }
        for name, each in ours.items()
    ]
    parts = [markdown_table([_cells(game, own) for game, own in games.items()]), markdown_table(aggregates)]
    parts += [OFF_PROTOCOL % "; ".join(off_protocol)] if off_protocol else []
    return {"runs": runs, "off_protocol": off_protocol} | ours, "\n\n".join(parts)


def _cells(game: str, runs: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    mean, (random, human, diamond) = statistics.fmean(run["score"] for run in runs), PUBLISHED[game]
    return {
        "Game": game,
        "Score": _score(mean),
        "By seed": ", ".join(f"{run['seed']}: {_score(run['score'])}" for run in runs),
        "Random": str(random),
        "Human": str(human),
        "Normalised": f"{normalised(game, mean):.2f}",
        "Minutes": f"{max(run['minutes'] for run in runs):.1f}",
        "DIAMOND": str(diamond),
    }


def _score(value: float) -> str:
    """Format with one decimal, as the published scores are, or with two significant digits below 1."""
    return f"{value:.2g}" if 0 < abs(value) < 1 else f"{value:.1f}"
