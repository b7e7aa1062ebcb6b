"""A pass over a data set that decodes no frames, to find its fields, action ranges and unreadable episodes."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from dreamloom.config.mix import leaves
from dreamloom.config.schema import DatasetConfig, DatasetParams
from dreamloom.core.errors import UserError
from dreamloom.data.poses import step_length_p90
from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable
from dreamloom.datasets.folders import SPLITS
from dreamloom.datasets.recordings.calibration import Calibrations
from dreamloom.datasets.recordings.cells import MAX_CLASSES
from dreamloom.datasets.recordings.diamond import CAMERA as LONE_CAMERA
from dreamloom.datasets.recordings.find import find_sources
from dreamloom.datasets.recordings.leftovers import account_for_files
from dreamloom.datasets.recordings.recording import Camera, Entry, ReaderContext, Recording, Source
from dreamloom.envs.codecs import MIN_IMAGE_SIDE
from dreamloom.envs.spaces import Spaces

logger = logging.getLogger(__name__)

MAX_LOGGED_WARNINGS = 20

Slot = tuple[str, int]  # an action's name and width


class Found(NamedTuple):
    entry: Entry
    frames: int
    shapes: dict[str, tuple[int, ...]]  # of each field as it will be stored
    metadata: dict[str, Any]
    strict: bool  # its set's `dataset.strict`


class NoRecordings(UserError):
    pass


class DatasetScan:
    """A data set's episodes, and one spec for all: the union of their fields, each at its largest shape. Actions of
    different names or widths are concatenated, and scaled to [-1, 1] by their range over the whole set.
    """

    def __init__(
        self, config: DatasetConfig, image_size: int, tick: Callable[[int, int], None], quiet: bool = False
    ) -> None:
        self.path, self.image_size = Path(config.data_dir or "dataset.mix").expanduser(), image_size
        self._log_limit = 0 if quiet else MAX_LOGGED_WARNINGS
        self.warnings: dict[str, None] = {}
        self.skipped: dict[str, str] = {}
        self.episodes: list[Found] = []
        self.slots: dict[Slot, np.ndarray] = {}  # [2, width]: minimum and maximum
        self._discrete, self._actions_per_step, self._action_words = True, set[int](), dict[str, list[str]]()
        self._digest, self._account, sources = hashlib.sha256(), Inventory(), []
        self._used, self._unreadable = set[Path](), set[Path]()
        for number, (leaf, _, share) in enumerate(leaves(config, "dataset")):
            mix = {"set": number, "share": share, "heldout": leaf.heldout}
            params = _with_defaults(leaf.params, config.params)
            path = Path(leaf.data_dir or "").expanduser()
            sources += self._read_set(path, params, leaf.strict, mix if config.mix else None, tick)
        self.format = " + ".join(dict.fromkeys(source.format for source in sources))
        declared = [source.spaces and source.spaces.spec.to_json() for source in sources]
        shared = sources[0].spaces if declared.count(declared[0]) == len(declared) else None
        self.spaces = self._widened(shared) if shared else self._union()
        self.spec = self.spaces.spec
        self._compare_episodes()
        if not quiet and (skipped := self.account.describe_skipped()):
            logger.info("Skipped in reading %s: %s", self.path, skipped)

    @property
    def fingerprint(self) -> str:
        """A hash of everything that an import would write, except the pixels."""
        return self._digest.hexdigest()

    @property
    def account(self) -> Inventory:
        """What was used and skipped, including the episodes that an import has skipped since."""
        account = Inventory()
        account.use(
            "episodes", "read", count=sum(found.metadata["name"] not in self.skipped for found in self.episodes)
        )
        for name in self.skipped:
            account.skip("episodes", "unreadable", name)
        account.merge(self._account)
        return account

    def all_metadata(self) -> list[dict[str, Any]]:
        return [found.metadata for found in self.episodes]

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings[message] = None
            if len(self.warnings) <= self._log_limit:
                logger.warning("%s", message)
            elif self._log_limit and len(self.warnings) == self._log_limit + 1:
                logger.warning("There is more. 'dreamloom data inspect --json' lists it all.")

    def skip(self, entry: Entry, name: str, error: Unreadable, strict: bool) -> None:
        self._damaged(error, strict, "the episode of")
        self.skipped[name] = f"{error.path}: {error.reason}"
        self._unreadable.update(entry.files)

    def nothing_readable(self, path: Path, skipped_before: int = 0) -> UserError:
        return UserError(f"No episode of {path} can be read. {list(self.skipped.values())[skipped_before]}.")

    def joined_actions(self, recording: Recording) -> np.ndarray:
        """Return the actions [T − 1, A] in the data's units. Absent components are set to the middle of their range."""
        own, steps = recording.steps.actions, recording.frames - 1
        parts = [
            own[name] if name in own and own[name].shape[1] == width else np.tile(ends.mean(0), (steps, 1))
            for (name, width), ends in self.slots.items()
        ]
        return np.hstack([np.zeros((steps, 0)), *parts])

    def _read_set(
        self,
        path: Path,
        params: DatasetParams,
        strict: bool,
        mix: dict[str, Any] | None,
        tick: Callable[[int, int], None],
    ) -> list[Source]:
        """Examine the episodes of one `data_dir`. `mix` describes its part in a mix."""
        self._root = path.parent if path.is_file() else path
        self._calibrations, first, skipped = Calibrations(self._root), len(self.episodes), len(self.skipped)
        reading = ReaderContext(params, self.warn, lambda error: self._damaged(error, strict), self._action_words)
        sources = [each for each in find_sources(path, reading) if each.entries]
        for source in sources:
            self._account.merge(source.account)
            self._used.update(source.files)
        if not sources:
            account = Inventory()
            warnings = account_for_files(path, set(), set(), False, account)
            found = warnings[0] if warnings else f"It has {account.describe_skipped()[:500] or 'no files'}."
            formats = "videos, LeRobot, DROID, robomimic, ALOHA, Diffusion Policy, Minari, DIAMOND and NWM data"
            advice = f"dreamloom reads {formats}; see docs/recordings.md"
            raise NoRecordings(f"{path} holds no recordings and is not an episode store. {found} {advice}.")
        entries = [entry for source in sources for entry in source.entries]
        for done, entry in enumerate(entries):
            name = ", ".join(filter(None, ["/".join(entry.path.relative_to(self._root).parts), entry.part])) or "."
            metadata = {"name": f"set {mix['set']}: {name}", "mix": mix} if mix else {"name": name}
            try:
                self.episodes.append(self._examine(entry, entry.open(), metadata, strict))
            except Unreadable as error:
                self.skip(entry, str(metadata["name"]), error, strict)
            tick(done, len(entries))
        if not (episodes := self.episodes[first:]):
            raise self.nothing_readable(path, skipped)
        pairs = any(source.format == "videos" for source in sources)
        for message in account_for_files(path, self._used, self._unreadable, pairs, self._account):
            self.warn(message)
        for name in params.cameras or ():
            if not any(len(found.shapes.get(name, ())) == 3 for found in episodes):
                raise UserError(f"dataset.params.cameras names '{name}', which no episode has. Correct or drop it.")
        if params.fps and not any(found.metadata["fps"] for found in episodes):
            self.warn("The recordings have no times, so dataset.params.fps does nothing.")
        return sources

    def _damaged(self, error: Unreadable, strict: bool, what: str = "what cannot be read of") -> None:
        if strict:
            advice = "Fix or remove it, or drop dataset.strict to skip it"
            raise UserError(f"{error.path} cannot be used: {error.reason}. {advice}.") from None
        self._unreadable.add(Path(error.path))
        self.warn(f"Skipping {what} {error.path}: {error.reason}.")

    def _examine(self, entry: Entry, recording: Recording, metadata: dict[str, Any], strict: bool) -> Found:
        steps, sizes = recording.steps, {name: self._stored_shape(each) for name, each in recording.cameras.items()}
        parts = entry.path.relative_to(self._root).parts
        heldout = recording.heldout or any(SPLITS.get(part.lower(), "train") != "train" for part in parts)
        metadata = metadata | {"heldout": heldout, "rewarded": steps.rewards is not None}
        metadata |= {"fps": recording.fps and round(recording.fps, 4), "text": recording.text, "calibration": {}}
        if file := self._calibrations.file_for(entry.path):
            for name, camera in recording.cameras.items():
                if found := self._calibrations.for_camera(file, name, camera.shape[:2], sizes[name][:2]):
                    metadata["calibration"][name] = found
            if not metadata["calibration"]:
                self.warn(f"{file} has no entry for the camera(s) {', '.join(recording.cameras)}.")
        if steps.poses is not None:
            metadata["spacing"] = step_length_p90(steps.poses)
        if shared := sizes.keys() & steps.vectors.keys():
            raise Unreadable(entry.path, f"a camera and a column are both named '{shared.pop()}'")
        for name, values in steps.actions.items():
            both = np.vstack([values, self.slots.get((name, values.shape[1]), values[:0])])
            self.slots[name, values.shape[1]] = np.stack([both.min(0), both.max(0)])
            self._discrete &= recording.actions_are_classes
            self._actions_per_step.add(steps.actions_per_step)
        ends = np.cumsum([0, *(width for _, width in self.slots)]).tolist()
        own = {(name, values.shape[1]) for name, values in steps.actions.items()}
        metadata["actions"] = [ends[index : index + 2] for index, slot in enumerate(self.slots) if slot in own]
        shapes = sizes | {name: values.shape[1:] for name, values in steps.vectors.items()}
        self._digest.update(json.dumps([metadata, shapes, recording.frames, steps.terminated]).encode())
        for column in (*steps.actions.values(), *steps.vectors.values(), steps.rewards):
            self._digest.update(b"" if column is None else column.tobytes())
        self._account.merge(recording.account)
        self._used.update(recording.files, [file] if file else [])
        return Found(entry, recording.frames, shapes, metadata, strict)

    def _stored_shape(self, camera: Camera) -> tuple[int, int, int]:
        """Return the shape with its longer side shrunk to `image_size`, at the same aspect ratio."""
        if not camera.resizable:
            return camera.shape
        shrink = min(self.image_size / max(camera.shape[:2]), 1)
        height, width = (max(round(side * shrink), MIN_IMAGE_SIDE) for side in camera.shape[:2])
        return height, width, camera.shape[2]

    def _widened(self, declared: Spaces) -> Spaces:
        """Return the declared spaces, with the action's bounds widened to its values, which would else be clipped."""
        space, (low, high) = declared.action_space, np.hstack(list(self.slots.values()))
        if not isinstance(space, spaces.Box) or low.size != space.low.size:
            return declared
        low, high = (each.reshape(space.shape).astype(space.dtype) for each in (low, high))
        if (low >= space.low).all() and (high <= space.high).all():
            return declared
        self.warn(f"{self.path} has actions outside its {space}. The bounds are widened to hold them.")
        widened = spaces.Box(np.minimum(low, space.low), np.maximum(high, space.high), dtype=space.low.dtype.type)
        return Spaces(declared.observation_space, widened, list(declared.codecs))

    def _union(self) -> Spaces:
        largest: dict[str, tuple[int, ...]] = {}
        for found in self.episodes:
            for name, shape in found.shapes.items():
                if len(largest.setdefault(name, shape)) != len(shape):
                    raise UserError(f"'{name}' is a camera in some episodes of {self.path} and a vector in others.")
                largest[name] = tuple(map(max, largest[name], shape))
        fields: dict[str, spaces.Space] = {
            name: spaces.Box(0, 255, shape, np.uint8) if shape[1:] else spaces.Box(-np.inf, np.inf, shape)
            for name, shape in largest.items()
        }
        low, high = np.hstack([np.zeros((2, 0)), *self.slots.values()])
        action: spaces.Space = spaces.Box(low, high, dtype=np.float64)
        if self._discrete and len(low) and (high - low.clip(max=0)).max() < MAX_CLASSES:
            low = low.clip(max=0).astype(int)
            counts = high.astype(int) - low + 1
            if len(low) > 1:
                action = spaces.MultiDiscrete(counts, start=low)
            else:
                action = spaces.Discrete(counts[0], start=low[0])
        union = Spaces(fields[LONE_CAMERA] if list(fields) == [LONE_CAMERA] else spaces.Dict(fields), action)
        names = [name if width == 1 else f"{name} {i}" for name, width in self.slots for i in range(width)]
        repeats = min(self._actions_per_step) if len(self._actions_per_step) == 1 else 1
        labels: dict[str, Any] = {"action_names": names, "actions_per_step": repeats}
        if words := {name: each for name, each in self._action_words.items() if (name, 1) in self.slots}:
            labels["action_words"] = words
            if isinstance(action, spaces.Box):
                self.warn(f"Beside continuous actions, the words of '{next(iter(words))}' become the numbers 0, 1, ….")
        union.spec = dataclasses.replace(union.spec, spaces=union.spec.spaces | labels)
        return union

    def _compare_episodes(self) -> None:
        metadata, count = self.all_metadata(), len(self.episodes)
        rates = [each["fps"] for each in metadata if each["fps"]]
        if rates and max(rates) > 1.1 * min(rates):
            self.warn(f"The episodes have {min(rates):g} to {max(rates):g} fps. Set dataset.params.fps to resample.")
        if 0 < (without := sum(not each["actions"] for each in metadata)) < count:
            example = next(each["name"] for each in metadata if not each["actions"])
            self.warn(f"{without} of {count} episodes have no actions, such as {example}.")


def _with_defaults(own: DatasetParams, shared: DatasetParams) -> DatasetParams:
    """Return the params of a set in a mix, with the mix's in place of those that it leaves at their default."""
    defaults = vars(DatasetParams())
    return dataclasses.replace(shared, **{name: value for name, value in vars(own).items() if value != defaults[name]})
