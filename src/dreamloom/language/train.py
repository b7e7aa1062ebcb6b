"""Training the language agent: the weaver by supervised learning and by GRPO, then the trigger by GRPO."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from dreamloom.config.layers import merge, section_of
from dreamloom.config.registry import TASKS, TRIGGERS, WEAVERS
from dreamloom.config.resolve import ConfigLayers, pinned
from dreamloom.config.schema import Config, freeze
from dreamloom.config.updates import micro_batch_size, update_config
from dreamloom.core.errors import UserError
from dreamloom.core.launch import launched_processes
from dreamloom.core.seeds import set_seed
from dreamloom.envs.single import Factory
from dreamloom.language.agent import LanguageAgent
from dreamloom.language.dialogue import DialogueRunner, open_task
from dreamloom.language.evaluation import estimate_seconds
from dreamloom.language.objectives import Grpo, ProblemSampler, Supervised
from dreamloom.language.run import LanguageRun
from dreamloom.language.tasks.base import Questions
from dreamloom.report.progress import Pace, Progress, TimeLeft
from dreamloom.training.checkpoints import is_checkpoint, newest_state
from dreamloom.training.learner import Learner, Objective
from dreamloom.training.loop import Loop
from dreamloom.training.run import Run
from dreamloom.training.run_folder import RunFolder

logger = logging.getLogger(__name__)

# Progress titles, keyed by the config section with the stage's `training` keys.
STAGES = {"weaver": "fitting the weaver", "grpo": "training the weaver by GRPO", "trigger": "training the trigger"}
UNUSED_KEYS = (
    "*.*",
    *(f"!{name}.*" for name in ("reasoner", "task", "memory", "weaver", "trigger", "grpo", "training", "wandb")),
    *(f"!eval.{key}" for key in ("kind", "episodes", "seed", "num_samples", "batch_size", "eval_dir", "eval_model")),
    *(f"training.{key}" for key in ("compile", "cuda_graphs", "fsdp", "num_workers", "sample_every")),
    *("training.checkpoint_interval", "training.keep_interval_checkpoints", "*training.epochs"),
)
# The keys that a task uses if its constructor takes this argument.
KEYS_BY_ARGUMENT = {
    "dataset": [f"!dataset.{key}" for key in ("data_dir", "split", "subsets", "heldout", "seed", "strict")],
    "make_env": ["!env.*", *(f"env.{key}" for key in ("steps", "num_envs", "keys", "parallel", "autoreset"))],
}
# On resuming, the data may grow: adding problems does not move others between splits.
FIXED = ("reasoner.model_name", "dataset.seed", "dataset.heldout", "dataset.split")


def train_language(
    layers: ConfigLayers, folder: RunFolder, progress: Progress, factory: Factory | None, load: Callable[[str], Run]
) -> LanguageRun:
    """Train the agent. `load` opens the run of a learned simulator that a task names."""
    config = _resolve(layers, folder)
    set_seed(config.training.global_seed)
    task, trained = open_task(config, factory, load), _trained_problems(config, folder)
    subject, source = f"the task {config.task.params.get('name', config.task.target)}", getattr(task, "source", None)
    layers.refuse_unused(config, getattr(source, "unused_keys", ()))
    if config.memory.supervised_updates and getattr(source, "lacks_replies", False):
        advice = "Set task.params.solution_column, or memory.supervised_updates=0"
        raise UserError(f"The answers are lists, such as tests, and no replies to learn. {advice}.")
    if isinstance(task, Questions):
        task.compare(trained, folder.state["problem_sampler"]["digest"] if folder.state else None)
        subject += " ({:,} problems, and {:,} held out)".format(*map(len, task.problems.values()))
    runner = DialogueRunner(task, LanguageAgent(config), config.task)
    with closing(runner):  # Check the first observation before the run folder is written.
        runner.prompt([], runner.play([0], "heldout", lambda env: None)[0].observation)
    with folder.training(config, runner.agent.modules, subject) as loop, closing(runner):
        _train_stages(ProblemSampler(runner, config, loop.dist, trained), loop, folder.state, progress)
    return LanguageRun(folder.path, config, runner.agent, lambda: task)


def _resolve(layers: ConfigLayers, folder: RunFolder) -> Config:
    """Return the checked config.

    Without a `target`, `env.id` or `dataset.data_dir` chooses the task, and a second model the weaver that runs on one.
    """
    if not folder.stored:
        asked = merge(layers.origin, layers.asked)
        has_env, has_data = section_of(asked, "env").get("id"), section_of(asked, "dataset").get("data_dir")
        task = {"task": {"target": "gymnasium" if has_env else "table"}} if has_env or has_data else {}
        weaver = section_of(asked, "weaver")
        target = weaver.get("target", "weaver" if "model_name" in section_of(weaver, "params") else "kv_weaver")
        traits = [] if target == "kv_weaver" else ["other_weavers"]
        layers = layers.for_data(traits, task | {"weaver": {"target": target}})
    config = layers.resolve()
    config.reasoner.model_name = pinned(config.reasoner.model_name)
    config.dataset.data_dir = pinned(config.dataset.data_dir)
    for params in (config.weaver.params, config.task.params):
        for key, value in params.items():
            if key in ("model_name", "documents", "simulator") or (key == "heldout" and "." in str(value)):
                params[key] = pinned(value)
    for targets in (WEAVERS, TRIGGERS):  # These accept only built-in targets.
        if (target := getattr(config, targets.section).target) not in targets.builtin:
            raise UserError(f"{targets.section}.target must be {' or '.join(targets.builtin)}, but is '{target}'.")
    TASKS.resolve(config)
    WEAVERS.resolve(config)
    unused = sum((keys for name, keys in KEYS_BY_ARGUMENT.items() if TASKS.takes(config, name)), list(UNUSED_KEYS))
    if WEAVERS.find(config).mid_reply:
        TRIGGERS.resolve(config)
    elif config.memory.trigger_updates:
        unused += ["memory.trigger_updates", "trigger.*"]
    freeze(config)
    layers.refuse_unused(config, unused)
    folder.check(config, FIXED)
    for section in STAGES:
        micro_batch_size(update_config(config, section), launched_processes())
    return config


def _trained_problems(config: Config, folder: RunFolder) -> set[int]:
    """Return the fingerprints of the problems that a resumed run, or the runs that `ckpt` names, were trained on."""
    paths = [Path(ckpt).expanduser() for ckpt in (config.weaver.ckpt, config.trigger.ckpt) if ckpt]
    runs = (newest_state(path) or {} for path in paths if path.is_dir() or is_checkpoint(path))
    samplers = [state.get("problem_sampler") for state in ([folder.state] if folder.state else runs)]
    return {int(fingerprint) for sampler in samplers if sampler for fingerprint in sampler["trained"]}


def _train_stages(sampler: ProblemSampler, loop: Loop, state: dict[str, Any] | None, progress: Progress) -> None:
    """Run the stages in order, from `state` if it is given. Each stage is one epoch for its scheduler."""
    config, grpo = sampler.config, Grpo(sampler, trigger=False)
    budgets = {"weaver": config.memory.supervised_updates, "grpo": config.memory.grpo_updates}
    objectives: dict[str, Supervised | Grpo] = {"weaver": Supervised(sampler), "grpo": grpo}
    if sampler.runner.agent.trigger:
        budgets["trigger"], objectives["trigger"] = config.memory.trigger_updates, Grpo(sampler, trigger=True)
    learners: dict[str, Learner] = {}
    for name, each in objectives.items():
        objective = Objective(name, each.module, each.batch, each.loss, budgets[name] or 1, False, False)
        shared = learners["weaver"].ema.module if name == "grpo" else None  # Both train the weaver.
        learners[name] = loop.add(objective, update_config(config, name), shared)
        if isinstance(each, Grpo):
            loop.track(f"{name}_reference", each)
    loop.track("problem_sampler", sampler)
    if state:
        logger.info("Resuming from step %d", state["step"])
        loop.restore(state)
    stages = [name for name, budget in budgets.items() if learners[name].updates < budget]
    time_left = TimeLeft(lambda: estimate_seconds(sampler.runner, config) / loop.dist.size)
    with loop.running(lambda: {"step": sum(each.updates for each in learners.values())}):
        for number, name in enumerate(stages, 1):
            if name == "weaver":  # GRPO's reference is the result of supervised training, also of a longer one.
                grpo.reference.clear()
            if name == "trigger":  # Train the trigger with the weaver's EMA weights, which evaluation uses.
                grpo.module.load_state_dict(learners["weaver"].ema.module.state_dict())
            later = {each: budgets[each] for each in stages[number:]}
            pace = Pace(progress, f"stage {number}/{len(stages)}: {STAGES[name]}", loop.seconds, time_left, later)
            _fit(loop, learners[name], objectives[name], budgets[name], pace)
            loop.end_stage(name, sum(each.updates for each in learners.values()))
            loop.save()
        if not loop.checkpoints.paths():
            loop.save()


def _fit(loop: Loop, learner: Learner, objective: Supervised | Grpo, budget: int, pace: Pace) -> None:
    resumed, passes = learner.updates > 0, objective.config.grpo.passes if isinstance(objective, Grpo) else 1
    while learner.updates < budget:
        # No checkpoint falls between the passes over one batch of rollouts, so these need no saving.
        for index in range(min(passes, budget - learner.updates)):
            if isinstance(objective, Grpo):
                objective.start_pass(index)
            loop.update(learner, lambda: learner.updates < budget)
        pace(learner.updates, budget)
        loop.tick()
    if not sum(loop.dist.gather(objective.useful_samples)) and not resumed and loop.dist.is_main:
        cause = "at every problem, all attempts had the same reward. Try an easier task or more attempts"
        logger.warning("Nothing was learned in %s: %s.", STAGES[learner.objective.name], cause)
