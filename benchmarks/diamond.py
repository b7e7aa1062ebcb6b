"""DIAMOND: the small recipe's simulator against the recipe `video`, and the speed of the published size.

    python benchmarks/diamond.py simulate doom boxing
    python benchmarks/diamond.py play
    python benchmarks/diamond.py updates --set training.device=cuda training.compile=true

`simulate` records random play, of which about 20,000 steps train and 2,000 are held out, and scores the frame eight
steps ahead. It writes a clip of 100 imagined steps. Each run has its own folder, so the script can resume.
`play` times one step of the learned simulator, and `updates` one update of each model, after the first have warmed up.
Further KEY=VALUE overrides of the DIAMOND run go after --set.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from PIL import Image

import dreamloom
from dreamloom.agents.evaluation.evaluator import Evaluator
from dreamloom.cli.record import record
from dreamloom.report.pictures import write_film

GAMES = {"doom": ("diamond:Maze-v0", []), "boxing": ("Boxing", ["agent.longest_hold=null"])}
RECORDING = ["env.steps=22000", "agent.warmup_hold=4", "training.image_size=64"]
SCORING = ["agent.policy_updates=0", "eval.kind=static", "eval.perceptual=true", "eval.windows=256"]
SCORING += ["eval.long_horizon=null", "training.checkpoint_seconds=300"]
AHEAD, CLIP_STEPS, MAZE_SIZE = 8, 100, (64, 48)


def maze(render_mode: str | None = None) -> gym.Env:
    """ViZDoom's My Way Home, at four tics a step."""
    from vizdoom import ScreenResolution

    name = "vizdoom.gymnasium_wrapper:VizdoomMyWayHome-v1"
    return gym.wrappers.TransformObservation(
        gym.make(name, frame_skip=4, screen_resolution=ScreenResolution.RES_160X120),
        lambda seen: np.asarray(Image.fromarray(seen["screen"]).resize(MAZE_SIZE, Image.Resampling.BOX)),
        gym.spaces.Box(0, 255, (*MAZE_SIZE[::-1], 3), np.uint8),
    )


if __name__ != "__main__":
    gym.register("Maze-v0", maze)


def simulate(game: str, recipe: str, overrides: list[str], out: Path) -> None:
    data, folder = out / f"{game}-data", out / f"{game}-{recipe}"
    if not data.exists():
        print(record(GAMES[game][0], data, [*RECORDING, *GAMES[game][1]], None, None, False))
    began = time.process_time()
    run = dreamloom.train(recipe, [f"dataset.data_dir={data}", *SCORING, *overrides], folder, progress=False)
    scores = json.loads((folder / "eval" / "scores.json").read_text())
    print(f"{game}, {recipe}: {(time.process_time() - began) / 60:.1f} CPU minutes with scoring. {AHEAD} steps ahead:")
    for name, values in scores.items():
        if name.startswith(("perceptual", "psnr")) and name.endswith("_by_horizon"):
            print(f"  {name.removesuffix('_by_horizon')}: {values[AHEAD - 1]:.4f}", flush=True)
    write_clip(run, folder / "media" / "play.gif")


@torch.no_grad()
def write_clip(run: dreamloom.Run, path: Path) -> None:
    """Imagine from the middle one of the held-out starts, with the recorded actions."""
    replay, simulator, (key,) = Evaluator(run.ctx, run.agent).episodes, run.simulator, run.ctx.spec.cameras
    ends, steps = replay.full_sequences(CLIP_STEPS)
    rows = replay.rows(ends[[len(ends) // 2]], steps + 1)[0]
    state, frames = simulator.model.start(replay.batch_at(rows[:, 0], simulator.model.info.context)), []
    torch.manual_seed(0)
    for action, real in zip(replay.actions_between(rows).unbind(1), replay.observations(rows[0, 1:])[key], strict=True):
        state = simulator.imagine(state, action)[1]
        frames.append([("real", real.cpu().numpy()), ("imagined", run.agent.render(state)[key][0].cpu().numpy())])
    write_film(path, frames, 10)


def untrained(folder: Path, overrides: list[str], updates: int) -> dreamloom.Run:
    """Make `updates` updates of each model of the recipe `diamond`, on 200 steps of Boxing."""
    settings = ["env.id=Boxing", "env.steps=200", "agent.catch_up=1", "training.log_interval=1", "eval.kind=static"]
    settings += [f"agent.world_model_updates={updates}", f"agent.policy_updates={updates}"]
    settings += ["eval.split=training", "eval.horizon=1", "eval.windows=1"]
    return dreamloom.train("diamond", [*settings, *overrides], folder, progress=False)


def time_play(folder: Path, overrides: list[str]) -> None:
    untrained(folder, [*overrides, "policy.training.batch_size=1"], 0)
    for steps in (3, 1):
        env, seconds = dreamloom.load(folder, [f"sampler.num_steps={steps}"]).make_env(), []
        for _ in range(30):
            env.reset()
            began = time.perf_counter()
            env.step(0)
            seconds.append(time.perf_counter() - began)
        print(f"{steps} denoising step(s): {1 / statistics.median(seconds):.1f} frames a second")


def time_updates(folder: Path, overrides: list[str], updates: int) -> None:
    """Logging an update's metrics waits for the device, so the logged times are those of finished work."""
    untrained(folder, overrides, updates)
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for task, name in (("world_model", "Denoiser and reward network"), ("policy", "Actor-critic")):
        seconds = np.diff([row["seconds"] for row in rows if row["task"] == task])
        print(f"{name}: {1000 * np.median(seconds[len(seconds) // 2 :]):.0f} ms an update")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["simulate", "play", "updates"])
    parser.add_argument("games", nargs="*", help=" or ".join(GAMES))
    parser.add_argument("--recipes", nargs="+", default=["diamond-small", "video"])
    parser.add_argument("--video-epochs", type=int)
    parser.add_argument("--updates", type=int, default=40)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/diamond"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if args.part == "play":
            time_play(Path(name), args.set)
        elif args.part == "updates":
            time_updates(Path(name), args.set, args.updates)
        else:
            for game in args.games or GAMES:
                for recipe in args.recipes:
                    epochs = [] if args.video_epochs is None else [f"training.epochs={args.video_epochs}"]
                    simulate(game, recipe, epochs if recipe == "video" else args.set, args.out)


if __name__ == "__main__":
    main()
