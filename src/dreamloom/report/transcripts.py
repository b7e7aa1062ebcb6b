"""A language agent's transcripts for the report, with each reply split where latent memory was inserted."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

TRANSCRIPTS = "transcripts.jsonl"
SHOWN = 8
EPISODE_KEYS, TURN_KEYS = {"success", "return"}, {"user", "cut_off", "invalid"}


def read_examples(file: Path) -> tuple[list[dict[str, Any]], str]:
    """Return the first `SHOWN` problems, each with and without memory, and a message if the file is damaged.

    They are not sorted, so that they are a fair sample.
    """
    by_seed: dict[int, dict[str, Any]] = defaultdict(dict)
    problem = ""
    with file.open("rb") as lines:
        for line in lines:
            try:
                episode = json.loads(line)
                if episode["seed"] in by_seed or len(by_seed) < SHOWN:
                    turns = [turn | {"pieces": _pieces(turn)} for turn in episode["turns"]]
                    if not (episode.keys() >= EPISODE_KEYS and all(turn.keys() >= TURN_KEYS for turn in turns)):
                        raise KeyError
                    by_seed[episode["seed"]][episode["agent"]] = episode | {"turns": turns}
            except (ValueError, KeyError, TypeError, RecursionError):
                problem = f"{file} has damaged lines."
    pairs = [each for each in by_seed.values() if each.keys() >= {"memory", "no_memory"}]
    return [{"With memory": each["memory"], "Without": each["no_memory"]} for each in pairs], problem


def _pieces(turn: dict[str, Any]) -> list[tuple[str, str]]:
    """Split the reply into (mark, text) pairs. The mark precedes its text and is "woven", "skipped" or ""."""
    marks = [(0, ""), *sorted((offset, kind) for kind in ("woven", "skipped") for offset in turn[kind])]
    ends = [*(offset for offset, _ in marks[1:]), None]
    return [(kind, turn["reply"][start:end]) for (start, kind), end in zip(marks, ends, strict=True)]
