"""Decorrelating a latent."""

import torch
from torch import Tensor, nn

RATE = 0.01


class Whitening(nn.Module):
    """ZCA by running statistics: (z − mean)(Σ + floor²)^(−1/2).

    Objects tend to move together, so the small differences between their positions, on which collisions depend, have
    little of the variance. This enlarges them. The floor keeps directions that hold only noise from growing as much.
    """

    mean: Tensor
    second_moment: Tensor
    matrices: Tensor  # the map and its inverse
    count: Tensor

    def __init__(self, size: int, floor: float) -> None:
        super().__init__()
        self.floor = floor
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("second_moment", torch.eye(size))
        self.register_buffer("matrices", torch.eye(size).repeat(2, 1, 1))
        self.register_buffer("count", torch.zeros(()))

    @torch.no_grad()
    def update(self, latents: Tensor) -> None:
        with torch.autocast(latents.device.type, enabled=False):
            z = latents.float().nan_to_num()  # The loss reports a NaN, with its source.
            weight = self.count.add_(1).reciprocal().clamp(min=RATE)
            self.mean.lerp_(z.mean(0), weight)
            self.second_moment.lerp_(z.T @ z / len(z), weight)
            values, vectors = torch.linalg.eigh((self.second_moment - self.mean.outer(self.mean)).nan_to_num().cpu())
            deviations = (values.clamp(min=0) + self.floor**2).sqrt()
            self.matrices.copy_(torch.stack([vectors / deviations, vectors * deviations]) @ vectors.T)

    def forward(self, latents: Tensor) -> Tensor:
        return (latents - self.mean) @ self.matrices[0]

    def restore(self, whitened: Tensor) -> Tensor:
        return whitened @ self.matrices[1] + self.mean
