"""Copying a store into a run, with some episodes held out."""

import shutil
from collections import defaultdict
from pathlib import Path

from dreamloom.core.files import PARTIAL_PREFIX, set_aside_path
from dreamloom.data.store import EpisodeStore

MIN_HELDOUT_ROWS = 17

Segment = tuple[int, int, int]  # episode, start row, stop row (exclusive)


def copy_split(source: EpisodeStore, train: Path, heldout: Path, share: float) -> None:
    """Copy `source` into two stores. `train` is renamed into place last, so its presence marks a complete copy."""
    for path, segments in zip((heldout, train), _split(source, share), strict=True):
        partial = path.with_name(PARTIAL_PREFIX + path.name)
        shutil.rmtree(partial, ignore_errors=True)
        if path.exists():  # The source may no longer have these episodes.
            path.rename(set_aside_path(path.parent, path.name))
        if segments:
            store = EpisodeStore.create(partial, source.spec, source.origin)
            for segment in segments:
                _copy(source, store, *segment)
            store.sync()
            partial.rename(path)


def _split(source: EpisodeStore, share: float) -> tuple[list[Segment], list[Segment]]:
    """Return the (held-out, training) segments. Each set of a mix is split on its own."""
    sets: dict[tuple[int, float], list[Segment]] = defaultdict(list)
    for number in filter(source.length, range(len(source))):
        mix = source.metadata(number).get("mix", {})
        sets[mix.get("set", 0), mix.get("heldout", share)].append((number, 0, source.length(number) + 1))
    splits = [_split_set(source, whole, own_share) for (_, own_share), whole in sets.items()]
    return [each for heldout, _ in splits for each in heldout], [each for _, train in splits for each in train]


def _split_set(source: EpisodeStore, whole: list[Segment], share: float) -> tuple[list[Segment], list[Segment]]:
    """Hold out the data's own split, or a share of the episodes, or a lone episode's end."""
    heldout = [each for each in whole if source.metadata(each[0]).get("heldout")]
    if len(heldout) in (0, len(whole)):
        count = min(max(round(share * len(whole)), 1), len(whole) - 1) if share else 0
        heldout = [whole[1 + index * (len(whole) - 1) // count] for index in range(count)]  # never the first
    number, _, rows = whole[0]
    if share and len(whole) == 1 and rows >= 4:
        cut = max(rows - max(round(share * rows), min(MIN_HELDOUT_ROWS, rows // 2)), 2)
        return [(number, cut, rows)], [(number, 0, cut)]
    return heldout, sorted(set(whole) - set(heldout))


def _copy(source: EpisodeStore, store: EpisodeStore, number: int, start: int, stop: int) -> None:
    copied, row = None, 0
    for arrays, end in source.pieces(number):
        first, row = row, row + len(arrays["action"])
        if row > start and first < stop:
            kept = {name: values[max(start - first, 0) : stop - first] for name, values in arrays.items()}
            if copied is None:
                kept["action"][0] = kept["reward"][0] = 0
            cut_short = stop <= min(row, source.length(number))
            metadata = source.metadata(number) if copied is None else None
            copied = store.append(kept, copied, "truncated" if cut_short else end, metadata=metadata)
