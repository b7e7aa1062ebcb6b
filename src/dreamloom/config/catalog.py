"""The packaged recipes. This module does not import torch, so listing them is quick."""

from pathlib import Path

from dreamloom.core.errors import UserError, suggest

FOLDER = Path(__file__).parent / "yaml"
IMAGE_RECIPES = ("rae", "generate")
LANGUAGE_RECIPES = ("memory",)
RECORDING_RECIPES = ("video", "video-transformer", "navigation", "clone")


def recipes() -> dict[str, str]:
    """Return each recipe's summary, the first line of its file, by name."""
    paths = sorted(FOLDER.glob("*.yaml"), key=lambda path: path.stem)
    return {path.stem: path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ") for path in paths}


def recipe_path(name: str, smoke: bool = False) -> Path:
    if name not in recipes():
        advice = suggest(name, recipes()) or f" The recipes are: {', '.join(recipes())}."
        raise UserError(f"There is no recipe '{name}'.{advice}")
    return FOLDER / ("smoke" if smoke else "") / f"{name}.yaml"
