"""The harness of the benchmark commands: a folder with a run for each task and seed, and the jobs that train them."""

import dataclasses
import functools
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

import dreamloom
from dreamloom.config.checks import checked
from dreamloom.config.layers import Layer, changed_keys, parse_overrides, to_yaml
from dreamloom.config.registry import ALGORITHMS
from dreamloom.config.resolve import ConfigLayers
from dreamloom.config.schema import Config
from dreamloom.core.devices import choose_device, tf32
from dreamloom.core.errors import UserError, one_line, suggest
from dreamloom.core.files import set_aside_path, write_text
from dreamloom.core.turns import take_turns
from dreamloom.report.formatting import number
from dreamloom.report.results import Result, results_of
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.folders import Output, has_signature, writing
from dreamloom.training.loop import stop_signals
from dreamloom.training.migrations import read_stored_config

logger = logging.getLogger(__name__)

SETTINGS = "settings.yaml"
TRAIN = [sys.executable, "-m", "dreamloom", "train"]
BASELINE = [sys.executable, "-m", "dreamloom.cli.benchmarks.sb3"]
USAGE = ("cpu_minutes", "peak_gigabytes")
USAGE_SECONDS = 10  # between the writes of a run's usage
COMPILED_SHAPES = 256  # of each function, in a process that trains on many tasks. torch's default is 8.


@dataclasses.dataclass(frozen=True)
class Entry:
    """One run of a benchmark. It is finished once its `result` file exists."""

    task: str
    seed: int
    suite: Path
    kind: str = "seed"  # begins its folder's name

    def __str__(self) -> str:
        return f"{self.task}, {self.kind} {self.seed}"

    @property
    def path(self) -> Path:
        return self.suite / self.task / f"{self.kind}-{self.seed}"

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")

    @property
    def usage(self) -> Path:
        return self.path.with_suffix(".usage.json")

    @property
    def baseline(self) -> "Entry":
        return dataclasses.replace(self, kind="baseline")

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def finished(self) -> bool:
        return self.result.exists()

    def write_result(self, result: Mapping[str, Any]) -> None:
        write_text(self.result, json.dumps(result) + "\n")

    def read_result(self, *numbers: str) -> dict[str, Any]:
        return _read_numbers(self.result, ("score", *numbers)) | {"task": self.task, "seed": self.seed}

    def read_usage(self) -> dict[str, float]:
        return _read_numbers(self.usage, USAGE) if self.usage.exists() else dict.fromkeys(USAGE, 0)


class Job:
    """The process of one run. It adds its CPU time and peak memory to those of the processes that it resumes."""

    def __init__(self, entry: Entry, command: Sequence[str], threads: int) -> None:
        self.entry, self._usage, self._written = entry, entry.read_usage(), time.monotonic()
        self._earlier_minutes = self._usage["cpu_minutes"]
        # LP_NUM_THREADS=0 makes Mesa's software renderer draw in the calling thread.
        variables = {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), "LP_NUM_THREADS": "0"}
        # In a process group of its own, it gets only the stop signal that is sent from here.
        group = {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
        entry.path.parent.mkdir(exist_ok=True)
        with entry.log.open("ab") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | variables, **group)

    def has_ended(self) -> bool:
        """Sample the usage, and return whether the process has ended."""
        with suppress(psutil.Error):
            # On Windows, a virtual environment's python.exe only launches the real one.
            process = next(iter(self.process.children()), self.process) if sys.platform == "win32" else self.process
            self._usage["cpu_minutes"] = max(self._usage["cpu_minutes"], self._earlier_minutes + cpu_minutes(process))
            self._usage["peak_gigabytes"] = max(self._usage["peak_gigabytes"], process.memory_info().rss / 1e9)
        ended = self.process.poll() is not None
        if ended or time.monotonic() - self._written > USAGE_SECONDS:
            write_text(self.entry.usage, json.dumps(self._usage) + "\n")
            self._written = time.monotonic()
        return ended


def cpu_minutes(process: psutil.Process) -> float:
    """Return the user and system time of a process and of its children that have ended."""
    return sum(process.cpu_times()[:4]) / 60


