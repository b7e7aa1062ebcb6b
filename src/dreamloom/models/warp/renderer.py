"""The network that draws a predicted frame by copying, warping and blurring the last real one."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dreamloom.core.spec import Spec
from dreamloom.nn.blocks import mlp, normalised, zeroed
from dreamloom.nn.pixels import Conv, ConvBlock, coordinates, depth_to_space, scaled, warp

STRIDE, MULTIPLE = 4, 16  # pixels in a cell of the finest features, and of the coarsest
SOURCE_LOGITS = (1.0, 1.0, -1.0, -2.0, -1.0)  # at the start: copied, warped, blurred, much blurred, sketched
OUTPUTS = (2, 1, 1, len(SOURCE_LOGITS), 3)  # flow, the shares of the affine and the observed flow, mix, detail
LEVELS, ITERATIONS, WINDOW = 3, 2, 5
DAMPING = 2e-4  # added to the squared image gradients, so that flat regions keep the coarser level's flow
LEAST_CROP = 0.7  # of each side
INVERTED_SHARE = 0.25


class ColourLayers(nn.Module):
    """The layers that depend on the number of colour channels."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.frames, self.sketches = Conv(2 * channels, width, STRIDE, STRIDE), Conv(3 * channels, width, 4, 2)
        self.pixels = zeroed(Conv(width, STRIDE**2 * channels, 1))


