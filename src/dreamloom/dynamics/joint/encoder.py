"""The joint model's encoder and decoder, for any mix of observation fields."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dreamloom.core.batched import Observation
from dreamloom.core.interfaces import State
from dreamloom.core.spec import Field, Spec
from dreamloom.dynamics.joint.camera import Camera
from dreamloom.dynamics.joint.grid import Grid
from dreamloom.dynamics.joint.memory import Memory
from dreamloom.dynamics.joint.plain import Categories, Vectors


class Encoded(NamedTuple):
    latents: Tensor  # [B, T, D]
    inputs: list[Tensor]  # of each learned part, [B, T, ...], which its decoder reconstructs


class Encoder(nn.Module):
    """The latent is [vectors, a code for each camera and grid, the memory's code, one-hot discrete values, motion].

    Motion is each camera code's change since the previous frame, with the action between the two.
    A frame's latent depends on the `context` frames that end with it.
    """

    def __init__(
        self, spec: Spec, image_size: int, code: int, channels: int, width: int, memory: int, memory_size: int
    ) -> None:
        super().__init__()
        kinds: dict[str, dict[str, Field]] = {"vector": {}, "discrete": {}, "codes": {}, "image": {}}
        for key, field in spec.observations.items():
            kinds["codes" if field.reading == "codes" else field.kind][key] = field
        cameras: dict[str, dict[str, Field]] = {}
        for key, field in kinds["image"].items():
            cameras.setdefault(key.rpartition(".")[0] if field.reading == "frame" else key, {})[key] = field
        self.vectors = Vectors(kinds["vector"]) if kinds["vector"] else None
        self.categories = Categories(kinds["discrete"]) if kinds["discrete"] else None
        learned: list[Camera | Grid] = [Camera(fields, image_size, code, channels) for fields in cameras.values()]
        learned += [Grid(key, field, code, width) for key, field in kinds["codes"].items()]
        self.learned: Any = nn.ModuleList(learned)
        vectors, categories = (part.size if part else 0 for part in (self.vectors, self.categories))
        self.summary_size = vectors + categories + sum(part.summary_size for part in learned) + spec.action.width
        self.memory = Memory(self.summary_size, memory, memory_size) if memory > 1 else None
        self.camera_size, self.action_size = code * len(cameras), spec.action.width
        motion = self.camera_size + spec.action.width if cameras else 0
        self.sizes = [vectors, code * len(self.learned), memory_size if self.memory else 0, categories, motion]
        self.latent_shape = (1, sum(self.sizes))
        self.context = max(memory, 3 if cameras else 1)

    def initial_state(self, batch: int) -> State:
        state = {f"trace_{index}": torch.zeros(batch, part.frame_size) for index, part in enumerate(self.learned)}
        state["camera_codes"] = torch.zeros(batch, self.camera_size)
        if self.memory:
            state["summaries"] = torch.zeros(batch, self.memory.frames, self.summary_size)
        started = torch.zeros(batch, self.context)  # 1 for each of the last frames that belongs to the episode
        return {name: value for name, value in state.items() if value.shape[1]} | {"started": started}

    def step(self, state: State, observation: Observation, previous_action: Tensor) -> tuple[Tensor, State]:
        """Encode one frame [B, ...] after those that `state` keeps. Return its latent and the next state."""
        started = torch.cat([state["started"][:, 1:], torch.ones_like(state["started"][:, :1])], 1)
        vectors, categories = self._plain(observation)
        frames, codes, following = [part.read(observation) for part in self.learned], [], {"started": started}
        for index, (part, frame) in enumerate(zip(self.learned, frames, strict=True)):
            trace, name = part.trace(frame), f"trace_{index}"
            if part.frame_size:
                following[name], trace = trace, state[name].where(state["started"][:, -1:] > 0, trace)
            codes.append(part.encode(part.inputs(frame, trace)))
        motion = []
        if self.camera_size:
            now = following["camera_codes"] = torch.cat(codes, -1)[:, : self.camera_size]
            motion = [(now - state["camera_codes"]) * state["started"][:, -1:], previous_action]
        if self.memory:
            summary = torch.cat([*vectors, *categories, *self._summaries(frames), previous_action], -1)
            following["summaries"] = torch.cat([state["summaries"][:, 1:], summary[:, None]], 1)
            codes.append(self.memory(following["summaries"], started[:, -self.memory.frames :] > 0, 1)[:, 0])
        return torch.cat([*vectors, *codes, *categories, *motion], -1), following

    def sequence(self, frames: Observation, actions: Tensor, mask: Tensor, count: int, update: bool = False) -> Encoded:
        """Encode the last `count` of the frames [B, T, ...]. `actions` [B, T, A] are those that led to them."""
        if update and self.vectors:
            self.vectors.update(self.vectors.join(frames)[:, -count:].flatten(0, 1))
        vectors, categories = self._plain(frames)
        read, codes, inputs = [part.read(frames) for part in self.learned], [], []
        length = count + bool(self.camera_size)
        for part, values in zip(self.learned, read, strict=True):
            previous = part.trace(values[:, -length - 1 : -1] if part.frame_size else values[:, -length:])
            found = part.inputs(values[:, -length:].flatten(0, 1), previous.flatten(0, 1), update)
            codes.append(part.encode(found).unflatten(0, (-1, length)))
            inputs.append(found.unflatten(0, (-1, length))[:, -count:])
        motion = [torch.cat(codes, -1)[..., : self.camera_size].diff(dim=1), actions] if self.camera_size else []
        if self.memory:
            codes.append(
                self.memory(torch.cat([*vectors, *categories, *self._summaries(read), actions], -1), mask, count)
            )
        return Encoded(torch.cat([each[:, -count:] for each in (*vectors, *codes, *categories, *motion)], -1), inputs)

    def reconstruction_error(self, encoded: Encoded) -> Tensor:
        """Return the mean error of decoding every other frame, summed over the cameras and grids."""
        codes = encoded.latents.split(self.sizes, 2)[1].chunk(len(self.learned), 2)
        errors = [
            part.errors(code[:, ::2].flatten(0, 1), inputs[:, ::2].flatten(0, 1)).mean()
            for part, code, inputs in zip(self.learned, codes, encoded.inputs, strict=True)
        ]
        return torch.stack(errors).sum()

    def encode(self, observation: Observation) -> Tensor:
        """Return the latents [B, 1, D] of frames that each begin an episode."""
        first = next(iter(observation.values()))
        state = {name: value.to(first.device) for name, value in self.initial_state(len(first)).items()}
        return self.step(state, observation, torch.zeros(len(first), self.action_size, device=first.device))[0][:, None]

    def decode(self, latents: Tensor) -> Observation:
        vectors, codes, _, categories, _ = latents.flatten(1).split(self.sizes, 1)
        fields = self.vectors.decode(vectors) if self.vectors else {}
        fields |= self.categories.decode(categories) if self.categories else {}
        for part, code in zip(self.learned, codes.chunk(len(self.learned), 1) if self.learned else (), strict=True):
            fields |= part.decode(code)
        return fields

    def _plain(self, observation: Observation) -> tuple[list[Tensor], list[Tensor]]:
        vectors = [self.vectors.encode(self.vectors.join(observation))] if self.vectors else []
        return vectors, [self.categories.encode(observation)] if self.categories else []

    def _summaries(self, frames: list[Tensor]) -> list[Tensor]:
        return [part.summary(values) for part, values in zip(self.learned, frames, strict=True)]
