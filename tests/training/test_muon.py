import math

import pytest
import torch

from dreamloom.config.schema import OptimizerConfig
from dreamloom.training.muon import COEFFICIENTS, PRESETS, GMuon, orthogonalise


@pytest.mark.parametrize("gram", [False, True, None])
@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (32, 32), (1, 8)])
def test_against_an_svd(shape, gram):
    """The singular vectors stay, and each value goes through the five polynomials, which end near 1."""
    u, _, v = torch.linalg.svd(torch.randn(2, *shape).double(), full_matrices=False)
    values = torch.logspace(0, -2, min(shape)).double()
    result = orthogonalise((7 * u * values @ v).float(), gram).double()
    values = values / values.norm()
    for a, b, c in COEFFICIENTS:
        values = a * values + b * values**3 + c * values**5
    torch.testing.assert_close(result, u * values @ v, atol=1e-3, rtol=0)
    assert torch.linalg.matrix_norm(result - u @ v, 2).max() < 0.16


def test_the_preset_selects_the_polynomials():
    matrix = torch.nn.Parameter(torch.zeros(1, 25))
    matrix.grad, value = -torch.eye(1, 25), 1.0
    GMuon([matrix], OptimizerConfig(ns_coefficients_preset="YOU_COEFFICIENTS"), 1.0).step()
    for a, b, c in PRESETS["YOU_COEFFICIENTS"]:
        value = a * value + b * value**3 + c * value**5
    assert matrix[0, 0].item() == pytest.approx(value, abs=1e-3) and value == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("nesterov", [True, False])
def test_two_steps_by_hand(nesterov):
    matrix, bias, twin = (torch.nn.Parameter(torch.ones(shape)) for shape in ((4, 9), 4, 4))
    config = OptimizerConfig(weight_decay=0.5, momentum=0.9, nesterov=nesterov, adamw_lr=0.03)
    optimizer, adamw = (
        GMuon([bias, matrix], config, 0.1),
        torch.optim.AdamW([twin], 0.03, config.betas, weight_decay=0.5),
    )
    expected, velocity = torch.ones(4, 9), 0
    for gradient in torch.randn(2, 4, 9):
        matrix.grad, bias.grad, twin.grad = gradient.clone(), gradient[:, 0].clone(), gradient[:, 0].clone()
        optimizer.step()
        adamw.step()
        velocity = 0.9 * velocity + gradient
        direction = orthogonalise((gradient + 0.9 * velocity if nesterov else velocity)[None])[0]
        expected = 0.95 * expected - 0.1 * 0.2 * math.sqrt(9) * direction
    torch.testing.assert_close((matrix, bias), (expected, twin))
