"""The CPU time of stepping an Atari game at random under the protocol, which is the floor of a training run's.

python benchmarks/emulator.py --game Boxing
"""

import argparse
import time

import numpy as np

from dreamloom.cli.benchmarks.atari100k import FRAME_SKIP, STEPS
from dreamloom.envs.atari import SCREEN_HEIGHT, AtariGame, find_rom

COPIES = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--game", default="Boxing")
    rom = find_rom(parser.parse_args().game)
    if rom is None:
        parser.error("--game names no Atari game")
    env = AtariGame(rom, COPIES, FRAME_SKIP, SCREEN_HEIGHT)
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(env.single_action_space.n, size=(STEPS // COPIES, COPIES))
    began = time.process_time()
    for each in actions:
        env.step(each)
    print(f"{STEPS:,} steps took {time.process_time() - began:.0f} s of CPU time.")


if __name__ == "__main__":
    main()
