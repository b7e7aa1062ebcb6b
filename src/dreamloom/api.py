"""`train` and `load`: starting, resuming and opening a run."""

import dataclasses
import functools
import logging
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from dreamloom.agents.job import AgentJob
from dreamloom.agents.run import AgentRun
from dreamloom.config.catalog import IMAGE_RECIPES, LANGUAGE_RECIPES
from dreamloom.config.checks import check_resumable, check_settable, checked, warn_of_unused_keys
from dreamloom.config.layers import (
    DEFAULTS,
    Layer,
    Overrides,
    apply_layer,
    merge,
    parse_overrides,
    to_yaml,
)
from dreamloom.config.resolve import read_request, resolve
from dreamloom.config.schema import Config
from dreamloom.config.sharing import left_out, require_given
from dreamloom.core.devices import choose_device, tf32
from dreamloom.core.distributed import Distributed, launched_processes, launched_rank
from dreamloom.core.errors import NonFiniteError, UserError
from dreamloom.core.files import write_text
from dreamloom.core.imports import import_extra
from dreamloom.core.memory import limiting_memory
from dreamloom.core.seeds import seeded
from dreamloom.envs.single import FROM_PYTHON, Factory
from dreamloom.images.job import ImageJob
from dreamloom.images.pretrained import PretrainedRun
from dreamloom.images.run import ImageRun
from dreamloom.language.agent import LanguageAgent
from dreamloom.language.building import build_agent, build_task
from dreamloom.language.dialogue import DialogueRunner
from dreamloom.language.job import LanguageJob
from dreamloom.language.run import LanguageRun
from dreamloom.models.registry import builtin
from dreamloom.report.page import write_report
from dreamloom.report.progress import showing
from dreamloom.report.scores import describe_scores
from dreamloom.report.summary import Summary
from dreamloom.training.building import load_initial_weights
from dreamloom.training.checkpoints import EXPORTED_WEIGHTS, Checkpoints, is_export
from dreamloom.training.folders import RUN, SCORES, check_output, explaining_failures, is_run, writing
from dreamloom.training.job import Job, Request
from dreamloom.training.local_models import recall_folders
from dreamloom.training.loop import Loop, init_distributed
from dreamloom.training.migrations import read_stored_config, upgrade_config, with_newer_params
from dreamloom.training.run import Run, StoredRun
from dreamloom.training.tracking import Tracker, import_wandb, tracking
from dreamloom.training.trust import mark_trusted, require_trust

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
        file, layer = upgrade_config(read_request(recipe)), parse_overrides(overrides)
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


def read_config(path: Path, trust_code: bool) -> Config:
    """Read a stored config. `${...}` is not expanded, since a run is untrusted input."""
    layer = recall_folders(path, read_stored_config(path / "config.yaml"))
    try:
        config = checked(layer)
    except UserError as error:
        raise UserError(f"{path / 'config.yaml'} is not valid. {error}") from None
    require_trust(config, path, trust_code)
    return config


def models_of_runs(asked: Layer, trust_code: bool) -> Layer:
    """Return the `target` and `params` of each model whose `ckpt` names a run, as a layer.

    Outside the control recipes only `stage_1` and a `warp` model are taken over, since the other models' `params`
    depend on the recipe. An RAEv2 file, whose defaults are of no recipe, also takes `stage_2`.
    """
    inherited = {}
    count = 3 if str(asked["recipe"]).startswith("control") else 2 if DEFAULTS in asked else 1
    for index, name in enumerate(("stage_1", "stage_2", "policy")[: max(count, 2)]):
        section = asked.get(name)
        folder = Path(str(section.get("ckpt"))).expanduser() if isinstance(section, dict) else None
        if folder and (folder / "config.yaml").is_file():
            theirs = getattr(read_config(folder, trust_code), name)
            params = {key: value for key, value in theirs.params.items() if not key.endswith("_path")}
            if index < count or theirs.target == "warp":
                inherited[name] = {"target": theirs.target, "params": params}
    return inherited


