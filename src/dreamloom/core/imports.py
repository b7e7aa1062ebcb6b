"""Importing the modules that a config names, and optional ones."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from dreamloom.core.errors import UserError


def import_extra(name: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f"{purpose} needs '{name}', which does not import: {error}. "
            f"In a clone of dreamloom, run: pip install '.[{extra}]'"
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
