"""The recipe `clone` on PushT, from scripted demonstrations: cloning, improvement, and the ranking of policies.

    python benchmarks/pusht.py improvement ranking --seeds 1 2 3

Episodes last 150 steps and do not end at a success. The state is the pusher's
position, the block's, and the cosine and sine of its angle. Further KEY=VALUE overrides go after --set.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import zarr
from scipy.stats import spearmanr

import dreamloom
from dreamloom.report.estimates import Estimate

STEPS, DEMONSTRATIONS, EVALUATIONS = 150, 300, 100
CLONING_ONLY = ["agent.improvement_start=null", "agent.world_model_updates=0"]
FLAWS, RANKED_FLAWS = (0.2, 0.8), (0.0, 0.3, 0.5, 0.7, 0.85, 1.0)
GOAL, GOAL_ANGLE, CENTRE, GYRATION, RADIUS = 256 + 256j, np.pi / 4, 45j, 55, 15
BOXES = ((15j, 60 + 15j), (75j, 15 + 45j))  # the T's two rectangles, as centres and half sides
CONTACTS = np.array(  # points on the T and their outward normals
    [(x, -1j) for x in (-48, -24, 0, 24, 48)]
    + [(x + 30j, 1j) for x in (-48, 48)]
    + [(side * 60 + 15j, side) for side in (-1, 1)]
    + [(side * 15 + y * 1j, side) for side in (-1, 1) for y in (55, 80, 108)]
    + [(120j, 1j)]
)


def clearance(points: np.ndarray) -> np.ndarray:
    """Return the distance to the T of points in its frame. Positions are complex numbers throughout."""
    gaps = [(abs((points - at).real) - half.real, abs((points - at).imag) - half.imag) for at, half in BOXES]
    return np.min([np.hypot(x.clip(0), y.clip(0)) for x, y in gaps], 0)


class Script:
    """Pushes at the contact that best reduces the pose error. For the share `flaw` of the time its goal is wrong."""

    def __init__(self, flaw: float, seed: int) -> None:
        self.flaw, self.random = flaw, np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        self.left = 0

    def __call__(self, observation: dict) -> np.ndarray:
        if not self.left:
            self.left, self.error = 15, self.random.normal(size=3) * (self.random.random() < self.flaw)
        self.left -= 1
        agent, block, turn = observation["state"].astype(float).view(complex)
        turn /= abs(turn)
        goal_turn = np.exp(1j * (GOAL_ANGLE + self.error[2]))
        goal = GOAL + 80 * complex(*self.error[:2]) + CENTRE * goal_turn
        move = self._move((agent - block) / turn, (goal - block) / turn - CENTRE, np.angle(goal_turn / turn))
        target = agent + move * turn + complex(*self.random.normal(0, 4, 2))
        return np.array([target.real, target.imag]).clip(0, 512)

    @staticmethod
    def _move(agent: complex, offset: complex, angle: float) -> complex:
        points, normals = CONTACTS.T
        spins = ((points - CENTRE).conj() * -normals).imag / GYRATION
        gains = ((offset.conjugate() * -normals).real + GYRATION * angle * spins) / np.hypot(1, spins)
        starts = points + (RADIUS + 8) * normals
        best = np.argmax(gains / (1 + abs(starts - agent) / 150))
        along = (starts[best] - agent) / -normals[best]
        if abs(along.imag) < 9 and -14 < along.real < 8:
            return -normals[best] * (min(gains[best], 36) + 4 + 1j * along.imag)
        way = starts[best] - agent
        if clearance(agent + way * np.linspace(0.15, 1, 10)).min() > RADIUS:
            return way * min(1.2, 70 / abs(way))
        outward = (agent - CENTRE) / abs(agent - CENTRE)
        side = np.sign(np.angle((starts[best] - CENTRE + 30 * normals[best]) / outward))
        moves = 60 * outward * np.exp(1j * side * np.linspace(2.2, 0, 9))
        return moves[
            np.argmax(np.minimum(clearance(agent + 0.25 * moves), clearance(agent + 0.6 * moves)) > RADIUS + 4)
        ]


def play(policy: Callable, seed: int) -> dict[str, np.ndarray]:
    env, rows = gym.make("gym_pusht:gym_pusht/PushT-v0").unwrapped, []
    raw = env.reset(seed=seed)[0]
    policy.reset()
    for _ in range(STEPS + 1):
        state = np.array([*raw[:4], np.cos(raw[4]), np.sin(raw[4])], np.float32)
        action = policy({"state": state})
        raw, reward, *_ = env.step(action)
        rows.append((state, action, reward * (len(rows) < STEPS)))
    return dict(zip(("state", "action", "reward"), map(np.array, zip(*rows, strict=True)), strict=True))


def real_returns(policy: Callable) -> list[float]:
    return [play(policy, 10**6 + episode)["reward"].sum() for episode in range(EVALUATIONS)]


def demonstrations(seed: int, out: Path) -> Path:
    if not (path := out / f"data{seed}.zarr").exists():
        flaws = np.random.default_rng(seed).uniform(*FLAWS, DEMONSTRATIONS)
        episodes = [play(Script(flaw, 1000 * seed + n), 1000 * seed + n) for n, flaw in enumerate(flaws)]
        root = zarr.open_group(path, mode="w")
        for name in episodes[0]:
            root[f"data/{name}"] = np.concatenate([each[name] for each in episodes])
        root["meta/episode_ends"] = (STEPS + 1) * np.arange(1, DEMONSTRATIONS + 1)
    return path


def train(name: str, seed: int, args: argparse.Namespace, *settings: str) -> dreamloom.Run:
    folder = args.out / "-".join([name, *args.set, f"seed{seed}"]).replace("/", "_")
    if not (folder / "eval" / "scores.json").exists():
        data = f"dataset.data_dir={demonstrations(seed, args.out)}"
        dreamloom.train("clone", [data, f"training.global_seed={seed}", *args.set, *settings], folder)
    return dreamloom.load(folder)


def show(name: str, returns: list[float]) -> None:
    estimate = Estimate.of_samples(returns)
    print(f"  {name:<24}{estimate.value:6.1f} ± {estimate.above:.1f}", flush=True)


def improvement(seed: int, args: argparse.Namespace) -> None:
    """Both policies get the same updates, and all policies play from the same starts."""
    returns = {}
    for name, settings in {"cloned": CLONING_ONLY, "improved": []}.items():
        began, run = time.process_time(), train(name, seed, args, *settings)
        if not (path := run.path / "eval" / "benchmark.json").exists():
            minutes = (time.process_time() - began) / 60
            path.write_text(json.dumps({"cpu_minutes": minutes, "returns": real_returns(run.make_policy())}))
        stored = json.loads(path.read_text())
        show(f"{name}, {stored['cpu_minutes']:.1f} minutes", returns.setdefault(name, stored["returns"]))
    show("paired difference", np.subtract(returns["improved"], returns["cloned"]).tolist())
    show("demonstrations", zarr.open(demonstrations(seed, args.out))["data/reward"][:].reshape(-1, STEPS + 1).sum(1))


def ranking(seed: int, args: argparse.Namespace) -> None:
    run, pairs = train("improved", seed, args), []
    for flaw in RANKED_FLAWS:
        pairs.append((real_returns(Script(flaw, seed)), run.score(Script(flaw, seed), 32, seed)["returns"]))
        show(f"flaw {flaw}, real", pairs[-1][0])
        show("  simulated", pairs[-1][1])
    print(f"  Spearman {spearmanr([[np.mean(each) for each in pair] for pair in pairs]).statistic:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases = {"improvement": improvement, "ranking": ranking}
    parser.add_argument("cases", nargs="+", choices=list(cases))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/pusht"))
    args = parser.parse_args()
    for seed in args.seeds:
        for case in args.cases:
            print(f"{case}, seed {seed}:")
            cases[case](seed, args)


if __name__ == "__main__":
    main()
