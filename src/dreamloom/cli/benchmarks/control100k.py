"""The control benchmark: one recipe on tasks from state and from pixels, beside the peers' published scores."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamloom.cli.benchmarks import sb3, suite
from dreamloom.cli.benchmarks.suite import Entry, markdown_table
from dreamloom.config.catalog import product_of
from dreamloom.config.layers import Layer, parse_overrides
from dreamloom.config.resolve import ConfigLayers, read_request, resolve
from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError
from dreamloom.envs.single import RECALL
from dreamloom.report.formatting import number
from dreamloom.training.migrations import upgrade_config

RECIPE, SIMULATOR_STEPS = "control", 100_000
PEERS_REPEAT = 2  # of actions in DeepMind Control. From pixels, `control` takes 4, which halves its time.


@dataclasses.dataclass(frozen=True)
class Task:
    """An environment. A task has no learning settings, so the benchmark measures the recipe's defaults."""

    id: str
    peers: Mapping[str, int] = dataclasses.field(default_factory=dict)  # published scores at SIMULATOR_STEPS
    action_repeat: int = 1
    pixels: bool = False  # it observes rendered frames
    camera: bool = False  # its own observation is a frame

    def overrides(self, with_steps: bool = True, recipe: str = RECIPE) -> list[str]:
        repeat = self.action_repeat if recipe == RECIPE else min(self.action_repeat, PEERS_REPEAT)
        keys = [f"env.id={self.id}", f"env.action_repeat={repeat}", *["env.pixels=true"] * self.pixels]
        return keys + [f"env.steps={SIMULATOR_STEPS // repeat}"] * with_steps


def _state(name: str, *scores: int) -> Task:
    return Task(f"dm_control/{name}-v0", dict(zip(("TD-MPC2", "SAC"), scores, strict=False)), action_repeat=2)


def _pixels(name: str, *scores: int) -> Task:
    peers = dict(zip(("DreamerV3", "MR.Q", "DrQ-v2"), scores, strict=True))
    return Task(f"dm_control/{name}-v0", peers, action_repeat=4, pixels=True)


def _mujoco(name: str, *scores: int) -> Task:
    return Task(f"{name}-v5", dict(zip(("DHMBPO", "MBPO"), scores, strict=True)))


GROUPS = {
    "state": {
        "walker-walk": _state("walker-walk", 962, 708),
        "cheetah-run": _state("cheetah-run", 519, 310),
        "walker-run": _state("walker-run", 723, 340),
        "cartpole-swingup": _state("cartpole-swingup"),
    },
    "pixels": {
        "walker-walk-pixels": _pixels("walker-walk", 639, 568, 170),
        "cheetah-run-pixels": _pixels("cheetah-run", 337, 254, 273),
        "cartpole-swingup-pixels": _pixels("cartpole-swingup", 614, 478, 626),
        "cup-catch-pixels": _pixels("ball_in_cup-catch", 877, 194, 359),
    },
    "mujoco": {
        "hopper": _mujoco("Hopper", 3399, 3315),
        "walker2d": _mujoco("Walker2d", 6457, 3476),
        "halfcheetah": _mujoco("HalfCheetah", 9878, 9563),
    },
    "sparse": {
        "mountaincar": Task("MountainCar-v0"),
        "minigrid-empty": Task("minigrid:MiniGrid-Empty-Random-6x6-v0"),
        "minigrid-doorkey": Task("minigrid:MiniGrid-DoorKey-6x6-v0"),
    },
    "memory": {"recall": Task(RECALL)},
    "more-state": {
        "acrobot-swingup": _state("acrobot-swingup", 179),
        "cartpole-swingup-sparse": _state("cartpole-swingup_sparse", 0),
        "cup-catch": _state("ball_in_cup-catch", 981),
        "finger-spin": _state("finger-spin", 948),
        "finger-turn-hard": _state("finger-turn_hard", 484),
        "fish-swim": _state("fish-swim", 205),
        "hopper-hop": _state("hopper-hop", 14),
        "hopper-stand": _state("hopper-stand", 28),
        "pendulum-swingup": _state("pendulum-swingup", 724),
        "quadruped-walk": _state("quadruped-walk", 487),
        "reacher-easy": _state("reacher-easy", 937),
        "reacher-hard": _state("reacher-hard", 414),
    },
}
DEFAULT_TASKS = [name for group, tasks in GROUPS.items() if group != "more-state" for name in tasks]
TASKS = {name: task for group in GROUPS.values() for name, task in group.items()}
TASKS["crafter"] = Task("crafter:CrafterReward-v1", camera=True)


