"""Choosing held-out episodes by their content, and copying a store into a run in two parts."""

import hashlib
import json
import logging
import math
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from dreamloom.core.files import PARTIAL_PREFIX, set_aside_path, write_text
from dreamloom.core.spec import Spec
from dreamloom.data.store import EpisodeStore, observation_name

logger = logging.getLogger(__name__)

MIN_HELDOUT_ROWS = 17
MIN_THRESHOLD_COUNT = 20
TRAINED = "trained.json"
ALL_ROWS = 2**31

Trained = Mapping[str, int]  # how many of an episode's first rows were trained on, by hash


class Converter(Protocol):
    spec: Spec

    def episode(self, arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> tuple[Any, Any]: ...


class Segment(NamedTuple):
    store: EpisodeStore
    episode: int
    start: int = 0
    stop: int = ALL_ROWS
    metadata: Mapping[str, Any] = {}  # is added to the episode's own


def short_hash(*parts: bytes | np.ndarray) -> str:
    content = b"".join(each if isinstance(each, bytes) else each.tobytes() for each in parts)
    return hashlib.sha256(content).hexdigest()[:16]


def trained_rows(store: EpisodeStore) -> dict[str, int]:
    """Return the hashes by which a later run recognises this store's episodes. They reveal no names or content."""
    trained: dict[str, int] = {}
    for number, rows in _episode_rows(store).items():
        metadata = store.metadata(number)
        trained = merge_trained(trained, {_prefix_hashes(store, number, rows)[-1]: len(rows)})
        if "digest" in metadata:
            trained = merge_trained(trained, {metadata["digest"]: metadata.get("rows", [0, ALL_ROWS])[1]})
    return trained


def merge_trained(trained: dict[str, int], more: Trained) -> dict[str, int]:
    """Add `more` to `trained`, and return it."""
    trained.update({key: max(rows, trained.get(key, 0)) for key, rows in more.items()})
    return trained


def copy_split(source: EpisodeStore, run: Path, share: float, trained: Trained, to: Converter | None = None) -> None:
    """Write the run's `heldout`, `trained.json` and `episodes`. The last marks a complete copy.

    Nothing in `trained`, which describes the data of the initial weights, is held out.
    """
    heldout, training = _split(source, share, trained)
    if (run / "heldout").exists():  # The source may no longer have these episodes.
        (run / "heldout").rename(set_aside_path(run, "heldout"))
    if heldout:
        copy_segments(heldout, run / f"{PARTIAL_PREFIX}heldout", to).path.rename(run / "heldout")
    elif share:
        logger.warning("Nothing can be held out: the data is too short, or the initial weights trained on all of it.")
    store = copy_segments(training, run / f"{PARTIAL_PREFIX}episodes", to)
    write_text(run / TRAINED, json.dumps(merge_trained(trained_rows(store), trained), sort_keys=True))
    store.path.rename(run / "episodes")


def copy_segments(segments: list[Segment], path: Path, to: Converter | None = None) -> EpisodeStore:
    """Write a store at the temporary `path`, with an episode for each segment."""
    shutil.rmtree(path, ignore_errors=True)
    store = EpisodeStore.create(path, to.spec if to else segments[0].store.spec, segments[0].store.origin)
    for source, number, start, stop, added in segments:
        copied, row = None, 0
        for arrays, end in source.pieces(number):
            first, row = row, row + len(arrays["action"])
            if row > start and first < stop:
                kept = {name: values[max(start - first, 0) : stop - first] for name, values in arrays.items()}
                metadata = {**source.metadata(number), **added}
                kept, metadata = to.episode(kept, metadata) if to else (kept, metadata)
                if copied is None:
                    kept["action"][0] = kept["reward"][0] = 0
                end = "truncated" if stop <= min(row, source.length(number)) else end
                copied = store.append(kept, copied, end, metadata=metadata if copied is None else None)
    store.sync()
    return store


def _split(store: EpisodeStore, share: float, trained: Trained) -> tuple[list[Segment], list[Segment]]:
    """Return the held-out and the training segments. Episodes with one identity always end up on one side.

    An identity is a hash, read as a number in [0, 1). The lowest that the weights have not trained on are held out,
    unless the data marks its own. A large set takes as many as lie below its share, so adding episodes never moves
    one. In a small set that count would scatter too widely, so it takes exactly its share.
    """
    copies: dict[str, list[int]] = defaultdict(list)
    sets: dict[tuple[int, float], dict[str, bool]] = defaultdict(dict)  # whether each identity is marked as held out
    seen: dict[str, int] = defaultdict(int)  # the number of its first rows that were trained on
    for number, rows in _episode_rows(store).items():
        metadata, hashes = store.metadata(number), _prefix_hashes(store, number, rows)
        digest = metadata.get("digest") or short_hash(hashes[-1].encode(), store.read("action", rows))
        start, mix = metadata.get("rows", [0])[0], metadata.get("mix", {})
        identity = short_hash(f"{digest} {start}".encode())
        copies[identity].append(number)
        seen[identity] = max(seen[identity], trained.get(digest, 0) - start, *(trained.get(each, 0) for each in hashes))
        marks = sets[mix.get("set", 0), mix.get("heldout", share)]
        marks[identity] = marks.get(identity) or bool(metadata.get("heldout"))
    held, decided, cuts = set[str](), set[str](), dict[str, int]()
    for (_, own_share), marks in sorted(sets.items(), key=lambda item: item[0][1]):  # The smallest share decides.
        unseen = sorted(identity for identity in marks if not seen[identity])
        if moved := sum(marked and bool(seen[identity]) for identity, marked in marks.items()):
            logger.warning("The initial weights trained on %d episode(s) that the data holds out. They train.", moved)
        if any(map(marks.get, unseen)) and not all(marks.values()):
            held.update(filter(marks.get, unseen))
        elif own_share and len(marks) > 1:
            below, count = sum(int(each, 16) < own_share * 2**64 for each in marks), round(own_share * len(marks))
            missing = (below if count >= MIN_THRESHOLD_COUNT else max(count, 1)) - len(held.intersection(marks))
            held.update([each for each in unseen if each not in decided][: max(missing, 0)])
        decided.update(marks)
    for (_, own_share), marks in sets.items():
        if held.issuperset(marks):  # Every set needs an episode to train on.
            held.remove(max(marks, key=lambda identity: (not marks[identity], identity)))
        if own_share and len(marks) == 1:  # A lone episode's end is held out.
            (identity,) = marks
            length, *others = {store.length(number) + 1 for number in copies[identity]}
            cut = max(length - max(round(own_share * length), min(MIN_HELDOUT_ROWS, length // 2)), 2, seen[identity])
            if cut <= length - 2 and not others:
                cuts[identity] = cut
    heldout, training = list[Segment](), list[Segment]()
    for number, identity in sorted((number, key) for key in copies for number in copies[key]):
        if cut := cuts.get(identity, 0):
            start, stop = store.metadata(number).get("rows", [0, ALL_ROWS])
            training.append(Segment(store, number, 0, cut, {"rows": [start, start + cut]}))
            heldout.append(Segment(store, number, cut, ALL_ROWS, {"rows": [start + cut, stop]}))
        else:
            (heldout if identity in held else training).append(Segment(store, number))
    return heldout, training


def _episode_rows(store: EpisodeStore) -> dict[int, np.ndarray]:
    """Return the row numbers of each episode that has a step."""
    episodes = store.episode_numbers()
    rows = np.split(np.argsort(episodes, kind="stable"), np.bincount(episodes).cumsum())
    return {number: each for number, each in enumerate(rows) if len(each) > 1}


def _prefix_hashes(store: EpisodeStore, number: int, rows: np.ndarray) -> list[str]:
    """Return a chain of hashes of the stored observations at steps 0, 1, 4, 9, ….

    They identify episodes that have no digest, and an episode's beginning. A vector's order does not count.
    """
    steps = rows[np.arange(math.isqrt(len(rows) - 1) + 1) ** 2]
    fields: Iterable[np.ndarray] = (store.read(observation_name(key), steps) for key in store.field_shapes(number))
    hashes = [""]
    for values in zip(*(np.sort(each) if each.ndim == 2 else each for each in fields), strict=True):
        hashes.append(short_hash(hashes[-1].encode(), *sorted(each.tobytes() for each in values)))
    return hashes[1:]
