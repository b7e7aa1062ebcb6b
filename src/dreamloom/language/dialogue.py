"""Running episodes of a text task. A static task is wrapped as a one-turn dialogue."""

import copy
import math
import numbers
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from dreamloom.config.schema import TaskConfig
from dreamloom.core.errors import UserError
from dreamloom.language.agent import GenerationConfig, LanguageAgent, Reply
from dreamloom.language.generator import BatchGenerator
from dreamloom.language.tasks.base import DynamicTask, Problem, Split, StaticTask, Step
from dreamloom.language.tasks.splits import separate

TEMPLATE_TOKENS = 512  # an upper bound on the tokens that a chat template adds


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


class Questions:
    """A static task with validated problems and disjoint splits."""

    def __init__(self, task: StaticTask, drop_overlap: bool) -> None:
        self.task, splits = task, [list(task.problems("training")), list(task.problems("heldout"))]
        for problem in splits[0] + splits[1]:
            if not (
                isinstance(problem, Problem) and isinstance(problem.prompt, str) and isinstance(problem.answer, str)
            ):
                raise UserError(f"A task's problems must be dreamloom.Problem(text, text), but one is {problem!r:.80}.")
        self.problems = separate(splits[0], splits[1], drop_overlap)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def at(self, seed: int, split: Split) -> Problem:
        return self.problems[split][seed % len(self.problems[split])]

    def score(self, problem: Problem, reply: str) -> float:
        score = self.task.score(problem, reply)
        if not (_is_number(score) and 0 <= score <= 1):
            raise UserError(f"A scorer must return a number from 0 to 1, or true or false, but returned {score!r:.60}.")
        return float(score)


class _OneTurn(DynamicTask):
    def __init__(self, questions: Questions) -> None:
        self.questions, self.heldout_episodes = questions, len(questions.problems["heldout"])

    def reset(self, seed: int, split: Split) -> str:
        self.problem = self.questions.at(seed, split)
        return self.problem.prompt

    def step(self, reply: str) -> Step:
        score = self.questions.score(self.problem, reply)
        return Step(reward=score, done=True, success=score >= 1)

    def expert(self) -> str:
        return self.problem.solution or self.problem.answer


class DialogueRunner:
    def __init__(self, task: Questions | DynamicTask, agent: LanguageAgent, config: TaskConfig) -> None:
        self.questions = task if isinstance(task, Questions) else None
        self.task = _OneTurn(task) if isinstance(task, Questions) else task
        self.agent, self.config = agent, config
        self._envs: list[DynamicTask] = []
        for problems in self.questions.problems.values() if self.questions else ():
            for problem in problems:
                self._check_fits(problem)

    def play(
        self, seeds: Sequence[int], split: Split, decoding: GenerationConfig, rng_seeds: Sequence[int]
    ) -> list[Episode]:
        """Run episodes with the agent's replies. `seeds` select the problems."""
        generator = BatchGenerator(self.agent, decoding, rng_seeds)

        def respond(active: dict[int, Episode]) -> dict[int, tuple[str, Reply | None]]:
            replies = generator.reply({row: self.prompt(each.turns, each.observation) for row, each in active.items()})
            return {row: (self.agent.reasoner.chat.message(reply.tokens), reply) for row, reply in replies.items()}

        return self._run(seeds, split, respond)

    def play_with(
        self, seeds: Sequence[int], split: Split, actor: Callable[[DynamicTask], str | None]
    ) -> list[Episode]:
        """Run episodes with replies from `actor`. An episode ends early if that returns None."""

        def respond(active: dict[int, Episode]) -> dict[int, tuple[str, Reply | None]]:
            return {row: (text, None) for row in active if (text := actor(self._envs[row])) is not None}

        return self._run(seeds, split, respond)

    def play_random(self, seeds: Sequence[int], split: Split, rng: random.Random) -> list[Episode]:
        return self.play_with(seeds, split, lambda env: rng.choice(legal) if (legal := env.actions()) else None)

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

    def _run(
        self,
        seeds: Sequence[int],
        split: Split,
        respond: Callable[[dict[int, Episode]], dict[int, tuple[str, Reply | None]]],
    ) -> list[Episode]:
        self._envs += [self._copy() for _ in range(len(seeds) - len(self._envs))]
        episodes = [Episode(seed, env.reset(seed, split)) for seed, env in zip(seeds, self._envs, strict=False)]
        if invalid := [episode.observation for episode in episodes if not isinstance(episode.observation, str)]:
            raise UserError(f"A task's reset must return a text, but returned {invalid[0]!r:.60}.")
        active = dict(enumerate(episodes))
        for _ in range(self.config.max_turns):
            responses, active = respond(active) if active else {}, {}
            for row, (text, reply) in responses.items():
                step, episode = _checked(self._envs[row].step(text)), episodes[row]
                episode.turns.append(Turn(episode.observation, text, step, reply))
                episode.observation = step.observation
                if not step.done:
                    active[row] = episode
        return episodes

    def _copy(self) -> DynamicTask:
        try:
            return copy.deepcopy(self.task)
        except TypeError as error:
            raise UserError(f"The task cannot be copied ({error}). Open files and the like in its reset.") from None

    def _check_fits(self, problem: Problem) -> None:
        """Raise if a problem exceeds the context. Bytes bound the token count, so most need no tokenising."""
        chat, solution = self.agent.reasoner.chat, problem.solution or problem.answer
        upper_bound = len(f"{chat.system}{problem.prompt}{solution}".encode(errors="replace")) + TEMPLATE_TOKENS
        if upper_bound > self.agent.prompt_limit():
            where = f"The prompt of {problem.source or repr(problem.prompt[:40])}"
            self.agent.check_fits(chat.prompt([problem.prompt]), where, len(chat.reply(solution)))


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)


def _checked(step: object) -> Step:
    if not (isinstance(step, Step) and isinstance(step.observation, str) and _is_number(step.reward)):
        raise UserError(f"A task's step must return dreamloom.Step(text, finite reward), but returned {step!r:.120}.")
    return Step(step.observation, float(step.reward), bool(step.done), bool(step.success), bool(step.invalid))
