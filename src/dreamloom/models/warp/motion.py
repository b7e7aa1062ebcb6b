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
    """Resize [..., H, W] bilinearly, with antialiasing. On a CPU, two matmuls beat torch's kernels severalfold."""
    if tuple(size) == images.shape[-2:]:
        return images
    rows, columns = (_resampling(old, new, images.device) for old, new in zip(images.shape[-2:], size, strict=True))
    with torch.autocast(images.device.type, enabled=False):
        return rows @ (images @ columns.T) if size[0] < images.shape[-2] else (rows @ images) @ columns.T


def shrunk(images: Tensor, size: Sequence[int]) -> Tensor:
    """Convert an image field [B, H, W, C] to [B, C, h, w] in [0, 1], without transposing it at its full size."""
    rows, columns = (_resampling(old, new, images.device) for old, new in zip(images.shape[1:3], size, strict=True))
    with torch.autocast(images.device.type, enabled=False):
        return (rows @ images.flatten(2).float()).unflatten(2, images.shape[2:]).movedim(3, 1) @ (columns.T / 255)


def _resampling(old: int, new: int, device: torch.device) -> Tensor:
    """Return the matrix [new, old] of a triangle filter."""
    sources, targets = ((torch.arange(side, device=device) + 0.5) / side for side in (old, new))
    weights = (1 - min(old, new) * (targets[:, None] - sources).abs()).relu()
    return weights / weights.sum(1, keepdim=True)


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
