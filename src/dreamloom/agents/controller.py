"""An agent as a plain function from one Gymnasium observation to one action."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dreamloom.agents.agent import Agent
from dreamloom.core.batched import Observation
from dreamloom.core.seeds import torch_seeded
from dreamloom.envs.spaces import Spaces


class Controller:
    """Keeps the agent's state between calls, so call `reset()` when an episode begins."""

    def __init__(self, agent: Agent, spaces: Spaces, deterministic: bool, seed: int | None) -> None:
        self._agent, self._spaces, self._deterministic = agent, spaces, deterministic
        self._random = np.random.default_rng(seed)
        self.reset()

    def reset(self) -> None:
        self._state = self._agent.initial_state(1)

    def __call__(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """`info` is the environment's, and is needed only if it holds the action mask."""
        batch = as_batch(observation, self._spaces, self._agent.device, self._spaces.masks_from(info))
        with torch_seeded(int(self._random.integers(2**62)), self._agent.device):
            action, self._state = self._agent.act(batch, self._state, self._deterministic)
        return self._spaces.action.decode(action.numpy(force=True))[0]


def as_batch(observation: Any, spaces: Spaces, device: torch.device, masks: np.ndarray | None = None) -> Observation:
    return {key: torch.from_numpy(value).to(device) for key, value in spaces.encode_each([observation], masks).items()}
