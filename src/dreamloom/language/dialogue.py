"""Opening a text task, and running its episodes."""

import copy
import functools
import math
import numbers
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np

from dreamloom.config.registry import TASKS
from dreamloom.config.schema import Config, TaskConfig
from dreamloom.config.sharing import require_given
from dreamloom.core.errors import UserError
from dreamloom.envs.single import Factory, make_raw, wrap
from dreamloom.language.agent import BatchGenerator, GenerationConfig, LanguageAgent, Reply
from dreamloom.language.tasks.base import DynamicTask, Problem, Questions, Split, StaticTask, Step
from dreamloom.training.run import Run

TEMPLATE_TOKENS = 512  # an upper bound on the tokens that a chat template adds


def open_task(config: Config, factory: Factory | None, load: Callable[[str], Run]) -> DynamicTask:
    """Build the config's task. `load` opens the run of a learned simulator that it names."""
    require_given(config, "task.*", "dataset.*")
    load_once = functools.cache(load)

    def make_env(split: Split, simulator: str | None) -> gym.Env:
        if simulator and (split == "training" or not config.env.id):
            return load_once(simulator).make_env()
        if not config.env.id:
            raise UserError("env.id is empty. Name a Gymnasium environment, such as env.id=FrozenLake-v1.")
        return wrap(make_raw(config.env, config.training.image_size, factory), config.env, config.training.image_size)

    task = TASKS.build(config, dataset=config.dataset, drop_overlap=config.task.drop_overlap, make_env=make_env)
    return Questions(task, config.task.drop_overlap) if isinstance(task, StaticTask) else task


@dataclass
class Turn:
    observation: str
    text: str
    step: Step
    reply: Reply | None  # None if the model did not generate the text


@dataclass
class Episode:
    seed: int
    observation: str  # the latest
    turns: list[Turn] = field(default_factory=list)

    @property
    def total(self) -> float:
        return sum(turn.step.reward for turn in self.turns)

    @property
    def success(self) -> bool:
        return bool(self.turns and self.turns[-1].step.success)

    @property
    def replies(self) -> list[Reply]:
        return [turn.reply for turn in self.turns if turn.reply]


class DialogueRunner:
    """Runs batches of episodes on copies of a task. `questions` is the task if it is a static one."""

    def __init__(self, task: DynamicTask, agent: LanguageAgent, config: TaskConfig) -> None:
        self.task, self.agent, self.config = task, agent, config
        self.questions = task if type(task) is Questions else None
        self._envs: list[DynamicTask] = []
        for problems in self.questions.problems.values() if self.questions else ():
            for problem in problems:
                self._check_fits(problem)

    def play(
        self, seeds: Sequence[int], split: Split, actor: BatchGenerator | Callable[[DynamicTask], str | None]
    ) -> list[Episode]:
        """Run an episode for each seed, with generated replies or those of a function. Its None ends an episode."""
        try:
            self._envs += [copy.deepcopy(self.task) for _ in range(len(seeds) - len(self._envs))]
        except TypeError as error:
            raise UserError(f"The task cannot be copied ({error}). Open files and the like in its reset.") from None
        episodes = [Episode(seed, env.reset(seed, split)) for seed, env in zip(seeds, self._envs, strict=False)]
        if invalid := [episode.observation for episode in episodes if not isinstance(episode.observation, str)]:
            raise UserError(f"A task's reset must return a text, but returned {invalid[0]!r:.60}.")
        active, chat = dict(enumerate(episodes)), self.agent.reasoner.chat
        while active:
            replies = {}
            if isinstance(actor, BatchGenerator):
                replies = actor.reply({row: self.prompt(each.turns, each.observation) for row, each in active.items()})
            for row, episode in list(active.items()):
                env = self._envs[row]
                text = chat.message(replies[row].tokens) if isinstance(actor, BatchGenerator) else actor(env)
                if text is not None:
                    step = _checked(env.step(text))
                    episode.turns.append(Turn(episode.observation, text, step, replies.get(row)))
                    episode.observation = step.observation
                if text is None or step.done or len(episode.turns) == self.config.max_turns:
                    del active[row]
        return episodes

    def play_random(self, seeds: Sequence[int], split: Split, rng: random.Random) -> list[Episode]:
        return self.play(seeds, split, lambda env: rng.choice(legal) if (legal := env.actions()) else None)

    def targets(self, episode: Episode, decoding: GenerationConfig, rng: random.Random) -> list[Reply]:
        """Return an episode's valid replies as training targets, with this agent's insertion decisions."""
        replies = []
        for index, turn in enumerate(episode.turns):
            if not turn.step.invalid:
                tokens = turn.reply.tokens if turn.reply else self.agent.reasoner.chat.reply(turn.text)
                prompt = self.prompt(episode.turns[:index], turn.observation, len(tokens))
                replies.append(self.agent.annotate(prompt, tokens, decoding, rng))
        return replies

    def prompt(self, turns: Sequence[Turn], observation: str, reply_tokens: int = 0) -> list[int]:
        """Tokenise the dialogue. The oldest turns are dropped beyond `task.history` or the context length."""
        kept = len(turns) if self.config.history is None else min(self.config.history, len(turns))
        for first in range(len(turns) - kept, len(turns) + 1):
            texts = [*(text for turn in turns[first:] for text in (turn.observation, turn.text)), observation]
            texts[0] = "\n\n".join(filter(None, (self.task.instruction, texts[0])))
            if len(prompt := self.agent.reasoner.chat.prompt(texts)) <= self.agent.prompt_limit(reply_tokens):
                break
        self.agent.check_fits(prompt, f"The observation {observation[:40]!r}", reply_tokens)
        return prompt

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()

    def _check_fits(self, problem: Problem) -> None:
        """Raise if a problem exceeds the context. Bytes bound the token count, so most need no tokenising."""
        chat, solution = self.agent.reasoner.chat, problem.solution or problem.answer
        upper_bound = len(f"{chat.system}{problem.prompt}{solution}".encode(errors="replace")) + TEMPLATE_TOKENS
        if upper_bound > self.agent.prompt_limit():
            where = f"The prompt of {problem.source or repr(problem.prompt[:40])}"
            self.agent.check_fits(chat.prompt([problem.prompt]), where, len(chat.reply(solution)))


def _checked(step: Step) -> Step:
    is_number = isinstance(step, Step) and isinstance(step.reward, numbers.Real | np.bool_)
    if not (is_number and isinstance(step.observation, str) and math.isfinite(step.reward)):
        raise UserError(f"A task's step must return dreamloom.Step(text, finite reward), but returned {step!r:.120}.")
    return Step(step.observation, float(step.reward), bool(step.done), bool(step.success), bool(step.invalid))
