"""The errors that reach users as one message, without a traceback."""

import difflib
import errno
from collections.abc import Iterable

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MAX_CHARACTERS = 300


class UserError(Exception):
    """A mistake in a config, a path or an environment. The message names the cause and the fix."""


class NonFiniteError(UserError):
    """A NaN or an infinity. The message names its source."""


def one_line(error: BaseException) -> str:
    """Return the error's type and message on one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".:")[:MAX_CHARACTERS]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean …?' with the nearest choice, or an empty string if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def check_version(found: object, known: int, what: str) -> None:
    """Refuse stored data of a newer or an invalid format version."""
    if type(found) is not int or found < 1:
        raise UserError(f"{what} is damaged: its format version is {found!r}. Restore it from a copy.")
    if found > known:
        raise UserError(
            f"{what} has format version {found}, and this dreamloom reads up to version {known}. Upgrade dreamloom."
        )
