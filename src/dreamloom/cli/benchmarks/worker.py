"""The process of one run of a benchmark: `python -m dreamloom.cli.benchmarks.worker USAGE_FILE COMMAND...`.

It runs a command, and measures the run's CPU time and peak memory over all the processes that resume it.
"""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dreamloom.cli.main import main
from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.core.memory import proc_bytes

if sys.platform != "win32":
    import resource

WRITE_SECONDS = 10  # the most time that goes uncounted when a process is killed
KEYS = ("cpu_minutes", "peak_gigabytes")


def cpu_minutes() -> float:
    """Return the user and system time of this process and of its children that have ended."""
    return sum(os.times()[:4]) / 60


def peak_memory() -> int:
    """Return this process's largest resident size so far in bytes, or 0 on Windows."""
    if sys.platform == "win32":
        return 0
    # On Linux, ru_maxrss starts at the parent's size, and VmHWM does not.
    largest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return proc_bytes("self/status", "VmHWM") or largest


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


if __name__ == "__main__":
    with recording_usage(Path(sys.argv.pop(1))):
        main()
