"""Splitting problems into a training set and a held-out set that do not overlap."""

import logging
from collections.abc import Callable, Sequence

from dreamloom.config.schema import DatasetConfig
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import derive_seed
from dreamloom.language.tasks.base import Problem, Split
from dreamloom.language.tasks.rows import Row, RowReader

logger = logging.getLogger(__name__)

HELDOUT_NAMES = ("test", "validation", "valid", "val", "dev", "eval")
Problems = dict[Split, list[Problem]]


def read_problems(
    dataset: DatasetConfig, heldout: str | None, parse: Callable[[Row], Problem], reader: RowReader
) -> Problems:
    """Read both splits. `heldout` names a split or a file; the default is in `HELDOUT_NAMES`, or else `hold_out`."""
    if not dataset.data_dir:
        raise UserError("dataset.data_dir is not set. Give the problems, such as dataset.data_dir=problems.jsonl.")
    if len(dataset.subsets or ()) > 1:
        raise UserError("A text task takes one of dataset.subsets, such as dataset.subsets=[main].")
    splits = reader.find_splits(dataset.data_dir, next(iter(dataset.subsets or ()), None))
    split = next(iter(splits)) if len(splits) == 1 and dataset.split == DatasetConfig.split else dataset.split
    if split not in splits:
        names = ", ".join(splits) or "none"
        raise UserError(f"{dataset.data_dir} has no split '{split}'. Its splits are: {names}. Set dataset.split.")
    rows, heldout_rows = splits[split](), []
    heldout = heldout or next((name for name in HELDOUT_NAMES if name in splits and name != split), None)
    if heldout is not None:
        readers = [splits[heldout]] if heldout in splits else reader.find_splits(heldout).values()
        heldout_rows = [row for read in readers for row in read()]
    problems: Problems = {"training": list(map(parse, rows)), "heldout": list(map(parse, heldout_rows))}
    reader.finish(rows + heldout_rows, "problems")
    return hold_out(problems["training"], dataset) if heldout is None else problems


def hold_out(problems: Sequence[Problem], dataset: DatasetConfig) -> Problems:
    """Split by a hash of the prompt, so duplicates share a split and a problem keeps its split as the set grows."""
    split: Problems = {"training": [], "heldout": []}
    for problem in problems:
        held = derive_seed(dataset.seed, "heldout", _prompt_key(problem)) < dataset.heldout * 2**30
        split["heldout" if held else "training"].append(problem)
    return split


def separate(training: Sequence[Problem], heldout: Sequence[Problem], drop_overlap: bool) -> Problems:
    """Return both splits, checked for overlap and shuffled independently of the files' order."""
    by_prompt = {_prompt_key(problem): problem for problem in heldout}
    if shared := [problem for problem in training if _prompt_key(problem) in by_prompt]:
        sources = " and ".join(filter(None, (shared[0].source, by_prompt[_prompt_key(shared[0])].source)))
        example = f"{shared[0].prompt[:60]!r}" + (f" ({sources})" if sources else "")
        message = f"{len(shared):,} training problem(s) overlap with the held-out ones, such as {example}"
        if not drop_overlap:
            raise UserError(f"{message}. Remove them, or set task.drop_overlap=true to leave them out of training.")
        logger.warning("%s. They are left out of training.", message)
        training = [problem for problem in training if _prompt_key(problem) not in by_prompt]
    if not (training and heldout):
        counts = f"{len(training)} problem(s) to train on and {len(heldout)} held out"
        raise UserError(f"The task has {counts}, and needs some of each. Give more, or change dataset.heldout.")
    return {"training": sorted(training, key=_shuffle_key), "heldout": sorted(heldout, key=_shuffle_key)}


def _shuffle_key(problem: Problem) -> int:
    return derive_seed(0, "order", problem.prompt)


def _prompt_key(problem: Problem) -> str:
    return " ".join(problem.prompt.casefold().split())
