"""Writing a scanned data set into an episode store, and opening such a store. The source is never changed."""

import copy
import dataclasses
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.data.store import POSE, End, EpisodeStore, is_store, observation_name
from dreamloom.datasets.files import Unreadable
from dreamloom.datasets.recordings.scan import DatasetScan, EpisodeSummary, ScannedEpisode, fitted, observation_space
from dreamloom.datasets.recordings.sidecars import resized_intrinsics
from dreamloom.envs import layout
from dreamloom.envs.spaces import Spaces

REPORT = "import.json"
CHUNK_BYTES, CHUNK_ROWS = 2**23, 64  # the most in one chunk
EDITED = "episodes were edited, or are read with other settings"


class ImportedStore(EpisodeStore):
    """A store as a data set. Its spec, metadata and pieces have the frames shrunk as an import at `image_size` would.

    The `heldout` store of a run comes with it.
    """

    format = "dreamloom"

    def __init__(self, path: Path, verify_from: int | None, image_size: int = 0, heldout: Path | None = None) -> None:
        super().__init__(path, verify_from)
        self.heldout = ImportedStore(heldout, verify_from, image_size) if heldout and is_store(heldout) else None
        self.parts = [self, self.heldout] if self.heldout else [self]
        self._sizes: list[dict[str, tuple[int, ...]]] = [{} for _ in range(len(self))]  # of the cameras to shrink
        for number in range(len(self) if image_size else 0):
            shapes = super().field_shapes(number)
            for key, original in super().metadata(number).get("source_sizes", {}).items():
                if max(size := fitted(original, image_size)) < max(shapes[key][:2]):
                    self._sizes[number][key] = (*size, shapes[key][2])
        self.is_shrunk = any(any(part._sizes) for part in self.parts)
        if self.is_shrunk:
            every = (each.shapes for each in self.summaries)
            small = Spaces(observation_space(every), layout.rebuild(self.spec.spaces["action"])).spec
            described = self.spec.spaces | {"observation": small.spaces["observation"]}
            self.spec = dataclasses.replace(self.spec, observations=small.observations, spaces=described)

    @property
    def fingerprint(self) -> str:
        return " ".join(str(part.digest(part.chunks)) for part in self.parts)

    @property
    def summaries(self) -> list[EpisodeSummary]:
        return [
            EpisodeSummary(part.length(number) + 1, part.field_shapes(number), part.metadata(number) | mark)
            for part, mark in zip(self.parts, ({}, {"heldout": True}), strict=False)
            for number in range(len(part))
        ]

    def field_shapes(self, number: int) -> dict[str, tuple[int, ...]]:
        return super().field_shapes(number) | self._sizes[number]

    def metadata(self, number: int) -> dict[str, Any]:
        metadata, shapes = copy.deepcopy(super().metadata(number)), super().field_shapes(number)
        for key, shape in self._sizes[number].items():
            if camera := metadata["calibration"].get(key):
                camera["intrinsics"] = resized_intrinsics(np.array(camera["intrinsics"]), shapes[key], shape)
        return metadata

    def pieces(self, number: int) -> Iterator[tuple[dict[str, np.ndarray], End | None]]:
        import torch

        for arrays, end in super().pieces(number):
            for key, (height, width, _) in self._sizes[number].items():
                frames = torch.from_numpy(arrays[observation_name(key)]).movedim(3, 1).float()
                frames = torch.nn.functional.interpolate(frames, (height, width), mode="area")
                arrays[observation_name(key)] = frames.round().byte().movedim(1, 3).numpy()
            yield arrays, end


def describe_change(store: ImportedStore, source: ImportedStore | DatasetScan, skipped: Container[str]) -> str:
    """Name the episodes that were added to the source, removed or changed in length since `store` was made."""
    old, new = Counter[str](), Counter[str]()
    for lengths, dataset in ((old, store), (new, source)):
        for each in (each for each in dataset.summaries if each.frames > 1):
            lengths[each.metadata.get("name", "the recorded steps")] += each.frames
    changes = {
        "added": [name for name in new if name not in old and name not in skipped],
        "removed": [name for name in old if name not in new],
        "of another length": [name for name in old if new.get(name, old[name]) != old[name]],
    }
    return "; ".join(f"{len(names):,} episode(s) {how}, such as {names[0]}" for how, names in changes.items() if names)


