"""The built-in static tasks."""

import dataclasses
import json
import logging
import re
import string
from collections.abc import Sequence
from typing import Any

from dreamloom.config.schema import DatasetConfig
from dreamloom.config.typed import Count
from dreamloom.core.errors import UserError, suggest
from dreamloom.core.imports import import_extra, import_function
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.datasets.account import Inventory
from dreamloom.language.tasks import scorers
from dreamloom.language.tasks.base import Problem, Split, StaticTask
from dreamloom.language.tasks.rows import Row, RowReader
from dreamloom.language.tasks.splits import Problems, hold_out, read_problems

logger = logging.getLogger(__name__)

SCORERS = ("auto", "exact", "numeric", "choice")
PROMPT_COLUMNS = ("question", "prompt")


class _ScoredTask(StaticTask):
    """Problems in memory, with a scorer by name or the user's function of a reply and an answer."""

    def __init__(self, problems: Problems, scorer: str) -> None:
        self._problems, self._scorer = problems, scorer
        self._function = None if scorer in SCORERS else import_function(scorer, "task.params.scorer", SCORERS)
        for problem in (*problems["training"], *problems["heldout"]):
            if scorer == "numeric" and scorers.as_number(problem.answer) is None:
                raise UserError(f"{problem.source}: the scorer is numeric, but the answer is {problem.answer[:60]!r}.")
            if scorer == "choice" and not problem.choices:
                raise UserError("The scorer 'choice' needs the options. Set task.params.choices_column.")

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._problems[split]

    def score(self, problem: Problem, reply: str) -> float:
        if self._function:
            return self._function(reply, problem.answer)
        if problem.choices and self._scorer in ("auto", "choice"):
            return scorers.choice(reply, problem.answer, problem.choices)
        number = self._scorer != "exact" and scorers.as_number(problem.answer) is not None
        return (scorers.numeric if number else scorers.exact)(reply, problem.answer)


class Table(_ScoredTask):
    def __init__(
        self,
        dataset: DatasetConfig,
        prompt_column: str | None = None,
        answer_column: str = "answer",
        solution_column: str | None = None,
        choices_column: str | list[str] | None = None,
        instruction: str = "",
        scorer: str = "auto",
        heldout: str | None = None,
    ) -> None:
        def parse(row: Row) -> Problem:
            prompt = row.text([prompt_column] if prompt_column else PROMPT_COLUMNS, "prompt_column")
            answer, choices = _answer(row, answer_column, scorer), _choices(row, choices_column)
            if choices:
                answer = _letter(row, row.get([answer_column], "answer_column"), choices)
            options = [f"{letter}. {option}" for letter, option in zip(string.ascii_uppercase, choices, strict=False)]
            solution = row.text([solution_column], "solution_column") if solution_column else None
            prompt = "\n\n".join(filter(None, (instruction, "\n".join([prompt, *options]))))
            return Problem(prompt, answer, solution, tuple(map(str, choices)), row.source)

        self.account = Inventory()
        reader = RowReader([*([prompt_column] if prompt_column else PROMPT_COLUMNS), answer_column], self.account)
        super().__init__(read_problems(dataset, heldout, parse, reader), scorer)


class Gsm8k(_ScoredTask):
    """GSM8K (Cobbe et al., 2021). The supervised target is the worked solution without its calculator annotations."""

    def __init__(self, dataset: DatasetConfig) -> None:
        def parse(row: Row) -> Problem:
            solution = re.sub(r"<<[^<>]*>>", "", row.text(["answer"], "answer_column"))
            if "####" not in solution:
                raise UserError(f"{row.source}: a GSM8K answer ends in '#### NUMBER'. Else use task.target=table.")
            answer = solution.rpartition("####")[2].strip()
            return Problem(row.text(["question"], "prompt_column"), answer, solution, source=row.source)

        if not dataset.data_dir:
            dataset = dataclasses.replace(dataset, data_dir="openai/gsm8k", subsets=dataset.subsets or ["main"])
        super().__init__(read_problems(dataset, None, parse, RowReader(["question", "answer"], Inventory())), "numeric")


class ReasoningGym(_ScoredTask):
    """A reasoning-gym task, without the library's scorers: some `eval` the reply, and most need an exact format."""

    def __init__(
        self,
        dataset: DatasetConfig,
        name: str,
        options: dict[str, Any] | None = None,
        size: Count = 5000,
        scorer: str = "auto",
    ) -> None:
        library = import_extra("reasoning_gym", "memory", "The task reasoning_gym")
        if name not in (known := library.factory.DATASETS):
            advice = suggest(name, known) or f" It has: {', '.join(sorted(known))}."
            raise UserError(f"task.params.name: reasoning-gym has no task '{name}'.{advice}")
        generator, settings = known[name]
        keys = [field.name for field in dataclasses.fields(settings) if field.name not in ("seed", "size")]
        if unknown := [key for key in options or () if key not in keys]:
            raise UserError(f"task.params.options: '{name}' has no option '{unknown[0]}'. It has: {', '.join(keys)}.")
        try:
            with seeded(0):
                seed = derive_seed(dataset.seed, name)  # The library gives seeds n and n + 1 the same problems.
                entries = list(library.create_dataset(name, size=size, seed=seed, **options or {}))
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"task.params.options: reasoning-gym refuses them for '{name}': {error}") from None
        if not all(isinstance(entry["answer"], str) for entry in entries):
            raise UserError(f"The reasoning-gym task '{name}' gives no answer to learn or compare with. Use another.")
        if scorer in SCORERS and generator.score_answer is not library.dataset.ProceduralDataset.score_answer:
            logger.warning("If a problem of '%s' has several right answers, only the generator's counts.", name)
        answers = {entry["question"].strip(): entry["answer"].strip() for entry in entries}
        problems = [Problem(*pair, source=f"{name}, problem {n}") for n, pair in enumerate(answers.items(), 1)]
        super().__init__(hold_out(problems, dataset), scorer)


def _answer(row: Row, column: str, scorer: str) -> str:
    """Return a row's answer. The user's own scorer can also take a list or a mapping, such as tests, as JSON."""
    value = row.get([column], "answer_column")
    if scorer not in SCORERS and isinstance(value, list | dict) and value:
        return json.dumps(value, ensure_ascii=False, default=str)
    return row.text([column], "answer_column")


def _choices(row: Row, columns: str | Sequence[str] | None) -> list[Any]:
    if columns is None:
        return []
    if not isinstance(columns, str):
        return [row.text([column], "choices_column") for column in columns]
    found = row.get([columns], "choices_column")
    found = found.get("text") if isinstance(found, dict) else found  # As in ARC.
    if not isinstance(found, list) or not 2 <= len(found) <= len(string.ascii_uppercase):
        advice = "For options in columns of their own, set task.params.choices_column=[A,B,C,D]"
        raise UserError(f"{row.source}: '{columns}' must be a list of 2 to 26 options. {advice}.")
    return found


def _letter(row: Row, answer: Any, choices: list[Any]) -> str:
    """Return the correct option's letter, from an answer that is a letter, the option itself or its index from 0."""
    letters, text = list(string.ascii_uppercase[: len(choices)]), str(answer).strip()
    if text in letters:
        return text
    if answer in choices or (isinstance(answer, str) and text in choices):
        return letters[choices.index(answer if answer in choices else text)]
    if text.upper() in letters:
        return text.upper()
    if text in map(str, range(len(choices))):
        return letters[int(text)]
    raise UserError(f"{row.source}: the answer {text[:60]!r} is no option, letter of one, or place counted from 0.")
