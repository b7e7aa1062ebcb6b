"""Open-loop rollouts of a world model, and the uncertainty penalty on imagined rewards."""

from collections.abc import Container

import torch
from torch import Tensor

from dreamloom.core.batched import Observation
from dreamloom.core.interfaces import Imagine, Prediction, State, WorldModel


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
