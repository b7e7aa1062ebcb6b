"""The shapes and types of an environment's observations and actions as tensors.

The methods that need torch import it, so that `data inspect` does not wait for it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Bounds = tuple[np.ndarray, np.ndarray]
BRIGHTNESS_RANGES = {(0, 1), (0, 255)}  # Both run from black to white.


@dataclass(frozen=True)
class Field:
    """One array. An image is uint8 [H, W, C], a vector float32 [D], and discrete values int64 [D].

    Entry d of a discrete field lies in [0, classes[d]). A continuous action is a vector in [-1, 1].
    An action that keeps the scale of loaded weights has its own `limits`, a low and a high vector on that scale.
    A `fractional` image is float32, on the same scale of 0 to 255.

    `role` and `axes` say what an observation means. A model may ignore them, and they take no part in equality.

    - "codes": a vector of category codes from 0 to 255, flattened from `axes` (H, W, C).
    - "window": a vector of T steps of F features, flattened from `axes` (T, F).
    - "frame": an image that is one frame of a stack.
    - "depth": an image of distances.
    - "mask": 1 for each allowed class of the action, and 0 for the others.
    """

    kind: Literal["image", "vector", "discrete"]
    shape: tuple[int, ...]
    classes: tuple[int, ...] = ()
    fractional: bool = False
    role: str = dataclasses.field(default="", compare=False)
    axes: tuple[int, ...] = dataclasses.field(default=(), compare=False)
    limits: tuple[tuple[float, ...], ...] = dataclasses.field(default=(), compare=False)

    @property
    def dtype(self) -> torch.dtype:
        import torch

        image = torch.float32 if self.fractional else torch.uint8
        return {"image": image, "vector": torch.float32, "discrete": torch.int64}[self.kind]

    @property
    def width(self) -> int:
        """The size of `features`."""
        return sum(self.classes) if self.kind == "discrete" else self.shape[0]

    def describe(self) -> str:
        size = f"of {'×'.join(map(str, self.classes))}" if 0 < len(self.classes) < 5 else "×".join(map(str, self.shape))
        return f"{self.kind} {size}"

    def features(self, values: Tensor) -> Tensor:
        """Convert values [..., D] to a network's input: concatenated one-hot codes, or the vector itself."""
        import torch

        from dreamloom.core.devices import constant

        if self.kind != "discrete":
            return values
        if len(self.classes) > 1:
            values = values + constant([0, *itertools.accumulate(self.classes[:-1])], values)
        return torch.zeros(*values.shape[:-1], self.width, device=values.device).scatter(-1, values, 1.0)

    def argmax(self, scores: Tensor) -> Tensor:
        """Return the discrete values [..., D] with the highest scores [..., width]. It inverts `features`."""
        import torch

        if len(set(self.classes)) == 1:
            return scores.unflatten(-1, (len(self.classes), -1)).argmax(-1)
        return torch.stack([part.argmax(-1) for part in scores.split(list(self.classes), -1)], -1)

    def random(self, count: int, allowed: Tensor | None = None) -> Tensor:
        """Sample uniform actions, [count, D]. With `allowed` [count, width], only among those, and on its device."""
        import torch

        if allowed is not None:
            return self.argmax(torch.rand(count, self.width, device=allowed.device) + allowed)
        uniform = torch.rand(count, *self.shape)
        if self.limits:
            low, high = uniform.new_tensor(self.limits)
            return low.lerp(high, uniform)
        return (uniform * torch.tensor(self.classes)).long() if self.kind == "discrete" else 2 * uniform - 1

    def clip(self, action: Tensor) -> Tensor:
        """Clip a continuous action [..., D] to its limits, and leave a discrete one."""
        if self.limits:
            from dreamloom.core.devices import constant

            return action.clamp(*(constant(bound, action) for bound in self.limits))
        return action.clamp(-1, 1) if action.is_floating_point() else action


