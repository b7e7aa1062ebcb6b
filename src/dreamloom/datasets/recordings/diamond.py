"""DIAMOND's episodes: `dataset/{train,test}/**/N.pt`, each a dict of tensors.

Row t has an observation, the action taken at it, and the reward and `end` after that. A time limit sets only `trunc`.
"""

import functools
import pickle
import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch

from dreamloom.datasets.account import Inventory
from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, check_fetched
from dreamloom.datasets.recordings.align import steps_at
from dreamloom.datasets.recordings.recording import Entry, Recording, Source, account_for_columns, camera_of, check_size
from dreamloom.datasets.recordings.tables import ActionTable

CAMERA = "observation"


def is_diamond(path: Path) -> bool:
    return path.suffix.lower() == ".pt" and path.stem.isdecimal()


def holds_episode(path: Path) -> bool:
    """Return whether the file's pickle has an episode's keys, without unpickling it."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(archive.namelist()[0]) as pickled:
            start = pickled.read(2**12)
    except (OSError, IndexError, zipfile.BadZipFile):
        return False
    return all(b"\x03\0\0\0" + key in start for key in (b"obs", b"act", b"rew"))


def read_diamond(paths: list[Path]) -> Source:
    return Source("diamond", [Entry(path, functools.partial(_open, path)) for path in paths])


def _open(path: Path) -> Recording:
    """Read an episode. Without `info["final_observation"]`, the last action is dropped and its reward moves back."""
    with as_unreadable(path, RuntimeError, EOFError, KeyError, IndexError, TypeError, ValueError, AttributeError):
        try:
            with warnings.catch_warnings(action="ignore"):
                episode = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            check_fetched(path)
            raise Unreadable(path, "it holds more than tensors and plain values") from None
        frames = episode["obs"]
        if frames.dtype != torch.uint8 or frames.ndim != 4 or frames.shape[1] > 4:
            raise Unreadable(path, "its 'obs' must be uint8 [T, C, H, W]")
        check_size(path, *frames.shape[2:])
        actions, rewards, ends = (as_rows(episode[name].numpy(), path, name) for name in ("act", "rew", "end"))
        final = (episode.get("info") or {}).get("final_observation")
    if not len(frames) == len(actions) == len(rewards) == len(ends):
        counts = f"{len(actions)} actions and {len(rewards)} rewards"
        raise Unreadable(path, f"its {counts} do not match its {len(frames)} frames")
    if rewards.shape[1] != 1 or ends[:-1].any():
        raise Unreadable(path, "it must have one reward in each row, and 'end' may be set only in the last")
    pictures = [frames.permute(0, 2, 3, 1).numpy()]
    if isinstance(final, torch.Tensor) and final.numel() == frames[0].numel():
        final = ((final + 1) * 127.5).round().clamp(0, 255) if final.is_floating_point() else final
        pictures.append(final.byte().reshape(frames[:1].shape).permute(0, 2, 3, 1).numpy())
    elif len(frames) < 2:
        raise Unreadable(path, "it has fewer than two frames")
    table = ActionTable(path, Inventory(), [], {"action": actions}, rewards=rewards[:, 0])
    times = np.arange(float(sum(map(len, pictures))))
    table.ends["terminated"] = ends[:, 0] != 0
    recording = Recording(len(times), {CAMERA: camera_of(*pictures)}, steps_at(table, times[: len(frames)], times))
    recording.files, recording.account = [path], table.account
    recording.actions_are_classes = not episode["act"].is_floating_point()
    used = ("obs", "act", "rew", "end", *(["info.final_observation"] if pictures[1:] else []))
    names = [*(key for key in episode if key != "info"), *(f"info.{key}" for key in episode.get("info") or ())]
    account_for_columns(recording.account, names, used)
    return recording
