"""Finding the answer in a reply, whatever its format. The rules cover English only."""

import re
import string
import unicodedata
from collections.abc import Sequence
from fractions import Fraction

_MARKER = re.compile(r"####|\\boxed\s*\{|<answer>|\banswer\**\s*(?:is\b|[:=])")
_BULLET = re.compile(r"^[ \t]*(?:\d+[.)]|[-*•])[ \t]+", re.MULTILINE)
_WORD = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)+|\w+(?:(?:-|'(?!s\b))\w+)*)|'s\b|\n|[^\w\s]")
_IGNORED = frozenset("\"'`*[](){}$")
_SEPARATORS = frozenset(",;\n")
_STOPS = frozenset(".!:")
_LEAD_INS = frozenset(("is", "are", "was", "were", "be", "'s", "=", "get", "gives", "becomes", "called", "answer"))
_LEAD_INS |= {"a", "an", "the", "his", "her", "their", "its", "in", "at", "of", "by"}
_FOLLOWERS = frozenset(("is", "are", "was", "were", "of", "to", "because", "since", "as", "which", "<"))
_NEGATIONS = frozenset(("not", "never", "nor", "or", "isn't", "aren't", "wasn't", "weren't"))

_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+|e[-+]?\d{1,3}\b)?"
)
_SPELLED = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty",
)
MAX_NUMBER_LENGTH = 1000  # Python refuses to read some longer ones.


def exact(reply: str, answer: str) -> float:
    """Return 1 if the reply has the answer's words in order, as a whole statement or the end of one, or else 0.

    Case, quotes, brackets, bullets and list separators are ignored. A longer name or list, a negation, a question
    and one of several alternatives score 0.
    """
    wanted = _words(_normalise(answer))
    while wanted[1:] and wanted[-1] in _STOPS:
        wanted.pop()
    wanted = [word for word in wanted if word not in _SEPARATORS]
    if not wanted:
        return float(reply.strip() == answer.strip())
    is_list = len(re.findall(r"[,;\n]", answer.strip())) > 0
    for words in map(_words, _list_variants(_after_marker(_normalise(reply)))):
        positions = [index for index, word in enumerate(words) if word not in _SEPARATORS]
        for first, last in zip(positions, positions[len(wanted) - 1 :], strict=False):
            found = [word for word in words[first : last + 1] if word not in _SEPARATORS]
            if found == wanted and _stands_alone(words[:first][::-1], words[last + 1 :], is_list):
                return 1.0
    return 0.0


def numeric(reply: str, answer: str) -> float:
    """Return 1 if the number after a marker such as "the answer is", or else the last one, has the answer's value."""
    text = _normalise(reply)
    marked, wanted = _after_marker(text), as_number(answer)
    numbers = _numbers(marked.lstrip(" :*\n").partition("\n")[0] if marked != text else "")
    if numbers:  # "The answer is 6 * 7 = 42" ends in its result, and "42 apples in 3 boxes" begins with it.
        numbers = _numbers(marked.partition("\n")[0].rpartition("=")[2])[:1] or numbers[:1]
    found = (numbers or _numbers(text))[-1:]
    return float(wanted is not None and bool(found) and abs(found[0] - wanted) <= Fraction(1, 10**6))


def choice(reply: str, answer: str, choices: Sequence[str]) -> float:
    """Return 1 if the reply names the correct option, by letter or by text, and no other."""
    letters, text = string.ascii_uppercase[: len(choices)], unicodedata.normalize("NFKC", reply)
    marks = list(re.finditer(_MARKER.pattern, text, re.IGNORECASE))
    text = text[marks[-1].end() :] if marks else text
    alone = re.fullmatch(rf"\W*([{letters}])\W*", text, re.IGNORECASE)
    # A capital A before a word that could not follow a letter is the article, and I is the pronoun.
    named = re.findall(rf"(?<![\w'-])(?![AI] (?!is\b|or\b|and\b|because\b)\w)([{letters}])(?![\w']|-\w)", text)
    chosen = {alone[1].upper()} if alone else set(named)
    return float(
        (chosen or {key for key, option in zip(letters, choices, strict=True) if exact(text, option)}) == {answer}
    )


def as_number(text: str) -> Fraction | None:
    text = _normalise(text).strip().removeprefix("$").removesuffix("%")
    return next(iter(_numbers(text)), None) if _NUMBER.fullmatch(text) else None


def _normalise(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(str.maketrans("−‘’“”\r", "-''\"\"\n"))


def _after_marker(text: str) -> str:
    """Return the text after the last marker of a final answer, or all the text if there is none."""
    marks = [mark for mark in _MARKER.finditer(text) if re.search(r"\w", text[mark.end() :])]
    return text[marks[-1].end() :] if marks else text


def _list_variants(text: str) -> set[str]:
    """Return the text itself, and with its bullets, arrows or closing "and" replaced by commas."""
    with_commas = re.sub(r",? and (?=[^,\n]*$)|\s*(?:->|→)\s*", ", ", text, flags=re.MULTILINE)
    return {text, with_commas, re.sub(r"\n+\0", ", ", _BULLET.sub("\0", text)).replace("\0", "")}


def _words(text: str) -> list[str]:
    return [word for word in _WORD.findall(text) if word not in _IGNORED]


def _stands_alone(before: list[str], after: list[str], is_list: bool) -> bool:
    """Return whether the words around a match leave it as the answer. `before` is in reverse order."""
    previous, following = [*before, ".", ".", "."][:3], [*after, ".", ".", "."][:4]
    sentence_end = next((word for word in after if word in (".", "!", "?", "\n")), ".")
    if sentence_end == "?" or _NEGATIONS.intersection(previous[: 1 + (previous[0] in _LEAD_INS)]):
        return False
    if "," in (previous[0], following[0]):
        # In "a, b, c" each word is one of several. In "Yes, it is" and "So, Paris" it is not.
        one_of_many = "or" in following[:3] or [*previous[:3:2], *following[:3:2]].count(",") > 1
        if one_of_many or (is_list and (previous[0] == "," or following[1] not in _FOLLOWERS)):
            return False
    bounds = _STOPS | _SEPARATORS
    return previous[0] in bounds | _LEAD_INS | {"?"} and following[0] in bounds | _FOLLOWERS


def _numbers(text: str) -> list[Fraction]:
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).replace("{,}", ",")
    found = []
    for match in _NUMBER.findall(text):
        top, _, bottom = re.sub("[,$]", "", match).partition("/")
        if len(match) <= MAX_NUMBER_LENGTH and int(bottom or 1):
            found.append(Fraction(top) / int(bottom or 1))
    return found or [Fraction(_SPELLED.index(word)) for word in re.findall(r"[\w-]+", text) if word in _SPELLED]
