"""Minari data sets, read with `minari`. An episode has T + 1 observations, and action t is taken at observation t."""

import contextlib
import functools
import json
import logging
from pathlib import Path
from typing import Any

from dreamloom.core.errors import UserError, import_extra
from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, check_fetched, read_json
from dreamloom.datasets.recordings.pictures import is_depth_or_labels
from dreamloom.datasets.recordings.recording import (
    Entry,
    ReaderContext,
    Recording,
    Source,
    Steps,
    account_for_columns,
    camera_of,
    check_size,
)
from dreamloom.envs.actions import CompositeActionCodec
from dreamloom.envs.spaces import Spaces

logger = logging.getLogger(__name__)

MAX_EPISODES = 10_000_000
_STEP_COLUMNS = ("actions", "rewards", "terminations", "truncations")
_DATA_FILES = ("main_data.hdf5", "0/*.arrow", "0/*.parquet")


def is_minari(folder: Path) -> bool:
    """Return whether this is the folder `data` of a Minari data set."""
    return (folder / "metadata.json").is_file() and any(any(folder.glob(pattern)) for pattern in _DATA_FILES)


def read_minari(folder: Path, context: ReaderContext) -> Source:
    path = folder / "metadata.json"
    metadata = read_json(path)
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
    for name in (depths := list(filter(is_depth_or_labels, spaces.spec.cameras))):
        context.warn(f"'{name}' is left out, since depth and segmentation are not cameras.")
    if unwanted := [name for name in spaces.spec.cameras if name in depths or not context.wants(name)]:
        keys = [name for name in spaces.codecs if name not in unwanted]
        spaces = Spaces(storage.observation_space, storage.action_space, keys)
    for name in spaces.spec.cameras:
        check_size(path, *spaces.spec.observations[name].shape[:2])
    if spaces.unusable:
        context.warn(f"{path}: left out, as dreamloom cannot learn from it: observation {', '.join(spaces.unusable)}.")
    entries = [
        Entry(folder, functools.partial(_open, folder, storage, n, spaces), f"episode {n}") for n in range(count)
    ]
    source = Source("minari", entries, spaces, [path])
    account_for_columns(source.account, [*spaces.parts, *_STEP_COLUMNS], [*spaces.codecs, *_STEP_COLUMNS])
    _compare_totals(storage, metadata, source, context)
    with contextlib.suppress(LookupError, TypeError, ValueError):  # It need not name an environment.
        name = json.loads(metadata["env_spec"])["id"]
        advice = f"train with env.id={name}, and give any arguments of its env_spec as env.kwargs"
        logger.info("%s was recorded in %s. To score a policy there, %s.", path, name, advice)
    return source


def _compare_totals(storage: Any, metadata: dict[str, Any], source: Source, context: ReaderContext) -> None:
    """Warn of episodes beyond the stated count, as an interrupted recording leaves, and of a wrong `total_steps`."""
    path, count = source.files[0], len(source.entries)
    with contextlib.suppress(Exception):  # Each damaged episode is reported when it is opened.
        steps = sum(each["total_steps"] for each in storage.get_episode_metadata(range(count)))
        if metadata.get("total_steps", steps) != steps:
            context.warn(f"{path} counts {metadata['total_steps']} steps, and its episodes have {steps}.")
    with contextlib.suppress(Exception):  # Minari raises for an episode that is not there.
        next(iter(storage.get_episodes([count])))
        context.warn(f"{path} counts {count} episodes, and there are more. The others are left out.")
        source.account.skip("episodes", "not listed in the metadata", f"episode {count} and any after it")


def _open(folder: Path, storage: Any, number: int, spaces: Spaces) -> Recording:
    files = [*folder.glob("main_data.hdf5"), *folder.glob(f"{number}/*")]
    for file in files:
        check_fetched(file)
    name = f"{storage.data_path}, episode {number}"
    with as_unreadable(name, Exception):  # Minari passes on the errors of h5py, pyarrow and Pillow.
        episode = next(iter(storage.get_episodes([number])))
        stated = next(iter(storage.get_episode_metadata([number]))).get("total_steps")
        try:
            fields = spaces.encode(episode["observations"], check_bounds=False)
        except UserError as error:
            raise Unreadable(name, str(error)) from None
    actions, rewards = (as_rows(episode[key], name, key) for key in ("actions", "rewards"))
    if rewards.shape[1] != 1:
        raise Unreadable(name, "it must have one reward for each step")
    steps = Steps({"action": actions}, rewards=rewards[:, 0], terminated=bool(episode["terminations"][-1]))
    frames = len(rewards) + 1
    if {len(each) for each in fields.values()} != {frames} or len(actions) != frames - 1:
        raise Unreadable(name, "it must have one observation more than it has actions and rewards")
    if stated not in (None, frames - 1):  # Minari reads only the first 32,768 rows of an Arrow file.
        raise Unreadable(name, f"Minari gives {frames - 1} of its {stated} steps. Save the data set as HDF5")
    cameras = {key: camera_of(fields.pop(key)) for key in spaces.spec.cameras}
    steps.vectors = {key: as_rows(each, name, key) for key, each in fields.items()}
    recording = Recording(frames, cameras, steps, files=files)
    recording.account.use("rows", "steps", count=frames - 1)
    account_for_columns(recording.account, [f"infos.{key}" for key in episode.get("infos") or ()], ())
    return recording
