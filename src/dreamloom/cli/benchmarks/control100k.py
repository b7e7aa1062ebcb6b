"""Training the recipe `control` on the tasks of its benchmark, and Stable-Baselines3 beside it."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dreamloom import api as load
from dreamloom.agents.evaluation.episodes import EpisodeBenchmark
from dreamloom.agents.evaluation.evaluator import Evaluator
from dreamloom.agents.run import AgentRun
from dreamloom.cli.benchmarks import suite, usage
from dreamloom.cli.benchmarks.control_table import table
from dreamloom.cli.benchmarks.control_tasks import GROUPS, TASKS, summarise
from dreamloom.cli.benchmarks.sb3 import import_sb3, sb3_player, train_sb3
from dreamloom.cli.benchmarks.suite import Entry
from dreamloom.config.layers import parse_overrides
from dreamloom.config.resolve import read_request, resolve
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError, suggest
from dreamloom.training.folders import writing

RECIPE, BASELINE = "control", "baseline"
WORKER = [sys.executable, "-m", "dreamloom.cli.worker"]
# LP_NUM_THREADS=0 makes Mesa's software renderer draw in the calling thread.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "LP_NUM_THREADS": "0"}


def run_suite(
    overrides: Sequence[str], tasks: str | None, seeds: str, out: Path, jobs: int, baseline: bool, smoke: bool
) -> str:
    """Train the runs that are not finished, and return the table of scores."""
    smoke = suite.read_overrides(overrides, "--tasks", "hopper,sparse").get("smoke") is True or smoke
    settings = {name: [*TASKS[name].overrides(with_steps=not smoke), *overrides] for name in _tasks(tasks)}
    entries = [Entry(name, seed, out) for seed in suite.read_seeds(seeds) for name in settings]
    configs = {out / name: _resolve(each, smoke) for name, each in settings.items()}
    if baseline:
        import_sb3()
    with writing(out, suite.benchmark_output("*/settings.yaml")):
        suite.fix_configs(configs)
        _train([entry for entry in entries if not entry.finished], settings, smoke, jobs)
        if baseline:
            _train_baselines([entry for entry in entries if entry.finished], jobs)
        text = _conclude(entries, out)
        suite.require_finished([*entries, *map(_baseline_of, entries)] if baseline else entries)
        return text


def run_baseline(task: str, seed: int, out: Path) -> None:
    """Train and score Stable-Baselines3, with the environment, steps, CPU time and evaluation of a finished run."""
    entry = Entry(task, seed, out)
    ours, run = entry.read_result("env_steps", "cpu_minutes"), load(entry.path)
    assert isinstance(run, AgentRun)
    ctx, settings = run.ctx, run.config.eval
    model = train_sb3(ctx.make_env, seed, ours["env_steps"], lambda: usage.cpu_minutes() < ours["cpu_minutes"])
    minutes, player = usage.cpu_minutes(), sb3_player(model, settings.deterministic)
    returns = EpisodeBenchmark(ctx.make_env, player, settings, Evaluator(ctx, run.agent).seed).agent_returns()
    result = {"task": task, "seed": seed, "algorithm": type(model).__name__, "score": returns.mean().item()}
    _baseline_of(entry).write_result(result | {"env_steps": model.num_timesteps, "cpu_minutes": minutes})


def _tasks(text: str | None) -> list[str]:
    known = {name: [name] for name in TASKS} | {group: list(tasks) for group, tasks in GROUPS.items()}
    names = suite.read_list(text, "--tasks") if text is not None else list(TASKS)
    if unknown := [name for name in names if name.lower() not in known]:
        advice = suggest(unknown[0].lower(), known) or f" They are: {', '.join(known)}."
        raise UserError(f"'{unknown[0]}' is not one of the benchmark's tasks or groups.{advice}")
    return list(dict.fromkeys(task for name in names for task in known[name.lower()]))


def _resolve(overrides: Sequence[str], smoke: bool) -> Config:
    """Return a task's config, with the recipe's defaults for its kind of observation."""
    request, layer = read_request(RECIPE), parse_overrides(overrides)
    config = resolve(request, layer, smoke)
    if config.recipe != RECIPE or config.dataset.is_set or config.eval.kind == "static":
        raise UserError("The benchmark trains and scores in the environment. Drop recipe, dataset.* and eval.kind.")
    traits = ["with_cameras" if config.env.pixels else "without_cameras", *["model_free"] * config.agent.model_free]
    return resolve(request, layer, smoke, traits=[*traits, "with_rewards"])


def _train(entries: Sequence[Entry], settings: dict[str, list[str]], smoke: bool, jobs: int) -> None:
    commands = {}
    for entry in entries:
        if not entry.path.exists():  # These files would be those of a run that was deleted.
            _usage_file(entry).unlink(missing_ok=True)
            _baseline_of(entry).result.unlink(missing_ok=True)
        own = [f"training.global_seed={entry.seed}", f"--out={entry.path}", *["--smoke"] * smoke]
        commands[entry] = [*WORKER, f"--usage={_usage_file(entry)}", "train", RECIPE, *settings[entry.task], *own]
    suite.run_processes(commands, jobs, ONE_THREAD, _record)


def _train_baselines(entries: Sequence[Entry], jobs: int) -> None:
    waiting = [each for each in map(_baseline_of, entries) if not each.finished]
    commands = {each: [*WORKER, BASELINE, each.task, str(each.seed), f"--out={each.suite}"] for each in waiting}
    suite.run_processes(commands, jobs, ONE_THREAD)


def _baseline_of(entry: Entry) -> Entry:
    return Entry(entry.task, entry.seed, entry.suite, BASELINE)


def _usage_file(entry: Entry) -> Path:
    return entry.path.with_suffix(".usage.json")


def _record(entry: Entry) -> None:
    scores = entry.read_scores()
    result = {"task": entry.task, "seed": entry.seed, "score": scores["return_mean"]}
    result |= {"random_score": scores["random_return_mean"], "env_steps": scores["env_steps"]}
    entry.write_result(result | usage.read_usage(_usage_file(entry)))


def _read(entry: Entry, *numbers: str) -> dict[str, Any]:
    return entry.read_result("env_steps", *numbers) | {"task": entry.task, "seed": entry.seed}


def _conclude(entries: Sequence[Entry], out: Path) -> str:
    """Write the table of the finished runs, so that one failure does not hide the others' scores."""
    finished = [entry for entry in entries if entry.finished]
    runs = [_read(each, "random_score", *usage.KEYS) for each in finished]
    baselines = [_read(each) for each in map(_baseline_of, finished) if each.finished]
    tasks = summarise(runs, baselines)
    suite.write_results(out, {"tasks": tasks, "runs": runs, "baselines": baselines}, text := table(tasks))
    return text
