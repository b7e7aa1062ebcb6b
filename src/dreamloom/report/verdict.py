"""The verdict: how each main score compares with its baselines, in words. The terminal and the report share it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dreamloom.report.estimates import FEW_SAMPLES, TOLERANCE, Estimate, sign_of_difference
from dreamloom.report.results import HUMAN, REAL_PICTURES, Result

RELATIONS = {1: "better than", 0: "not distinguishable from", -1: "worse than"}
METHOD = (
    "± and a range in brackets give the 95% confidence interval of a mean. "
    "Better and worse mean that the 95% interval of the difference excludes 0."
)


@dataclass
class Finding:
    subject: str
    clauses: list[tuple[int, str]]  # a key of RELATIONS, and the baselines that it holds for
    caveat: str = ""

    @property
    def parts(self) -> list[tuple[int | None, str]]:
        """The sentence in pieces. Those that are a relation come with its key, for colouring."""
        parts: list[tuple[int | None, str]] = [(None, f"{self.subject} is ")]
        for index, (sign, baselines) in enumerate(self.clauses, 1):
            joint = {0: ".", 1: ", and "}.get(len(self.clauses) - index, ", ")
            parts += [(sign, RELATIONS[sign]), (None, f" {baselines}{joint}")]
        return parts

    def __str__(self) -> str:
        return f"{''.join(text for _, text in self.parts)} {self.caveat}".rstrip()


def verdict(results: Sequence[Result]) -> list[Finding]:
    return [judge(result) for result in results if result.metric.subject and result.baselines]


def relation(result: Result, baseline: Estimate) -> int:
    """Return the key of the relation between a score and a baseline."""
    return sign_of_difference(result.estimate, baseline) * (1 if result.metric.higher_is_better else -1)


def judge(result: Result) -> Finding:
    by_relation: dict[int, list[str]] = {sign: [] for sign in RELATIONS}
    for name, baseline in result.baselines.items():
        by_relation[relation(result, baseline)].append(f"{name} ({result.show(baseline.value)})")
    unit = "" if result.metric.unit == "%" else result.metric.unit
    sample = f"over {result.sample}" if result.sample and "block" not in result.sample else ""
    figure = " ".join(filter(None, [result.show(result.estimate.value), result.interval(), unit, sample]))
    clauses = [(sign, _listed(names)) for sign, names in by_relation.items() if names]
    return Finding(f"{result.metric.subject}, {figure},", clauses, _caveat(result, undecided=bool(by_relation[0])))


def _caveat(result: Result, undecided: bool) -> str:
    own, notes = result.estimate, []
    if own.interval is None:
        notes.append(f"This score has no interval, so any difference above {TOLERANCE:.0%} counts.")
    elif math.isinf(own.above):
        notes.append("One sample cannot show a difference.")
    else:
        if undecided and 0 < len(own.samples) < FEW_SAMPLES:
            notes.append(f"With {result.sample}, only a large difference would show.")
        if exact := [name for name, each in result.baselines.items() if each.interval is None and name != HUMAN]:
            notes.append(f"The spread of {_listed(exact)} is not known, and counts as 0.")
    if REAL_PICTURES in result.baselines:
        notes.append("Real pictures mark about the best that a generator can reach.")
    return " ".join(notes)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
