"""The layouts of data sets in HDF5, zarr and npz. Each function yields the episodes of a file that has its layout."""

import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.datasets.files import Unreadable, as_rows, as_unreadable, parse_json, read_bytes, read_json
from dreamloom.datasets.folders import natural_order, split_in
from dreamloom.datasets.recordings.array_files import EPISODE_ENDS, Array, ArrayFile
from dreamloom.datasets.recordings.arrays import Arrays, Episode
from dreamloom.datasets.recordings.cameras import Camera, is_depth_or_labels, picture_camera
from dreamloom.datasets.recordings.columns import STEP_ROLES, role_of
from dreamloom.datasets.recordings.recording import ReaderContext, as_text
from dreamloom.envs.codecs import MIN_IMAGE_SIDE

ALOHA_FPS = 50.0
_DREAMER_EXTRAS = r"discount|is_first|is_last|reset|(step)?id|consec|physics|(log|achievement|ainventory).*|.*/.*"
_WORLDMODEL_EXTRAS = r"goal|^ep_idx$|^variation"


def robomimic(file: ArrayFile, context: ReaderContext) -> Iterator[Episode]:
    """`data/demo_N` has in row t an observation, the action taken at it, and the reward and `next_obs` after that.

    LIBERO's create_dataset.py instead records each observation after its row's action, and frames bottom row first.
    Sets that were replayed from LIBERO's, as OpenVLA's are, have its frames, robomimic's order and no attributes.
    """
    masks = [mask for name, mask in _under(file.arrays, "mask/").items() if split_in(name) != "train"]
    heldout = {each.decode() for mask in masks for each in mask.read()}
    rate = _attribute(file, "data/env_args").get("env_kwargs", {}).get("control_freq")
    rate = float(rate) if isinstance(rate, int | float) and 0 < rate < 1e6 else None
    task = _attribute(file, "data/problem_info").get("language_instruction")
    task = "".join(task or "").strip('"')  # LIBERO's may be a list of pieces, in quotes.
    from_libero = file.attributes.keys() & {"data/macros_image_convention", "data/bddl_file_name"}
    for name, demo in _groups(_under(file.arrays, "data/")):
        observations, following = _under(demo, "obs/"), _under(demo, "next_obs/")
        columns = {key: array for key, array in demo.items() if not key.startswith(("obs/", "next_obs/"))}
        is_libero = bool(from_libero and observations and not following)
        if not observations and "states" in columns:  # A file as it was collected, before observations were extracted.
            observations = {"states": columns.pop("states")}
        episode = Episode(name, observations, _sliced(columns, 1) if is_libero else columns, following, rate=rate)
        episode.text = as_text([_attribute(file, f"data/{name}/ep_meta").get("lang"), task])
        episode.heldout = name in heldout
        if is_libero or {"agentview_rgb", "eye_in_hand_rgb", "ee_states"} <= observations.keys():
            episode.upside_down = file.attributes.get("data/macros_image_convention") != "opencv"
        yield episode


def aloha(file: ArrayFile, context: ReaderContext) -> Iterator[Episode]:
    """One episode, with in row t an observation and the action taken at it. Mobile ALOHA adds `base_action`.

    Its writers pass RGB frames to OpenCV's JPEG encoder, which takes them for BGR.
    """
    found = _under(file.arrays, "observations/")
    if found and "action" in file.arrays:
        observations = {name.removeprefix("images/"): array for name, array in found.items()}
        columns = {name: array for name, array in file.arrays.items() if not name.startswith("observations/")}
        keys = [key for key in ("action", "base_action") if key in columns]
        yield Episode("", observations, columns, action_keys=keys, rate=ALOHA_FPS, bgr_jpegs=True)


