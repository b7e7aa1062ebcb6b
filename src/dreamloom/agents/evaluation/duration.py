"""Estimating how long an agent's evaluation will take, for the display of the time left."""

import math

import numpy as np
import torch

from dreamloom.agents.evaluation.episodes import PARALLEL_EPISODES
from dreamloom.agents.evaluation.evaluator import CLIP_STEPS, CLIPS, Evaluator
from dreamloom.agents.evaluation.prediction import PredictionBenchmark
from dreamloom.core.seeds import seeded
from dreamloom.data.replay import ReplayBuffer, spread
from dreamloom.data.store import EpisodeStore
from dreamloom.report.progress import TRIAL_SHARE, seconds_of

TRIAL_STEPS = 4


@torch.no_grad()
def estimate_seconds(evaluator: Evaluator, store: EpisodeStore, step_seconds: float | None) -> float:
    """Time a small trial on the training episodes in `store`, and scale it to the whole evaluation.

    No environment is opened, since training may hold the only one. A step of it is taken to last `step_seconds`.
    """
    agent, settings, seconds = evaluator.agent, evaluator.settings, 0.0
    replay = evaluator.ctx.make_replay(store, agent)
    with seeded(0):
        if agent.policy is not None and evaluator.ctx.config.env.id and settings.kind != "static":
            seconds += _playing_seconds(evaluator, replay, step_seconds or 0.0)
        if (agent.autoencoder is not None or agent.world_model is not None) and settings.kind != "dynamic":
            windows = math.ceil(settings.windows / TRIAL_SHARE)
            horizons = settings.horizon, windows, settings.long_horizon
            benchmark = PredictionBenchmark(lambda: replay, agent, *horizons, evaluator._measures())
            # A window is predicted twice, with its own actions and with others. A clip is predicted once.
            drawn = CLIPS * CLIP_STEPS / (2 * settings.horizon + (settings.long_horizon or 0) / 2)
            seconds += seconds_of(benchmark.run) * (settings.windows + drawn) / windows
    return seconds


def _playing_seconds(evaluator: Evaluator, replay: ReplayBuffer, step_seconds: float) -> float:
    agent, settings, copies = evaluator.agent, evaluator.settings, min(evaluator.settings.episodes, PARALLEL_EPISODES)
    observation = replay.observations(np.resize(spread(replay.transition_rows, copies), copies))
    state = agent.initial_state(copies)
    acting = min(seconds_of(lambda: agent.act(observation, state)[0].cpu()) for _ in range(TRIAL_STEPS)) / copies
    length = min(replay.episode_step.max(), settings.max_episode_steps)
    others = (settings.random_episodes or settings.episodes) + min(settings.noop_episodes, settings.episodes)
    parts = settings.episodes * (acting + step_seconds), others * step_seconds
    return sum(min(length * each, settings.max_seconds or math.inf) for each in parts)
