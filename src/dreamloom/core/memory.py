"""How much memory this process may use, and refusing work that needs more. Imports no torch, for the command."""

import errno
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dreamloom.core.errors import UserError, one_line

if sys.platform != "win32":
    import resource

MAX_COUNT = 2**20  # of anything that is held in memory at once
PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
UNTOUCHED_BYTES_PER_CORE = 2**26  # thread stacks and BLAS buffers, which are mapped but mostly never used
# What torch, NumPy, Python and the dynamic loader say when an allocation fails.
ALLOCATION_FAILURES = re.compile(
    r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|size calculation overflowed|"
    r"array is too big|invalid buffer size|failed to map segment|can't start new thread",
    re.IGNORECASE,
)


class OutOfMemoryError(UserError, MemoryError):
    """An allocation failed."""


class Memory(NamedTuple):
    size: float  # in bytes
    source: str

    def __str__(self) -> str:
        return f"{gigabytes(self.size)} ({self.source})"


def machine_memory() -> Memory:
    """Return the memory that all processes share: the machine's with its swap, or a lower cgroup limit."""
    own = Memory(psutil.virtual_memory().total + psutil.swap_memory().total, "this machine's memory")
    return min([own, *(Memory(limit, "the cgroup's memory limit") for limit in _cgroup_limits())])


def process_memory() -> Memory:
    """Return the most that this process can allocate, which `ulimit -v` or `ulimit -d` may lower."""
    limits = [machine_memory()]
    if sys.platform == "linux":
        now = psutil.Process().memory_info()
        for kind, used, flag in ((resource.RLIMIT_AS, now.vms, "v"), (resource.RLIMIT_DATA, now.data, "d")):
            limit = resource.getrlimit(kind)[0]
            if limit not in (resource.RLIM_INFINITY, _own_cap()):
                limits.append(Memory(max(limit - used, 0), f"left under ulimit -{flag}"))
    return min(limits)


def require_memory(size: float, what: str, keys: Mapping[str, object], memory: Memory | None = None) -> None:
    """Refuse `what`, which needs at least `size` bytes, if there is less. `keys` are the settings behind its size."""
    memory = memory or process_memory()
    if size > memory.size:
        named = " or ".join(f"{key} (now {value})" for key, value in keys.items())
        raise UserError(f"{what} needs at least {gigabytes(size)}, and the limit is {memory}. Lower {named}.")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return bool(ALLOCATION_FAILURES.search(str(error))) or bool(error.__cause__ and is_out_of_memory(error.__cause__))


@contextmanager
def limiting_memory() -> Iterator[None]:
    """Make an allocation beyond the machine's memory raise `UserError`. Linux would grant it, then kill the process.

    A user's own `ulimit -d` stays. A machine with a GPU gets no limit, since drivers map memory that they never use.
    """
    try:
        with ExitStack() as stack:
            if sys.platform == "linux" and not any(map(os.path.exists, GPU_FILES)):
                soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
                if soft == resource.RLIM_INFINITY:
                    resource.setrlimit(resource.RLIMIT_DATA, (_own_cap(), hard))
                    stack.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft, hard))
            yield
    except Exception as error:
        if isinstance(error, UserError) or not is_out_of_memory(error):
            raise
        detail = one_line(error)
        limit = "" if "CUDA" in detail else f" This process can use {process_memory()}."
        advice = "Lower training.batch_size, training.image_size, a model's width or depth, a horizon or a count"
        raise OutOfMemoryError(f"Out of memory ({detail}).{limit} {advice}. What was saved is kept.") from error


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{2 if size < 1e10 else 0}f} GB"


def _own_cap() -> int:
    return int(machine_memory().size) + UNTOUCHED_BYTES_PER_CORE * (os.cpu_count() or 1)


def _cgroup_limits() -> Iterator[int]:
    """Yield the limits of this process's cgroup and of its ancestors, under version 1 or 2."""
    with suppress(OSError):
        for line in (PROC / "self" / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            root, name = (CGROUPS / "memory", "memory.limit_in_bytes") if controllers else (CGROUPS, "memory.max")
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):  # In a container, only the root may be visible.
                with suppress(OSError, ValueError):  # "max" means no limit.
                    yield int((root / folder / name).read_text())
