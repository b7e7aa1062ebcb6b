"""Search, then answer, over the user's own documents."""

import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from dreamloom.config.schema import DatasetConfig
from dreamloom.config.typed import Count
from dreamloom.core.errors import UserError
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import read_text
from dreamloom.datasets.tables import SUFFIXES
from dreamloom.language.tasks.base import DynamicTask, Split, Step
from dreamloom.language.tasks.rows import RowReader
from dreamloom.language.tasks.splits import separate
from dreamloom.language.tasks.static import Table

TEXT_SUFFIXES = (".txt", ".md", ".rst")
_ACTION = re.compile(r"\b(search|answer)\**\s*(?:[:>]|is\b|for\b)[\s*:]*([^\n<]*)", re.IGNORECASE)


class _Corpus:
    """The passages in SQLite's full-text index, ranked by BM25, and the questions. All episodes share one."""

    def __init__(self, passages: list[str], questions: Table, drop_overlap: bool) -> None:
        self.score = questions.score
        self.problems = separate(questions.problems("training"), questions.problems("heldout"), drop_overlap)
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.execute("CREATE VIRTUAL TABLE passages USING fts5(text, tokenize='porter unicode61')")
        self._index.executemany("INSERT INTO passages VALUES (?)", [(passage,) for passage in passages])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def search(self, query: str, count: int) -> list[str]:
        """Return the best passages. Each word of the query is quoted, so none is parsed as an operator."""
        words = " OR ".join(f'"{word}"' for word in dict.fromkeys(re.findall(r"\w+", query)))
        statement = "SELECT text FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?"
        return [text for (text,) in self._index.execute(statement, (words, count))] if words else []


class Search(DynamicTask):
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
        questions = Table(dataset, prompt_column, answer_column, scorer=scorer, heldout=heldout)
        texts = _read_documents(Path(documents).expanduser(), text_column)
        if not (passages := [passage for text in texts for passage in _passages(text, passage_words)]):
            raise UserError(f"task.params.documents: {documents} has no text in {', '.join(TEXT_SUFFIXES + SUFFIXES)}.")
        self._corpus, self._results = _Corpus(passages, questions, drop_overlap), results
        self.heldout_episodes = len(self._corpus.problems["heldout"])

    def reset(self, seed: int, split: Split) -> str:
        problems = self._corpus.problems[split]
        self._problem, self._searched = problems[seed % len(problems)], False
        return self._problem.prompt

    def step(self, reply: str) -> Step:
        action = _ACTION.search(reply)
        if not action or not action[2].strip():
            return Step('Begin with "search:" or "answer:".', invalid=True)
        if action[1].lower() == "answer":
            score = self._corpus.score(self._problem, action[2])
            return Step(reward=score, done=True, success=score >= 1)
        self._searched = True
        return Step("\n".join(self._corpus.search(action[2], self._results)) or "Nothing was found.")

    def expert(self) -> str:
        """Search for the question, then give the answer, whether or not the search found it."""
        query = " ".join(self._problem.prompt.split())
        return f"answer: {self._problem.answer}" if self._searched else f"search: {query}"


def _read_documents(path: Path, column: str) -> Iterator[str]:
    if not path.exists():
        raise UserError(f"task.params.documents: there is no file or folder {path}.")
    reader, rows = RowReader([column], Inventory()), []
    for file in reader.list_files(path):
        if file.suffix.lower() in SUFFIXES:
            rows += (new := reader.read([file]))
            yield from (row.text([column], "text_column") for row in new)
        elif file.suffix.lower() in TEXT_SUFFIXES:
            reader.use_file(file)
            yield read_text(file)
    reader.finish(rows, "documents")


def _passages(text: str, size: int) -> Iterator[str]:
    """Yield the paragraphs, split into pieces of at most `size` words."""
    for paragraph in re.split(r"\n\s*\n", re.sub(r"\r\n?", "\n", text.encode(errors="replace").decode())):
        words = paragraph.split()
        yield from (" ".join(words[start : start + size]) for start in range(0, len(words), size))
