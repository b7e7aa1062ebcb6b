"""The ViT decoder from an encoder's tokens to pixels."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from dreamloom.nn.pretrained.vision import resize
from dreamloom.nn.transformer import VitBlock, sincos_positions


class VitDecoder(nn.Module):
    """A ViT with the layout of MAE's decoder, including its class token, so that RAEv2's weights load.

    With `overlap`, each token also paints that fraction of a patch beyond each of its borders, and neighbouring
    patches are cross-faded. That leaves no line at which one token's error ends and the next one's begins.
    """

    positions: Tensor
    window: Tensor

    def __init__(
        self,
        channels: int,
        grid: tuple[int, int],
        patch: int,
        shape: tuple[int, ...],
        width: int,
        depth: int,
        heads: int,
        mlp_width: int,
        overlap: float = 0.0,
    ) -> None:
        super().__init__()
        self.grid, self.patch, self.shape = grid, patch, shape
        self.margin = math.ceil(overlap * patch)
        side = patch + 2 * self.margin
        centres = torch.arange(side) + 0.5
        ramp = torch.minimum(centres, side - centres).clamp(max=2 * self.margin)
        self.register_buffer("window", ramp.outer(ramp).reshape(-1, 1), persistent=False)
        self.embed = nn.Linear(channels, width)
        self.first_token = nn.Parameter(torch.zeros(1, 1, width))
        self.register_buffer("positions", sincos_positions(grid, width), persistent=False)
        self.blocks = nn.ModuleList(VitBlock(width, heads, mlp_width) for _ in range(depth))
        self.norm = nn.LayerNorm(width, 1e-12)
        self.output = nn.Linear(width, side * side * shape[2])
        nn.init.zeros_(self.output.weight)
        nn.init.constant_(self.output.bias, 0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        """Decode tokens [B, N, C] to images [B, C, H, W], roughly in [0, 1]."""
        return self.assemble(self.output(self.hidden(tokens)))

    def hidden(self, tokens: Tensor) -> Tensor:
        """Return the input of the output layer."""
        x = torch.cat([self.first_token.expand(len(tokens), -1, -1), self.embed(tokens) + self.positions], 1)
        for block in self.blocks:
            x = block(x)
        return self.norm(x[:, 1:])

    def assemble(self, patches: Tensor) -> Tensor:
        """Rearrange the output layer's patches into images."""
        if self.margin:
            pixels = rearrange(patches.float(), "b n (p c) -> b c p n", c=self.shape[2])
            weights = self.window.expand(1, *pixels.shape[2:])
            images = self._sum_patches((pixels * weights).flatten(1, 2)) / self._sum_patches(weights)
        else:
            pattern = "b (h w) (p q c) -> b c (h p) (w q)"
            images = rearrange(patches.float(), pattern, h=self.grid[0], p=self.patch, q=self.patch)
        return resize(images, self.shape[:2])

    def _sum_patches(self, patches: Tensor) -> Tensor:
        """Add overlapping patches [B, C · side², N] into images [B, C, H, W]."""
        size = (self.grid[0] * self.patch, self.grid[1] * self.patch)
        return F.fold(patches, size, self.patch + 2 * self.margin, padding=self.margin, stride=self.patch)
