"""The joint model's encoder and decoder, for any mix of observation fields."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.interfaces import Observation, State
from dreamloom.core.spec import Field, Spec
from dreamloom.models.codecs import CategoriesCodec, GridCodec, VectorsCodec
from dreamloom.models.joint.camera import CameraCodec

HEADS, HEAD_WIDTH = 4, 8
SLOPES = (1.0, 0.25, 0.05, 0.0)  # Each head's score has the bias −slope × the frame's age.


class FrameAttention(nn.Module):
    """The memory: attention pooling over a window of frames, with a linear bias toward recent ones, as in ALiBi."""

    def __init__(self, inputs: int, frames: int, size: int) -> None:
        super().__init__()
        self.frames, self.size = frames, size
        self.embed = nn.Linear(inputs, HEADS * HEAD_WIDTH)
        self.score = nn.Linear(HEADS * HEAD_WIDTH, HEADS, bias=False)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, size)
        self.slopes = nn.Buffer(torch.tensor(SLOPES), persistent=False)

    def forward(self, summaries: Tensor, mask: Tensor, count: int) -> Tensor:
        """Return the codes [B, count, size] at the last `count` of the frames [B, T, F]."""
        values, times = F.silu(self.embed(summaries)), torch.arange(summaries.shape[1], device=mask.device)
        age = times[-count:, None] - times
        bias = (-age * self.slopes[:, None, None]).masked_fill((age < 0) | (age >= self.frames), -1e9)
        scores = self.score(values).float().masked_fill(~mask[..., None], -1e4).mT[:, :, None] + bias
        pooled = scores.softmax(-1) @ values.unflatten(-1, (HEADS, -1)).transpose(1, 2).float()
        return self.out(pooled.transpose(1, 2).flatten(2)).float().tanh()


class Encoded(NamedTuple):
    latents: Tensor  # [B, T, D]
    inputs: list[Tensor]  # of each learned part, [B, T, ...], which its decoder reconstructs


class JointEncoder(nn.Module):
    """Encodes observations as one Markov state, and decodes it.

    The latent is [vectors, a code for each camera and grid, the memory's code, one-hot discrete values, motion].
    The vectors end with the positions of each camera's sprites, and their changes since the previous frame.
    Motion is each camera code's change, with the action between the two frames.
    A frame's latent depends on the `context` frames that end with it.
    """

    def __init__(
        self,
        spec: Spec,
        image_size: int,
        code: int,
        channels: int,
        width: int,
        memory: int,
        memory_size: int,
        sprites: int,
        shift: int,
    ) -> None:
        super().__init__()
        kinds: dict[str, dict[str, Field]] = {"vector": {}, "discrete": {}, "codes": {}, "image": {}}
        for key, field in spec.observations.items():
            kinds["codes" if field.role == "codes" else field.kind][key] = field
        cameras: dict[str, dict[str, Field]] = {}
        for key, field in kinds["image"].items():
            cameras.setdefault(key.rpartition(".")[0] if field.role == "frame" else key, {})[key] = field
        self.position_size = 2 * sprites * len(cameras)
        tracks = 2 * self.position_size
        self.vectors = VectorsCodec(kinds["vector"], tracks) if kinds["vector"] or tracks else None
        self.categories = CategoriesCodec(kinds["discrete"]) if kinds["discrete"] else None
        self.cameras = [CameraCodec(fields, image_size, code, channels, sprites, shift) for fields in cameras.values()]
        self.grids = [GridCodec(key, field, code, width) for key, field in kinds["codes"].items()]
        self.learned: Any = nn.ModuleList([*self.cameras, *self.grids])
        vectors, categories = (part.size if part else 0 for part in (self.vectors, self.categories))
        self.observed = vectors - tracks
        summaries = sum(part.summary_size for part in self.cameras) + sum(part.summary_size for part in self.grids)
        self.summary_size = self.observed + categories + summaries + spec.action.width
        self.memory = FrameAttention(self.summary_size, memory, memory_size) if memory > 1 else None
        self.camera_size, self.action_size = code * len(cameras), spec.action.width
        motion = self.camera_size + spec.action.width if cameras else 0
        self.sizes = [vectors, code * len(self.learned), memory_size if self.memory else 0, categories, motion]
        self.latent_shape = (1, sum(self.sizes))
        self.context = max(memory, 3 if cameras else 1)

    def initial_state(self, batch: int) -> State:
        """Return what `step` keeps of earlier frames. A `trace` is a camera's last brightness."""
        state = {f"trace_{index}": torch.zeros(batch, part.frame_size) for index, part in enumerate(self.cameras)}
        state["camera_codes"] = torch.zeros(batch, self.camera_size)
        state["positions"] = torch.zeros(batch, self.position_size)
        if self.memory:
            state["summaries"] = torch.zeros(batch, self.memory.frames, self.summary_size)
        started = torch.zeros(batch, self.context)  # 1 for each of the last frames that belongs to the episode
        return {name: value for name, value in state.items() if value.shape[1]} | {"started": started}

    def step(self, state: State, observation: Observation, previous_action: Tensor) -> tuple[Tensor, State]:
        """Encode one frame [B, ...] after those that `state` keeps. Return its latent and the next state."""
        started = torch.cat([state["started"][:, 1:], torch.ones_like(state["started"][:, :1])], 1)
        frames, following = [part.read(observation) for part in self.learned], {"started": started}
        running, inputs, tracks, motion = state["started"][:, -1:], [], [], []
        for index, (camera, frame) in enumerate(zip(self.cameras, frames, strict=False)):
            following[f"trace_{index}"] = brightness = camera.brightness(frame)
            inputs.append(camera.inputs(frame, state[f"trace_{index}"].where(running > 0, brightness)))
        inputs += [grid.inputs(grid.read(observation)) for grid in self.grids]
        codes = [part.encode(values) for part, values in zip(self.learned, inputs, strict=True)]
        if self.position_size:
            now = following["positions"] = self._positions(inputs)
            tracks = [now, (now - state["positions"]) * running]
        vectors, categories = self._plain(observation, tracks)
        if self.camera_size:
            now = following["camera_codes"] = torch.cat(codes, -1)[:, : self.camera_size]
            motion = [(now - state["camera_codes"]) * running, previous_action]
        if self.memory:
            summary = self._summary(vectors, categories, frames, previous_action)
            following["summaries"] = torch.cat([state["summaries"][:, 1:], summary[:, None]], 1)
            codes.append(self.memory(following["summaries"], started[:, -self.memory.frames :] > 0, 1)[:, 0])
        return torch.cat([*vectors, *codes, *categories, *motion], -1), following

    def sequence(self, frames: Observation, actions: Tensor, mask: Tensor, count: int, update: bool = False) -> Encoded:
        """Encode the last `count` of the frames [B, T, ...]. `actions` [B, T, A] are those that led to them."""
        read, inputs, length = [part.read(frames) for part in self.learned], [], count + bool(self.cameras)
        for camera, values in zip(self.cameras, read, strict=False):
            previous = camera.brightness(values[:, -length - 1 : -1])
            inputs.append(camera.inputs(values[:, -length:].flatten(0, 1), previous.flatten(0, 1), update))
        inputs += [grid.inputs(grid.read(frames)[:, -length:].flatten(0, 1), update) for grid in self.grids]
        codes = [part.encode(each).unflatten(0, (-1, length)) for part, each in zip(self.learned, inputs, strict=True)]
        tracks = []
        if self.position_size:
            positions = self._positions(inputs).unflatten(0, (-1, length))
            earlier = mask.shape[1] - count  # frames whose positions nothing reads
            tracks = [F.pad(each, (0, 0, earlier, 0)) for each in (positions[:, 1:], positions.diff(dim=1))]
        if update and self.vectors:
            self.vectors.update(self.vectors.join(frames, tracks)[:, -count:].flatten(0, 1))
        vectors, categories = self._plain(frames, tracks)
        inputs = [each.unflatten(0, (-1, length))[:, -count:] for each in inputs]
        motion = [torch.cat(codes, -1)[..., : self.camera_size].diff(dim=1), actions] if self.camera_size else []
        if self.memory:
            codes.append(self.memory(self._summary(vectors, categories, read, actions), mask, count))
        return Encoded(torch.cat([each[:, -count:] for each in (*vectors, *codes, *categories, *motion)], -1), inputs)

    def reconstruction_error(self, encoded: Encoded) -> Tensor:
        """Return the mean error of decoding every other frame, summed over the cameras and grids."""
        codes = encoded.latents.split(self.sizes, 2)[1].chunk(len(self.learned), 2)
        errors = [
            part.errors(code[:, ::2].flatten(0, 1), inputs[:, ::2].flatten(0, 1)).mean()
            for part, code, inputs in zip(self.learned, codes, encoded.inputs, strict=True)
        ]
        return torch.stack(errors).sum()

    def sprite_error(self, encoded: Encoded) -> Tensor:
        """Return the sprites' loss on each sequence's last two frames, summed over the cameras."""
        errors = [part.sprite_error(each[:, -2:]) for part, each in zip(self.cameras, encoded.inputs, strict=False)]
        return torch.stack(errors).sum()

    def encode(self, observation: Observation) -> Tensor:
        """Return the latents [B, 1, D] of frames that each begin an episode."""
        first = next(iter(observation.values()))
        state = {name: value.to(first.device) for name, value in self.initial_state(len(first)).items()}
        return self.step(state, observation, torch.zeros(len(first), self.action_size, device=first.device))[0][:, None]

    def decode(self, latents: Tensor) -> Observation:
        vectors, codes, _, categories, _ = latents.flatten(1).split(self.sizes, 1)
        fields, tracks = self.vectors.decode(vectors) if self.vectors else ({}, vectors)
        fields |= self.categories.decode(categories) if self.categories else {}
        size = self.position_size // max(len(self.cameras), 1)
        for index, code in enumerate(codes.chunk(len(self.learned), 1) if self.learned else ()):
            positions = [tracks[:, index * size : (index + 1) * size]] if index < len(self.cameras) else []
            fields |= self.learned[index].decode(code, *positions)
        return fields

    def _positions(self, inputs: list[Tensor]) -> Tensor:
        return torch.cat([part.positions(each) for part, each in zip(self.cameras, inputs, strict=False)], 1)

    def _plain(self, observation: Observation, tracks: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        vectors = [self.vectors.encode(self.vectors.join(observation, tracks))] if self.vectors else []
        return vectors, [self.categories.encode(observation)] if self.categories else []

    def _summary(self, vectors: list[Tensor], categories: list[Tensor], frames: list[Tensor], action: Tensor) -> Tensor:
        """Return what the memory reads of each frame."""
        summaries = [part.summary(values) for part, values in zip(self.learned, frames, strict=True)]
        return torch.cat([*(each[..., : self.observed] for each in vectors), *categories, *summaries, action], -1)
