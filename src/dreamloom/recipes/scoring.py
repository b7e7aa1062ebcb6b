"""An agent's benchmarks, and the held-out play that the static ones and the video use."""

import functools
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from dreamloom.core.errors import UserError
from dreamloom.core.schema import Config
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.core.spec import Spec
from dreamloom.data.store import EpisodeStore
from dreamloom.data.windows import Windows
from dreamloom.envs.make import make_real_env
from dreamloom.envs.real import RealEnv
from dreamloom.evaluation.episodes import EpisodeBenchmark, policy_player
from dreamloom.evaluation.evaluator import Benchmark, Scores, evaluate
from dreamloom.evaluation.prediction import PredictionBenchmark, continue_from, whole_stretches
from dreamloom.recipes.experience import Experience
from dreamloom.recipes.models import Models
from dreamloom.report.video import write_still, write_video

CLIPS, CLIP_STEPS = 6, 30


class Scorer:
    """Evaluation plays from seeds that training never uses, and its steps are never learnt from."""

    def __init__(self, config: Config, spec: Spec, models: Models, device: torch.device) -> None:
        self.config, self.spec, self.models, self.device = config, spec, models, device
        self.seed = derive_seed(config.training.global_seed, "evaluation", config.eval.seed)

    def evaluate(self) -> Scores:
        settings, models = self.config.eval, self.models
        agent = policy_player(models.policy, models.see, settings.deterministic)
        benchmarks: list[Benchmark] = [EpisodeBenchmark(self._make_env, agent, settings, self.seed)]
        if models.autoencoder is not None:
            benchmarks.append(
                PredictionBenchmark(lambda: self.heldout, models.autoencoder, models.world_model, settings.horizon)
            )
        elif settings.kind == "static":
            raise UserError("This run has no autoencoder or world model to score. Use eval.kind=dynamic.")
        return evaluate(benchmarks, settings.kind, self.seed)

    def write_media(self, folder: Path) -> list[Path]:
        """Held-out play beside the model's prediction from the same actions."""
        autoencoder, world_model, cameras = self.models.autoencoder, self.models.world_model, self.spec.cameras
        if autoencoder is None or world_model is None or not cameras:
            return []
        candidates, steps = whole_stretches(self.heldout, CLIP_STEPS)
        last = np.unique(candidates[(np.arange(CLIPS) * 2 + 1) * len(candidates) // (2 * CLIPS)])
        with seeded(self.seed), torch.no_grad():
            predicted = continue_from(self.heldout, autoencoder, world_model, last, steps)
        real = self.heldout.observations(self.heldout.rows(last, steps)[0])
        clips = [[frames[key].numpy(force=True) for key in cameras] for frames in (real, predicted)]
        write_video(folder / "prediction.mp4", *clips)
        write_still(folder / "prediction.png", *clips)
        return [folder / "prediction.mp4", folder / "prediction.png"]

    @functools.cached_property
    def heldout(self) -> Windows:
        self._folder = tempfile.TemporaryDirectory(prefix="dreamloom-")  # Removed with this object.
        store, seed = EpisodeStore.create(Path(self._folder.name), self.spec), derive_seed(self.seed, "held out")
        with seeded(seed), closing(self._make_env(1, seed)) as env:
            experience = Experience(env, store, self.models.policy, self.config.eval.heldout_steps)
            experience.prepare(self.models.see)
            while experience.steps < experience.budget:
                experience.act()
            experience.recorder.flush()
        return Windows(store, self.device)

    def _make_env(self, num_envs: int, seed: int) -> RealEnv:
        env = make_real_env(self.config, num_envs, seed, self.device)
        if (env.spaces.spec.observations, env.spaces.spec.action) != (self.spec.observations, self.spec.action):
            env.close()
            raise UserError(f"'{self.config.env.id}' has other observations or actions than the run was trained on.")
        return env
