"""The two interfaces of a text task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dreamloom.language.tasks.scorers import exact

Split = Literal["training", "heldout"]


@dataclass(frozen=True)
class Problem:
    prompt: str
    answer: str
    solution: str | None = None  # the target of supervised training, if it is more than the answer
    choices: tuple[str, ...] = ()  # of a multiple-choice problem, whose answer is a letter
    source: str = ""  # its file and line, for messages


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
