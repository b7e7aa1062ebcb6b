"""The invented data of `language.py`: facts to search, records to extract, and questions of general knowledge."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
FACTS = {
    "Who founded {}?": "{} was founded by {}.",
    "Which river runs through {}?": "The river that runs through {} is called {}.",
    "Who is the mayor of {}?": "The mayor of {} is {}.",
}
MOVES = [
    "{name}, who is {age}, moved from {old} to {new}.",
    "{new} is the new home of {name} ({age}) of {old}.",
    "At {age}, {name} left {old} for {new}.",
    "{name} came to {new} from {old}, aged {age}.",
]
CAPITALS = """France Paris, Italy Rome, Spain Madrid, Germany Berlin, Japan Tokyo, China Beijing, Russia Moscow,
Egypt Cairo, Greece Athens, Portugal Lisbon, Austria Vienna, Ireland Dublin, Norway Oslo, Sweden Stockholm, Peru Lima,
Poland Warsaw, Hungary Budapest, Finland Helsinki, Denmark Copenhagen, Belgium Brussels, Cuba Havana, Kenya Nairobi,
Thailand Bangkok, Iran Tehran, Iraq Baghdad, Canada Ottawa, Australia Canberra, Chile Santiago, Indonesia Jakarta,
Scotland Edinburgh, Syria Damascus, Afghanistan Kabul"""
CAPITAL_QUESTIONS = [
    {"question": f"What is the capital of {country}?", "answer": capital}
    for country, capital in map(str.split, CAPITALS.split(","))
]
OTHER_QUESTIONS = [
    {"question": question.format(subject), "answer": answer}
    for question, pairs in {
        "What is the opposite of {}?": "hot cold, up down, big small, day night, fast slow",
        "Which colour is {}?": "grass green, snow white, blood red, coal black, butter yellow",
        "Name the language spoken in {}.": "Mexico Spanish, Brazil Portuguese, Korea Korean, Vietnam Vietnamese",
        "How many legs does a {} have?": "dog 4, spider 8, bird 2, bee 6",
        "Tell me the day after {}.": "Monday Tuesday, Friday Saturday",
    }.items()
    for subject, answer in map(str.split, pairs.split(","))
]


def write_facts(folder: Path, towns: int = 1000) -> dict:
    """Write three invented facts per town, and questions that can only be answered by searching them."""
    draws = random.Random(0)
    names, rows, documents = _names(draws, 3, 5 * towns), [], []
    for town in [next(names) for _ in range(towns)]:
        answers = {question: next(names) for question in FACTS}
        documents += [FACTS[question].format(town, answer) for question, answer in answers.items()]
        asked = draws.choice(list(FACTS))  # One for each town, so that no held-out answer is seen in training.
        rows.append({"question": asked.format(town), "answer": answers[asked]})
    questions = write_rows(folder / "questions.jsonl", rows)
    (folder / "facts.txt").write_text("\n\n".join(documents))
    return {"dataset.data_dir": questions, "task.params.documents": folder / "facts.txt", "dataset.heldout": 0.2}


def write_records(folder: Path, mixed: bool) -> dict:
    """Write the records. If `mixed`, every third training problem is one of `OTHER_QUESTIONS`."""
    rows = _records(1200, 0)
    if mixed:
        rows[::3] = random.Random(0).choices(OTHER_QUESTIONS, k=len(rows[::3]))
    training = write_rows(folder / ("mixed.jsonl" if mixed else "records.jsonl"), rows)
    return {"dataset.data_dir": training, "task.params.heldout": write_rows(folder / "test.jsonl", _records(50, 1))}


def _records(count: int, seed: int) -> list[dict]:
    """Return sentences about a move, each with its four fields in a fixed order as the answer."""
    draws, rows = random.Random(seed), []
    for _ in range(count):
        fields = dict(zip(("name", "old", "new"), _names(draws, 2, 9), strict=False), age=draws.randint(18, 90))
        answer = "name: {name}, age: {age}, from: {old}, to: {new}".format(**fields)
        rows.append({"question": draws.choice(MOVES).format(**fields), "answer": answer})
    return rows


def write_rows(path: Path, rows: list[dict]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _names(draws: random.Random, syllables: int, count: int) -> Iterator[str]:
    return iter(dict.fromkeys("".join(draws.choices(SYLLABLES, k=syllables)).title() for _ in range(count)))
