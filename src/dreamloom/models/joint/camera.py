"""The convolutional encoder and decoder of a camera, or of a stack of its frames."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from dreamloom.core.interfaces import Observation, without_padding
from dreamloom.core.spec import Field
from dreamloom.nn.blocks import mlp, normalised, zeroed
from dreamloom.nn.pixels import resized
from dreamloom.nn.sprites import SpriteCodec

PATCH, STRIDE = 4, 16  # pixels in a patch's side, and in a cell of the last layer
THUMBNAIL = 8
SPRITE_SIZE, SPRITE_CODE = 0.375, 4  # a window's side relative to the frame's; the size of its code
RATE, ERROR_RATE = 0.002, 0.02  # of the running background and of the running errors
SPRITE_MARGIN = 0.15  # in units of the frames' variance


class Resample(nn.Module):
    """A convolution that halves or doubles the size of [B, H, W, C]. Its weight is a matrix, so Muon applies to it."""

    def __init__(self, inputs: int, outputs: int, doubles: bool = False) -> None:
        super().__init__()
        self.doubles, self.side = doubles, 4 if doubles else 3
        rows, columns = (inputs, outputs) if doubles else (outputs, inputs)
        reads = inputs * (4 if doubles else 9)
        self.weight = nn.Parameter(torch.randn(rows, self.side**2 * columns) / math.sqrt(reads))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.view(len(self.weight), self.side, self.side, -1).permute(0, 3, 1, 2)
        convolve = F.conv_transpose2d if self.doubles else F.conv2d
        return convolve(x.permute(0, 3, 1, 2), weight, self.bias, stride=2, padding=1).permute(0, 2, 3, 1)


class Renorm(nn.Module):
    """Batch renormalisation (Ioffe, 2017): the running statistics give the values, and the batch's the gradient.

    A batch holds few sequences, so its own statistics would shift each code by about a third of its spread.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size))
        self.variance = nn.Buffer(torch.ones(size))
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, x: Tensor, update: bool) -> Tensor:
        if not update:
            return (x - self.mean) * (self.variance + 1e-6).rsqrt()
        mean = x.mean(0)
        variance = (x - mean).square().mean(0) + 1e-6
        with torch.no_grad():
            self.count.add_(1)
            weight = (3 / (self.count + 2)).clamp(min=0.1)
            self.mean.lerp_(mean, weight)
            self.variance.lerp_((x - self.mean).square().mean(0), weight)
        unchanged = (x - mean) * (variance.detach() / variance).sqrt() + mean.detach()
        return self.forward(unchanged, False)


