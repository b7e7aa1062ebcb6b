"""The errors that reach users as one message, without a traceback, and the imports that raise them."""

import difflib
import errno
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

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


def import_extra(name: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        reason = str(error).rstrip(".")
        raise UserError(
            f"{purpose} needs '{name}', which does not import: {reason}. In your clone of dreamloom, run: "
            f"pip install '.[{extra}]'. Without a clone: pip install 'dreamloom[{extra}] @ git+URL'"
        ) from None


def import_user_module(name: str, key: str) -> ModuleType:
    """Import a module that a config names. As with `python -m`, it may lie in the current folder."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise UserError(
            f"{key} names the module '{name}', which does not import: {error}. "
            "Install it, or run from the folder that holds it."
        ) from error


def import_function(path: str, key: str, builtin: Sequence[str] = ()) -> Callable[..., Any]:
    """Import the function that a config names as `module:function`. `builtin` are the key's other valid values."""
    module_name, _, name = path.replace(":", ".").rpartition(".")
    if not module_name:
        forms = " or ".join([*builtin, "a function's path such as my_module:my_function"])
        raise UserError(f"{key} must be {forms}, but is '{path}'.{suggest(path, builtin)}")
    module = import_user_module(module_name, key)
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"{key}: '{module_name}' has no function '{name}'.{suggest(name, dir(module))}")
    return function
