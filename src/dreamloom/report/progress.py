"""The progress display, its estimate of the time left, and the log handler that shares its console."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from dreamloom.report.formatting import clock

WARM_UP_STEPS = 3  # of each kind of work, which are not timed: they may compile, and the first has no start
MEASURED_SECONDS, RECENT_SECONDS = 2, 45
TRIAL_SHARE = 16  # An evaluation is timed on about one in this many of its samples,
TRIAL_SECONDS = 45  # unless less training than this is left.


class Progress:
    """Shows a status: as a live line in a terminal, or as a plain line every 10 seconds in a log file or notebook."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console
        is_terminal = console is not None and console.is_terminal
        self._live = Live(console=console, auto_refresh=False, transient=True) if is_terminal else None
        self._period = 0.25 if self._live else 10.0
        self._shown = -self._period

    @property
    def due(self) -> bool:
        return self._console is not None and time.monotonic() - self._shown >= self._period

    def show(self, status: str, seconds: float, seconds_left: float | None, at_least: bool = False) -> None:
        if self._console is None:
            return
        self._shown = time.monotonic()
        status += "" if seconds_left is None else f" · {'at least' if at_least else 'about'} {clock(seconds_left)} left"
        if self._live is None:
            self._console.print(Text(f"[{clock(seconds)}] {status}"), soft_wrap=True)
            return
        grid = Table.grid(padding=(0, 1))
        total = None if seconds_left is None or at_least else seconds + seconds_left
        grid.add_row(ProgressBar(total, seconds, width=12), Text(status))
        self._live.start()
        self._live.update(grid, refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()


@dataclass
class _Timing:
    """The seconds and the amount of one kind of work, as sums that forget after `RECENT_SECONDS`."""

    done: float = -1
    steps: int = 0
    seconds: float = 0.0
    amount: float = 0.0


class TimeLeft:
    """Estimates the time left from the measured pace of each kind of work, such as each stage of a round.

    `evaluation` returns the seconds that follow the work, by timing a small trial. It is called at most once.
    """

    def __init__(self, evaluation: Callable[[], float] | None = None) -> None:
        self._evaluation, self._afterwards = evaluation, 0.0
        self._timings: dict[str, _Timing] = defaultdict(_Timing)
        self._kind, self._time = "", time.monotonic()

    def record(self, kind: str, done: float) -> None:
        """Note that the running count of this work has reached `done`. All time since the last call counts as its."""
        timing, now = self._timings[kind], time.monotonic()
        if timing.steps >= WARM_UP_STEPS:
            kept = math.exp((self._time - now) / RECENT_SECONDS)
            timing.seconds = kept * timing.seconds + now - self._time
            timing.amount = kept * timing.amount + done - timing.done
        timing.steps += done != timing.done
        timing.done, self._kind, self._time = done, kind, now

    def pace(self, kind: str) -> float | None:
        """Return the seconds for one unit of this work, or None until they are measured."""
        timing = self._timings[kind]
        measured = timing.amount > 0 and (timing.seconds >= MEASURED_SECONDS or kind != self._kind)
        return timing.seconds / timing.amount if measured else None

    def estimate(self, amounts: Mapping[str, float]) -> tuple[float | None, bool]:
        """Return the seconds that these amounts of work take, and whether some work is unmeasured and so left out."""
        paces = {kind: self.pace(kind) for kind, amount in amounts.items() if amount > 0}
        if self.pace(self._kind) is None:
            return None, True
        seconds, partial = sum(amounts[kind] * (pace or 0) for kind, pace in paces.items()), None in paces.values()
        if self._evaluation and not partial and seconds > TRIAL_SECONDS:
            self._afterwards, self._evaluation = self._evaluation(), None
            self._time = time.monotonic()
        return seconds + self._afterwards, partial or self._evaluation is not None


def seconds_of(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


class Pace:
    """A `(done, total)` callback that shows the progress of one task, and the time left.

    Nothing is shown in the first second. The displayed time starts at `earlier` seconds. In a task that is part of a
    longer job, `time_left` is the job's, and `later` has the amounts of the job's other work.
    """

    QUIET_SECONDS = 1

    def __init__(
        self,
        progress: Progress,
        label: str,
        earlier: float = 0.0,
        time_left: TimeLeft | None = None,
        later: Mapping[str, float] | None = None,
    ) -> None:
        self._progress, self._label, self._earlier, self._start = progress, label, earlier, time.monotonic()
        self._time_left, self._later = time_left or TimeLeft(), dict(later or {})

    def __call__(self, done: int, total: int) -> None:
        self._time_left.record(self._label, done)
        if self._progress.due and (seconds := time.monotonic() - self._start) > self.QUIET_SECONDS:
            left = self._time_left.estimate(self._later | {self._label: total - done})
            self._progress.show(f"{self._label} · {done:,}/{total:,}", self._earlier + seconds, *left)


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = Text(("Warning: " if warning else "") + record.getMessage(), "yellow" if warning else "")
        self.console.print(text, soft_wrap=True)


@contextmanager
def showing(enabled: bool = True) -> Iterator[Progress]:
    """Show progress and messages on standard error, or else leave messages to the `logging` setup. Blocks may nest."""
    if not enabled:
        yield Progress()
        return
    console, logger = Console(stderr=True, force_jupyter=False), logging.getLogger("dreamloom")
    progress, before = Progress(console), (logger.level, logger.propagate, logger.handlers)
    others = [each for each in logger.handlers if not isinstance(each, _ConsoleHandler)]
    logger.handlers = [_ConsoleHandler(console), *others]
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Some libraries add a root handler, which would print every message again.
    try:
        yield progress
    finally:
        progress.close()
        logger.setLevel(before[0])
        logger.propagate, logger.handlers = before[1:]
