"""The continuous heads, against tensordict and torch."""

import pickle

import pytest
import tensordict.nn as reference
import torch
from tensordict.nn.distributions import Delta as ReferenceDelta
from torch import distributions

from dreamloom.nn import AddStateIndependentNormalScale, Delta, NormalParamExtractor, NormalParamWrapper, TanhNormal

MAPPINGS = ["softplus", "exp", "relu", "none", "biased_softplus", "biased_softplus_0.5", "biased_softplus_2.0_0.1"]
MAPPINGS += ["expln"]


def values_and_gradients(function, *leaves):
    outputs = function()
    total = sum((output * torch.linspace(1, 2, output.numel()).view_as(output)).sum() for output in outputs)
    return outputs, torch.autograd.grad(total, leaves)


@pytest.mark.parametrize("settings", [{}, {"scale_lb": 0.3}, *({"scale_mapping": name} for name in MAPPINGS)])
def test_the_extractor_and_the_wrapper(settings):
    x, other, layer = (5 * torch.randn(7, 3, 4)).requires_grad_(), torch.randn(2), torch.nn.Linear(4, 6)
    theirs = reference.NormalParamExtractor(**settings)
    mine = pickle.loads(pickle.dumps(NormalParamExtractor(**settings)))
    torch.testing.assert_close(*(values_and_gradients(lambda f=f: f(x, other), x) for f in (mine, theirs)))
    wrapped = (NormalParamWrapper(layer, **settings), lambda x: theirs(layer(x)))
    torch.testing.assert_close(*(values_and_gradients(lambda f=f: f(x), x, layer.weight) for f in wrapped))


def test_expln_has_tensordicts_gradient_at_zero_and_where_a_branch_overflows():
    x = torch.tensor([[0, raw] for raw in (-1e4, -1.0, 0.0, 1e4)], requires_grad=True)
    heads = (NormalParamExtractor("expln"), reference.NormalParamExtractor("expln"))
    torch.testing.assert_close(*(values_and_gradients(lambda f=f: f(x), x) for f in heads))


def test_the_wrapper_passes_further_outputs_through():
    lstm, x = torch.nn.LSTM(3, 4), torch.randn(5, 1, 3)
    loc, _, state = NormalParamWrapper(lstm)(x)
    torch.testing.assert_close((loc, state), (lstm(x)[0][..., :2], lstm(x)[1]))


@pytest.mark.parametrize("settings", [{}, *({"scale_mapping": name} for name in MAPPINGS)])
@pytest.mark.parametrize("shape", [4, (3, 4)])
def test_the_state_independent_scale(settings, shape):
    loc = torch.randn(7, 3, 4, requires_grad=True)
    mine, theirs = (
        AddStateIndependentNormalScale(shape, **settings),
        reference.AddStateIndependentNormalScale(shape, **settings),
    )
    torch.testing.assert_close(mine(loc), theirs(loc))
    torch.nn.init.normal_(theirs.state_independent_scale, std=3)
    mine.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(
        *(values_and_gradients(lambda f=f: f(loc), loc, f.state_independent_scale) for f in (mine, theirs))
    )


def test_shapes_and_names_that_cannot_work_are_errors():
    with pytest.raises(RuntimeError, match="scale_shape"):
        AddStateIndependentNormalScale(1)(torch.zeros(2, 3))
    with pytest.raises(ValueError, match="evenly"):
        NormalParamExtractor()(torch.zeros(2, 3))
    for name in ("sofplus", "biased_softplus_x", "biased_softplus_0.1_0.5"):
        with pytest.raises(ValueError, match=name):
            NormalParamExtractor(name)


def test_expanding_repeats_a_distribution_over_the_batch():
    param = torch.randn(1, 3, requires_grad=True)
    delta = Delta(param, atol=0.1).expand((5, 2))
    assert (delta.batch_shape, delta.event_shape) == ((5, 2), (3,))
    assert torch.equal(delta.sample(), param.expand(5, 2, 3)) and delta.rsample().requires_grad
    assert torch.equal(delta.log_prob(param + 0.05), torch.full((5, 2), float("inf")))
    assert Delta(torch.ones(3, 4), event_shape=(3, 4)).expand((2,)).log_prob(torch.ones(3, 4)).shape == (2,)
    normal, value = TanhNormal(param, torch.ones(3)), torch.full((3,), 0.5)
    assert torch.equal(normal.expand((5, 2)).log_prob(value), normal.log_prob(value).expand(5, 2))


@pytest.mark.parametrize("shapes", [{}, {"batch_shape": (2,), "event_shape": (3, 4)}])
def test_delta(shapes):
    param = torch.randn(2, 3, 4, requires_grad=True)
    value = param.detach() + 5e-7
    value[1, 2, 0] += 1e-4
    results = []
    for delta in (Delta(-param, **shapes), ReferenceDelta(-param, **shapes)):
        delta.update(param)
        assert not delta.sample().requires_grad or isinstance(delta, ReferenceDelta)
        drawn = values_and_gradients(lambda d=delta: [d.rsample((5,))], param)
        sizes = [*delta.batch_shape, -1, *delta.event_shape]
        results.append(
            [
                delta.log_prob(value),
                delta.sample((2,)),
                delta.mean,
                delta.mode,
                delta.deterministic_sample,
                drawn,
                sizes,
            ]
        )
    if shapes:  # For an event of two dimensions, tensordict reduces a batch dimension in place of one.
        assert results[0].pop(0).tolist() == [float("inf"), -float("inf")]
        results[1].pop(0)
    else:
        assert results[0][0].isneginf().nonzero().tolist() == [[1, 2]]
    torch.testing.assert_close(*results)


def test_the_tanh_normal_equals_torchs_transformed_one():
    loc, scale = torch.randn(6, 2, requires_grad=True), torch.rand(6, 2).add(0.2).requires_grad_()
    theirs = distributions.TransformedDistribution(
        distributions.Independent(distributions.Normal(loc, scale), 1), distributions.TanhTransform()
    )
    value = torch.rand(6, 2) * 1.9 - 0.95
    torch.testing.assert_close(
        *(values_and_gradients(lambda d=d: [d.log_prob(value)], loc, scale) for d in (TanhNormal(loc, scale), theirs))
    )
    many = TanhNormal(loc.expand(20_000, 6, 2), scale)
    torch.testing.assert_close(
        many.entropy().mean(0), -theirs.log_prob(theirs.sample((20_000,))).mean(0), atol=0.08, rtol=0
    )


def test_the_tanh_normal_is_finite_and_exact_where_tanh_saturates():
    loc = torch.tensor([[30.0]], requires_grad=True)
    saturated = TanhNormal(loc, torch.tensor(1e-2))
    sample = saturated.rsample()
    assert sample == 1 and saturated.log_prob(sample).item() == pytest.approx(60 - 1.386 + 3.686, abs=3)
    edges = saturated.log_prob(torch.tensor([[1.0], [-1.0]]))
    assert edges.isfinite().all() and torch.autograd.grad(edges.sum(), loc)[0].isfinite().all()


def test_global_validation_is_left_as_it_was():
    before = distributions.Distribution._validate_args
    Delta(torch.zeros(1)), TanhNormal(torch.zeros(1), torch.ones(1))
    assert distributions.Distribution._validate_args is before
