"""The recipe `navigation` in ViZDoom's maze My Way Home, with its plans executed in the real game.

    python benchmarks/maze.py --seeds 1 2

Random walks that turn away from walls are recorded in NWM's layout. A goal is the frame 8 steps after a start on a
held-out walk, if it is at least a body's width away. The planner receives only the current frame and the goal frame.
A plan is a displacement, which a controller executes by odometry. The baselines use the same controller.
Further KEY=VALUE overrides go after --set. Each run has its own folder, so the script can resume.
"""

import argparse
import json
import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import vizdoom
from PIL import Image, ImageOps

import dreamloom
from dreamloom.data.poses import displacement, moved
from dreamloom.report.pictures import write_grid

WALKS, FRAMES, TICS = {"train": 130, "val": 20}, 100, 4
MAX_SPEED, MAX_TURN = 16.0, np.radians(14)  # map units and radians per step
AHEAD, BODY, PLANS = 8, 32, 3
CLEARANCE = 9  # in the depth buffer's units, of which a room is about 25 wide


class Maze:
    def __init__(self, seed: int) -> None:
        self.game, button, self.folder = vizdoom.DoomGame(), vizdoom.Button, tempfile.TemporaryDirectory()
        self.game.load_config(str(Path(vizdoom.scenarios_path) / "my_way_home.cfg"))
        self.game.set_doom_config_path(f"{self.folder.name}/doom.ini")
        self.game.set_available_buttons(
            [button.MOVE_FORWARD_BACKWARD_DELTA, button.MOVE_LEFT_RIGHT_DELTA, button.TURN_LEFT_RIGHT_DELTA]
        )
        self.game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        self.game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        self.game.set_depth_buffer_enabled(True)
        self.game.set_render_weapon(False)
        self.game.set_render_messages(False)
        self.game.set_window_visible(False)
        self.game.add_game_args("+movebob 0 +sv_cheats 1")  # The latter allows `warp`.
        self.game.set_seed(seed)
        self.game.init()

    def read(self, *names: str) -> np.ndarray:
        return np.array([self.game.get_game_variable(getattr(vizdoom.GameVariable, name)) for name in names])

    @property
    def pose(self) -> np.ndarray:
        return self.read("POSITION_X", "POSITION_Y", "ANGLE") * [1, 1, np.pi / 180]

    @property
    def view(self) -> np.ndarray:
        return self.game.get_state().screen_buffer.copy()

    @property
    def over(self) -> bool:
        """The episode ends at the vest in the last room."""
        return self.game.is_episode_finished()

    def clearances(self) -> list[float]:
        """Return the distance to the walls in each third of the view."""
        return [third.mean() for third in np.array_split(self.game.get_state().depth_buffer[58], 3)]

    def step(self, forward: float, left: float, turn: float) -> None:
        for _ in range(TICS):
            if not self.over:  # A push of 32 adds one unit a tic to the velocity.
                own = displacement(np.array([0, 0, self.pose[2]]), np.append(self.read("VELOCITY_X", "VELOCITY_Y"), 0))
                push = (32 * (np.array([forward, left]) / TICS - own[:2])).clip(-50, 50)
                self.game.make_action([push[0], -push[1], -np.degrees(turn) / TICS], 1)

    def place(self, pose: np.ndarray) -> None:
        self.game.new_episode()
        self.game.send_game_command(f"warp {pose[0]:.0f} {pose[1]:.0f}")
        self.game.make_action([0, 0, -np.degrees(displacement(self.pose, pose)[2])], 1)
        self.game.make_action([0, 0, 0], 2)
        error = displacement(self.pose, pose)
        assert np.hypot(*error[:2]) < 3 and abs(error[2]) < 0.02, f"The player was put {error} from its start."

    def follow(self, move: np.ndarray) -> None:
        """Drive toward a displacement for `AHEAD` steps, within the walks' speeds. Walls stop it."""
        target = moved(self.pose, move)
        for _ in range(AHEAD):
            rest = displacement(self.pose, target)
            self.step(*rest[:2] * min(MAX_SPEED / (np.hypot(*rest[:2]) + 1e-9), 1), rest[2].clip(-MAX_TURN, MAX_TURN))


