"""The optimiser `gmuon`: Muon for matrices, and AdamW for the rest."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dreamloom.config.schema import OptimizerConfig
from dreamloom.core.devices import shard_like, unshard

Coefficients = Sequence[tuple[float, float, float]]  # (a, b, c) of each Newton–Schulz step

# Polar Express, applied to X / 1.05 so that rounding cannot push a singular value out of range.
COEFFICIENTS = [
    (a / 1.05, b / 1.05**3, c / 1.05**5)
    for a, b, c in (
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    )
]
PRESETS: dict[str, Coefficients] = {
    "POLAR_EXPRESS_COEFFICIENTS": COEFFICIENTS,
    # The last three, whose input may reach 1.9. They leave singular values below 2% of the norm short of 1.
    "THREE_STEPS": [
        (1.9 * COEFFICIENTS[2][0], 1.9**3 * COEFFICIENTS[2][1], 1.9**5 * COEFFICIENTS[2][2]),
        *COEFFICIENTS[3:],
    ],
    "YOU_COEFFICIENTS": (  # Jiacheng You's
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
# In units of rows³, five plain steps cost 20α + 10 and the Gram form 8α + 28, for α = columns / rows.
GRAM_ASPECT = 1.5
MIN_BF16_VALUES = 2**14  # Below this, the call of a bfloat16 matmul takes a CPU longer than the float32 product.
MAX_STACKED_VALUES = 2**24  # bounds the memory of one batch of equally shaped matrices


def orthogonalise(matrices: Tensor, gram: bool | None = None, coefficients: Coefficients = COEFFICIENTS) -> Tensor:
    """Bring the singular values of each of [B, rows, columns] near 1, by X ← (a + bA + cA²)X with A = XXᵀ.

    The Gram form iterates on the small matrix A alone. It recomputes A after two steps, as rounding errors grow.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, gram, coefficients).mT
    if gram is None:
        gram = matrices.shape[2] > GRAM_ASPECT * matrices.shape[1]
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for steps in (coefficients[:2], coefficients[2:]) if gram else ([row] for row in coefficients):
        square, product = x @ x.mT, None
        for index, (a, b, c) in enumerate(steps):
            factor = torch.baddbmm(square, square, square, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor @ product
            if index < len(steps) - 1:
                square = factor @ square @ factor
        assert product is not None
        x = product @ x
    return x


class GMuon(torch.optim.AdamW):
    """Applies Muon to group 0, the matrices, and AdamW to group 1, whose scheduled rate is scaled by `lr_scale`."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], config: OptimizerConfig, base_lr: float, bf16: bool = False
    ) -> None:
        scale = (config.adamw_lr or base_lr) / base_lr
        groups: list[dict[str, Any]] = [
            {"params": [each for each in parameters if each.ndim == 2]},
            {"params": [each for each in parameters if each.ndim != 2], "lr": base_lr * scale, "lr_scale": scale},
        ]
        super().__init__(groups, base_lr, config.betas, config.eps, config.weight_decay, fused=True)
        self.momentum, self.nesterov, self.bf16 = config.momentum, config.nesterov, bf16
        self.coefficients = PRESETS[config.ns_coefficients_preset]

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                by_shape[matrix.shape].append(matrix)
        for shape, matrices in by_shape.items():
            lr, count = group["lr"] * 0.2 * math.sqrt(max(shape)), max(MAX_STACKED_VALUES // shape.numel(), 1)
            for start in range(0, len(matrices), count):
                chunk = matrices[start : start + count]
                bf16 = self.bf16 and len(chunk) * shape.numel() >= MIN_BF16_VALUES
                dtype = torch.bfloat16 if bf16 else chunk[0].dtype
                stacked = torch.empty(len(chunk), *shape, dtype=dtype, device=chunk[0].device)
                for matrix, place in zip(chunk, stacked, strict=True):
                    place.copy_(self._take_gradient(matrix))
                # The Gram form needs more precision than bfloat16 has.
                directions = orthogonalise(stacked, False if bf16 else None, self.coefficients)
                for matrix, direction in zip(chunk, directions, strict=True):
                    if group["weight_decay"]:
                        matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    if isinstance(lr, Tensor):  # In a CUDA graph. As `alpha`, it would be read from the device.
                        matrix.addcmul_(direction, lr, value=-1)
                    else:
                        matrix.sub_(shard_like(direction, matrix), alpha=lr)
        super().step()

    def _take_gradient(self, matrix: Tensor) -> Tensor:
        """Return the gradient with momentum. Clears `matrix.grad`, so that AdamW skips the matrix."""
        gradient, matrix.grad, state = matrix.grad, None, self.state[matrix]
        assert gradient is not None
        if not state:  # AdamW expects a step count in every state that it loads.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))
        velocity = state["momentum"].mul_(self.momentum).add_(gradient)
        return unshard(gradient.add(velocity, alpha=self.momentum) if self.nesterov else velocity)
