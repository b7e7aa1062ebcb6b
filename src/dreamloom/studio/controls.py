"""The page's controls for a run's action space."""

import re
from typing import Any

import numpy as np

from dreamloom.config.schema import Config
from dreamloom.core.spec import Spec
from dreamloom.envs import atari
from dreamloom.envs.actions import CompositeActionCodec
from dreamloom.envs.codecs import Codec
from dreamloom.envs.layout import action_names

JOYSTICK = {"UP": "up", "DOWN": "down", "LEFT": "left", "RIGHT": "right", "FIRE": "fire"}
ARROWS = {2: ["left", "right"], 3: ["left", "down", "right"], 4: ["left", "down", "right", "up"]}
ATARI_RATE, DEFAULT_RATE = 60, 15
MAX_GROUP = 8  # sliders on screen at once
POSE_AXES = ("x", "y", "z", "roll", "pitch", "yaw")  # of DROID's `cartesian_position` and `cartesian_velocity`


def describe_controls(config: Config, spec: Spec, codec: Codec) -> dict[str, Any]:
    """Return `choices` with their keys for one discrete action, and `sliders` for any other space."""
    field = spec.action
    if len(field.classes) == 1:
        rom = atari.find_rom(config.env.id)
        names = atari.action_names(rom) if rom else []
        if len(names) == field.width:
            keys = [[JOYSTICK[part] for part in re.findall("|".join(JOYSTICK), name)] for name in names]
            return {"choices": [{"name": " ".join(each) or "nothing", "keys": each} for each in keys], "joystick": True}
        first, arrows = int(codec.low.flat[0]), ARROWS.get(field.width)
        names = action_names(config.env.id, field.width) or [f"action {first + n}" for n in range(field.width)]
        choices = [{"name": name, "keys": [arrows[n]] if arrows else []} for n, name in enumerate(names)]
        return {"choices": choices, "joystick": False}
    count = field.shape[0]
    known = spec.spaces.get("action_names") or action_names(config.env.id, count)
    resting = codec.encode(codec.nearest_to_zero(1))[0] if count else np.zeros(0)
    if isinstance(codec, CompositeActionCodec):
        # The resting class scores 0, so that raising another class's slider above the middle selects it.
        known, resting = codec.names, np.where(codec.is_score, resting.clip(max=0), resting)
    names = known or [f"action {index}" for index in range(count)]
    sliders = []
    for index, (name, low, high) in enumerate(zip(names, codec.low.ravel(), codec.high.ravel(), strict=True)):
        ends = [0, field.classes[index] - 1] if field.classes else [-1, 1]
        shown = [float(low), float(high)] if np.abs([low, high]).max() < 1e30 else ends
        sliders.append({"name": name, "ends": ends, "shown": shown, "rest": resting[index].item()})
    groups = group_sliders(names, spec.spaces.get("actions_per_step", 1))
    return {"sliders": sliders, "groups": groups, "integer": bool(field.classes)}


def column_label(column: str) -> str:
    """Turn `action.joint_velocity` into `joint velocity`."""
    return re.sub(r"^actions?[._/]", "", column).replace("_", " ")


def entry_labels(column: str, width: int) -> list[str]:
    if "cartesian" in column and width == len(POSE_AXES):
        return list(POSE_AXES)
    label = "joint" if "joint" in column else column_label(column)
    return [column_label(column)] if width == 1 else [f"{label} {index}" for index in range(width)]


def group_sliders(names: list[str], actions_per_step: int) -> list[dict[str, Any]]:
    """Group the action's entries by the recorded column that they came from: `NAME 0`, `NAME 1` and so on.

    A step of a recording may join several consecutive actions. One row then sets the same entry in all of them. A row
    that is a `position` stays where the last action put it. The others return to rest.
    """
    columns: list[tuple[str, list[int]]] = []
    for index, name in enumerate(names):
        column, _, number = name.rpartition(" ")
        if columns and columns[-1][0] == column and number == str(len(columns[-1][1])):
            columns[-1][1].append(index)
        else:
            columns.append((column if column and number == "0" else name, [index]))
    grouped: list[tuple[str, list[dict[str, Any]]]] = []
    single: list[dict[str, Any]] = []
    for column, indices in columns:
        width = len(indices) // actions_per_step if len(indices) % actions_per_step == 0 else len(indices)
        rows = [
            {"name": label, "indices": indices[entry::width], "position": "position" in column}
            for entry, label in enumerate(entry_labels(column, width))
        ]
        if width == 1:
            single += rows
        else:
            grouped.append((column_label(column), rows))
    if single:
        grouped.append((single[0]["name"] if len(single) == 1 else "other" if grouped else "action", single))
    groups = []
    for name, rows in grouped:
        for first in range(0, len(rows), MAX_GROUP):
            part = rows[first : first + MAX_GROUP]
            suffix = f" {first}–{first + len(part) - 1}" if len(rows) > MAX_GROUP else ""
            groups.append({"name": name + suffix, "rows": part})
    return groups


def natural_rate(config: Config, fps: float | None) -> float:
    """Return the steps per second of real time."""
    return fps or (ATARI_RATE / config.env.action_repeat if atari.find_rom(config.env.id) else DEFAULT_RATE)
