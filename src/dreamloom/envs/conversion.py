"""Converting recorded actions and states to the names, order and scale that another run was trained with."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from dreamloom.core.errors import UserError
from dreamloom.core.spec import Spec
from dreamloom.envs import layout
from dreamloom.envs.actions import action_misfit, stored_action_codec


class Conversion:
    """Converts batches of fields from one spec to another. Raises `UserError` with the cause if they do not fit.

    Entries are matched by name, or by position where one side names none. A lone field matches under any name.
    """

    def __init__(self, source: Spec, target: Spec, any_frame_size: bool = False) -> None:
        self.spec, own, theirs = target, source.observations, target.observations
        self.keys = dict(zip(theirs, own if len(own) == len(theirs) == 1 else theirs, strict=True))
        if set(self.keys.values()) != own.keys():
            raise UserError(f"the observations are {sorted(own)}, against {sorted(theirs)}")
        self.orders = {
            key: _order(source.entry_names(name), target.entry_names(key), f"the entries of '{name}'")
            for key, name in self.keys.items()
        }
        fields = {
            key: theirs[key] if any_frame_size and name in source.cameras and key in target.cameras else own[name]
            for key, name in self.keys.items()
        }
        renamed = {key: source.spaces.get("renamed", {}).get(name, name) for key, name in self.keys.items()}
        matched = Spec(fields, source.action, {"observation": source.spaces["observation"], "renamed": renamed})
        if cause := matched.observation_difference(target):
            raise UserError(cause)
        if source.spaces.get("actions_per_step", 1) != target.spaces.get("actions_per_step", 1):
            raise UserError("a step joins another number of recorded actions")
        self.source, self.target = stored_action_codec(source), stored_action_codec(target)
        components = [each.spaces.get("action_components") for each in (source, target)]
        names = components if all(components) else [source.entry_names(), target.entry_names()]
        self.order = _order(names[0], names[1], "the actions")
        self._words = _word_tables(source, target)
        if cause := action_misfit(self.source, self.target, self.order):
            raise UserError(cause)

    def source_observation(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Convert in the other direction, as a policy of the source needs."""
        orders = {key: np.argsort(order) if isinstance(order, list) else order for key, order in self.orders.items()}
        return {name: fields[key][..., orders[key]] for key, name in self.keys.items()}

    def action(self, values: np.ndarray) -> np.ndarray:
        units = self.source.decode(values).reshape(len(values), -1)
        for entry, table in self._words.items():
            units[:, entry] = table[np.rint(units[:, entry]).astype(int)]
        return self.target.encode(units[:, 0] if units.dtype == object else units[:, self.order])

    def episode(self, arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Convert rows of a stored episode, and its metadata. Actions that the episode lacks stay zero."""
        known = np.zeros(arrays["action"].shape[1], bool)
        for start, stop in metadata.get("actions", [(0, len(known))]):
            known[start:stop] = True
        known = known[self.order]
        orders = {f"observation/{self.keys[key]}": order for key, order in self.orders.items()}
        arrays = {name: values[..., orders.get(name, slice(None))] for name, values in arrays.items()}
        ranges = np.flatnonzero(np.diff(known, prepend=False, append=False)).reshape(-1, 2).tolist()
        metadata = metadata | ({"actions": ranges} if "actions" in metadata else {})
        return arrays | {"action": self.action(arrays["action"]) * known}, metadata


def aligned(spec: Spec, trained: Spec) -> Spec:
    """Return the spec of recordings with the order and the action scale of `trained`, and room for both ranges.

    Frames keep their size. Raises `UserError` with the cause if the two do not fit.
    """
    conversion = Conversion(spec, trained, any_frame_size=True)
    keys, names = conversion.keys, trained.spaces.get("observation_names", {})
    dropped = "action_limits" if conversion.order == slice(None) else "action"
    spaces = {key: value for key, value in spec.spaces.items() if not key.startswith(dropped)}
    spaces |= {key: value for key, value in trained.spaces.items() if key.startswith("action")}
    spaces["observation_names"] = spec.spaces.get("observation_names", {}) | {keys[key]: names[key] for key in names}
    fields = {name: spec.observations[name] for name in keys.values()}
    # The run goes on taking states and giving actions in the order of its own data.
    earlier = spec.spaces.get("observation_order", {})
    orders = {keys[key]: _then(earlier.get(keys[key]), order) for key, order in conversion.orders.items()}
    spaces["observation_order"] = {key: order for key, order in orders.items() if order}
    spaces["action_order"] = _then(spec.spaces.get("action_order"), conversion.order)
    spaces = {key: value for key, value in spaces.items() if value or not key.endswith("_order")}
    own, theirs = conversion.source, conversion.target
    if isinstance(scale := layout.rebuild(spaces["action"]), Box) and not theirs.field.classes:
        low, high = (end.ravel()[conversion.order].reshape(scale.shape) for end in (own.low, own.high))
        low, high = np.minimum(low, theirs.low), np.maximum(high, theirs.high)
        # An entry that never varied was always −1 to the weights, so it can take any scale that starts there.
        scale.high = np.where(scale.low < scale.high, scale.high, scale.low + high - low).astype(scale.dtype)
        limits = Box(low.astype(scale.dtype), high.astype(scale.dtype), dtype=scale.low.dtype.type)
        spaces["action"] = layout.describe(scale)
        spaces |= {} if (limit := layout.describe(limits)) == spaces["action"] else {"action_limits": limit}
    result = dataclasses.replace(spec, observations=fields, spaces=spaces)
    return dataclasses.replace(result, action=stored_action_codec(result).field)


def _order(own: list[str] | None, theirs: list[str] | None, subject: str) -> list[int] | slice:
    """Return the index that puts entries named `own` in the order of `theirs`."""
    if not own or not theirs or own == theirs:
        return slice(None)
    if sorted(own) != sorted(theirs) or len(set(own)) < len(own):
        raise UserError(f"{subject} are named {own}, against {theirs}")
    return list(map(own.index, theirs))


def _then(first: list[int] | None, second: list[int] | slice) -> list[int] | None:
    """Return the permutation that applies `first` and then `second`. None stands for no change."""
    if isinstance(second, slice):
        return first
    return [first[index] for index in second] if first else second


def _word_tables(source: Spec, target: Spec) -> dict[int, np.ndarray]:
    """Return the target's class for each of the source's, for each entry of the action whose classes are words."""
    own, theirs = (each.spaces.get("action_words", {}) for each in (source, target))
    if own.keys() != theirs.keys() or any(set(own[name]) - set(theirs[name]) for name in own):
        raise UserError(f"the actions' words are {own or 'numbers'}, against {theirs or 'numbers'}")
    names = source.spaces.get("action_names", [])
    return {names.index(name): np.array([theirs[name].index(word) for word in own[name]]) for name in own}
