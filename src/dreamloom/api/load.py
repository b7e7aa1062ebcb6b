"""Opening a run folder."""

import dataclasses
import re
from pathlib import Path

from dreamloom.config.catalog import IMAGE_RECIPES, LANGUAGE_RECIPES
from dreamloom.config.checks import check_settable, checked
from dreamloom.config.layers import DEFAULTS, Layer, Overrides, apply_layer, merge, parse_overrides, read_stored_layer
from dreamloom.config.resolve import read_request, resolve
from dreamloom.config.schema import Config
from dreamloom.config.sharing import left_out, require_given
from dreamloom.core.errors import UserError
from dreamloom.core.imports import import_extra
from dreamloom.core.seeds import seeded
from dreamloom.envs.single import FROM_PYTHON, Factory
from dreamloom.language.agent import LanguageAgent
from dreamloom.language.dialogue import DialogueRunner
from dreamloom.recipes.agents.run import AgentRun
from dreamloom.recipes.images.pretrained import PretrainedRun
from dreamloom.recipes.images.run import ImageRun
from dreamloom.recipes.language.building import build_agent, build_task
from dreamloom.recipes.language.run import LanguageRun
from dreamloom.runs.local_models import recall_folders
from dreamloom.runs.run import StoredRun
from dreamloom.runs.trust import require_trust
from dreamloom.training.checkpoints import EXPORTED_WEIGHTS, is_export


def read_config(path: Path, trust_code: bool) -> Config:
    """Read a stored config. `${...}` is not expanded, since a run is untrusted input."""
    layer = recall_folders(path, read_stored_layer(path / "config.yaml"))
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
