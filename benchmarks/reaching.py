"""The recipe `clone` with its default settings, on tasks in which a marker must reach an object that a camera shows.

    python benchmarks/reaching.py dots clutter named --seeds 1 2

Each task is trained by the plain command on noisy scripted demonstrations, and played from new starts. An episode is
a success if it ends with the marker on the target. Further KEY=VALUE overrides go after --set.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
from scipy.ndimage import zoom

import dreamloom

EVALUATIONS, SPEED = 100, 0.1
SPLITS = ("training", "heldout")
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 190, 60),
    "blue": (50, 80, 230),
    "yellow": (235, 215, 40),
    "purple": (150, 60, 190),
    "orange": (240, 140, 30),
    "cyan": (50, 210, 220),
    "white": (245, 245, 245),
    "black": (15, 15, 15),
    "grey": (120, 120, 120),
}
SHAPES = {  # a norm whose unit ball is the shape
    "ball": np.hypot,
    "box": lambda x, y: 1.1 * np.maximum(abs(x), abs(y)),
    "diamond": lambda x, y: 0.8 * (abs(x) + abs(y)),
    "cross": lambda x, y: np.maximum(0.8 * np.maximum(abs(x), abs(y)), 2.5 * np.minimum(abs(x), abs(y))),
}
MOVES = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])


@dataclass
class Task:
    """Positions run from −1 to 1. With several `targets`, two are shown and an instruction names one."""

    marker: str
    targets: tuple[str, ...]
    distractors: tuple[str, ...] = ()
    background: str = "black"  # a colour, "texture", or "changing" for a new texture in each episode
    size: tuple[int, int] = (64, 64)
    radius: float = 0.1  # of the objects, and the distance that counts as a success
    action: str = "velocity"  # or "position" or "discrete"
    proprioception: bool = True
    wrist: bool = False  # a second camera, which moves with the marker
    steps: int = 30
    noise: float = 0.3  # of the demonstrations, as a share of the top speed


TASKS = {
    # The defaults were tuned on these.
    "dots": Task("blue ball", ("red ball",)),
    "clutter": Task("white cross", ("green box",), ("red ball", "yellow diamond"), "texture", proprioception=False),
    "servo": Task("black ball", ("orange diamond",), ("purple box",), "white", (96, 96), 0.07, "position"),
    "crowd": Task("white ball", ("red ball",), ("red cross", "orange ball", "purple box", "blue ball"), "changing"),
    "named": Task("white ball", ("red ball", "green ball"), background="grey"),
    # These were only scored.
    "tiny": Task("yellow box", ("cyan ball",), background="grey", radius=0.06, proprioception=False, steps=40),
    "keys": Task("red diamond", ("blue cross",), ("green ball",), "white", (48, 48), 0.12, "discrete", steps=45),
    "tables": Task("black box", ("yellow ball",), ("blue box",), "changing", (84, 84), action="position"),
    "wrist": Task("orange ball", ("purple box",), ("cyan cross",), "texture", (96, 128), wrist=True),
    "shapes": Task("green ball", ("orange box", "orange cross"), (), "black", (80, 80), 0.12, "position"),
    "pantry": Task("black cross", ("red box", "blue ball", "yellow diamond"), (), "texture", proprioception=False),
}


class Reach(gym.Env):
    def __init__(self, task: Task) -> None:
        self.task, frame = task, gym.spaces.Box(0, 255, (*task.size, 3), np.uint8)
        plane = gym.spaces.Box(-1, 1, (2,), np.float32)
        fields = {"camera": frame}
        fields |= ({"wrist": frame} if task.wrist else {}) | ({"state": plane} if task.proprioception else {})
        self.observation_space = gym.spaces.Dict(fields)
        self.action_space = gym.spaces.Discrete(len(MOVES)) if task.action == "discrete" else plane
        self.y, self.x = np.meshgrid(*((np.arange(n) + 0.5) * 2 / n - 1 for n in task.size), indexing="ij")

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        task, random = self.task, self.np_random
        names = [*random.permutation(task.targets)[:2], *task.distractors]
        while True:
            places = random.uniform(-0.8, 0.8, (len(names) + 1, 2))
            if np.sort(np.linalg.norm(places[:, None] - places, axis=2))[:, 1].min() > 3 * task.radius:
                break
        self.position, self.goal, self.age = places[-1], places[0], 0
        self.text = f"move to the {names[0]}" if len(task.targets) > 1 else ""
        self.scene = np.full((*task.size, 3), COLOURS.get(task.background, 0), float)
        if task.background not in COLOURS:
            tiles = (random if task.background == "changing" else np.random.default_rng(0)).uniform(60, 180, (8, 8, 3))
            self.scene = zoom(tiles, (task.size[0] / 8, task.size[1] / 8, 1), order=1)
        for name, place in zip(names, places, strict=False):
            self.scene = self._drawn(name, place)
        return self._observe(), {"text": self.text} if self.text else {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        if self.task.action == "position":
            move = (action - self.position) / SPEED
        else:
            move = MOVES[action] if self.task.action == "discrete" else action
        self.position, self.age = (self.position + SPEED * move.clip(-1, 1)).clip(-1, 1), self.age + 1
        distance = float(np.linalg.norm(self.goal - self.position))
        return (
            self._observe(),
            -distance,
            False,
            self.age == self.task.steps,
            {"is_success": distance < self.task.radius},
        )

    def demonstrate(self) -> np.ndarray:
        way = (self.goal - self.position) / SPEED
        if self.task.action == "discrete":
            best = np.linalg.norm(way - MOVES, axis=1).argmin()
            return self.np_random.integers(len(MOVES)) if self.np_random.random() < self.task.noise / 2 else best
        move = (way / max(np.linalg.norm(way), 1) + self.np_random.normal(0, self.task.noise, 2)).clip(-1, 1)
        return np.float32(self.position + SPEED * move if self.task.action == "position" else move).clip(-1, 1)

    def _drawn(self, name: str, place: np.ndarray) -> np.ndarray:
        colour, shape = name.split()
        inside = SHAPES[shape](self.x - place[0], self.y - place[1]) < self.task.radius
        return np.where(inside[..., None], COLOURS[colour], self.scene)

    def _observe(self) -> dict[str, np.ndarray]:
        frame = self._drawn(self.task.marker, self.position).astype(np.uint8)
        fields = {"camera": frame, "state": np.float32(self.position)}
        if self.task.wrist:
            rows, columns = (
                ((centre + (np.arange(n) / n - 0.5) + 1) * n / 2).astype(int).clip(0, n - 1)
                for centre, n in zip(self.position[::-1], self.task.size, strict=True)
            )
            fields["wrist"] = frame[rows][:, columns]
        return {key: fields[key] for key in self.observation_space}


def demonstrations(task: Task, seed: int, folder: Path) -> Path:
    """Write an episode store of 40 demonstrations, or of 100 with instructions."""
    env = Reach(task)
    store = dreamloom.Episodes(folder, env.observation_space, env.action_space)
    for episode in range(len(store), 100 if len(task.targets) > 1 else 40):
        observations, actions = [env.reset(seed=1000 * seed + episode)[0]], []
        for _ in range(task.steps):
            actions.append(env.demonstrate())
            observations.append(env.step(actions[-1])[0])
        store.append(observations, actions, text=env.text)
    return folder


def success_rate(task: Task, run: dreamloom.Run) -> float:
    env, policy, successes = Reach(task), run.make_policy(), 0
    for episode in range(EVALUATIONS):
        observation, info = env.reset(seed=10**6 + episode)
        policy.reset(text=info.get("text"))
        for _ in range(task.steps):
            observation, *_, info = env.step(policy(observation))
        successes += info["is_success"]
    return successes / EVALUATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/reaching"))
    args = parser.parse_args()
    for seed in args.seeds:
        for name in args.tasks:
            data = demonstrations(TASKS[name], seed, args.out / f"{name}-{seed}-data")
            settings, began = [f"dataset.data_dir={data}", f"training.global_seed={seed}"], time.process_time()
            run = dreamloom.train("clone", settings + args.set, args.out / f"{name}-{seed}", progress=False)
            seconds, errors = time.process_time() - began, [run.scores[f"{each}_action_error"] for each in SPLITS]
            print(
                f"{name}, seed {seed}: {success_rate(TASKS[name], run):.0%} after {seconds:.0f} CPU seconds. "
                f"Action error: {errors[0]:.3f} in training, {errors[1]:.3f} held out",
                flush=True,
            )


if __name__ == "__main__":
    main()
