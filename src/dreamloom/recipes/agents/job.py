"""Getting an agent's training ready: its environment or its episodes, and its models."""

import dataclasses
from contextlib import ExitStack, closing
from typing import Any

from dreamloom.core.config import merge
from dreamloom.core.devices import choose_device
from dreamloom.core.errors import UserError
from dreamloom.core.schema import MODEL_SECTIONS
from dreamloom.core.seeds import derive_seed, set_seed
from dreamloom.core.team import launched_processes
from dreamloom.data.split import copy_split, open_dataset
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.make import make_real_env
from dreamloom.envs.single import FROM_PYTHON
from dreamloom.recipes.agents.models import build_models
from dreamloom.recipes.agents.run import AgentRun
from dreamloom.recipes.agents.scoring import World
from dreamloom.recipes.agents.training import AgentTraining
from dreamloom.recipes.building import load_initial_weights
from dreamloom.recipes.job import Request
from dreamloom.recipes.resolve import only_origin
from dreamloom.recipes.trust import require_trusted_env
from dreamloom.report.progress import Progress
from dreamloom.training.loop import Loop

IDLE = (
    *(f"{section}.*" for section in ("dataset", "conditioning", "guidance", "repa", "gan", "features")),
    *(f"eval.{key}" for key in ("datasets.*", "num_samples", "batch_size")),
    *(f"training.{key}" for key in ("epochs", "num_workers", "checkpoint_interval", "sample_every")),
    *(f"{section}.training.epochs" for section in MODEL_SECTIONS),
    "misc.num_classes",
)


class AgentJob:
    fixed: tuple[str, ...] = (
        "env.*",
        "!env.steps",
        "!env.parallel",
        "dataset.data_dir",
        "agent.model_free",
        "agent.clip_rewards",
    )

    def __init__(self, request: Request) -> None:
        self.world, self.source = _configure(request)
        self.config = config = self.world.config
        self.subject = f"the episodes of {config.dataset.data_dir}" if self.source else config.env.id
        self.idle: tuple[str, ...] = (*IDLE, "!dataset.data_dir", "!training.epochs") if self.source else IDLE
        if launched_processes() > 1 and not self.source:
            raise UserError("Online, an agent trains in one process. Start it without torchrun or accelerate launch.")
        if config.training.fsdp:
            raise UserError("training.fsdp is for the recipes rae and generate. An agent's models are small; drop it.")
        if self.source and config.env.id:
            self.world.make_env(1, 0).close()
        set_seed(config.training.global_seed)  # Whatever an environment drew must not change the first weights.
        self.models = build_models(config, self.world.spec)

    def load_initial_weights(self) -> None:
        load_initial_weights(self.config, self.models.named())

    def check_resume(self, state: dict[str, Any], changes: dict[str, Any]) -> None:
        if "env.steps" in changes and not self.source and self.config.env.steps < state["env_steps"]:
            raise UserError(f"env.steps is {self.config.env.steps}, but the run has made {state['env_steps']} already.")

    def train(self, loop: Loop, state: dict[str, Any] | None, progress: Progress) -> None:
        with ExitStack() as stack:
            env, path = None, self.world.path
            if self.source is None:
                seed = derive_seed(self.config.training.global_seed, "training")
                env = stack.enter_context(closing(self.world.make_env(self.config.env.num_envs, seed)))
                env.spaces.announce()
            elif loop.team.is_main and not (path / "episodes").exists():
                copy_split(self.source, path / "episodes", path / "heldout")
            loop.team.wait()
            training = AgentTraining(self.world, self.models, env, loop, progress)
            if state:
                training.resume(state)
            training.run()

    def open(self) -> AgentRun:
        return AgentRun(self.world.path, self.config, self.world.factory)


def _configure(request: Request) -> tuple[World, EpisodeStore | None]:
    """Defaults depend on the observations and the kind of run, so the config is resolved twice."""
    config, path, factory = request.resolve(), request.path, request.factory
    device, source, origin = choose_device(config.training.device), None, None
    named = merge(request.file, request.overrides).get("env", {}).get("id")
    if config.dataset.data_dir:
        copied = request.stored is not None and (path / "episodes").exists()
        source = open_dataset(str(path) if copied else config.dataset.data_dir)
        spec = source.spec
        recorded = only_origin(source.origin).get("env", {}).get("id")
        if request.stored is None and named in (None, recorded):
            usable = recorded and (factory or recorded != FROM_PYTHON)
            origin = only_origin(source.origin) if usable else {"env": {"id": ""}}
    else:
        probe = dataclasses.replace(config, env=dataclasses.replace(config.env, parallel=False))
        with closing(make_real_env(probe, 1, 0, device, factory)) as env:
            spec = env.spaces.spec
            if env.num_envs > 1:  # The factory makes a vector environment.
                request.overrides = merge(request.overrides, {"env": {"num_envs": env.num_envs}})
    traits = {"with_cameras": spec.cameras, "model_free": config.agent.model_free, "offline": source is not None}
    config = request.resolve([name for name, applies in traits.items() if applies], origin)
    if source and origin and named is None:
        require_trusted_env(config.env, source.path, request.trust_code)
    return World(path, config, spec, device, factory), source
