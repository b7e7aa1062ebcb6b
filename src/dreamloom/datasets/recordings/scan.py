"""A first pass over a data set, to find its fields, action ranges, episode digests and unreadable episodes."""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from dreamloom.config.schema import DatasetConfig, leaves
from dreamloom.core.errors import UserError
from dreamloom.data.poses import step_length_p90
from dreamloom.data.split import short_hash
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, as_unreadable
from dreamloom.datasets.folders import folder_splits
from dreamloom.datasets.recordings.cameras import Size
from dreamloom.datasets.recordings.columns import MAX_CLASSES
from dreamloom.datasets.recordings.find import FORMATS, account_for_files, find_sources
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Source
from dreamloom.datasets.recordings.sidecars import Calibrations
from dreamloom.datasets.recordings.transitions import LONE_CAMERA
from dreamloom.datasets.recordings.video import is_video
from dreamloom.envs.codecs import MIN_IMAGE_SIDE
from dreamloom.envs.spaces import Spaces

logger = logging.getLogger(__name__)

MAX_LOGGED_WARNINGS = 20

ActionKey = tuple[str, int, frozenset[str]]  # an action's name, its repeats in a step, and its components' names


@dataclasses.dataclass
class EpisodeSummary:
    frames: int
    shapes: dict[str, tuple[int, ...]]  # of each field as it is stored
    metadata: dict[str, Any]


@dataclasses.dataclass
class ScannedEpisode(EpisodeSummary):
    terminated: bool | None
    open: Callable[[], Recording]
    strict: bool  # its set's `dataset.strict`


class NoRecordings(UserError):
    pass


