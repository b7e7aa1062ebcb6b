"""A trained run of the recipe `atari`, `control`, `video` or `navigation`."""

import dataclasses
import functools
import logging
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from dreamloom.agents.agent import Agent
from dreamloom.agents.context import RunContext
from dreamloom.agents.controller import Controller, as_batch
from dreamloom.agents.evaluation.evaluator import Evaluator
from dreamloom.agents.evaluation.speed import bench
from dreamloom.agents.gym_env import LearnedEnv
from dreamloom.agents.models import build_agent
from dreamloom.agents.simulator import Simulator
from dreamloom.agents.tensors import Encoding, Rollout, encode, rollout
from dreamloom.config.schema import Config
from dreamloom.config.typed import check_counts
from dreamloom.core.devices import Distributed, choose_device
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import seeded
from dreamloom.core.spec import Spec
from dreamloom.envs.single import Factory
from dreamloom.report.charts import agent_charts, loss_charts, read_metrics
from dreamloom.report.pictures import CLIP_SUFFIXES, Views, check_destination, side_by_side, write_clips
from dreamloom.report.plots import draw_charts
from dreamloom.training.run import StoredRun

logger = logging.getLogger(__name__)


class AgentRun(StoredRun):
    SETTABLE = (
        *StoredRun.SETTABLE,
        "training.precision",
        "planner.*",
        "env.*",
        "features.*",
        "conditioning.text_encoder.model_name",
    )

    def __init__(self, path: Path, config: Config, factory: Factory | None = None) -> None:
        super().__init__(path, config)
        state, device = self.read_checkpoint(), choose_device(config.training.device)
        exported = state if "starts" in state else None
        self.ctx = RunContext(path, self.config, Spec.from_json(state["spec"]), device, factory, exported)
        self._progress = {"env_steps": state["env_steps"], "train_seconds": state["seconds"]}
        self._progress |= {"selected_by": next(iter(state["selected_by"]))} if "selected_by" in state else {}
        self.agent = self._load_agent(state, "ema")
        self._raw_agent = self._load_agent(state, "model") if config.eval.eval_model else None
        self.autoencoder, self.policy = self.agent.autoencoder, self.agent.policy
        self.world_model = self.agent.modules.get("world_model")
        if self.autoencoder is None and self.world_model is not None:
            self.autoencoder = self.agent.world_model.info.autoencoder

    def evaluate(self) -> dict[str, Any]:
        scores = self._evaluate(Evaluator(self.ctx, self.agent))
        if self.config.eval.eval_dir:
            self._write_scores(scores)
        return scores

    def sample(
        self, count: int = 1, *, label: int | str | None = None, text: str | None = None, seed: int = 0
    ) -> np.ndarray:
        return side_by_side(self._views(count, label, text, seed))

    def make_env(self, render_mode: str | None = None, max_episode_steps: int | None = None) -> gym.Env:
        env = LearnedEnv(self.simulator.vector_env(1, render_mode, max_episode_steps))
        # With a spec, Gymnasium's tools can make the environment again.
        env.spec = gym.envs.registration.EnvSpec(
            "dreamloom/Learned-v0", lambda **kwargs: self.make_env(kwargs.get("render_mode"), max_episode_steps)
        )
        return env

    def make_vector_env(
        self, n: int, render_mode: str | None = None, max_episode_steps: int | None = None, *, latents: bool = False
    ) -> gym.vector.VectorEnv:
        return self.simulator.vector_env(n, render_mode, max_episode_steps, latents)

    def encode(self, clips: Any, actions: Any = None, *, text: str | Sequence[str] | None = None) -> Encoding:
        return encode(self.simulator.agent, self.ctx.spaces, clips, actions, text)

    def rollout(self, start: Encoding | Rollout, actions: Any, *, decode: bool = True) -> Rollout:
        return rollout(self.simulator.agent, self.ctx.spaces, start, actions, decode)

    def score(self, policy: Callable[[Any], Any], episodes: int = 16, seed: int = 0) -> dict[str, Any]:
        check_counts(episodes=episodes)
        policy = policy.for_spaces(self.ctx.spaces) if isinstance(policy, Controller) else policy
        copies, returns, uncertainties = self.simulator.vector_env(1, None, None), [], []
        env = LearnedEnv(copies)
        for episode in range(episodes):
            getattr(policy, "reset", lambda: None)()
            (observation, info), total, done = env.reset(seed=seed + episode), 0.0, False
            while not done:
                action = policy(observation, info) if isinstance(policy, Controller) else policy(observation)
                observation, reward, terminated, truncated, info = env.step(action)
                total, done = total + float(reward), terminated or truncated
                if (uncertainty := copies.imagined.uncertainty) is not None:
                    uncertainties.append(uncertainty.item())
            returns.append(total)
        summary = {"return_mean": statistics.fmean(returns), "return_std": statistics.pstdev(returns)}
        summary |= {"uncertainty": sum(uncertainties) / episodes} if uncertainties else {}
        return summary | {"episodes": episodes, "returns": returns}

    def make_policy(self, deterministic: bool | None = None, seed: int | None = None) -> Controller:
        if self.policy is None:
            raise UserError(f"The run in {self.path} has no policy, since its recordings have no rewards.")
        deterministic = self.config.eval.deterministic if deterministic is None else deterministic
        agent = dataclasses.replace(self.agent, temperature=self.config.eval.temperature)
        return Controller(agent, self.ctx.spaces, deterministic, seed)

    def make_planner(self, goal: Any = None, seed: int | None = None) -> Controller:
        if goal is None and self.policy is None:
            raise UserError(f"The run in {self.path} knows no rewards to plan for. Give a goal.")
        goal = None if goal is None else as_batch(goal, self.ctx.spaces, self.ctx.device)
        return Controller(self.simulator.planning_agent(goal), self.ctx.spaces, False, seed)

    def bench(self) -> dict[str, Any]:
        return bench(self.simulator)

    @functools.cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.ctx, self.agent)

    def conclude(self, dist: Distributed) -> tuple[dict[str, Any], list[Path]]:
        if not dist.is_main:
            return {}, []
        evaluator, media = Evaluator(self.ctx, self.agent), self.path / "media"
        scores = self._evaluate(evaluator)
        rows = read_metrics(self.path)
        charts = agent_charts(rows, scores, self.config.agent.horizon) or loss_charts(rows)
        files = [draw_charts(media / "learning_curve.png", charts)]
        return scores, [*files, *evaluator.write_media(media), self._write_scores(scores)]

    def write_samples(self, out: Path | None, count: int, **asked: Any) -> list[Path]:
        out = self._needs_out(out)
        check_destination(out, CLIP_SUFFIXES)
        return write_clips(out, self._views(count, **asked))

    def _views(self, count: int, label: int | str | None, text: str | None, seed: int) -> Views:
        if self.world_model is None or not self.ctx.spec.cameras:
            raise UserError(f"The run in {self.path} has no world model of pictures to sample from.")
        check_counts(count=count)
        if label is not None or (text is not None and self.agent.text_encoder is None):
            raise UserError(f"The run in {self.path} takes no {'text' if label is None else 'label'}.")
        clips = Evaluator(self.ctx, self.agent).clips(count, seed, text and " ".join(text.split()))
        return {key: (clips.real[key], clips.predicted[key]) for key in self.ctx.spec.cameras}

    def _evaluate(self, evaluator: Evaluator) -> dict[str, Any]:
        scores = evaluator.evaluate() | self._progress
        if (metric := scores.get("selected_by", "return_mean")) != "return_mean":
            logger.warning("This checkpoint was selected by %s, so its held-out scores are optimistic.", metric)
        if self.world_model is not None and self.agent.world_model.info.sketches:
            scores["sketches"] = True
        if self._raw_agent:
            scores["without_ema"] = Evaluator(self.ctx, self._raw_agent).evaluate()
        return scores

    def _load_agent(self, state: dict[str, Any], weights: str) -> Agent:
        with seeded(0):  # Building draws initial weights, which must not advance the caller's generators.
            agent = build_agent(self.config, self.ctx.spec, self.ctx.device)
        self._restore(agent.modules, state, weights, self.ctx.device)
        return agent