class Renderer(nn.Module):
    """A U-Net that all cameras share. It reads the anchor once, and then draws any number of later frames directly.

    Each frame is split into a low band, at a quarter of its size, and the remaining detail. The low bands of five
    sources are mixed, and the details of three have a gate each, so an uncertain region can blur without fading.
    """

    def __init__(self, spec: Spec, path: int, channels: int, width: int) -> None:
        super().__init__()
        self.cameras, widths = len(spec.cameras), [channels, 2 * channels, 3 * channels]
        colours = sorted({spec.observations[key].shape[2] for key in spec.cameras})
        self.ports: Any = nn.ModuleDict({str(each): ColourLayers(each, channels) for each in colours})
        self.path = mlp(path, width, 2)
        self.affine = zeroed(nn.Linear(width, 6 * self.cameras))
        self.condition = mlp(width + self.cameras + 8, width, 1)
        self.motion = Conv(4, channels, 1)
        self.shrink = nn.ModuleList(Conv(fine, coarse, 2, 2) for fine, coarse in itertools.pairwise(widths))
        self.enlarge = nn.ModuleList(Conv(coarse, fine, 1) for fine, coarse in itertools.pairwise(widths))
        self.read = nn.ModuleList(ConvBlock(each) for each in widths[1:])
        self.write = nn.ModuleList(ConvBlock(each, width) for each in widths)
        self.head = zeroed(Conv(channels, sum(OUTPUTS), 1))
        self.head.bias.data.split(OUTPUTS)[3].copy_(torch.tensor(SOURCE_LOGITS))

    def forward(self, camera: int, context: Tensor, sketches: Tensor, path: Tensor, mirror: Tensor) -> Tensor:
        """Return S frames [B, S, C, H, W].

        `context` [B, 2, C, H, W] is the frame before the anchor, and the anchor. `sketches` [B, 1 + S, C, h, w] are
        those of the anchor and of each frame. `path` [B, S, D] describes the actions in between, and `mirror` [B, 1]
        is −1 where the images were mirrored.
        """
        (height, width), count = context.shape[3:], path.shape[1]
        ports, padding = self.ports[str(context.shape[2])], (0, -width % MULTIPLE, 0, -height % MULTIPLE)
        previous, frame = F.pad(context.flatten(1, 2), padding, mode="replicate").chunk(2, 1)
        sketched = F.pad(scaled(sketches.flatten(1, 2), (height, width)), padding, mode="replicate")
        sketched = sketched.unflatten(1, (count + 1, -1))
        low = F.avg_pool2d(frame, STRIDE)
        observed = optical_flow(low, F.avg_pool2d(previous, STRIDE))
        skips = self._read(ports, frame, previous, observed)

        def each_frame(x: Tensor) -> Tensor:
            return x.repeat_interleave(count, 0)

        hidden, mirror = self.path(path.flatten(0, 1)), each_frame(mirror)
        affine = self.affine(hidden).unflatten(1, (self.cameras, 2, 3))[:, camera].float()
        signs = F.pad(mirror, (0, 2), value=1.0)
        affine = affine * signs[:, :2, None] * signs[:, None]
        half, halves = (scaled(each, [side // 2 for side in frame.shape[2:]]) for each in (frame, sketched))
        first, later, sketched = halves[:, 0], halves[:, 1:].flatten(0, 1), sketched[:, 1:].flatten(0, 1)
        sketch_error = (first - half).square().mean((1, 2, 3))[:, None]
        which = torch.eye(self.cameras, device=path.device)[camera].expand(len(hidden), -1)
        inputs = [hidden, which, mirror, affine.flatten(1), each_frame((sketch_error + 1e-4).log() + 5)]
        condition = self.condition(torch.cat(inputs, 1))
        differences = torch.cat(
            [later - each_frame(half), later - each_frame(first), each_frame((first - half).abs())], 1
        )
        x = self.write[2](each_frame(skips[2]), condition)
        x = self.write[1](each_frame(skips[1]) + _doubled(self.enlarge[1](x)), condition)
        x = each_frame(skips[0]) + _doubled(self.enlarge[0](x)) + ports.sketches(5 * differences.movedim(1, 3))
        x = self.write[0](x, condition)
        x = normalised(x)
        flow, rigid, inertia, mix, detail = self.head(x).float().movedim(3, 1).contiguous().split(OUTPUTS, 1)
        field = (affine[..., None, None] * F.pad(coordinates(low), (0, 0, 0, 0, 0, 1), value=1.0)[:, None]).sum(2)
        flow = 0.05 * flow + 0.2 * rigid.sigmoid() * field + inertia * each_frame(observed)
        output = _compose(each_frame(frame), each_frame(low), sketched, flow, mix, detail)
        output = output + 0.03 * depth_to_space(ports.pixels(x), STRIDE).movedim(3, 1)
        return output[..., :height, :width].unflatten(0, (-1, count))

    def _read(self, ports: ColourLayers, frame: Tensor, previous: Tensor, observed: Tensor) -> list[Tensor]:
        """Return the anchor's features at each of the three sizes."""
        centred = frame - frame.mean((2, 3), keepdim=True)
        contrast = centred.square().mean((1, 2, 3), keepdim=True).sqrt() + 0.05
        pixels = torch.cat([centred, 2 * (frame - previous).abs()], 1) / contrast
        motion = torch.cat([(30 * observed).asinh(), 2 * coordinates(observed).expand_as(observed)], 1)
        skips = [F.silu(ports.frames(pixels.movedim(1, 3)) + self.motion(motion.movedim(1, 3)))]
        for shrink, block in zip(self.shrink, self.read, strict=True):
            skips.append(block(shrink(skips[-1])))
        return skips


def _doubled(x: Tensor) -> Tensor:
    return F.interpolate(x.movedim(3, 1), scale_factor=2, mode="bilinear").movedim(1, 3)


def _compose(frame: Tensor, low: Tensor, sketched: Tensor, flow: Tensor, mix: Tensor, detail: Tensor) -> Tensor:
    """Mix the sources. `frame` and `sketched` have the full size, and the rest a quarter of it."""
    size, sketched_low = frame.shape[2:], F.avg_pool2d(sketched, STRIDE)
    blurred = box_blur(low, 3)
    much_blurred = scaled(box_blur(F.avg_pool2d(blurred, 2), 3), low.shape[2:])
    sources = torch.cat([low, warp(torch.cat([low, blurred, much_blurred], 1), flow), sketched_low], 1)
    weights = mix.softmax(1)
    mixed = (sources.unflatten(1, (len(SOURCE_LOGITS), -1)) * weights[:, :, None]).sum(1)
    gates = torch.cat([weights[:, :1], weights[:, 1:4].sum(1, keepdim=True), weights[:, 4:]], 1)
    copied, moved, drawn = scaled(gates * (detail + 2).sigmoid(), size).chunk(3, 1)
    high = frame - scaled(low, size)
    output = torch.addcmul(torch.addcmul(scaled(mixed, size), copied, high), moved, warp(high, scaled(flow, size)))
    return torch.addcmul(output, drawn, sketched - scaled(sketched_low, size))


def box_blur(images: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(F.pad(images, (side // 2,) * 4, mode="replicate"), side, 1)


@torch.no_grad()
def optical_flow(frame: Tensor, previous: Tensor) -> Tensor:
    """Return the flow that warps `previous` to `frame`, by pyramidal Lucas–Kanade."""
    pair = torch.stack([frame.mean(1), previous.mean(1)], 1)
    flow = torch.zeros_like(pair[:, :, :1, :1])
    for level in reversed(range(LEVELS)):
        height, width = (max(side >> level, 1) for side in pair.shape[2:])
        (now, before), flow = scaled(pair, (height, width)).chunk(2, 1), scaled(flow, (height, width))
        edged = F.pad(now, (1, 1, 1, 1), mode="replicate")
        dx, dy = (edged[..., 1:-1, 2:] - edged[..., 1:-1, :-2]) / 2, (edged[..., 2:, 1:-1] - edged[..., :-2, 1:-1]) / 2
        xx, xy, yy = box_blur(torch.cat([dx * dx + DAMPING, dx * dy, dy * dy + DAMPING], 1), WINDOW).chunk(3, 1)
        for _ in range(ITERATIONS):
            ex, ey = box_blur(torch.cat([dx, dy], 1) * (now - warp(before, flow)), WINDOW).chunk(2, 1)
            x, y = ((each / (xx * yy - xy * xy)).clamp(-1, 1) for each in (yy * ex - xy * ey, xx * ey - xy * ex))
            flow = flow + torch.cat([x * (2 / width), y * (2 / height)], 1)
    return flow


class Augmentation:
    """A random crop, mirroring and change of colours for each of B sequences [B, T, C, H, W] of any size.

    Without them, the renderer memorises the training scenes.
    """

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
