"""An agent's benchmarks and media, and the held-out episodes that they use."""

import dataclasses
import functools
import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dreamloom.agents.agent import Agent
from dreamloom.agents.collector import Collector
from dreamloom.agents.context import RunContext
from dreamloom.agents.evaluation.episodes import EpisodeBenchmark, agent_player
from dreamloom.agents.evaluation.imitation import ImitationBenchmark
from dreamloom.agents.evaluation.prediction import GoalBenchmark, Measure, PredictionBenchmark, reconstruct
from dreamloom.agents.imagined_env import open_loop
from dreamloom.agents.simulator import Simulator
from dreamloom.config.schema import Config, navigates
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import without_padding
from dreamloom.core.memory import require_memory
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.data.recorder import Recorder
from dreamloom.data.replay import ReplayBuffer, spread
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.atari import human_score
from dreamloom.envs.layout import entry_names
from dreamloom.nn.image_metrics import ssim
from dreamloom.nn.pretrained.features import Features
from dreamloom.report.pictures import as_rgb, write_grid, write_still, write_video
from dreamloom.report.plots import draw_traces
from dreamloom.training.run import Benchmark, Scores, evaluate

logger = logging.getLogger(__name__)

CLIPS, CLIP_STEPS = 6, 30


class Clips(NamedTuple):
    """Fields [clips, T, ...], with zeros for padding and absent fields."""

    real: dict[str, np.ndarray]
    predicted: dict[str, np.ndarray]


def check_evaluation(config: Config, agent: Agent) -> None:
    """Refuse an `eval.kind` or an `eval.actor` that this agent cannot be evaluated with."""
    kind, plans = config.eval.kind, config.eval.actor == "planner"
    if plans and agent.world_model is None:
        raise UserError("eval.actor=planner needs a world model, and this run is model-free.")
    if kind == "static" and agent.autoencoder is None and agent.world_model is None:
        raise UserError("This run has no autoencoder to score. Use eval.kind=dynamic.")
    if kind == "dynamic" and agent.policy is None and not plans:
        raise UserError("This run has no policy to play with, since its recordings have no rewards.")
    if kind == "dynamic" and not config.env.id:
        raise UserError("This run is trained offline and knows no environment to play in. Set env.id.")


