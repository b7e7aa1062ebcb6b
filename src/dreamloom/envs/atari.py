"""Atari games under the Atari 100k protocol, in ALE's own vector environment."""

import functools
import re
from typing import Any

import ale_py
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.vector.utils import batch_space

# ALE ends the process when asked for these, since they have no single-player mode.
_MULTIPLAYER_ONLY = {"combat", "joust", "maze_craze", "warlords"}
SCREEN_HEIGHT = 210  # From this image size on, frames are left as they are. Below it they are made square.


def games() -> dict[str, str]:
    """ROM names by their Gymnasium name: MsPacman gives ms_pacman."""
    return {rom.title().replace("_", ""): rom for rom in roms.get_all_rom_ids() if rom not in _MULTIPLAYER_ONLY}


def game_name(env_id: str) -> str:
    """`ALE/Pong-v5`, `PongNoFrameskip-v4` and `Pong` all name the game Pong."""
    return re.sub(r"^(ale_py:)?(ALE/)?|(NoFrameskip|Deterministic)?(-v\d+)?$|[_ ]", "", env_id, flags=re.IGNORECASE)


def find_rom(env_id: str) -> str | None:
    return {name.lower(): rom for name, rom in games().items()}.get(game_name(env_id).lower())


def action_names(rom: str) -> list[str]:
    """Of the minimal action set, such as NOOP and UPRIGHTFIRE."""
    return [action.name for action in _emulator(rom).getMinimalActionSet()]


@functools.cache
def _emulator(rom: str) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    emulator = ale_py.ALEInterface()
    emulator.loadROM(str(roms.get_rom_path(rom)))
    return emulator


class _NativeEnv(AtariVectorEnv):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.metadata = {}  # Else ALE writes its autoreset mode into a dict that all vector environments share.
        super().__init__(*args, **kwargs)


class AtariGame(VectorWrapper):
    """Colour frames without stacking. Each of the protocol's settings is spelt out, since ALE's defaults differ."""

    def __init__(self, rom: str, num_envs: int, frame_skip: int, image_size: int) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        height, width = _emulator(rom).getScreenDims() if image_size >= SCREEN_HEIGHT else (image_size, image_size)
        env = _NativeEnv(
            rom,
            num_envs,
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
        super().__init__(env)
        self.single_observation_space = spaces.Box(0, 255, (height, width, 3), np.uint8)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        frames, info = self.env.reset(seed=seed, options=options)
        return frames[:, 0], info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        frames, reward, terminated, truncated, info = self.env.step(actions)
        if "final_obs" in info:
            info["final_obs"] = info["final_obs"][:, 0]
        return frames[:, 0], reward, terminated, truncated, info
