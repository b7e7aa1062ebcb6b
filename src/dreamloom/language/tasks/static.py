"""The built-in static tasks."""

import dataclasses
import json
import logging
import re
import string
from collections.abc import Sequence
from typing import Any, Literal

from dreamloom.config.schema import DatasetConfig
from dreamloom.config.typed import Count
from dreamloom.core.errors import UserError, import_extra, import_function, suggest
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.language.tasks import scorers
from dreamloom.language.tasks.base import Problem, Split, StaticTask
from dreamloom.language.tasks.rows import Row, RowReader

logger = logging.getLogger(__name__)

SCORERS = ("auto", "exact", "numeric", "choice")


class BuiltinTask(StaticTask):
    """Problems in memory, with a scorer by name or the user's function of a reply and an answer.

    Without `heldout` problems, the share `dataset.heldout` is held out by a hash of the prompt, so a problem keeps its
    split as the set grows. `unused_keys` are the config keys that have no effect on this task.
    """

    def __init__(self, problems: list[Problem], heldout: list[Problem], dataset: DatasetConfig, scorer: str) -> None:
        self._function = None if scorer in SCORERS else import_function(scorer, "task.params.scorer", SCORERS)
        self._scorer, self.unused_keys = scorer, ["dataset.heldout", "dataset.seed"] if heldout else []
        for problem in problems + heldout:
            if scorer == "numeric" and scorers.as_number(problem.answer) is None:
                raise UserError(f"{problem.source}: the scorer is numeric, but the answer is {problem.answer[:60]!r}.")
            if scorer == "choice" and not problem.choices:
                raise UserError("The scorer 'choice' needs the options. Set task.params.choices_column.")
        if not heldout:
            held = {each.fingerprint for each in problems if _split_hash(each, dataset.seed) < dataset.heldout}
            heldout = [problem for problem in problems if problem.fingerprint in held]
            problems = [problem for problem in problems if problem.fingerprint not in held]
        self._problems = {"training": problems, "heldout": heldout}

    def problems(self, split: Split) -> Sequence[Problem]:
        return self._problems[split]

    def score(self, problem: Problem, reply: str) -> float:
        if self._function:
            return self._function(reply, problem.answer)
        if problem.choices and self._scorer in ("auto", "choice"):
            return scorers.choice(reply, problem.answer, problem.choices)
        number = self._scorer != "exact" and scorers.as_number(problem.answer) is not None
        return (scorers.numeric if number else scorers.exact)(reply, problem.answer)


class Table(BuiltinTask):
    """Questions and answers from a table, a folder of tables named by split, or a Hugging Face data set.

    Args:
        prompt_column: The questions. By default `question` or `prompt`, and a table with both must choose.
        answer_column: The answers.
        solution_column: A worked solution to train on, instead of the bare answer.
        choices_column: A column with a list of options, or a list of columns. A table with a column `choices` or
            `options` must set it, and `[]` leaves the options out.
        instruction: A text that is put before each question.
        scorer: `exact`, `numeric`, `choice`, or `auto` to choose by the answer's form. `my_module:my_function` takes
            the reply and the answer, which is JSON text for a list or a mapping, and returns 0 to 1.
        heldout: A split's name or a file. By default the split `test` or `validation`, named by a file or in a column
            `split`, or else the fraction `dataset.heldout`, chosen by a hash of the question.
        answer_form: How an answer names the right option: by its letter or label, its text, or its index from 0. It is
            detected unless an answer could name two options.
    """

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
        answer_form: Literal["letter", "option", "index"] | None = None,
    ) -> None:
        def parse(row: Row) -> Problem:
            question = row.text(prompt_column or _prompt_column(row), "prompt_column")
            answer, choices = _answer(row, answer_column, scorer), _choices(row, choices_column)
            if choices:
                answer = _letter(row, row.get(answer_column), choices, answer_form)
            options = dict(zip(string.ascii_uppercase, map(str, choices.values()), strict=False))
            solution = _answer(row, solution_column, scorer, "solution_column") if solution_column else None
            prompt = "\n".join([question, *(f"{letter}. {option}" for letter, option in options.items())])
            prompt = "\n\n".join(filter(None, (instruction, prompt)))
            return Problem(prompt, answer, solution, tuple(options.values()), row.source, question)

        listed = choices_column if isinstance(choices_column, list) else [choices_column]
        prompts = [prompt_column] if prompt_column else ["question", "prompt"]
        reader = RowReader([*prompts, answer_column, solution_column, *listed])
        rows, held = reader.read_splits(dataset, heldout)
        super().__init__(list(map(parse, rows)), list(map(parse, held)), dataset, scorer)
        self.account = reader.account
        self.lacks_replies = not solution_column and any(isinstance(row.get(answer_column), list) for row in rows)