def maniskill(file: ArrayFile, context: ReaderContext) -> Iterator[Episode]:
    """`traj_N` has T + 1 observations, and T actions with their results. Without `obs`, `env_states` are the state.

    The JSON file beside it gives each episode's control mode, which names its action, so that modes are never mixed.
    """
    groups = [(name, group) for name, group in _groups(file.arrays) if name.startswith("traj_")]
    modes, metadata = {}, file.path.with_suffix(".json")
    if groups and metadata.is_file():
        context.files.add(metadata)
        with as_unreadable(metadata, LookupError, TypeError, AttributeError):
            modes = {f"traj_{row['episode_id']}": row.get("control_mode") for row in read_json(metadata)["episodes"]}
    for name, group in groups:
        kept = [key for key in group if key.startswith("obs") and "_param/" not in key]
        kept = kept or [key for key in group if key.startswith("env_states")]
        columns, found = _split(group, context, kept)
        observations = {re.sub(r"^obs/((sensor_data|image)/)?|/rgb$", "", key): array for key, array in found.items()}
        yield Episode(name, observations, columns, action_name=as_text(modes.get(name)) or "action")


def d4rl(file: ArrayFile, context: ReaderContext) -> Iterator[Episode]:
    """Row t has an observation, the action taken at it, and its reward, `terminals` and `timeouts`, for all episodes.

    Without `timeouts`, an episode also ends where `next_observations` is not the next row's observation.
    """
    arrays = dict(file.arrays)
    if not {"observations", "actions", "terminals"} <= arrays.keys():
        return
    observed, following = arrays.pop("observations"), arrays.pop("next_observations", None)
    marks = [
        as_rows(arrays[name].read(), file.path, name).any(1) for name in ("terminals", "timeouts") if name in arrays
    ]
    if "timeouts" not in arrays and following:
        pairs = zip(observed[1:].blocks(), following[:-1].blocks(), strict=True)
        marks.append(np.hstack([*(~np.isclose(*pair).reshape(len(pair[0]), -1).all(1) for pair in pairs), True]))
    elif "timeouts" not in arrays:
        if not context.params.done:
            advice = "Add them, or if 'terminals' marks every end, set dataset.params.done=terminated or truncated"
            raise Unreadable(file.path, f"it has no 'timeouts', so its episodes cannot be told apart. {advice}")
        arrays["done"] = arrays.pop("terminals")
    ends = np.union1d(np.flatnonzero(np.any(marks, 0)) + 1, [0, len(observed)]).tolist()
    for number, span in enumerate(itertools.pairwise(ends)):
        if not following and span[1] - span[0] == 1:  # AntMaze sets `terminals` in every row at the goal.
            context.account.skip("rows", "in no episode")
            continue
        observations = {"observations": observed.span(*span)}
        last = {"observations": following.span(*span)} if following else {}
        yield Episode(f"episode {number}", observations, _span(arrays, *span), last, discrete=True)


def diffusion_policy(file: ArrayFile, context: ReaderContext) -> Iterator[Episode]:
    """Row t of `data` has an observation and the action taken at it, for all episodes up to `meta/episode_ends`.

    A real robot's cameras are `videos/EPISODE/CAMERA.mp4` beside it, which start with the episode's first row.
    UMI records no actions. As in its training code they are the gripper's pose and width, here those of row t + 1.
    """
    if EPISODE_ENDS not in file.arrays:
        return
    arrays, ends = _under(file.arrays, "data/"), file.arrays[EPISODE_ENDS].read()
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or (np.diff(ends.astype(np.int64), prepend=0) < 0).any():
        raise Unreadable(file.path, f"its {EPISODE_ENDS} must be a list of row numbers that never fall")
    rate, folder = None, Path(os.path.normpath(file.path / "../videos"))
    cameras = sorted({path.name for path in folder.glob("[0-9]*/[0-9].mp4")}) if "timestamp" in arrays else []
    if cameras:
        rate = round(1 / float(np.median(np.diff(arrays["timestamp"][:100].read().ravel()))), 3)
    poses = [name for name in arrays if re.fullmatch(r"robot\d+_(eef_pos|eef_rot_axis_angle|gripper_width)", name)]
    poses = [] if "action" in map(role_of, arrays) else poses
    # Beside a whole `state`, other vectors derive from it, as PushT's keypoints do.
    kept = [name for name, array in arrays.items() if "state" not in arrays or name == "state" or _is_large(array)]
    kept = [name for name in kept if not re.fullmatch(r"stage|robot\d+_demo_(start|end)_pose", name)]
    unused = max(map(len, arrays.values()), default=0) - int(ends.max(initial=0))
    context.account.skip("rows", "in no episode", count=max(unused, 0))
    for number, span in enumerate(itertools.pairwise([0, *ends.tolist()])):
        columns, observations = _split(_span(arrays, *span), context, kept)
        if poses and context.params.action_keys is None:
            columns = _sliced(columns, 0, -1) | {name: observations[name][1:] for name in poses}
        episode = Episode(f"episode {number}", observations, columns, action_keys=poses, rate=rate)
        for name in cameras:
            path = folder / str(number) / name
            episode.file_cameras[f"camera_{path.stem}"] = functools.partial(_video_camera, name, path, rate)
        yield episode


