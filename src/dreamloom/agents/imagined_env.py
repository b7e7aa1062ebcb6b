"""Rollouts in a world model: as a `BatchedEnv`, open loop, and with an uncertainty penalty on rewards."""

from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from torch import Tensor

from dreamloom.core.interfaces import (
    LATENT,
    EnvStep,
    Imagine,
    Observation,
    Prediction,
    Start,
    State,
    WorldModel,
    replace_rows,
)
from dreamloom.core.spec import Field


@dataclass
class ImaginedEnv:
    """Rollouts that begin at the states from `sample_starts` and are truncated after `horizon` steps.

    A row whose episode has ended returns to its start state at the next step, which is then not `valid`.
    Shapes are fixed and nothing is read from the device, so a whole rollout can be compiled.
    """

    model: WorldModel
    imagine: Imagine
    action: Field
    sample_starts: Callable[[], State]
    horizon: int
    transform: Callable[[Observation], Observation] = dict  # applied to observations, such as a decoder

    def reset(self) -> Start:
        self.start = self.state = self.sample_starts()
        frames, mask = self.model.history(self.state)
        self._done = torch.zeros_like(mask[:, 0])
        self._steps = self._done.long()
        return Start(self.transform(frames), mask)

    def step(self, action: Tensor) -> EnvStep:
        prediction, state = self.imagine(self.state, self.action.features(self.action.clip(action)))
        self.uncertainty = prediction.uncertainty
        restart, valid = self._done, ~self._done
        self.state = replace_rows(state, restart, self.start)
        self._steps = (self._steps + 1) * valid
        terminated = (torch.rand_like(prediction.termination) < prediction.termination) & valid
        truncated = (self._steps >= self.horizon) & ~terminated
        self._done = terminated | truncated
        observation = self.transform({LATENT: self.model.features(self.state)})
        return EnvStep(observation, prediction.reward * valid, terminated, truncated, restart, valid)


def open_loop(model: WorldModel, state: State, actions: Tensor, steps: Container[int] | None = None) -> Observation:
    """Return `model.decode` after each of the actions [B, S, A], or only after `steps` (from 1), as [B, S, ...]."""
    frames = []
    for step, action in enumerate(actions.unbind(1), 1):
        state = model.imagine(state, action)[1]
        if steps is None or step in steps:
            frames.append(model.decode(state))
    return {key: torch.stack([frame[key] for frame in frames], 1) for key in frames[0]}


def penalised(imagine: Imagine, weight: float) -> Imagine:
    """Subtract `weight` × uncertainty from each reward, as MOPO does (Yu et al., 2020)."""

    def step(state: State, action: Tensor) -> tuple[Prediction, State]:
        prediction, state = imagine(state, action)
        latent, reward, termination, uncertainty, memory = prediction  # torch 2.11 cannot compile `_replace` here.
        if uncertainty is not None:
            prediction = Prediction(latent, reward - weight * uncertainty, termination, uncertainty, memory)
        return prediction, state

    return step if weight else imagine
