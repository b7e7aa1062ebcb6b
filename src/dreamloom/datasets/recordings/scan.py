"""A first pass over a data set, to find its fields, action ranges, episode digests and unreadable episodes."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from dreamloom.config.mix import leaves
from dreamloom.config.schema import DatasetConfig
from dreamloom.core.errors import UserError
from dreamloom.data.navigation import step_length_p90
from dreamloom.data.split import short_hash
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, as_unreadable
from dreamloom.datasets.folders import folder_splits
from dreamloom.datasets.recordings.calibration import Calibrations
from dreamloom.datasets.recordings.cells import MAX_CLASSES
from dreamloom.datasets.recordings.diamond import CAMERA as LONE_CAMERA
from dreamloom.datasets.recordings.find import FORMATS, account_for_files, find_sources
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Size, Source, Steps
from dreamloom.envs.codecs import MIN_IMAGE_SIDE
from dreamloom.envs.spaces import Spaces

logger = logging.getLogger(__name__)

MAX_LOGGED_WARNINGS = 20

ActionKey = tuple[str, frozenset[str]]  # an action's name, and those of its components


@dataclasses.dataclass
class ScannedEpisode:
    entry: Entry
    frames: int
    shapes: dict[str, tuple[int, ...]]  # of each field as it will be stored
    metadata: dict[str, Any]
    terminated: bool | None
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
        self.path, self.image_size = Path(config.data_dir or "dataset.mix").expanduser(), image_size
        self.origin: dict[str, Any] = {}
        self._log_limit = 0 if quiet else MAX_LOGGED_WARNINGS
        self.warnings: dict[str, None] = {}
        self.skipped: dict[str, str] = {}
        self.episodes: list[ScannedEpisode] = []
        self._ranges: dict[ActionKey, np.ndarray] = {}  # [2, width]: minimum and maximum
        self._components: dict[ActionKey, list[str]] = {}  # in the stored order
        self._states: dict[str, dict[str, int]] = {}  # the width of each part, by field
        self._discrete, self._actions_per_step, self._action_words = True, set[int](), dict[str, list[str]]()
        self._first: dict[Any, Any] = {}  # what the first episode of a file, a place or an action sequence had
        self._hash, self._account = hashlib.sha256(), Inventory()
        self._used, self._unreadable, self._unhashed = set[Path](), set[Path](), set[Path]()
        sources = []
        for number, (leaf, _, share) in enumerate(leaves(config, "dataset")):
            mix = {"set": number, "share": share, "heldout": leaf.heldout}
            sources += self._scan_set(leaf, mix if config.mix else None, tick)
        self.format = " + ".join(dict.fromkeys(source.format for source in sources))
        declared = [source.spaces and source.spaces.spec.to_json() for source in sources]
        shared = sources[0].spaces if declared.count(declared[0]) == len(declared) else None
        self.spaces = self._widened(shared) if shared else self._union()
        self.spec = self.spaces.spec
        self._compare_episodes()
        if not quiet and (skipped := self.account.describe_skipped()):
            logger.info("Skipped in reading %s: %s", self.path, skipped)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that an import would write. It reads all files that hold frames without a digest."""
        total = self._hash.copy()
        total.update(json.dumps([[each.metadata, each.shapes, each.terminated] for each in self.episodes]).encode())
        for path in sorted(filter(Path.is_file, self._unhashed)):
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

    def all_metadata(self) -> list[dict[str, Any]]:
        return [episode.metadata for episode in self.episodes]

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings[message] = None
            if len(self.warnings) <= self._log_limit:
                logger.warning("%s", message)
            elif self._log_limit and len(self.warnings) == self._log_limit + 1:
                logger.warning("There is more. 'dreamloom data inspect --json' lists it all.")

    def skip(self, entry: Entry, name: str, error: Unreadable, strict: bool) -> None:
        self._damaged(error, strict, f"the episode {name}, because of")
        self.skipped[name] = f"{error.path}: {error.reason}"
        self._unreadable.update(entry.files)

    def nothing_readable(self, path: Path, skipped_before: int = 0) -> UserError:
        return UserError(f"No episode of {path} can be read. {list(self.skipped.values())[skipped_before]}.")

    def actions(self, recording: Recording) -> np.ndarray:
        """Return the actions [T − 1, A] in the data's units. Absent components are set to the middle of their range."""
        own, steps = self._ordered_actions(recording.steps), recording.frames - 1
        parts = [own[key] if key in own else np.tile(ends.mean(0), (steps, 1)) for key, ends in self._ranges.items()]
        return np.hstack([np.zeros((steps, 0)), *parts])

    def vectors(self, steps: Steps) -> dict[str, np.ndarray]:
        """Return the vector fields. States with the same parts share a field, in the first one's order."""
        if not (widths := {part: values.shape[1] for part, values in steps.state.items()}):
            return steps.vectors
        new = f"state_{len(self._states) + 1}" if self._states else "state"
        field = next((name for name, known in self._states.items() if known == widths), new)
        return steps.vectors | {
            field: np.hstack([steps.state[part] for part in self._states.setdefault(field, widths)])
        }

    def _ordered_actions(self, steps: Steps) -> dict[ActionKey, np.ndarray]:
        actions = {}
        for name, values in steps.actions.items():
            own = steps.action_names.get(name) or _numbered({name: values.shape[1]})
            key, columns = (name, frozenset(own)), {each: column for column, each in enumerate(own)}
            actions[key] = values[:, [columns[each] for each in self._components.setdefault(key, own)]]
        return actions

    def _scan_set(
        self, config: DatasetConfig, mix: dict[str, Any] | None, tick: Callable[[int, int], None]
    ) -> list[Source]:
        """Scan the episodes of one `data_dir`. `mix` describes its part in a mix."""
        path, params, strict = Path(config.data_dir or "").expanduser(), config.params, config.strict
        root = path.parent if path.is_file() else path
        calibrations, first, skipped, done = Calibrations(root), len(self.episodes), len(self.skipped), 0
        context = ReaderContext(params, self.warn, lambda error: self._damaged(error, strict), self._action_words)
        if not (sources := [each for each in find_sources(path, context) if each.entries]):
            account = Inventory()
            warnings = account_for_files(path, set(), set(), False, account)
            found = warnings[0] if warnings else f"It has {account.describe_skipped()[:500] or 'no files'}."
            advice = f"dreamloom reads {FORMATS}; see docs/recordings.md"
            raise NoRecordings(f"{path} holds no recordings and is not an episode store. {found} {advice}.")
        paths = [entry.path for source in sources for entry in source.entries]
        folders = {each: (each if each.is_dir() else each.parent).relative_to(root).as_posix() for each in paths}
        splits = folder_splits(folders.values())
        for source in sources:
            self._account.merge(source.account)
            self._used.update(source.files)
            groups: dict[Path | None, list[ScannedEpisode]] = {}  # A file of many episodes is a data set of its own.
            for entry in source.entries:
                name = ", ".join(filter(None, ["/".join(entry.path.relative_to(root).parts), entry.part])) or "."
                metadata: dict[str, Any] = {"name": f"set {mix['set']}: {name}", "mix": mix} if mix else {"name": name}
                group = groups.setdefault(entry.path if entry.part and source.format != "videos" else None, [])
                try:
                    recording = entry.open()
                    metadata["heldout"] = recording.heldout or splits[folders[entry.path]] in ("val", "test")
                    self._compare_states(recording.steps, name, group[0] if group else None)
                    group.append(self._scan_episode(entry, recording, metadata, calibrations, strict))
                    self.episodes.append(group[-1])
                except Unreadable as error:
                    self.skip(entry, metadata["name"], error, strict)
                tick(done, len(paths))
                done += 1
            for group in groups.values():
                _settle_endings(group, params.done)
        if not (episodes := self.episodes[first:]):
            raise self.nothing_readable(path, skipped)
        pairs = any(source.format == "videos" for source in sources)
        for message in account_for_files(path, self._used, self._unreadable, pairs, self._account):
            self.warn(message)
        for name in params.cameras or ():
            if not any(len(episode.shapes.get(name, ())) == 3 for episode in episodes):
                raise UserError(f"dataset.params.cameras names '{name}', which no episode has. Correct or drop it.")
        if params.fps and not any(episode.metadata["fps"] for episode in episodes):
            self.warn("The recordings have no times, so dataset.params.fps does nothing.")
        return sources

    def _damaged(self, error: Unreadable, strict: bool, what: str = "what cannot be read of") -> None:
        if strict:
            advice = "Mend it, move it out of the data set, or drop dataset.strict to skip it"
            raise UserError(f"{error.path} cannot be used: {error.reason}. {advice}.") from None
        self._unreadable.add(Path(error.path))
        self.warn(f"Skipping {what} {error.path}: {error.reason}.")

    def _scan_episode(
        self, entry: Entry, recording: Recording, metadata: dict[str, Any], calibrations: Calibrations, strict: bool
    ) -> ScannedEpisode:
        steps, cameras = recording.steps, recording.cameras
        original = {name: camera.shape[:2] for name, camera in cameras.items()}
        resizable = {name: size for name, size in original.items() if cameras[name].resizable}
        sizes = original | {name: fitted(size, self.image_size) for name, size in resizable.items()}
        metadata |= {"rewarded": steps.rewards is not None, "fps": recording.fps and round(recording.fps, 4)}
        metadata |= {"text": recording.text, "calibration": {}, "source_sizes": resizable}
        if file := calibrations.file_for(entry.path):
            found = {name: calibrations.for_camera(file, name, original[name], sizes[name]) for name in cameras}
            metadata["calibration"] = {name: each for name, each in found.items() if each}
            if not metadata["calibration"]:
                self.warn(f"{file} has no entry for the camera(s) {', '.join(cameras)}.")
        if steps.poses is not None:
            metadata["spacing"] = step_length_p90(steps.poses)
        metadata["digest"], vectors = self._digest(entry, recording), self.vectors(steps)
        if shared := sizes.keys() & vectors.keys():
            raise Unreadable(entry.path, f"a camera and a column are both named '{shared.pop()}'")
        for key, values in (actions := self._ordered_actions(steps)).items():
            both = np.vstack([values, self._ranges.get(key, values[:0])])
            self._ranges[key] = np.stack([both.min(0), both.max(0)])
            self._discrete &= recording.actions_are_classes
            self._actions_per_step.add(steps.actions_per_step)
        ends = np.cumsum([0, *(len(components) for _, components in self._ranges)]).tolist()
        metadata["actions"] = [ends[index : index + 2] for index, key in enumerate(self._ranges) if key in actions]
        shapes: dict[str, tuple[int, ...]] = {name: (*size, cameras[name].shape[2]) for name, size in sizes.items()}
        shapes |= {name: values.shape[1:] for name, values in vectors.items()}
        self._hash.update(short_hash(str(recording.frames).encode(), *_columns(steps)).encode())
        self._account.merge(recording.account)
        self._used.update(recording.files, [file] if file else [])
        if not all(camera.digest for camera in cameras.values()):
            self._unhashed.update(recording.files, entry.files, [entry.path])
        return ScannedEpisode(entry, recording.frames, shapes, metadata, steps.terminated, strict)

    def _digest(self, entry: Entry, recording: Recording) -> str:
        """Return a hash of the episode's content, which does not depend on its name, its place or the stored size."""
        steps, cameras = recording.steps, recording.cameras.values()
        if cameras and all(camera.digest for camera in cameras):
            digest = short_hash(*sorted(camera.digest for camera in cameras))
        else:
            first = (next(each.frames((16, 16) if each.resizable else each.shape[:2])).tobytes() for each in cameras)
            digest = short_hash(*([steps.digest] if steps.digest else _columns(steps)), *sorted(first))
        # One demonstration may be saved with other observations, as in robomimic's image.hdf5 and low_dim.hdf5.
        if any(len(np.unique(values)) > MAX_CLASSES for values in steps.actions.values()):
            fields, actions = {*recording.cameras, *steps.state}, short_hash(*steps.actions.values())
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
            action = spaces.MultiDiscrete(counts, start=low) if low[1:].size else spaces.Discrete(*counts, start=low[0])
        union = Spaces(observation_space(episode.shapes for episode in self.episodes), action)
        names = [each for name, components in self._ranges for each in _numbered({name: len(components)})]
        repeats = min(self._actions_per_step) if len(self._actions_per_step) == 1 else 1
        labels: dict[str, Any] = {"action_names": names, "actions_per_step": repeats}
        if (components := [each for key in self._ranges for each in self._components[key]]) != names:
            labels["action_components"] = components
        if self._states:
            labels["observation_names"] = {field: _numbered(widths) for field, widths in self._states.items()}
        if words := {name: each for name, each in self._action_words.items() if name in names}:
            labels["action_words"] = words
            if isinstance(action, spaces.Box):
                self.warn(f"Beside continuous actions, the words of '{next(iter(words))}' become the numbers 0, 1, ….")
        union.spec = dataclasses.replace(union.spec, spaces=union.spec.spaces | labels)
        return union

    def _compare_states(self, steps: Steps, name: str, first: ScannedEpisode | None) -> None:
        """Refuse a state whose parts have other names than those of the first episode of the same data set."""
        parts = next((each for field, each in self._states.items() if first and field in first.shapes), {})
        if first and parts and steps.state and (other := parts.keys() ^ steps.state.keys()):
            problem = f"Only one of {first.metadata['name']} and {name} has {', '.join(sorted(other))} in its state"
            raise UserError(f"{problem}. Give them the same names, or put them in separate sets of dataset.mix.")

    def _compare_episodes(self) -> None:
        metadata, count = self.all_metadata(), len(self.episodes)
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


def _columns(steps: Steps) -> list[bytes]:
    columns = (*steps.actions.values(), *steps.vectors.values(), *steps.state.values(), steps.rewards, steps.poses)
    return sorted(column.tobytes() for column in columns if column is not None)


def _numbered(widths: dict[str, int]) -> list[str]:
    return [name if width == 1 else f"{name} {index}" for name, width in widths.items() for index in range(width)]