def dreamer(file: ArrayFile, context: ReaderContext) -> Iterator[Episode]:
    """One episode, with in row t an observation, and the action and reward that led to it. Row 0 has dummies for both.

    DreamerV3's replay chunks instead have the action taken at the observation, and start an episode at `is_first`.
    """
    arrays, starts = file.arrays, [0]
    if not ({"action", "reward"} <= arrays.keys() and arrays.keys() & {"is_first", "is_terminal", "discount"}):
        return
    is_chunk = "stepid" in arrays or bool(re.fullmatch(r"\d{8}T\d{6}F\d+-\w+-\w+-\d+", file.path.stem))
    if (discount := arrays.get("discount")) and "is_terminal" not in arrays:
        arrays = arrays | {"is_terminal": dataclasses.replace(discount, load=lambda rows: discount.load(rows) == 0)}
    if "is_first" in arrays:
        starts = np.union1d(starts, np.flatnonzero(arrays["is_first"].read())).tolist()
    for span in itertools.pairwise([*starts, len(arrays["reward"])]):
        own = _span(arrays, *span) if starts[1:] else arrays
        rows, observations = _split(own, context, [name for name in own if not re.fullmatch(_DREAMER_EXTRAS, name)])
        columns = _sliced(rows, 1) | ({"action": rows["action"][:-1]} if is_chunk else {})
        if not is_chunk or span[1] - span[0] > 1:
            heldout = file.path.parent.name.startswith("eval_")
            yield Episode(f"row {span[0]}" if starts[1:] else "", observations, columns, heldout=heldout, discrete=True)


def stable_worldmodel(file: ArrayFile, context: ReaderContext) -> Iterator[Episode]:
    """Row t has an observation, the reward and flags that came with it, and the action taken at it, which is NaN last.

    `ep_offset` and `ep_len` locate the episodes. In a folder of npz files, each subfolder is a camera, with
    `ep_N.mp4` or `ep_N_step_T.jpeg`. Goals are not observations, and nor is the rest of the environment's `info`.
    """
    arrays = dict(file.arrays)
    if not {"ep_offset", "ep_len"} <= arrays.keys():
        return
    context.files.update(array.path for array in arrays.values())
    offsets, lengths = (arrays.pop(name).read().tolist() for name in ("ep_offset", "ep_len"))
    main = arrays.keys() & {"state", "proprio", "observation"}
    kept = [name for name, array in arrays.items() if not main or name in main or _is_large(array)]
    folders = [each.name for each in sorted(file.path.glob("[!.]*/")) if each.is_dir()]
    folders = [name for name in folders if not is_depth_or_labels(name)]
    wanted = [name for name in kept + folders if not re.search(_WORLDMODEL_EXTRAS, name)]
    wanted += context.params.cameras or []
    for number, (offset, length) in enumerate(zip(offsets, lengths, strict=True)):
        rows, observations = _split(_span(arrays, offset, offset + length), context, wanted)
        columns = {name: array[:-1] if role_of(name) == "action" else array[1:] for name, array in rows.items()}
        episode = Episode(f"episode {number}", observations, columns, discrete=True)
        for name in filter(wanted.__contains__, folders):
            stem = f"{file.path / name}/ep_{number}"
            if suffix := next((each for each in ("jpeg", "jpg") if Path(f"{stem}_step_0.{each}").exists()), None):
                paths = [Path(f"{stem}_step_{step}.{suffix}") for step in range(length)]
                episode.file_cameras[name] = functools.partial(_picture_files_camera, paths)
            else:
                episode.file_cameras[name] = functools.partial(_video_camera, name, Path(f"{stem}.mp4"), None)
        yield episode


