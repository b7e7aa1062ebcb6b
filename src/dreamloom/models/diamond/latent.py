"""An observation as one flat vector: its pixels, and then its other fields."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Observation, without_padding
from dreamloom.core.spec import Spec
from dreamloom.nn.pixels import resized


def _fitted(sides: tuple[int, ...], limit: int) -> list[int]:
    return [max(round(side * min(limit / max(sides), 1)), 1) for side in sides]


class PixelLayout:
    """The *frame* holds all cameras along its channels, in [−1, 1]. The *vector* holds the other fields.

    A camera is shrunk until its longer side is at most `image_size`, and padded to the size of the largest.
    """

    def __init__(self, spec: Spec, image_size: int) -> None:
        if not spec.cameras:
            raise UserError(
                f"DIAMOND needs a camera, but the fields are {spec.describe()}. "
                "Set env.pixels=true, or use the recipe 'control'."
            )
        self.cameras = {key: spec.observations[key] for key in spec.cameras}
        self.others = {key: field for key, field in spec.observations.items() if key not in self.cameras}
        self.sizes = {key: _fitted(field.shape[:2], image_size) for key, field in self.cameras.items()}
        self.colours = [field.shape[2] for field in self.cameras.values()]
        heights, widths = zip(*self.sizes.values(), strict=True)
        self.frame_shape = (max(heights), max(widths), sum(self.colours))
        self.vector_size = sum(field.width for field in self.others.values())
        self.size = math.prod(self.frame_shape) + self.vector_size

    def read(self, observation: Observation) -> tuple[Tensor, Tensor]:
        """Return the frames [..., H, W, C] and the vectors [..., D] of observations."""
        (height, width, _), views = self.frame_shape, []
        for key, size in self.sizes.items():
            view = without_padding(observation, key) / 127.5
            view = resized(view.flatten(0, -4), size).unflatten(0, view.shape[:-3])
            views.append(F.pad(view, (0, 0, 0, width - size[1], 0, height - size[0])))
        frames = torch.cat(views, -1) - 1
        parts = [field.features(without_padding(observation, key)) for key, field in self.others.items()]
        return frames, torch.cat([frames[..., 0, 0, :0], *parts], -1)

    def observation(self, frames: Tensor, vectors: Tensor) -> Observation:
        """Invert `read`, for a batch."""
        fields = {}
        for (key, field), view in zip(self.cameras.items(), frames.split(self.colours, 3), strict=True):
            height, width = self.sizes[key]
            values = (127.5 * (resized(view[:, :height, :width], field.shape[:2]) + 1)).clamp(0, 255)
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
