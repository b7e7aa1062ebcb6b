"""`train` and `load`: starting, resuming and opening a run."""

import functools
import logging
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dreamloom.agents.released import ReleasedRun, released_config
from dreamloom.agents.run import AgentRun
from dreamloom.agents.train import train_agent, unused_keys
from dreamloom.config.catalog import product_of
from dreamloom.config.checks import check_settable, checked, matches
from dreamloom.config.layers import (
    Layer,
    Overrides,
    apply_layer,
    as_layer,
    changed_keys,
    merge,
    parse_overrides,
    section_of,
)
from dreamloom.config.resolve import ConfigLayers, read_request
from dreamloom.config.schema import Config
from dreamloom.config.sharing import left_out, recall_folders, require_given
from dreamloom.core.errors import NonFiniteError, UserError
from dreamloom.core.launch import launched_processes, launched_rank
from dreamloom.core.memory import limiting_memory
from dreamloom.core.seeds import seeded
from dreamloom.envs.single import FROM_PYTHON, Factory
from dreamloom.images.run import ImageRun
from dreamloom.images.train import train_images
from dreamloom.language.agent import LanguageAgent
from dreamloom.language.dialogue import open_task
from dreamloom.language.run import LanguageRun
from dreamloom.language.train import train_language
from dreamloom.nn.pretrained.hub import downloading, local_file
from dreamloom.report.page import write_report
from dreamloom.report.progress import showing
from dreamloom.report.scores import describe_scores
from dreamloom.report.summary import MEDIA, Summary
from dreamloom.training.checkpoints import EXPORTED_WEIGHTS, Checkpoints, is_export
from dreamloom.training.folders import RUN, explaining_failures, is_run, replacing, writing
from dreamloom.training.logs import Callback
from dreamloom.training.migrations import read_stored_config, upgrade_config
from dreamloom.training.run import Run, StoredRun
from dreamloom.training.run_folder import RunFolder
from dreamloom.training.trust import require_trust

logger = logging.getLogger(__name__)


def train(
    recipe: str | Path,
    overrides: Overrides = None,
    out: str | Path | None = None,
    *,
    env: Factory | None = None,
    callback: Callback | None = None,
    smoke: bool = False,
    trust_code: bool = False,
    progress: bool = True,
) -> Run:
    """Train a packaged recipe or a YAML file, evaluate the result, and return it.

    `overrides` is a list such as `["env.steps=50000"]`, or a dict. An `out` that holds a run is resumed; the default
    is a new folder under `runs/`. `env` is a function that returns a new Gymnasium environment, in place of `env.id`.
    `callback` is called with each row of metrics, as a dict. If it returns True, the run is saved and evaluated as
    it stands. `smoke` shrinks every stage to seconds. `progress=False` prints nothing.
    """
    if launched_processes() > 1 and not out:
        raise UserError("Several processes need one folder to share. Give --out.")
    if env is not None and not callable(env):
        raise UserError("env must be a function that makes an environment, such as env=lambda: MyEnv().")
    if callback is not None and not callable(callback):
        raise UserError("callback must be a function that takes a row of metrics, such as callback=print.")
    progress = progress and launched_rank() == 0
    with showing(progress) as display, limiting_memory():
        file, layer = upgrade_config(read_request(recipe)), parse_overrides(overrides)
        if env is not None:
            layer = merge(layer, {"env": {"id": FROM_PYTHON}})
        name = f"{Path(file['recipe']).name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        path = Path(out).expanduser() if out else Path("runs", name)
        with writing(path, RUN) if launched_rank() == 0 else explaining_failures(path):
            stored = read_config(path, trust_code) if is_run(path) else None
            origin = {} if stored else _models_of_runs(merge(file, layer), trust_code)
            layers = ConfigLayers(file, layer, smoke, stored, origin)
            if stored and stored.recipe != layers.recipe:
                raise UserError(f"The run in {path} cannot change recipe from {stored.recipe}. Train into a new --out.")
            # Training seeds the global generators, and `seeded` restores the caller's afterwards.
            with RunFolder(path, stored, callback) as folder, seeded(0), _explaining_stops(path):
                match product_of(layers.recipe):
                    case "images":
                        run: StoredRun = train_images(layers, folder, display)
                    case "language":
                        opener = functools.partial(load, trust_code=trust_code)
                        run = train_language(layers, folder, display, env, opener)
                    case _:
                        run = train_agent(layers, folder, display, env, trust_code)
                display.close()
                scores, files = _conclude(run, folder)
    if progress:
        verdict = describe_scores(scores, path) if scores else "The run was not evaluated."
        print(verdict, f"The run is in {path}:", *(f"  {file}" for file in files), sep="\n")
    return run


