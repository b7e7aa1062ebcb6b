"""The real steps that `control` needs on a sparse task, with and without 20 scripted demonstrations.

A run stops once 18 of its last 20 training episodes have reached the goal, and is then evaluated on new episodes.
"""

import argparse
import json
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import dreamloom

DEMONSTRATIONS, MISTAKES = 20, 0.1  # the share of the expert's actions that are random
DIRECTIONS = ((1, 0), (0, 1), (-1, 0), (0, -1))
LEFT, RIGHT, FORWARD, PICK_UP, TOGGLE = 0, 1, 2, 3, 5


def swing(env: Any) -> int:
    return 2 * (env.state[1] >= 0)


def unlock(env: Any) -> int:
    """Take the shortest way to the key, the door or the goal, whichever is next."""
    kinds = {cell.type: cell for cell in env.grid.grid if cell}
    target = "goal" if kinds["door"].is_open else "door" if env.carrying else "key"
    queue, seen = deque([(*env.agent_pos, env.agent_dir, None)]), set()
    while queue:
        x, y, way, first = queue.popleft()
        ahead = x + DIRECTIONS[way][0], y + DIRECTIONS[way][1]
        if (cell := env.grid.get(*ahead)) and cell.type == target:
            return {"key": PICK_UP, "door": TOGGLE, "goal": FORWARD}[target] if first is None else first
        moves = {LEFT: (x, y, (way - 1) % 4), RIGHT: (x, y, (way + 1) % 4)}
        moves |= {FORWARD: (*ahead, way)} if cell is None or cell.can_overlap() else {}
        queue += [(*pose, action if first is None else first) for action, pose in moves.items() if pose not in seen]
        seen.update(moves.values())
    return PICK_UP  # A dropped key blocks the way.


class Push(gym.Env):
    """Push a puck into a small circle with a round finger. The only reward is 1 on arrival."""

    observation_space = gym.spaces.Box(-2, 2, (4,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.finger, self.puck = self.np_random.uniform([[-1, -0.5], [-0.5, -0.3]], [[-0.8, 0.5], [-0.3, 0.3]])
        return np.float32([*self.finger, *self.puck]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.finger = (self.finger + 0.08 * action).clip(-1, 1)
        if (gap := np.linalg.norm(self.puck - self.finger)) < 0.2:
            self.puck = self.finger + (self.puck - self.finger) * 0.2 / gap
        arrived = bool(np.linalg.norm(self.puck - (0.6, 0)) < 0.12)
        return np.float32([*self.finger, *self.puck]), float(arrived), arrived, False, {}


def push(env: Any) -> np.ndarray:
    way = (0.6, 0) - env.puck
    way /= np.linalg.norm(way)
    behind = env.puck - 0.2 * way - env.finger
    return np.float32((behind / 0.08 + 0.7 * way * (np.linalg.norm(behind) < 0.08)).clip(-1, 1))


gym.register("Push-v0", Push, max_episode_steps=60)
# The id, the expert, and the return above which an episode has reached the goal.
TASKS: dict[str, tuple[str, Callable[[Any], Any], float]] = {
    "mountaincar": ("MountainCar-v0", swing, -200),
    "doorkey": ("minigrid:MiniGrid-DoorKey-6x6-v0", unlock, 0),
    "push": ("Push-v0", push, 0),
}


def record(task: str, path: Path, seed: int) -> None:
    env, expert, random = gym.make(TASKS[task][0]), TASKS[task][1], np.random.default_rng(seed)
    store = dreamloom.Episodes(path, env.observation_space, env.action_space)
    env.action_space.seed(seed)
    for _ in range(DEMONSTRATIONS):
        observations, actions, rewards, ends = [env.reset(seed=int(random.integers(2**31)))[0]], [], [], [False]
        while not any(ends):
            actions.append(env.action_space.sample() if random.random() < MISTAKES else expert(env.unwrapped))
            observation, reward, *ends, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        store.append(observations, actions, rewards, terminated=ends[0])


def measure(task: str, seed: int, shown: bool, overrides: list[str]) -> dict[str, Any]:
    name, _, failure = TASKS[task]
    recent, started = deque[bool](maxlen=20), time.process_time()

    def is_solved(row: dict[str, Any]) -> bool:
        recent.extend([row["return"] > failure] if row["task"] == "episode" else [])
        return len(recent) == 20 and sum(recent) >= 18

    with tempfile.TemporaryDirectory() as folder:
        settings = [f"env.id={name}", f"training.global_seed={seed}", "eval.kind=dynamic", "eval.random_episodes=1"]
        settings += ["eval.noop_episodes=1", "eval.heldout_steps=50", "eval.deterministic=false"]
        result: dict[str, Any] = {"task": task, "seed": seed, "demonstrated_steps": 0}
        if shown:
            record(task, data := Path(folder, "data"), seed)
            settings.append(f"dataset.demonstrations={data}")
            result["demonstrated_steps"] = sum(len(each.actions) for each in dreamloom.Episodes(data))
        run = dreamloom.train("control", settings + overrides, Path(folder, "run"), callback=is_solved, progress=False)
        result |= {"steps": run.scores["env_steps"], "solved": sum(recent) >= 18}
        result["evaluated_success"] = float(np.mean(np.array(run.scores["returns"]) > failure))
    return result | {"cpu_seconds": round(time.process_time() - started)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("overrides", nargs="*", help="Such as env.steps=30000, after which a run gives up.")
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--only", choices=("with", "without"))
    arguments = parser.parse_args()
    for seed in map(int, arguments.seeds.split(",")):
        for kind in [arguments.only] if arguments.only else ["with", "without"]:
            print(json.dumps(measure(arguments.task, seed, kind == "with", arguments.overrides)), flush=True)


if __name__ == "__main__":
    main()
