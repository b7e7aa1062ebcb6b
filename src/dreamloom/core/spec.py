"""The shapes and types of an environment's observations and actions as tensors."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Field:
    """One array. An image is uint8 [H, W, C], a vector float32 [D], and discrete values int64 [D].

    Entry d of a discrete field lies in [0, classes[d]). A continuous action is a vector in [-1, 1].
    A `fractional` image is float32, on the same scale of 0 to 255.

    `reading` and `axes` say what an observation means. A model may ignore them, and they take no part in equality.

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
    reading: str = dataclasses.field(default="", compare=False)
    axes: tuple[int, ...] = dataclasses.field(default=(), compare=False)

    @property
    def dtype(self) -> torch.dtype:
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
        if self.kind != "discrete":
            return values
        if len(self.classes) > 1:
            values = values + values.new_tensor([0, *itertools.accumulate(self.classes[:-1])])
        return torch.zeros(*values.shape[:-1], self.width, device=values.device).scatter(-1, values, 1.0)

    def argmax(self, scores: Tensor) -> Tensor:
        """Return the discrete values [..., D] with the highest scores [..., width]. It inverts `features`."""
        if len(set(self.classes)) == 1:
            return scores.unflatten(-1, (len(self.classes), -1)).argmax(-1)
        return torch.stack([part.argmax(-1) for part in scores.split(list(self.classes), -1)], -1)

    def random(self, count: int, allowed: Tensor | None = None) -> Tensor:
        """Sample uniform actions, [count, D]. With `allowed` [count, width], only among those, and on its device."""
        if allowed is not None:
            return self.argmax(torch.rand(count, self.width, device=allowed.device) + allowed)
        uniform = torch.rand(count, *self.shape)
        return (uniform * torch.tensor(self.classes)).long() if self.kind == "discrete" else 2 * uniform - 1


@dataclass(frozen=True)
class Spec:
    """The observation fields and the action. `spaces` describes their Gymnasium spaces, as `envs.layout` does."""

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
        return next((key for key, field in self.observations.items() if field.reading == "mask"), None)

    def allowed(self, observation: Mapping[str, Tensor]) -> Tensor | None:
        """Return which classes of the action a real or decoded observation allows, as bool [..., action.width].

        An entry of the action with no allowed class allows all. Returns None if the observation has no mask.
        """
        key = self.mask_key
        if key is None or key not in observation:
            return None
        entries = (observation[key] > 0.5).split(list(self.action.classes), -1)
        return torch.cat([entry | ~entry.any(-1, keepdim=True) for entry in entries], -1)

    @property
    def observation_bytes(self) -> int:
        return sum(math.prod(field.shape) * field.dtype.itemsize for field in self.observations.values())

    def describe(self) -> str:
        fields = self.observations | {"action": self.action}
        return ", ".join(f"{key} ({field.describe()})" for key, field in fields.items())

    def fitting(self, count: int) -> int:
        """Return `count`, lowered if that many observations would hold more than 32 million values."""
        values = sum(math.prod(field.shape) for field in self.observations.values())
        return max(min(count, 2**25 // values), 1)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Spec":
        def field(entry: dict[str, Any]) -> Field:
            later = entry.get("fractional", False), entry.get("reading", ""), tuple(entry.get("axes", ()))
            return Field(entry["kind"], tuple(entry["shape"]), tuple(entry["classes"]), *later)

        observations = {key: field(entry) for key, entry in data["observations"].items()}
        return cls(observations, field(data["action"]), data["spaces"], data["max_episode_steps"])
