"""The initial-state distribution of the learned simulator. An export stores it in place of the episodes."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.core.interfaces import Batch, Observation, State
from dreamloom.data.navigation import NavigationReplayBuffer
from dreamloom.data.replay import ReplayBuffer

MAX_STATES, MAX_VALUES = 1000, 2**19
# The parts of a scene that say which cameras, actions and rewards there are, and how the cameras are calibrated.
SETUP = ("real", "rays", "acted", "rewarded")


@dataclass
class InitialStates:
    """The first frames of the newest episodes that have the most cameras and actions. Fields are stored by name."""

    latents: Tensor  # [B, N, C]
    scene: State
    longest: int  # steps of the longest episode
    fps: float | None
    usual_move: tuple[Tensor, Tensor] | None  # in navigation, the planner's prior
    observations: Observation | None = None  # in place of latents, for a model that trains its own encoder
    rewarded: bool | None = None  # whether any episode has rewards; None if an export does not say

    @classmethod
    def of(cls, replay: ReplayBuffer, agent: Agent) -> "InitialStates":
        fields = [field.shape for field in agent.spec.observations.values()]
        size = sum(map(math.prod, fields if agent.autoencoder is None else [agent.autoencoder.latent_shape]))
        count = min(max(MAX_VALUES // size, 1), MAX_STATES)
        batch = replay.batch_at(replay.most_complete_first_rows()[-count:], 1)
        rates = [metadata["fps"] for metadata in replay.store.all_metadata() if metadata.get("fps")]
        return cls(
            batch.latents[:, 0],
            batch.scene,
            int(replay.episode_step.max()),
            statistics.median(rates) if rates else None,
            replay.usual_move() if isinstance(replay, NavigationReplayBuffer) else None,
            batch.observations and {key: value[:, 0] for key, value in batch.observations.items()},
            any(metadata.get("rewarded", True) for metadata in replay.store.all_metadata()),
        )

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], device: torch.device) -> "InitialStates":
        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: moved(each) for name, each in value.items()}
            if isinstance(value, list):
                return tuple(map(moved, value))
            return value.to(device) if isinstance(value, Tensor) else value

        return cls(**moved(state))

    def without_frames(self) -> "InitialStates":
        """Return a copy with no frames, states or texts. It keeps one scene's setup, for a start that a user gives."""
        scene = {
            name: value[:1] if name in SETUP else torch.zeros_like(value[:1]) for name, value in self.scene.items()
        }
        return replace(self, latents=self.latents[:0].clone(), scene=scene, observations=None)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "observations" or value}

    def batch(self, chosen: Tensor, length: int, action_width: int) -> Batch:
        """Return the chosen frames as contexts of `length` frames, with all but the last masked."""

        def repeated(value: Tensor) -> Tensor:
            return value[chosen, None].expand(-1, length, *value.shape[1:])

        mask = (torch.arange(length, device=self.latents.device) == length - 1).expand(len(chosen), -1)
        actions = self.latents.new_zeros(len(chosen), length - 1, action_width)
        scene = {name: value[chosen] for name, value in self.scene.items()}
        observations = self.observations and {key: repeated(value) for key, value in self.observations.items()}
        return Batch.context(repeated(self.latents), actions, mask, scene)._replace(observations=observations)
