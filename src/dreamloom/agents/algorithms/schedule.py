"""The stages of a training round, a run's position in them, and the estimate of the time left."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

MAX_ROUNDS = 5000


class Stage(NamedTuple):
    """A stretch of data collection or of updates. It is logged as `stage/NAME`, and skipped if its amount is 0."""

    name: str
    amount: int  # environment steps if it collects, else updates
    objectives: tuple[str, ...] = ()  # updated in turn
    collect: Literal["random", "agent", "loss"] | None = None  # "loss": the objective's loss steps the collector
    call: Callable[[], None] | None = None  # runs once, in place of updates
    reads_latents: bool = True  # bring the latent cache up to date first
    saves: bool = True  # write a checkpoint when it begins


@dataclass
class TrainerState:
    """A run's position in its stages. Amounts are not stored, so that overrides apply on resuming."""

    round: int = 0
    round_steps: int = 0  # environment steps when the round began; offline, updates of the last objective
    round_rows: int = 0  # stored rows when the round began
    stage: int = 0
    stage_start: int | None = None  # the stage's counter when it began

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Schedule:
    """Estimates the time of the remaining stages from those that were timed, and until then from rough guesses."""

    def __init__(self, stages: Callable[[int, int], list[Stage]], update_seconds: float) -> None:
        self._stages = stages
        self._timed: dict[str, tuple[int, float]] = {}
        self._guesses = {"explore": 6e-4, "autoencoder": max(0.03, update_seconds / 3), "world_model": update_seconds}
        self._other_guess = max(0.06, 3 * update_seconds)

    def record(self, name: str, amount: int, seconds: float) -> None:
        before = self._timed.get(name, (0, 0.0))
        self._timed[name] = (before[0] + amount, before[1] + seconds)

    def remaining(self, position: TrainerState, done: int) -> tuple[int, float] | None:
        """Return the last round's number and the seconds until it ends, given `done` units of the current stage.

        Returns None if over `MAX_ROUNDS` rounds remain, since adding them up would slow training.
        """
        index, steps, seconds = position.round, position.round_steps, 0.0
        round_steps = sum(stage.amount for stage in self._stages(index + 1, steps) if stage.collect)
        if self._stages(index + MAX_ROUNDS, steps + MAX_ROUNDS * round_steps):
            return None
        while stages := self._stages(index, steps):
            steps += sum(stage.amount for stage in stages if stage.collect)
            if index == position.round:
                current, *later = stages[position.stage :]
                stages = [current._replace(amount=max(current.amount - done, 0)), *later]
            seconds += sum(stage.amount * self._unit_seconds(stage) for stage in stages)
            index += 1
        return index - 1, seconds

    def _unit_seconds(self, stage: Stage) -> float:
        # In a slow environment, collecting with the agent takes about as long as with random actions.
        for name in (stage.name, "explore") if stage.collect else (stage.name,):
            amount, seconds = self._timed.get(name, (0, 0.0))
            if amount and seconds > 1:
                return seconds / amount
        return self._guesses.get(name, self._other_guess)