def _find(name: str) -> Path:
    """Return a run's folder. `hf://owner/name`, or `owner/name` where no folder `owner` exists, is downloaded."""
    path, repository = Path(name).expanduser(), re.fullmatch(r"(hf://?)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", name)
    if not repository or (not repository[1] and Path(repository[2]).parent.exists()):
        return path
    hub = import_extra("huggingface_hub", "export", f"{name} is no folder, and fetching it from Hugging Face")
    try:
        wanted = ["config.yaml", EXPORTED_WEIGHTS, "eval/scores.json"]
        path = Path(hub.snapshot_download(repository[2], revision=repository[3], allow_patterns=wanted))
    except Exception as error:  # Network and file errors share no base class.
        raise UserError(
            f"{name} is not a run: there is no such folder, and it cannot be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name, your connection and, if it is private, 'hf auth login'."
        ) from None
    if not ((path / "config.yaml").is_file() and is_export(path)):
        raise UserError(f"The repository {name} holds no export. 'dreamloom export' writes what to upload.")
    return path


def load(
    run: str | Path, overrides: Overrides = None, *, env: Factory | None = None, trust_code: bool = False
) -> StoredRun:
    """Open a run folder, an export, or a Hugging Face repository that holds one, such as "owner/name".

    A YAML file of an image recipe, such as RAEv2's sampling configs, opens too if it names weights for every model.
    `overrides` may set how it is evaluated and sampled, and the device.
    `env` is a function that makes the real environment to evaluate in, in place of `env.id`. A run that names code
    outside dreamloom opens only if you trained it on this machine or pass `trust_code=True`.
    """
    if (file := Path(run).expanduser()).suffix.lower() in (".yaml", ".yml") and not file.is_dir():
        return _pretrained_run(file, parse_overrides(overrides), trust_code)
    path = _find(str(run))
    if not (path / "config.yaml").is_file():
        reason = "it has no config.yaml" if path.is_dir() else "there is no such folder"
        raise UserError(f"{path} is not a run: {reason}. Give the folder that 'dreamloom train' wrote.")
    stored = read_config(path, trust_code)
    # These belong to the machine that trained the run.
    stored.training.device, stored.eval.eval_dir = "cpu" if stored.training.device == "cpu" else "auto", None
    if env is not None:
        stored.env.id = FROM_PYTHON
    config = checked(apply_layer(dataclasses.asdict(stored), parse_overrides(overrides)))
    images, language = stored.recipe in IMAGE_RECIPES, stored.recipe in LANGUAGE_RECIPES
    settable = (ImageRun if images else LanguageRun if language else AgentRun).SETTABLE
    withheld = [pattern for key in left_out(stored) for pattern in (key, f"{key}.*")]
    check_settable(stored, config, (*settable, *withheld), "A trained run cannot change")
    require_given(config, "*", "!task.*", "!dataset.*", "!repa.*")
    if language:
        return _language_run(path, config, env, trust_code)
    return ImageRun(path, config) if images else AgentRun(path, config, env)


def _pretrained_run(path: Path, overrides: Layer, trust_code: bool) -> PretrainedRun:
    file = read_request(path, trains=False)
    if file["recipe"] not in IMAGE_RECIPES or "format_version" in file:
        raise UserError(f"{path} is not a run, but a config. Give the folder that 'dreamloom train' wrote.")
    config = resolve(file, overrides, False, origin=models_of_runs(merge(file, overrides), trust_code))
    require_trust(config, path, trust_code)
    return PretrainedRun(path, config)


def _language_run(path: Path, config: Config, env: Factory | None, trust_code: bool) -> LanguageRun:
    def open_runner(agent: LanguageAgent) -> DialogueRunner:
        return DialogueRunner(
            build_task(config, env, lambda simulator: load(simulator, trust_code=trust_code)), agent, config.task
        )

    with seeded(0):  # Building draws initial weights, which must not advance the caller's generators.
        return LanguageRun(path, config, build_agent(config), open_runner)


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
            media = Summary.read(path, scores).media(config.wandb.with_data)
            tracker.conclude(scores, [*media, *(file for file in files if file.stem == "learning_curve")])
    return run, "\n".join([describe_scores(scores, path), f"The run is in {path}:", *(f"  {file}" for file in files)])


def _train(job: Job, request: Request, held: ExitStack) -> tuple[Distributed, Tracker | None]:
    """Run all checks, then write the folder and train. `held` keeps the tracker afterwards."""
    config, path = job.config, request.path
    changes = (
        check_resumable(with_newer_params(request.stored, config, builtin), config, path, job.fixed)
        if request.stored
        else {}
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
