"""The latent of a screen of objects, and what a network should read of a few such frames.

The latent has a row for each slot, and a last one for the scenery. A slot's row is zero while its object is absent.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Present; the centre of its box, from the screen's middle; the box's size; the centroid, from that centre.
PRESENT, PLACE, SIZE, LEAN = slice(0, 1), slice(1, 3), slice(3, 5), slice(5, 7)
CHANNELS = 7
PLACE_UNIT, SIZE_UNIT = 40, 8  # pixels
CHANGE_UNITS = (4 / PLACE_UNIT, 4 / PLACE_UNIT, 2 / SIZE_UNIT, 2 / SIZE_UNIT, 1.0, 1.0)  # usual in one step
_WAVES = (3, 9)  # radians in a unit of place
_REACHES = (10 / PLACE_UNIT, 30 / PLACE_UNIT)


class Objects(NamedTuple):
    """Slots come last, so that a CPU works along them."""

    features: Tensor  # [B, feature_size]
    last_seen: Tensor  # [B, CHANNELS, slots], in which "present" means at any of the frames


def feature_size(latent_shape: tuple[int, int], frames: int) -> int:
    return (latent_shape[0] - 1) * (CHANNELS - 1 + frames + 4 * (frames - 1) + 4 * len(_WAVES) + 3 * len(_REACHES))


def read_objects(latents: Tensor) -> Objects:
    """From [B, T, N, C]: where each object was last seen, how it has changed, and what is near it.

    An object that flickers or hides for a frame keeps its place. A collision depends on a difference of a few pixels
    between two large numbers, so each slot is told directly of its neighbours' weighted offsets. Sines of its place
    do the same for walls.
    """
    frames = latents[:, :, :-1].float().permute(1, 3, 0, 2).contiguous()  # [T, C, B, slots]
    seen, changes = frames[0], []
    for frame in frames[1:]:
        scale = frame[PRESENT] * seen[PRESENT] / frame.new_tensor(CHANGE_UNITS[:4])[:, None, None]
        changes.append(((frame[1:5] - seen[1:5]) * scale).clamp(-6, 6))
        seen = torch.addcmul(frame, seen, 1 - frame[PRESENT])
    angles = torch.cat([seen[PLACE] * wave for wave in _WAVES])
    waves = torch.cat([angles.sin(), angles.cos()]) * seen[PRESENT]
    parts = torch.cat([seen[1:], frames[:, 0], *changes, waves, *_neighbours(seen[0], *seen[PLACE])])
    return Objects(parts.transpose(0, 1).flatten(1), seen.transpose(0, 1))


def _neighbours(present: Tensor, y: Tensor, x: Tensor) -> list[Tensor]:
    """Each is [B, slots]. For each reach: the sum of the others' Gaussian weights, and of their weighted offsets."""
    present, y, x = (each.T.contiguous() for each in (present, y, x))
    down, across = y[:, None] - y, x[:, None] - x
    squared = torch.addcmul(down.square(), across, across)
    pairs, found = 2 * present[:, None] * present, []
    for reach in _REACHES:
        weight = (squared * (-0.5 / reach**2)).clamp(min=-20).exp() * pairs  # Below that, denormals are slow.
        sums = [weight.sum(0) - 2 * present, *((weight * offset).sum(0) * (2 / reach) for offset in (down, across))]
        found.append(torch.stack(sums).mT)
    return found
