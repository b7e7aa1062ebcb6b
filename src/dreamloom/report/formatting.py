"""Numbers, durations and tables as text, and the templates of the terminal's output, the report and the model card."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import jinja2

SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def number(value: float, digits: int = 3) -> str:
    """Format with at least `digits` significant digits, so that a small value never reads as 0. An `int` is exact."""
    if isinstance(value, int) or value == 0 or not math.isfinite(value):
        return f"{value or 0:,}".replace("-", "−")
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    if -6 <= int(exponent) < 12:
        text = f"{value:,.{max(digits - 1 - int(exponent), 0)}f}"
    else:
        text = f"{mantissa}×10{str(int(exponent)).translate(SUPERSCRIPTS)}"
    return text.replace("-", "−")


def percent(share: float, digits: int = 3) -> str:
    """Format a probability. Only 0 reads as 0%, and only 1 as 100%."""
    while 0 < share < 1 and number(100 * share, digits) == number(100.0, digits):
        digits += 1
    text = number(100 * share, digits)
    return (text.rstrip("0").rstrip(".") if "." in text and "×" not in text else text) + "%"


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02d}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def columns(text: str) -> str:
    """Align lines of tab-separated cells."""
    rows = [line.split("\t") for line in text.splitlines()]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return "".join("   ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)


# In HTML, autoescaping keeps text from a run or its data from becoming markup.
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dreamloom.report"),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {"number": number, "clock": clock, "plural": plural, "columns": columns}


def render(template: str, values: Mapping[str, Any]) -> str:
    return TEMPLATES.get_template(template).render(values).strip()
