"""Perceptual distances between images: on a frozen encoder's first blocks, or LPIPS."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.nn.pretrained.supplied import WeightsFile
from dreamloom.nn.pretrained.vision import IMAGENET, VisionEncoder, normalise, resize

# The indices of VGG-16's convolutions in its file, by stage.
VGG_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))


class Perceptual(Protocol):
    name: str

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return the distances [B] between two batches of images [B, C, H, W] in [0, 1]."""


class EncoderDistance:
    """The squared distance between layer-normalised tokens, averaged over tokens and blocks."""

    def __init__(self, encoder: VisionEncoder, blocks: int) -> None:
        self.encoder, self.blocks = encoder, range(min(blocks, encoder.depth))
        self.name = f"perceptual_{encoder.label}"

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        predicted, target = (torch.stack(self.encoder.tokens(each, self.blocks)) for each in (images, targets))
        return (predicted - target).square().mean((0, 2, 3))


class Lpips:
    """LPIPS 0.1 on VGG-16, from torchvision's file of that network and the file of LPIPS's linear layers."""

    def __init__(self, vgg: str, linear: str) -> None:
        self.vgg = WeightsFile(vgg, "features.lpips_weights[0]", "397923af")
        self.linear = WeightsFile(linear, "features.lpips_weights[1]", "a78928a0")
        self.name = "lpips" if self.vgg.standard and self.linear.standard else "perceptual_vgg"
        self(*torch.zeros(2, 1, 3, 16, 16))  # Fails early if a file is the wrong one.

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        total = images.new_zeros(len(images))
        for stage, (predicted, target) in enumerate(zip(self._features(images), self._features(targets), strict=True)):
            weight = self.linear.get(f"lin{stage}.model.1.weight", images.device)
            total = total + ((predicted - target).square() * weight).sum(1).mean((1, 2))
        return total

    def _features(self, images: Tensor) -> list[Tensor]:
        x, features = normalise(resize(images, [max(side, 16) for side in images.shape[2:]]), IMAGENET), []
        for stage, layers in enumerate(VGG_STAGES):
            x = F.max_pool2d(x, 2) if stage else x
            for layer in layers:
                weight, bias = (self.vgg.get(f"features.{layer}.{part}", x.device) for part in ("weight", "bias"))
                x = F.conv2d(x, weight, bias, padding=1).relu()
            features.append(F.normalize(x.float(), dim=1, eps=1e-10))
        return features
