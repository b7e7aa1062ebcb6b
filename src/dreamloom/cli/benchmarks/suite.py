"""The harness of the benchmark commands: a folder with a run for each task and seed, each in a process of its own."""

import dataclasses
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dreamloom.cli.benchmarks.worker import read_usage
from dreamloom.config.checks import checked
from dreamloom.config.layers import Layer, changed_keys, parse_overrides, to_yaml
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError, suggest
from dreamloom.core.files import set_aside_path, write_text
from dreamloom.report.formatting import number
from dreamloom.training.folders import Output, has_signature, writing
from dreamloom.training.loop import stop_signals
from dreamloom.training.migrations import read_stored_config

logger = logging.getLogger(__name__)

SETTINGS = "settings.yaml"
WORKER = [sys.executable, "-m", "dreamloom.cli.benchmarks.worker"]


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
        """Return the result, after checking that `score` and the keys in `numbers` hold numbers."""
        try:
            result = json.loads(self.result.read_bytes())
            if all(isinstance(result[key], int | float) for key in ("score", *numbers)):
                return result
        except (ValueError, KeyError, TypeError):
            pass
        raise UserError(f"{self.result} is damaged. Move it away to score that run again.")


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """What a benchmark trains, and how it reports the results."""

    arguments: Mapping[str, Sequence[str]]  # of `dreamloom train`, by task
    configs: Mapping[str, Config]  # by task, or under "" one for all tasks
    variables: Mapping[str, str]  # for the environment of each process
    result: Callable[[Entry, Mapping[str, Any]], dict[str, Any]]  # a run's own keys of result.json, from its scores
    summarise: Callable[[Sequence[Entry]], tuple[dict[str, Any], str]]  # results.json and table.md
    baseline: Sequence[str] = ()  # the command that trains a baseline, given a run's task, seed and suite


def run_benchmark(benchmark: Benchmark, seeds: Sequence[int], out: Path, jobs: int) -> str:
    """Train the runs that are not finished, and return the table. A failed run does not hide the others' scores."""
    entries = [Entry(task, seed, out) for seed in seeds for task in benchmark.arguments]
    baselines = [entry.baseline for entry in entries if benchmark.baseline]
    settings = SETTINGS if "" in benchmark.configs else f"*/{SETTINGS}"
    logs = (str(each.log.relative_to(out)) for each in (*entries, *baselines))
    written = (settings, "results.json", "table.md", *logs)
    with writing(out, Output("benchmark", written, lambda folder: any(map(has_signature, folder.glob(settings))))):
        _store_configs({out / name: config for name, config in benchmark.configs.items()})
        _train(benchmark, [entry for entry in entries if not entry.finished], jobs)
        if finished := [entry for entry in entries if entry.finished]:
            waiting = [entry.baseline for entry in finished if benchmark.baseline and not entry.baseline.finished]
            commands = {each: [*benchmark.baseline, each.task, str(each.seed), str(out)] for each in waiting}
            run_processes(commands, jobs, benchmark.variables)
            results, table = benchmark.summarise(finished)
            write_text(out / "results.json", json.dumps(results, indent=2) + "\n")
            write_text(out / "table.md", table + "\n")
    entries += baselines
    if failed := [entry for entry in entries if not entry.finished]:
        raise UserError(f"{len(failed)} of {len(entries)} runs failed; see {failed[0].log}. The same command resumes.")
    return table


def markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Format rows of cells by column name. A column that no row fills is left out."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def read_overrides(overrides: Sequence[str], option: str, example: str) -> Layer:
    """Parse the overrides, and refuse the keys that the command sets. `option` is the one that lists the tasks."""
    if stray := [word for word in overrides if "=" not in word]:
        advice = f"List {option.lstrip('-')} and seeds with commas, as in {option} {example}."
        raise UserError(f"'{stray[0]}' is no KEY=VALUE. {advice}")
    layer = parse_overrides(overrides)
    own_keys = (("env", "id", option), ("training", "global_seed", "--seeds"), ("eval", "eval_dir", "--out"))
    for section, key, setter in own_keys:
        if isinstance(layer.get(section), dict) and key in layer[section]:
            raise UserError(f"Drop {section}.{key}, which {setter} sets for each run.")
    return layer


