import contextlib
import html
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import dreamloom
from dreamloom.agents.agent import Agent
from dreamloom.agents.evaluation.prediction import PredictionBenchmark
from dreamloom.cli.main import main
from dreamloom.config.layers import flatten
from dreamloom.config.schema import Config, EnvConfig
from dreamloom.core.interfaces import Batch
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.real import RealEnv, make_real_env
from dreamloom.envs.spaces import Spaces
from dreamloom.models.adapters import WindowModel
from dreamloom.training.checkpoints import Checkpoints

CPU = torch.device("cpu")
REAL = Path(os.environ.get("DREAMLOOM_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
needs_real_data = pytest.mark.skipif(not (REAL / "droid").is_dir(), reason="DREAMLOOM_TEST_DATA has no real data")

MODELS = ("autoencoder", "world_model", "policy", "generator", "discriminator", "weaver", "trigger")

# The recipe atari-objects with the models that take any observation.
SPRITES = {
    "stage_1.target": "small",
    "stage_1.training.scheduler": {"type": "linear", "decay_end_epoch": 1, "base_lr": 5e-3, "final_lr": 5e-4},
    "stage_2.target": "mlp",
    "stage_2.params.context_noise": 0.3,
    "stage_2.params.outcome_weight": 0.1,
    "stage_2.training.optimizer": {"type": "adamw", "weight_decay": 0.5},
    "stage_2.training.scheduler.base_lr": 1.8e-3,
    "policy.params.frames": 3,
    "agent.longest_hold": None,
    "agent.warmup_hold": 3,
    "agent.catch_up": 2,
    "agent.clip_rewards": False,
    "agent.entropy_weight": 0.06,
    "transport": {"t_eps": 1.0, "pure_noise_share": 0.5},
    "sampler.num_steps": 1,
    "misc.time_dist_shift_dim": 4096,
    "training.image_size": 64,
    "training.precision": "fp32",
}
TINY = SPRITES | {
    "env.id": "toys:Dot-v0",
    "env.steps": 400,
    "env.num_envs": 2,
    "env.action_repeat": 1,
    "agent.warmup_steps": 200,
    "agent.round_steps": 100,
    "agent.autoencoder_updates": 6,
    "agent.refit_rounds": [1],
    "agent.refit_updates": 3,
    "agent.world_model_updates": 4,
    "agent.policy_updates": 3,
    "agent.horizon": 4,
    "stage_1.training.scheduler.warmup_steps": 1,
    "stage_2.params.width": 32,
    "stage_2.params.head_width": 64,
    "policy.params.width": 32,
    "training.batch_size": 8,
    "training.device": "cpu",
    "eval.episodes": 2,
    "eval.heldout_steps": 30,
    "eval.horizon": 3,
}
BRIEF = {
    "env.steps": 60,
    "agent.warmup_steps": 40,
    "agent.round_steps": 20,
    "eval.heldout_steps": 10,
    "eval.noop_episodes": 1,
}


class Crash(BaseException):
    """Stands for the death of the process."""


def without_models(settings):
    """Drop the keys of the world model, and those of the autoencoder if the policy reads pixels."""
    unused = ("stage_2.params", "stage_2.training", "transport", "sampler", "misc", "planner")
    if settings.get("policy.params.input") == "pixels":
        unused += ("stage_1.params", "stage_1.training", "agent.autoencoder", "agent.refit")
    return {key: value for key, value in settings.items() if not key.startswith(unused)}


def train_tiny(out, overrides=None, recipe="atari-objects", **options):
    settings = TINY | (overrides or {})
    if settings.get("agent.model_free"):
        settings = without_models(settings)
    return dreamloom.train(recipe, settings, out, **{"progress": False} | options)


def train_brief(out, overrides=None):
    """For tests that need a finished run, whatever it has played."""
    return train_tiny(out, BRIEF | (overrides or {}))


SMALL_CONTROL = {
    "env.id": "toys:Slider-v0",
    "env.steps": 1500,
    "agent.round_steps": 500,
    "agent.warmup_steps": 1000,
    "agent.world_model_updates": 100,
    "agent.policy_updates": 50,
    "agent.horizon": 6,
    "agent.gamma": 0.9,
    "stage_2.params.width": 32,
    "stage_2.params.head_width": 64,
    "policy.params.width": 32,
    "policy.training.optimizer.lr": 5e-3,
    "sampler.num_steps": 2,
    "training.batch_size": 64,
    "training.device": "cpu",
    "eval.heldout_steps": 60,
}
ONLINE_KEYS = ("env.steps", "agent.round_steps", "agent.warmup_steps")


def train_control(out, overrides=None, **options):
    offline = "dataset.data_dir" in (overrides or {})
    settings = {key: value for key, value in SMALL_CONTROL.items() if not (offline and key in ONLINE_KEYS)}
    return dreamloom.train("control-imagination", settings | (overrides or {}), out, progress=False, **options)


TINY_JOINT = BRIEF | {
    "env.id": "toys:Slider-v0",
    "agent.world_model_updates": 2,
    "agent.policy_updates": 3,
    "agent.catch_up": 2,
    "agent.horizon": 2,
    "stage_2.params": {"width": 16, "code": 8, "channels": 4, "memory": 3, "memory_size": 2},
    "policy.params": {"width": 16, "actor_width": 16},
    "training.batch_size": 8,
    "training.device": "cpu",
    "eval.episodes": 2,
    "eval.horizon": 3,
}


def train_joint(out, overrides=None, **options):
    return dreamloom.train("control", TINY_JOINT | (overrides or {}), out, progress=False, **options)


TINY_DREAMER = {
    "env.id": "toys:Dot-v0",
    "env.steps": 80,
    "agent.warmup_steps": 40,
    "agent.round_steps": 20,
    "agent.replay_ratio": 6,
    "agent.horizon": 2,
    "stage_2.params": {"size": "1m", "width": 16, "recurrent": 8, "classes": 2, "channels": 4, "length": 6},
    "policy.params.width": 16,
    "training.batch_size": 4,
    "training.device": "cpu",
    "eval.episodes": 1,
    "eval.noop_episodes": 1,
    "eval.heldout_steps": 10,
    "eval.horizon": 2,
}


def train_dreamer(out, overrides=None, **options):
    return dreamloom.train("dreamer", TINY_DREAMER | (overrides or {}), out, progress=False, **options)


def final_scores(run):
    """The scores that training ended with, which saves evaluating again."""
    return json.loads((run.path / "eval" / "scores.json").read_text())


def command(*arguments):
    return [sys.executable, "-m", "dreamloom", *map(str, arguments)]


def cli(*arguments, cwd=".", check=False):
    """Run the command's entry point in this process, since a new one spends seconds on importing torch."""
    stdout, stderr, status = io.StringIO(), io.StringIO(), None
    with (
        mock.patch("sys.argv", ["dreamloom", *map(str, arguments)]),
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    assert not (check and status), stderr.getvalue()
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def real_env(vector_env):
    return RealEnv(vector_env, Spaces(vector_env.single_observation_space, vector_env.single_action_space))


def configured_env(make, copies=2, **settings):
    """The real environment that a run makes from a factory and these `env` keys."""
    return make_real_env(Config(env=EnvConfig(**settings)), copies, make)


def window_model(dynamics):
    """A module, or a bare `predict` function, as a world model that is only ever started from a batch."""
    return WindowModel(
        dynamics if hasattr(dynamics, "predict") else SimpleNamespace(context=2, predict=dynamics), (), 0
    )


def window_state(model, latents, actions):
    return model.start(Batch.context(latents, actions, torch.ones(latents.shape[:2], dtype=torch.bool), {}))


def prediction_scores(store, toy, *settings, **named):
    """`toy` is both the autoencoder and the world model."""
    agent = Agent(store.spec, CPU, {"autoencoder": toy, "world_model": toy})
    replay = ReplayBuffer(store, CPU, encoder=toy.encode)
    return PredictionBenchmark(lambda: replay, agent, *settings, **named).run()


def text_of(page):
    text = re.sub(r"<style>.*</style>|<[^>]*>", " ", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


def last_state(run):
    return Checkpoints(run / "checkpoints").newest()


def stored_episodes(run):
    store = EpisodeStore(run / "episodes")
    return [(store.episode(number), store.end(number)) for number in range(len(store))]


def metrics(run, task):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["task"] == task]


def learned(run):
    """Every tensor of the models, their EMAs and their optimisers."""
    state = last_state(run)
    return dict(flatten({name: state[name] for name in MODELS if name in state}))


def assert_same_run(one, other):
    torch.testing.assert_close(learned(one), learned(other), rtol=0, atol=0)
    np.testing.assert_equal(stored_episodes(one), stored_episodes(other))
    for task in ("episode", "round"):
        assert [row | {"seconds": 0} for row in metrics(one, task)] == [
            row | {"seconds": 0} for row in metrics(other, task)
        ]
