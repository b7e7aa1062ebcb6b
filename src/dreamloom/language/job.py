"""Setting up the language agent's training."""

import logging
from contextlib import closing
from typing import Any

from dreamloom.config.layers import Layer, merge, section_of
from dreamloom.config.schema import freeze
from dreamloom.config.updates import micro_batch_size, update_config
from dreamloom.core.distributed import launched_processes
from dreamloom.language.building import build_agent, build_task, resolve_targets, trained_parts
from dreamloom.language.dialogue import DialogueRunner
from dreamloom.language.run import LanguageRun
from dreamloom.language.trainer import STAGES, LanguageTrainer
from dreamloom.report.progress import Progress
from dreamloom.training.building import pinned, read_ckpt
from dreamloom.training.job import Request
from dreamloom.training.loop import Loop

logger = logging.getLogger(__name__)

MEMGEN_SETTINGS = {
    "memory": {"supervised_updates": 220, "trigger_updates": 16, "mid_reply_rate": 0.1},
    "weaver": {"training": {"scheduler": {"base_lr": 5e-3, "final_lr": 1e-4}}},
}
PATH_PARAMS = ("documents", "simulator")
UNUSED_KEYS = (
    *(f"{section}.*" for section in ("agent", "stage_?", "policy", "planner", "transport", "sampler", "conditioning")),
    *(f"{section}.*" for section in ("guidance", "repa", "gan", "features", "misc", "eval", "dataset")),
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


class LanguageJob:
    fixed: tuple[str, ...] = ("reasoner.model_name", "dataset.seed", "dataset.heldout", "dataset.split")

    def __init__(self, request: Request) -> None:
        requested = merge(request.file, request.overrides)
        implied = {} if request.stored else _implied_task(requested) | _implied_weaver(requested)
        self.config = config = request.resolve(origin=implied)
        self.path, self.unused_keys = request.path, UNUSED_KEYS + UNUSED_BY_TASK.get(config.task.target, ())
        config.reasoner.model_name = pinned(config.reasoner.model_name)
        if "model_name" in config.weaver.params:
            config.weaver.params["model_name"] = pinned(config.weaver.params["model_name"])
        config.dataset.data_dir = pinned(config.dataset.data_dir)
        for key, value in config.task.params.items():
            if key in PATH_PARAMS or (key == "heldout" and "." in str(value)):
                config.task.params[key] = pinned(value)
        resolve_targets(config)
        freeze(config)
        for section in STAGES:
            micro_batch_size(update_config(config, section), launched_processes())
        task = build_task(config, request.factory, request.load)
        self.runner = DialogueRunner(task, build_agent(config), config.task)
        self.modules = trained_parts(self.runner.agent)
        self.description = f"the task {config.task.params.get('name', config.task.target)}"
        if self.runner.questions:
            counts = [len(problems) for problems in self.runner.questions.problems.values()]
            self.description += " ({:,} problems, and {:,} held out)".format(*counts)
        else:  # Validate the first observation before the run folder is created.
            with closing(self.runner):
                self.runner.prompt([], self.runner.play_with([0], "heldout", lambda env: None)[0].observation)

    def check_resume(self, state: dict[str, Any], changes: dict[str, Any]) -> None:
        """Allow the data to grow: adding problems does not move others between splits."""

    def train(self, loop: Loop, state: dict[str, Any] | None, progress: Progress) -> None:
        with closing(self.runner):
            trainer = LanguageTrainer(self.runner, self.config, loop, progress)
            if state:
                logger.info("Resuming from step %d", state["step"])
                loop.restore(state)
            trainer.run()

    def open(self) -> LanguageRun:
        return LanguageRun(self.path, self.config, self.runner.agent, lambda agent: self.runner)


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
