"""Frozen vision transformers: DINOv2, DINOv3, SigLIP, SigLIP2, MAE and ViT."""

import contextlib
import functools
import hashlib
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from dreamloom.core.errors import UserError
from dreamloom.pretrained.hub import Frozen, fetching, load_model
from dreamloom.pretrained.names import parse_name

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYMMETRIC = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
# For each model type: its class, and its input's mean and deviation where its files do not state them.
FAMILIES = {
    "dinov2": ("Dinov2Model", IMAGENET),
    "dinov2_with_registers": ("Dinov2WithRegistersModel", IMAGENET),
    "dinov3_vit": ("DINOv3ViTModel", IMAGENET),
    "siglip_vision_model": ("SiglipVisionModel", SYMMETRIC),
    "siglip2_vision_model": ("Siglip2VisionModel", SYMMETRIC),
    "vit_mae": ("ViTMAEModel", IMAGENET),
    "vit": ("ViTModel", SYMMETRIC),
}


class _Enough(Exception):
    """Ends a forward pass after the last block that is needed."""


def as_floats(pictures: Tensor) -> Tensor:
    """uint8 [B, H, W, C] to [B, C, H, W] in [0, 1]."""
    return rearrange(pictures, "b h w c -> b c h w") / 255


def resize(pictures: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(pictures.shape[2:]) == tuple(size):
        return pictures
    return F.interpolate(pictures, tuple(size), mode="bicubic", antialias=True)


class VisionEncoder(Frozen):
    """Its weights load at the first use, which sampling from a generator never makes."""

    def __init__(self, name: str, key: str) -> None:
        self.key = key
        self.published = None if Path(name).is_dir() else parse_name(name, key)
        self.name = self.published.repository if self.published else name
        if self.published:
            self.width, self.depth, self.patch = self.published[1:4]
        else:
            config = self._config
            self.width, self.depth, self.patch = config.hidden_size, config.num_hidden_layers, config.patch_size

    @property
    def is_dinov2(self) -> bool:
        return "dinov2" in (self.name if self.published else self._config.model_type)

    @property
    def label(self) -> str:
        """For the names of scores."""
        return re.sub(r"[^a-z0-9]+", "_", Path(self.name).name.lower()).strip("_")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the weights and the input's normalisation."""
        sums = sorted(zlib.crc32(each.detach().cpu().contiguous().numpy().data) for each in self.model.parameters())
        return hashlib.sha256(repr((self._config.model_type, sums, self._statistics)).encode()).hexdigest()

    @functools.cached_property
    def model(self) -> Any:
        with fetching(self.name, self.key) as transformers:
            cls = getattr(transformers, FAMILIES[self._config.model_type][0])
            return load_model(cls, self.name, self.key, config=self._config, attn_implementation="sdpa")

    def grid(self, size: Sequence[int], patch: int | None = None) -> tuple[int, int]:
        """The rows and columns of tokens for pictures of this height and width."""
        rows, columns = (max(round(side / (patch or self.patch)), 1) for side in size)
        return rows, columns

    def tokens(self, pictures: Tensor, blocks: Sequence[int], grid: tuple[int, int] | None = None) -> list[Tensor]:
        """The layer-normed patch tokens [B, N, C] after each of the blocks, for gray or colour [B, C, H, W] in [0, 1].

        Later blocks do not run. Gradients reach the pictures.
        """
        rows, columns = grid or self.grid(pictures.shape[2:])
        mean, std = (pictures.new_tensor(values)[:, None, None] for values in self._statistics)
        colours = pictures[:, :3] if pictures.shape[1] >= 3 else pictures[:, :1]
        pixels = (resize(colours, (rows * self.patch, columns * self.patch)) - mean) / std
        if next(self.model.parameters()).device != pixels.device:
            self.model.to(pixels.device)
        found: dict[int, Tensor] = {}

        def keep(index: int, module: nn.Module, inputs: object, output: Any) -> None:
            # Class and register tokens come first.
            hidden = (output[0] if isinstance(output, tuple) else output)[:, -rows * columns :]
            found[index] = F.layer_norm(hidden.float(), (self.width,), eps=1e-6)
            if index == max(blocks):
                raise _Enough

        with contextlib.ExitStack() as hooks, contextlib.suppress(_Enough):
            for index in set(blocks):
                hooks.enter_context(self._blocks[index].register_forward_hook(functools.partial(keep, index)))
            self._forward(pixels, rows, columns)
        return [found[index] for index in blocks]

    def _forward(self, pixels: Tensor, rows: int, columns: int) -> None:
        kind, count, device = self._config.model_type, pixels.shape[0], pixels.device
        if kind == "siglip2_vision_model":
            patches = rearrange(pixels, "b c (h p) (w q) -> b (h w) (p q c)", h=rows, w=columns)
            everything = torch.ones(patches.shape[:2], dtype=torch.int32, device=device)
            self.model(patches, everything, torch.tensor([[rows, columns]]).expand(count, 2))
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
        if self.published:  # RAEv2 gives every encoder ImageNet's, and its decoders are trained to that.
            return IMAGENET
        with fetching(self.name, self.key) as transformers:
            path = transformers.utils.cached_file(
                self.name, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False
            )
            stated = json.loads(Path(path).read_bytes()) if path else {}
        mean, std = FAMILIES[self._config.model_type][1]
        return tuple(stated.get("image_mean") or mean), tuple(stated.get("image_std") or std)
