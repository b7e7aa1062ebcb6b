"""An image codec with a static background and a few moving sprites, each a position and an appearance code."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor, nn

from dreamloom.core.interfaces import Metrics

CELL = 4  # the side of an attention cell, in pixels
POSITION_RANGE = 3.0  # the latent value at the edge of the image's longer side
HIDDEN = 64


class SpriteCodec(nn.Module):
    """Locates each sprite by spatial softmax, and encodes the window around it. Decoding pastes the windows back.

    Motion is then linear in two latent values, so a small world model generalises from little data. Images are
    standardised differences from the background, [B, H, W, C], with H and W divisible by `CELL`.
    """

    def __init__(self, shape: tuple[int, int, int], sprites: int, code: int, side: int) -> None:
        super().__init__()
        height, width, colours = self.shape = shape
        self.sprites, self.side, self.size = sprites, side, sprites * (2 + code)
        self.features = nn.Sequential(
            nn.Conv2d(colours, 16, CELL, CELL), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1), nn.SiLU()
        )
        self.attention = nn.Linear(16, sprites)
        self.lean = nn.Parameter(torch.zeros(2, sprites))  # each sprite's attention bias, linear in (y, x)
        self.read = nn.Linear(side * side * colours, HIDDEN)
        self.read_bias = nn.Parameter(torch.zeros(sprites, HIDDEN))
        self.to_code = nn.Parameter(torch.randn(sprites, HIDDEN, code) / math.sqrt(HIDDEN))
        self.from_code = nn.Parameter(torch.randn(sprites, code, HIDDEN) / math.sqrt(code))
        self.draw_bias = nn.Parameter(torch.randn(sprites, HIDDEN) / 2)
        pixels = nn.Linear(HIDDEN, side * side * colours)
        with torch.no_grad():
            pixels.weight *= 0.1
            pixels.bias.zero_()
        self.draw = nn.Sequential(nn.SiLU(), nn.Linear(HIDDEN, HIDDEN), nn.SiLU(), pixels)

        last = torch.tensor([height, width]) - 1
        cells = torch.cartesian_prod(torch.arange(0, height, CELL), torch.arange(0, width, CELL)) + (CELL - 1) / 2
        self.half_extent = (max(height, width) - CELL) / 2  # pixels from the centre to grid coordinate 1
        self.row_stride = (width + side) * colours  # the row stride of the image, padded by half a window on each side
        offsets = torch.arange(side + 1)[:, None] * self.row_stride + torch.arange((side + 1) * colours)
        self.grid = nn.Buffer((cells - last / 2) / self.half_extent, persistent=False)
        self.offsets = nn.Buffer(offsets.flatten(), persistent=False)
        self.middle = nn.Buffer(last / 2, persistent=False)
        self.last = nn.Buffer(last, persistent=False)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return latents [B, sprites, 2 + code] and the mean spatial variance of the attention."""
        position, spread = self.positions(images)
        hidden = F.silu(self.read(self._crop(images, position.detach())) + self.read_bias)
        return torch.cat([position, torch.einsum("bsh,shc->bsc", hidden, self.to_code)], -1), spread

    def positions(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return positions [B, sprites, 2] and the mean spatial variance of the attention."""
        features = rearrange(self.features(rearrange(images, "b h w c -> b c h w")), "b c h w -> b (h w) c")
        # Adding the log of the foreground energy directs attention to objects from the first update.
        energy = reduce(images.square(), "b (h y) w c -> b h (w c)", "mean", y=CELL)
        energy = reduce(energy, "b h (w x) -> b (h w) 1", "mean", x=CELL * self.shape[2])
        logits = 4 * (self.attention(features) + self.grid @ self.lean) + (energy + 0.01).log()
        with torch.autocast(images.device.type, enabled=False):  # Positions need sub-pixel precision.
            weights = logits.float().transpose(1, 2).softmax(-1)
            centre = weights @ self.grid
            spread = (weights @ self.grid.square() - centre.square()).sum(-1).mean()
        return POSITION_RANGE * centre, spread

    def decode(self, latents: Tensor) -> Tensor:
        (height, width, colours), side = self.shape, self.side
        hidden = torch.einsum("bsc,sch->bsh", latents[..., 2:], self.from_code) + self.draw_bias
        windows = F.pad(self.draw(hidden).float().unflatten(-1, (side, side * colours)), (colours, colours, 1, 1))
        index, fraction = self._locate(latents[..., :2])
        windows = self._shift(windows, 1 - fraction)
        canvas = windows.new_zeros(latents.shape[0], (height + side) * self.row_stride)
        canvas = canvas.scatter_add(1, index, windows.flatten(1)).view(-1, height + side, width + side, colours)
        return canvas[:, side // 2 : -side // 2, side // 2 : -side // 2]

    def loss(
        self, images: Tensor, noise: float, smoothness: float, real: Tensor | None = None
    ) -> tuple[Metrics, Tensor]:
        """Return the weighted loss terms and the latents of B pairs of consecutive images [2B, H, W, C].

        `real` has the same shape, and is 0 for padding.
        """
        latents, spread = self.encode(images)
        jitter = noise * torch.randn_like(latents)
        jitter[..., :2] *= 0.2  # Positions must stay precise.
        error = self.decode(latents + jitter) - images
        error = rearrange(error if real is None else error * real, "b h w c -> b c h w")
        # Pooled errors give a gradient to a sprite that does not yet overlap its object.
        coarse = F.avg_pool2d(error, CELL)
        terms = {
            "pixels": error.square().mean(),
            "coarse": coarse.square().mean() + 4 * F.avg_pool2d(coarse, 2).square().mean(),
            "smoothness": smoothness * latents.unflatten(0, (-1, 2)).diff(dim=1).square().mean(),
            "focus": 0.1 * spread,
            "code_size": 0.01 * latents[..., 2:].square().mean(),
        }
        return terms, latents

    def _locate(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return each window's indices into the flat padded image, and its sub-pixel offset."""
        pixel = position.nan_to_num() * (self.half_extent / POSITION_RANGE) + self.middle
        pixel = pixel.clamp(min=0).minimum(self.last - 1e-3)
        corner = pixel.detach().long()
        start = corner[..., 0] * self.row_stride + corner[..., 1] * self.shape[2]
        return (start[..., None] + self.offsets).flatten(1), pixel - corner

    def _shift(self, windows: Tensor, fraction: Tensor) -> Tensor:
        """Shift each window by its sub-pixel offset, bilinearly. This is much cheaper than `grid_sample`."""
        colours = self.shape[2]
        windows = torch.lerp(windows[..., :-1, :], windows[..., 1:, :], fraction[..., 0, None, None])
        return torch.lerp(windows[..., :-colours], windows[..., colours:], fraction[..., 1, None, None])

    def _crop(self, images: Tensor, position: Tensor) -> Tensor:
        half, colours = self.side // 2, self.shape[2]
        canvas = F.pad(images.flatten(2), (half * colours, half * colours, half, half)).flatten(1)
        index, fraction = self._locate(position)
        windows = canvas.gather(1, index).view(images.shape[0], self.sprites, self.side + 1, -1)
        return self._shift(windows, fraction).flatten(2)
