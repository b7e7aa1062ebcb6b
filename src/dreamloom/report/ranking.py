"""Ranking policies by their returns in a simulator."""

from collections.abc import Mapping
from typing import Any

from dreamloom.report.estimates import Estimate, sign_of_difference
from dreamloom.report.formatting import number


def ranked(scores: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort the results of `Run.score`, and add each one's 95% interval and the policies that it clearly beats."""
    estimates = {name: Estimate.of_samples(each["returns"]) for name, each in scores.items()}
    return [
        {"policy": name, "interval": own.interval}
        | {"better_than": [other for other, theirs in estimates.items() if sign_of_difference(own, theirs) > 0]}
        | scores[name]
        for name, own in sorted(estimates.items(), key=lambda item: -item[1].value)
    ]


def describe_ranking(result: Mapping[str, Any]) -> str:
    policies = result["policies"]
    places = {each["policy"]: place for place, each in enumerate(policies, 1)}
    rows = [["Policy", "Return", "95% interval", "Clearly above", "Model uncertainty"]]
    for each in policies:
        beaten = ", ".join(map(str, sorted(places[name] for name in each["better_than"])))
        rows.append(
            [
                f"{places[each['policy']]}. {each['policy']}",
                number(each["return_mean"]),
                " to ".join(map(number, each["interval"])),
                beaten or "none",
                number(each["uncertainty"]) if "uncertainty" in each else "no ensemble",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    note = f"Each played the same {result['episodes']} starts. The intervals leave out the simulator's own errors."
    return "\n".join([*lines, note])
