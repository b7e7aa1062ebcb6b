"""Training the language agent: the weaver by supervised learning and by GRPO, then the trigger by GRPO."""

import logging

from dreamloom.config.schema import Config
from dreamloom.config.updates import update_config
from dreamloom.language.dialogue import DialogueRunner
from dreamloom.language.objectives import Grpo, ProblemSampler, Supervised
from dreamloom.report.progress import Pace, Progress
from dreamloom.training.learner import Learner, Objective
from dreamloom.training.loop import Loop

logger = logging.getLogger(__name__)

# Progress titles, keyed by the config section with the stage's `training` keys.
STAGES = {"weaver": "teaching the weaver", "grpo": "training the weaver by GRPO", "trigger": "training the trigger"}


class LanguageTrainer:
    """Runs the stages in order. `step` counts all their updates, and each stage is one epoch for its scheduler."""

    def __init__(self, runner: DialogueRunner, config: Config, loop: Loop, progress: Progress) -> None:
        self.config, self.loop, self.progress = config, loop, progress
        sampler, memory = ProblemSampler(runner, config, loop.dist), config.memory
        self.budgets = {"weaver": memory.supervised_updates, "grpo": memory.grpo_updates}
        self.objectives: dict[str, Supervised | Grpo] = {"weaver": Supervised(sampler), "grpo": Grpo(sampler, False)}
        if runner.agent.trigger:
            self.budgets["trigger"], self.objectives["trigger"] = memory.trigger_updates, Grpo(sampler, True)
        self.learners: dict[str, Learner] = {}
        for name, objective in self.objectives.items():
            epoch = self.budgets[name] or 1
            wrapped = Objective(name, objective.module, objective.batch, objective.loss, epoch, False, False)
            shared = self.learners["weaver"].ema.module if name == "grpo" else None  # Both train the weaver.
            self.learners[name] = loop.add(wrapped, update_config(config, name), shared)
        self.references = {name: each.reference for name, each in self.objectives.items() if isinstance(each, Grpo)}
        for name, reference in self.references.items():
            loop.track(f"{name}_reference", reference)
        loop.track("problem_sampler", sampler)

    @property
    def step(self) -> int:
        return sum(learner.updates for learner in self.learners.values())

    def run(self) -> None:
        loop = self.loop
        stages = [name for name, budget in self.budgets.items() if self.learners[name].updates < budget]
        with loop.running(lambda: {"step": self.step}):
            for number, name in enumerate(stages, 1):
                if name == "weaver":  # GRPO's reference is the result of supervised training, also of a longer one.
                    self.references["grpo"].clear()
                if name == "trigger":  # Train the trigger with the weaver's EMA weights, which evaluation uses.
                    self.objectives["weaver"].module.load_state_dict(self.learners["weaver"].ema.module.state_dict())
                self._fit(name, f"stage {number}/{len(stages)}: {STAGES[name]}")
                loop.end_stage(name, self.step)
                loop.save()
            if not loop.checkpoints.paths():
                loop.save()

    def _fit(self, name: str, stage: str) -> None:
        learner, objective, budget = self.learners[name], self.objectives[name], self.budgets[name]
        pace, resumed = Pace(self.progress, stage, self.loop.seconds), learner.updates

        def more() -> bool:
            return learner.updates < budget

        def after() -> None:
            if isinstance(objective, Grpo):  # No checkpoint falls between passes, so rollouts need no saving.
                objective.repeat(passes := min(self.config.grpo.passes - 1, budget - learner.updates))
                for _ in range(passes):
                    self.loop.update(learner, more)
            pace(learner.updates, budget)

        self.loop.fit(learner, more, after)
        if not sum(self.loop.dist.gather(objective.useful_samples)) and not resumed and self.loop.dist.is_main:
            logger.warning(
                "Nothing was learned in %s: at every problem, all attempts had the same reward. "
                "An easier task, an expert or more attempts would help.",
                STAGES[name],
            )
