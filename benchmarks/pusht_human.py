"""The recipe `clone` on PushT's 206 human demonstrations, from pixels and the pusher's position.

    python benchmarks/pusht_human.py pusht_cchi_v7_replay.zarr --improve

The score is LeRobot's: each episode's largest overlap of the block with its goal, as a share of the 95% that counts as
a success. --improve then trains the clone further on rewards that the environment gives to the recorded poses, with
and without improvement in the world model. Further KEY=VALUE overrides go after --set.
"""

import argparse
import json
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import zarr

import dreamloom
from dreamloom.report.estimates import Estimate

FURTHER = ["training.epochs=3", "agent.policy_updates=100", "agent.world_model_updates=300", "agent.candidates=4"]
FURTHER += [f"policy.training.scheduler.{key}=2e-4" for key in ("base_lr", "final_lr")]


def make_env() -> gym.Env:
    return gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")


def demonstrations(source: Path, folder: Path, rewarded: bool) -> Path:
    """Write an episode store without the block's pose, which the source has among its states."""
    env, data = make_env(), zarr.open(source, mode="r")
    store, ends = dreamloom.Episodes(folder, env.observation_space, env.action_space), data["meta/episode_ends"][:]

    def reward(state: np.ndarray) -> float:
        game = env.unwrapped
        game.block.angle = state[4]  # first, since the block turns about its centre of mass
        game.block.position = state[2:4].tolist()
        return min(game._get_coverage() / game.success_threshold, 1)

    env.reset(seed=0)
    for start, end in list(zip([0, *ends], ends, strict=False))[len(store) :]:
        frames, states, actions = (data[f"data/{key}"][start:end] for key in ("img", "state", "action"))
        observations = {"pixels": frames.astype(np.uint8), "agent_pos": states[:, :2].astype(float)}
        store.append(observations, actions[:-1], list(map(reward, states[1:])) if rewarded else None)
    return folder


def overlaps(run: dreamloom.Run, episodes: int) -> list[float]:
    env, policy, largest = make_env(), run.make_policy(), []
    for episode in range(episodes):
        observation, best, ends = env.reset(seed=10**5 + episode)[0], 0.0, [False]
        policy.reset()
        while not any(ends):
            observation, reward, *ends, _ = env.step(policy(observation))
            best = max(best, float(reward))
        largest.append(best)
    return largest


def measure(name: str, args: argparse.Namespace, rewarded: bool, *settings: str) -> np.ndarray:
    if not (path := args.out / f"{name}.json").exists():
        data = demonstrations(args.source, args.out / ("rewarded" if rewarded else "data"), rewarded)
        began, settings = time.process_time(), (f"dataset.data_dir={data}", *args.set, *settings)
        run = dreamloom.train("clone", settings, args.out / name, progress=False)
        minutes = (time.process_time() - began) / 60
        path.write_text(json.dumps({"cpu_minutes": minutes, "overlaps": overlaps(run, args.episodes)}))
    stored = json.loads(path.read_text())
    values, estimate = np.array(stored["overlaps"]), Estimate.of_samples(stored["overlaps"])
    print(
        f"{name}: overlap {estimate.value:.3f} ± {estimate.above:.3f}, success {np.mean(values >= 1):.0%}, "
        f"after {stored['cpu_minutes']:.1f} CPU minutes",
        flush=True,
    )
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--improve", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/pusht-human"))
    args = parser.parse_args()
    measure("cloned", args, False)
    if args.improve:
        further = [*FURTHER, *(f"{name}.ckpt={args.out / 'cloned'}" for name in ("stage_2", "policy"))]
        plain = measure("further", args, True, *further, "agent.world_model_updates=0")
        improved = measure("improved", args, True, *further, "agent.improvement_start=1")
        gain = Estimate.of_samples((improved - plain).tolist())
        print(f"Improvement adds {gain.value:.3f} ± {gain.above:.3f}, by pairs of episodes")


if __name__ == "__main__":
    main()
