"""Finding the answer in a reply, whatever its format. The words that these rules know are English."""

import re
import string
import unicodedata
from collections.abc import Sequence
from fractions import Fraction

_MARK = re.compile(r"####|\\boxed\s*\{|<answer>|\banswer\**\s*(?:is\b|[:=])")
_BULLET = re.compile(r"^[ \t]*(?:\d+[.)]|[-*•])[ \t]+", re.MULTILINE)
_WORD = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)+|\w+(?:(?:-|'(?!s\b))\w+)*)|'s\b|\n|[^\w\s]")
_DRESSING = frozenset("\"'`*[](){}$")
_SEPARATORS = frozenset(",;\n")
_STOPS = frozenset(".!:")
_LEAD_INS = frozenset(("is", "are", "was", "were", "be", "'s", "=", "get", "gives", "becomes", "called", "answer"))
_LEAD_INS |= {"a", "an", "the", "his", "her", "their", "its", "in", "at", "of", "by"}
_FOLLOWERS = frozenset(("is", "are", "was", "were", "of", "to", "because", "since", "as", "which", "<"))
_DENIALS = frozenset(("not", "never", "nor", "or", "isn't", "aren't", "wasn't", "weren't"))

_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+|e[-+]?\d{1,3}\b)?"
)
_SPELLED = re.findall(
    r"\w+",
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty",
)
LONGEST_NUMBER = 1000  # Python refuses to read some longer ones.


def exact(reply: str, answer: str) -> float:
    """The answer's words in their order, as a statement of their own or the end of one.

    Case, quotes, brackets, bullets and the separators of a list do not count. A longer name or list, a denial, a
    question and one of several alternatives do not pass.
    """
    wanted = _words(_plain(answer))
    while wanted[1:] and wanted[-1] in _STOPS:
        wanted.pop()
    wanted = [word for word in wanted if word not in _SEPARATORS]
    if not wanted:
        return float(reply.strip() == answer.strip())
    listed = len(re.findall(r"[,;\n]", answer.strip())) > 0
    for words in map(_words, _readings(_marked(_plain(reply)))):
        places = [index for index, word in enumerate(words) if word not in _SEPARATORS]
        for first, last in zip(places, places[len(wanted) - 1 :], strict=False):
            found = [word for word in words[first : last + 1] if word not in _SEPARATORS]
            if found == wanted and _stands_alone(words[:first][::-1], words[last + 1 :], listed):
                return 1.0
    return 0.0


def numeric(reply: str, answer: str) -> float:
    """The number after a mark such as "the answer is", or else the last one. Its value counts, not its spelling."""
    text = _plain(reply)
    marked, wanted = _marked(text), as_number(answer)
    numbers = _numbers(marked.lstrip(" :*\n").partition("\n")[0] if marked != text else "")
    if numbers:  # "The answer is 6 * 7 = 42" ends in its result, and "42 apples in 3 boxes" begins with it.
        numbers = _numbers(marked.partition("\n")[0].rpartition("=")[2])[:1] or numbers[:1]
    found = (numbers or _numbers(text))[-1:]
    return float(wanted is not None and bool(found) and abs(found[0] - wanted) <= Fraction(1, 10**6))


def choice(reply: str, answer: str, choices: Sequence[str]) -> float:
    """The letter of the right option or its text, and no other option."""
    letters, text = string.ascii_uppercase[: len(choices)], unicodedata.normalize("NFKC", reply)
    marks = list(re.finditer(_MARK.pattern, text, re.IGNORECASE))
    text = text[marks[-1].end() :] if marks else text
    alone = re.fullmatch(rf"\W*([{letters}])\W*", text, re.IGNORECASE)
    # A capital A before a word that could not follow a letter is the article, and I is the pronoun.
    named = re.findall(rf"(?<![\w'-])(?![AI] (?!is\b|or\b|and\b|because\b)\w)([{letters}])(?![\w']|-\w)", text)
    chosen = {alone[1].upper()} if alone else set(named)
    return float(
        (chosen or {key for key, option in zip(letters, choices, strict=True) if exact(text, option)}) == {answer}
    )


def as_number(text: str) -> Fraction | None:
    text = _plain(text).strip().removeprefix("$").removesuffix("%")
    return next(iter(_numbers(text)), None) if _NUMBER.fullmatch(text) else None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().translate(str.maketrans("−‘’“”\r", "-''\"\"\n"))


def _marked(text: str) -> str:
    """What follows the last mark of a final answer, if anything does."""
    marks = [mark for mark in _MARK.finditer(text) if re.search(r"\w", text[mark.end() :])]
    return text[marks[-1].end() :] if marks else text


def _readings(text: str) -> set[str]:
    """As it stands, and as a list with bullets, arrows or a closing "and"."""
    listed = re.sub(r",? and (?=[^,\n]*$)|\s*(?:->|→)\s*", ", ", text, flags=re.MULTILINE)
    return {text, listed, re.sub(r"\n+\0", ", ", _BULLET.sub("\0", text)).replace("\0", "")}


def _words(text: str) -> list[str]:
    return [word for word in _WORD.findall(text) if word not in _DRESSING]


def _stands_alone(before: list[str], after: list[str], listed: bool) -> bool:
    """`before` runs backwards from the answer."""
    previous, following = [*before, ".", ".", "."][:3], [*after, ".", ".", "."][:4]
    sentence_end = next((word for word in after if word in (".", "!", "?", "\n")), ".")
    if sentence_end == "?" or _DENIALS.intersection(previous[: 1 + (previous[0] in _LEAD_INS)]):
        return False
    if "," in (previous[0], following[0]):
        # In "a, b, c" each word is one of several. In "Yes, it is" and "So, Paris" it is not.
        one_of_many = "or" in following[:3] or [*previous[:3:2], *following[:3:2]].count(",") > 1
        if one_of_many or (listed and (previous[0] == "," or following[1] not in _FOLLOWERS)):
            return False
    bounds = _STOPS | _SEPARATORS
    return previous[0] in bounds | _LEAD_INS | {"?"} and following[0] in bounds | _FOLLOWERS


def _numbers(text: str) -> list[Fraction]:
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text).replace("{,}", ",")
    found = []
    for match in _NUMBER.findall(text):
        top, _, bottom = re.sub("[,$]", "", match).partition("/")
        if len(match) <= LONGEST_NUMBER and int(bottom or 1):
            found.append(Fraction(top) / int(bottom or 1))
    return found or [Fraction(_SPELLED.index(word)) for word in re.findall(r"[\w-]+", text) if word in _SPELLED]
