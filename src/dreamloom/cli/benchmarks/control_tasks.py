"""The tasks of the control benchmark, with the peers' published scores, and the summary of its runs."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from dreamloom.envs import recall

SIMULATOR_STEPS = 100_000

Results = Sequence[Mapping[str, Any]]  # one for each run


@dataclasses.dataclass(frozen=True)
class Task:
    """An environment. A task has no learning settings, so the benchmark measures the recipe's defaults."""

    id: str
    peers: Mapping[str, int] = dataclasses.field(default_factory=dict)  # published scores at SIMULATOR_STEPS
    action_repeat: int = 1
    pixels: bool = False

    def overrides(self, with_steps: bool = True) -> list[str]:
        keys = [f"env.id={self.id}", f"env.action_repeat={self.action_repeat}", *["env.pixels=true"] * self.pixels]
        return keys + [f"env.steps={SIMULATOR_STEPS // self.action_repeat}"] * with_steps


def _state(name: str, *scores: int) -> Task:
    return Task(f"dm_control/{name}-v0", dict(zip(("TD-MPC2", "SAC"), scores, strict=False)), action_repeat=2)


def _pixels(name: str, *scores: int) -> Task:
    peers = dict(zip(("DreamerV3", "MR.Q", "DrQ-v2"), scores, strict=True))
    return Task(f"dm_control/{name}-v0", peers, action_repeat=4, pixels=True)


def _mujoco(name: str, *scores: int) -> Task:
    return Task(f"{name}-v5", dict(zip(("DHMBPO", "MBPO", "CrossQ"), scores, strict=True)))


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
        "hopper": _mujoco("Hopper", 3399, 3315, 2764),
        "walker2d": _mujoco("Walker2d", 6457, 3476, 3914),
        "halfcheetah": _mujoco("HalfCheetah", 9878, 9563, 8112),
    },
    "sparse": {
        "mountaincar": Task("MountainCar-v0"),
        "minigrid-empty": Task("minigrid:MiniGrid-Empty-Random-6x6-v0"),
        "minigrid-doorkey": Task("minigrid:MiniGrid-DoorKey-6x6-v0"),
    },
    "memory": {"recall": Task(recall.ID)},
}
TASKS = {name: task for group in GROUPS.values() for name, task in group.items()}


def summarise(runs: Results, baselines: Results) -> dict[str, dict[str, Any]]:
    """Return a row for each task. Scores and steps are means over seeds, and time and memory are maxima."""
    rows = {}
    for task in dict.fromkeys(run["task"] for run in runs):
        own, theirs = ([each for each in results if each["task"] == task] for results in (runs, baselines))
        row = _over_seeds(own) | {"random_score": statistics.fmean(run["random_score"] for run in own)}
        row |= {key: max(run[key] for run in own) for key in ("cpu_minutes", "peak_gigabytes")}
        baseline = _over_seeds(theirs) | {"algorithm": theirs[0].get("algorithm", "")} if theirs else None
        rows[task] = row | {"baseline": baseline, "peers": dict(TASKS[task].peers)}
    return rows


def _over_seeds(runs: Results) -> dict[str, Any]:
    return {
        "score": statistics.fmean(run["score"] for run in runs),
        "by_seed": {run["seed"]: run["score"] for run in runs},
        "env_steps": round(statistics.fmean(run["env_steps"] for run in runs)),
    }
