"""The built-in dynamic tasks: search, Gymnasium environments and textarena's games."""

import hashlib
import importlib.util
import random
import re
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from dreamloom.config.schema import DatasetConfig
from dreamloom.config.typed import Count
from dreamloom.core.errors import UserError, import_extra, import_function, suggest
from dreamloom.datasets.files import read_text
from dreamloom.datasets.tables import SUFFIXES
from dreamloom.language.tasks.base import DynamicTask, Questions, Split, Step
from dreamloom.language.tasks.rows import RowReader
from dreamloom.language.tasks.static import Table

MAX_NUMBERS = 64
TEXT_SUFFIXES = (".txt", ".md", ".rst")
_ACTION = re.compile(r"\b(search|answer)\**\s*(?:[:>]|is\b|for\b)[\s*:]*([^\n<]*)", re.IGNORECASE)
_CALLS_A_SERVICE = re.compile(r"OpenRouter|\bopenai\b|Jury\b")


class Search(Questions):
    """Questions to answer after searching the user's documents, whose passages SQLite ranks by BM25.

    Args:
        documents: A file or a folder of `.txt`, `.md` and `.rst` files, or of tables.
        results: The passages that a search returns.
        passage_words: The most words of a passage.
        text_column: The column of the documents in a table.
        prompt_column: The questions, as for the task `table`.
        answer_column: The answers.
        scorer: The scorer, as for the task `table`.
        heldout: The held-out questions, as for the task `table`.
    """

    instruction = 'Reply "search: WORDS" to look something up, or "answer: TEXT" once you know the answer.'

    def __init__(
        self,
        dataset: DatasetConfig,
        drop_overlap: bool,
        documents: str,
        results: Count = 3,
        passage_words: Count = 100,
        text_column: str = "text",
        prompt_column: str | None = None,
        answer_column: str = "answer",
        scorer: str = "auto",
        heldout: str | None = None,
    ) -> None:
        super().__init__(Table(dataset, prompt_column, answer_column, None, [], "", scorer, heldout), drop_overlap)
        texts = _read_documents(Path(documents).expanduser(), text_column)
        if not (passages := [passage for text in texts for passage in _passages(text, passage_words)]):
            raise UserError(f"task.params.documents: {documents} has no text in {', '.join(TEXT_SUFFIXES + SUFFIXES)}.")
        self.digest = hashlib.sha256(ascii([self.digest, passages]).encode()).hexdigest()
        self._index, self._results = sqlite3.connect(":memory:", check_same_thread=False), results
        self._index.execute("CREATE VIRTUAL TABLE passages USING fts5(text, tokenize='porter unicode61')")
        self._index.executemany("INSERT INTO passages VALUES (?)", [(passage,) for passage in passages])

    def reset(self, seed: int, split: Split) -> str:
        self._searched = False
        return super().reset(seed, split)

    def step(self, reply: str) -> Step:
        action = _ACTION.search(reply)
        if not action or not action[2].strip():
            return Step('Begin with "search:" or "answer:".', invalid=True)
        if action[1].lower() == "answer":
            return super().step(action[2])
        # Each word is quoted, so that none is parsed as an operator.
        words = " OR ".join(f'"{word}"' for word in dict.fromkeys(re.findall(r"\w+", action[2])))
        statement = "SELECT text FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?"
        found, self._searched = self._index.execute(statement, (words, self._results)) if words else (), True
        return Step("\n".join(text for (text,) in found) or "Nothing was found.")

    def expert(self) -> str:
        """Search for the question, then give the answer, whether or not the search found it."""
        query = " ".join(self.problem.prompt.split())
        return f"answer: {self.problem.answer}" if self._searched else f"search: {query}"


def _read_documents(path: Path, column: str) -> Iterator[str]:
    if not path.exists():
        raise UserError(f"task.params.documents: there is no file or folder {path}.")
    reader, rows = RowReader([column]), []
    for file in reader.list_files(path):
        if file.suffix.lower() in SUFFIXES:
            rows += (new := reader.read([file]))
            yield from (row.text(column, "text_column") for row in new)
        elif file.suffix.lower() in TEXT_SUFFIXES:
            reader.use_file(file)
            yield read_text(file)
    reader.finish(rows, "documents")


def _passages(text: str, size: int) -> Iterator[str]:
    """Yield the paragraphs, split into pieces of at most `size` words."""
    for paragraph in re.split(r"\n\s*\n", re.sub(r"\r\n?", "\n", text.encode(errors="replace").decode())):
        words = paragraph.split()
        yield from (" ".join(words[start : start + size]) for start in range(0, len(words), size))


class GymDialogue(DynamicTask):
    """A Gymnasium environment with discrete actions, as a dialogue. `make_env(split, simulator)` builds it.

    Args:
        describe: `module:function`, which turns an observation into text. By default up to 64 numbers are written.
        actions: A word for each action.
        instruction: A text that explains the task.
        success_return: The return that counts as a success. By default `info["is_success"]` or a positive return does.
        simulator: A run in whose world model the agent trains. It is evaluated in `env.id` if that is set.
    """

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
        self._env, self._return = self._envs[split], 0.0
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


class TextArena(DynamicTask):
    """A game without textarena's wrappers, which would repeat the whole history in each observation.

    Args:
        name: An offline game for one player, such as `GuessTheNumber-v0`.
        options: The arguments of its constructor.
    """

    def __init__(self, name: str, options: dict[str, Any] | None = None) -> None:
        library = import_extra("textarena", "textarena", "The task textarena")
        known, self._make = library.envs.registration.ENV_REGISTRY, library.make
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
            self._game = self._make(f"{self._name}-raw", **self._options)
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