def read_report(store: Path) -> dict[str, Any]:
    """Return the store's import report, or {} if it was not imported."""
    try:
        return dict(json.loads((store / REPORT).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise UserError(f"{store / REPORT} is damaged. Restore it from a copy, or import again.") from None


def import_episodes(scan: DatasetScan, out: Path, tick: Callable[[int, int], None]) -> EpisodeStore:
    """Write the episodes, resuming after the last complete one. Calls `tick(frames done, total)` after each chunk."""
    report = read_report(out)
    if is_store(out) and report.get("listing") != scan.fingerprint:
        change = report.get("finished") and describe_change(ImportedStore(out, None), scan, report["skipped"])
        raise UserError(f"{out} holds other episodes than {scan.path}: {change or EDITED}. Use a new --out.")

    def write_report(finished: bool) -> None:
        header = {"format": scan.format, "listing": scan.fingerprint, "finished": finished}
        problems = {"skipped": scan.skipped, "warnings": list(scan.warnings), "account": scan.account.to_json()}
        write_text(out / REPORT, json.dumps(header | problems))

    write_report(finished=False)
    store = EpisodeStore.create(out, scan.spec, verify_from=0)
    store.repair()
    if len(store) and store.end(len(store) - 1) is None:
        store.drop_last()
    written = {store.metadata(number)["name"] for number in range(len(store))}
    total = sum(scanned.frames for scanned in scan.summaries)
    for scanned in scan.summaries:
        if scanned.metadata["name"] not in written:
            before = len(store)
            try:
                _write_episode(scan, scanned, store, lambda: tick(store.rows, total))
            except Unreadable as error:
                if len(store) > before:
                    store.drop_last()
                scan.skip(scanned.metadata["name"], error, scanned.strict)
    if not len(store):
        raise scan.nothing_readable(scan.path)
    store.sync()
    write_report(finished=True)
    return store


def _write_episode(scan: DatasetScan, scanned: ScannedEpisode, store: EpisodeStore, tick: Callable[[], None]) -> None:
    recording, fields, codec = scanned.open(), scan.spec.observations, scan.spaces.action
    frames, episode_name = recording.frames, scanned.metadata["name"]
    if frames != scanned.frames:
        raise Unreadable(episode_name, "it changed during the import")
    actions = codec.encode(scan.actions(recording).reshape(frames - 1, *codec.shape))
    if codec.field.classes and not ((actions >= 0) & (actions < codec.field.classes)).all():
        raise Unreadable(episode_name, f"an action lies outside {scan.spaces.action_space}")
    rewards = np.zeros(frames - 1) if recording.rewards is None else recording.rewards
    arrays = {"action": np.pad(actions, ((1, 0), (0, 0))), "reward": np.pad(rewards, (1, 0)).astype(np.float32)}
    for name, values in scan.vectors(recording).items():
        arrays[observation_name(name)] = values.astype(np.int64 if fields[name].classes else np.float32)
    if recording.poses is not None:
        arrays[POSE] = recording.poses
    sizes = {name: (scanned.shapes[name][0], scanned.shapes[name][1]) for name in recording.cameras}
    pictures = {observation_name(name): camera.frames(sizes[name]) for name, camera in recording.cameras.items()}
    rows = min(max(CHUNK_BYTES // sum(map(math.prod, scanned.shapes.values())), 1), CHUNK_ROWS)
    episode = None
    end: End = "terminated" if scanned.terminated else "truncated"
    with ThreadPoolExecutor(max(len(pictures), 1)) as pool:  # It decodes the next chunk while one is written.
        pending = [pool.submit(_take, each, rows) for each in pictures.values()]
        for start in range(0, frames, rows):
            chunk = {name: each.result() for name, each in zip(pictures, pending, strict=True)}
            last = start + rows >= frames
            pending = [] if last else [pool.submit(_take, each, rows) for each in pictures.values()]
            chunk |= {name: values[start : start + rows] for name, values in arrays.items()}
            episode = store.append(chunk, episode, end if last else None, "import", {} if start else scanned.metadata)
            tick()


def _take(frames: Iterator[np.ndarray], count: int) -> np.ndarray:
    return np.stack(list(itertools.islice(frames, count)))
