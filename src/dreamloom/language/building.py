"""Building the language agent and its task from a config."""

from collections.abc import Callable

import gymnasium as gym
import torch
from torch import nn

from dreamloom.config.registry import TASKS, TRIGGERS, WEAVERS
from dreamloom.config.schema import Config
from dreamloom.config.sharing import require_given
from dreamloom.core.devices import choose_device, choose_precision
from dreamloom.core.errors import UserError
from dreamloom.envs.single import Factory, make_raw, wrap
from dreamloom.language.agent import LanguageAgent
from dreamloom.language.dialogue import Questions
from dreamloom.language.reader import check_readable
from dreamloom.language.reasoner import Reasoner
from dreamloom.language.tasks.base import DynamicTask, Split, StaticTask
from dreamloom.training.run import Run


def resolve_targets(config: Config) -> None:
    for targets in (WEAVERS, TRIGGERS):  # These accept only built-in targets.
        if (target := getattr(config, targets.section).target) not in targets.builtin:
            raise UserError(f"{targets.section}.target must be {' or '.join(targets.builtin)}, but is '{target}'.")
    TASKS.resolve(config)
    WEAVERS.resolve(config)
    if WEAVERS.find(config).mid_reply:
        TRIGGERS.resolve(config)


def build_agent(config: Config) -> LanguageAgent:
    settings, device = config.reasoner, choose_device(config.training.device)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[choose_precision(config.training.precision, device, True)]
    reasoner = Reasoner(settings.model_name, device, dtype, settings.system_prompt)
    check_readable(reasoner)
    weaver = WEAVERS.build(config, reasoner=reasoner)
    trigger = TRIGGERS.build(config, reasoner=reasoner) if weaver.mid_reply else None
    agent = LanguageAgent(reasoner, weaver, trigger, settings.max_new_tokens, config.memory.max_insertions)
    for module in trained_parts(agent).values():
        module.to(reasoner.device)
    return agent


def trained_parts(agent: LanguageAgent) -> dict[str, nn.Module]:
    return {"weaver": agent.weaver} | ({"trigger": agent.trigger} if agent.trigger else {})


def build_task(config: Config, factory: Factory | None, load: Callable[[str], Run]) -> Questions | DynamicTask:
    require_given(config, "task.*", "dataset.*")
    simulators: dict[str, Run] = {}

    def make_env(split: Split, simulator: str | None) -> gym.Env:
        if simulator and (split == "training" or not config.env.id):
            simulators[simulator] = simulators.get(simulator) or load(simulator)
            return simulators[simulator].make_env()
        if not config.env.id:
            raise UserError("env.id is empty. Name a Gymnasium environment, such as env.id=FrozenLake-v1.")
        return wrap(make_raw(config.env, config.training.image_size, factory), config.env, config.training.image_size)

    task = TASKS.build(config, dataset=config.dataset, drop_overlap=config.task.drop_overlap, make_env=make_env)
    return Questions(task, config.task.drop_overlap) if isinstance(task, StaticTask) else task