def run_benchmark(
    arguments: Mapping[str, Sequence[str]],
    configs: Mapping[str, Config],
    summarise: Callable[[Sequence[Entry]], tuple[dict[str, Any], str]],
    seeds: str,
    out: Path,
    jobs: int,
    cores: int = 1,
    baseline: bool = False,
    together: bool = False,
) -> str:
    """Train the runs that are not finished, and return the table. A failed run does not hide the others' scores.

    `arguments` has those of `dreamloom train` by task. `configs` are by task, or under "" one for all tasks.
    `summarise` gives results.json and table.md. The jobs share `cores` threads, and each has at least one.
    Each has a process of its own, unless they run `together`.
    """
    if not re.fullmatch(r"[,;\s]*([0-9]{1,9}([,;\s]+|$))+", seeds):
        raise UserError(f"--seeds must be whole numbers such as 1,2,3, but is '{seeds}'.")
    numbers = dict.fromkeys(map(int, re.findall("[0-9]+", seeds)))
    entries = [Entry(task, seed, out) for seed in numbers for task in arguments]
    every = entries + [entry.baseline for entry in entries if baseline]
    settings = SETTINGS if "" in configs else f"*/{SETTINGS}"
    written = (settings, "results.json", "table.md", *(str(each.log.relative_to(out)) for each in every))
    with writing(out, Output("benchmark", written, lambda folder: any(map(has_signature, folder.glob(settings))))):
        _store_configs({out / name: config for name, config in configs.items()})
        _train([entry for entry in entries if not entry.finished], arguments, jobs, cores, together)
        if finished := [entry for entry in entries if entry.finished]:
            waiting = [entry.baseline for entry in finished if baseline and not entry.baseline.finished]
            run_jobs({each: [*BASELINE, each.task, str(each.seed), str(out)] for each in waiting}, jobs)
            results, table = summarise(finished)
            write_text(out / "results.json", json.dumps(results, indent=2) + "\n")
            write_text(out / "table.md", table + "\n")
    if failed := [entry for entry in every if not entry.finished]:
        raise UserError(f"{len(failed)} of {len(every)} runs failed; see {failed[0].log}. The same command resumes.")
    return table


def shares_card(config: Config) -> bool:
    """Whether several such runs are faster in one process, where their CUDA graphs overlap."""
    graphs = config.training.cuda_graphs is not False and choose_device(config.training.device).type == "cuda"
    return graphs and ALGORITHMS.find(config).takes_turns


def headline(scores: Mapping[str, Any]) -> Result:
    """Return a run's real score, or else the first one of its verdict."""
    return min(results_of(scores), key=lambda each: (each.key != "return_mean", not each.metric.subject))


def by_seed(summary: Mapping[str, Any]) -> str:
    return "; ".join(f"{seed}: {number(score)}" for seed, score in summary["by_seed"].items())


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Format rows of cells by column name. A column that no row fills is left out."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def read_overrides(overrides: Sequence[str], option: str | None = None, example: str = "") -> Layer:
    """Parse the overrides, and refuse the keys that the command sets. `option` lists the environments, if one does."""
    if stray := [word for word in overrides if "=" not in word]:
        listed = f"{option.lstrip('-')} and seeds" if option else "values and seeds"
        advice = f"List {listed} with commas, as in {option or '--seeds'} {example or '1,2'}."
        raise UserError(f"'{stray[0]}' is no KEY=VALUE. {advice}")
    layer = parse_overrides(overrides)
    own_keys = (("env", "id", option), ("training", "global_seed", "--seeds"), ("eval", "eval_dir", "--out"))
    for section, key, setter in own_keys:
        if setter and isinstance(layer.get(section), dict) and key in layer[section]:
            raise UserError(f"Drop {section}.{key}, which {setter} sets for each run.")
    return layer


def resolve_run(layers: ConfigLayers) -> Config:
    """Return the config, and refuse a misspelt key of the algorithm here rather than in every run."""
    config = layers.resolve()
    layers.refuse_unused(config, [f"agent.{key}" for key in config.agent.params if not ALGORITHMS.takes(config, key)])
    return config


def read_tasks(
    text: str, known: Mapping[str, Sequence[str]], option: str, spelling: Callable[[str], str] = str
) -> list[str]:
    """Return the tasks that a list of names stands for, in any letter case. `known` has the tasks of each name."""
    by_lower_case = {name.lower(): tasks for name, tasks in known.items()}
    if not (names := [spelling(name) for name in re.findall(r"[^,;\s]+", text)]):
        raise UserError(f"{option} is empty. Give a list with commas.")
    if unknown := [name for name in names if name.lower() not in by_lower_case]:
        advice = suggest(unknown[0], known) or f" They are: {', '.join(known)}."
        raise UserError(f"'{unknown[0]}' is not one of the benchmark's {option.lstrip('-')}.{advice}")
    return list(dict.fromkeys(task for name in names for task in by_lower_case[name.lower()]))


def log_score(entry: Entry) -> None:
    logger.info("%s: %s", entry, number(entry.read_result()["score"]))


def run_jobs(
    commands: Mapping[Entry, list[str]], jobs: int, threads: int = 1, record: Callable[[Entry], None] = log_score
) -> None:
    """Run `jobs` commands at a time, and call `record` for each that succeeds. A stop signal is passed on to them."""
    waiting = list(commands)
    running: list[Job] = []
    with _interruptible() as stack:
        stack.callback(_stop, running)
        while waiting or running:
            while waiting and len(running) < jobs:
                entry = waiting.pop(0)
                logger.info("%s: training. Its progress is in %s", entry, entry.log)
                running.append(Job(entry, commands[entry], threads))
            time.sleep(0.2)
            for job in [job for job in running if job.has_ended()]:
                running.remove(job)
                if job.process.returncode:
                    last = job.entry.log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
                    logger.warning("%s failed: %s", job.entry, last)
                else:
                    record(job.entry)


