"""A trained run, opened from its folder."""

import copy
import dataclasses
import functools
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from dreamloom.core.config import Overrides, apply_layer, changed_keys, parse_overrides, read_layer, update_config
from dreamloom.core.devices import choose_device
from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.core.schema import Config
from dreamloom.core.seeds import seeded
from dreamloom.core.spec import Spec
from dreamloom.envs.single import FROM_PYTHON, Factory
from dreamloom.envs.spaces import Spaces
from dreamloom.evaluation.speed import measure_imagination
from dreamloom.imagination.env import ImaginedEnv
from dreamloom.imagination.gym_env import LearnedEnv
from dreamloom.policy.rollout import PolicyActor, act, burn_in
from dreamloom.recipes.controller import Controller, as_batch
from dreamloom.recipes.models import Models, build_models, load_weights
from dreamloom.recipes.resolve import checked, matches
from dreamloom.recipes.scoring import Scorer, World
from dreamloom.recipes.simulator import Simulator
from dreamloom.recipes.trust import require_trust
from dreamloom.report.curve import draw_curve
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.learner import micro_batch_size

SETTABLE_ON_LOAD = ("eval.*", "sampler.*", "planner.*", "env.*", "training.device", "training.compile")


class Run:
    """The EMA weights of a run's newest whole checkpoint. Made by `dreamloom.load` and `dreamloom.train`.

    `autoencoder` and `world_model` are None where a model-free run has none.
    """

    def __init__(self, path: Path, config: Config, factory: Factory | None = None) -> None:
        self.path, self.config = path, config
        state = Checkpoints(path / "checkpoints").newest()
        if state is None:
            raise UserError(f"The run in {path} has no checkpoint yet. Train it first.")
        self._world = World(path, config, Spec.from_json(state["spec"]), choose_device(config.training.device), factory)
        self._progress = {"env_steps": state["env_steps"], "train_seconds": state["seconds"]}
        self._models = self._load_models(state, "ema")
        self._raw_models = self._load_models(state, "model") if config.eval.eval_model else None
        self.autoencoder = self._models.autoencoder
        self.world_model = self._models.world_model
        self.policy = self._models.policy

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def evaluate(self) -> dict[str, Any]:
        """Scores in the real environment beside their baselines, as `dreamloom eval --json` prints them."""
        scores = self._evaluate(Scorer(self._world, self._models))
        if self.config.eval.eval_dir:
            self._write_scores(scores)
        return scores

    def make_env(self, render_mode: str | None = None, max_episode_steps: int | None = None) -> gym.Env:
        """The learned simulator, with the original spaces. Episodes begin where stored ones did.

        They are cut at the original's time limit, or without one at the length of the longest stored episode.
        """
        env = LearnedEnv(self._simulator.vector_env(1, render_mode, max_episode_steps))
        # With a spec, Gymnasium's tools can make the environment again.
        env.spec = gym.envs.registration.EnvSpec(
            "dreamloom/Learned-v0", lambda **kwargs: self.make_env(kwargs.get("render_mode"), max_episode_steps)
        )
        return env

    def make_vector_env(
        self, n: int, render_mode: str | None = None, max_episode_steps: int | None = None
    ) -> gym.vector.VectorEnv:
        """`n` copies of the learned simulator, which advance in one pass of the model."""
        return self._simulator.vector_env(n, render_mode, max_episode_steps)

    def score(self, policy: Callable[[Any], Any], episodes: int = 16, seed: int = 0) -> dict[str, Any]:
        """Play a function from observation to action in the learned simulator.

        If the function has a `reset` method, that is called before each episode.
        """
        if episodes < 1:
            raise UserError(f"episodes must be at least 1, but is {episodes}.")
        env, returns = self.make_env(), []
        for episode in range(episodes):
            getattr(policy, "reset", lambda: None)()
            observation, total, done = env.reset(seed=seed + episode)[0], 0.0, False
            while not done:
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total, done = total + float(reward), terminated or truncated
            returns.append(total)
        summary = {"return_mean": statistics.fmean(returns), "return_std": statistics.pstdev(returns)}
        return summary | {"episodes": episodes, "returns": returns}

    def make_policy(self, deterministic: bool | None = None, seed: int | None = None) -> Controller:
        """The trained policy as a function from observation to action. Call its `reset()` at each episode's start."""
        actor = PolicyActor(self.policy, self.config.eval.deterministic if deterministic is None else deterministic)
        return Controller(actor, self._spaces, self._models.see, self._world.device, seed)

    def make_planner(self, goal: Any = None, seed: int | None = None) -> Controller:
        """Like `make_policy`, but it searches the world model: for reward, or toward a `goal` observation."""
        actor = self._world.planner(self._models)
        if goal is not None and self.autoencoder is not None:
            actor.goal = self.autoencoder.encode(as_batch(goal, self._spaces, self._world.device))
        return Controller(actor, self._spaces, self._models.see, self._world.device, seed)

    def bench(self) -> dict[str, Any]:
        """The speed of imagination at the training batch, as `dreamloom bench --json` prints it."""
        batch, horizon = micro_batch_size(update_config(self.config, "policy")), self.config.agent.horizon
        predict = self._simulator.world_model.predict
        with seeded(0), torch.no_grad():
            contexts = itertools.cycle([self._simulator.contexts(batch) for _ in range(4)])
            compiled = torch.compile(predict) if self.config.training.compile else predict
            env = self._models.visible(ImaginedEnv(compiled, self._world.spec.action, lambda: next(contexts), horizon))

            def imagine() -> None:
                carry = burn_in(self.policy, env.reset())
                for _ in range(horizon):
                    _, carry = act(self.policy, env, carry)

            return measure_imagination(imagine, batch * horizon, self._world.device) | {"batch_size": batch}

    @functools.cached_property
    def _spaces(self) -> Spaces:
        return Spaces.from_spec(self._world.spec)

    @functools.cached_property
    def _simulator(self) -> Simulator:
        return Simulator(self._world, self._models)

    def _conclude(self) -> tuple[dict[str, Any], list[Path]]:
        """Write the scores, the curve and the pictures that end a training."""
        scorer, media = Scorer(self._world, self._models), self.path / "media"
        scores = self._evaluate(scorer)
        draw_curve(self.path, media / "learning_curve.png", self.config, scores)
        return scores, [media / "learning_curve.png", *scorer.write_media(media), self._write_scores(scores)]

    def _evaluate(self, scorer: Scorer) -> dict[str, Any]:
        scores = scorer.evaluate() | self._progress
        if self._raw_models:
            scores["without_ema"] = Scorer(self._world, self._raw_models).evaluate()
        return scores

    def _write_scores(self, scores: dict[str, Any]) -> Path:
        path = Path(self.config.eval.eval_dir or self.path / "eval") / "scores.json"
        write_text(path, json.dumps(scores, indent=2) + "\n")
        return path

    def _load_models(self, state: dict[str, Any], weights: str) -> Models:
        with seeded(0):  # Building draws initial weights, which should not move the caller's generators.
            models = build_models(copy.deepcopy(self.config), self._world.spec)
        for name, module in models.named().items():
            load_weights(module, state.get(name, {}).get(weights, {}), f"The checkpoint of {self.path}")
            module.to(self._world.device).eval().requires_grad_(False)
        return models


