"""An agent as a plain function from one observation to one action."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dreamloom.agents.agent import Agent
from dreamloom.agents.conditions import reads_text, with_text
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation
from dreamloom.core.seeds import torch_seeded
from dreamloom.envs.conversion import Conversion
from dreamloom.envs.masks import MASK, flat_mask, mask_in
from dreamloom.envs.observations import ObservationReader
from dreamloom.envs.single import text_in
from dreamloom.envs.spaces import Spaces

logger = logging.getLogger(__name__)

NO_TEXT = "This policy was trained without instructions, or with only one"


class Controller:
    """Keeps the agent's state between calls, so call `reset()` when an episode begins.

    Observations and actions are those of `spaces`, and are converted if the agent was trained with others.
    """

    def __init__(self, agent: Agent, spaces: Spaces, deterministic: bool, seed: int | None) -> None:
        self._agent, self._spaces, self._deterministic = agent, spaces, deterministic
        self._seed, self._random = seed, np.random.default_rng(seed)
        self._conversion = Conversion(agent.spec, spaces.spec) if agent.spec.difference(spaces.spec) else None
        self._reader, self._warned = ObservationReader(spaces), set[str]()
        self._text: str | None = None
        self.reset()

    def for_spaces(self, spaces: Spaces) -> "Controller":
        """Return the policy for another run's simulator. Raises `UserError` with the cause if it does not fit."""
        if spaces.spec.to_json() == self._spaces.spec.to_json():
            return self
        other = Controller(self._agent, spaces, self._deterministic, self._seed)
        other.reset(self._text)
        return other

    def reset(self, text: str | None = None) -> None:
        """Begin an episode. `text` is the instruction, which holds until another is given."""
        if text is not None and text != self._text:
            if not reads_text(self._agent):
                raise UserError(f"{NO_TEXT}, so it cannot follow text={text!r}. Drop that.")
            self._agent, self._text = with_text(self._agent, text), text
        self._state = self._agent.initial_state(1)

    def __call__(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """`info` is the environment's, and is needed only if it holds the action mask or the instruction."""
        if info is not None and not isinstance(info, Mapping):
            advice = "Give an instruction as reset(text=...)" if isinstance(info, str) else "Give the environment's"
            raise UserError(
                f"info must be a dict such as {{'{MASK}': mask}}, but is a {type(info).__name__}. {advice}."
            )
        self._follow(text_in(observation, info))
        fields = self._reader.fields(observation, 0, self._masks_from(info) if self._spaces.info_mask else None)
        batch = {key: value.to(self._agent.device) for key, value in fields.items()}
        batch = self._conversion.source_observation(batch) if self._conversion else batch
        with torch_seeded(int(self._random.integers(2**62)), self._agent.device):
            action, self._state = self._agent.act(batch, self._state, self._deterministic)
        values = action.numpy(force=True)
        return self._spaces.decode_action(self._conversion.action(values) if self._conversion else values)[0]

    def _follow(self, text: str | None) -> None:
        """Take up an instruction that comes with an observation. A new one restarts the policy's state."""
        if not reads_text(self._agent):
            if text:
                self._warn_once(f"{NO_TEXT}, so it ignores the one that comes with the observation.")
        elif text not in (None, self._text):
            self.reset(text)
        elif self._text is None:
            self._warn_once("This policy follows instructions, and has none. Give one: policy.reset(text=...).")

    def _masks_from(self, info: Mapping[str, Any] | None) -> np.ndarray | None:
        if (given := mask_in(info or {})) is None:
            self._warn_once("The run was trained with an action mask. Pass it too: policy(observation, info).")
        return None if given is None else flat_mask(given, self._spaces.action_space)[None]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def as_batch(observation: Any, spaces: Spaces, device: torch.device, axes: int = 0) -> Observation:
    """Convert a caller's observation to a batch of one, or those with `axes` leading axes to one flat batch."""
    return {key: value.to(device) for key, value in ObservationReader(spaces).fields(observation, axes).items()}
