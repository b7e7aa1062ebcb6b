"""Writing a surveyed data set into an episode store. The source is never changed."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.data.poses import POSE
from dreamloom.data.recorder import CHUNK_ROWS
from dreamloom.data.store import End, EpisodeStore, observation_name
from dreamloom.datasets.files import Unreadable
from dreamloom.datasets.recordings.survey import DatasetScan, Found

REPORT = "import.json"
CHUNK_BYTES = 2**23


def read_report(store: Path) -> dict[str, Any] | None:
    """Return the store's import report, or None if it was not imported."""
    try:
        return dict(json.loads((store / REPORT).read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        raise UserError(f"{store / REPORT} is damaged. Restore it from a copy, or import again.") from None


def import_episodes(survey: DatasetScan, out: Path, tick: Callable[[int, int], None]) -> EpisodeStore:
    """Write the episodes, resuming after the last complete one. Calls `tick(frames done, total)` after each chunk."""
    report = read_report(out)
    if (report and report.get("listing") != survey.fingerprint) or (not report and (out / "store.json").exists()):
        raise UserError(f"{out} holds other episodes than {survey.path}, or used other settings. Use a new --out.")

    def write_report(finished: bool) -> None:
        header = {"format": survey.format, "listing": survey.fingerprint, "finished": finished}
        problems = {"skipped": survey.skipped, "warnings": list(survey.warnings), "account": survey.account.to_json()}
        write_text(out / REPORT, json.dumps(header | problems))

    write_report(finished=False)
    store = EpisodeStore.create(out, survey.spec, verify_from=0)
    store.repair()
    if len(store) and store.end(len(store) - 1) is None:
        store.drop_last()
    written = {store.metadata(number)["name"] for number in range(len(store))}
    total = sum(found.frames for found in survey.episodes)
    for found in survey.episodes:
        if found.metadata["name"] not in written:
            before = len(store)
            try:
                _write_episode(survey, found, store, lambda: tick(store.rows, total))
            except Unreadable as error:
                if len(store) > before:
                    store.drop_last()
                survey.skip(found.entry, found.metadata["name"], error, found.strict)
    if not len(store):
        raise survey.nothing_readable(survey.path)
    store.sync()
    write_report(finished=True)
    return store


def _write_episode(survey: DatasetScan, found: Found, store: EpisodeStore, tick: Callable[[], None]) -> None:
    recording, fields, codec = found.entry.open(), survey.spec.observations, survey.spaces.action
    steps, frames = recording.steps, recording.frames
    if frames != found.frames:
        raise Unreadable(found.entry.path, "it changed during the import")
    actions = codec.encode(survey.joined_actions(recording).reshape(frames - 1, *codec.shape))
    if codec.field.classes and not ((actions >= 0) & (actions < codec.field.classes)).all():
        raise Unreadable(found.entry.path, f"an action lies outside {survey.spaces.action_space}")
    rewards = np.zeros(frames - 1) if steps.rewards is None else steps.rewards
    arrays = {"action": np.pad(actions, ((1, 0), (0, 0))), "reward": np.pad(rewards, (1, 0)).astype(np.float32)}
    for name, values in steps.vectors.items():
        arrays[observation_name(name)] = values.astype(np.int64 if fields[name].classes else np.float32)
    if steps.poses is not None:
        arrays[POSE] = steps.poses
    sizes = {name: (found.shapes[name][0], found.shapes[name][1]) for name in recording.cameras}
    pictures = {observation_name(name): camera.frames(sizes[name]) for name, camera in recording.cameras.items()}
    rows = min(max(CHUNK_BYTES // sum(map(math.prod, found.shapes.values())), 1), CHUNK_ROWS)
    episode = None
    end: End = "terminated" if steps.terminated else "truncated"
    with ThreadPoolExecutor(max(len(pictures), 1)) as cameras:

        def next_chunk() -> dict[str, Future[np.ndarray]]:
            return {name: cameras.submit(_take, each, rows) for name, each in pictures.items()}

        pending = next_chunk()
        for start in range(0, frames, rows):
            chunk, last = {name: each.result() for name, each in pending.items()}, start + rows >= frames
            pending = {} if last else next_chunk()  # Decode the next chunk while this one is written.
            chunk |= {name: values[start : start + rows] for name, values in arrays.items()}
            episode = store.append(chunk, episode, end if last else None, "import", None if start else found.metadata)
            tick()


def _take(frames: Iterator[np.ndarray], count: int) -> np.ndarray:
    return np.stack(list(itertools.islice(frames, count)))
