"""The diffusion model of the next frame, in the formulation of EDM (Karras et al., 2022): its loss and its sampler."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dreamloom.models.diamond.layers import UNet
from dreamloom.nn.blocks import masked_mean, mlp
from dreamloom.nn.pixels import warp

SIGMA_DATA = 0.5
SIGMA_MIN, SIGMA_MAX, RHO = 0.002, 5.0, 7  # of the sampler's noise levels
LOG_SIGMA_STD, TRAINED_SIGMA_MAX = 1.2, 20.0
FLOW_SCALE = 0.1  # half sides of the frame, for each unit of the network's output
COPY_OUTPUTS = 4  # for each camera: a flow, and the logits of the last frame and of the warped one


class Denoiser(nn.Module):
    """Estimates a frame from its noisy version, the `context` frames before it, and their controls.

    A frame's *controls* are the action taken at it and the observation's other fields. With `copies`, each pixel of
    the estimate is a learned mix of the network's own, of the last frame's, and of the last frame's after a flow.
    """

    def __init__(
        self,
        colours: Sequence[int],
        controls: int,
        context: int,
        channels: Sequence[int],
        depth: int,
        condition: int,
        patch: int,
        copies: bool,
        offset_noise: float,
        log_sigma_mean: float,
        num_steps: int,
    ) -> None:
        super().__init__()
        self.colours, self.context, self.copies, self.num_steps = list(colours), context, copies, num_steps
        self.offset_noise, self.log_sigma_mean = offset_noise, log_sigma_mean
        self.frequencies = nn.Buffer(torch.randn(math.ceil(condition / 2)))
        self.embedding = nn.Parameter(torch.randn(controls, math.ceil(condition / context)))
        self.condition = nn.Sequential(*mlp(condition, condition, 1), nn.Linear(condition, condition))
        self.width, outputs = condition, sum(colours) + COPY_OUTPUTS * len(colours) * copies
        self.unet = UNet((context + 1) * sum(colours), outputs, channels, depth, condition, patch)

    def forward(self, noisy: Tensor, sigma: Tensor, past: Tensor, controls: Tensor) -> tuple[Tensor, Tensor]:
        """Return the estimate c_skip · x + c_out · F(c_in · x, c_noise) of frames [B, H, W, C], and c_out.

        `sigma` is [B], `past` [B, context, H, W, C] and `controls` [B, context, D], oldest first.
        """
        variance = sigma.square() + self.offset_noise**2
        angles = 2 * math.pi * (variance.log() / 8)[:, None] * self.frequencies
        embedded = (controls @ self.embedding).flatten(1)[:, -self.width :]
        condition = self.condition(torch.cat([angles.cos(), angles.sin()], 1)[:, : self.width] + embedded)
        variance = variance[:, None, None, None]
        c_in = (variance + SIGMA_DATA**2).rsqrt()
        c_skip, c_out = (SIGMA_DATA * c_in).square(), SIGMA_DATA * variance.sqrt() * c_in
        output = self.unet(torch.cat([*(past / SIGMA_DATA).unbind(1), c_in * noisy], 3), condition).to(noisy.dtype)
        estimate = torch.addcmul(c_skip * noisy, c_out, output[..., : noisy.shape[3]])
        return self._mixed(estimate, past[:, -1], output[..., noisy.shape[3] :]) if self.copies else estimate, c_out

    def _mixed(self, estimate: Tensor, last: Tensor, output: Tensor) -> Tensor:
        # With the channels first, each operation runs along rows of pixels and not along three colours.
        estimate, last, output = (each.movedim(3, 1).contiguous() for each in (estimate, last, output))
        views = []
        for own, old, outputs in zip(
            estimate.split(self.colours, 1), last.split(self.colours, 1), output.split(COPY_OUTPUTS, 1), strict=True
        ):
            flow, gates = outputs.split(2, 1)
            moves, stays = (2 * gates).sigmoid().split(1, 1)
            views.append(own.lerp(warp(old, FLOW_SCALE * flow), moves).lerp(old, stays))
        return torch.cat(views, 1).movedim(1, 3)

    def quantised(self, estimate: Tensor) -> Tensor:
        """Clamp an estimate to 8 bits. DIAMOND rounds down, which would darken a copied pixel at every step."""
        levels = (estimate.detach().clamp(-1, 1) + 1) * 127.5
        return (levels.round() if self.copies else levels.floor()) / 127.5 - 1

    def loss(self, frames: Tensor, controls: Tensor, mask: Tensor) -> Tensor:
        """Return the mean of ((estimate − frame) / c_out)² over the frames [B, T, H, W, C] after the first `context`.

        Each estimate replaces its frame in the context of the next, so that the model learns to correct its errors.
        """
        past, losses = frames[:, : self.context], []
        for t in range(self.context, frames.shape[1]):
            frame = frames[:, t]
            log_sigma = self.log_sigma_mean + LOG_SIGMA_STD * torch.randn_like(frame[:, 0, 0, 0])
            sigma = log_sigma.exp().clamp(SIGMA_MIN, TRAINED_SIGMA_MAX)
            offset = self.offset_noise * torch.randn_like(frame[:, :1, :1])
            noisy = torch.addcmul(frame + offset, sigma[:, None, None, None], torch.randn_like(frame))
            estimate, c_out = self(noisy, sigma, past, controls[:, t - self.context : t])
            losses.append(masked_mean(((estimate - frame) / c_out).square().mean((1, 2, 3)), mask[:, t]))
            past = torch.cat([past[:, 1:], self.quantised(estimate)[:, None]], 1)
        return torch.stack(losses).mean()

    @torch.no_grad()
    def sample(self, noise: Tensor, past: Tensor, controls: Tensor) -> Tensor:
        """Take `num_steps` Euler steps from standard normal noise, which DIAMOND does not scale by the first σ."""
        high, low = SIGMA_MAX ** (1 / RHO), SIGMA_MIN ** (1 / RHO)
        sigmas = [(high + (low - high) * step / max(self.num_steps - 1, 1)) ** RHO for step in range(self.num_steps)]
        x = noise
        for sigma, following in itertools.pairwise([*sigmas, 0.0]):
            estimate, _ = self(x, torch.full_like(x[:, 0, 0, 0], sigma), past, controls)
            x = self.quantised(estimate).lerp(x, following / sigma)
        return x
