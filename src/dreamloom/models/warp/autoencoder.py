"""The warp model's autoencoder: one small code for all cameras, from which it draws a coarse sketch of each."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.interfaces import Observation, real_key, without_padding
from dreamloom.core.spec import Field, Spec
from dreamloom.nn.blocks import RunningMoments, mlp, normalised, snapshot, zeroed
from dreamloom.nn.pixels import Conv, depth_to_space, scaled, shrunk

SKETCH_SIDE, CELL, CHANNELS = 64, 8, 32
RATE = 0.002
COARSE_SIDE, REFIT_UPDATES = 4, 300


def as_floats(images: Tensor) -> Tensor:
    """Convert a field [..., H, W, C] to [..., C, H, W] in [0, 1]."""
    return images.movedim(-1, -3).contiguous() / 255


def as_field(images: Tensor, field: Field) -> Tensor:
    values = 255 * images.movedim(-3, -1).clamp(0, 1)
    return values if field.fractional else values.round().to(field.dtype)


def has_field(observation: Observation, key: str, dims: int) -> Tensor:
    """Return whether each observation has the field, given the number of leading dimensions."""
    values, mask = observation[key], observation.get(real_key(key))
    return values.new_ones(values.shape[:dims], dtype=torch.bool) if mask is None else mask.flatten(dims)[..., 0]


class Sketcher(nn.Module):
    """One camera's encoder and decoder. Both work on the difference from the camera's mean frame."""

    def __init__(self, field: Field, width: int) -> None:
        super().__init__()
        *sides, channels = field.shape
        shrink = min(SKETCH_SIDE / max(sides), 1)
        self.grid = [max(round(side * shrink / CELL), 1) for side in sides]
        self.size, cells = [CELL * side for side in self.grid], math.prod(self.grid) * CHANNELS
        self.sums = nn.Buffer(torch.zeros(channels, *self.size))
        self.count = nn.Buffer(torch.zeros(()))
        self.encoder = nn.Sequential(
            *(Conv(channels, CHANNELS // 2, 4, 2), nn.SiLU(), Conv(CHANNELS // 2, CHANNELS, 4, 2), nn.SiLU()),
            *(nn.Flatten(), nn.Linear(cells, width)),
        )
        self.place, self.enlarge = nn.Linear(width, cells), Conv(CHANNELS, 2 * CHANNELS)
        self.paint = zeroed(Conv(CHANNELS // 2, 16 * channels))

    @property
    def mean(self) -> Tensor:
        return snapshot(self.sums) / snapshot(self.count).clamp(min=1e-6)

    @torch.no_grad()
    def update(self, frames: Tensor, present: Tensor) -> None:
        self.sums.lerp_((shrunk(frames, self.size) * present[:, None, None, None]).mean(0), RATE)
        self.count.lerp_(present.float().mean(), RATE)

    @property
    def is_coarse(self) -> Tensor:
        return (self.count > 0) & (self.sums - _blocks(self.sums)).abs().le(1e-4 * self.count).all()

    def coarsen(self, frames: Tensor) -> None:
        """Reduce the mean frame to 4×4 colours, and refit the encoder to give the same outputs for `frames`."""
        targets = self.encode(frames)
        self.sums.copy_(_blocks(self.sums))
        self.encoder[-1].get_parameter("bias").add_((targets - self.encode(frames)).mean(0))
        optimizer = torch.optim.Adam(self.encoder.requires_grad_().parameters(), 1e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, REFIT_UPDATES)
        for rows in torch.randint(len(frames), (REFIT_UPDATES, 32)):
            F.mse_loss(self.encode(frames[rows]), targets[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        self.encoder.requires_grad_(False)

    def encode(self, frames: Tensor) -> Tensor:
        half = [side // 2 for side in self.size]
        return self.encoder(5 * (shrunk(frames, half) - scaled(self.mean, half)).movedim(1, 3))

    def draw(self, hidden: Tensor) -> Tensor:
        cells = F.silu(self.place(hidden)).unflatten(1, (*self.grid, CHANNELS))
        pixels = depth_to_space(self.paint(F.silu(depth_to_space(self.enlarge(cells), 2))), 4)
        return self.mean + 0.5 * pixels.movedim(3, 1).float()


def _blocks(image: Tensor) -> Tensor:
    return F.interpolate(F.adaptive_avg_pool2d(image, COARSE_SIDE)[None], image.shape[1:])[0]


class SketchAutoencoder(nn.Module):
    """Encodes the fields that are not cameras (`plain`) by standardising, followed by one code for all cameras."""

    mean_picture = "each camera's mean frame, at a small size"

    def __init__(self, spec: Spec, code: int, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.plain = {key: field for key, field in spec.observations.items() if field.kind != "image"}
        self.sizes = [sum(field.width for field in self.plain.values()), code]
        self.latent_shape = (1, sum(self.sizes))
        self.moments = RunningMoments((self.sizes[0],), RATE, shared_floor=False)
        self.sketchers: Any = nn.ModuleList(Sketcher(spec.observations[key], width) for key in spec.cameras)
        self.fuse = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), mlp(width, width, 1), nn.Linear(width, code))
        self.spread = mlp(sum(self.sizes), width, 2)

    @torch.no_grad()
    def update(self, observation: Observation) -> None:
        """Add observations [B, ...] to the running statistics."""
        if self.plain:
            self.moments.update(self._values(observation))
        for key, sketcher in zip(self.spec.cameras, self.sketchers, strict=True):
            sketcher.update(without_padding(observation, key), has_field(observation, key, 1))

    def coarsen_mean_picture(self, camera: str, frames: Tensor) -> None:
        self.sketchers[self.spec.cameras.index(camera)].coarsen(frames)

    def encode(self, observation: Observation) -> Tensor:
        parts = [
            sketcher.encode(without_padding(observation, key)) * has_field(observation, key, 1)[:, None]
            for key, sketcher in zip(self.spec.cameras, self.sketchers, strict=True)
        ]
        code = normalised(self.fuse(sum(parts)).float())
        return (torch.cat([self.moments(self._values(observation)), code], 1) if self.plain else code)[:, None]

    def decode(self, latents: Tensor) -> Observation:
        fields, sketches = self.spec.observations, self.sketch(latents.flatten(1))
        images = {key: as_field(scaled(each, fields[key].shape[:2]), fields[key]) for key, each in sketches.items()}
        return images | self.decode_plain(latents.flatten(1))

    def sketch(self, latent: Tensor) -> dict[str, Tensor]:
        """Draw each camera from a flat latent, as [B, C, h, w] in about [0, 1]."""
        hidden = self.spread(latent)
        return {key: sketcher.draw(hidden) for key, sketcher in zip(self.spec.cameras, self.sketchers, strict=True)}

    def decode_plain(self, latent: Tensor) -> Observation:
        if not self.plain:
            return {}
        parts = self.moments.restore(latent[:, : self.sizes[0]]).split([each.width for each in self.plain.values()], 1)
        return {
            key: field.argmax(part) if field.classes else part
            for (key, field), part in zip(self.plain.items(), parts, strict=True)
        }

    def _values(self, observation: Observation) -> Tensor:
        """Join the fields that are not cameras, with the running mean where they are masked."""
        means, parts = snapshot(self.moments.mean).split([each.width for each in self.plain.values()]), []
        for (key, field), mean in zip(self.plain.items(), means, strict=True):
            values, mask = field.features(without_padding(observation, key)), observation.get(real_key(key))
            parts.append(values if mask is None else values.where(mask[:, :1] if field.classes else mask, mean))
        return torch.cat(parts, 1)
