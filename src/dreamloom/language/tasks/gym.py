"""A Gymnasium environment with discrete actions, as a dialogue."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from dreamloom.core.errors import UserError
from dreamloom.core.imports import import_function
from dreamloom.language.tasks.base import DynamicTask, Split, Step

MAX_NUMBERS = 64


class GymDialogue(DynamicTask):
    """`make_env(split, simulator)` builds the environment. `simulator` is a run whose world model to train in."""

    def __init__(
        self,
        make_env: Callable[[Split, str | None], gym.Env],
        describe: str | None = None,
        actions: list[str] | None = None,
        instruction: str = "",
        success_return: float | None = None,
        simulator: str | None = None,
    ) -> None:
        self._make, self._simulator, self._success_return = make_env, simulator, success_return
        self._describe = import_function(describe, "task.params.describe") if describe else _as_numbers
        self._envs: dict[Split, gym.Env] = {}
        try:
            self.reset(0, "heldout")
            space = self._env.action_space
            self.reset(0, "training")
            if self._env.action_space != space:
                raise UserError(f"task.params.simulator takes the actions {self._env.action_space}, not {space}.")
        finally:
            self.close()
        if not isinstance(space, gym.spaces.Discrete):
            raise UserError(f"The language agent needs Discrete actions, and the environment has {space}.")
        self._first = int(space.start)
        self._names = actions or [str(self._first + index) for index in range(space.n)]
        if not len(self._names) == len({name.strip().casefold() for name in self._names} - {""}) == space.n:
            raise UserError(f"task.params.actions must be {space.n} different names, one for each action.")
        self._action_prompt = f"Reply with one of: {', '.join(self._names)}."
        self.instruction = f"{instruction} {self._action_prompt}".strip()

    def reset(self, seed: int, split: Split) -> str:
        if split not in self._envs:
            self._envs[split] = self._make(split, self._simulator)
        self._split, self._return = split, 0.0
        return self._observe(self._env.reset(seed=seed)[0])

    def step(self, reply: str) -> Step:
        action = self._parse_action(reply)
        if action is None:
            text = f"{self._text}\nThat is no action. {self._action_prompt}"
            return Step(text, success=self._succeeded({}), invalid=True)
        observation, reward, terminated, truncated, info = self._env.step(self._first + action)
        self._return += float(reward)
        return Step(self._observe(observation), float(reward), bool(terminated or truncated), self._succeeded(info))

    def actions(self) -> list[str]:
        return self._names

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()

    @property
    def _env(self) -> gym.Env:
        return self._envs[self._split]

    def _parse_action(self, reply: str) -> int | None:
        """Return the one action that the reply names, or None. "up left" is matched before "up"."""
        names = [name.strip().casefold() for name in self._names]
        pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        named = set(re.findall(rf"(?<![\w-])(?<!\d\.)(?:{pattern})(?!\w|\.\d)", reply.casefold()))
        return names.index(named.pop()) if len(named) == 1 else None

    def _succeeded(self, info: Mapping[str, Any]) -> bool:
        if self._success_return is not None:
            return self._return >= self._success_return
        return bool(info.get("is_success", self._return > 0))

    def _observe(self, observation: Any) -> str:
        self._text = self._describe(observation)
        if not isinstance(self._text, str):
            raise UserError(f"task.params.describe must return a text, but returned {type(self._text).__name__}.")
        return self._text


def _as_numbers(observation: Any) -> str:
    if isinstance(observation, str):
        return observation
    if isinstance(observation, Mapping):
        return "; ".join(f"{name}: {_as_numbers(value)}" for name, value in observation.items())
    if isinstance(observation, tuple):
        return "; ".join(map(_as_numbers, observation))
    values = np.ravel(observation)
    if len(values) > MAX_NUMBERS:
        advice = "Set task.params.describe=my_module:my_function, which turns one into a text"
        raise UserError(f"An observation has {len(values):,} numbers, which is too many to spell out. {advice}.")
    return " ".join(f"{value:.3g}" if isinstance(value, float) else str(value) for value in values.tolist())