class Evaluator:
    """Uses seeds that training never does, and its steps never enter the replay buffer."""

    def __init__(self, ctx: RunContext, agent: Agent, purpose: str = "evaluation") -> None:
        """Each `purpose` has seeds of its own, so that the episodes which select a checkpoint do not score it."""
        self.ctx, self.agent, self.settings = ctx, agent, ctx.config.eval
        self.seed = derive_seed(ctx.config.training.global_seed, purpose, self.settings.seed)
        collects = ctx.config.env.id and agent.policy is not None and not ctx.config.env.hardware
        has_heldout = (ctx.path / "heldout").exists() or collects
        dataset = ctx.config.dataset
        if dataset.is_set and dataset.heldout and not (ctx.exported or (ctx.path / "heldout").exists()):
            logger.warning("%s is missing, so other episodes take the held-out ones' place.", ctx.path / "heldout")
        self.split = self.settings.split if has_heldout else "training"

    @staticmethod
    def plays(config: Config, agent: Agent) -> bool:
        """Whether an evaluation includes episodes in the real environment."""
        acts = agent.policy is not None or config.eval.actor == "planner"
        return bool(config.env.id) and acts and config.eval.kind != "static"

    def evaluate(self) -> Scores:
        ctx, settings, agent = self.ctx, self.settings, self.agent
        check_evaluation(ctx.config, agent)
        benchmarks: list[Benchmark] = []
        if self.plays(ctx.config, agent):
            player = agent_player(self._acting_agent(), settings.deterministic)
            benchmarks.append(EpisodeBenchmark(ctx.open_env, player, settings, self.seed, human_score(ctx.config.env)))
        decodes = agent.autoencoder is not None or agent.world_model is not None
        if decodes:
            horizons = (settings.horizon, settings.windows, settings.long_horizon)
            changes = bool(ctx.spec.cameras) and not settings.perceptual
            benchmarks.append(PredictionBenchmark(lambda: self.episodes, agent, *horizons, self._measures(), changes))
            if navigates(ctx.config):
                benchmarks.append(GoalBenchmark(lambda: self.episodes, Simulator(ctx, agent), settings.goals))
        if getattr(agent.policy, "trained_by", None) == "cloning" and not ctx.exported:
            benchmarks.append(ImitationBenchmark(ctx, agent))
        scores = evaluate(benchmarks, settings.kind, self.seed)
        return scores | ({"split": self.split} if decodes and settings.kind != "dynamic" else {})

    def clips(self, count: int, seed: int | None = None, text: str | None = None) -> Clips:
        """Return held-out sequences and their open-loop predictions: evenly spaced, or sampled if there is a seed."""
        model, replay = self.agent.world_model, self.episodes
        replay = replay if text is None else self.ctx.make_replay(replay.store, self.agent, text)
        candidates, steps = replay.full_sequences(CLIP_STEPS)
        require_memory(3 * count * steps * self.ctx.spec.observation_bytes, "Sampling", {"count": count})
        if seed is None:
            last = np.unique(candidates[(np.arange(count) * 2 + 1) * len(candidates) // (2 * count)])
        else:
            last = np.random.default_rng(abs(seed)).choice(candidates, count, replace=count > len(candidates))
        rows = replay.rows(last, steps + 1)[0]
        with seeded(derive_seed(self.seed, seed)), torch.no_grad():
            state = model.start(replay.batch_at(rows[:, 0], model.info.context))
            output = open_loop(model, state, replay.actions_between(rows))
            parts = [self.agent.decode({key: each[clip] for key, each in output.items()}) for clip in range(len(rows))]
        real = replay.observations(rows[:, 1:])
        predicted = real | {key: torch.stack([part[key] for part in parts]) for key in parts[0]}
        real_fields, predicted_fields = (
            {key: without_padding(each, key).numpy(force=True) for key in self.ctx.spec.observations}
            for each in (real, predicted)
        )
        return Clips(real_fields, predicted_fields)

    def write_media(self, folder: Path) -> list[Path]:
        if self.agent.world_model is None:
            return []
        clips, cameras, written = self.clips(CLIPS), self.ctx.spec.cameras, []
        if cameras:
            written += [folder / "prediction.mp4", folder / "prediction.png"]
            views = {key: (clips.real[key], clips.predicted[key]) for key in cameras}
            write_video(written[0], views)
            write_still(written[1], views)
            written.append(self._draw_reconstructions(folder / "reconstructions.png"))
        if names := entry_names(self.ctx.spec, self.ctx.config.env.id):
            written.append(folder / "traces.png")
            draw_traces(written[-1], names, *clips)
        return written

    @functools.cached_property
    def episodes(self) -> ReplayBuffer:
        """The episodes to score: an offline run's stored split, or else new ones collected with the policy."""
        if self.split == "training" or (self.ctx.path / "heldout").exists():
            return self.ctx.stored_replay(self.agent, "episodes" if self.split == "training" else "heldout")
        self._folder = tempfile.TemporaryDirectory(prefix="dreamloom-")  # Removed with this object.
        store, seed = EpisodeStore.create(Path(self._folder.name), self.ctx.spec), derive_seed(self.seed, "held out")
        with seeded(seed), self.ctx.open_env() as env:
            collector = Collector(env, seed, Recorder(store, env.num_envs), self.agent)
            collector.prepare()
            # Each of a vector environment's copies takes enough steps for the horizon, however many there are.
            least = env.num_envs * self.settings.horizon if env.num_envs > 1 else 0
            while collector.steps < max(self.settings.heldout_steps, least):
                collector.act()
            collector.recorder.flush()
        return self.ctx.make_replay(store, self.agent)

    @torch.no_grad()
    def _draw_reconstructions(self, path: Path) -> Path:
        replay, rows = self.episodes, []
        shown = spread(replay.transition_rows, CLIPS)
        real = replay.observations(shown)
        rebuilt = real | reconstruct(self.agent, replay, shown, real)
        for key in replay.spec.cameras:
            for kind, observation in (("real", real), ("decoded", rebuilt)):
                label = kind if len(replay.spec.cameras) == 1 else f"{key}: {kind}"
                rows.append((label, as_rgb(without_padding(observation, key).numpy(force=True))))
        write_grid(path, rows)
        return path

    def _measures(self) -> dict[str, Measure]:
        """Return SSIM and a perceptual distance, if `eval.perceptual` asks for them. They need a pretrained network."""
        if not self.settings.perceptual or not self.ctx.spec.cameras:
            return {}
        perceptual = Features(self.ctx.config, self.agent.encoder_info.vision_encoder).perceptual
        return {"ssim": ssim, perceptual.name: perceptual}

    def _acting_agent(self) -> Agent:
        if self.settings.actor == "planner":
            return Simulator(self.ctx, self.agent).planning_agent()
        return dataclasses.replace(self.agent, temperature=self.settings.temperature)
