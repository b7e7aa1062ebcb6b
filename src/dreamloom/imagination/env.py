"""The world model behind the batched environment interface."""

from collections.abc import Callable

import torch
from torch import Tensor

from dreamloom.core.batched import LATENT, Start, Step, rows_where
from dreamloom.core.spec import Field
from dreamloom.data.windows import Window
from dreamloom.dynamics.world_model import Predict


class ImaginedEnv:
    """Rollouts that begin at real contexts and are truncated after `horizon` steps.

    `reset` draws a context for each row. A row whose episode has ended goes back to that context at the next step,
    which is then not valid. No shape changes and nothing is read from the device, so a rollout can be compiled.
    """

    def __init__(self, predict: Predict, action: Field, contexts: Callable[[], Window], horizon: int) -> None:
        self.predict, self.action, self.contexts, self.horizon = predict, action, contexts, horizon

    def reset(self) -> Start:
        self.start = self.contexts()
        self._latents, self._actions = self.start.latents, self.start.actions
        self._done = torch.zeros_like(self.start.mask[:, 0])
        self._age = self._done.long()
        return Start({LATENT: self._latents}, self.start.mask)

    def step(self, action: Tensor) -> Step:
        actions = torch.cat([self._actions, self.action.features(action)[:, None]], 1)
        prediction = self.predict(self._latents, actions)
        restart, valid = self._done, ~self._done
        latents = torch.cat([self._latents[:, 1:], prediction.latent[:, None]], 1)
        self._latents = rows_where(restart, self.start.latents, latents)
        self._actions = rows_where(restart, self.start.actions, actions[:, 1:])
        self._age = (self._age + 1) * valid
        terminated = (torch.rand_like(prediction.termination) < prediction.termination) & valid
        truncated = (self._age >= self.horizon) & ~terminated
        self._done = terminated | truncated
        return Step({LATENT: self._latents[:, -1]}, prediction.reward * valid, terminated, truncated, restart, valid)


def predict_sequence(predict: Predict, latents: Tensor, actions: Tensor) -> Tensor:
    """The latents [B, S, N, C] that follow a context of T, given the T − 1 actions within it and S further ones."""
    context = latents.shape[1]
    frames = list(latents.unbind(1))
    for t in range(actions.shape[1] - context + 1):
        frames.append(predict(torch.stack(frames[-context:], 1), actions[:, t : t + context]).latent)
    return torch.stack(frames[context:], 1)