def record(maze: Maze, folder: Path, random: np.random.Generator) -> None:
    for split, count in WALKS.items():
        for number in range(count):
            views, poses = [], []
            while len(views) < FRAMES:
                if not views or maze.over:
                    maze.game.new_episode()
                    views, poses, until, away = [], [], 0, 0
                views.append(maze.view)
                poses.append(maze.pose)
                if len(views) >= until:
                    heading = random.normal(0, 0.6) if random.random() < 0.7 else random.uniform(-np.pi, np.pi)
                    speed, until = MAX_SPEED * random.uniform(0.3, 1), len(views) + random.integers(3, 12)
                    turn = MAX_TURN * np.clip(random.normal(0, 0.4), -1, 1)
                left, ahead, right = maze.clearances()
                away = (away or (1 if left > right else -1)) if ahead < CLEARANCE else 0
                if away:
                    maze.step(-speed / 3, 0, away * MAX_TURN)
                else:
                    maze.step(speed * np.cos(heading), speed * np.sin(heading), turn)
            path = folder / split / f"walk{number}"
            path.mkdir(parents=True, exist_ok=True)
            for index, view in enumerate(views):
                Image.fromarray(view).save(path / f"{index}.jpg", quality=95)
            trajectory = {"position": np.array(poses)[:, :2], "yaw": np.array(poses)[:, 2]}
            (path / "traj_data.pkl").write_bytes(pickle.dumps(trajectory))
    (folder / ".whole").touch()


def evaluate_plans(run: dreamloom.Run, maze: Maze, data: Path, goals: int, random: np.random.Generator) -> dict:
    """Return the mean final distance to the goal, after one move and after replanning."""
    env = run.make_env()
    height, width = env.observation_space["image"].shape[:2]
    env.action_space.seed(0)

    def observation(picture: Image.Image) -> dict:
        return {"image": np.asarray(ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC))}

    pairs = []
    for walk in sorted((data / "val").iterdir()):
        stored = pickle.loads((walk / "traj_data.pkl").read_bytes())  # This script wrote it.
        poses = np.column_stack([stored["position"], stored["yaw"]])
        pairs += [(poses[t], poses[t + AHEAD], walk / f"{t + AHEAD}.jpg") for t in range(len(poses) - AHEAD)]
    pairs = [pair for pair in pairs if np.hypot(*(pair[1] - pair[0])[:2]) >= BODY]
    usual = np.mean([displacement(start, end) for start, end, _ in pairs], 0)
    distances, rows = {}, {"start": [], "goal": [], "reached": []}
    for index in random.choice(len(pairs), goals, replace=False):
        start, end, picture = pairs[index]
        planner = run.make_planner(observation(Image.open(picture)), seed=int(index))

        def plan(planner: Callable = planner) -> np.ndarray:
            planner.reset()
            return planner(observation(Image.fromarray(maze.view)))

        ways = {"standing still": lambda: np.zeros(3), "random": env.action_space.sample, "mean move": lambda: usual}
        for name, choose in (ways | {"planned": plan}).items():
            maze.place(start)
            first = maze.view if not maze.over else None
            for number in range(1, PLANS + 1):
                if not maze.over:
                    maze.follow(choose()[:3])
                distances.setdefault(name, {}).setdefault(number, []).append(np.hypot(*(maze.pose - end)[:2]))
        if len(rows["goal"]) < 8 and not maze.over:
            for name, view in zip(rows, (first, np.asarray(Image.open(picture)), maze.view), strict=True):
                rows[name].append(view)
    write_grid(run.path / "media" / "goals.png", [(name, np.stack(views)) for name, views in rows.items()])
    return {name: [np.mean(each) for each in by_plans.values()] for name, by_plans in distances.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1], help="each has its own walks")
    parser.add_argument("--goals", type=int, default=100)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/maze"))
    args = parser.parse_args()
    for seed in args.seeds:
        data, folder = args.out / f"data{seed}", args.out / "-".join([*args.set, f"seed{seed}"]).replace("/", "_")
        maze = Maze(seed)
        if not (data / ".whole").exists():
            record(maze, data, np.random.default_rng(seed))
        if not (path := folder / "eval" / "benchmark.json").exists():
            began, settings = time.monotonic(), [f"dataset.data_dir={data}", f"training.global_seed={seed}", *args.set]
            run = dreamloom.train("navigation", settings, folder)
            timing = {"minutes": (time.monotonic() - began) / 60, "threads": torch.get_num_threads()}
            distances = evaluate_plans(run, maze, data, args.goals, np.random.default_rng(seed))
            path.write_text(json.dumps(timing | {"distances": distances}))
        maze.game.close()
        result = json.loads(path.read_text())
        print(f"\nSeed {seed}: {result['minutes']:.1f} minutes on {result['threads']} thread(s). Distance to the goal:")
        print("| Way |", *(f"After {number} move(s) |" for number in range(1, PLANS + 1)))
        print("|---" * (PLANS + 1) + "|")
        for name, values in result["distances"].items():
            print(f"| {name} |", *(f"{value:.1f} |" for value in values))


if __name__ == "__main__":
    main()
