"""Policies that generate chunks of actions by flow matching, as in Diffusion Policy and π0."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.agents.policies.layers import FrameStack
from dreamloom.config.typed import Length, Parts
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import LATENT, Metrics, Observation, Start, rows_where
from dreamloom.core.spec import Spec
from dreamloom.nn.blocks import RunningMoments, masked_mean, mlp, zeroed
from dreamloom.nn.distributions import Delta, MultiCategorical
from dreamloom.nn.flow import Flow, Network

SHARPNESS = 50.0  # from a generated one-hot code to logits
RATE = 0.01  # of the running moments


class ChunkPolicy(nn.Module):
    """Generates `chunk` actions, takes the first `executed` of them, and then generates again.

    Discrete actions are generated as one-hot codes. A subclass defines the methods that are left open here.
    """

    trained_by = "cloning"
    samples_in_forward = True  # `forward` takes `noisy`, since its distribution has no noise left

    def __init__(self, spec: Spec, features: int, chunk: int, executed: int, frames: int) -> None:
        super().__init__()
        if executed > chunk:
            raise UserError(f"policy.params.executed ({executed}) must be at most policy.params.chunk ({chunk}).")
        self.action, self.chunk, self.executed, self.frames = spec.action, chunk, executed, frames
        self.stack, self.returns = FrameStack(features, frames), RunningMoments((), RATE, averaged_in_ema=True)

    def encode(self, observation: Observation) -> Tensor:
        """Return the features [B, F] of one frame."""
        raise NotImplementedError

    def generate(self, features: Tensor, noisy: bool) -> Tensor:
        """Return a chunk [B, chunk, A] of action features. Unless `noisy`, the flow starts at zero."""
        raise NotImplementedError

    def losses(self, features: Tensor, chunks: Tensor, known: Tensor) -> Metrics:
        """Return the terms for imitating `chunks` [B, chunk, A] where they are `known`."""
        raise NotImplementedError

    def initial_state(self, batch: int) -> Tensor:
        """Return the frame stack's state, followed by an empty queue of `executed` pairs of a flag and an action."""
        size = self.stack.state_size + self.executed * (1 + self.action.width)
        return torch.zeros(batch, size, device=self.returns.mean.device)

    def forward(self, observation: Observation, state: Tensor, noisy: bool = False) -> tuple[Tensor, Tensor]:
        """Return the features followed by the action, and the next state."""
        features, recent = self.stack(self.encode(observation), state[:, : self.stack.state_size])
        queue = state[:, self.stack.state_size :].unflatten(1, (self.executed, -1))
        new = F.pad(self.generate(features, noisy)[:, : self.executed], (1, 0), value=1.0)
        queue = rows_where(queue[:, 0, 0] > 0, queue, new)
        rest = F.pad(queue[:, 1:], (0, 0, 0, 1)).flatten(1)
        return torch.cat([features, queue[:, 0, 1:]], 1), torch.cat([recent, rest], 1)

    def distribution(self, hidden: Tensor) -> Any:
        action = hidden[..., self.stack.size :]
        return MultiCategorical(SHARPNESS * action, self.action.classes) if self.action.classes else Delta(action)

    def features(self, history: Start) -> Tensor:
        """Return the frame stack's output at the last of some recent frames."""
        state = self.initial_state(len(history.mask))[:, : self.stack.state_size]
        for t in range(history.mask.shape[1])[-self.frames :]:
            features, advanced = self.stack(self.encode({k: each[:, t] for k, each in history.frames.items()}), state)
            state = rows_where(history.mask[:, t], advanced, state)
        return features


class FlowPolicy(ChunkPolicy):
    """Reads a world model's latents.

    The flow generates the standardised residual of a linear regression on the features. That keeps its precision where
    an action mostly repeats the observation, as a target position does.

    Args:
        chunk: The actions that are generated at a time.
        executed: How many of them are taken.
        frames: The latents that the policy reads, at most the world model's context.
        width: The width of the trunk and of the critic.
        depth: The hidden layers of each.
        steps: The denoising steps.
    """

    reads_latents = True

    def __init__(
        self,
        spec: Spec,
        latent_shape: tuple[int, int],
        chunk: Length = 8,
        executed: Length = 2,
        frames: Length = 1,
        width: Length = 256,
        depth: Parts = 2,
        steps: Length = 4,
    ) -> None:
        super().__init__(spec, math.prod(latent_shape), chunk, executed, frames)
        self.flow, size = Flow(t_eps=0.5, pure_noise_share=0.1, num_steps=steps), chunk * spec.action.width
        self.inputs, self.residuals = (
            RunningMoments((n,), RATE, averaged_in_ema=True) for n in (self.stack.size, size)
        )
        self.regression = zeroed(nn.Linear(self.stack.size, size))
        self.trunk = nn.Sequential(mlp(self.stack.size, width, depth), nn.Linear(width, width))
        self.noisy_input = nn.Linear(size + 1, width, bias=False)
        self.denoiser = nn.Sequential(nn.SiLU(), mlp(width, width, 1), zeroed(nn.Linear(width, size)))
        self.critic = nn.Sequential(mlp(self.stack.size, width, depth), zeroed(nn.Linear(width, 1)))

    def encode(self, observation: Observation) -> Tensor:
        return observation[LATENT].flatten(1).float()

    def value(self, hidden: Tensor) -> Tensor:
        return self.returns.restore(self.critic(self.inputs(hidden[..., : self.stack.size]))[..., 0].float())

    def generate(self, features: Tensor, noisy: bool) -> Tensor:
        inputs = self.inputs(features)
        base = self.regression(inputs).float()
        residual = self.flow.sample(self._network(inputs), torch.randn_like(base) if noisy else torch.zeros_like(base))
        return self.action.clip((base + self.residuals.restore(residual)).unflatten(1, (self.chunk, -1)))

    def losses(self, features: Tensor, chunks: Tensor, known: Tensor) -> Metrics:
        if self.training:
            self.inputs.update(features)
        inputs, known = self.inputs(features), known.flatten(1)
        residual = (chunks.flatten(1) - self.regression(inputs).float()) * known
        if self.training:
            self.residuals.update(residual)
        errors = self.flow.loss(self._network(inputs), self.residuals(residual.detach()))[0]
        return {"flow": masked_mean(errors, known), "regression": masked_mean(residual.square(), known)}

    def _network(self, inputs: Tensor) -> Network:
        condition = self.trunk(inputs)
        return lambda x_t, t: self.denoiser(condition + self.noisy_input(torch.cat([x_t, t], 1)))