@dataclass(frozen=True)
class Spec:
    """The observation fields and the action. `spaces` describes their Gymnasium spaces, as `envs.layout` does.

    For recordings, `spaces` also holds `action_names`, `observation_names` and the like (docs/formats.md).
    Equal specs have equal shapes. `difference` also compares what their numbers mean.
    """

    observations: dict[str, Field]
    action: Field
    spaces: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    max_episode_steps: int | None = dataclasses.field(default=None, compare=False)

    @property
    def cameras(self) -> list[str]:
        return [key for key, field in self.observations.items() if field.kind == "image"]

    @property
    def mask_key(self) -> str | None:
        """The name of the observation field that holds the action mask, if there is one."""
        return next((key for key, field in self.observations.items() if field.role == "mask"), None)

    def allowed(self, observation: Mapping[str, Tensor]) -> Tensor | None:
        """Return which classes of the action a real or decoded observation allows, as bool [..., action.width].

        An entry of the action with no allowed class allows all. Returns None if the observation has no mask.
        """
        import torch

        key = self.mask_key
        if key is None or key not in observation:
            return None
        entries = (observation[key] > 0.5).split(list(self.action.classes), -1)
        return torch.cat([entry | ~entry.any(-1, keepdim=True) for entry in entries], -1)

    def reordered(self, fields: Mapping[str, Any], back: bool = False) -> dict[str, Any]:
        """Put each field's entries from the data's order into that of the loaded weights, or `back`."""
        orders = self.spaces.get("observation_order", {})
        orders = {key: np.argsort(order).tolist() if back else order for key, order in orders.items()}
        return {key: value[..., orders[key]] if key in orders else value for key, value in fields.items()}

    @property
    def observation_bytes(self) -> int:
        return sum(math.prod(field.shape) * field.dtype.itemsize for field in self.observations.values())

    def describe(self) -> str:
        fields = self.observations | {"action": self.action}
        return ", ".join(f"{key} ({field.describe()})" for key, field in fields.items())

    def difference(self, other: Spec) -> str | None:
        """Return why the same stored numbers would mean other things under the two specs, or None if they would not.

        The cause is a phrase such as "the action's range is [-5, 5], against [-1, 1]", with this spec's value first.
        """
        found = self.observation_difference(other) or _first_difference(self._action_meaning(), other._action_meaning())
        return found or (None if self == other else "the numbers of classes differ")

    def observation_difference(self, other: Spec) -> str | None:
        return _first_difference(self._observation_meaning(), other._observation_meaning())

    def entry_names(self, key: str | None = None) -> list[str] | None:
        """Return the names of the entries of a field or else of the action, or None if they are only numbered."""
        names = self.spaces.get("observation_names", {}).get(key) if key else self.spaces.get("action_names")
        if not names or names in (["action"], ["actions"], [key]):
            return None
        return None if names == [f"{names[0][:-2]} {index}" for index in range(len(names))] else list(names)

    def _action_meaning(self) -> dict[str, Any]:
        parts = dict(_leaf_bounds(self.spaces.get("action", {})))
        return {
            "the action is": self.action.describe(),
            "the action's parts are": list(parts) or None,
            "the actions are named": self.entry_names(),
            "the actions' components are": self.spaces.get("action_components"),
            "the actions' words are": self.spaces.get("action_words", {}),
            "the number of actions in a step is": self.spaces.get("actions_per_step"),
        } | {f"the range of the action {name}".strip() + " is": _ranges(*ends) for name, ends in parts.items()}

    def _observation_meaning(self) -> dict[str, Any]:
        meaning: dict[str, Any] = {"the observations are": sorted(self.observations)}
        leaves = dict(_leaf_bounds(self.spaces.get("observation", {})))
        for key, field in self.observations.items():
            meaning[f"'{key}' is"] = field.describe() + " of floats" * field.fractional
            meaning[f"the entries of '{key}' are named"] = self.entry_names(key)
            source = self.spaces.get("renamed", {}).get(key, key)
            for name, (low, high) in leaves.items():
                if field.kind != "vector" and f"{source}.".startswith(f"{name or 'observation'}."):
                    brightness = field.kind == "image" and field.role != "depth"
                    usual = brightness and (low.min(), high.max()) in BRIGHTNESS_RANGES
                    meaning[f"the range of '{key}' is"] = "black to white" if usual else _ranges(low, high)
        return meaning

    def fitting(self, count: int, limit: int = 2**25) -> int:
        """Return `count`, lowered if that many observations would hold more than `limit` values."""
        values = sum(math.prod(field.shape) for field in self.observations.values())
        return max(min(count, limit // values), 1)

    def to_json(self) -> dict[str, Any]:
        def stored(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {"reading" if key == "role" else key: value for key, value in items if value or key != "limits"}

        return dataclasses.asdict(self, dict_factory=stored)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Spec:
        def field(entry: dict[str, Any]) -> Field:
            values = {"role" if key == "reading" else key: value for key, value in entry.items()}
            return Field(
                **{each.name: _tuples(values[each.name]) for each in dataclasses.fields(Field) if each.name in values}
            )

        observations = {key: field(entry) for key, entry in data["observations"].items()}
        return cls(observations, field(data["action"]), data["spaces"], data["max_episode_steps"])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _leaf_bounds(space: dict[str, Any], name: str = "") -> Iterator[tuple[str, Bounds]]:
    """Yield the dotted name and the flat bounds of each array in the description of a Gymnasium space."""
    if "spaces" in space:
        for key, child in space["spaces"] if space["type"] == "Dict" else enumerate(space["spaces"]):
            yield from _leaf_bounds(child, f"{name}.{key}".removeprefix("."))
    elif "low" in space:
        yield name, (np.array(space["low"], float).ravel(), np.array(space["high"], float).ravel())
    elif "start" in space:
        start = np.ravel(space["start"])
        yield name, (start, start + np.ravel(space.get("nvec") or space["n"]) - 1)


def _ranges(low: np.ndarray, high: np.ndarray) -> str:
    """Format bounds to float32's precision, with one range for a run of equal ones."""
    ends = np.stack(np.broadcast_arrays(low, high), 1) + 0.0
    changes = np.flatnonzero(np.r_[True, (ends[1:] != ends[:-1]).any(1)][: len(ends)])
    return ", ".join(f"[{ends[i, 0]:.7g}, {ends[i, 1]:.7g}]" + (f" from entry {i}" if i else "") for i in changes)


def _first_difference(own: dict[str, Any], other: dict[str, Any]) -> str | None:
    """Describe the first value that both dicts state, and on which they differ."""
    for subject, value in own.items():
        if None not in (value, theirs := other.get(subject)) and value != theirs:
            return f"{subject} {value!s:.300}, against {theirs!s:.300}"
    return None
