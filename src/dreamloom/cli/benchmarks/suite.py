"""What the benchmark commands share: a folder with a run for each task and seed, each in a process of its own."""

import dataclasses
import json
import logging
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dreamloom.config.checks import checked
from dreamloom.config.layers import Layer, changed_keys, parse_overrides, to_yaml
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.report.formatting import number
from dreamloom.training.folders import Output, has_signature
from dreamloom.training.loop import stop_signals
from dreamloom.training.migrations import read_stored_config

logger = logging.getLogger(__name__)

SETTINGS = "settings.yaml"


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
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def finished(self) -> bool:
        return self.result.exists()

    def read_scores(self) -> dict[str, Any]:
        return json.loads((self.path / "eval" / "scores.json").read_bytes())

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


def benchmark_output(settings: str) -> Output:
    entries = (settings, "results.json", "table.md", "*/*.log")
    return Output("benchmark", entries, lambda folder: any(map(has_signature, folder.glob(settings))))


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


def read_seeds(text: str) -> list[int]:
    if not all(re.fullmatch("[0-9]{1,9}", seed) for seed in read_list(text, "--seeds")):
        raise UserError(f"--seeds must be whole numbers such as 1,2,3, but is '{text}'.")
    return list(dict.fromkeys(map(int, read_list(text, "--seeds"))))


def read_list(text: str, option: str) -> list[str]:
    if not (parts := re.findall(r"[^,;\s]+", text)):
        raise UserError(f"{option} is empty. Give a list with commas.")
    return parts


def fix_configs(configs: Mapping[Path, Config]) -> None:
    """Store each folder's config, unless one differs from the stored one, so that a table never mixes two."""
    new = {folder: config for folder, config in configs.items() if not (folder / SETTINGS).exists()}
    for folder, config in configs.items():
        if folder not in new and (changes := changed_keys(checked(read_stored_config(folder / SETTINGS)), config)):
            named = ", ".join(f"{key} (from {old} to {now})" for key, (old, now) in list(changes.items())[:5])
            advice = "Repeat its settings, or give a new --out."
            raise UserError(f"The benchmark in {folder} cannot change {named}. {advice}")
    for folder, config in new.items():
        write_text(folder / SETTINGS, to_yaml(config))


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


def require_finished(entries: Sequence[Entry]) -> None:
    if failed := [entry for entry in entries if not entry.finished]:
        raise UserError(f"{len(failed)} of {len(entries)} runs failed; see {failed[0].log}. The same command resumes.")


def write_results(out: Path, results: Mapping[str, Any], table: str) -> None:
    write_text(out / "results.json", json.dumps(results, indent=2) + "\n")
    write_text(out / "table.md", table + "\n")


def _stop(running: dict[Entry, subprocess.Popen]) -> None:
    for process in running.values():
        process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))
    for process in running.values():
        process.wait()
    if running:
        logger.info("Stopped, and saved. The same command resumes.")