class DatasetScan:
    """A data set's episodes, and one spec for all: the union of their fields, each camera at its largest shape.

    Actions of different names or widths are concatenated, and scaled to [-1, 1] by their range over the whole set.
    """

    def __init__(
        self, config: DatasetConfig, image_size: int, tick: Callable[[int, int], None], quiet: bool = False
    ) -> None:
        self.path, self.image_size = Path(config.source).expanduser(), image_size
        self._quiet, self._tick = quiet, tick
        self.warnings: dict[str, None] = {}
        self.skipped: dict[str, str] = {}
        self.summaries: list[ScannedEpisode] = []
        self._ranges: dict[ActionKey, np.ndarray] = {}  # [2, width]: minimum and maximum
        self._components: dict[ActionKey, list[str]] = {}  # in the stored order
        self._states: dict[str, dict[str, int]] = {}  # the width of each part, by field
        self._discrete, self._action_words = True, dict[str, list[str]]()
        self._first: dict[Any, Any] = {}  # the digest of the first episode with a place or an action sequence
        self._hash, self._account = hashlib.sha256(), Inventory()
        self._used, self._unreadable = list[Path](), set[Path]()
        sources = []
        for number, (leaf, _, share) in enumerate(leaves(config, "dataset")):
            mix = {"set": number, "share": share, "heldout": leaf.heldout}
            sources += self._scan_set(leaf, mix if config.mix else None)
        self.format = " + ".join(dict.fromkeys(source.format for source in sources))
        declared = [source.spaces and source.spaces.spec.to_json() for source in sources]
        shared = sources[0].spaces if declared.count(declared[0]) == len(declared) else None
        self.spaces = self._widened(shared) if shared else self._union()
        self.spec = self.spaces.spec
        self._compare_episodes()
        if not quiet and (skipped := self.account.describe("skipped")):
            logger.info("Skipped in reading %s: %s", self.path, skipped)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that an import would write. It reads all files but the videos, which have digests."""
        total = self._hash.copy()
        total.update(json.dumps([[each.metadata, each.shapes, each.terminated] for each in self.summaries]).encode())
        for path in (path for path in self._used if path.is_file() and not is_video(path)):
            with as_unreadable(path), path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        return total.hexdigest()

    @property
    def account(self) -> Inventory:
        """What was used and skipped, including the episodes that an import has skipped since."""
        account = Inventory()
        account.use("episodes", "read", count=sum(each["name"] not in self.skipped for each in self.all_metadata()))
        for name in self.skipped:
            account.skip("episodes", "unreadable", name)
        account.merge(self._account)
        return account

    @property
    def transitions(self) -> int:
        return sum(episode.frames - 1 for episode in self.summaries)

    def all_metadata(self) -> list[dict[str, Any]]:
        return [episode.metadata for episode in self.summaries]

    def warn(self, message: str) -> None:
        if message not in self.warnings and not self._quiet and len(self.warnings) <= MAX_LOGGED_WARNINGS:
            more = "There is more. 'dreamloom data inspect --json' lists it all."
            logger.warning("%s", message if len(self.warnings) < MAX_LOGGED_WARNINGS else more)
        self.warnings[message] = None

    def skip(self, name: str, error: Unreadable, strict: bool) -> None:
        self._damaged(strict, error, f"the episode {name}, because of")
        self.skipped[name] = f"{error.path}: {error.reason}"

    def nothing_readable(self, path: Path) -> UserError:
        return UserError(f"No episode of {path} can be read. {next(reversed(self.skipped.values()))}.")

    def actions(self, recording: Recording) -> np.ndarray:
        """Return the actions [T − 1, A] in the data's units. Absent components are set to the middle of their range."""
        own, steps = self._ordered_actions(recording), recording.frames - 1
        parts = [own[key] if key in own else np.tile(ends.mean(0), (steps, 1)) for key, ends in self._ranges.items()]
        return np.hstack([np.zeros((steps, 0)), *parts])

    def vectors(self, recording: Recording) -> dict[str, np.ndarray]:
        """Return the vector fields. States with the same parts share a field, in the first one's order."""
        if not (widths := {part: values.shape[1] for part, values in recording.state.items()}):
            return recording.vectors
        new = f"state_{len(self._states) + 1}" if self._states else "state"
        field = next((name for name, known in self._states.items() if known == widths), new)
        return {field: np.hstack([recording.state[part] for part in self._states.setdefault(field, widths)])}

    def _ordered_actions(self, recording: Recording) -> dict[ActionKey, np.ndarray]:
        actions, repeats = {}, recording.actions_per_step
        for name, values in recording.actions.items():
            parts = recording.action_names.get(name, [])
            own = [f"{part} +{later}" if later else part for later in range(repeats) for part in parts]
            own = own or _numbered({name: values.shape[1]})
            key, columns = (name, repeats, frozenset(own)), {each: column for column, each in enumerate(own)}
            actions[key] = values[:, [columns[each] for each in self._components.setdefault(key, own)]]
        return actions

    def _scan_set(self, config: DatasetConfig, mix: dict[str, Any] | None) -> list[Source]:
        """Scan the episodes of one `data_dir`. `mix` describes its part in a mix."""
        path, params = Path(config.data_dir or "").expanduser(), config.params
        root, damaged = path.parent if path.is_file() else path, partial(self._damaged, config.strict)
        context = ReaderContext(params, self.warn, damaged, self._action_words, account=self._account)
        if not (sources := find_sources(path, context)):
            raise _no_recordings(path, context)
        calibrations, first, done = Calibrations(root), len(self.summaries), itertools.count()
        paths = [entry.path for source in sources for entry in source.entries]
        folders = {each: (each if each.is_dir() else each.parent).relative_to(root).as_posix() for each in paths}
        splits, again = folder_splits(folders.values()), context.fork()  # The import's reading is not counted.
        for source in sources:
            start, state = len(self.summaries), ("", set[str]())  # the first episode with a state, and its parts
            for entry in source.entries:
                name = ", ".join(filter(None, ["/".join(entry.path.relative_to(root).parts), entry.part])) or "."
                metadata: dict[str, Any] = {"name": f"set {mix['set']}: {name}", "mix": mix} if mix else {"name": name}
                try:
                    recording = entry.open(own := context.fork())
                    metadata["heldout"] = recording.heldout or splits[folders[entry.path]] in ("val", "test")
                    shapes = self._scan_episode(entry, recording, metadata, calibrations, own)
                except Unreadable as error:
                    self.skip(metadata["name"], error, config.strict)
                    self._unreadable.update(own.files, [entry.path])
                else:
                    state = _same_state(state, name, set(recording.state))
                    reopen, frames, end = partial(entry.open, again), recording.frames, recording.terminated
                    self.summaries.append(ScannedEpisode(frames, shapes, metadata, end, reopen, config.strict))
                    context.keep(own)
                self._tick(next(done), len(paths))
            _settle_endings(self.summaries[start:], params.done)
        if not (episodes := self.summaries[first:]):
            raise self.nothing_readable(path)
        self._used += account_for_files(path, context, self._unreadable, any(s.format == "videos" for s in sources))
        for name in params.cameras or ():
            if not any(len(episode.shapes.get(name, ())) == 3 for episode in episodes):
                raise UserError(f"dataset.params.cameras names '{name}', which no episode has. Correct or drop it.")
        if params.fps and not any(episode.metadata["fps"] for episode in episodes):
            self.warn("The recordings have no times, so dataset.params.fps does nothing.")
        return sources

    def _damaged(self, strict: bool, error: Unreadable, what: str = "what cannot be read of") -> None:
        if strict:
            advice = "Mend it, move it out of the data set, or drop dataset.strict to skip it"
            raise UserError(f"{error.path} cannot be used: {error.reason}. {advice}.") from None
        self._unreadable.add(Path(error.path))
        self.warn(f"Skipping {what} {error.path}: {error.reason}.")

    def _scan_episode(
        self, entry: Entry, recording: Recording, metadata: Any, calibrations: Calibrations, context: ReaderContext
    ) -> dict[str, tuple[int, ...]]:
        """Complete the episode's metadata, widen the action ranges by it, and return the shapes of its fields."""
        cameras, vectors = recording.cameras, self.vectors(recording)
        original = {name: camera.shape[:2] for name, camera in cameras.items()}
        resizable = {name: size for name, size in original.items() if cameras[name].resizable}
        sizes = original | {name: fitted(size, self.image_size) for name, size in resizable.items()}
        if shared := sizes.keys() & vectors.keys():
            raise Unreadable(entry.path, f"a camera and a column are both named '{shared.pop()}'")
        metadata |= {"rewarded": recording.rewards is not None, "fps": recording.fps and round(recording.fps, 4)}
        metadata |= {"text": recording.text, "source_sizes": resizable, "digest": self._digest(entry, recording)}
        metadata["calibration"] = calibrations.of(entry.path, {n: (original[n], sizes[n]) for n in cameras}, context)
        if recording.poses is not None:
            metadata["spacing"] = step_length_p90(recording.poses)
        for key, values in (actions := self._ordered_actions(recording)).items():
            both = np.vstack([values, self._ranges.get(key, values[:0])])
            self._ranges[key] = np.stack([both.min(0), both.max(0)])
            self._discrete &= recording.actions_are_classes
        ends = np.cumsum([0, *(len(key[2]) for key in self._ranges)]).tolist()
        metadata["actions"] = [ends[index : index + 2] for index, key in enumerate(self._ranges) if key in actions]
        digests = (camera.digest for camera in cameras.values())
        self._hash.update(short_hash(str(recording.frames).encode(), *actions.values(), *digests).encode())
        shapes: dict[str, tuple[int, ...]] = {name: (*size, cameras[name].shape[2]) for name, size in sizes.items()}
        return shapes | {name: values.shape[1:] for name, values in vectors.items()}

    def _digest(self, entry: Entry, recording: Recording) -> str:
        """Return a hash of the episode's content, which does not depend on its name, its place or the stored size."""
        cameras = recording.cameras.values()
        if cameras and all(camera.digest for camera in cameras):
            digest = short_hash(*sorted(camera.digest for camera in cameras))
        else:
            first = (next(each.frames((16, 16) if each.resizable else each.shape[:2])).tobytes() for each in cameras)
            digest = short_hash(recording.digest, *sorted(first))
        # One demonstration may be saved with other observations, as in robomimic's image.hdf5 and low_dim.hdf5.
        if any(len(np.unique(values)) > MAX_CLASSES for values in recording.actions.values()):
            fields, actions = {*recording.cameras, *recording.state}, short_hash(*recording.actions.values())
            twin_fields, twin = self._first.setdefault(actions, (fields, digest))
            digest = digest if twin_fields == fields else twin
        # Two sets of a mix may read one episode with different cameras or rates.
        return self._first.setdefault((entry.path.resolve(), entry.part), digest)

    def _widened(self, declared: Spaces) -> Spaces:
        """Return the declared spaces, with the action's bounds widened to its values, which would else be clipped."""
        space, (low, high) = declared.action_space, np.hstack(list(self._ranges.values()))
        if not isinstance(space, spaces.Box) or low.size != space.low.size:
            return declared
        low, high = (each.reshape(space.shape).astype(space.dtype) for each in (low, high))
        if (low >= space.low).all() and (high <= space.high).all():
            return declared
        self.warn(f"{self.path} has actions outside its {space}. The bounds are widened to hold them.")
        widened = spaces.Box(np.minimum(low, space.low), np.maximum(high, space.high), dtype=space.low.dtype.type)
        return Spaces(declared.observation_space, widened, list(declared.codecs))

    def _union(self) -> Spaces:
        low, high = np.hstack([np.zeros((2, 0)), *self._ranges.values()])
        action: spaces.Space = spaces.Box(low, high, dtype=np.float64)
        if self._discrete and len(low) and (high - low.clip(max=0)).max() < MAX_CLASSES:
            low = low.clip(max=0).astype(int)
            counts = high.astype(int) - low + 1
            action = spaces.MultiDiscrete(counts, start=low)
            action = action if len(low) > 1 else action[0]
        union = Spaces(observation_space(episode.shapes for episode in self.summaries), action)
        names = [each for name, _, components in self._ranges for each in _numbered({name: len(components)})]
        repeats = {key[1] for key in self._ranges}
        labels: dict[str, Any] = {"action_names": names, "actions_per_step": min(repeats) if len(repeats) == 1 else 1}
        if (components := [each for key in self._ranges for each in self._components[key]]) != names:
            labels["action_components"] = components
        if self._states:
            labels["observation_names"] = {field: _numbered(widths) for field, widths in self._states.items()}
        if words := {name: each for name, each in self._action_words.items() if each and name in names}:
            labels["action_words"] = words
            if isinstance(action, spaces.Box):
                self.warn(f"Beside continuous actions, the words of '{next(iter(words))}' become the numbers 0, 1, ….")
        union.spec = dataclasses.replace(union.spec, spaces=union.spec.spaces | labels)
        return union

    def _compare_episodes(self) -> None:
        metadata, count = self.all_metadata(), len(self.summaries)
        rates = [each["fps"] for each in metadata if each["fps"]]
        if rates and max(rates) > 1.1 * min(rates):
            self.warn(f"The episodes have {min(rates):g} to {max(rates):g} fps. Set dataset.params.fps to resample.")
        if 0 < (without := sum(not each["actions"] for each in metadata)) < count:
            example = next(each["name"] for each in metadata if not each["actions"])
            self.warn(f"{without} of {count} episodes have no actions, such as {example}.")


