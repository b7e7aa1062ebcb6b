"""Episodes that Minari or DIAMOND saved from an environment. Their frames keep their size, so they still match it."""

import contextlib
import functools
import itertools
import json
import logging
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError, import_extra
from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, check_fetched, read_json
from dreamloom.datasets.recordings.action_tables import ACTION, ActionTable
from dreamloom.datasets.recordings.align import from_rows
from dreamloom.datasets.recordings.cameras import Camera, check_size, is_depth_or_labels
from dreamloom.datasets.recordings.columns import Columns
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Source
from dreamloom.datasets.tables import Table
from dreamloom.envs.actions import CompositeActionCodec
from dreamloom.envs.spaces import Spaces

logger = logging.getLogger(__name__)

LONE_CAMERA = "observation"  # the field of an observation that is one picture
MAX_EPISODES = 10_000_000
_MINARI_COLUMNS = ("actions", "rewards", "terminations", "truncations")
_MINARI_FILES = ("main_data.hdf5", "0/*.arrow", "0/*.parquet")


def is_minari(folder: Path) -> bool:
    """Return whether this is the folder `data` of a Minari data set."""
    return (folder / "metadata.json").is_file() and any(any(folder.glob(pattern)) for pattern in _MINARI_FILES)


def read_minari(folder: Path, context: ReaderContext) -> Source:
    """Read with `minari`. An episode has T + 1 observations, and action t is taken at observation t."""
    metadata = read_json(path := folder / "metadata.json")
    if not (isinstance(metadata, dict) and {"observation_space", "action_space"} <= metadata.keys()):
        # Minari would create the environment to get its spaces, which imports any module that the file names.
        raise Unreadable(path, "it does not state its spaces. Save the data set again with a newer Minari")
    check_fetched(folder / "main_data.hdf5")
    library = import_extra("minari.dataset.minari_storage", "minari", "A Minari data set")
    with as_unreadable(path, Exception):
        storage = library.MinariStorage.read(folder)
        count = int(storage.total_episodes)
    if count > MAX_EPISODES:
        raise Unreadable(path, f"it counts {count} episodes, and the limit is {MAX_EPISODES}")
    spaces = Spaces(storage.observation_space, storage.action_space)
    if isinstance(spaces.action, CompositeActionCodec):
        raise Unreadable(path, "its actions are a Dict or a Tuple. Save them as one Box or one discrete space")
    for name in filter(is_depth_or_labels, spaces.spec.cameras):
        context.leave_out_depth(name)
    if unwanted := [name for name in spaces.spec.cameras if is_depth_or_labels(name) or not context.wants(name)]:
        keys = [name for name in spaces.codecs if name not in unwanted]
        spaces = Spaces(storage.observation_space, storage.action_space, keys)
    if spaces.unusable:
        context.warn(f"{path}: left out, as dreamloom cannot learn from it: observation {', '.join(spaces.unusable)}.")
    context.files.add(path)
    context.count_columns([*spaces.parts, *_MINARI_COLUMNS], [*spaces.codecs, *_MINARI_COLUMNS])
    with contextlib.suppress(Exception):  # Each damaged episode is reported when it is opened.
        steps = sum(each["total_steps"] for each in storage.get_episode_metadata(range(count)))
        if metadata.get("total_steps", steps) != steps:
            context.warn(f"{path} counts {metadata['total_steps']} steps, and its episodes have {steps}.")
    with contextlib.suppress(Exception):  # Minari raises unless an interrupted recording left a further episode.
        next(iter(storage.get_episodes([count])))
        context.warn(f"{path} counts {count} episodes, and there are more. The others are left out.")
        context.account.skip("episodes", "not listed in the metadata", f"episode {count} and any after it")
    with contextlib.suppress(LookupError, TypeError, ValueError):  # It need not name an environment.
        name = json.loads(metadata["env_spec"])["id"]
        advice = f"train with env.id={name}, and give any arguments of its env_spec as env.kwargs"
        logger.info("%s was recorded in %s. To score a policy there, %s.", path, name, advice)
    opener = functools.partial(_open_minari, folder, storage, spaces)
    return Source("minari", [Entry(folder, functools.partial(opener, n), f"episode {n}") for n in range(count)], spaces)


