"""Resuming an environment that cannot save its state, by playing its actions again."""

import zlib
from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamloom.core.interfaces import EnvStep, Observation
from dreamloom.envs.real import RealEnv


class ReplayableEnv:
    """Logs the seed and every action since the last reset, with a checksum of each step's result."""

    def __init__(self, env: RealEnv, seed: int) -> None:
        self.env, self.seed = env, seed
        self.observation: Observation = {}
        self._actions, self.checksums = bytearray(), array("q")

    def reset(self) -> None:
        self.observation = self.env.reset(self.seed)
        self._actions, self.checksums = bytearray(), array("q", [_checksum(*self.observation.values())])

    def step(self, action: Tensor) -> EnvStep:
        step = self.env.step(action)
        self.observation = step.observation
        self._actions += action.numpy(force=True).tobytes()
        self.checksums.append(_checksum(*step.observation.values(), step.reward, step.terminated, step.truncated))
        return step

    def replay(self) -> bool:
        """Replay the loaded actions. Stops and returns False at the first checksum that differs."""
        actions, expected = self._logged_actions(), self.checksums
        self.reset()
        for index, action in enumerate(actions):
            if self.checksums[-1] != expected[index]:
                break
            self.step(action)
        return self.checksums == expected

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed, "actions": self._logged_actions(), "checksums": np.array(self.checksums)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seed = state["seed"]
        self._actions = bytearray(state["actions"].numpy().tobytes())
        self.checksums = array("q", state["checksums"].tolist())

    def _logged_actions(self) -> Tensor:
        field = self.env.spaces.spec.action
        flat = np.frombuffer(self._actions, np.int64 if field.kind == "discrete" else np.float32)
        return torch.from_numpy(flat.copy()).view(-1, self.env.num_envs, *field.shape)


def _checksum(*tensors: Tensor) -> int:
    return zlib.crc32(b"".join(tensor.numpy(force=True).tobytes() for tensor in tensors))
