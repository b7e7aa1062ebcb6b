"""An agent as a plain function from one Gymnasium observation to one action."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dreamloom.agents.agent import Agent
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation
from dreamloom.core.seeds import torch_seeded
from dreamloom.envs import layout
from dreamloom.envs.conversion import Conversion
from dreamloom.envs.masks import MASK, flat_mask, mask_in
from dreamloom.envs.spaces import Spaces

logger = logging.getLogger(__name__)


class Controller:
    """Keeps the agent's state between calls, so call `reset()` when an episode begins.

    Observations and actions are those of `spaces`, and are converted if the agent was trained with others.
    """

    def __init__(self, agent: Agent, spaces: Spaces, deterministic: bool, seed: int | None) -> None:
        self._agent, self._spaces, self._deterministic = agent, spaces, deterministic
        self._seed, self._random = seed, np.random.default_rng(seed)
        self._conversion = Conversion(agent.spec, spaces.spec) if agent.spec.difference(spaces.spec) else None
        self._warned_of_mask = False
        self.reset()

    def for_spaces(self, spaces: Spaces) -> "Controller":
        """Return the policy for another run's simulator. Raises `UserError` with the cause if it does not fit."""
        same = spaces.spec.to_json() == self._spaces.spec.to_json()
        return self if same else Controller(self._agent, spaces, self._deterministic, self._seed)

    def reset(self) -> None:
        self._state = self._agent.initial_state(1)

    def __call__(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """`info` is the environment's, and is needed only if it holds the action mask."""
        batch = as_batch(
            observation, self._spaces, self._agent.device, self._masks_from(info) if self._spaces.info_mask else None
        )
        batch = self._conversion.source_observation(batch) if self._conversion else batch
        with torch_seeded(int(self._random.integers(2**62)), self._agent.device):
            action, self._state = self._agent.act(batch, self._state, self._deterministic)
        values = action.numpy(force=True)
        return self._spaces.decode_action(self._conversion.action(values) if self._conversion else values)[0]

    def _masks_from(self, info: Any) -> np.ndarray | None:
        if info is not None and not isinstance(info, Mapping):
            raise UserError(f"info must be a dict such as {{'{MASK}': mask}}, but is a {type(info).__name__}.")
        if (given := mask_in(info or {})) is None and not self._warned_of_mask:
            logger.warning("The run was trained with an action mask. Pass it too: policy(observation, info).")
            self._warned_of_mask = True
        return None if given is None else flat_mask(given, self._spaces.action_space)[None]


def as_batch(observation: Any, spaces: Spaces, device: torch.device, masks: np.ndarray | None = None) -> Observation:
    """Convert a caller's observation to a batch of one. A uint8 camera may be given as floats."""

    def leaf(path: layout.Path, space: Any) -> Any:
        names = [name for name in spaces.codecs if spaces.parts[name].path == path]
        if not names:
            return None
        values = np.asarray(layout.pick(observation, path))[None]
        is_bytes = space.dtype == np.uint8 and names[0] in spaces.spec.cameras and space.high.min() == 255
        return _as_levels(names[0], values) if is_bytes and values.dtype.kind == "f" else values

    fields = spaces.encode(layout.assemble(spaces.observation_space, leaf), masks=masks)
    return {key: torch.from_numpy(value).to(device) for key, value in fields.items()}


def _as_levels(name: str, frame: np.ndarray) -> np.ndarray:
    """Round a float frame that runs from 0 to 1, or from 0 to 255, to the levels 0 to 255."""
    if frame.max() == 1 and np.isin(frame, (0, 1)).all():
        raise UserError(f"The frame '{name}' holds only 0.0 and 1.0, so 1 may be white or nearly black. Give uint8.")
    if frame.min() < -1e-3:
        raise UserError(f"The frame '{name}' holds {frame.min():g}. Give uint8, or floats from 0 to 1.")
    return np.rint(frame * (255.0 if frame.max() < 1.002 else 1.0))
