"""The dynamics of the scenery's pixels: scrolling, replaced tiles and cuts."""

import pytest
import torch

from dreamloom.models.screen.latent import ScreenLayout
from dreamloom.models.screen.scenery import SceneryDynamics, TileCondition, summarise
from dreamloom.models.screen.tiles import SHIFTS, changed, scrolling


def noise(*shape):
    return (torch.rand(shape) < 0.3).float() * 30


def condition(rewards):
    count, rewards = len(rewards), torch.tensor([[reward, 0.0] for reward in rewards])
    return TileCondition(torch.full((count, 1, 2), -1e3), torch.zeros(count, 1, 2), torch.zeros(count, 2), rewards)


def trained(earlier, planes, later, rewards, updates):
    model, known = SceneryDynamics(ScreenLayout.of(*planes.shape[1:], 1), 2, 2), torch.ones_like(planes) > 0
    optimizer, cells, why = torch.optim.Adam(model.parameters(), 0.01), summarise(planes), condition(rewards)
    for _ in range(updates):
        model.cuts.store(planes, cells, later, summarise(later))
        cut = model.cuts.loss(cells, why.overall, summarise(later), known[:, 0, 0])
        optimizer.zero_grad()
        (cut + model.loss(earlier, planes, why, later, known)["tile"]).backward()
        optimizer.step()
    return model.eval()


def predicted(model, earlier, planes, rewards):
    later, cells = model(earlier, planes, summarise(planes), condition(rewards))
    assert torch.equal(cells, summarise(later))
    return later


def test_scrolling_goes_on_and_is_no_cut():
    planes = noise(8, 16, 32)
    earlier, later = (
        torch.stack([each.roll(sign * (3, -2)[index % 2], 1) for index, each in enumerate(planes)]) for sign in (-1, 1)
    )
    assert SHIFTS[1 + scrolling(earlier, planes, changed(earlier, planes))[0, 0].argmax()] == (0, 3)
    model = trained(earlier, planes, later, [0] * 8, 30)
    assert torch.equal(predicted(model, earlier, planes, [0] * 8), later) and not model.cuts.uses.any()


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_a_digit_becomes_one_of_its_successors_and_not_a_mixture(monkeypatch, fixed_shapes):
    """Each tile's likeliest successor is another digit's: the left one of the first two, and the right of the last."""
    monkeypatch.setattr("dreamloom.models.screen.packing.has_fixed_shapes", lambda tensor: fixed_shapes)
    tiles, planes = noise(6, 8, 8), torch.zeros(8, 40, 48)
    planes[:, 8:16, 8:24] = noise(8, 16)
    later = planes.clone()
    for frame, (left, right) in enumerate([(0, 2), (0, 2), (0, 3), (0, 4), (1, 5), (1, 5), (1, 5)]):
        later[frame, 8:16, 8:24] = torch.cat([tiles[left], tiles[right]], 1)
    model = trained(planes, planes, later, [1] * 7 + [0], 60)
    counted, idle = predicted(model, planes[:2], planes[:2], [1, 0])
    assert any(torch.equal(counted, each) for each in later[:7]) and torch.equal(idle, planes[0])


def test_a_cut_draws_the_next_room_and_keeps_the_score():
    planes = (noise(2, 40, 48) * torch.tensor([1, 2])[:, None, None]).repeat(2, 1, 1)
    planes[:, :8] = noise(8, 48)
    later = planes[[1, 0, 2, 3]]
    model = trained(planes, planes, later, [1, 1, 0, 0], 60)
    planes[:, :8] = later[:, :8] = noise(8, 48)
    assert torch.equal(predicted(model, planes, planes, [1, 1, 0, 0]), later)
