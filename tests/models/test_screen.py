"""The autoencoder, the world model and the policy for the whole of a flat-colour screen."""

import numpy as np
import pytest
import torch
from helpers import final_scores
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.measure import label, regionprops
from tiny_runs import SCREEN
from toys import Catch

import dreamloom
from dreamloom import UserError
from dreamloom.agents.evaluation.prediction import CHANGED
from dreamloom.cli.export import export
from dreamloom.core.spec import Field, Spec
from dreamloom.models.screen.autoencoder import ScreenAutoencoder
from dreamloom.models.screen.latent import CHANNELS, POSITION, PROTOTYPE, SOURCE
from dreamloom.models.screen.model import ScreenWorldModel
from dreamloom.models.screen.packing import Packing
from dreamloom.models.screen.scenery import summarise
from dreamloom.models.screen.segmenter import CODES, COLOUR, find_regions
from dreamloom.models.screen.tracks import HIDDEN, LAST_MOVE, MAX_HIDDEN, TRACK, advance, match
from dreamloom.nn.distributions import sample_class

SPEC = Spec({"screen": Field("image", (44, 52, 3))}, Field("discrete", (1,), (3,)))


def picture(ball, player, bricks=6):
    """A ball, a player of two colours, and a row of bricks. Places are top left corners."""
    frame = np.full((44, 52, 3), 40, np.uint8)
    for brick in range(bricks):
        frame[2:5, 8 * brick : 8 * brick + 6] = (200, 72, 72)
    frame[36:38, player : player + 8], frame[38:40, player : player + 8] = 236, (0, 200, 0)
    frame[ball[0] : ball[0] + 2, ball[1] : ball[1] + 2] = (200, 200, 0)
    return frame


@pytest.fixture(scope="module")
def fitted():
    clips = [[picture((8 + t, 2 * clip + t), (clip + 3 * t) % 40) for t in range(12)] for clip in range(16)]
    model = ScreenAutoencoder(SPEC, slots=4)
    model.fit({"screen": torch.from_numpy(np.array(clips))})
    return model


def encode(model, *frames):
    return model.encode({"screen": torch.from_numpy(np.array(frames))})


def places(model, latent):
    sprites = model.screen.split(latent).sprites
    return sorted(sprites[sprites[:, PROTOTYPE] > 0][:, POSITION].tolist())


@settings(deadline=None)
@given(arrays(np.uint8, (7, 9), elements=st.integers(0, 2)))
def test_regions_are_those_of_scikit_image(colours):
    frame = np.ascontiguousarray(np.repeat(100 * colours[..., None], 3, 2))
    found = find_regions(frame, np.full(CODES, -1, np.int32))[1][:, :COLOUR].tolist()
    assert sorted(found) == sorted([*each.bbox, each.area] for each in regionprops(label(colours + 1, connectivity=2)))


def test_what_moves_is_a_sprite_and_a_missing_brick_shows_in_the_cells(fitted):
    whole, broken = encode(fitted, picture((20, 30), 10), picture((20, 30), 10, bricks=5))
    assert places(fitted, whole) == places(fitted, broken) == [[21, 31], [38, 14]]
    assert (fitted.screen.split(whole).cells != fitted.screen.split(broken).cells).nonzero().tolist() == [[0, 5]]


@settings(deadline=None, max_examples=15)
@given(blocks=arrays(np.uint8, (11, 13, 3), elements=st.sampled_from([0, 40, 131, 200, 255])))
def test_a_frame_that_fitting_never_saw_is_reproduced(fitted, blocks):
    frame = blocks.repeat(4, 0).repeat(4, 1)
    latent = encode(fitted, frame)
    assert np.abs(fitted.decode(latent)["screen"][0].numpy().astype(int) - frame).max() <= CHANGED
    parts = fitted.screen.split(latent)
    assert torch.equal(summarise(parts.scenery), parts.cells)
    compact = fitted.encode_compact({"screen": torch.from_numpy(frame)[None]})
    assert torch.equal(compact, latent[:, : compact.shape[1]])


def test_rounding_errors_do_not_change_the_latent(fitted):
    frame = picture((20, 30), 10)
    rounded = (frame + np.random.default_rng(0).integers(-1, 2, frame.shape)).clip(0, 255).astype(np.uint8)
    assert torch.equal(*encode(fitted, frame, rounded))


@pytest.mark.parametrize("own_pixels", [True, False])
def test_a_moved_sprite_is_drawn_in_its_new_place(fitted, own_pixels):
    latent, expected = encode(fitted, picture((20, 30), 10), picture((17, 35), 15)).chunk(2)
    sprites = fitted.screen.split(latent).sprites[0]
    sprites[:, POSITION] = fitted.screen.split(expected).sprites[0, :, POSITION]
    sprites[:, SOURCE] *= own_pixels
    assert torch.equal(fitted.decode(latent)["screen"], fitted.decode(expected)["screen"])


def test_a_track_follows_its_sprite_through_a_flicker_and_then_ends(fitted):
    def follow(tracks, sprites):
        return advance(tracks, *match(tracks, sprites))

    first, second = fitted.screen.split(encode(fitted, picture((20, 30), 10), picture((23, 28), 14))).sprites[:, None]
    nothing = torch.zeros(1, 4, CHANNELS)
    tracks = follow(follow(torch.zeros(1, 4, TRACK), first), nothing)
    assert tracks[0, :2, HIDDEN].tolist() == [1, 1]
    tracks = follow(tracks, second[:, [1, 0, 2, 3]])
    assert tracks[0, :, LAST_MOVE].tolist() == [[0, 4], [3, -2], [0, 0], [0, 0]]
    for _ in range(MAX_HIDDEN + 1):
        assert tracks.any()
        tracks = follow(tracks, nothing)
    assert not tracks.any()


