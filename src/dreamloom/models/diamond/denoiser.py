"""The diffusion model of the next frame, in the formulation of EDM (Karras et al., 2022): its loss and its sampler."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dreamloom.models.diamond.copying import EXTRA_OUTPUTS, copy_error, mix
from dreamloom.models.diamond.layers import UNet
from dreamloom.nn.blocks import masked_mean, mlp

SIGMA_DATA = 0.5
RHO = 7  # The sampler's noise levels are evenly spaced in σ^(1/ρ).
LOG_SIGMA_STD, TRAINED_SIGMAS = 1.2, (0.002, 20.0)


class Noise(NamedTuple):
    offset: float  # the std of the noise that all pixels of a channel share
    log_sigma_mean: float  # in training
    sigmas: tuple[float, float]  # the sampler's first and last level
    start: float  # the std of the noise that it starts from


class Estimate(NamedTuple):
    frame: Tensor  # [B, H, W, C]
    c_out: Tensor  # [B, 1, 1, 1]
    flows: Sequence[Tensor]  # [B, 2, H, W] for each camera, with `copies`


class Denoiser(nn.Module):
    """Estimates a frame from its noisy version, the `context` frames before it, and their controls.

    A frame's *controls* are the action taken at it and the observation's other fields. With `copies`, the estimate
    is `copying.mix` of the network's output.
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
        noise: Noise,
        num_steps: int,
    ) -> None:
        super().__init__()
        self.colours, self.context, self.copies, self.num_steps = list(colours), context, copies, num_steps
        self.noise, self.patch = noise, patch
        self.frequencies = nn.Buffer(torch.randn(math.ceil(condition / 2)))
        self.embedding = nn.Parameter(torch.randn(controls, math.ceil(condition / context)))
        self.condition = nn.Sequential(*mlp(condition, condition, 1), nn.Linear(condition, condition))
        self.width, outputs = condition, sum(colours) + EXTRA_OUTPUTS * len(colours) * copies
        self.unet = UNet((context + 1) * sum(colours), outputs, channels, depth, condition, patch)

    def forward(self, noisy: Tensor, sigma: Tensor, past: Tensor, controls: Tensor) -> Estimate:
        """Return the estimate c_skip · x + c_out · F(c_in · x, c_noise) of frames [B, H, W, C].

        `sigma` is [B], `past` [B, context, H, W, C] and `controls` [B, context, D], oldest first.
        """
        variance = sigma.square() + self.noise.offset**2
        angles = 2 * math.pi * (variance.log() / 8)[:, None] * self.frequencies
        embedded = (controls @ self.embedding).flatten(1)[:, -self.width :]
        condition = self.condition(torch.cat([angles.cos(), angles.sin()], 1)[:, : self.width] + embedded)
        variance = variance[:, None, None, None]
        c_in = (variance + SIGMA_DATA**2).rsqrt()
        c_skip, c_out = (SIGMA_DATA * c_in).square(), SIGMA_DATA * variance.sqrt() * c_in
        output = self.unet(torch.cat([*(past / SIGMA_DATA).unbind(1), c_in * noisy], 3), condition).to(noisy.dtype)
        if not self.copies:
            return Estimate(torch.addcmul(c_skip * noisy, c_out, output), c_out, [])
        cameras = zip(self._cameras(output, EXTRA_OUTPUTS), *map(self._cameras, (past[:, -1], noisy)), strict=True)
        views, flows = zip(*(mix(own, last, x, variance, self.patch) for own, last, x in cameras), strict=True)
        return Estimate(torch.cat(views, 1).movedim(1, 3), c_out, flows)

    def _cameras(self, frames: Tensor, extra: int = 0) -> Sequence[Tensor]:
        """Split frames into [B, C, H, W] for each camera, where each has `extra` channels beside its colours."""
        return frames.movedim(3, 1).contiguous().split([each + extra for each in self.colours], 1)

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
            log_sigma = self.noise.log_sigma_mean + LOG_SIGMA_STD * torch.randn_like(frame[:, 0, 0, 0])
            sigma = log_sigma.exp().clamp(*TRAINED_SIGMAS)
            offset = self.noise.offset * torch.randn_like(frame[:, :1, :1])
            noisy = torch.addcmul(frame + offset, sigma[:, None, None, None], torch.randn_like(frame))
            estimate, c_out, flows = self(noisy, sigma, past, controls[:, t - self.context : t])
            error = ((estimate - frame) / c_out).square().mean((1, 2, 3))
            if flows:
                own, last, true = map(self._cameras, (estimate, past[:, -1], frame))
                error = error + sum(map(copy_error, own, flows, last, true)) / len(flows)
            losses.append(masked_mean(error, mask[:, t]))
            past = torch.cat([past[:, 1:], self.quantised(estimate)[:, None]], 1)
        return torch.stack(losses).mean()

    @torch.no_grad()
    def sample(self, noise: Tensor, past: Tensor, controls: Tensor) -> Tensor:
        """Take `num_steps` Euler steps from standard normal noise."""
        high, low = (sigma ** (1 / RHO) for sigma in self.noise.sigmas)
        sigmas = [(high + (low - high) * step / max(self.num_steps - 1, 1)) ** RHO for step in range(self.num_steps)]
        x = self.noise.start * noise
        for sigma, following in itertools.pairwise([*sigmas, 0.0]):
            estimate = self(x, torch.full_like(x[:, 0, 0, 0], sigma), past, controls).frame
            x = self.quantised(estimate).lerp(x, following / sigma)
        return x
