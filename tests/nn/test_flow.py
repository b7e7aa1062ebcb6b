import pytest
import torch

from dreamloom.config.schema import Config
from dreamloom.nn.flow import Flow, make_flow, shift_time

MEAN, STD = 2.0, 0.5


def ideal(prediction):
    """The exact network for data from N(MEAN, STD²)."""

    def network(x_t, t):
        variance, offset = (1 - t) ** 2 * STD**2 + t**2, x_t - (1 - t) * MEAN
        x, noise = MEAN + (1 - t) * STD**2 * offset / variance, t * offset / variance
        return x if prediction == "x" else noise - x

    return network


def sampling_error(**settings):
    noise = torch.linspace(-2, 2, 9)[:, None]
    flow = Flow(**settings)
    return (flow.sample(ideal(flow.prediction), noise) - (MEAN + STD * noise)).abs().max()


@pytest.mark.parametrize("prediction", ["x", "velocity"])
@pytest.mark.parametrize("method", ["euler", "heun"])
@pytest.mark.parametrize("shift", [0.5, 1, 3])
def test_the_sampler_recovers_a_gaussian(prediction, method, shift):
    assert sampling_error(prediction=prediction, method=method, shift=shift, num_steps=200) < 0.02


def test_euler_is_first_order_and_heun_second():
    for method, gain in (("euler", 2), ("heun", 4)):
        coarse, fine = (sampling_error(method=method, num_steps=steps) for steps in (40, 80))
        assert coarse / fine == pytest.approx(gain, rel=0.15)


def test_one_step_gives_the_mean():
    torch.testing.assert_close(Flow(num_steps=1).sample(ideal("x"), torch.randn(5, 1)), torch.full((5, 1), MEAN))


def test_the_shift_by_hand():
    assert make_flow(Config(), 16384).shift == 2
    assert [shift_time(u, 3) for u in (0.0, 0.5, 1.0)] == [0, 0.75, 1]


def test_training_times_are_shifted_with_a_share_of_pure_noise():
    t = Flow(shift=3, pure_noise_share=0.25).times(torch.randn(40_000), torch.rand(40_000))
    assert (t == 1).float().mean() == pytest.approx(0.25, abs=0.01)
    assert t[t < 1].median() == pytest.approx(0.75, abs=0.01)


def test_both_targets_have_one_loss_above_t_eps():
    x = MEAN + STD * torch.randn(100, 3)
    results = []
    for prediction in ("x", "velocity"):
        torch.manual_seed(1)
        results.append(Flow(prediction=prediction, t_eps=1e-9).loss(ideal(prediction), x))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_t_eps_caps_the_weight_and_each_frame_has_its_own_time():
    seen = []

    def off_by_one(x_t, t):
        seen.append(t)
        return torch.ones_like(x_t)

    errors, _ = Flow(t_eps=0.5).loss(off_by_one, torch.zeros(4, 6, 2), time_dims=2)
    assert seen[0].unique().numel() == 24
    torch.testing.assert_close(errors, (1 / seen[0].clamp(min=0.5) ** 2).expand(4, 6, 2))
