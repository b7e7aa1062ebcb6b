"""An agent's benchmarks, and the held-out episodes that the static ones and the video use."""

import functools
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.batched import Actor
from dreamloom.core.errors import UserError
from dreamloom.core.schema import Config
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.core.spec import Spec
from dreamloom.data.store import EpisodeStore
from dreamloom.data.windows import Windows
from dreamloom.dynamics.world_model import penalised
from dreamloom.envs.make import make_real_env
from dreamloom.envs.real import RealEnv
from dreamloom.envs.single import Factory
from dreamloom.evaluation.episodes import EpisodeBenchmark, actor_player
from dreamloom.evaluation.evaluator import Benchmark, Scores, evaluate
from dreamloom.evaluation.prediction import PredictionBenchmark, continue_from, whole_stretches
from dreamloom.planning.cem import Planner, PlannerActor
from dreamloom.policy.rollout import PolicyActor
from dreamloom.recipes.agents.experience import Experience
from dreamloom.recipes.agents.models import Models
from dreamloom.report.traces import draw_traces
from dreamloom.report.video import write_still, write_video

CLIPS, CLIP_STEPS = 6, 30


@dataclass
class World:
    """A run's setting: its folder, its config and the environment that it is about."""

    path: Path
    config: Config
    spec: Spec
    device: torch.device
    factory: Factory | None = None

    def make_env(self, num_envs: int, seed: int) -> RealEnv:
        if self.config.env.parallel:
            num_envs = min(num_envs, self.config.env.num_envs)  # Each copy is a process.
        env = make_real_env(self.config, num_envs, seed, self.device, self.factory)
        if env.spaces.spec != self.spec:
            env.close()
            raise UserError(f"'{self.config.env.id}' has other observations or actions than the run's episodes.")
        return env

    def planner(self, models: Models, goal: Tensor | None = None) -> PlannerActor:
        if models.world_model is None:
            raise UserError(f"The run in {self.path} is model-free, so it has no world model to plan in.")
        predict = penalised(models.world_model.predict, self.config.agent.uncertainty_penalty)
        planner = Planner(predict, self.spec.action, self.config.planner, self.config.agent.gamma)
        return PlannerActor(planner, models.world_model.context, goal)


class Scorer:
    """Evaluation plays from seeds that training never uses, and its steps are never learnt from."""

    def __init__(self, world: World, models: Models) -> None:
        self.world, self.models, self.settings = world, models, world.config.eval
        self.seed = derive_seed(world.config.training.global_seed, "evaluation", self.settings.seed)
        self._can_play = bool(world.config.env.id)
        self._has_heldout = self._can_play or (world.path / "heldout").exists()

    def evaluate(self) -> Scores:
        settings, models = self.settings, self.models
        benchmarks: list[Benchmark] = []
        if self._can_play:
            benchmarks.append(
                EpisodeBenchmark(self.world.make_env, actor_player(self._actor, models.see), settings, self.seed)
            )
        elif settings.kind == "dynamic":
            raise UserError("This run was trained offline and knows no environment to play in. Set env.id.")
        if models.autoencoder is not None and self._has_heldout:
            benchmarks.append(
                PredictionBenchmark(lambda: self.heldout, models.autoencoder, models.world_model, settings.horizon)
            )
        elif settings.kind == "static":
            raise UserError("This run has no autoencoder to score, or no held-out episodes. Use eval.kind=dynamic.")
        return evaluate(benchmarks, settings.kind, self.seed)

    def write_media(self, folder: Path) -> list[Path]:
        """Held-out play beside the model's prediction from the same actions."""
        autoencoder, world_model, spec = self.models.autoencoder, self.models.world_model, self.world.spec
        if autoencoder is None or world_model is None or not self._has_heldout:
            return []
        candidates, steps = whole_stretches(self.heldout, CLIP_STEPS)
        last = np.unique(candidates[(np.arange(CLIPS) * 2 + 1) * len(candidates) // (2 * CLIPS)])
        with seeded(self.seed), torch.no_grad():
            predicted = continue_from(self.heldout, autoencoder, world_model, last, steps)
        both = (self.heldout.observations(self.heldout.rows(last, steps)[0]), predicted)
        written = []
        if spec.cameras:
            clips = [[frames[key].numpy(force=True) for key in spec.cameras] for frames in both]
            written += [folder / "prediction.mp4", folder / "prediction.png"]
            write_video(written[0], *clips)
            write_still(written[1], *clips)
        if others := [key for key in spec.observations if key not in spec.cameras]:
            written.append(folder / "traces.png")
            draw_traces(written[-1], *({key: values[key].numpy(force=True) for key in others} for values in both))
        return written

    @functools.cached_property
    def heldout(self) -> Windows:
        """An offline run's own held-out episodes, or else fresh play of the policy."""
        if (self.world.path / "heldout").exists():
            return Windows(EpisodeStore(self.world.path / "heldout"), self.world.device)
        self._folder = tempfile.TemporaryDirectory(prefix="dreamloom-")  # Removed with this object.
        store, seed = EpisodeStore.create(Path(self._folder.name), self.world.spec), derive_seed(self.seed, "held out")
        with seeded(seed), closing(self.world.make_env(1, seed)) as env:
            experience = Experience(env, store, self.models.policy, self.settings.heldout_steps)
            experience.prepare(self.models.see)
            while experience.steps < experience.budget:
                experience.act()
            experience.recorder.flush()
        return Windows(store, self.world.device)

    def _actor(self) -> Actor:
        if self.settings.actor == "planner":
            return self.world.planner(self.models)
        return PolicyActor(self.models.policy, self.settings.deterministic)
