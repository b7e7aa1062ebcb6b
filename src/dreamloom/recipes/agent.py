"""Training an agent: the three models as tasks of the loop, run in the order of the plan."""

import logging
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.batched import Metrics
from dreamloom.core.config import update_config
from dreamloom.core.errors import UserError
from dreamloom.core.schema import Config
from dreamloom.core.spec import Spec
from dreamloom.data.store import EpisodeStore
from dreamloom.data.windows import Window, Windows
from dreamloom.envs.real import RealEnv
from dreamloom.imagination.env import ImaginedEnv
from dreamloom.policy.objective import actor_critic_loss
from dreamloom.policy.rollout import Trajectory, burn_in, rollout
from dreamloom.recipes.encoding import Encoding
from dreamloom.recipes.experience import Experience
from dreamloom.recipes.models import SECTIONS, Models
from dreamloom.recipes.plan import PLAYING, Plan, Position, Stage
from dreamloom.recipes.scoring import Scorer
from dreamloom.report.progress import Progress
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.learner import Loss, Task
from dreamloom.training.loop import Loop

logger = logging.getLogger(__name__)

CALIBRATION_FRAMES = 1024

LABELS = {
    "explore": "playing at random",
    "collect": "playing",
    "model_free": "learning in the real environment",
    "calibrate": "measuring the observations",
    "autoencoder": "training the autoencoder",
    "world_model": "training the world model",
    "policy": "training the policy in imagination",
}