def _open_minari(folder: Path, storage: Any, spaces: Spaces, number: int, context: ReaderContext) -> Recording:
    for file in (*folder.glob("main_data.hdf5"), *folder.glob(f"{number}/*")):
        context.files.add(file)
        check_fetched(file)
    with as_unreadable(folder, Exception):  # Minari passes on the errors of h5py, pyarrow and Pillow.
        episode = next(iter(storage.get_episodes([number])))
        stated = next(iter(storage.get_episode_metadata([number]))).get("total_steps")
        try:
            fields = spaces.encode(episode["observations"], check_bounds=False)
        except UserError as error:
            raise Unreadable(folder, str(error)) from None
    table = _table(folder, episode, *_MINARI_COLUMNS[:3])
    if {len(each) for each in fields.values()} != {table.rows + 1}:
        raise Unreadable(folder, "it must have one observation more than it has actions")
    if stated not in (None, table.rows):  # Minari reads only the first 32,768 rows of an Arrow file.
        raise Unreadable(folder, f"Minari gives {table.rows} of its {stated} steps. Save the data set as HDF5")
    cameras = {key: _camera(folder, fields.pop(key)) for key in spaces.spec.cameras}
    table.state = {key: as_rows(each, folder, key) for key, each in fields.items()}
    recording, _ = from_rows(table, table.rows + 1, None, context)
    recording.cameras, recording.vectors, recording.state = cameras, recording.state, {}
    recording.actions_are_classes = bool(spaces.spec.action.classes)
    context.count_columns(f"infos.{key}" for key in episode.get("infos") or ())
    return recording


def read_diamond(files: list[Path], alone: bool) -> Source:
    """Read the files `N.pt`. Beside other recordings they are usually caches of latents, so their keys are checked."""
    paths = [path for path in files if path.suffix.lower() == ".pt" and path.stem.isdecimal()]
    paths = paths if alone else list(filter(_has_episode_keys, paths))
    return Source("diamond", [Entry(path, functools.partial(_open_diamond, path)) for path in paths])


def _has_episode_keys(path: Path) -> bool:
    """Return whether the file's pickle has an episode's keys, without unpickling it."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(archive.namelist()[0]) as pickled:
            start = pickled.read(2**12)
    except (OSError, IndexError, zipfile.BadZipFile):
        return False
    return all(b"\x03\0\0\0" + key in start for key in (b"obs", b"act", b"rew"))


def _open_diamond(path: Path, context: ReaderContext) -> Recording:
    """Row t has an observation, the action taken at it, and the reward and `end` after that.

    Without `info["final_observation"]`, the last action is dropped and its reward moves back.
    """
    import torch

    context.files.add(path)
    with as_unreadable(path, Exception), warnings.catch_warnings(action="ignore"):
        try:
            episode = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            check_fetched(path)
            raise Unreadable(path, "it holds more than tensors and plain values") from None
        frames, info = [episode["obs"]], episode.get("info") or {}
        if frames[0].dtype != torch.uint8 or frames[0].ndim != 4 or frames[0].shape[1] > 4:
            raise Unreadable(path, "its 'obs' must be uint8 [T, C, H, W]")
        table = _table(path, {name: episode[name].numpy() for name in ("act", "rew", "end")}, "act", "rew", "end")
        if len(frames[0]) != table.rows or table.ends["terminated"][:-1].any():
            raise Unreadable(path, "it must have an action for each frame, and 'end' may be set only in the last")
        if isinstance(final := info.get("final_observation"), torch.Tensor) and final.numel() == frames[0][0].numel():
            final = ((final + 1) * 127.5).round().clamp(0, 255) if final.is_floating_point() else final
            frames.append(final.byte().reshape(frames[0][:1].shape))
    recording, _ = from_rows(table, sum(map(len, frames)), None, context)
    recording.cameras = {LONE_CAMERA: _camera(path, *(each.permute(0, 2, 3, 1).numpy() for each in frames))}
    recording.actions_are_classes = not episode["act"].is_floating_point()
    used = ("obs", "act", "rew", "end", *(["info.final_observation"] if frames[1:] else []))
    context.count_columns([*(key for key in episode if key != "info"), *(f"info.{key}" for key in info)], used)
    return recording


def _table(path: Path, episode: dict[str, Any], actions: str, rewards: str, terminated: str) -> ActionTable:
    columns = Columns(Table(path), episode)
    ends = {"terminated": columns.scalars(terminated) != 0}
    return ActionTable(path, {ACTION: columns.numbers(actions)}, rewards=columns.scalars(rewards), ends=ends)


def _camera(path: Path, frames: np.ndarray, *more: np.ndarray) -> Camera:
    height, width, channels = frames.shape[1:]
    check_size(path, height, width)
    return Camera((height, width, channels), lambda size: itertools.chain(frames, *more), resizable=False)
