"""Warping and optical flow. A flow [B, 2, H, W] holds each pixel's offset to its source, as x and y in half sides."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS, ITERATIONS, WINDOW = 3, 2, 5
DAMPING = 2e-4  # added to the squared image gradients, so that flat regions keep the coarser level's flow


def coordinates(like: Tensor) -> Tensor:
    """Return the pixel centres [1, 2, H, W] of images [..., H, W], as x and y in (−1, 1)."""
    y, x = ((2 * torch.arange(side, device=like.device) + 1) / side - 1 for side in like.shape[-2:])
    return torch.stack(torch.broadcast_tensors(x, y[:, None]))[None]


def scaled(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize [B, C, H, W], by averaging if it shrinks and else bilinearly."""
    if tuple(size) == images.shape[2:]:
        return images
    if size[0] <= images.shape[2] and size[1] <= images.shape[3]:
        return F.adaptive_avg_pool2d(images, (size[0], size[1]))
    return F.interpolate(images, tuple(size), mode="bilinear")


def box_blur(images: Tensor, side: int) -> Tensor:
    return F.avg_pool2d(F.pad(images, (side // 2,) * 4, mode="replicate"), side, 1)


def warp(images: Tensor, flow: Tensor) -> Tensor:
    return F.grid_sample(images, (coordinates(flow) + flow).movedim(1, 3), padding_mode="border", align_corners=False)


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
