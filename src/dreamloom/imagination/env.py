"""The world model behind the batched environment interface."""

from collections.abc import Callable

import torch
from torch import Tensor

from dreamloom.core.batched import LATENT, Start, Step
from dreamloom.core.spec import Field
from dreamloom.dynamics.rollouts import Past, Predict


class ImaginedEnv:
    """Rollouts that begin at real contexts and are truncated after `horizon` steps.

    `reset` draws a context for each row. A row whose episode has ended goes back to that context at the next step,
    which is then not valid. No shape changes and nothing is read from the device, so a rollout can be compiled.
    """

    def __init__(self, predict: Predict, action: Field, contexts: Callable[[], Past], horizon: int) -> None:
        self.predict, self.action, self.contexts, self.horizon = predict, action, contexts, horizon

    def reset(self) -> Start:
        self.start = self._past = self.contexts()
        self._done = torch.zeros_like(self.start.mask[:, 0])
        self._age = self._done.long()
        return Start({LATENT: self.start.latents}, self.start.mask)

    def step(self, action: Tensor) -> Step:
        prediction, past = self._past.advance(self.predict, self.action.features(action))
        restart, valid = self._done, ~self._done
        self._past = past.restarted(restart, self.start)
        self._age = (self._age + 1) * valid
        terminated = (torch.rand_like(prediction.termination) < prediction.termination) & valid
        truncated = (self._age >= self.horizon) & ~terminated
        self._done = terminated | truncated
        observation = {LATENT: self._past.latents[:, -1]}
        return Step(observation, prediction.reward * valid, terminated, truncated, restart, valid)
