"""Atari games under the Atari 100k protocol, in ALE's own vector environment, and their published scores."""

import functools
import re
from typing import Any

import ale_py
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from dreamloom.config.schema import EnvConfig
from dreamloom.core.threads import map_slices

# ALE ends the process when asked for these, since they have no single-player mode.
_MULTIPLAYER_ONLY = {"combat", "joust", "maze_craze", "warlords"}
SCREEN_HEIGHT = 210  # Frames keep their native size from this image size up, and are resized to squares below it.
# The published scores of random play, a human and DIAMOND (the mean of its five seeds).
PUBLISHED = {
    "Alien": (227.8, 7127.7, 744.1),
    "Amidar": (5.8, 1719.5, 225.8),
    "Assault": (222.4, 742.0, 1526.4),
    "Asterix": (210.0, 8503.3, 3698.5),
    "BankHeist": (14.2, 753.1, 19.7),
    "BattleZone": (2360.0, 37187.5, 4702.0),
    "Boxing": (0.1, 12.1, 86.9),
    "Breakout": (1.7, 30.5, 132.5),
    "ChopperCommand": (811.0, 7387.8, 1369.8),
    "CrazyClimber": (10780.5, 35829.4, 99167.8),
    "DemonAttack": (152.1, 1971.0, 288.1),
    "Freeway": (0.0, 29.6, 33.3),
    "Frostbite": (65.2, 4334.7, 274.1),
    "Gopher": (257.6, 2412.5, 5897.9),
    "Hero": (1027.0, 30826.4, 5621.8),
    "Jamesbond": (29.0, 302.8, 427.4),
    "Kangaroo": (52.0, 3035.0, 5382.2),
    "Krull": (1598.0, 2665.5, 8610.1),
    "KungFuMaster": (258.5, 22736.3, 18713.6),
    "MsPacman": (307.3, 6951.6, 1958.2),
    "Pong": (-20.7, 14.6, 20.4),
    "PrivateEye": (24.9, 69571.3, 114.3),
    "Qbert": (163.9, 13455.0, 4499.3),
    "RoadRunner": (11.5, 7845.0, 20673.2),
    "Seaquest": (68.4, 42054.7, 551.2),
    "UpNDown": (533.4, 11693.2, 3856.3),
}


def games() -> dict[str, str]:
    """ROM names by their Gymnasium name: MsPacman gives ms_pacman."""
    return {rom.title().replace("_", ""): rom for rom in roms.get_all_rom_ids() if rom not in _MULTIPLAYER_ONLY}


def game_name(env_id: str) -> str:
    """Strip an id to the game's name: `ALE/Pong-v5`, `PongNoFrameskip-v4` and `Pong` all give Pong."""
    return re.sub(r"^(ale_py:)?(ALE/)?|(NoFrameskip|Deterministic)?(-v\d+)?$|[_ ]", "", env_id, flags=re.IGNORECASE)


def find_rom(env_id: str) -> str | None:
    return {name.lower(): rom for name, rom in games().items()}.get(game_name(env_id).lower())


def human_score(env: EnvConfig) -> float | None:
    """Return the published human score, if `env` is one of the games under the benchmark's protocol."""
    by_name = {game.lower(): human for game, (_, human, _) in PUBLISHED.items()}
    return by_name.get(game_name(env.id).lower()) if env.atari_protocol else None


def action_names(rom: str) -> list[str]:
    """The names of the game's minimal action set, such as NOOP and UPRIGHTFIRE."""
    return [action.name for action in _emulator(rom).getMinimalActionSet()]


@functools.cache
def _emulator(rom: str) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator = ale_py.ALEInterface()
    emulator.loadROM(str(roms.get_rom_path(rom)))
    return emulator


class _SingleGame(AtariVectorEnv):
    """One emulator with the settings of Atari 100k (Kaiser et al. 2020), which differ from ALE's defaults."""

    def __init__(self, rom: str, frame_skip: int, height: int, width: int) -> None:
        self.metadata = {}  # Else ALE writes its autoreset mode into a dict that all vector environments share.
        super().__init__(
            rom,
            1,
            frameskip=frame_skip,
            maxpool=frame_skip > 1,
            noop_max=30,
            repeat_action_probability=0.0,
            full_action_space=False,
            reward_clipping=False,
            use_fire_reset=False,
            episodic_life=False,
            max_num_frames_per_episode=108_000,
            grayscale=False,
            stack_num=1,
            img_height=height,
            img_width=width,
            autoreset_mode=AutoresetMode.SAME_STEP,
        )


class AtariGame(VectorEnv):
    """Copies of a game, with unstacked colour frames. Each copy steps on its own thread and can be paused."""

    def __init__(self, rom: str, num_envs: int, frame_skip: int, image_size: int) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        height, width = _emulator(rom).getScreenDims() if image_size >= SCREEN_HEIGHT else (image_size, image_size)
        self._copies = [_SingleGame(rom, frame_skip, height, width) for _ in range(num_envs)]
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = spaces.Box(0, 255, (height, width, 3), np.uint8)
        self.single_action_space = self._copies[0].single_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._frames = np.zeros((num_envs, height, width, 3), np.uint8)
        self._counts = {name: np.zeros(num_envs, int) for name in ("lives", "episode_frame_number")}
        self.running = np.ones(num_envs, bool)  # A copy set to False is not stepped, and repeats its last frame.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        def reset_copies(rows: slice) -> None:
            for row in range(self.num_envs)[rows]:
                self._store_step(row, *self._copies[row].reset(seed=None if seed is None else seed + row))

        self.running[:] = True
        map_slices(reset_copies, self.num_envs)
        return self._frames.copy(), self._info()

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        rows, finals = np.flatnonzero(self.running).tolist(), {}
        rewards, (terminated, truncated) = np.zeros(self.num_envs), np.zeros((2, self.num_envs), bool)
        for row in rows:
            self._copies[row].send(actions[row : row + 1])
        for row in rows:
            frames, (rewards[row],), (terminated[row],), (truncated[row],), info = self._copies[row].recv()
            self._store_step(row, frames, info)
            if terminated[row] or truncated[row]:
                finals[row] = info["final_obs"][0, 0]
        return self._frames.copy(), rewards, terminated, truncated, self._info() | {"final_obs": finals}

    def _store_step(self, row: int, frames: Any, info: dict[str, Any]) -> None:
        self._frames[row] = frames[0, 0]
        for name, counts in self._counts.items():
            counts[row] = info[name][0]

    def _info(self) -> dict[str, Any]:
        return {name: counts.copy() for name, counts in self._counts.items()}
