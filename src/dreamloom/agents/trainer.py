"""Running an algorithm's stages, from wherever a run stands."""

import dataclasses
import functools
import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.base import Algorithm, Stage, TrainerState
from dreamloom.agents.collector import Collector
from dreamloom.agents.context import RunContext
from dreamloom.agents.evaluation.duration import estimate_seconds
from dreamloom.agents.evaluation.evaluator import Evaluator
from dreamloom.agents.latents import LatentCacheWriter
from dreamloom.config.registry import ALGORITHMS
from dreamloom.config.schema import SECTIONS, UpdateConfig
from dreamloom.config.updates import update_config
from dreamloom.core.errors import UserError
from dreamloom.core.graphs import uses_graph
from dreamloom.core.seeds import derive_seed
from dreamloom.core.spec import Spec
from dreamloom.core.turns import pass_turn
from dreamloom.data.recorder import Recorder
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.real import RealEnv
from dreamloom.report.formatting import number
from dreamloom.report.progress import Pace, Progress, TimeLeft
from dreamloom.training.learner import Learner, Objective, Part
from dreamloom.training.loop import Loop
from dreamloom.training.optim import frozen_copy

logger = logging.getLogger(__name__)

LABELS = {
    "explore": "playing at random",
    "collect": "playing",
    "learn": "playing and learning",
    "model_free": "learning in the real environment",
    "calibrate": "measuring the observations",
}


