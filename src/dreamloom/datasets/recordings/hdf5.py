"""HDF5 in the layouts of robomimic, with many episodes in a file, and of ALOHA, with one."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.core.errors import UserError
from dreamloom.core.imports import import_extra
from dreamloom.datasets.files import Unreadable, as_unreadable, parse_json
from dreamloom.datasets.folders import natural_order
from dreamloom.datasets.recordings.arrays import Rows, from_arrays
from dreamloom.datasets.recordings.recording import Entry, ReaderContext, Recording, Source, as_text

SUFFIXES = (".hdf5", ".h5")
ALOHA_FPS = 50.0


def read_hdf5(paths: list[Path], reading: ReaderContext) -> list[Source]:
    """Return the episodes of the files that have a known layout."""
    aloha, robomimic = Source("aloha", []), Source("robomimic", [])
    seen: dict[tuple[Path, int, int], Path] = {}
    for path in paths:
        try:
            with _opened(path) as file:
                if _group(file, "observations") and "action" in file:
                    aloha.entries.append(Entry(path, partial(_open_aloha, path, reading), files=[path]))
                elif (data := _group(file, "data")) and (demos := _demos(path, data, file, reading)):
                    robomimic.entries += demos
                    total = int(data.attrs.get("total", 0))
                    if total and (twin := seen.setdefault((path.parent, len(demos), total), path)) != path:
                        reading.warn(f"{twin} and {path} seem to hold the same episodes. Give the path of one.")
        except Unreadable as error:
            reading.damaged(error)
        except UserError as error:  # h5py is missing, and the folder's other recordings do not need it.
            reading.warn(str(error))
    return [aloha, robomimic]


def previews(sources: list[Source]) -> set[Path]:
    """Return the videos that ALOHA's viewer writes beside its episodes, which show them again."""
    paths = (entry.path for source in sources if source.format == "aloha" for entry in source.entries)
    return {path.with_name(f"{path.stem}_video.mp4") for path in paths}


def _demos(path: Path, data: Any, file: Any, reading: ReaderContext) -> list[Entry]:
    names = [name for name in sorted(data, key=natural_order) if "actions" in (_group(data, name) or ())]
    masks = _arrays(path, _group(file, "mask")) if names else {}
    heldout = {each.decode() for each in masks["valid"].read(0, len(names))} if "valid" in masks else set()
    return [Entry(path, partial(_open_demo, path, name, name in heldout, reading), name, [path]) for name in names]


def _open_demo(path: Path, name: str, heldout: bool, reading: ReaderContext) -> Recording:
    with _opened(path) as file:
        data, demo = file["data"], file["data"][name]
        arrays = _arrays(path, demo)
        rate = _attribute(path, data, "env_args").get("env_kwargs", {}).get("control_freq")
        texts = [_attribute(path, demo, "ep_meta").get("lang")]
        texts.append(_attribute(path, data, "problem_info").get("language_instruction"))
    observations, following = _take(arrays, "obs/"), _take(arrays, "next_obs/")
    if not observations and "states" in arrays:  # A file as it was collected, before observations were extracted.
        observations = {"states": arrays.pop("states")}
    if all(key in following and following[key].shape == rows.shape != () for key, rows in observations.items()):
        observations = {
            key: rows.followed_by(following[key].part(max(rows.shape[0] - 1, 0), rows.shape[0]))
            for key, rows in observations.items()
        }
    rate = float(rate) if isinstance(rate, int | float) and 0 < rate < 1e6 else None
    recording = from_arrays(path, observations, arrays, rate, reading)
    recording.text, recording.heldout, steps = as_text(texts), heldout, recording.steps
    # `dones` may be set at the end of every episode, so only an end with a reward is taken to be terminal.
    steps.terminated = (steps.rewards is None or bool(steps.rewards[-1])) and steps.terminated is not False
    return recording


def _open_aloha(path: Path, reading: ReaderContext) -> Recording:
    with _opened(path) as file:
        arrays = _arrays(path, file)
    cameras = {
        name: rows._replace(opencv_jpeg=len(rows.shape) == 2 and rows.dtype == np.uint8)
        for name, rows in _take(arrays, "observations/images/").items()
    }
    if "base_action" in arrays and reading.params.action_keys is None:
        reading = reading._replace(params=dataclasses.replace(reading.params, action_keys=["action", "base_action"]))
    return from_arrays(path, cameras | _take(arrays, "observations/"), arrays, ALOHA_FPS, reading)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    library = import_extra("h5py", "video", "An HDF5 file")
    with as_unreadable(path, Exception), library.File(path, "r", locking=False) as file:
        yield file


def _group(parent: Any, name: str) -> Any:
    """Return the group of that name, or None. A link is not followed, since it could lead to any other file."""
    is_here = type(parent.get(name, getlink=True)).__name__ == "HardLink"
    return parent[name] if is_here and hasattr(parent[name], "keys") else None


def _arrays(path: Path, group: Any) -> dict[str, Rows]:
    """Return the arrays in and below a group, by their paths from it. The walk follows no links."""
    found: dict[str, Rows] = {}

    def read(name: str, start: int, stop: int) -> np.ndarray:
        with _opened(path) as file:
            return file[name][start:stop]

    def add(name: str, node: Any) -> None:
        if hasattr(node, "shape"):
            if node.external or node.is_virtual:
                raise Unreadable(path, f"'{name}' keeps its data in other files. Copy it into this one")
            found[name] = Rows(node.shape or (), node.dtype, partial(read, node.name))

    if group:
        group.visititems(add)
    return found


def _take(arrays: dict[str, Rows], prefix: str) -> dict[str, Rows]:
    return {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}


def _attribute(path: Path, group: Any, name: str) -> dict[str, Any]:
    """Return an attribute that holds a JSON object, or {}."""
    text = group.attrs.get(name)
    value = parse_json(text, path) if isinstance(text, str) and text.startswith("{") else None
    return value or {}
