"""Frozen vision transformers: DINOv2, DINOv3, SigLIP, SigLIP2, MAE and ViT."""

import contextlib
import functools
import hashlib
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from dreamloom.core.devices import to_device
from dreamloom.core.errors import UserError
from dreamloom.nn.pretrained.hub import Frozen, fetching, load_model, weights_checksums
from dreamloom.nn.pretrained.raev2 import find_dinov3, load_dinov3, parse_name

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYMMETRIC = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
# For each model type: its class, and its input's mean and std where its files do not state them.
FAMILIES = {
    "dinov2": ("Dinov2Model", IMAGENET),
    "dinov2_with_registers": ("Dinov2WithRegistersModel", IMAGENET),
    "dinov3_vit": ("DINOv3ViTModel", IMAGENET),
    "siglip_vision_model": ("SiglipVisionModel", SYMMETRIC),
    "siglip2_vision_model": ("Siglip2VisionModel", SYMMETRIC),
    "vit_mae": ("ViTMAEModel", IMAGENET),
    "vit": ("ViTModel", SYMMETRIC),
}


class _StopForward(Exception):
    """Ends a forward pass after the last block that is needed."""


def as_floats(images: Tensor) -> Tensor:
    """Convert uint8 [B, H, W, C] to [B, C, H, W] in [0, 1]."""
    return rearrange(images, "b h w c -> b c h w") / 255


def as_bytes(images: Tensor) -> Tensor:
    """Invert `as_floats`, clamping to [0, 1]."""
    return rearrange(images.clamp(0, 1).mul(255).round().byte(), "b c h w -> b h w c")


def resize(images: Tensor, size: Sequence[int], antialias: bool = True) -> Tensor:
    if tuple(images.shape[2:]) == tuple(size):
        return images
    source = images.cpu() if images.device.type == "mps" and images.requires_grad else images  # MPS has no backward.
    return F.interpolate(source, tuple(size), mode="bicubic", antialias=antialias).to(images.device)


def normalise(images: Tensor, statistics: tuple[Sequence[float], Sequence[float]]) -> Tensor:
    """Subtract each channel's mean and divide by its std."""
    mean, std = to_device(torch.tensor(statistics, dtype=images.dtype), images.device)[..., None, None]
    return (images - mean) / std


