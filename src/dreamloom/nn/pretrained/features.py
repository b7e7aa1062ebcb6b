"""The frozen networks of perceptual losses and image metrics: an encoder, LPIPS, and the Inception of FID."""

import hashlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.config.schema import Config, navigates
from dreamloom.core.errors import UserError
from dreamloom.core.weights import read_weights
from dreamloom.nn.pretrained.hub import Frozen
from dreamloom.nn.pretrained.vision import IMAGENET, VisionEncoder, normalise, resize

DEFAULT_ENCODER = "facebook/dinov2-small"
# For each backbone of LPIPS: its convolutions in torchvision's file by stage, and how its two files' SHA-256 start.
LPIPS_BACKBONES = {
    "vgg": (((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)), "397923af", "a78928a0"),
    "alex": (((0,), (3,), (6,), (8,), (10,)), "7be5be79", "df73285e"),
}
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


class WeightsFile(Frozen):
    """The tensors and the SHA-256 of a file that the user supplies, for a network written as a plain function."""

    def __init__(self, path: str, key: str) -> None:
        self.source = f"{key} ({path})"
        self.tensors = dict(read_weights(Path(path), self.source))
        with Path(path).open("rb") as file:
            self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()

    def get(self, name: str, device: torch.device) -> Tensor:
        if not isinstance(self.tensors.get(name), Tensor):
            raise UserError(f"{self.source} has no weight '{name}'. docs/config.md names the right files.")
        self.tensors[name] = self.tensors[name].to(device, torch.float32)
        return self.tensors[name]


class EncoderDistance:
    """The squared distance between layer-normalised tokens, averaged over tokens and blocks."""

    def __init__(self, encoder: VisionEncoder, blocks: int) -> None:
        self.encoder, self.blocks = encoder, range(min(blocks, encoder.depth))
        self.name = f"perceptual_{encoder.label}"

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        predicted, target = (torch.stack(self.encoder.tokens(each, self.blocks)) for each in (images, targets))
        return (predicted - target).square().mean((0, 2, 3))


class Lpips:
    """LPIPS 0.1, from torchvision's file of VGG-16 or AlexNet and the file of LPIPS's linear layers.

    The score is named `lpips` only with the standard weights of the `usual` backbone, since the two differ in scale.
    """

    def __init__(self, backbone: str, linear: str, usual: str = "vgg") -> None:
        self.backbone = WeightsFile(backbone, "features.lpips_weights[0]")
        self.linear = WeightsFile(linear, "features.lpips_weights[1]")
        self.kind = "alex" if "features.3.weight" in self.backbone.tensors else "vgg"
        self.stages, backbone_hash, linear_hash = LPIPS_BACKBONES[self.kind]
        if not (self.backbone.sha256.startswith(backbone_hash) and self.linear.sha256.startswith(linear_hash)):
            self.name = f"perceptual_{self.kind}"
        else:
            self.name = "lpips" if self.kind == usual else f"lpips_{self.kind}"
        self(*torch.zeros(2, 1, 3, 16, 16))  # Fails early if a file is the wrong one.

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        total = images.new_zeros(len(images))
        for stage, (predicted, target) in enumerate(zip(self._features(images), self._features(targets), strict=True)):
            weight = self.linear.get(f"lin{stage}.model.1.weight", images.device)
            if weight.shape[1] != target.shape[1]:
                raise UserError(f"{self.linear.source} is for another backbone. Give lpips's {self.kind}.pth.")
            total = total + ((predicted - target).square() * weight).sum(1).mean((1, 2))
        return total

    def _features(self, images: Tensor) -> list[Tensor]:
        alex = self.kind == "alex"
        size = [max(side, 31 if alex else 16) for side in images.shape[2:]]
        x, features = normalise(resize(images, size), IMAGENET), []
        for stage, layers in enumerate(self.stages):
            if stage in ((1, 2) if alex else (1, 2, 3, 4)):
                x = F.max_pool2d(x, 3 if alex else 2, 2)
            for layer in layers:
                weight, bias = (self.backbone.get(f"features.{layer}.{part}", x.device) for part in ("weight", "bias"))
                stride, padding = (4, 2) if alex and not stage else (1, weight.shape[-1] // 2)
                x = F.conv2d(x, weight, bias, stride, padding).relu()
            features.append(F.normalize(x.float(), dim=1, eps=1e-10))
        return features


class EncoderEmbedding:
    """The mean of the last block's patch tokens."""

    def __init__(self, encoder: VisionEncoder) -> None:
        self.encoder, self.name, self.width = encoder, f"fd_{encoder.label}", encoder.width

    def __call__(self, images: Tensor) -> Tensor:
        return self.encoder.tokens(images, [self.encoder.depth - 1])[0].mean(1)


class InceptionEmbedding:
    """The pooled features of the 2015 TensorFlow Inception, with that version's resizing."""

    def __init__(self, path: str) -> None:
        self.weights = WeightsFile(path, "features.inception_weights")
        self.name = "fid" if self.weights.sha256.startswith("6726825d") else "fd_inception"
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


Perceptual = EncoderDistance | Lpips  # maps two batches of images [B, C, H, W] in [0, 1] to distances [B]


class Features:
    """The perceptual distance, and the embedding [B, width] of Fréchet distances. Each has the `name` of its score."""

    def __init__(self, config: Config, encoder: VisionEncoder | None) -> None:
        """`encoder` is stage 1's, which is used unless `features.encoder_name` names another."""
        features = config.features
        if features.encoder_name or encoder is None:
            encoder = VisionEncoder(features.encoder_name or DEFAULT_ENCODER, "features.encoder_name")
        self.encoder = encoder
        lpips, inception = features.lpips_weights, features.inception_weights
        usual = "alex" if navigates(config) else "vgg"  # as in published scores
        self.perceptual = Lpips(*lpips, usual) if lpips else EncoderDistance(encoder, features.blocks)
        self.embedding = InceptionEmbedding(inception) if inception else EncoderEmbedding(encoder)