class AgentTraining:
    """The autoencoder and the world model serve the later stages through their EMA weights."""

    def __init__(
        self, config: Config, models: Models, env: RealEnv, path: Path, checkpoints: Checkpoints, progress: Progress
    ) -> None:
        self.config, self.models, self.progress = config, models, progress
        self.loop = Loop(config.training, path, checkpoints)
        self.spec = env.spaces.spec
        self.store = EpisodeStore.create(path / "episodes", self.spec)
        self.store.rewind(0)
        self.windows = Windows(self.store, self.loop.device, config.agent.clip_rewards, config.agent.recency)
        self.learners = {
            name: self.loop.add(self._task(name), update_config(config, SECTIONS[name])) for name in models.named()
        }
        averaged: dict[str, Any] = {name: learner.ema.module for name, learner in self.learners.items()}
        self.averaged = Models(averaged.get("autoencoder"), averaged.get("world_model"), averaged["policy"])
        world_model = self.averaged.world_model
        self._predict = world_model and (
            torch.compile(world_model.predict) if config.training.compile else world_model.predict
        )
        self.experience = Experience(env, self.store, models.policy, config.env.steps)
        self.experience.on_episode = lambda score, length: self._log("episode", {"return": score, "length": length})
        self.encoding = Encoding(self.averaged.autoencoder, self.windows)
        trains_autoencoder = hasattr(models.autoencoder, "loss") and self.learners["autoencoder"].optimizer is not None
        self.plan = Plan(config, models.autoencoder is not None, trains_autoencoder)
        self.position = Position()
        self._timer = (0, 0.0)
        self.loop.constants = {"spec": self.spec.to_json()}
        self.loop.track("position", self.position)
        self.loop.track("experience", self.experience)
        self.loop.track("latents", self.encoding)
        self.loop.on_tick = self._show

    def resume(self, state: dict[str, Any]) -> None:
        if self.spec != Spec.from_json(state["spec"]):
            raise UserError("The environment's spaces differ from those of the stored run. Train into a new --out.")
        logger.info("Resuming from step %d, in round %d", state["experience"]["steps"], state["position"]["round"])
        self.loop.restore(state)

    def run(self) -> None:
        position, unsaved = self.position, False
        with self.loop.saving_on_signals():
            while stages := self.plan.stages(position.round, position.round_steps):
                while position.stage < len(stages):
                    if stages[position.stage].amount or position.stage_start is not None:
                        self._run_stage(stages[position.stage])
                    position.stage, position.stage_start = position.stage + 1, None
                self._end_round()
                unsaved = True
            if unsaved:
                self.store.keep_ahead()
                self.loop.save()
        self.encoding.remove_stale()

    # Stages

    def _run_stage(self, stage: Stage) -> None:
        if self.position.stage_start is None:
            self.position.stage_start = self._counter(stage.kind)
            self.loop.save()
        goal = self.position.stage_start + stage.amount
        self._timer = (self._counter(stage.kind), time.monotonic())
        self.windows.refresh()
        if stage.kind == "calibrate":
            self._calibrate()
            return
        if stage.kind not in ("explore", "autoencoder"):
            self.encoding.catch_up(self.loop.tick)
        if stage.kind in PLAYING:
            self._play(stage.kind, goal)
        else:
            learner = self.learners[stage.kind]
            self.loop.fit(learner, lambda: learner.updates < goal)

    def _play(self, kind: str, goal: int) -> None:
        experience = self.experience

        def more() -> bool:
            return experience.steps + experience.num_envs <= min(goal, self.config.env.steps)

        if more():
            experience.recorder.cache = self.encoding.cache
            experience.prepare(dict if kind == "explore" else self.averaged.see)
        if kind == "model_free":
            self.loop.fit(self.learners["policy"], more)
        while more():
            if kind == "explore":
                experience.explore(self.config.agent.warmup_hold)
            else:
                experience.act()
            self.loop.tick()
        experience.recorder.flush()

    def _calibrate(self) -> None:
        if hasattr(self.models.autoencoder, "calibrate"):
            assert self.models.autoencoder is not None
            rows = np.linspace(0, self.store.rows - 1, min(CALIBRATION_FRAMES, self.store.rows)).astype(int)
            self.models.autoencoder.calibrate(self.windows.observations(rows))
            self.learners["autoencoder"].ema.module.load_state_dict(self.models.autoencoder.state_dict())

    def _end_round(self) -> None:
        position, steps = self.position, self.experience.steps
        self.windows.refresh()
        if steps > position.round_steps:
            rewards = {"real_reward": self.windows.mean_reward(position.round_rows)}
            if self.averaged.world_model is not None:
                with torch.no_grad():
                    trajectory = self._imagine(self._contexts(self.learners["policy"].batch_size))
                rewards["imagined_reward"] = trajectory.reward[trajectory.valid].mean().item()
            self._log("round", rewards)
        interval = self.config.eval.eval_interval
        if (
            interval
            and position.round_steps // interval < steps // interval
            and self.plan.stages(position.round + 1, steps)
        ):
            scores = Scorer(self.config, self.spec, self.averaged, self.loop.device).evaluate()
            self._log("eval", {name: value for name, value in scores.items() if isinstance(value, int | float)})
        self.position.load_state_dict(vars(Position(position.round + 1, steps, self.store.rows)))

    # Tasks

    def _task(self, name: str) -> Task:
        module, agent = self.models.named()[name], self.config.agent
        batch: Callable[[int], Any]
        loss: Loss = lambda batch: module.loss(batch)  # type: ignore[operator]  # noqa: E731
        if name == "autoencoder":
            return Task(name, module, self._frame_pairs, loss, agent.autoencoder_updates)
        if name == "world_model":
            return Task(name, module, self._transitions, loss, agent.world_model_updates)
        batch = (lambda size: None) if agent.model_free else self._contexts
        return Task(name, module, batch, self._policy_loss, agent.policy_updates, compilable=False)

    def _frame_pairs(self, size: int) -> dict[str, Tensor]:
        return self.windows.observations(self.windows.rows(self.windows.draw(size), 2)[0])

    def _transitions(self, size: int) -> Window:
        assert self.models.world_model is not None
        return self.windows.window(self.windows.draw(size), self.models.world_model.context + 1, self.encoding.read)

    def _contexts(self, size: int) -> Window:
        assert self.models.world_model is not None
        return self.windows.contexts(size, self.models.world_model.context, self.encoding.read)

    def _imagine(self, contexts: Window) -> Trajectory:
        assert self._predict is not None
        policy, horizon = self.models.policy, self.config.agent.horizon
        env = self.averaged.visible(ImaginedEnv(self._predict, self.spec.action, lambda: contexts, horizon))
        return rollout(policy, env, burn_in(policy, env.reset()), horizon)[0]

    def _policy_loss(self, contexts: Window | None) -> tuple[Tensor, Metrics]:
        if contexts is not None:
            return actor_critic_loss(self.models.policy, self._imagine(contexts), self.config.agent)
        left = (self.config.env.steps - self.experience.steps) // self.experience.num_envs
        trajectory = self.experience.rollout(min(self.config.agent.horizon, left))
        if self.config.agent.clip_rewards:
            trajectory = trajectory._replace(reward=trajectory.reward.sign())
        return actor_critic_loss(self.models.policy, trajectory, self.config.agent)

    # Progress

    def _counter(self, kind: str) -> int:
        if kind in PLAYING:
            return self.experience.steps
        return self.learners[kind].updates if kind in self.learners else 0

    def _log(self, task: str, values: dict[str, float]) -> None:
        self.loop.log.write(task, self.experience.steps, values | {"seconds": self.loop.seconds})

    def _show(self) -> None:
        position = self.position
        stages = self.plan.stages(position.round, position.round_steps)
        if position.stage_start is None or not stages:
            return
        kind = stages[position.stage].kind
        counter, now = self._counter(kind), time.monotonic()
        self.plan.record(kind, counter - self._timer[0], now - self._timer[1])
        self._timer = (counter, now)
        if self.progress.due:
            last_round, seconds_left = self.plan.outlook(position, counter - position.stage_start)
            scores = self.experience.recent_scores
            stage = f"round {position.round}/{last_round}: {LABELS[kind]} · {self.experience.steps:,} steps"
            self.progress.show(stage, statistics.fmean(scores) if scores else None, self.loop.seconds, seconds_left)
