"""The packaged recipes. This module does not import torch, so listing them is quick."""

from pathlib import Path

from dreamloom.core.errors import UserError, suggest

FOLDER = Path(__file__).parent / "yaml"
_FILES = dict(sorted((path.stem, path) for path in FOLDER.glob("*/*.yaml") if path.parent.name != "smoke"))


def recipes() -> dict[str, str]:
    """Return each recipe's summary, the first line of its file, by name."""
    return {name: path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ") for name, path in _FILES.items()}


def recipe_path(name: str, smoke: bool = False) -> Path:
    if name not in _FILES:
        advice = suggest(name, _FILES) or f" The recipes are: {', '.join(_FILES)}."
        raise UserError(f"There is no recipe '{name}'.{advice}")
    return FOLDER / "smoke" / f"{name}.yaml" if smoke else _FILES[name]


def product_of(recipe: str) -> str:
    """Return the package that trains a recipe: "agents", "images" or "language"."""
    return recipe_path(recipe).parent.name
