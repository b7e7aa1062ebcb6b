"""Resuming an environment that cannot save its state, by playing its actions again."""

import zlib
from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.interfaces import EnvStep, Observation, Start
from dreamloom.envs.real import RealEnv


class ReplayableEnv:
    """Logs the seed and every action since the last reset, with a checksum of each step's result."""

    def __init__(self, env: RealEnv) -> None:
        self.env = env
        self.observation: Observation = {}
        self._actions = bytearray()
        self._checksums = array("q")

    @property
    def started(self) -> bool:
        return bool(self._checksums)

    def reset(self) -> Start:
        start = self.env.reset()
        self.observation = {key: frames[:, -1] for key, frames in start.frames.items()}
        self._actions, self._checksums = bytearray(), array("q", [_checksum(*self.observation.values())])
        return start

    def step(self, action: Tensor) -> EnvStep:
        step = self.env.step(action)
        self.observation = step.observation
        self._actions += action.numpy(force=True).tobytes()
        self._checksums.append(_checksum(*step.observation.values(), step.reward, step.terminated, step.truncated))
        return step

    def restart(self, seed: int) -> None:
        """Clear the action log. The next `reset` uses `seed`."""
        self.env.seed, self._actions, self._checksums = seed, bytearray(), array("q")

    def replay(self) -> bool:
        """Replay the loaded actions. Stops and returns False at the first checksum that differs."""
        actions, expected = self._logged_actions(), self._checksums
        self.reset()
        for index, action in enumerate(actions):
            if self._checksums[-1] != expected[index]:
                break
            self.step(action)
        return self._checksums == expected

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.env.seed, "actions": self._logged_actions(), "checksums": np.array(self._checksums)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.env.seed = state["seed"]
        self._actions = bytearray(state["actions"].numpy().tobytes())
        self._checksums = array("q", state["checksums"].tolist())

    def _logged_actions(self) -> Tensor:
        field = self.env.spaces.spec.action
        flat = np.frombuffer(self._actions, np.int64 if field.kind == "discrete" else np.float32)
        return torch.from_numpy(flat.copy()).view(-1, self.env.num_envs, *field.shape)


def _checksum(*tensors: Tensor) -> int:
    return zlib.crc32(b"".join(tensor.numpy(force=True).tobytes() for tensor in tensors))
