"""`data label` on videos of random play whose actions are withheld, except for 200 steps.

    python benchmarks/latent_actions.py doom-basic doom-defend freeway pong --seed 1

The score is the share of the withheld steps whose inferred action is the true one. Actions that look alike, such as
firing where that does nothing, count as different. Further KEY=VALUE overrides go after --set.
"""

import argparse
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from arm import write_video

from dreamloom.cli.label import label_dataset
from dreamloom.data.store import EpisodeStore

STEPS, LABELLED, CLIP = 4000, 200, 100
ATARI, DOOM = {"repeat_action_probability": 0}, {"frame_skip": 4}
GAMES = {
    "doom-maze": ("vizdoom.gymnasium_wrapper:VizdoomMyWayHome-v1", DOOM),
    "doom-basic": ("vizdoom.gymnasium_wrapper:VizdoomBasic-v1", DOOM),
    "doom-defend": ("vizdoom.gymnasium_wrapper:VizdoomDefendCenter-v1", DOOM),
    "boxing": ("ale_py:ALE/Boxing-v5", ATARI),
    "freeway": ("ale_py:ALE/Freeway-v5", ATARI),
    "pong": ("ale_py:ALE/Pong-v5", ATARI),
}


def record(game: str, seed: int, folder: Path) -> None:
    """Write clips, each with its true actions in a hidden file. The first clips also get an action table."""
    name, options = GAMES[game]
    env, random, steps, over = gym.make(name, **options), np.random.default_rng(seed), 0, True
    folder.mkdir(parents=True)
    while steps < STEPS:
        if over:
            observation = env.reset(seed=seed * STEPS + steps)[0]
        frames, actions, over = [observation], [], False
        while not over and len(actions) < (min(CLIP, LABELLED - steps) if steps < LABELLED else CLIP):
            action = random.integers(env.action_space.n)
            observation, _, *ends, _ = env.step(action)
            if not (over := any(ends)):  # Doom shows no last frame.
                frames.append(observation)
                actions.append(action)
        if actions:
            write_video(
                folder / f"{steps}.mp4", [each["screen"] if isinstance(each, dict) else each for each in frames]
            )
            np.save(folder / f".{steps}.mp4.npy", actions)
            if steps < LABELLED:
                np.savetxt(folder / f"{steps}.csv", actions, "%d", header="action", comments="")
        steps += len(actions)
    env.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("games", nargs="+", choices=list(GAMES))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--actions", type=int, default=9)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/latent-actions"))
    args = parser.parse_args()
    for game in args.games:
        if not (videos := args.out / f"{game}{args.seed}").exists():
            record(game, args.seed, videos)
        with tempfile.TemporaryDirectory() as name:
            began, overrides = time.process_time(), [f"training.global_seed={args.seed}", *args.set]
            print(label_dataset(videos, Path(name), overrides, args.actions, None))
            minutes, store = (time.process_time() - began) / 60, EpisodeStore(Path(name))
            withheld = [number for number in range(len(store)) if "model_labelled" in store.metadata(number)]
            inferred = np.concatenate([store.episode(number)["action"][1:, 0] for number in withheld])
            true = np.concatenate([np.load(videos / f".{store.metadata(number)['name']}.npy") for number in withheld])
        print(
            f"{game}: {(inferred == true).mean():.1%} right, of {true.max() + 1} actions, in {minutes:.1f} CPU minutes"
        )


if __name__ == "__main__":
    main()
