"""An observation as one flat vector: its pixels, and then its other fields."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation, without_padding
from dreamloom.core.spec import Spec


class PixelLayout:
    """The *frame* holds all cameras along its channels, in [−1, 1] and padded to one size. The *vector* is the rest."""

    def __init__(self, spec: Spec) -> None:
        if not spec.cameras:
            raise UserError(
                f"DIAMOND needs a camera, but the fields are {spec.describe()}. "
                "Set env.pixels=true, or use the recipe 'control'."
            )
        self.cameras = {key: spec.observations[key] for key in spec.cameras}
        self.others = {key: field for key, field in spec.observations.items() if key not in self.cameras}
        heights, widths, self.colours = zip(*(field.shape for field in self.cameras.values()), strict=True)
        self.frame_shape = (max(heights), max(widths), sum(self.colours))
        self.vector_size = sum(field.width for field in self.others.values())
        self.size = math.prod(self.frame_shape) + self.vector_size

    def read(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """Return the frames [..., H, W, C] and the vectors [..., D] of observations."""
        (height, width, _), views = self.frame_shape, []
        for key, field in self.cameras.items():
            padding = (0, 0, 0, width - field.shape[1], 0, height - field.shape[0])
            views.append(F.pad(without_padding(observation, key), padding))
        frames = torch.cat(views, -1) / 127.5 - 1
        parts = [field.features(without_padding(observation, key)) for key, field in self.others.items()]
        return frames, torch.cat([frames[..., 0, 0, :0], *parts], -1)

    def observation(self, frames: Tensor, vectors: Tensor) -> Observation:
        """Invert `read`, for a batch."""
        fields = {}
        for (key, field), view in zip(self.cameras.items(), frames.split(self.colours, 3), strict=True):
            values = (127.5 * (view[:, : field.shape[0], : field.shape[1]] + 1)).clamp(0, 255)
            fields[key] = values if field.fractional else values.round().to(field.dtype)
        for key, field in self.others.items():
            part, vectors = vectors[:, : field.width], vectors[:, field.width :]
            fields[key] = field.argmax(part) if field.classes else part
        return fields

    def join(self, frames: Tensor, vectors: Tensor) -> Tensor:
        return torch.cat([frames.flatten(-3), vectors], -1)

    def split(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        pixels = self.size - self.vector_size
        return latents[..., :pixels].unflatten(-1, self.frame_shape), latents[..., pixels:]
