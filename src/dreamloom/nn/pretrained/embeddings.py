"""Image embeddings for Fréchet distances, from a frozen encoder or from FID's Inception network."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.nn.pretrained.supplied import WeightsFile
from dreamloom.nn.pretrained.vision import VisionEncoder


class Embedding(Protocol):
    name: str  # the name under which the distance is reported
    width: int

    def __call__(self, images: Tensor) -> Tensor:
        """Embed images [B, C, H, W] in [0, 1] as [B, width]."""


class EncoderEmbedding:
    """The mean of the last block's patch tokens."""

    def __init__(self, encoder: VisionEncoder) -> None:
        self.encoder, self.name, self.width = encoder, f"fd_{encoder.label}", encoder.width

    def __call__(self, images: Tensor) -> Tensor:
        return self.encoder.tokens(images, [self.encoder.depth - 1])[0].mean(1)


# Inception v3 as a table. A block concatenates its branches, and a branch runs its steps in order. A step is a pooling
# or a convolution's name in the file. "/" means stride 2, "-" no padding, and "|" concatenates two convolutions.
_A = ("1x1", "5x5_1 5x5_2", "3x3dbl_1 3x3dbl_2 3x3dbl_3", "mean _pool")
_C = ("1x1", "7x7_1 7x7_2 7x7_3", "7x7dbl_1 7x7dbl_2 7x7dbl_3 7x7dbl_4 7x7dbl_5", "mean _pool")
_E = ("1x1", "3x3_1 3x3_2a|3x3_2b", "3x3dbl_1 3x3dbl_2 3x3dbl_3a|3x3dbl_3b")
INCEPTION = {
    "Conv2d_": ("1a_3x3/ 2a_3x3- 2b_3x3 max/ 3b_1x1 4a_3x3- max/",),
    **{f"Mixed_5{letter}.branch": _A for letter in "bcd"},
    "Mixed_6a.branch": ("3x3/", "3x3dbl_1 3x3dbl_2 3x3dbl_3/", "max/"),
    **{f"Mixed_6{letter}.branch": _C for letter in "bcde"},
    "Mixed_7a.branch": ("3x3_1 3x3_2/", "7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4/", "max/"),
    "Mixed_7b.branch": (*_E, "mean _pool"),
    "Mixed_7c.branch": (*_E, "max _pool"),
}
INCEPTION_SIDE = 299


class InceptionEmbedding:
    """The pooled features of the 2015 TensorFlow Inception, with that version's resizing."""

    def __init__(self, path: str) -> None:
        self.weights = WeightsFile(path, "features.inception_weights", "6726825d")
        self.name = "fid" if self.weights.standard else "fd_inception"
        self.width = self(torch.zeros(1, 3, 2, 2)).shape[1]

    def __call__(self, images: Tensor) -> Tensor:
        x = (255 * images - 128) / 128
        for axis in (2, 3):  # Bilinear, with the first pixel's centre kept in place.
            side = x.shape[axis]
            position = torch.arange(INCEPTION_SIDE, device=x.device) * (side / INCEPTION_SIDE)
            before, after = (x.index_select(axis, (position.long() + step).clamp(max=side - 1)) for step in (0, 1))
            x = torch.lerp(before, after, position.frac().view(-1, *[1] * (3 - axis)))
        for prefix, branches in INCEPTION.items():
            x = torch.cat([self._branch(x, prefix, branch) for branch in branches], 1)
        return x.mean((2, 3))

    def _branch(self, x: Tensor, prefix: str, steps: str) -> Tensor:
        for step in steps.split():
            name, stride, padded = step.rstrip("/-"), 2 if step.endswith("/") else 1, not step.endswith(("/", "-"))
            if name == "max":
                x = F.max_pool2d(x, 3, stride, int(padded))
            elif name == "mean":
                x = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
            else:
                x = torch.cat([self._convolve(x, prefix + each, stride, padded) for each in name.split("|")], 1)
        return x

    def _convolve(self, x: Tensor, name: str, stride: int, padded: bool) -> Tensor:
        kernel, mean, variance, gain, bias = (
            self.weights.get(f"{name}.{part}", x.device)
            for part in ("conv.weight", "bn.running_mean", "bn.running_var", "bn.weight", "bn.bias")
        )
        x = F.conv2d(x, kernel, None, stride, "same" if padded else "valid")
        return F.batch_norm(x, mean, variance, gain, bias, eps=1e-3).relu()
