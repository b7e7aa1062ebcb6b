import numpy as np
import pytest
import torch
from helpers import window_model, window_state

from dreamloom.agents.imagined_env import ImaginedEnv, open_loop
from dreamloom.core.interfaces import LATENT, Prediction
from dreamloom.core.spec import Field
from dreamloom.nn.blocks import RunningMoments
from dreamloom.nn.outcomes import TwoHot
from dreamloom.nn.sprites import POSITION_RANGE, SpriteCodec


def test_a_sprite_moves_by_as_many_pixels_as_its_position_says():
    codec = SpriteCodec((32, 48, 3), sprites=1, code=2, side=8)
    latent = torch.tensor([[[0.05, 0.1, 1.0, -1.0]]])
    moved = latent + torch.tensor([3, -5, 0, 0]) * POSITION_RANGE / codec.half_extent
    torch.testing.assert_close(codec.decode(moved), codec.decode(latent).roll((3, -5), (1, 2)), atol=1e-5, rtol=0)


def test_an_untrained_sprite_looks_at_what_differs_from_the_background():
    codec, picture = SpriteCodec((32, 32, 1), sprites=1, code=2, side=8), torch.zeros(1, 32, 32, 1)
    torch.nn.init.zeros_(codec.attention.weight)
    picture[0, 4:8, 20:24] = 20
    pixel = codec.encode(picture)[0][0, 0, :2] * codec.half_extent / POSITION_RANGE + codec.middle
    torch.testing.assert_close(pixel, torch.tensor([5.5, 21.5]), atol=0.1, rtol=0)


@pytest.mark.parametrize("scale", [1e-5, 1.0, 1e5])
def test_two_hot_learns_the_mean_at_any_scale(scale):
    head, targets = TwoHot(), scale * torch.tensor([0.0, 0.0, -1.0, 30.3])
    logits = torch.zeros(head.size, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        head.loss(logits.expand(4, -1), targets).mean().backward()
        optimizer.step()
    assert head.mean(logits).item() == pytest.approx(targets.mean().item(), rel=0.01)


@pytest.mark.parametrize(("targets", "outcomes"), [([-1.0, 1.0], [-1, 1]), ([0.3, 1.7], None)])
def test_two_hot_draws_only_what_it_can_draw_exactly(targets, outcomes):
    head = TwoHot()
    head.loss(torch.zeros(2, head.size), torch.tensor(targets))
    logits = torch.zeros(200, head.size)
    assert head.sample(logits).unique().tolist() == (outcomes or head.mean(logits).unique().tolist())


def test_running_moments_equal_those_of_all_data_at_first():
    moments, data = RunningMoments((2,), rate=0.01), torch.randn(5, 20, 2) + torch.arange(5)[:, None, None]
    for batch in data:
        moments.update(batch)
    torch.testing.assert_close(moments.mean, data.mean((0, 1)))
    torch.testing.assert_close(moments.std, data.std((0, 1), correction=0))


def adding(latents, actions):
    """A world in which the action is added to the state, and a state of 10 or more is terminal."""
    latent = latents[:, -1] + actions[:, -1, None]
    return Prediction(latent, actions[:, -1, 0], (latent[:, 0, 0] >= 10).float())


def test_imagination_ends_at_the_horizon_or_a_termination_and_restarts_from_its_context():
    latents = torch.tensor([[0.0, 1.0], [7.0, 8.0]]).view(2, 2, 1, 1)
    model = window_model(adding)
    starts = window_state(model, latents, torch.ones(2, 1, 1))
    env = ImaginedEnv(model, model.imagine, Field("vector", (1,)), lambda: starts, horizon=3)
    assert torch.equal(env.reset().frames[LATENT], latents)
    steps = [env.step(torch.ones(2, 1)) for _ in range(5)]

    def rows(read):
        return np.array([read(step).flatten().tolist() for step in steps], int).T.tolist()

    assert rows(lambda step: step.observation[LATENT]) == [[2, 3, 4, 1, 2], [9, 10, 8, 9, 10]]
    assert rows(lambda step: step.truncated) == [[0, 0, 1, 0, 0], [0] * 5]
    assert rows(lambda step: step.terminated) == [[0] * 5, [0, 1, 0, 0, 1]]
    assert rows(lambda step: step.valid) == rows(lambda step: step.reward) == [[1, 1, 1, 0, 1], [1, 1, 0, 1, 1]]


def test_a_predicted_sequence_follows_the_actions_after_its_context():
    model = window_model(adding)
    state = window_state(model, torch.zeros(1, 2, 1, 1), torch.full((1, 1, 1), 100.0))
    assert open_loop(model, state, torch.tensor([1.0, 2.0, 4.0]).view(1, 3, 1))[LATENT].flatten().tolist() == [1, 3, 7]


def test_a_reward_far_above_the_first_ones_is_not_clipped():
    head, targets = TwoHot(), torch.tensor([-1e-3, 100.0])
    logits = torch.zeros(2, head.size, requires_grad=True)
    head.loss(logits, torch.full((2,), -1e-3))
    optimizer = torch.optim.Adam([logits], 0.5)
    for _ in range(200):
        optimizer.zero_grad()
        head.loss(logits, targets).sum().backward()
        optimizer.step()
    assert head.mean(logits).tolist() == pytest.approx(targets.tolist(), abs=0.1)