def test_many_classes_are_sampled_by_their_inverse_cdf():
    logits, uniform = 3 * torch.randn(48, 1), (torch.arange(2000) + 0.5) / 2000
    expected = torch.searchsorted(logits[:, 0].softmax(0).cumsum(0), uniform)
    assert (sample_class(logits.expand(-1, 2000), uniform) != expected).sum() <= 1  # A draw may lie on a boundary.


def test_ground_that_a_sprite_cuts_off_is_no_part_of_it():
    def tunnel(place):
        frame = np.full((44, 52, 3), 40, np.uint8)
        frame[20:30], frame[20:30, place : place + 6] = (220, 180, 80), (72, 44, 0)
        return frame

    model, clips = ScreenAutoencoder(SPEC), [[tunnel(2 + clip + 2 * t) for t in range(12)] for clip in range(16)]
    model.fit({"screen": torch.from_numpy(np.array(clips))})
    assert places(model, encode(model, tunnel(10))[0]) == [[25, 13]]


def test_batches_shrink_only_on_a_crowded_screen(fitted):
    latents = encode(fitted, picture((20, 30), 10))
    roomy, crowded = (ScreenWorldModel(SPEC, fitted.latent_shape, width=8, crowd=crowd) for crowd in (3, 1))
    assert roomy.info.batch_scale(latents) == 1 and crowded.info.batch_scale(latents) == pytest.approx(6 / 7)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.id": "CartPole-v1"}, "one picture"),
        ({"stage_1.params.slots": 64}, "the limit is 63"),
        ({"stage_2.target": "mlp"}, "screen"),
        ({"policy.target": "actor_critic"}, "such as sprites"),
        ({"training.cuda_graphs": True}, "depend on the data.*atari-objects-gpu"),
    ],
)
def test_what_does_not_fit_the_screen_models_is_refused(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        dreamloom.train("atari", SCREEN | overrides, tmp_path / "run")


def test_an_agent_learns_to_catch_and_its_export_agrees(tmp_path, caplog, monkeypatch):
    overrides = SCREEN | {
        "env": {"steps": 2400, "num_envs": 16},
        "agent": {"warmup_steps": 1600, "round_steps": 400, "world_model_updates": 30, "policy_updates": 48},
        "agent.pool_size": 1024,
        "agent.horizon": 9,
        "agent.gamma": 0.9,
        "stage_2": {"params": {"width": 48, "steps": 2}, "training": {"batch_size": 96}},
        "policy": {"params": {"width": 32}, "training": {"batch_size": 256, "ema_decay": 0.8}},
        "training": {"precision": "fp32", "device": "cpu"},
        "eval": {"episodes": 8, "max_episode_steps": 90, "heldout_steps": 50, "horizon": 3},
    }
    run = dreamloom.train("atari", overrides, tmp_path / "run", progress=False)
    scores = final_scores(run)
    assert scores["return_mean"] > 7 > 3 * scores["random_return_mean"]
    assert scores["changed_pixels_reproduced"] == 1 and min(scores["changed_pixels_predicted_by_horizon"]) > 0.7
    files = export(run.path, tmp_path / "export", starting_frames=True)
    assert {"policy.onnx", "world_model.onnx"} <= {file.name for file in files} and "differs" not in caplog.text

    # The members of `Run` work together through the interface of a `WorldModel`.
    env, act, model = Catch(), run.make_policy(deterministic=True), run.world_model
    frame, state, action = env.reset(seed=0)[0], model.initial_state(1, {}), torch.zeros(1, 3)
    for _ in range(model.info.context):
        latent = run.autoencoder.encode({"observation": torch.from_numpy(frame)[None]})
        state, choice = model.observe(state, {"@latent": latent}, action), act(frame)
        hidden, _ = run.policy({"@latent": model.features(state)}, run.policy.initial_state(1))
        assert choice == run.policy.distribution(hidden).mode.item()
        before, frame, action = frame, env.step(choice)[0], torch.eye(3)[choice][None]
    drawn = run.autoencoder.decode(model.decode(model.imagine(state, action)[1])["@latent"])
    errors = [np.abs(drawn["observation"][0, :40].numpy().astype(int) - each[:40]).max() for each in (frame, before)]
    assert errors[0] <= CHANGED < errors[1]

    assert set(run.simulator.sample_starts(2)) == {"features", "cells"}  # `bench` simulates no pixels.

    # A GPU computes on all slots, and a CPU on the used ones.
    model, state = run.world_model, run.simulator.sample_initial(6)
    action, noise = torch.eye(3).repeat(2, 1), torch.randn(6, *model.info.noise_shape)
    with torch.no_grad():
        packed = model.imagine(state, action, noise=noise)[1]
        monkeypatch.setattr("dreamloom.models.screen.packing.has_fixed_shapes", lambda tensor: True)
        torch.testing.assert_close(model.imagine(state, action, noise=noise)[1], packed)


def test_rounding_up_a_packing_changes_no_sum_and_no_gradient():
    mask, found = torch.rand(9, 5, generator=torch.Generator().manual_seed(0)) > 0.5, []
    for rounds in (False, True):
        values = torch.arange(90.0).view(9, 5, 2).requires_grad_()
        with torch.autocast("cpu", enabled=rounds):
            packing = Packing(mask)
        packed = packing.take(values).square()
        results = packing.sum(packed), packing.put(packed), packing.put_into(values, packed)
        found.append((*results, *torch.autograd.grad(sum(each.sum() for each in results), values)))
        assert len(packed) == (32 if rounds else mask.sum())
    torch.testing.assert_close(*found)
