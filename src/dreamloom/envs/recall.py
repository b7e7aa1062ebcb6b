"""A packaged environment that only an agent with memory can solve."""

from typing import Any

import gymnasium as gym
import numpy as np

from dreamloom.core.errors import UserError

ID = "dreamloom/Recall-v0"


class Recall(gym.Env):
    """Shows a cue of −1 or +1 in the first observation, and asks for it `delay` steps later.

    The observation is (cue or 0, step / delay, 1 at the question). The answer is action 0 for −1, and 1 for +1. It
    ends the episode, with a reward of 1 if it is right, so the mean return is the share of right answers.
    """

    def __init__(self, delay: int = 20) -> None:
        if type(delay) is not int or delay < 1:
            raise UserError(f"env.kwargs.delay must be a whole number of at least 1, but is {delay!r}.")
        self.observation_space = gym.spaces.Box(np.array([-1, 0, 0], np.float32), np.ones(3, np.float32))
        self.action_space = gym.spaces.Discrete(2)
        self.delay, self._answer, self._step = delay, 0, 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._answer, self._step = int(self.np_random.integers(2)), 0
        return np.array([2 * self._answer - 1, 0, 0], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        asked, self._step = self._step == self.delay, self._step + 1
        observation = np.array([0, min(self._step / self.delay, 1), self._step == self.delay], np.float32)
        return observation, float(asked and action == self._answer), asked, False, {}
