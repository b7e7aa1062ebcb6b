"""Starting or resuming a run in its folder."""

import errno
import logging
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import filelock

from dreamloom.core.config import Overrides, parse_overrides, to_yaml
from dreamloom.core.devices import choose_device
from dreamloom.core.errors import NonFiniteError, UserError
from dreamloom.core.files import PARTIAL_PREFIX, write_text
from dreamloom.core.schema import Config
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.envs.make import make_real_env
from dreamloom.recipes.agent import AgentTraining
from dreamloom.recipes.models import build_models, load_initial_weights
from dreamloom.recipes.resolve import check_resumable, read_request, resolve, warn_of_idle_keys
from dreamloom.recipes.run import Run, read_config
from dreamloom.recipes.trust import remember
from dreamloom.report.progress import Progress, showing
from dreamloom.report.scores import describe_scores
from dreamloom.training.checkpoints import Checkpoints

logger = logging.getLogger(__name__)

LOCK_FILE = ".lock"


def train(
    recipe: str | Path,
    overrides: Overrides = None,
    out: str | Path | None = None,
    *,
    smoke: bool = False,
    trust_code: bool = False,
    progress: bool = True,
) -> Run:
    """Train a packaged recipe or a YAML file, evaluate the result, and return it.

    `overrides` is a list such as `["env.steps=50000"]`, or a dict. An `out` that holds a run is resumed; the default
    is a new folder under `runs/`. `smoke` shrinks every stage to seconds. `progress=False` prints nothing.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("An agent trains in one process. Start it without torchrun or accelerate launch.")
    request, layer = read_request(recipe), parse_overrides(overrides)
    path = Path(out).expanduser() if out else _new_folder(request["recipe"])
    with showing(progress) as display, _explaining_failures(path):
        stored = _stored_config(path, trust_code)
        config = resolve(request, layer, smoke, stored)
        with seeded(config.training.global_seed):
            scores, files, run = _train(config, stored, path, display)
    if progress:
        print(describe_scores(scores), f"The run is in {path}:", *(f"  {file}" for file in files), sep="\n")
    return run


def _train(config: Config, stored: Config | None, path: Path, display: Progress) -> tuple[dict, list[Path], Run]:
    seed, device = derive_seed(config.training.global_seed, "training"), choose_device(config.training.device)
    # Whatever can be refused comes before the folder is touched.
    with closing(make_real_env(config, config.env.num_envs, seed, device)) as env:
        models = build_models(config, env.spaces.spec)
        changes = check_resumable(stored, config, path) if stored else {}
        checkpoints = Checkpoints(path / "checkpoints", config.training.keep_checkpoints)
        if not checkpoints.paths():
            load_initial_weights(config, models)
        with _locked(path):
            state = checkpoints.newest()
            if state and "env.steps" in changes and config.env.steps < state["experience"]["steps"]:
                raise UserError(
                    f"env.steps is {config.env.steps}, but the run has made {state['experience']['steps']}."
                )
            remember(config)
            checkpoints.folder.mkdir(exist_ok=True)
            write_text(path / "config.yaml", to_yaml(config))
            logger.info("Training on %s (%s) into %s", config.env.id, device.type, path)
            env.spaces.announce()
            warn_of_idle_keys(config)
            for key, (old, new) in changes.items():
                logger.info("%s changes from %s to %s", key, old, new)
            training = AgentTraining(config, models, env, path, checkpoints, display)
            if state:
                training.resume(state)
            training.run()
            display.close()
            logger.info("Evaluating")
            run = Run(path, config)
            return (*run._conclude(), run)


def _new_folder(recipe: str) -> Path:
    while (path := Path("runs") / f"{Path(recipe).name}-{time.strftime('%Y%m%d-%H%M%S')}").exists():
        time.sleep(0.2)
    return path


def _stored_config(path: Path, trust_code: bool) -> Config | None:
    # A user's own config.yaml does not make its folder a run.
    if (path / "config.yaml").is_file() and ((path / "checkpoints").is_dir() or (path / "episodes").is_dir()):
        return read_config(path, trust_code)
    if path.is_file():
        raise UserError(f"{path} is a file. Give --out a folder.")
    if path.is_dir() and any(
        not entry.name.startswith((LOCK_FILE, PARTIAL_PREFIX, ".DS_Store"))
        for entry in path.rglob("*")
        if entry.is_file()
    ):
        raise UserError(f"{path} holds other files and no run. Give --out a new or an empty folder.")
    return None


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends."""
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is training in {path}. Wait for it, or use another --out.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _explaining_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except NonFiniteError as error:
        raise NonFiniteError(f"{error} The last good checkpoint in {path} is intact.") from None
    except KeyboardInterrupt:
        if Checkpoints(path / "checkpoints").paths():
            logger.info("Stopped, and saved. To resume, train again with --out %s", path)
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "Free some space and train again with the same --out, to resume from the last checkpoint."
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT):
            if not (
                error.filename and {path, *path.parents} & {Path(error.filename), *Path(error.filename).parents[:2]}
            ):
                raise
            advice = "Give --out a folder that you can write to."
        else:
            raise
        raise UserError(f"Cannot write to {path}: {error.strerror}. {advice}") from None
