"""Image metrics: PSNR, SSIM and the Fréchet distance."""

import torch
import torch.nn.functional as F
from torch import Tensor

SSIM_WINDOW, SSIM_SIGMA = 11, 1.5


def psnr(squared_error: Tensor) -> Tensor:
    """Return 10 log₁₀(1 / MSE) for pixels in [0, 1], capped at 100 dB so that identical images give a finite value."""
    return -10 * squared_error.clamp(min=1e-10).log10()


def ssim(pictures: Tensor, targets: Tensor) -> Tensor:
    """Return the SSIM (Wang et al., 2004) of each image [B, C, H, W] in [0, 1], with a Gaussian window."""
    x, y = pictures.cpu().double(), targets.cpu().double()
    moments = torch.stack([x, y, x * x + y * y, x * y])
    for _ in range(2):
        side = min(SSIM_WINDOW, moments.shape[-1])
        weights = F.softmax(-((torch.arange(side).double() - (side - 1) / 2) / SSIM_SIGMA).square() / 2, 0)
        margin = moments.shape[-1] - side
        rows = [F.pad(weights, (start, margin - start)) for start in range(margin + 1)]
        moments = (moments @ torch.stack(rows, 1)).mT
    mean_x, mean_y, squares, product = moments
    cross, mean_squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    numerator = (2 * cross + 0.01**2) * (2 * (product - cross) + 0.03**2)
    denominator = (mean_squares + 0.01**2) * (squares - mean_squares + 0.03**2)
    return (numerator / denominator).mean((1, 2, 3))


class Moments:
    """Accumulates the sums for a mean and a covariance, which add over batches and ranks."""

    def __init__(self, width: int) -> None:
        self.sums = torch.zeros(width + 1, width + 1, dtype=torch.float64)

    def add(self, features: Tensor) -> None:
        rows = F.pad(features.cpu().double(), (0, 1), value=1)
        self.sums.addmm_(rows.T, rows)

    @property
    def count(self) -> int:
        return round(self.sums[-1, -1].item())

    def gaussian(self) -> tuple[Tensor, Tensor]:
        mean = self.sums[-1, :-1] / self.count
        return mean, (self.sums[:-1, :-1] - self.count * mean.outer(mean)) / max(self.count - 1, 1)


def frechet_distance(one: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor]) -> float:
    """Return ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2√(Σ₁Σ₂)), where tr √(Σ₁Σ₂) is the sum of the singular values of √Σ₁√Σ₂."""
    roots = []
    for _, covariance in (one, other):
        values, vectors = torch.linalg.eigh(covariance)
        roots.append(vectors * values.clamp(min=0).sqrt() @ vectors.T)
    trace_root = torch.linalg.svdvals(roots[0] @ roots[1]).sum()
    return max(((one[0] - other[0]).square().sum() + (one[1] + other[1]).trace() - 2 * trace_root).item(), 0.0)
