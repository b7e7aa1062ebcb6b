"""The two interfaces of a text task, and `Questions`, which runs a static task as a dynamic one."""

import copy
import hashlib
import logging
import numbers
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from dreamloom.core.errors import UserError
from dreamloom.core.seeds import derive_seed
from dreamloom.language.tasks.scorers import exact

logger = logging.getLogger(__name__)

Split = Literal["training", "heldout"]


@dataclass(frozen=True)
class Problem:
    prompt: str
    answer: str
    solution: str | None = None  # the target of supervised training, if it is more than the answer
    choices: tuple[str, ...] = ()  # of a multiple-choice problem, whose answer is a letter
    source: str = ""  # its file and line, for messages
    question: str = ""  # the prompt without an instruction or options, if it has any

    @property
    def fingerprint(self) -> int:
        """A hash of the question and its options. Case, spacing, final punctuation and their order do not count."""
        texts = [unicodedata.normalize("NFKC", each) for each in (self.question or self.prompt, *self.choices)]
        words = sorted(text.casefold().rstrip(" \n.?").split() for text in texts)
        return int.from_bytes(hashlib.blake2b(ascii(words).encode(), digest_size=7).digest())


class StaticTask(ABC):
    """A fixed set of problems, each scored on one reply."""

    @abstractmethod
    def problems(self, split: Split) -> Sequence[Problem]:
        """Return the "training" or the "heldout" problems."""

    def score(self, problem: Problem, reply: str) -> float:
        """Return a score from 0 (wrong) to 1 (right)."""
        return exact(reply, problem.answer)


@dataclass(frozen=True)
class Step:
    observation: str = ""
    reward: float = 0.0
    done: bool = False
    success: bool = False  # read at an episode's last step
    invalid: bool = False  # the reply was no legal action


class DynamicTask(ABC):
    """A dialogue. Episodes run in parallel on deep copies of the task, made before its first `reset`."""

    instruction = ""  # prepended to the first user turn in the context, even after older turns are dropped
    heldout_episodes: int | None = None  # the number of distinct held-out episodes, if it is limited

    @abstractmethod
    def reset(self, seed: int, split: Split) -> str:
        """Return the first observation, which the seed must determine. The two splits never share a seed."""

    @abstractmethod
    def step(self, reply: str) -> Step: ...

    def expert(self) -> str | None:
        """Return a correct reply in the current state, or None if there is no expert."""
        return None

    def actions(self) -> Sequence[str]:
        """Return the legal replies in the current state, if they can be listed."""
        return ()

    def close(self) -> None:
        return None


class Questions(DynamicTask):
    """A static task as episodes of one turn. Its splits are disjoint, and shuffled independently of their order."""

    def __init__(self, task: StaticTask, drop_overlap: bool) -> None:
        self.source, training, heldout = task, list(task.problems("training")), list(task.problems("heldout"))
        for each in training + heldout:
            if not (isinstance(each, Problem) and isinstance(each.prompt, str) and isinstance(each.answer, str)):
                raise UserError(f"A task's problems must be dreamloom.Problem(text, text), but one is {each!r:.80}.")
            if not each.answer.strip() and type(task).score is StaticTask.score:
                raise UserError(f"The problem {each.prompt[:60]!r} has an empty answer. Mend or drop it.")
        held = {problem.fingerprint: problem for problem in heldout}
        if shared := [problem for problem in training if problem.fingerprint in held]:
            sources = " and ".join(filter(None, (shared[0].source, held[shared[0].fingerprint].source)))
            example = f"{shared[0].prompt[:60]!r}" + (f" ({sources})" if sources else "")
            message = f"{len(shared):,} training problem(s) overlap with the held-out ones, such as {example}"
            if not drop_overlap:
                raise UserError(f"{message}. Remove them, or set task.drop_overlap=true to leave them out of training.")
            logger.warning("%s. They are left out of training.", message)
            training = [problem for problem in training if problem.fingerprint not in held]
        if not (training and heldout):
            counts = f"{len(training)} problem(s) to train on and {len(heldout)} held out"
            raise UserError(f"The task has {counts}, and needs some of each. Give more, or change dataset.heldout.")
        for problems in (training, heldout):
            problems.sort(key=lambda problem: derive_seed(0, "order", problem.prompt))
        self.problems, self.heldout_episodes = {"training": training, "heldout": heldout}, len(heldout)
        texts = [[(each.prompt, each.answer, each.solution) for each in split] for split in (training, heldout)]
        self.digest = hashlib.sha256(ascii(texts).encode()).hexdigest()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)  # All episodes share the problems.

    def compare(self, trained: Collection[int], digest: str | None) -> None:
        """Drop the held-out problems whose fingerprints are in `trained`, and warn if `digest` is of other problems."""
        if digest not in (None, self.digest):
            logger.warning("The task's data differs from that of the run's last training, so scores may differ too.")
        kept = [problem for problem in self.problems["heldout"] if problem.fingerprint not in trained]
        if not kept:
            raise UserError("The weights were trained on every held-out problem. Give others as task.params.heldout.")
        if dropped := len(self.problems["heldout"]) - len(kept):
            logger.warning("The weights were trained on %d of the held-out problems, which are left out.", dropped)
        self.problems["heldout"], self.heldout_episodes = kept, len(kept)

    def at(self, seed: int, split: Split) -> Problem:
        return self.problems[split][seed % len(self.problems[split])]

    def score(self, problem: Problem, reply: str) -> float:
        score = self.source.score(problem, reply)
        if not (isinstance(score, numbers.Real | np.bool_) and 0 <= score <= 1):
            raise UserError(f"A scorer must return a number from 0 to 1, or true or false, but returned {score!r:.60}.")
        return float(score)

    def reset(self, seed: int, split: Split) -> str:
        self.problem = self.at(seed, split)
        return self.problem.prompt

    def step(self, reply: str) -> Step:
        score = self.score(self.problem, reply)
        return Step(reward=score, done=True, success=score >= 1)

    def expert(self) -> str:
        return self.problem.solution or self.problem.answer
