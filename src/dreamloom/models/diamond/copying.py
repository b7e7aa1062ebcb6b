"""A denoiser's output layer that copies from the last frame, and its extra losses. DIAMOND itself has neither.

A small network cannot learn in minutes to reproduce a frame's detail, nor to cancel the noise in its input.
Images are one camera's, [B, C, H, W], so that operations run along rows and not along three colours.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.nn.pixels import scaled, warp

EXTRA_OUTPUTS = 5  # beside the colours: a flow, a gain, and the shares of the noisy and of the last frame
FLOW_SCALE, PAINT_SCALE = 0.1, 0.25  # for each unit of the network's output; a flow is in half sides of the frame
SURPRISE = 0.1  # roughly the std of the part of a pixel that the past does not predict
FLOW_CELLS, CONTRAST_CELL = (2, 8), 8  # pixels
CONTRAST_WEIGHT = 3.0


def mix(output: Tensor, last: Tensor, noisy: Tensor, variance: Tensor, patch: int) -> tuple[Tensor, Tensor]:
    """Return the estimate and the flow. Each pixel mixes the last frame, the noisy one, and a warped and repainted one.

    The share of the noisy frame starts as a Wiener filter's. Bicubic warping blurs less than bilinear when repeated.
    """
    paint, flow, gain, follows, stays = output.split([last.shape[1], 2, 1, 1, 1], 1)
    flow = scaled(FLOW_SCALE * F.avg_pool2d(flow, patch, ceil_mode=True), last.shape[2:])
    predicted = torch.addcmul(PAINT_SCALE * paint, 1 + PAINT_SCALE * gain, warp(last, flow, "bicubic"))
    estimate = predicted.lerp(noisy, (follows + (SURPRISE**2 / variance).log()).sigmoid())
    return estimate.lerp(last, (2 * stays - 2).sigmoid()), flow


def copy_error(estimate: Tensor, flow: Tensor, last: Tensor, frame: Tensor) -> Tensor:
    """Return the error [B] of the warped last frame alone, plus that of the estimate's contrast.

    The first trains the flow where the mix does not use it yet, and on coarse cells it finds a large motion.
    The second penalises blur, by which the squared error would hedge against an uncertain motion.
    """
    error = CONTRAST_WEIGHT * (_contrast(estimate) - _contrast(frame)).abs().mean((1, 2, 3))
    for cell in FLOW_CELLS:
        source, coarse, target = (F.avg_pool2d(each, cell, ceil_mode=True) for each in (last, flow, frame))
        error = error + (warp(source, coarse) - target).abs().mean((1, 2, 3))
    return error


def _contrast(images: Tensor) -> Tensor:
    """Return each cell's mean absolute difference of neighbouring pixels, down and across."""
    images = F.pad(images, (0, 1, 0, 1), mode="replicate")
    edges = torch.cat([images.diff(dim=2)[..., :-1], images.diff(dim=3)[:, :, :-1]], 1)
    return F.avg_pool2d(edges.abs(), CONTRAST_CELL, ceil_mode=True)