class Gsm8k(BuiltinTask):
    """GSM8K (Cobbe et al., 2021). The supervised target is the worked solution without its calculator annotations."""

    def __init__(self, dataset: DatasetConfig) -> None:
        def parse(row: Row) -> Problem:
            solution = re.sub(r"<<[^<>]*>>", "", row.text("answer", "answer_column"))
            if "####" not in solution:
                raise UserError(f"{row.source}: a GSM8K answer ends in '#### NUMBER'. Else use task.target=table.")
            answer = solution.rpartition("####")[2].strip()
            return Problem(row.text("question", "prompt_column"), answer, solution, source=row.source)

        if not dataset.data_dir:
            dataset = dataclasses.replace(dataset, data_dir="openai/gsm8k", subsets=dataset.subsets or ["main"])
        rows, held = RowReader(["question", "answer"]).read_splits(dataset, None)
        super().__init__(list(map(parse, rows)), list(map(parse, held)), dataset, "numeric")


class ReasoningGym(BuiltinTask):
    """A reasoning-gym task, without the library's scorers: some `eval` the reply, and most need an exact format.

    Args:
        name: The task's name in reasoning-gym.
        options: The arguments of its generator.
        size: The problems to generate.
        scorer: The scorer, as for the task `table`.
    """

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
        super().__init__(problems, [], dataset, scorer)
        self.unused_keys += ["dataset.data_dir", "dataset.split", "dataset.subsets"]


def _split_hash(problem: Problem, seed: int) -> float:
    return derive_seed(seed, "heldout", " ".join(problem.prompt.casefold().split())) / 2**30


def _prompt_column(row: Row) -> str:
    question, prompt = row.get("question"), row.get("prompt")
    if question and prompt and question != prompt:
        raise UserError(f"{row.source} has both a 'question' and a 'prompt'. Set task.params.prompt_column to one.")
    return "prompt" if prompt else "question"


def _answer(row: Row, column: str, scorer: str, key: str = "answer_column") -> str:
    """Return a row's answer. The user's own scorer can also take a list or a mapping, such as tests, as JSON."""
    if scorer not in SCORERS and isinstance(value := row.get(column), list | dict) and value:
        return json.dumps(value, ensure_ascii=False, default=str)
    return row.text(column, key)


def _choices(row: Row, columns: str | Sequence[str] | None) -> dict[str, Any]:
    """Return the options by their labels: letters, unless the cell has its own, as in ARC."""
    if columns is None and (unread := row.table.find(["choices", "options"])) and row.get(unread):
        advice = f"Set task.params.choices_column={unread} to show them, or to [] to leave them out"
        raise UserError(f"{row.source} has options in the column '{unread}'. {advice}.")
    if not isinstance(columns, str):
        return {chr(ord("A") + n): row.text(column, "choices_column") for n, column in enumerate(columns or ())}
    found = row.get(columns, "choices_column")
    found, labels = (found.get("text"), found.get("label")) if isinstance(found, dict) else (found, None)
    if not isinstance(found, list) or not 2 <= len(found) <= len(string.ascii_uppercase) or None in found:
        advice = "For options in columns of their own, set task.params.choices_column=[A,B,C,D]"
        raise UserError(f"{row.source}: '{columns}' must be a list of 2 to 26 options, none of them null. {advice}.")
    labels = list(map(str, labels)) if isinstance(labels, list) and len(labels) == len(found) else []
    return dict(zip(labels if len(set(labels)) == len(found) else string.ascii_uppercase, found, strict=False))


def _letter(row: Row, answer: Any, choices: dict[str, Any], form: str | None) -> str:
    """Return the correct option's letter, from an answer that is its label, the option itself or its index from 0."""
    text, labels = str(answer).strip(), [label.upper() for label in choices]
    found = {
        "letter": [n for n, label in enumerate(labels) if label == text.upper()],
        "option": [n for n, option in enumerate(choices.values()) if str(option).strip() == text],
        "index": [n for n in range(len(choices)) if str(n) == text and (form or not labels[0].isdigit())],
    }
    places = {name: each[0] for name, each in found.items() if each and form in (None, name)}
    if len(set(places.values())) > 1:
        advice = f"Set task.params.answer_form to {' or '.join(places)}"
        raise UserError(f"{row.source}: the answer {text[:60]!r} may mean different options. {advice}.")
    if not places:
        raise UserError(f"{row.source}: the answer {text[:60]!r} is no {form or 'option, letter or index from 0'}.")
    return string.ascii_uppercase[min(places.values())]
