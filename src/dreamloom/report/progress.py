"""The progress display and the log handler that shares its console."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from dreamloom.report.formatting import clock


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

    def show(self, status: str, seconds: float, seconds_left: float | None) -> None:
        if self._console is None:
            return
        self._shown = time.monotonic()
        status += "" if seconds_left is None else f" · about {clock(seconds_left)} left"
        if self._live is None:
            self._console.print(Text(f"[{clock(seconds)}] {status}"), soft_wrap=True)
            return
        grid = Table.grid(padding=(0, 1))
        total = None if seconds_left is None else seconds + seconds_left
        grid.add_row(ProgressBar(total, seconds, width=12), Text(status))
        self._live.start()
        self._live.update(grid, refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()


class Pace:
    """A `(done, total)` callback that shows progress and the time left, estimated from the last 45 seconds.

    Nothing is shown in the first second. The displayed time starts at `earlier` seconds.
    """

    RECENT_SECONDS = 45

    def __init__(self, progress: Progress, label: str, earlier: float = 0.0) -> None:
        self._progress, self._label, self._earlier, self._start = progress, label, earlier, time.monotonic()
        self._samples: list[tuple[float, int]] = []

    def __call__(self, done: int, total: int) -> None:
        seconds = time.monotonic() - self._start
        self._samples = self._samples or [(seconds, done)]  # After a resume, `done` starts above zero.
        if self._progress.due and seconds > 1:
            self._samples.append((seconds, done))
            while seconds - self._samples[1][0] > self.RECENT_SECONDS:
                del self._samples[0]
            then, before = self._samples[0]
            left = (total - done) * (seconds - then) / (done - before) if done > before else None
            self._progress.show(f"{self._label} · {done:,}/{total:,}", self._earlier + seconds, left)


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
