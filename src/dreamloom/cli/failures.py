"""Turning any exception into the one message with which a command fails."""

import traceback

from dreamloom.core.errors import MAX_CHARACTERS, NO_ROOM, UserError, one_line

TRACEBACK_VARIABLE = "DREAMLOOM_TRACEBACK"


def explain(error: Exception) -> tuple[str, int]:
    """Return the message and the exit status: 2 where the user can remove the cause, and 1 for an unexpected error."""
    if isinstance(error, UserError):
        return str(error), 2
    if isinstance(error, OSError) and error.strerror and (error.filename or error.errno in NO_ROOM):
        advice = "Free some space, or set TMPDIR" if error.errno in NO_ROOM else "Check its path and permissions"
        return f"{str(error.filename or 'A file')[:MAX_CHARACTERS]} cannot be used: {error.strerror}. {advice}.", 2
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename}, line {frame.lineno}"
    return f"{one_line(error)} (in {place}). {TRACEBACK_VARIABLE}=1 shows the traceback.", 1