def _conclude(run: StoredRun, folder: RunFolder) -> tuple[dict[str, Any], list[Path]]:
    """Evaluate a run that has finished training, and write its pictures and its report."""
    scores, files = dict[str, Any](), list[Path]()
    if run.config.eval.kind != "none":
        logger.info("Evaluating")
        pictures = [run.path / "media" / name for name in (*MEDIA, "learning_curve.png")]
        with replacing(pictures if folder.dist.is_main else [], run.path):
            scores, files = run.conclude(folder.dist)
    if folder.dist.is_main:
        summary = Summary.read(run.path, scores)
        files.append(write_report([summary], run.path / "report.html"))
        if folder.tracker:
            curves = [file for file in files if file.stem == "learning_curve"]
            folder.tracker.conclude(scores, [*summary.media(run.config.wandb.with_data), *curves])
    return scores, files


def read_config(path: Path, trust_code: bool) -> Config:
    """Read a stored config. `${...}` is not expanded, since a run is untrusted input."""
    if not (path / "config.yaml").is_file():
        if is_run(path):
            raise UserError(f"The run in {path} has lost its config.yaml. Restore it from a copy.")
        reason = "it has no config.yaml" if path.is_dir() else "there is no such folder"
        advice = "Give the folder that 'dreamloom train' wrote, or hf://owner/name for an export on Hugging Face"
        raise UserError(f"{path} is not a run: {reason}. {advice}.")
    layer = recall_folders(path / EXPORTED_WEIGHTS, read_stored_config(path / "config.yaml"))
    try:
        config = checked(layer)
    except UserError as error:
        raise UserError(f"{path / 'config.yaml'} is not valid. {error}") from None
    require_trust(config, path, trust_code)
    return config


def _models_of_runs(asked: Layer, trust_code: bool) -> Layer:
    """Return the `target` and `params` of each model whose `ckpt` names a run, as a layer."""
    inherited = {}
    for name in ("stage_1", "stage_2", "policy", "weaver", "trigger"):
        folder = Path(str(section_of(asked, name).get("ckpt"))).expanduser()
        if not (folder / "config.yaml").is_file():
            continue
        stored = read_config(folder, trust_code)
        if (theirs := getattr(stored, name)).target:
            params = {key: value for key, value in theirs.params.items() if not key.endswith("_path")}
            inherited[name] = {"target": theirs.target, "params": params}
            if name in ("weaver", "trigger"):  # An adapter fits only the model that it was trained on.
                inherited["reasoner"] = {"model_name": stored.reasoner.model_name}
    return inherited


def _find(name: str) -> Path:
    """Return a run's folder. The repository `hf://owner/name` is downloaded first."""
    if not (repository := re.fullmatch(r"hf://?(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", name)):
        return Path(name).expanduser()
    with downloading(name) as hub:
        wanted = ["config.yaml", EXPORTED_WEIGHTS, "eval/scores.json"]
        path = Path(hub.snapshot_download(repository[1], revision=repository[2], allow_patterns=wanted))
    if not ((path / "config.yaml").is_file() and is_export(path)):
        raise UserError(f"The repository {name} holds no export. 'dreamloom export' writes what to upload.")
    return path


