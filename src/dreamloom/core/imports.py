"""Importing the modules that a config names."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from dreamloom.core.errors import UserError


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
