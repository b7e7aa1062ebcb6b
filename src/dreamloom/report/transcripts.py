"""A language agent's transcripts, ready for a page: each reply in pieces, cut where memory was woven."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from dreamloom.core.errors import UserError

TRANSCRIPTS = "transcripts.jsonl"
SHOWN = 8


def read_examples(file: Path) -> list[dict[str, Any]]:
    """The first problems, neither the best nor the worst, each with memory and without."""
    by_seed: dict[int, dict[str, Any]] = defaultdict(dict)
    try:
        with file.open(encoding="utf-8") as lines:
            for episode in map(json.loads, lines):
                if episode["seed"] in by_seed or len(by_seed) < SHOWN:
                    turns = [turn | {"pieces": _pieces(turn)} for turn in episode["turns"]]
                    by_seed[episode["seed"]][episode["agent"]] = episode | {"turns": turns}
        return [{"With memory": each["memory"], "Without": each["no_memory"]} for each in by_seed.values()]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file} is damaged. Restore it from a copy, or delete it.") from None


def _pieces(turn: dict[str, Any]) -> list[tuple[str, str]]:
    """Each piece of the reply after its mark: "woven", "skipped" or none."""
    marks = [(0, ""), *sorted((place, kind) for kind in ("woven", "skipped") for place in turn[kind])]
    ends = [*(place for place, _ in marks[1:]), None]
    return [(kind, turn["reply"][start:end]) for (start, kind), end in zip(marks, ends, strict=True)]
