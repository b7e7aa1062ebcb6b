"""Starting or resuming a run in its folder."""

import functools
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from dreamloom.api.load import load, models_of_runs, read_config
from dreamloom.config.catalog import IMAGE_RECIPES, LANGUAGE_RECIPES
from dreamloom.config.checks import check_resumable, warn_of_unused_keys
from dreamloom.config.layers import Overrides, merge, parse_overrides, to_yaml
from dreamloom.config.resolve import read_request
from dreamloom.config.schema import Config
from dreamloom.core.devices import choose_device, tf32
from dreamloom.core.distributed import Distributed, launched_processes, launched_rank
from dreamloom.core.errors import NonFiniteError, UserError
from dreamloom.core.files import write_text
from dreamloom.core.memory import limiting_memory
from dreamloom.core.seeds import seeded
from dreamloom.envs.single import FROM_PYTHON, Factory
from dreamloom.recipes.agents.job import AgentJob
from dreamloom.recipes.images.job import ImageJob
from dreamloom.recipes.language.job import LanguageJob
from dreamloom.report.page import write_report
from dreamloom.report.progress import showing
from dreamloom.report.scores import describe_scores
from dreamloom.report.summary import Summary
from dreamloom.runs.building import load_initial_weights
from dreamloom.runs.folders import RUN, SCORES, check_output, explaining_failures, is_run, writing
from dreamloom.runs.job import Job, Request
from dreamloom.runs.registry import with_newer_params
from dreamloom.runs.run import Run
from dreamloom.runs.trust import mark_trusted
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.loop import Loop, init_distributed
from dreamloom.training.tracking import Tracker, import_wandb, tracking

logger = logging.getLogger(__name__)

JOBS: dict[str, Callable[[Request], Job]] = {
    **dict.fromkeys(IMAGE_RECIPES, ImageJob),
    **dict.fromkeys(LANGUAGE_RECIPES, LanguageJob),
}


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
    if launched_processes() > 1 and not out:
        raise UserError("Several processes need one folder to share. Give --out.")
    if env is not None and not callable(env):
        raise UserError("env must be a function that makes an environment, such as env=lambda: MyEnv().")
    progress = progress and launched_rank() == 0
    with showing(progress) as display, limiting_memory():
        file, layer = read_request(recipe), parse_overrides(overrides)
        if env is not None:
            layer = merge(layer, {"env": {"id": FROM_PYTHON}})
        path = Path(out).expanduser() if out else _new_folder(file["recipe"])
        with writing(path, RUN) if launched_rank() == 0 else explaining_failures(path):
            stored = _stored_config(path, trust_code)
            inherited = {} if stored else models_of_runs(merge(file, layer), trust_code)
            open_run = functools.partial(load, trust_code=trust_code)
            request = Request(path, file, layer, smoke, stored, inherited, env, trust_code, display, open_run)
            try:
                run, summary = _run(request)
            except NonFiniteError as error:
                raise NonFiniteError(f"{error} The last good checkpoint in {path} is intact.") from None
            except KeyboardInterrupt:
                if Checkpoints(path / "checkpoints").paths():
                    logger.info("Stopped, and saved. To resume, train again with --out %s", path)
                raise
    if progress:
        print(summary)
    return run


def _run(request: Request) -> tuple[Run, str]:
    config, path = request.resolve(), request.path
    if request.stored and request.stored.recipe != config.recipe:
        raise UserError(f"The run in {path} cannot change recipe from {request.stored.recipe}. Train into a new --out.")
    if config.eval.eval_dir:
        check_output(Path(config.eval.eval_dir).expanduser(), SCORES, "eval.eval_dir")
    with seeded(config.training.global_seed), ExitStack() as held:
        job = JOBS.get(config.recipe, AgentJob)(request)
        dist, tracker = _train(job, request, held)
        request.progress.close()
        logger.info("Evaluating")
        run = job.open()
        scores, files = run.conclude(dist)
        if dist.is_main:
            files.append(write_report([Summary.read(path, scores)], path / "report.html"))
        if tracker:
            tracker.conclude(scores, files)
    return run, "\n".join([describe_scores(scores, path), f"The run is in {path}:", *(f"  {file}" for file in files)])


def _train(job: Job, request: Request, held: ExitStack) -> tuple[Distributed, Tracker | None]:
    """Run all checks, then write the folder and train. `held` keeps the tracker afterwards."""
    config, path = job.config, request.path
    changes = (
        check_resumable(with_newer_params(request.stored, config), config, path, job.fixed) if request.stored else {}
    )
    checkpoints = request.checkpoints
    checkpoints.keep = config.training.keep_checkpoints
    if config.wandb.enabled:
        import_wandb()
    if not checkpoints.paths():
        load_initial_weights(config, job.modules)
    dist = init_distributed(config.training)
    state = request.state
    if state:
        job.check_resume(state, changes)
    if dist.is_main:
        mark_trusted(config)
        checkpoints.folder.mkdir(exist_ok=True)
        write_text(path / "config.yaml", to_yaml(config))
        device = choose_device(config.training.device).type + (f" in {dist.size} processes" if dist.size > 1 else "")
        logger.info("Training on %s, with device %s, into %s", job.description, device, path)
        warn_of_unused_keys(config, job.unused_keys)
        for key, (old, new) in changes.items():
            logger.info("%s changes from %s to %s", key, old, new)
    dist.wait()
    tracker = held.enter_context(tracking(config, path)) if config.wandb.enabled and dist.is_main else None
    loop = Loop(config.training, path, checkpoints)
    if state is None:
        loop.log.start_over()
    if tracker:
        loop.log.on_write = tracker.write
    with tf32(loop.device):
        job.train(loop, state, request.progress)
    return dist, tracker


def _new_folder(recipe: str) -> Path:
    while (path := Path("runs") / f"{Path(recipe).name}-{time.strftime('%Y%m%d-%H%M%S')}").exists():
        time.sleep(0.2)
    return path


def _stored_config(path: Path, trust_code: bool) -> Config | None:
    if not is_run(path):
        return None
    if not (path / "config.yaml").is_file():
        raise UserError(f"The run in {path} has lost its config.yaml. Restore it from a copy.")
    return read_config(path, trust_code)
