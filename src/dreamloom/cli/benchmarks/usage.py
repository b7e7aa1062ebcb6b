"""Measuring the CPU time and the peak memory of a run, over all the processes that resume it."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.core.memory import peak_memory

WRITE_SECONDS = 10  # the most time that goes uncounted when a process is killed
KEYS = ("cpu_minutes", "peak_gigabytes")


def cpu_minutes() -> float:
    """Return the user and system time of this process and of its children that have ended."""
    return sum(os.times()[:4]) / 60


def read_usage(path: Path) -> dict[str, float]:
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else dict.fromkeys(KEYS, 0)
        return {key: float(stored[key]) for key in KEYS}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Move it away, and the run's CPU time counts from 0 again.") from None


@contextmanager
def recording_usage(path: Path) -> Iterator[None]:
    """Add this process's usage to that in `path`, every `WRITE_SECONDS` and when the block ends."""
    before, ended = read_usage(path), threading.Event()

    def write() -> None:
        usage = before["cpu_minutes"] + cpu_minutes(), max(before["peak_gigabytes"], peak_memory() / 1e9)
        write_text(path, json.dumps(dict(zip(KEYS, usage, strict=True))) + "\n")

    def keep_writing() -> None:
        while not ended.wait(WRITE_SECONDS):
            write()

    writer = threading.Thread(target=keep_writing, daemon=True)
    writer.start()
    try:
        yield
    finally:
        ended.set()
        writer.join()
        write()
