"""Walking the folders of a data set, of pictures or of recordings."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from dreamloom.core.errors import UserError

MAX_FOLDER_DEPTH = 16
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_WORD = re.compile(r"[A-Z]?[a-z]+?(?=(set|data)?(?![a-z]))|[A-Z]+(?![a-z])")  # as in `testA`, `TestSet` and `testset`


def natural_order(name: str) -> str:
    """Return a sort key that puts 2 before 10. It is a single string, since a folder may have millions of names."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()) + "\0" + name


def folder_splits(folders: Iterable[str]) -> dict[str, str | None]:
    """Return "train", "val", "test" or None for each relative POSIX folder. The innermost split on its path counts.

    A name such as `val` or `val2017` is a split. One such as `seg_test` is only beside its like, such as `seg_train`.
    """

    def candidates(folder: str) -> Iterator[tuple[str, str, bool]]:
        for part in re.finditer(r"[^/]+", folder):
            for word in _WORD.finditer(part[0]):
                if word[0].lower() in SPLITS:
                    rest = f"{part[0][: word.start()]}*{part[0][word.end() :]}"
                    yield SPLITS[word[0].lower()], folder[: part.start()] + rest, bool(re.fullmatch(r"\*\d*", rest))

    found, siblings = {folder: list(candidates(folder)) for folder in folders}, defaultdict(set)
    for split, pattern, _ in itertools.chain(*found.values()):
        siblings[pattern].add(split)
    return {
        folder: next((split for split, pattern, plain in each[::-1] if plain or len(siblings[pattern]) > 1), None)
        for folder, each in found.items()
    }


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
