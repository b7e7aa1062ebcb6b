"""The model `rssm`."""

import pytest
import torch

from dreamloom.core.interfaces import Streams
from dreamloom.core.spec import Field, Spec
from dreamloom.models.rssm.cameras import Cameras
from dreamloom.models.rssm.dynamics import GROUPS, Dynamics, Linears, sample
from dreamloom.models.rssm.layers import SIZES, Widths
from dreamloom.models.rssm.model import Rssm
from dreamloom.models.rssm.policy import DreamerActorCritic

CAMERA = Spec({"camera": Field("image", (64, 64, 3))}, Field("vector", (6,)))


@pytest.mark.parametrize("size", SIZES)
def test_a_size_is_named_after_its_parameters(size):
    with torch.device("meta"):
        model = Rssm(CAMERA, 64, size)
        policy = DreamerActorCritic(CAMERA, model.info.feature_shape)
    count = sum(each.numel() for module in (model, policy) for each in module.parameters())
    assert count / 1e6 == pytest.approx(int(size[:-1]), rel=0.15)


def test_a_sequences_gradients_equal_those_of_plain_steps():
    torch.manual_seed(0)
    dynamics, first = Dynamics(2, Widths(8, 6, 3, 4)), torch.rand(5, 4) < 0.3
    actions, embeddings, h, z = torch.randn(5, 4, 2), torch.randn(5, 4, 8), torch.randn(4, 6), torch.rand(4, 3 * GROUPS)

    def gradients(*outputs):
        torch.manual_seed(2)
        loss = sum((each * torch.randn_like(each)).sum() for each in outputs)
        return torch.autograd.grad(loss, [p for name, p in dynamics.named_parameters() if "prior" not in name])

    torch.manual_seed(1)
    together = gradients(*dynamics.observe_sequence(dynamics.restart_and_observe, h, z, actions, embeddings, first))
    torch.manual_seed(1)
    steps = []
    for action, embedding, begins, uniform in zip(actions, embeddings, first, torch.rand(5, 4, GROUPS), strict=True):
        h, z = (each.masked_fill(begins[:, None], 0) for each in (h, z))
        h, z, posterior, _ = dynamics.observe(
            Linears(*dynamics.weights), dynamics.addends(action, embedding), h, z, uniform
        )
        steps.append((h, z, posterior))
    torch.testing.assert_close(together, gradients(*map(torch.stack, zip(*steps, strict=True))), atol=1e-4, rtol=1e-4)


def test_classes_are_sampled_at_their_rates():
    shares, uniform = torch.tensor([0.2, 0.0, 0.7, 0.1]), (torch.arange(1000.0)[:, None] + 0.5) / 1000
    torch.testing.assert_close(sample(shares.expand(1000, 1, 4), uniform).mean(0), shares)
    assert sample(shares[None, None], None).tolist() == [[0, 0, 1, 0]]


def test_nothing_before_an_episodes_first_frame_reaches_its_states():
    model = Rssm(CAMERA, 16, "1m").eval()  # In training, every frame moves the mean frame.
    first = torch.tensor([[False], [False], [True], [False]])

    def states(seed):
        torch.manual_seed(seed)
        frames, actions = torch.randint(256, (4, 1, 64, 64, 3)), torch.randn(4, 1, 6)
        frames[2:], actions[2:] = 7, 0
        state = {name: torch.rand_like(each) for name, each in model.initial_state(1, {}).items()}
        torch.manual_seed(0)
        streams = Streams({"camera": frames}, actions, first * 0.0, first & False, first, ~first, state)
        return model.stream_loss(streams)[2]["z"]

    assert states(1)[2:].equal(states(2)[2:]) and not states(1)[:2].equal(states(2)[:2])


@pytest.mark.parametrize(("side", "weight"), [(1, 11), (8, 1 + 0.1 / 0.125)])
def test_changed_pixels_weigh_more_the_fewer_they_are(side, weight):
    cameras, frames = Cameras({"a": Field("image", (16, 16, 1))}, 64, 4, 4, 4), torch.zeros(2, 16, 16, 1)
    frames[1, :side, :side] = 255
    torch.nn.init.zeros_(cameras.decoder[-1].weight)
    torch.nn.init.constant_(cameras.decoder[-1].bias, -0.5)  # It draws black.
    errors = cameras.errors(torch.zeros(2, 4), {"a": frames}, cameras.read({"a": frames}), 1, 10)
    assert errors.tolist() == pytest.approx([0, weight * side**2])


def test_a_small_object_is_embedded_alike_on_any_still_background():
    def embeddings(background):
        torch.manual_seed(0)
        cameras, frames = Cameras({"a": Field("image", (16, 16, 1))}, 64, 4, 4, 4), background.repeat(8, 1, 1, 1)
        frames[range(8), range(8), 3] += 50
        return cameras.embed(cameras.read({"a": frames}), update=True)

    plain, textured = embeddings(torch.zeros(16, 16, 1)), embeddings(torch.arange(256.0).view(16, 16, 1) % 200)
    torch.testing.assert_close(plain, textured, atol=1e-3, rtol=0)
    assert torch.pdist(plain).min() > 0.05


@pytest.mark.parametrize(("shape", "size"), [((64, 64), [64, 64]), ((210, 160), [64, 48]), ((5, 300), [16, 64])])
def test_a_camera_is_read_near_the_image_size_and_drawn_at_its_own(shape, size):
    cameras = Cameras({"a": Field("image", (*shape, 3))}, 64, 4, 4, 4)
    assert cameras.size == size and cameras.decode(torch.zeros(1, 4))["a"].shape == (1, *shape, 3)
