"""Importing code that a stored config names only if this user trained it here, or passes `--trust-code`."""

import itertools
import json
import logging
from pathlib import Path
from typing import Any

from dreamloom.config.registry import builtin
from dreamloom.config.schema import MODEL_SECTIONS, Config
from dreamloom.core.errors import UserError
from dreamloom.core.files import record_path

logger = logging.getLogger(__name__)


def _named_code(config: Config) -> dict[str, Any]:
    """Return the code that the config would import, with the arguments that it would pass."""
    env = config.env
    # Gymnasium's adapters for the old gym take an id of their own, which may name a module, among their kwargs.
    named: dict[str, Any] = {f"env.id={env.id}": env.kwargs} if ":" in env.id or env.id.startswith("GymV2") else {}
    for section in MODEL_SECTIONS:
        model = getattr(config, section)
        if model.target and model.target not in builtin(section):
            named[f"{section}.target={model.target}"] = model.params
    if config.agent.algorithm not in (None, *builtin("agent")):
        named[f"agent.algorithm={config.agent.algorithm}"] = None
    task = config.task
    if task.target and task.target not in builtin("task"):
        named[f"task.target={task.target}"] = task.params
    else:
        functions = {key: task.params.get(key) for key in ("scorer", "describe")}
        named |= {f"task.params.{key}={name}": None for key, name in functions.items() if {".", ":"} & set(str(name))}
    return named


def mark_trusted(config: Config) -> None:
    for marker in itertools.starmap(_marker, _named_code(config).items()):
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        except OSError as error:
            logger.warning("Opening this run will need --trust-code, since %s cannot be written: %s", marker, error)


def require_trust(config: Config, source: Path, trust_code: bool) -> None:
    foreign = [name for name, arguments in _named_code(config).items() if not _marker(name, arguments).exists()]
    if foreign and not trust_code:
        raise UserError(
            f"{source} names code to import ({', '.join(foreign)}), and you did not make it on this machine. "
            "If you trust it, pass --trust-code (in Python, trust_code=True)."
        )


def _marker(name: str, arguments: Any) -> Path:
    """Return the file that marks this code as trusted. It is outside the run, so a download cannot include it."""
    return record_path("trusted", json.dumps([name, arguments], sort_keys=True, default=str).encode())
