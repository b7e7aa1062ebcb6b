"""The processes that `dreamloom control100k` starts. This is not part of the public interface."""

from pathlib import Path
from typing import Annotated

import typer

from dreamloom.cli.benchmarks.control100k import run_baseline
from dreamloom.cli.benchmarks.usage import recording_usage
from dreamloom.cli.main import main, train

worker = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
worker.command()(train)


@worker.callback()
def measure(context: typer.Context, usage: Path | None = None) -> None:
    """Add the command's CPU time and peak memory to the file `usage`."""
    if usage:
        context.with_resource(recording_usage(usage))


@worker.command()
def baseline(task: str, seed: int, out: Annotated[Path, typer.Option()]) -> None:
    """Train Stable-Baselines3 beside a finished run of the benchmark in `out`."""
    run_baseline(task, seed, out)


if __name__ == "__main__":
    main(worker)
