"""Training the language agent: resolve the config, open the task, build the agent, and run the trainer."""

import logging
from collections.abc import Callable
from contextlib import closing

from dreamloom.config.layers import Layer, merge, section_of
from dreamloom.config.resolve import ConfigLayers
from dreamloom.config.schema import freeze
from dreamloom.config.updates import micro_batch_size, update_config
from dreamloom.core.distributed import launched_processes
from dreamloom.core.seeds import set_seed
from dreamloom.envs.single import Factory
from dreamloom.language.building import build_agent, build_task, resolve_targets, trained_parts
from dreamloom.language.dialogue import DialogueRunner
from dreamloom.language.run import LanguageRun
from dreamloom.language.trainer import STAGES, LanguageTrainer
from dreamloom.report.progress import Progress
from dreamloom.training.building import pinned, read_ckpt
from dreamloom.training.run import Run
from dreamloom.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

MEMGEN_SETTINGS = {
    "memory": {"supervised_updates": 220, "trigger_updates": 16, "mid_reply_rate": 0.1},
    "weaver": {"training": {"scheduler": {"base_lr": 5e-3, "final_lr": 1e-4}}},
}
PATH_PARAMS = ("documents", "simulator")
UNUSED_KEYS = (
    *(f"{section}.*" for section in ("agent", "stage_?", "policy", "planner", "transport", "sampler", "conditioning")),
    *(f"{section}.*" for section in ("distill", "guidance", "repa", "gan", "features", "misc", "eval", "dataset")),
    *(f"!eval.{key}" for key in ("kind", "episodes", "seed", "num_samples", "batch_size", "eval_dir", "eval_model")),
    *(f"!dataset.{key}" for key in ("data_dir", "split", "subsets", "heldout", "seed")),
    *(f"training.{key}" for key in ("compile", "cuda_graphs", "fsdp", "num_workers", "sample_every")),
    "training.checkpoint_interval",
    "training.keep_interval_checkpoints",
    *(f"env.{key}" for key in ("steps", "num_envs", "keys", "parallel")),
)
UNUSED_BY_TASK = {
    "reasoning_gym": ("env.*", "dataset.data_dir"),
    "textarena": ("env.*", "dataset.data_dir"),
    "gymnasium": ("dataset.data_dir",),
    **dict.fromkeys(("table", "gsm8k", "search"), ("env.*",)),
}
# On resuming, the data may grow: adding problems does not move others between splits.
FIXED = ("reasoner.model_name", "dataset.seed", "dataset.heldout", "dataset.split")


def train_language(
    layers: ConfigLayers, folder: RunFolder, progress: Progress, factory: Factory | None, load: Callable[[str], Run]
) -> LanguageRun:
    """Train the agent. `load` opens the run of a learned simulator that a task names."""
    if not folder.stored:
        layers = layers.for_data(origin=_implied_task(layers.asked) | _implied_weaver(layers.asked))
    config = layers.resolve()
    set_seed(config.training.global_seed)
    config.reasoner.model_name = pinned(config.reasoner.model_name)
    if "model_name" in config.weaver.params:
        config.weaver.params["model_name"] = pinned(config.weaver.params["model_name"])
    config.dataset.data_dir = pinned(config.dataset.data_dir)
    for key, value in config.task.params.items():
        if key in PATH_PARAMS or (key == "heldout" and "." in str(value)):
            config.task.params[key] = pinned(value)
    resolve_targets(config)
    freeze(config)
    layers.refuse_unused(config, UNUSED_KEYS + UNUSED_BY_TASK.get(config.task.target, ()))
    folder.check(config, FIXED)
    for section in STAGES:
        micro_batch_size(update_config(config, section), launched_processes())
    runner = DialogueRunner(build_task(config, factory, load), build_agent(config), config.task)
    subject = f"the task {config.task.params.get('name', config.task.target)}"
    if runner.questions:
        subject += " ({:,} problems, and {:,} held out)".format(*map(len, runner.questions.problems.values()))
    else:  # Validate the first observation before the run folder is written.
        with closing(runner):
            runner.prompt([], runner.play_with([0], "heldout", lambda env: None)[0].observation)
    with folder.training(config, trained_parts(runner.agent), subject) as loop, closing(runner):
        trainer = LanguageTrainer(runner, config, loop, progress)
        if state := folder.state:
            logger.info("Resuming from step %d", state["step"])
            loop.restore(state)
        trainer.run()
    return LanguageRun(folder.path, config, runner.agent, lambda agent: runner)


def _implied_task(requested: Layer) -> Layer:
    """Select the task that `env.id` or `dataset.data_dir` implies, if either is set."""
    for section, key, target in (("env", "id", "gymnasium"), ("dataset", "data_dir", "table")):
        if isinstance(requested.get(section), dict) and requested[section].get(key):
            return {"task": {"target": target}}
    return {}


def _implied_weaver(requested: Layer) -> Layer:
    """Return the defaults of a target other than `kv_weaver`.

    A separate model implies MemGen's weaver, and so does a `ckpt` with its projection.
    """
    section = section_of(requested, "weaver")
    if (target := section.get("target")) is None:
        weights = read_ckpt("weaver", ckpt) if (ckpt := section.get("ckpt")) and isinstance(ckpt, str) else {}
        if "model_name" in section_of(section, "params") or "projection.weight" in weights:
            target = "weaver"
    if target in (None, "kv_weaver"):
        return {}
    return merge({} if requested.get("inherit") is False else MEMGEN_SETTINGS, {"weaver": {"target": target}})
