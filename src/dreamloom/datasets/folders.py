"""Walking the folders of a data set, of pictures or of recordings."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from dreamloom.core.errors import UserError

MAX_FOLDER_DEPTH = 16
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def natural_order(name: str) -> str:
    """Return a sort key that puts 2 before 10. It is a single string, since a folder may have millions of names."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()) + "\0" + name


def is_heldout(name: str) -> bool:
    """Return whether a folder or a split with this name holds validation or test data."""
    return SPLITS.get(name.lower(), "train") != "train"


def split_in(name: str) -> str:
    """Return the split in a path such as `validation/data-0.arrow` or `data/train-00000.parquet`, or else `train`."""
    return next((SPLITS[word] for word in reversed(re.findall(r"[a-z]+", name.lower())) if word in SPLITS), "train")


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield each folder with the names of its files and subfolders. Clear the latter to skip them.

    Hidden files, such as .DS_Store, are left out, and so are runs, whose pictures and videos are outputs. Links are
    followed unless they form a cycle.
    """
    for name, folders, files in os.walk(root, onerror=_refuse, followlinks=True):
        here = Path(name)
        if len(here.relative_to(root).parts) > MAX_FOLDER_DEPTH:
            raise UserError(f"{here} lies more than {MAX_FOLDER_DEPTH} folders deep in the data set. Move it up.")
        ancestors = {parent.resolve() for parent in (here, *here.parents)}
        folders[:] = [each for each in _visible(folders) if (here / each).resolve() not in ancestors]
        if here != root and "config.yaml" in files and "checkpoints" in folders:
            folders.clear()
        else:
            yield here, _visible(files), folders


def _visible(names: Iterable[str]) -> list[str]:
    return sorted((name for name in names if not name.startswith((".", "__MACOSX", "lost+found"))), key=natural_order)


def _refuse(error: OSError) -> None:
    raise UserError(f"{error.filename} cannot be listed: {error.strerror}. Make it readable, or move it away.")
