"""Flow matching (Lipman et al., 2023): the distribution of times, the loss and the samplers."""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from dreamloom.config.schema import Config
from dreamloom.core.errors import UserError

Time = TypeVar("Time", float, Tensor)

Network = Callable[[Tensor, Tensor], Tensor]
"""Maps x_t and t to a prediction. t has x_t's number of dimensions, with size 1 in those that share a time."""


def shift_time(u: Time, shift: float) -> Time:
    """Return t = αu / (1 + (α − 1)u). A shift α above 1 moves times toward noise and keeps 0 and 1 in place."""
    return shift * u / (1 + (shift - 1) * u)


@dataclass
class Flow:
    """The path x_t = (1 − t)x + tε, along which a network predicts x or the velocity ε − x."""

    prediction: str = "x"
    shift: float = 1.0
    t_eps: float = 0.05
    time_mean: float = 0.0
    time_std: float = 1.0
    pure_noise_share: float = 0.0
    num_steps: int = 50
    method: str = "euler"

    def times(self, normal: Tensor, uniform: Tensor) -> Tensor:
        """Map random numbers to shifted logit-normal times. `pure_noise_share` of them are 1, where sampling starts."""
        u = torch.sigmoid(self.time_mean + self.time_std * normal)
        return shift_time(u, self.shift).masked_fill(uniform < self.pure_noise_share, 1.0)

    def loss(self, network: Network, x: Tensor, time_dims: int = 1) -> tuple[Tensor, Tensor]:
        """Return the squared velocity error of each element, and the network's estimate of x.

        Each entry of the first `time_dims` dimensions gets its own time: 1 means per sample, 2 per frame.
        With x-prediction the error is (x − x̂) / max(t, t_eps), so t_eps = 1 gives the plain squared error.
        """
        shape = (*x.shape[:time_dims], *[1] * (x.ndim - time_dims))
        t = self.times(torch.randn(shape, device=x.device), torch.rand(shape, device=x.device))
        noise = torch.randn_like(x)
        x_t = x.lerp(noise, t)
        output = network(x_t, t).float()
        return self.error(output, x, noise, t), output if self.prediction == "x" else x_t - t * output

    def error(self, output: Tensor, x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """Return the errors of `loss` for the network's output at x_t = `x.lerp(noise, t)`."""
        if self.prediction == "x":
            return ((output.float() - x) / t.clamp(min=self.t_eps)).square()
        return (output.float() - (noise - x)).square()

    def sample(self, network: Network, noise: Tensor, min_t: float = 0.0) -> Tensor:
        """Integrate the velocity from `noise` at t = 1 to t = 0, on a uniform grid with the training shift."""
        return collections.deque(self.states(network, noise, min_t), maxlen=1)[0]

    def states(self, network: Network, noise: Tensor, min_t: float = 0.0) -> Iterator[Tensor]:
        """Yield the state after each step of `sample`.

        The velocity of an x-prediction is (x_t − x̂) / max(t, `min_t`).
        """

        def velocity(x: Tensor, t: float) -> Tensor:
            output = network(x, x.new_full((x.shape[0], *[1] * (x.ndim - 1)), t)).float()
            return (x - output) / max(t, min_t) if self.prediction == "x" else output

        x = noise
        for t, t_next in itertools.pairwise(self.time_grid()):
            slope = velocity(x, t)
            # An x-prediction has no velocity at t = 0, so Heun's last step is Euler's.
            if self.method == "heun" and t_next > 0:
                slope = (slope + velocity(x + (t_next - t) * slope, t_next)) / 2
            x = torch.add(x, slope, alpha=t_next - t)
            yield x

    def time_grid(self) -> list[float]:
        return [shift_time(1 - step / self.num_steps, self.shift) for step in range(self.num_steps + 1)]


def make_flow(config: Config, latent_dim: int) -> Flow:
    """Build the config's flow. Its shift is √(latent_dim / base), since more dimensions keep more signal in noise."""
    transport, number = config.transport, r"\d+(?:\.\d+)?"
    times = re.fullmatch(rf"logit-normal_(-?{number})_({number})", transport.time_dist_type)
    if not times:
        raise UserError(f"transport.time_dist_type must be logit-normal_MEAN_STD, but is '{transport.time_dist_type}'.")
    return Flow(
        prediction=transport.prediction,
        shift=math.sqrt((config.misc.time_dist_shift_dim or latent_dim) / config.misc.time_dist_shift_base),
        t_eps=transport.t_eps,
        time_mean=float(times[1]),
        time_std=float(times[2]),
        pure_noise_share=transport.pure_noise_share,
        num_steps=config.sampler.num_steps,
        method=config.sampler.method,
    )