def read_tasks(names: Sequence[str], known: Mapping[str, Sequence[str]], kind: str) -> list[str]:
    """Return the tasks that the names stand for, in any letter case. `known` has the tasks of each name."""
    by_lower_case = {name.lower(): tasks for name, tasks in known.items()}
    if unknown := [name for name in names if name.lower() not in by_lower_case]:
        advice = suggest(unknown[0], known) or f" They are: {', '.join(known)}."
        raise UserError(f"'{unknown[0]}' is not one of the benchmark's {kind}.{advice}")
    return list(dict.fromkeys(task for name in names for task in by_lower_case[name.lower()]))


def read_seeds(text: str) -> list[int]:
    if not all(re.fullmatch("[0-9]{1,9}", seed) for seed in read_list(text, "--seeds")):
        raise UserError(f"--seeds must be whole numbers such as 1,2,3, but is '{text}'.")
    return list(dict.fromkeys(map(int, read_list(text, "--seeds"))))


def read_list(text: str, option: str) -> list[str]:
    if not (parts := re.findall(r"[^,;\s]+", text)):
        raise UserError(f"{option} is empty. Give a list with commas.")
    return parts


def run_processes(
    commands: Mapping[Entry, list[str]],
    jobs: int,
    variables: Mapping[str, str],
    record: Callable[[Entry], None] = lambda entry: None,
) -> None:
    """Run `jobs` commands at a time, with further environment `variables`. Calls `record` for each that succeeds.

    Each has its own process group, so it gets one stop signal, from here.
    """
    waiting = list(commands)
    running: dict[Entry, subprocess.Popen] = {}
    options: Any = {"start_new_session": True, "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)}
    options["env"] = {**os.environ, **variables}
    with ExitStack() as stack:
        for each in stop_signals():
            stack.callback(signal.signal, each, signal.signal(each, signal.default_int_handler))
        stack.callback(_stop, running)
        while waiting or running:
            if waiting and len(running) < jobs:
                entry = waiting.pop(0)
                logger.info("%s: training. Its progress is in %s", entry, entry.log)
                entry.path.parent.mkdir(exist_ok=True)
                with entry.log.open("ab") as log:
                    running[entry] = subprocess.Popen(commands[entry], stdout=log, stderr=log, **options)
                continue
            time.sleep(0.2)
            for entry in [entry for entry, process in running.items() if process.poll() is not None]:
                if running.pop(entry).returncode:
                    last = entry.log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
                    logger.warning("%s failed: %s", entry, last)
                else:
                    record(entry)
                    logger.info("%s: %s", entry, number(entry.read_result()["score"]))


def _store_configs(configs: Mapping[Path, Config]) -> None:
    """Store each folder's config, unless one differs from the stored one, so that a table never mixes two."""
    new = {folder: config for folder, config in configs.items() if not (folder / SETTINGS).exists()}
    for folder, config in configs.items():
        if folder not in new and (changes := changed_keys(checked(read_stored_config(folder / SETTINGS)), config)):
            named = ", ".join(f"{key} (from {old} to {now})" for key, (old, now) in list(changes.items())[:5])
            advice = "Repeat its settings, or give a new --out."
            raise UserError(f"The benchmark in {folder} cannot change {named}. {advice}")
    for folder, config in new.items():
        write_text(folder / SETTINGS, to_yaml(config))


def _train(benchmark: Benchmark, entries: Sequence[Entry], jobs: int) -> None:
    def record(entry: Entry) -> None:
        scores = json.loads((entry.path / "eval" / "scores.json").read_bytes())
        result = {"seed": entry.seed, "score": scores["return_mean"], "env_steps": scores["env_steps"]}
        entry.write_result(benchmark.result(entry, scores) | result | read_usage(entry.usage))

    commands = {}
    for entry in entries:
        if not entry.path.exists():  # Any usage and baseline are those of a run that is gone.
            entry.usage.unlink(missing_ok=True)
            if entry.baseline.finished:
                entry.baseline.result.rename(set_aside_path(entry.baseline.path, entry.baseline.result.name))
        own = [f"training.global_seed={entry.seed}", f"--out={entry.path}"]
        commands[entry] = [*WORKER, str(entry.usage), "train", *benchmark.arguments[entry.task], *own]
    run_processes(commands, jobs, benchmark.variables, record)


def _stop(running: dict[Entry, subprocess.Popen]) -> None:
    for process in running.values():
        process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))
    for process in running.values():
        process.wait()
    if running:
        logger.info("Stopped, and saved. The same command resumes.")