class CameraCodec(nn.Module):
    """Encodes a frame minus the background, with its change in brightness since the previous frame, and decodes both.

    Decoding the change keeps small moving things in the code. Frames are kept as patches, [B, H / 4, W / 4, C · 16].
    A sprite codec also locates objects, since a position generalises from fewer frames than the code does. Sprites stay
    sharp where a predicted code blurs, so `decode` uses them while drawing_error < code_error + `SPRITE_MARGIN`.
    """

    mean_picture = "each camera's mean frame"

    def __init__(
        self, fields: dict[str, Field], image_size: int, size: int, channels: int, sprites: int, shift: int
    ) -> None:
        super().__init__()
        self.fields, self.size, self.shift = fields, size, shift
        self.full = next(iter(fields.values())).shape[:2]
        shrink = min(image_size / max(self.full), 1)
        self.sides = tuple(max(round(side * shrink / STRIDE), 1) * STRIDE for side in self.full)
        self.colours = sum(field.shape[2] for field in fields.values())
        self.grid = (self.sides[0] // PATCH, self.sides[1] // PATCH)
        cells, values = (self.sides[0] // STRIDE, self.sides[1] // STRIDE, 2 * channels), (self.colours + 1) * PATCH**2
        self.frame_size, self.summary_size = math.prod(self.sides), THUMBNAIL**2 * self.colours
        self.background = nn.Buffer(torch.zeros(*self.grid, values))
        self.variance = nn.Buffer(torch.ones(2))  # of the frames and of their changes
        self.count = nn.Buffer(torch.zeros(()))
        self.encoder = nn.Sequential(
            *(nn.Linear(values, channels), nn.ReLU(inplace=True)),
            *(Resample(channels, channels), nn.ReLU(inplace=True)),
            *(Resample(channels, 2 * channels), nn.ReLU(inplace=True)),
            *(nn.Flatten(), nn.Linear(math.prod(cells), size, bias=False)),
        )
        # Without this norm, the code shrinks toward a constant, which is easy to predict.
        self.norm = Renorm(size)
        self.decoder = nn.Sequential(
            *(nn.Linear(size, math.prod(cells)), nn.ReLU(inplace=True), nn.Unflatten(1, cells)),
            *(Resample(2 * channels, channels, doubles=True), nn.ReLU(inplace=True)),
            *(Resample(channels, channels, doubles=True), nn.ReLU(inplace=True)),
            zeroed(nn.Linear(channels, values)),
        )
        height, width = self.sides
        side = 2 * round(SPRITE_SIZE * max(self.sides) / 2)
        self.sprites = SpriteCodec((height, width, self.colours), sprites, SPRITE_CODE, side) if sprites else None
        if sprites:
            self.appearance = nn.Sequential(mlp(2 * sprites, 64, 2), zeroed(nn.Linear(64, SPRITE_CODE * sprites)))
        self.code_error = nn.Buffer(torch.ones(()))  # running means, relative to the variance
        self.drawing_error = nn.Buffer(torch.ones(()))

    def read(self, observation: Observation) -> Tensor:
        """Return the frames as patches [..., H / 4, W / 4, C, 16], at the modelled size."""
        parts = [without_padding(observation, key) for key in self.fields]
        frames = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        leading, frames = frames.shape[:-3], frames.flatten(0, -4)
        if self.sides != self.full:
            frames = resized(frames.float(), self.sides, antialias=self.sides[0] < self.full[0])
        patches = frames.reshape(-1, self.grid[0], PATCH, self.grid[1], PATCH, self.colours).permute(0, 1, 3, 5, 2, 4)
        return patches.reshape(*leading, *self.grid, self.colours, PATCH**2).float()

    def summary(self, frames: Tensor) -> Tensor:
        """Return a flat thumbnail of the frames minus the background, for `FrameAttention`."""
        centred = frames.mean(-1) - self.background.unflatten(-1, (-1, PATCH**2))[..., :-1, :].mean(-1)
        small = resized(centred.flatten(0, -4), (THUMBNAIL, THUMBNAIL), antialias=self.grid[0] > THUMBNAIL)
        return small.reshape(*frames.shape[:-4], self.summary_size) * self.variance[0].clamp(min=1e-6).rsqrt()

    def brightness(self, frames: Tensor) -> Tensor:
        """Return each pixel's mean over the colours, which `inputs` needs of the previous frame."""
        return (frames.sum(-2) / self.colours).flatten(-3)

    def inputs(self, frames: Tensor, previous: Tensor, update: bool = False) -> Tensor:
        """Return the standardised patches of the frames and of their change from the `previous` brightness."""
        change = (self.brightness(frames) - previous).view(-1, *self.grid, PATCH**2)
        values = torch.cat([frames.flatten(-2), change], -1)
        if update:
            self._update(values)
        return values.sub_(self.background).mul_(self._scale().reciprocal())

    def encode(self, inputs: Tensor) -> Tensor:
        learns = self.training and torch.is_grad_enabled()
        inputs = shifted(inputs, self.shift) if learns and self.shift else inputs
        return normalised(self.norm(self.encoder(inputs).float(), update=learns))

    @torch.no_grad()
    def positions(self, inputs: Tensor) -> Tensor:
        """Return the sprites' positions [B, 2 · sprites]. Only `sprite_error` trains them."""
        assert self.sprites is not None
        return self.sprites.positions(self._images(inputs))[0].flatten(1)

    def sprite_error(self, pairs: Tensor) -> Tensor:
        """Return the sprites' loss on the inputs of consecutive frames [B, 2, ...]."""
        assert self.sprites is not None
        images = self._images(pairs.flatten(0, 1))
        terms, latents = self.sprites.loss(images, noise=0.1, smoothness=0.1)
        guess = self._with_appearance(latents[..., :2].detach().flatten(1))
        terms["appearance"] = F.mse_loss(guess, latents.detach())
        if self.training:
            with torch.no_grad():
                self.drawing_error.lerp_(F.mse_loss(self.sprites.decode(guess[::2]), images[::2]), ERROR_RATE)
        return torch.stack(list(terms.values())).sum()

    def errors(self, code: Tensor, inputs: Tensor) -> Tensor:
        """Return the squared error of each reconstruction, relative to the variance."""
        errors = F.mse_loss(self.decoder(code).float(), inputs, reduction="none")
        if self.training:
            self.code_error.lerp_(errors.detach()[..., : -(PATCH**2)].mean(), ERROR_RATE)
        return errors.flatten(1).mean(1)

    def decode(self, code: Tensor, positions: Tensor) -> Observation:
        frames = self._images(self.decoder(code))
        if self.sprites:
            drawn = self.sprites.decode(self._with_appearance(positions))
            frames = drawn.where(self.drawing_error < self.code_error + SPRITE_MARGIN, frames)
        frames = frames * self._scale()[0] + self._images(self.background[None])
        frames = resized(frames, self.full, antialias=self.full[0] < self.sides[0]).clamp(0, 255)
        parts = frames.split([field.shape[2] for field in self.fields.values()], -1)
        return {
            key: part if field.fractional else part.round().to(torch.uint8)
            for (key, field), part in zip(self.fields.items(), parts, strict=True)
        }

    def _with_appearance(self, positions: Tensor) -> Tensor:
        """Return the sprites' latents [B, sprites, 2 + code], with each code inferred from all the positions."""
        codes = self.appearance(positions).float().unflatten(1, (-1, SPRITE_CODE))
        return torch.cat([positions.unflatten(1, (-1, 2)), codes], 2)

    def _images(self, values: Tensor) -> Tensor:
        """Rearrange patches to frames [B, H, W, C], and drop the changes in brightness."""
        patches = values[..., : -(PATCH**2)].unflatten(-1, (-1, PATCH, PATCH))
        return patches.permute(0, 1, 4, 2, 5, 3).flatten(1, 2).flatten(2, 3)

    def _scale(self) -> Tensor:
        """Return the std of each value of a patch. A still camera's change gets a tenth of the frames' std."""
        frames = self.variance[:1].clamp(min=1e-6)
        changes = self.variance[1:].maximum(frames / 100)
        return torch.cat([frames.expand(self.colours * PATCH**2), changes.expand(PATCH**2)]).sqrt()

    def _update(self, values: Tensor) -> None:
        self.count.add_(1)
        weight, values = self.count.reciprocal().clamp(min=RATE), values[:: max(len(values) // 16, 1)]
        # Unlike a mean, a median has no trace of moving objects.
        self.background.lerp_(values.sort(0).values[len(values) // 2], weight)
        squares = (values - self.background).square().mean((0, 1, 2))
        self.variance.lerp_(torch.stack([squares[: -(PATCH**2)].mean(), squares[-(PATCH**2) :].mean()]), weight)


def shifted(patches: Tensor, most: int) -> Tensor:
    """Move each frame by a random offset of up to `most` pixels, as in DrQ (Kostrikov et al., 2021). Zeros fill in."""
    frames = rearrange(patches, "b h w (c y x) -> b c (h y) (w x)", y=PATCH, x=PATCH)
    count, _, height, width = frames.shape
    views = F.pad(frames, (most,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    down, right = torch.randint(2 * most + 1, (2, count), device=frames.device)
    moved = views[torch.arange(count, device=frames.device), :, down, right]
    return rearrange(moved, "b c (h y) (w x) -> b h w (c y x)", y=PATCH, x=PATCH)
