"""Starting or resuming a run in its folder."""

import dataclasses
import logging
import os
import time
from contextlib import ExitStack, closing
from pathlib import Path

from dreamloom.core.config import Layer, Overrides, merge, parse_overrides, to_yaml
from dreamloom.core.devices import choose_device
from dreamloom.core.errors import NonFiniteError, UserError
from dreamloom.core.files import write_text
from dreamloom.core.schema import Config
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.data.split import copy_split, open_dataset
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.make import make_real_env
from dreamloom.envs.single import FROM_PYTHON, Factory
from dreamloom.recipes.agent import AgentTraining
from dreamloom.recipes.folders import explaining_failures, holds_files, locked
from dreamloom.recipes.models import build_models, load_initial_weights
from dreamloom.recipes.resolve import check_resumable, only_origin, read_request, resolve, warn_of_idle_keys
from dreamloom.recipes.run import Run, read_config
from dreamloom.recipes.scoring import World
from dreamloom.recipes.trust import remember, require_trust
from dreamloom.report.progress import Progress, showing
from dreamloom.report.scores import describe_scores
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.loop import Loop

logger = logging.getLogger(__name__)


def train(
    recipe: str | Path,
    overrides: Overrides = None,
    out: str | Path | None = None,
    *,
    env: Factory | None = None,
    smoke: bool = False,
    trust_code: bool = False,
    progress: bool = True,
) -> Run:
    """Train a packaged recipe or a YAML file, evaluate the result, and return it.

    `overrides` is a list such as `["env.steps=50000"]`, or a dict. An `out` that holds a run is resumed; the default
    is a new folder under `runs/`. `env` is a function that returns a new Gymnasium environment, in place of `env.id`.
    `smoke` shrinks every stage to seconds. `progress=False` prints nothing.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("An agent trains in one process. Start it without torchrun or accelerate launch.")
    if env is not None and not callable(env):
        raise UserError("env must be a function that makes an environment, such as env=lambda: MyEnv().")
    request, layer = read_request(recipe), parse_overrides(overrides)
    if env is not None:
        layer = merge(layer, {"env": {"id": FROM_PYTHON}})
    path = Path(out).expanduser() if out else _new_folder(request["recipe"])
    with showing(progress) as display, explaining_failures(path):
        stored = _stored_config(path, trust_code)
        world, source = _configure(request, layer, smoke, stored, path, env, trust_code)
        try:
            with seeded(world.config.training.global_seed), ExitStack() as held:
                _train(world, stored, source, display, held)
                display.close()
                logger.info("Evaluating")
                run = Run(path, world.config, env)
                scores, files = run._conclude()
        except NonFiniteError as error:
            raise NonFiniteError(f"{error} The last good checkpoint in {path} is intact.") from None
        except KeyboardInterrupt:
            if Checkpoints(path / "checkpoints").paths():
                logger.info("Stopped, and saved. To resume, train again with --out %s", path)
            raise
    if progress:
        print(describe_scores(scores), f"The run is in {path}:", *(f"  {file}" for file in files), sep="\n")
    return run


def _configure(
    request: Layer,
    layer: Layer,
    smoke: bool,
    stored: Config | None,
    path: Path,
    factory: Factory | None,
    trust_code: bool,
) -> tuple[World, EpisodeStore | None]:
    """Defaults depend on whether there are cameras and whether the run is offline, so the config is resolved twice."""
    config = resolve(request, layer, smoke, stored)
    device, source, origin = choose_device(config.training.device), None, None
    if config.dataset.data_dir:
        copied = stored is not None and (path / "episodes").exists()
        source = open_dataset(str(path) if copied else config.dataset.data_dir)
        spec = source.spec
        named = merge(request, layer).get("env", {}).get("id")
        recorded = only_origin(source.origin).get("env", {}).get("id")
        if stored is None and named in (None, recorded):
            origin = (
                only_origin(source.origin) if recorded and (factory or recorded != FROM_PYTHON) else {"env": {"id": ""}}
            )
    else:
        probe = dataclasses.replace(config, env=dataclasses.replace(config.env, parallel=False))
        with closing(make_real_env(probe, 1, 0, device, factory)) as env:
            spec = env.spaces.spec
            if env.num_envs > 1:  # The factory makes a vector environment.
                layer = merge(layer, {"env": {"num_envs": env.num_envs}})
    traits = ["with_cameras"] * bool(spec.cameras) + ["offline"] * bool(source)
    config = resolve(request, layer, smoke, stored, traits, origin)
    if source and origin and named is None:
        require_trust(dataclasses.replace(Config(), env=config.env), source.path, trust_code, models=False)
    return World(path, config, spec, device, factory), source


def _train(
    world: World, stored: Config | None, source: EpisodeStore | None, display: Progress, held: ExitStack
) -> None:
    """Whatever can be refused comes before the folder is touched. `held` keeps the folder's lock afterwards."""
    config, path = world.config, world.path
    models = build_models(config, world.spec)
    changes = check_resumable(stored, config, path) if stored else {}
    checkpoints = Checkpoints(path / "checkpoints", config.training.keep_checkpoints)
    if not checkpoints.paths():
        load_initial_weights(config, models)
    if source and config.env.id:
        world.make_env(1, 0).close()
    held.enter_context(locked(path))
    state = checkpoints.newest()
    if state and "env.steps" in changes and not source and config.env.steps < state["env_steps"]:
        raise UserError(f"env.steps is {config.env.steps}, but the run has made {state['env_steps']} already.")
    remember(config)
    checkpoints.folder.mkdir(exist_ok=True)
    write_text(path / "config.yaml", to_yaml(config))
    subject = f"the episodes of {config.dataset.data_dir}" if source else config.env.id
    logger.info("Training on %s, with device %s, into %s", subject, world.device.type, path)
    warn_of_idle_keys(config)
    for key, (old, new) in changes.items():
        logger.info("%s changes from %s to %s", key, old, new)
    with ExitStack() as stack:
        env = None
        if source is None:
            seed = derive_seed(config.training.global_seed, "training")
            env = stack.enter_context(closing(world.make_env(config.env.num_envs, seed)))
            env.spaces.announce()
        elif not (path / "episodes").exists():
            copy_split(source, path / "episodes", path / "heldout")
        training = AgentTraining(world, models, env, Loop(config.training, path, checkpoints), display)
        if state:
            training.resume(state)
        training.run()


def _new_folder(recipe: str) -> Path:
    while (path := Path("runs") / f"{Path(recipe).name}-{time.strftime('%Y%m%d-%H%M%S')}").exists():
        time.sleep(0.2)
    return path


def _stored_config(path: Path, trust_code: bool) -> Config | None:
    # A user's own config.yaml does not make its folder a run.
    if (path / "config.yaml").is_file() and ((path / "checkpoints").is_dir() or (path / "episodes").is_dir()):
        return read_config(path, trust_code)
    if holds_files(path):
        raise UserError(f"{path} holds other files and no run. Give --out a new or an empty folder.")
    return None