def load(
    run: str | Path, overrides: Overrides = None, *, env: Factory | None = None, trust_code: bool = False
) -> StoredRun:
    """Open a run folder, an export, or a Hugging Face repository that holds one, such as "hf://owner/name".

    A file in a run's `checkpoints` opens the run with those weights, as `eval.checkpoint=NAME` does.
    A YAML file of an image recipe, such as RAEv2's sampling configs, opens too if it names weights for every model.
    So does a released agent's `.pt` file, which may be "hf://owner/name/path".
    `overrides` may set how it is evaluated and sampled, and the device.
    `env` is a function that makes the real environment to evaluate in, in place of `env.id`. A run that names code
    outside dreamloom opens only if you trained it on this machine or pass `trust_code=True`.
    """
    if (file := Path(run).expanduser()).suffix.lower() in (".yaml", ".yml") and not file.is_dir():
        return _pretrained_run(file, parse_overrides(overrides), trust_code)
    if file.is_file() and file.resolve().parent.name == "checkpoints" and file.suffix == ".safetensors":
        chosen = merge({"eval": {"checkpoint": file.resolve().stem}}, parse_overrides(overrides))
        return load(file.resolve().parents[1], chosen, env=env, trust_code=trust_code)
    released = file.suffix.lower() in (".pt", ".pth") and not file.is_dir()
    path = local_file(str(run)) if released else _find(str(run))
    stored = released_config(path) if released else read_config(path, trust_code)
    # These belong to the machine that trained the run.
    stored.training.device, stored.eval.eval_dir = "cpu" if stored.training.device == "cpu" else "auto", None
    if env is not None:
        stored.env.id = FROM_PYTHON
    config = checked(apply_layer(as_layer(stored), parse_overrides(overrides)))
    product = product_of(stored.recipe)
    settable = {"agents": AgentRun.SETTABLE, "images": ImageRun.SETTABLE, "language": LanguageRun.SETTABLE}[product]
    withheld = [pattern for key in left_out(stored) for pattern in (key, f"{key}.*")]
    check_settable(stored, config, (*settable, *withheld), "A trained run cannot change")
    require_given(config, "*", "!task.*", "!dataset.*", "!repa.*", "!agent.*")
    if product == "images":
        return ImageRun(path, config)
    if product == "agents":
        opened = (ReleasedRun if released else AgentRun)(path, config, env)
        unused = (*unused_keys(config, opened.agent), *(f"!{pattern}" for pattern in withheld))
        if ignored := [key for key in changed_keys(stored, config) if matches(key, unused)]:
            raise UserError(f"The run in {path} does not use {', '.join(ignored)}. Drop that.")
        return opened
    task = functools.partial(open_task, config, env, functools.partial(load, trust_code=trust_code))
    with seeded(0):  # Building draws initial weights, which must not advance the caller's generators.
        return LanguageRun(path, config, LanguageAgent(config), task)


def _pretrained_run(path: Path, overrides: Layer, trust_code: bool) -> ImageRun:
    file = read_request(path, trains=False)
    if product_of(file["recipe"]) != "images" or "format_version" in file:
        raise UserError(f"{path} is not a run, but a config. Give the folder that 'dreamloom train' wrote.")
    config = ConfigLayers(file, overrides, origin=_models_of_runs(merge(file, overrides), trust_code)).resolve()
    require_trust(config, path, trust_code)
    return ImageRun(path, config)


@contextmanager
def _explaining_stops(path: Path) -> Iterator[None]:
    """Say what is saved when training stops on a NaN or on a signal."""
    try:
        yield
    except NonFiniteError as error:
        raise NonFiniteError(f"{error} The last good checkpoint in {path} is intact.") from None
    except KeyboardInterrupt:
        if Checkpoints(path / "checkpoints").paths():
            logger.info("Stopped, and saved. To resume, train again with --out %s", path)
        raise
