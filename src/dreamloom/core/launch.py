"""The processes that a launcher has started. Imports no torch, for the commands that only read data."""

import os


def launched_processes() -> int:
    """Return the world size set by `torchrun` or `accelerate launch`. It needs no process group."""
    return int(os.environ.get("WORLD_SIZE", 1))


def launched_rank() -> int:
    return int(os.environ.get("RANK", 0)) if launched_processes() > 1 else 0