def fitted(size: Size, image_size: int) -> Size:
    """Return the size with its longer side shrunk to `image_size`, at the same aspect ratio."""
    height, width = (max(round(side * min(image_size / max(size), 1)), MIN_IMAGE_SIDE) for side in size)
    return height, width


def observation_space(episodes: Iterable[dict[str, tuple[int, ...]]]) -> spaces.Space:
    """Return the space that has every field of these episodes at its largest shape."""
    largest: dict[str, tuple[int, ...]] = {}
    for shapes in episodes:
        for name, shape in shapes.items():
            if len(largest.setdefault(name, shape)) != len(shape):
                raise UserError(f"'{name}' is a camera in some episodes and a vector in others. Rename one.")
            largest[name] = tuple(map(max, largest[name], shape))
    fields: dict[str, spaces.Space] = {
        name: spaces.Box(0, 255, shape, np.uint8) if shape[1:] else spaces.Box(-np.inf, np.inf, shape)
        for name, shape in largest.items()
    }
    return fields[LONE_CAMERA] if list(fields) == [LONE_CAMERA] else spaces.Dict(fields)


def _settle_endings(episodes: list[ScannedEpisode], done: str | None) -> None:
    """Decide what a bare `done` means. Only an episode that is shorter than another cannot have hit a time limit."""
    longest = max((episode.frames for episode in episodes), default=0)
    for episode in episodes:
        if episode.terminated is None:
            episode.terminated = done == "terminated" if done else episode.frames < longest


def _same_state(first: tuple[str, set[str]], name: str, parts: set[str]) -> tuple[str, set[str]]:
    """Return the name and parts of a data set's first state. Refuses a later one whose parts have other names."""
    if first[1] and parts and (other := first[1] ^ parts):
        problem = f"Only one of {first[0]} and {name} has {', '.join(sorted(other))} in its state"
        raise UserError(f"{problem}. Give them the same names, or put them in separate sets of dataset.mix.")
    return first if first[1] else (name, parts)


def _no_recordings(path: Path, context: ReaderContext) -> NoRecordings:
    warnings: list[str] = []
    account_for_files(path, own := dataclasses.replace(context.fork(), warn=warnings.append), set(), False)
    found = warnings[0] if warnings else f"It has {own.account.describe('skipped')[:500] or 'no files'}."
    advice = f"dreamloom reads {FORMATS}; see docs/recordings.md"
    return NoRecordings(f"{path} holds no recordings and is not an episode store. {found} {advice}.")


def _numbered(widths: dict[str, int]) -> list[str]:
    return [name if width == 1 else f"{name} {index}" for name, width in widths.items() for index in range(width)]
