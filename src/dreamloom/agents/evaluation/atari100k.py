"""The Atari 100k games, and aggregates of human-normalised scores."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dreamloom.config.schema import Config, EnvConfig, EvalConfig
from dreamloom.envs.atari import game_name

# The published scores of random play, a human and DIAMOND (the mean of its five seeds).
PUBLISHED = {
    "Alien": (227.8, 7127.7, 744.1),
    "Amidar": (5.8, 1719.5, 225.8),
    "Assault": (222.4, 742.0, 1526.4),
    "Asterix": (210.0, 8503.3, 3698.5),
    "BankHeist": (14.2, 753.1, 19.7),
    "BattleZone": (2360.0, 37187.5, 4702.0),
    "Boxing": (0.1, 12.1, 86.9),
    "Breakout": (1.7, 30.5, 132.5),
    "ChopperCommand": (811.0, 7387.8, 1369.8),
    "CrazyClimber": (10780.5, 35829.4, 99167.8),
    "DemonAttack": (152.1, 1971.0, 288.1),
    "Freeway": (0.0, 29.6, 33.3),
    "Frostbite": (65.2, 4334.7, 274.1),
    "Gopher": (257.6, 2412.5, 5897.9),
    "Hero": (1027.0, 30826.4, 5621.8),
    "Jamesbond": (29.0, 302.8, 427.4),
    "Kangaroo": (52.0, 3035.0, 5382.2),
    "Krull": (1598.0, 2665.5, 8610.1),
    "KungFuMaster": (258.5, 22736.3, 18713.6),
    "MsPacman": (307.3, 6951.6, 1958.2),
    "Pong": (-20.7, 14.6, 20.4),
    "PrivateEye": (24.9, 69571.3, 114.3),
    "Qbert": (163.9, 13455.0, 4499.3),
    "RoadRunner": (11.5, 7845.0, 20673.2),
    "Seaquest": (68.4, 42054.7, 551.2),
    "UpNDown": (533.4, 11693.2, 3856.3),
}
REFERENCE = {game: scores[:2] for game, scores in PUBLISHED.items()}
RESAMPLES = 5000
STEPS, FRAME_SKIP, EPISODES = 100_000, 4, 100


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # 95%


def human_score(env: EnvConfig) -> float | None:
    """Return the published human score, if `env` is one of the games under the benchmark's protocol."""
    by_name = {game.lower(): human for game, (_, human) in REFERENCE.items()}
    return by_name.get(game_name(env.id).lower()) if env.atari_protocol else None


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
    lines = ["| Game | Score | By seed | Random | Human | Normalised | Minutes | DIAMOND |", "|---" * 8 + "|"]
    for game, by_seed in scores.items():
        mean = statistics.fmean(by_seed.values())
        cells = [game, _score(mean), ", ".join(f"{seed}: {_score(score)}" for seed, score in by_seed.items())]
        cells += [*map(str, REFERENCE[game]), f"{normalised(game, mean):.2f}", f"{max(minutes[game]):.1f}"]
        lines.append(f"| {' | '.join(cells)} | {PUBLISHED[game][2]} |")
    lines += ["", f"| Normalised, {len(scores)} of {len(PUBLISHED)} games | Value | 95% interval | DIAMOND |"]
    lines.append("|---" * 4 + "|")
    peer = summarise({game: PUBLISHED[game][2:] for game in scores})
    del peer["interquartile_mean"]  # It needs the score of each seed.
    for name, (value, interval) in summarise({game: list(each.values()) for game, each in scores.items()}).items():
        shown = "{:.2f} to {:.2f}".format(*interval) if interval else "needs two seeds of each game"
        published = f"{peer[name].value:.2f}" if name in peer else ""
        lines.append(f"| {name.replace('_', ' ').capitalize()} | {value:.2f} | {shown} | {published} |")
    return "\n".join(lines)


def _score(value: float) -> str:
    """Format with one decimal, as the published scores are, or with two significant digits below 1."""
    return f"{value:.2g}" if 0 < abs(value) < 1 else f"{value:.1f}"


def _summaries(games: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Compute the aggregates for each resample. Each game's array is [resamples, seeds]."""
    means, runs = np.stack([each.mean(1) for each in games], 1), np.sort(np.concatenate(games, 1), 1)
    cut = runs.shape[1] // 4
    middle = runs[:, cut : runs.shape[1] - cut]
    return {"mean": means.mean(1), "median": np.median(means, 1), "interquartile_mean": middle.mean(1)}