def read_config(path: Path, trust_code: bool) -> Config:
    """A stored config. Its `${...}` are text, since a run may come from anyone."""
    config = checked(read_layer(path / "config.yaml"))
    require_trust(config, path, trust_code)
    return config


def load(run: str | Path, overrides: Overrides = None, *, env: Factory | None = None, trust_code: bool = False) -> Run:
    """Open a run folder. `overrides` may set how it is evaluated and sampled, and the device.

    `env` is a function that makes the real environment to evaluate in, in place of `env.id`. A run that names code
    outside dreamloom opens only if you trained it on this machine or pass `trust_code=True`.
    """
    path = Path(run).expanduser()
    if not (path / "config.yaml").is_file():
        reason = "it has no config.yaml" if path.is_dir() else "there is no such folder"
        raise UserError(f"{path} is not a run: {reason}. Give the folder that 'dreamloom train' wrote.")
    stored = read_config(path, trust_code)
    # These belong to the machine that trained the run.
    stored.training.device, stored.eval.eval_dir = "cpu" if stored.training.device == "cpu" else "auto", None
    if env is not None:
        stored.env.id = FROM_PYTHON
    config = checked(apply_layer(dataclasses.asdict(stored), parse_overrides(overrides)))
    if fixed := [key for key in changed_keys(stored, config) if not matches(key, SETTABLE_ON_LOAD)]:
        raise UserError(f"A trained run cannot change {', '.join(fixed)}. It takes {', '.join(SETTABLE_ON_LOAD)}.")
    return Run(path, config, env)