def run_together(arguments: Mapping[Entry, list[str]], jobs: int, record: Callable[[Entry], None]) -> None:
    """Train `jobs` runs at a time in this process, and call `record` for each that succeeds."""

    def train(entry: Entry) -> None:
        recipe, *overrides = (each for each in arguments[entry] if each != "--smoke")
        usage, began = entry.read_usage(), time.thread_time()
        logger.info("%s: training in %s", entry, entry.path)
        entry.path.parent.mkdir(exist_ok=True)
        torch._dynamo.config.recompile_limit = COMPILED_SHAPES  # Each thread has its own.
        try:
            with ExitStack() as stack:
                stack.callback(lambda: write_usage(entry, usage, time.thread_time() - began))
                dreamloom.train(recipe, overrides, entry.path, smoke="--smoke" in arguments[entry], progress=False)
        except Exception as error:
            write_text(entry.log, traceback.format_exc())
            logger.warning("%s failed: %s", entry, one_line(error))
        else:
            record(entry)

    def write_usage(entry: Entry, earlier: dict[str, float], seconds: float) -> None:
        memory = max(earlier["peak_gigabytes"], psutil.Process().memory_info().rss / 1e9)  # of all runs
        usage = {"cpu_minutes": earlier["cpu_minutes"] + seconds / 60, "peak_gigabytes": memory}
        write_text(entry.usage, json.dumps(usage) + "\n")

    with _interruptible(), tf32(choose_device("auto")):  # No run may restore the precision while another goes on.
        take_turns([functools.partial(train, entry) for entry in arguments], jobs)


def _interruptible() -> ExitStack:
    """Return a block in which every stop signal raises `KeyboardInterrupt`."""
    stack = ExitStack()
    for each in stop_signals():
        stack.callback(signal.signal, each, signal.signal(each, signal.default_int_handler))
    return stack


def _read_numbers(path: Path, keys: Sequence[str]) -> dict[str, Any]:
    """Read a JSON object, after checking that these keys hold numbers."""
    with suppress(ValueError, KeyError, TypeError):
        values = json.loads(path.read_bytes())
        if all(isinstance(values[key], int | float) for key in keys):
            return values
    raise UserError(f"{path} is damaged. Move it away, and run the same command again.")


def _store_configs(configs: Mapping[Path, Config]) -> None:
    """Store each folder's config. It cannot change once a run has begun there, so that a table never mixes two."""
    begun = [folder for folder in configs if (folder / SETTINGS).exists() and any(folder.glob("**/seed-*/"))]
    for folder in begun:
        if changes := changed_keys(checked(read_stored_config(folder / SETTINGS)), configs[folder]):
            named = ", ".join(f"{key} (from {old} to {now})" for key, (old, now) in list(changes.items())[:5])
            raise UserError(f"The benchmark in {folder} cannot change {named}. Drop that, or give a new --out.")
    for folder in configs.keys() - begun:
        write_text(folder / SETTINGS, to_yaml(configs[folder]))


def _train(
    entries: Sequence[Entry], arguments: Mapping[str, Sequence[str]], jobs: int, cores: int, together: bool
) -> None:
    def record(entry: Entry) -> None:
        """Write the result. Its minutes count training over all resumes, and the evaluation after it."""
        scores = json.loads((entry.path / "eval" / "scores.json").read_bytes())
        saved = Checkpoints(entry.path / "checkpoints").paths()[-1].stat().st_mtime
        result = {"task": entry.task, "seed": entry.seed, "score": headline(scores).estimate.value, "threads": threads}
        result |= {"random_score": scores.get("random_return_mean"), "env_steps": scores.get("env_steps")}
        result |= {"episodes": scores.get("episodes"), "minutes": (scores["train_seconds"] + time.time() - saved) / 60}
        entry.write_result(result | entry.read_usage())
        log_score(entry)

    words, threads = {}, max(cores // min(jobs, len(entries) or 1), 1)
    for entry in entries:
        if not entry.path.exists():  # Any usage and baseline are those of a run that is gone.
            for path in filter(Path.exists, (entry.usage, entry.baseline.result)):
                path.rename(set_aside_path(entry.path.parent, path.name))
        words[entry] = [*arguments[entry.task], f"training.global_seed={entry.seed}"]
    if together:
        run_together(words, jobs, record)
    else:
        run_jobs({entry: [*TRAIN, *own, f"--out={entry.path}"] for entry, own in words.items()}, jobs, threads, record)


def _stop(running: list[Job]) -> None:
    for job in running:
        with suppress(psutil.NoSuchProcess):
            job.process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))
    for job in running:
        job.process.wait()
        job.has_ended()
    if running:
        logger.info("Stopped, and saved. The same command resumes.")
