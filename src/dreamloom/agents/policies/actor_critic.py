"""The policy `actor_critic`, for the algorithms `imagination` and `model_free`."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dreamloom.agents.policies.layers import FrameStack, Lstm, PixelEncoder
from dreamloom.config.typed import Length, Parts
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import LATENT, Observation
from dreamloom.core.spec import Spec
from dreamloom.nn.blocks import RunningMoments, mlp, zeroed
from dreamloom.nn.heads import ActionHead


class ActorCritic(nn.Module):
    """An encoder and a core, shared by an actor and a critic whose last layers start at zero.

    Args:
        input: Whether the policy reads the latent, or pixels through a residual convolutional encoder.
        core: `feedforward` reads a stack of frames, and `lstm` adds a memory on top of that stack.
        frames: The frames in that stack.
        width: The width of the actor and of the critic.
        depth: The hidden layers of each.
        conv_channels: The widths of the encoder of pixels.
        head: The distribution of continuous actions. `normal` is clipped. `delta` has no noise, and needs
            `agent.continuous_gradient=dynamics`.
        scale: `state` uses `NormalParamExtractor`, and `independent` uses `AddStateIndependentNormalScale`.
        scale_mapping: The scale mapping of that class in `dreamloom.nn`, by default its own.
    """

    def __init__(
        self,
        spec: Spec,
        latent_shape: tuple[int, int],
        policy_stack: Callable[[tuple[int, int], int], Any] | None = None,
        input: Literal["latent", "pixels"] = "latent",
        core: Literal["feedforward", "lstm"] = "feedforward",
        frames: Length = 3,
        width: Length = 256,
        depth: Parts = 2,
        conv_channels: tuple[Length, ...] = (16, 32, 32),
        head: Literal["tanh_normal", "normal", "delta"] = "tanh_normal",
        scale: Literal["state", "independent"] = "state",
        scale_mapping: str | None = None,
    ) -> None:
        super().__init__()
        if not conv_channels:
            raise UserError("policy.params.conv_channels must have at least one entry.")
        self.reads_latents = input == "latent"
        self.encoder = None if self.reads_latents else PixelEncoder(spec, conv_channels, width)
        features = self.encoder.size if self.encoder else math.prod(latent_shape)
        own_stack = policy_stack if self.reads_latents else None  # Its output needs no normaliser.
        self.stack = own_stack(latent_shape, frames) if own_stack else FrameStack(features, frames)
        self.inputs = None if own_stack else RunningMoments((self.stack.size,), rate=0.01, averaged_in_ema=True)
        self.lstm = Lstm(self.stack.size, width) if core == "lstm" else None
        size = (self.lstm or self.stack).size
        self.returns = RunningMoments((), rate=0.01, averaged_in_ema=True)
        self.head = ActionHead(spec.action, head, scale, scale_mapping)
        self.actor = nn.Sequential(mlp(size, width, depth), zeroed(nn.Linear(width, self.head.size)))
        self.critic = nn.Sequential(mlp(size, width, depth), zeroed(nn.Linear(width, 1)))

    def initial_state(self, batch: int) -> Tensor:
        size = self.stack.state_size + (self.lstm.state_size if self.lstm else 0)
        return torch.zeros(batch, size, device=self.returns.mean.device)

    def forward(self, observation: Observation, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden features that `distribution` and `value` read, and the next state."""
        features = self.encoder(observation) if self.encoder else observation[LATENT].flatten(1)
        stacked, recent = self.stack(features.float(), state[:, : self.stack.state_size])
        stacked = self.inputs(stacked) if self.inputs else stacked
        if self.lstm is None:
            return stacked, recent
        hidden, memory = self.lstm(stacked, state[:, self.stack.state_size :])
        return hidden, torch.cat([recent, memory], 1)

    def distribution(self, hidden: Tensor) -> Any:
        return self.head(self.actor(hidden))

    def value(self, hidden: Tensor) -> Tensor:
        return self.returns.restore(self.critic(hidden)[..., 0].float())

    def adapt(self, hidden: Tensor, returns: Tensor | None) -> Tensor:
        """Update the input normaliser, and the return normaliser if `returns` are given. Return the returns' std."""
        if self.training and self.inputs:
            self.inputs.update(self.inputs.restore(hidden.detach()[..., : self.stack.size]))
        if self.training and returns is not None:
            self.returns.update(returns)
        return self.returns.std
