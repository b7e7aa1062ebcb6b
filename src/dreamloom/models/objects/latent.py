"""The object latent's layout, and the input features that networks compute from a few such frames.

The latent has a row for each slot, and a last one for the scenery. A slot's row is zero while its object is absent.
"""

import math

import torch
from torch import Tensor, nn

# A slot's channels: presence, box centre relative to the screen's centre, box size, centroid relative to the box.
PRESENT, POSITION, SIZE, CENTROID = slice(0, 1), slice(1, 3), slice(3, 5), slice(5, 7)
CHANNELS = 7
POSITION_UNIT, SIZE_UNIT = 40, 8  # pixels
CHANGE_UNITS = (4 / POSITION_UNIT, 4 / POSITION_UNIT, 2 / SIZE_UNIT, 2 / SIZE_UNIT, 1.0, 1.0)  # typical change per step
_FREQUENCIES = (3, 9)  # of the position encoding, in radians per POSITION_UNIT
_RADII = (10 / POSITION_UNIT, 30 / POSITION_UNIT)  # standard deviations of the Gaussian weights of neighbours
_FAR = 1000 / POSITION_UNIT  # the offset given to an absent neighbour, so that its weight vanishes


def feature_size(latent_shape: tuple[int, int], frames: int) -> int:
    return (latent_shape[0] - 1) * (CHANNELS - 1 + frames + 4 * (frames - 1) + 4 * len(_FREQUENCIES) + 3 * len(_RADII))


def object_features(latents: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features [feature_size, B] of latents [B, T, N, C], and the last seen states [CHANNELS, slots, B].

    The batch is last, so that CPU kernels vectorise over it. A slot counts as present if it is in any of the frames.
    An object that flickers or is hidden keeps its last position. Collisions depend on a few pixels' difference between
    large coordinates, so the features include offsets to neighbours and, for walls, sinusoids of the position.
    """
    frames = batch_last(latents)
    seen, changes = frames[0], []
    for frame in frames[1:]:
        change = (frame[1:5] - seen[1:5]) * (frame[PRESENT] * seen[PRESENT])
        changes += [(change[:2] / CHANGE_UNITS[0]).clamp(-6, 6), (change[2:] / CHANGE_UNITS[2]).clamp(-6, 6)]
        seen = torch.addcmul(frame, seen, 1 - frame[PRESENT])
    angles = torch.cat([seen[POSITION] * frequency for frequency in _FREQUENCIES])
    sinusoids = [angles.sin() * seen[PRESENT], angles.cos() * seen[PRESENT]]
    parts = [seen[1:], frames[:, 0].contiguous(), *changes, *sinusoids, *_neighbours(seen[0], *seen[POSITION])]
    return torch.cat(parts).flatten(0, 1), seen


def batch_last(latents: Tensor) -> Tensor:
    """Rearrange [B, T, N, C] to [T, C, slots, B], dropping the scenery row."""
    return latents[:, :, :-1].float().permute(1, 3, 2, 0).contiguous()


def _neighbours(present: Tensor, y: Tensor, x: Tensor) -> list[Tensor]:
    """Return [3, slots, B] for each radius: the sums of the other objects' Gaussian weights and weighted offsets."""
    dy, dx = torch.add(y, 1 - present, alpha=_FAR)[:, None] - y, x[:, None] - x
    squared, features = torch.addcmul(dy * dy, dx, dx), []
    for radius in _RADII:
        weight = (squared * (-0.5 / math.log(2) / radius**2)).clamp_(min=-30).exp2_()  # Denormals are slow.
        sums = [weight.sum(0) - 1, *((weight * offset).sum(0) * (2 / radius) for offset in (dy, dx))]
        features.append(torch.stack(sums) * (2 * present))
    return features


class ObjectStack(nn.Module):
    """A policy's frame stack for object slots. Its output is already scaled, so it needs no normaliser."""

    def __init__(self, latent_shape: tuple[int, int], frames: int) -> None:
        super().__init__()
        self.shape = (frames, *latent_shape)
        self.size, self.state_size = feature_size(latent_shape, frames), (frames - 1) * math.prod(latent_shape)

    def forward(self, latent: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        recent = torch.cat([state, latent], 1)
        return object_features(recent.unflatten(1, self.shape))[0].T, recent[:, latent.shape[1] :]