def run_suite(
    overrides: Sequence[str],
    tasks: str | None,
    seeds: str,
    out: Path,
    jobs: int,
    baseline: bool,
    smoke: bool,
    recipe: str = RECIPE,
) -> str:
    """Run `dreamloom control100k`, and return the table of scores."""
    smoke = suite.read_overrides(overrides, "--tasks", "hopper,sparse").get("smoke") is True or smoke
    known = {name: [name] for name in TASKS} | {group: list(members) for group, members in GROUPS.items()}
    names = DEFAULT_TASKS if tasks is None else suite.read_tasks(tasks, known, "--tasks")
    request = upgrade_config(read_request(recipe))
    settings = {name: [*TASKS[name].overrides(not smoke, request["recipe"]), *overrides] for name in names}
    configs = {name: _resolve(request, each, smoke, TASKS[name].camera) for name, each in settings.items()}
    if baseline:
        sb3.import_sb3()
    arguments = {name: [recipe, *each, *["--smoke"] * smoke] for name, each in settings.items()}
    together = all(map(suite.shares_card, configs.values()))
    return suite.run_benchmark(arguments, configs, _report, seeds, out, jobs, baseline=baseline, together=together)


def _resolve(request: Layer, overrides: Sequence[str], smoke: bool, camera: bool) -> Config:
    """Return a task's config, with the recipe's defaults for its kind of observation."""
    layer = parse_overrides(overrides)
    config = resolve(request, layer, smoke)
    if "recipe" in layer or config.dataset.is_set or config.eval.kind in ("static", "none"):
        raise UserError("The benchmark trains and scores in the environment. Drop recipe, dataset.* and eval.kind.")
    if product_of(config.recipe) != "agents" or config.env.atari_protocol:
        raise UserError(f"The recipe '{config.recipe}' cannot learn these tasks. Use --recipe control or dreamer.")
    traits = ["with_cameras" if camera or config.env.pixels else "without_cameras"]
    traits += [*["model_free"] * config.agent.model_free, "with_rewards"]
    return suite.resolve_run(ConfigLayers(request, layer, smoke, traits=traits))


def _report(entries: Sequence[Entry]) -> tuple[dict[str, Any], str]:
    """Summarise each task. Scores and steps are means over seeds, and time and memory are maxima."""
    runs = [entry.read_result("env_steps", "random_score", *suite.USAGE) for entry in entries]
    baselines = [entry.baseline.read_result("env_steps") for entry in entries if entry.baseline.finished]
    tasks = {}
    for task in dict.fromkeys(entry.task for entry in entries):
        own, theirs = ([each for each in results if each["task"] == task] for results in (runs, baselines))
        row = _over_seeds(own) | {"random_score": statistics.fmean(run["random_score"] for run in own)}
        row |= {key: max(run[key] for run in own) for key in suite.USAGE}
        baseline = _over_seeds(theirs) | {"algorithm": theirs[0].get("algorithm", "")} if theirs else None
        tasks[task] = row | {"baseline": baseline, "peers": dict(TASKS[task].peers)}
    table = markdown_table([{"Task": name} | _cells(task) for name, task in tasks.items()])
    return {"tasks": tasks, "runs": runs, "baselines": baselines}, table


def _over_seeds(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        "score": statistics.fmean(run["score"] for run in runs),
        "by_seed": {run["seed"]: run["score"] for run in runs},
        "env_steps": round(statistics.fmean(run["env_steps"] for run in runs)),
    }


def _cells(task: Mapping[str, Any]) -> dict[str, str]:
    baseline = task["baseline"]
    return {
        "Score": number(task["score"]),
        "By seed": suite.by_seed(task),
        "Random": number(task["random_score"]),
        "Steps": number(task["env_steps"]),
        "CPU minutes": f"{task['cpu_minutes']:.1f}",
        "Peak GB": f"{task['peak_gigabytes']:.2f}",
        "SB3": f"{baseline['algorithm']} {number(baseline['score'])}" if baseline else "",
        "SB3 by seed": suite.by_seed(baseline) if baseline else "",
        "SB3 steps": number(baseline["env_steps"]) if baseline else "",
        "Published": "; ".join(f"{name} {number(score)}" for name, score in task["peers"].items()),
    }
