"""Random changes of framing and colour, which keep the renderer from memorising the training scenes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.models.warp.motion import coordinates

LEAST_CROP = 0.7  # of each side
INVERTED_SHARE = 0.25


class Augmentation:
    """One draw for each of B sequences, applied to its images [B, T, C, H, W] of any size."""

    def __init__(self, batch: int, channels: int, device: torch.device) -> None:
        draws, colours = torch.rand(batch, 6, device=device), torch.rand(2, batch, channels, device=device)
        self.mirror = 1 - 2.0 * (draws[:, :1] < 0.5)
        side = LEAST_CROP + (1 - LEAST_CROP) * draws[:, 1:2]
        self._scale = torch.cat([side * self.mirror, side], 1)[..., None, None]
        self._shift = ((2 * draws[:, 2:4] - 1) * (1 - side))[..., None, None]
        self._order = colours[0].argsort(1)[:, None, :, None, None]
        gain = (0.6 + 0.5 * draws[:, 4:5]) * (0.85 + 0.3 * colours[1])
        inverted = (draws[:, 5:] < INVERTED_SHARE).float()
        self._gain, self._offset = (each[:, None, :, None, None] for each in (gain * (1 - 2 * inverted), inverted))

    def crop(self, images: Tensor) -> Tensor:
        grid = torch.addcmul(self._shift, coordinates(images), self._scale).movedim(1, 3)
        cropped = F.grid_sample(images.flatten(1, 2), grid, padding_mode="border", align_corners=False)
        return cropped.view(images.shape)

    def __call__(self, images: Tensor) -> Tensor:
        return torch.addcmul(self._offset, self.crop(images).gather(2, self._order.expand_as(images)), self._gain)