# By format: the layout, and a pattern for the videos beside its file that are its cameras or show its episodes again.
LAYOUTS: dict[str, tuple[Callable[[ArrayFile, ReaderContext], Iterator[Episode]], str]] = {
    "aloha": (aloha, "{stem}_video.mp4"),
    "robomimic": (robomimic, "{stem}.mp4"),
    "maniskill": (maniskill, "*.mp4"),
    "stable-worldmodel": (stable_worldmodel, "{stem}.mp4"),
    "d4rl": (d4rl, "{stem}.mp4"),
    "diffusion-policy": (diffusion_policy, "videos/[0-9]*/[0-9].mp4"),
    "dreamer": (dreamer, "{stem}.mp4"),
}


def _under(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _groups(arrays: Arrays) -> list[tuple[str, Arrays]]:
    """Return the episodes' groups in natural order, each with its arrays, if any of the top groups has `actions`."""
    groups: dict[str, Arrays] = {}
    for name, array in arrays.items():
        group, _, rest = name.partition("/")
        groups.setdefault(group, {})[rest] = array
    names = [name for name, group in groups.items() if "actions" in group or _under(group, "actions/")]
    numbered = [name for name in groups if names and re.fullmatch(r"(demo|traj)_\d+", name)]
    return [(name, groups[name]) for name in sorted({*names, *numbered}, key=natural_order)]


def _sliced(arrays: Arrays, start: int, stop: int | None = None) -> Arrays:
    return {name: array[start:stop] for name, array in arrays.items()}


def _span(arrays: Arrays, start: int, stop: int) -> Arrays:
    return {name: array.span(start, stop) for name, array in arrays.items()}


def _split(arrays: Arrays, context: ReaderContext, observed: list[str]) -> tuple[Arrays, Arrays]:
    """Return the columns and the observations. Actions, rewards and endings are never observations."""
    keys = [key.casefold() for key in context.params.action_keys or ()]
    names = [n for n in arrays if n in observed and role_of(n) not in STEP_ROLES and n.casefold() not in keys]
    return {name: arrays[name] for name in arrays if name not in names}, {name: arrays[name] for name in names}


def _is_large(array: Array) -> bool:
    """Return whether the rows are large enough to be pictures."""
    return math.prod(array.shape[1:]) >= MIN_IMAGE_SIDE**2 or array.dtype.kind in "SO"


def _attribute(file: ArrayFile, name: str) -> dict[str, Any]:
    """Return an attribute that holds a JSON object, or {}."""
    text = file.attributes.get(name, "")
    return parse_json(text, file.path) if text.startswith("{") else {}


def _video_camera(name: str, path: Path, rate: float | None, rows: np.ndarray, context: ReaderContext) -> Camera:
    """Return the frames at these rows' times, or with these numbers if the rows have no rate."""
    context.files.add(path)
    timeline = context.videos.timeline(path)
    numbers = rows * (timeline.fps / rate if rate else 1)
    if numbers[-1] > len(timeline.times) - 1 + (2 * timeline.fps / rate if rate else 0):
        raise Unreadable(path, f"it has {len(timeline.times)} frames, and its episode needs {numbers[-1] + 1:.0f}")
    return context.videos.camera(name, timeline, timeline.nearest(rows / rate) if rate else rows)


def _picture_files_camera(paths: list[Path], rows: np.ndarray, context: ReaderContext) -> Camera:
    context.files.update(paths)
    return picture_camera([paths[row] for row in rows], read_bytes, str)