class AgentTrainer:
    """Online, rank 0 has the `env` and writes the episode store, and all ranks read it and share every update.

    Offline, the store already holds all episodes.
    """

    def __init__(self, ctx: RunContext, agent: Agent, env: RealEnv | None, loop: Loop, progress: Progress) -> None:
        self.ctx, self.config, self.loop, self.progress = ctx, ctx.config, loop, progress
        self.store, self.online = EpisodeStore(ctx.path / "episodes"), not self.config.dataset.is_set
        if self.online:
            self.store.rewind(self.store.demonstrated.chunks)
        options = {
            key: getattr(self.config.agent, key) for key in ("clip_rewards", "recency", "early_share", "life_ends")
        }
        # The learners keep these copies as their EMAs.
        averages = {name: frozen_copy(module.to(loop.device)) for name, module in agent.modules.items()}
        self.agent = agent = dataclasses.replace(agent, target=agent.with_modules(averages))
        self.latents = LatentCacheWriter(agent, self.store, loop.dist)
        self.replay = ctx.make_replay(self.store, agent, latent_cache=self.latents.read, **options)
        self.collector, self._unwritten_steps = None, -self.store.demonstrated.transitions
        if env is not None:
            rule = ALGORITHMS.find(self.config)
            behaviour = agent.with_modules(averages | {"policy": agent.policy}) if rule.acts_with_averages else agent
            graphed = rule.is_capturable(agent) and uses_graph(self.config.training.cuda_graphs, loop.device, True)
            seed = derive_seed(self.config.training.global_seed, "training")
            recorder = Recorder(self.store, env.num_envs, self.latents.append)
            self.collector = Collector(
                env, seed, recorder, behaviour, self.config.env.steps, self._log_episode, graphed
            )
            loop.track("collector", self.collector)
        self.algorithm: Algorithm = ALGORITHMS.build(
            self.config, self.config, agent, self.replay, collector=self.collector, ctx=ctx
        )
        self.learners = {each.name: self._add_learner(each) for each in self.algorithm.objectives()}
        if missing := agent.modules.keys() - {part.name for each in self.learners.values() for part in each.parts}:
            raise UserError(f"agent.algorithm has no objective named {', '.join(sorted(missing))}. Add one for each.")
        self.position = self.algorithm.position
        self._time_left, self._stage = TimeLeft(self._evaluation_seconds), Stage("", 0)
        loop.track("position", self.position)
        loop.track("latents", self.latents)
        loop.track("algorithm", self.algorithm)

    @property
    def steps(self) -> int:
        return self.collector.steps if self.collector else self.store.transitions + self._unwritten_steps

    def _add_learner(self, objective: Objective) -> Learner:
        def settings(name: str) -> UpdateConfig:
            return update_config(self.config, SECTIONS.get(name, "policy"))

        modules, targets = self.agent.modules, self.algorithm.targets
        others = [Part(name, modules[name], settings(name), targets[name]) for name in objective.also_trains]
        return self.loop.add(objective, settings(objective.name), self.algorithm.target_of(objective), others)

    def _resume(self, state: dict[str, Any]) -> None:
        if self.ctx.spec != Spec.from_json(state["spec"]):
            raise UserError("The environment's spaces differ from those of the stored run. Train into a new --out.")
        if not self.online and self.steps != state["env_steps"]:
            raise UserError(
                f"{self.store.path} holds {self.steps:,} steps where the checkpoint expects {state['env_steps']:,}. "
                "Restore it from a copy, or train into a new --out."
            )
        logger.info("Resuming from step %d, in round %d", state["env_steps"], state["position"]["round"])
        self.loop.restore(state)
        self._sync_store()

    def run(self, state: dict[str, Any] | None) -> None:
        """Train to the end, from the checkpoint `state` if there is one."""
        if state:
            self._resume(state)
        position, unsaved = self.position, False
        with self.loop.running(lambda: {"spec": self.ctx.spec.to_json(), "env_steps": self.steps}, self._show):
            while stages := self.algorithm.stages(position.round, position.round_steps):
                for stage in stages[position.stage :]:
                    if stage.amount or position.stage_start is not None:
                        self._run_stage(stage)
                        self.loop.end_stage(stage.name, self._clock())
                    position.stage, position.stage_start = position.stage + 1, None
                self._end_round()
                unsaved = True
            if unsaved:
                if self.collector:
                    self.store.undo_rewind()
                self.latents.release()
                self.loop.save()
        self.latents.remove_stale()

    def _run_stage(self, stage: Stage) -> None:
        self._stage = stage
        if self.position.stage_start is None:
            self.position.stage_start, self.position.stage_chunks = self._counter(stage), self.store.chunks
            if stage.saves:
                self.loop.save()
        goal = self.position.stage_start + stage.amount
        self.replay.refresh(self.position.stage_chunks if stage.updates_per_step else None)
        if stage.call:
            stage.call()
            return
        if stage.reads_latents:
            self._encode()
        if not stage.collect:
            self._update(stage, lambda: self._counter(stage) < goal)
            return
        if self.collector:
            self._collect(self.collector, stage, min(goal, self.config.env.steps))
        while (steps := self.loop.dist.gather(None)[0]) is not None:  # The other ranks follow each step of rank 0.
            self._update_for_step(stage, steps)
            self.loop.tick()
        self._sync_store()

    def _update(self, stage: Stage, more: Callable[[], bool]) -> None:
        first, *others = (self.learners[name] for name in stage.objectives)

        def update_others() -> None:
            for learner in others:
                self.loop.update(learner, more)

        self.loop.fit(first, more, update_others)

    def _collect(self, collector: Collector, stage: Stage, goal: int) -> None:
        def more() -> bool:
            return collector.steps + collector.num_envs <= goal

        if more():
            collector.prepare(encode=stage.reads_latents)
        if stage.collect == "loss":
            self._update(stage, more)
        while more():
            steps = self.loop.dist.gather(collector.steps)[0]
            if stage.collect == "random":
                collector.explore(self.config.agent)
            else:
                collector.act(functools.partial(self._update_for_step, stage, steps))
            self.loop.tick()
        collector.recorder.flush()

    def _update_for_step(self, stage: Stage, steps: int) -> None:
        """Run the updates that are due while the environments take their next step after `steps` in all."""
        env = self.config.env
        before, after = (math.floor(each * stage.updates_per_step) for each in (steps, steps + env.num_envs))
        goes_on = steps + 2 * env.num_envs <= env.steps
        for name in stage.objectives * (after - before):
            self.loop.update(self.learners[name], lambda: goes_on)
        pass_turn()

    def _encode(self) -> None:
        show: Pace | None = None  # Most stages have nothing to encode.

        def tick(done: int, total: int) -> None:
            nonlocal show
            if show is None:
                later = self._work_left(self._last_round())
                show = Pace(self.progress, "encoding frames", self.loop.seconds, self._time_left, later)
            show(done, total)
            if self.loop.dist.size == 1:  # `tick` is a collective call, and the other ranks wait while rank 0 encodes.
                self.loop.tick()

        self.latents.update(self.algorithm.target, self.replay, tick)
        if show is not None:
            self.loop.end_stage("encoding", self._clock())

    def _sync_store(self) -> None:
        """Make the other ranks see the chunks that rank 0 has written."""
        chunks, steps = self.loop.dist.gather((self.store.chunks, self.steps))[0]
        if not self.loop.dist.is_main:
            self.store.follow(chunks)
            self._unwritten_steps = steps - self.store.transitions

    def _end_round(self) -> None:
        position, clock = self.position, self._clock()
        self.replay.refresh()
        metrics: dict[str, float] = {}
        if self.agent.policy is not None:
            real = self.replay.mean_return(position.round_rows, self.config.agent.horizon) if self.collector else None
            if self.agent.world_model is not None:
                self.latents.update(self.algorithm.target, self.replay)
            metrics = self.algorithm.round_metrics()
            self._log("round", ({} if real is None else {"real_return": real}) | metrics)
        interval, scores = self.config.eval.eval_interval, dict[str, Any]()
        plays = interval and Evaluator.plays(self.config, self.agent)
        if self.algorithm.stages(position.round + 1, clock):
            due = interval and position.round_steps // interval < clock // interval
        else:  # The last weights compete for the best checkpoint too.
            due = plays and clock >= (interval or 0)
        if due and self.loop.dist.is_main:
            scores = self._validate()
            self._log("eval", {name: value for name, value in scores.items() if isinstance(value, int | float)})
            self.loop.end_stage("evaluation", clock)
        position.load_state_dict(vars(TrainerState(position.round + 1, clock, self.store.rows)))
        if plays and due:
            self.loop.keep_best("return_mean", scores.get("return_mean", 0.0), 1)
        elif not plays and (name := self.algorithm.validation_metric or "") in metrics:
            self.loop.keep_best(name, metrics[name], -1)

    def _validate(self) -> dict[str, Any]:
        """Evaluate on other seeds than the final evaluation's. If only one copy may be open, use the collector's."""
        lends = self.collector.lending() if self.collector and self.ctx.has_one_copy else nullcontext()
        with lends as env:
            return Evaluator(dataclasses.replace(self.ctx, lent=env), self.algorithm.target, "validation").evaluate()

    def _counter(self, stage: Stage) -> int:
        """Return the count that a stage's amount adds to: environment steps, or its first objective's updates."""
        if stage.collect:
            return self.steps
        return self.learners[stage.objectives[0]].updates if stage.objectives else 0

    def _clock(self) -> int:
        """Return the step at which rounds are logged: environment steps, or offline the last objective's updates."""
        return self.steps if self.online else list(self.learners.values())[-1].updates

    def _log(self, task: str, values: dict[str, float]) -> None:
        self.loop.log.write(task, self._clock(), values | {"seconds": self.loop.seconds})

    def _log_episode(self, values: dict[str, float]) -> None:
        self._log("episode", values)

    def _show(self) -> None:
        position, stage = self.position, self._stage
        if position.stage_start is None:
            return
        self._time_left.record(stage.name, self._counter(stage))
        if not self.progress.due:
            return
        last_round = self._last_round()
        label = LABELS.get(stage.name, f"training the {stage.name.replace('_', ' ')}")
        status = f"round {position.round}/{last_round}: {label}"
        if self.collector:
            scores = self.collector.recent_scores
            score = f"score {number(statistics.fmean(scores))}" if scores else "no score yet"
            status += f" · {self.steps:,} steps · {score}"
        elif stage.objectives:
            status += f" · update {self._counter(stage):,}"
        self.progress.show(status, self.loop.seconds, *self._time_left.estimate(self._work_left(last_round)))

    def _work_left(self, last_round: int) -> Counter[str]:
        """Return the amount that is left of each kind of stage. Rounds beyond the next 100 count as the 100th."""
        position, left, steps = self.position, Counter[str](), self.position.round_steps
        left[self._stage.name] -= self._counter(self._stage) - (position.stage_start or 0)
        for round in (rounds := range(position.round, min(last_round, position.round + 100) + 1)):
            stages, repeats = self.algorithm.stages(round, steps), 1 + (round == rounds[-1]) * (last_round - round)
            steps += sum(stage.amount for stage in stages if stage.collect)
            for stage in stages[position.stage if round == position.round else 0 :]:
                left[stage.name] += 0 if stage.call else repeats * stage.amount
        return left

    def _evaluation_seconds(self) -> float:
        step = self._time_left.pace("explore") or self._time_left.pace("collect")
        return estimate_seconds(Evaluator(self.ctx, self.algorithm.target), self.store, step)

    def _last_round(self) -> int:
        """Return the last round's number, if all later rounds collect as many steps as the next."""
        if not self.online:
            return self.config.training.epochs - 1
        round, steps, env = self.position.round, self.position.round_steps, self.config.env
        steps += sum(stage.amount for stage in self.algorithm.stages(round, steps) if stage.collect)
        later = sum(stage.amount for stage in self.algorithm.stages(round + 1, steps) if stage.collect)
        return round + (later and math.ceil((env.steps - env.steps % env.num_envs - steps) / later))
