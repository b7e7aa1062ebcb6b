"""The Dreamer agent: its speed on a GPU, and its small recipe beside `control` on a CPU.

    python benchmarks/dreamer.py speed --together 4
    python benchmarks/dreamer.py compare crafter doom --minutes 40

`speed` times the start, one update and a whole run, and then several runs that share the card. Run it twice: the
second start has torch's compile cache. `compare` trains both recipes where the camera moves, for the same CPU time or
100,000 steps. It needs crafter and vizdoom, and a new --out. Further KEY=VALUE overrides go after --set.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import dreamloom
from dreamloom.core.devices import synchronize, tf32
from dreamloom.core.turns import take_turns
from dreamloom.training.learner import Learner

WARM_UPDATES, TIMED_UPDATES = 8, 50
TIMED_RUN = ["env.id=Boxing", "env.steps=20000", "eval.kind=none"]
GAMES = {"crafter": ["env.id=crafter:CrafterReward-v1"], "doom": ["env.id=diamond:Maze-v0"]}


def speed(recipe: str, overrides: list[str], together: int) -> None:
    update, warm_at, learners = Learner.update, list[float](), list[Learner]()

    def watched(learner: Learner) -> None:
        update(learner)
        if learner.updates == WARM_UPDATES:
            synchronize(learner.accelerator.device)
            warm_at.append(time.time())
            learners.append(learner)

    def train(out: Path, seed: int = 0) -> None:
        dreamloom.train(recipe, [*TIMED_RUN, *overrides, f"training.global_seed={seed}"], out, progress=False)

    def seconds_an_update() -> float:
        """Of the runs that have just ended, from the first one's warm-up on, with acting, storing and checkpoints."""
        return (time.time() - warm_at[0]) / sum(learner.updates - WARM_UPDATES for learner in learners)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Learner, "update", watched):
        train(Path(folder, "alone"))
        whole, (learner,) = seconds_an_update(), learners
        device, began = learner.accelerator.device, time.time()
        with tf32(device):
            for _ in range(TIMED_UPDATES):
                update(learner)
        synchronize(device)
        alone = (time.time() - began) / TIMED_UPDATES
        print(f"From the command to update {WARM_UPDATES}: {warm_at[0] - psutil.Process().create_time():.0f} s")
        print(
            f"One update on {device.type}: {1e3 * alone:.1f} ms. A whole run takes {whole / alone:.2f} times as long."
        )
        if together > 1:
            warm_at.clear()
            learners.clear()
            take_turns([functools.partial(train, Path(folder, str(seed)), seed) for seed in range(together)], together)
            print(f"{together} whole runs at once: {1e3 * seconds_an_update():.1f} ms for each update")


def compare(game: str, recipe: str, overrides: list[str], minutes: float, out: Path) -> None:
    """Train until the CPU time is spent, and then evaluate."""
    began = time.process_time()

    def spent(row: dict[str, Any]) -> bool:
        return time.process_time() - began >= 60 * minutes

    settings = [*GAMES[game], "env.steps=100000", "eval.episodes=32", *overrides]
    scores = dreamloom.train(recipe, settings, out / f"{game}-{recipe}", callback=spent, progress=False).scores
    names = ("env_steps", "return_mean", "random_return_mean", "psnr", "psnr_repeat_last")
    print(f"{game}, {recipe}:", ", ".join(f"{name} {scores[name]:.4g}" for name in names if name in scores), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["speed", "compare"])
    parser.add_argument("games", nargs="*", help=" or ".join(GAMES))
    parser.add_argument(
        "--recipes", nargs="+", help="by default dreamer for `speed`, and the two CPU recipes for `compare`"
    )
    parser.add_argument("--together", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=40)
    parser.add_argument("--out", type=Path, default=Path("runs/dreamer"))
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if arguments.part == "speed":
        speed((arguments.recipes or ["dreamer"])[0], arguments.set, arguments.together)
    for game in arguments.games:
        for recipe in arguments.recipes or ("dreamer-small", "control"):
            compare(game, recipe, arguments.set, arguments.minutes, arguments.out)


if __name__ == "__main__":
    main()
