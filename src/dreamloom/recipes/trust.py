"""A config can name code. A stored one is followed only if this user trained it here, or says to trust it."""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from dreamloom.core.errors import UserError
from dreamloom.core.schema import MODEL_SECTIONS, Config
from dreamloom.recipes.models import BUILTIN

logger = logging.getLogger(__name__)


def named_code(config: Config) -> dict[str, Any]:
    """What the config would import, with the arguments that it would pass."""
    named: dict[str, Any] = {config.env.id: None} if ":" in config.env.id else {}
    for section in MODEL_SECTIONS:
        model = getattr(config, section)
        if model.target not in BUILTIN[section]:
            named[f"{section}.target={model.target}"] = model.params
    return named


def remember(config: Config) -> None:
    if marker := _marker(config):
        try:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        except OSError as error:
            logger.warning("Opening this run will need --trust-code, since %s cannot be written: %s", marker, error)


def require_trust(config: Config, run: Path, trust_code: bool) -> None:
    marker = _marker(config)
    if marker and not trust_code and not marker.exists():
        raise UserError(
            f"The run in {run} names code to import ({', '.join(named_code(config))}), and you did not train it on "
            "this machine. If you trust it, pass --trust-code (in Python, trust_code=True)."
        )


def _marker(config: Config) -> Path | None:
    """It lies outside the run, which could otherwise vouch for itself."""
    named = named_code(config)
    if not named:
        return None
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    digest = hashlib.sha256(json.dumps(named, sort_keys=True, default=str).encode()).hexdigest()
    return state / "dreamloom" / "trusted" / digest
