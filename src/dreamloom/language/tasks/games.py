"""textarena's games for one player."""

import importlib.util
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dreamloom.core.errors import UserError, suggest
from dreamloom.core.imports import import_extra
from dreamloom.language.tasks.base import DynamicTask, Split, Step

_CALLS_A_SERVICE = re.compile(r"OpenRouter|\bopenai\b|Jury\b")


class TextArena(DynamicTask):
    """A game without textarena's wrappers, which would repeat the whole history in each observation."""

    def __init__(self, name: str, options: dict[str, Any] | None = None) -> None:
        known = _library().envs.registration.ENV_REGISTRY
        games = [game.removesuffix("-raw") for game in known if game.endswith("-raw")]
        self._name, self._options = name.removesuffix("-raw").removesuffix("-train"), options or {}
        if self._name not in games:
            raise UserError(f"task.params.name: textarena has no game '{name}'.{suggest(name, games)}")
        source = importlib.util.find_spec(known[f"{self._name}-raw"].entry_point.partition(":")[0])
        if source and source.origin and _CALLS_A_SERVICE.search(Path(source.origin).read_text(encoding="utf-8")):
            raise UserError(f"task.params.name: '{name}' calls a language model online. Choose an offline game.")
        try:
            self.reset(0, "training")
        except (AssertionError, ImportError, LookupError, OSError, TypeError, ValueError) as error:
            reason = " ".join(str(error).replace("*", "").split())[:200].rstrip(".")
            problem = f"task.params.name: '{name}' does not start as a game for one player: {reason}"
            raise UserError(f"{problem}. Check task.params.options, or choose one such as GuessTheNumber-v0.") from None
        del self._game

    def reset(self, seed: int, split: Split) -> str:
        self._random_state = random.Random(seed).getstate()
        with self._isolated_random():
            self._game = _library().make(f"{self._name}-raw", **self._options)
            self._game.reset(num_players=1, seed=seed)
        self._game.state.error_allowance = 2**31  # By default, a second invalid move in a row ends the game.
        return self._observation()

    def step(self, reply: str) -> Step:
        errors = self._game.state.error_count
        with self._isolated_random():
            try:
                done, _ = self._game.step(reply if "[" in reply else f"[{reply}]")
            except (LookupError, ValueError):  # Some games do not check a move before they use it.
                return Step("That move cannot be read.", invalid=True)
        invalid = self._game.state.error_count > errors
        reward = float((self._game.close()[0] or {}).get(0, 0)) if done else 0.0
        return Step(self._observation(), reward, done, done and reward >= 1, invalid)

    def _observation(self) -> str:
        messages = self._game.get_observation()[1]
        return "\n".join(text for _, text, kind in messages if kind.name != "PLAYER_ACTION") or "Go on."

    @contextmanager
    def _isolated_random(self) -> Iterator[None]:
        """Swap in this game's state of Python's global generator, which the games seed and draw from."""
        before = random.getstate()
        random.setstate(self._random_state)
        try:
            yield
        finally:
            self._random_state = random.getstate()
            random.setstate(before)


def _library() -> Any:
    return import_extra("textarena", "textarena", "The task textarena")
