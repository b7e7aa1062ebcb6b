"""The two interfaces of a text task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dreamloom.tasks.scorers import exact

Split = Literal["training", "heldout"]


@dataclass(frozen=True)
class Problem:
    prompt: str
    answer: str
    solution: str | None = None  # the reply to learn, where that is more than the answer
    choices: tuple[str, ...] = ()  # of a multiple-choice problem, whose answer is a letter
    source: str = ""  # where it stands, for messages


class StaticTask(ABC):
    """A fixed set of problems, each scored on one reply."""

    @abstractmethod
    def problems(self, split: Split) -> Sequence[Problem]:
        """Those for "training", or the "heldout" ones."""

    def score(self, problem: Problem, reply: str) -> float:
        """From 0 for wrong to 1 for right."""
        return exact(reply, problem.answer)


@dataclass(frozen=True)
class Step:
    observation: str = ""
    reward: float = 0.0
    done: bool = False
    success: bool = False  # read at an episode's last step
    invalid: bool = False  # the reply was no legal action


class DynamicTask(ABC):
    """A dialogue. Episodes are played side by side on deep copies of the task, made before its first `reset`."""

    instruction = ""
    """It opens the first user turn that the model sees, also once older turns are forgotten."""

    heldout_episodes: int | None = None
    """How many different ones there are, if they are few."""

    @abstractmethod
    def reset(self, seed: int, split: Split) -> str:
        """The first observation, which the seed must fix. The two splits never share a seed."""

    @abstractmethod
    def step(self, reply: str) -> Step: ...

    def expert(self) -> str | None:
        """A right reply at this point, if the task knows one."""
        return None

    def actions(self) -> Sequence[str]:
        """The legal replies at this point, if they can be listed."""
        return ()

    def close(self) -> None:
        return None
