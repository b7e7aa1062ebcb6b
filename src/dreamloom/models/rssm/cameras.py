"""The convolutional encoder and decoder, which read and draw all cameras together."""

import itertools
import math

import torch
from einops import rearrange
from torch import Tensor, nn

from dreamloom.core.interfaces import Observation, real_key, without_padding
from dreamloom.core.spec import Field
from dreamloom.models.codecs import RATE
from dreamloom.models.rssm.layers import activation
from dreamloom.nn.blocks import RunningMoments, snapshot
from dreamloom.nn.pixels import Conv, depth_to_space, resized

PATCH, MOST_CELLS = 4, 6  # the side of a patch in pixels, and the longer side of the smallest feature map
CHANGE_LEVELS, CHANGE_SHARE = 8, 0.1


class Upsample(nn.ConvTranspose2d):
    """Doubles each side of [B, H, W, C]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 4, 2, 1, bias=False)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return super().forward(input.movedim(3, 1)).movedim(1, 3)


class Cameras(nn.Module):
    """Cameras are resized to one size of at most about `image_size`, joined along their channels, and cut into patches.

    Working on patches spares the feature maps at half the frame's size, which would take most of the time.
    """

    def __init__(self, fields: dict[str, Field], image_size: int, channels: int, width: int, features: int) -> None:
        super().__init__()
        self.fields, self.colours = fields, [field.shape[2] for field in fields.values()]
        sides = [max(field.shape[axis] for field in fields.values()) for axis in (0, 1)]
        scale = min(image_size / max(sides), 1)
        levels = max(math.ceil(math.log2(scale * max(sides) / PATCH / MOST_CELLS)), 1)
        cells = [max(round(scale * side / (PATCH << levels)), 1) for side in sides]
        self.size = [count * (PATCH << levels) for count in cells]
        widths, values = [channels * min(2**level, 4) for level in range(levels + 1)], PATCH**2 * sum(self.colours)
        pairs, flat = list(itertools.pairwise(widths)), math.prod(cells) * widths[-1]
        self.moments = RunningMoments((*(side // PATCH for side in self.size), values), RATE)
        self.encoder = nn.Sequential(
            nn.Linear(values, channels),
            activation(channels),
            *(each for a, b in pairs for each in (Conv(a, b, 4, 2), activation(b))),
            nn.Flatten(),
            nn.Linear(flat, width),
        )
        self.decoder = nn.Sequential(
            nn.Linear(features, flat),
            nn.Unflatten(1, (*cells, widths[-1])),
            activation(widths[-1]),
            *(each for a, b in reversed(pairs) for each in (Upsample(b, a), activation(a))),
            Conv(channels, values),
        )

    def read(self, observation: Observation) -> Tensor:
        """Return the patches [B, H / 4, W / 4, 16·C] of a batch of frames, in [−0.5, 0.5]."""
        return self._patches([without_padding(observation, key) for key in self.fields]).div(255).sub_(0.5)

    def embed(self, patches: Tensor, update: bool) -> Tensor:
        """Encode the patches' difference from the mean frame. `update` first adds them to that mean.

        A still background would swamp small objects, and leave the latent empty for thousands of updates.
        """
        if update:
            self.moments.update(patches)
        scale = snapshot(self.moments.variance).mean().sqrt().clamp(min=1 / 255)
        return self.encoder((patches - snapshot(self.moments.mean)) / scale)

    def errors(self, features: Tensor, observation: Observation, patches: Tensor, lag: int, gain: float) -> Tensor:
        """Return each frame's summed squared error. Entry i + `lag` of the batch is the frame after entry i.

        A small moving object costs too little to earn a place in the latent. So where a share s of all values has
        changed since the previous frame, each of them weighs 1 + min(`gain`, 0.1 / s).
        """
        changed = (patches - patches.roll(lag, 0)).abs_().gt_(CHANGE_LEVELS / 255)
        changed[:lag] = 0
        weight = changed.mul_((CHANGE_SHARE / changed.mean()).clamp(max=gain)).add_(1)
        if real_key(next(iter(self.fields))) in observation:
            weight *= self._patches([observation[real_key(key)] for key in self.fields])
        error = self.decoder(features).float() - patches
        return torch.linalg.vecdot((weight * error).flatten(1), error.flatten(1))

    def decode(self, features: Tensor) -> Observation:
        frames, fields = depth_to_space(self.decoder(features).float(), PATCH), {}
        for (key, field), view in zip(self.fields.items(), frames.split(self.colours, 3), strict=True):
            values = (255 * (resized(view, field.shape[:2]) + 0.5)).clamp(0, 255)
            fields[key] = values if field.fractional else values.round().to(field.dtype)
        return fields

    def _patches(self, views: list[Tensor]) -> Tensor:
        if any(list(view.shape[1:3]) != self.size for view in views):
            views = [resized(view.float(), self.size) for view in views]
        frames = torch.cat(views, 3) if len(views) > 1 else views[0]
        return rearrange(frames, "b (h y) (w x) c -> b h w (y x c)", y=PATCH, x=PATCH)