class VisionEncoder(Frozen):
    """A frozen ViT. Its weights load at first use, so sampling from a generator never loads them.

    With `raev2`, its tokens follow RAEv2's conventions, on which that project's weights depend: ImageNet's input
    statistics, bicubic resizing without antialiasing, antialiased DINOv2 positions, and its final norms.
    """

    def __init__(self, name: str, key: str, raev2: bool = False, folder: str | None = None) -> None:
        """`folder` may have DINOv3's original files, which then replace the download of a model of that name."""
        self.key, self.raev2 = key, raev2
        self.published = None if Path(name).is_dir() else parse_name(name, key)
        self.name = self.published.repository if self.published else name
        self._file = find_dinov3(self.name, key, folder)
        if self.published and not self._file:
            self.width, self.depth, self.patch = self.published[1:4]
        else:
            config = self._config
            self.width, self.depth, self.patch = config.hidden_size, config.num_hidden_layers, config.patch_size

    @property
    def is_dinov2(self) -> bool:
        return "dinov2" in (self.name if self.published else self._config.model_type)

    @property
    def label(self) -> str:
        """The model's name as it appears in the names of scores."""
        return re.sub(r"[^a-z0-9]+", "_", Path(self.name).name.lower()).strip("_")

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, the input normalisation and the conventions."""
        sums = weights_checksums(self.model)
        text = repr((self._config.model_type, sums, self._statistics)) + "raev2" * self.raev2
        return hashlib.sha256(text.encode()).hexdigest()

    @functools.cached_property
    def model(self) -> Any:
        if self._file:
            return load_dinov3(self._file, self.key)
        with fetching(self.name, self.key) as transformers:
            cls = getattr(transformers, FAMILIES[self._config.model_type][0])
            model = load_model(cls, self.name, self.key, config=self._config, attn_implementation="sdpa")
        if self.raev2 and self._config.model_type == "dinov2":  # The model with registers antialiases by itself.
            model.embeddings.interpolate_pos_encoding = self._antialiased_positions
        return model

    def grid(self, size: Sequence[int], patch: int | None = None) -> tuple[int, int]:
        """Return the rows and columns of tokens for images of this height and width."""
        rows, columns = (max(round(side / (patch or self.patch)), 1) for side in size)
        return rows, columns

    def tokens(self, images: Tensor, blocks: Sequence[int], grid: tuple[int, int] | None = None) -> list[Tensor]:
        """Return the layer-normalised patch tokens [B, N, C] after each of `blocks`.

        The images are gray or colour [B, C, H, W] in [0, 1], and receive gradients. Later blocks do not run.
        """
        rows, columns = grid or self.grid(images.shape[2:])
        colours = images[:, :3] if images.shape[1] >= 3 else images[:, :1]
        pixels = normalise(resize(colours, (rows * self.patch, columns * self.patch), not self.raev2), self._statistics)
        if next(self.model.parameters()).device != pixels.device:
            self.model.to(pixels.device)
        outputs: dict[int, Tensor] = {}

        def record(index: int, module: nn.Module, inputs: object, output: Any) -> None:
            # Class and register tokens come first.
            hidden = (output[0] if isinstance(output, tuple) else output)[:, -rows * columns :]
            outputs[index] = self._norm(hidden.float())
            if index == max(blocks):
                raise _StopForward

        with contextlib.ExitStack() as hooks, contextlib.suppress(_StopForward):
            for index in set(blocks):
                hooks.enter_context(self._blocks[index].register_forward_hook(functools.partial(record, index)))
            self._forward(pixels, rows, columns)
        return [outputs[index] for index in blocks]

    def _norm(self, hidden: Tensor) -> Tensor:
        kind = self._config.model_type
        if self.raev2 and kind.startswith("siglip"):  # Only this family keeps the learned gain and bias.
            return getattr(self.model, "vision_model", self.model).post_layernorm(hidden)
        eps = 1e-6 if not self.raev2 else 1e-5 if kind.startswith("dino") else self._config.layer_norm_eps
        return F.layer_norm(hidden, (self.width,), eps=eps)

    def _antialiased_positions(self, embeddings: Tensor, height: int, width: int) -> Tensor:
        first, table = self.model.embeddings.position_embeddings.tensor_split([1], 1)
        square = rearrange(table, "1 (h w) c -> 1 c h w", h=math.isqrt(table.shape[1]))
        return torch.cat([first, resize(square, (height // self.patch, width // self.patch)).flatten(2).mT], 1)

    def _forward(self, pixels: Tensor, rows: int, columns: int) -> None:
        kind, count, device = self._config.model_type, pixels.shape[0], pixels.device
        if kind == "siglip2_vision_model":
            patches = rearrange(pixels, "b c (h p) (w q) -> b (h w) (p q c)", h=rows, w=columns)
            mask = torch.ones(patches.shape[:2], dtype=torch.int32, device=device)
            self.model(patches, mask, torch.tensor([[rows, columns]]).expand(count, 2))
        elif kind == "vit_mae":  # MAE sorts its tokens by this noise.
            order = torch.arange(rows * columns, device=device).float().expand(count, -1)
            self.model(pixels, noise=order, interpolate_pos_encoding=True)
        elif kind in ("vit", "siglip_vision_model"):
            self.model(pixels, interpolate_pos_encoding=True)
        else:
            self.model(pixels)

    @functools.cached_property
    def _blocks(self) -> nn.ModuleList:
        lists = (module for module in self.model.modules() if isinstance(module, nn.ModuleList))
        return next(each for each in lists if len(each) == self.depth)

    @functools.cached_property
    def _config(self) -> Any:
        if self._file:
            return self.model.config
        with fetching(self.name, self.key) as transformers:
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)
        if config.model_type not in FAMILIES:
            raise UserError(
                f"{self.key}: '{self.name}' is a {config.model_type} model. "
                "The encoder must be a DINOv2, DINOv3, SigLIP, SigLIP2, MAE or ViT."
            )
        if config.model_type == "vit_mae":
            config.mask_ratio = 0.0
        return config

    @functools.cached_property
    def _statistics(self) -> tuple[Sequence[float], Sequence[float]]:
        if self.published or self.raev2 or self._file:  # RAEv2 normalises with ImageNet's for every encoder.
            return IMAGENET
        with fetching(self.name, self.key) as transformers:
            path = transformers.utils.cached_file(
                self.name, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False
            )
            stated = json.loads(Path(path).read_bytes()) if path else {}
        mean, std = FAMILIES[self._config.model_type][1]
        return tuple(stated.get("image_mean") or mean), tuple(stated.get("image_std") or std)
