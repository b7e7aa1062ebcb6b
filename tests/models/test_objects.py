"""The autoencoder and the world model for screens of objects."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import final_scores, learned, metrics
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.measure import label, regionprops
from toys import Catch

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.core.interfaces import Batch
from dreamloom.core.spec import Field, Spec
from dreamloom.data.replay import ReplayBuffer
from dreamloom.data.store import EpisodeStore
from dreamloom.models.objects.autoencoder import ObjectAutoencoder
from dreamloom.models.objects.blobs import CODES, COLOURS, Segmenter
from dreamloom.models.objects.latent import POSITION, POSITION_UNIT, object_features
from dreamloom.models.objects.model import ObjectWorldModel
from dreamloom.nn.distributions import sample_class

SPEC = Spec({"screen": Field("image", (48, 48, 3))}, Field("discrete", (1,), (3,)))
CATCH = {
    "env.id": "toys:Catch-v0",
    "env.steps": 2400,
    "env.action_repeat": 1,
    "agent.warmup_steps": 1600,
    "agent.round_steps": 400,
    "agent.refit_rounds": [1],
    "agent.world_model_updates": 60,
    "agent.policy_updates": 20,
    "agent.horizon": 9,
    "agent.gamma": 0.9,
    "agent.entropy_weight": 0.01,
    "stage_2.training.scheduler.base_lr": 0.03,
    "policy.training.scheduler.base_lr": 0.04,
    "stage_1.params.slots": 3,
    "stage_2.params": {"width": 64, "depth": 2},
    "policy.params.width": 32,
    "training": {"batch_size": 128, "precision": "fp32", "device": "cpu"},
    "eval": {"episodes": 8, "heldout_steps": 50, "horizon": 3},
}
BRIEF = {"env.steps": 200, "agent.warmup_steps": 150, "agent.world_model_updates": 2, "agent.policy_updates": 2}
BRIEF |= {"agent.horizon": 2, "eval.episodes": 1, "eval.heldout_steps": 20, "stage_2.params.depth": 1}


def clips(count=40, seed=0):
    """With the centres of the ball and the paddle."""
    env, random, frames, centres = Catch(), np.random.default_rng(seed), [], []
    for clip in range(count):
        env.reset(seed=seed + clip)
        env.paddle, env.lives = 4 * int(random.integers(11)), 3 + clip % 3
        for action in random.integers(3, size=12):
            frames.append(env.step(action)[0])
            centres.append([np.add(env.ball, 1), (44, env.paddle + 4)])
    return torch.tensor(np.array(frames)).unflatten(0, (count, 12)), np.array(centres)


def fitted(frames, slots=4):
    autoencoder = ObjectAutoencoder(SPEC, slots)
    autoencoder.fit({"screen": frames})
    return autoencoder


@given(arrays(np.uint8, (2, 6, 7), elements=st.integers(0, 2)))
def test_blobs_are_those_of_scikit_image(pictures):
    segmenter = Segmenter(np.zeros((6, 7, 1), np.uint8), np.arange(CODES).astype(np.uint8), np.eye(COLOURS, dtype=bool))
    with mock.patch("dreamloom.models.objects.blobs.DUPLICATE_GAP", -9):
        blobs = segmenter.segment(pictures[..., None])[0]
    found = np.column_stack([blobs.frame, blobs.corner, blobs.corner + blobs.size, blobs.area, blobs.centroid - 0.5])
    wanted = [[n, *each.bbox, each.area, *each.centroid] for n in range(2) for each in regionprops(label(pictures[n]))]
    np.testing.assert_allclose(found, np.reshape(wanted, (-1, 8)), atol=1e-9)


def test_what_moves_gets_a_slot_and_its_exact_place_and_is_painted_back():
    autoencoder = fitted(clips()[0])
    frames, centres = clips(seed=100)
    latents = autoencoder.encode({"screen": frames.flatten(0, 1)})
    assert latents[:, :-1, 0].mean(0).tolist() == [1, 1, 0, 0], "the paddle is whole, and the bar is scenery"
    places = latents[:, :2, POSITION].numpy() * POSITION_UNIT + 24
    np.testing.assert_allclose(places[:, places[0, :, 0].argsort()], centres, atol=1e-4)
    assert torch.equal(autoencoder.decode(latents)["screen"], frames.flatten(0, 1))
    assert autoencoder.decode(torch.randn(3, 5, 7) * 1e3)["screen"].shape == (3, 48, 48, 3)


@pytest.mark.parametrize("rounded", ["fitted", "encoded", "both"])
def test_rounding_moves_no_object(rounded):
    def rounding(frames, seed):
        """Each colour of each frame is off by up to one."""
        errors = torch.randint(-1, 2, (*frames.shape[:2], 1, 1, 3), generator=torch.Generator().manual_seed(seed))
        return (frames + errors).clamp(0, 255).byte()

    training, frames = (clips(seed=seed)[0] // 8 * 8 for seed in (0, 100))  # on the edges of the colour codes
    wanted = fitted(training).encode({"screen": frames.flatten(0, 1)})
    autoencoder = fitted(training if rounded == "encoded" else rounding(training, 0))
    found = autoencoder.encode({"screen": (frames if rounded == "fitted" else rounding(frames, 1)).flatten(0, 1)})
    assert wanted[:, :2, 0].all() and torch.equal(found[:, :-1], wanted[:, :-1])


def scene(things, slots):
    """How often each slot is filled, its kind and its usual height. `things(clip, t)` lists y, x, side and colour."""
    frames = torch.zeros(40, 12, 48, 48, 3, dtype=torch.uint8)
    for clip, t in np.ndindex(40, 12):
        for y, x, side, colour in things(clip, t):
            frames[clip, t, y : y + side, x : x + side, colour] = 255
    autoencoder = fitted(frames, slots)
    latents = autoencoder.encode({"screen": frames.flatten(0, 1)})[:, :-1]
    return latents[..., 0].mean(0).tolist(), autoencoder.slots.get().kinds, (8 * latents[..., 3].amax(0)).tolist()


def test_a_thing_with_two_shapes_keeps_one_slot():
    assert scene(lambda clip, t: [(clip, 3 * t, (2, 7)[clip % 2], 0)], 2)[0] == [1, 0]


def test_a_fast_thing_that_shows_twice_is_one_object():
    assert scene(lambda clip, t: [(clip, 3 * t, 2, 0), (clip + 1, 3 * t + 4, 2, 0)], 2)[::2] == ([1, 0], [3, 0])


def test_a_rare_mover_goes_before_a_scrolling_landscape():
    def things(clip, t):
        landscape = [(40, clip % 3 + t + 8 * mark, 2, 1) for mark in range(5)]
        return landscape + [(clip // 2, 3 * t, 5, 0)] * (clip % 2)

    assert scene(things, 1)[::2] == ([0.5], [5])


def test_a_player_is_not_taken_for_the_enemies_that_it_meets():
    def things(clip, t):
        """In a few clips the player gives way to an enemy in its place."""
        player = (2 + clip % 5, clip % 7 + 2 * t, 4, int(clip < 8 and t > 6))
        return [player, (30, 40 - 3 * t - clip % 4, 4, 1), (40, clip % 5 + 3 * t, 4, 1)]

    assert sorted(np.unique(scene(things, 3)[1], return_counts=True)[1]) == [1, 2]


def test_fitting_again_keeps_each_object_in_its_slot():
    frames = clips()[0]
    autoencoder, seen = fitted(frames), {"screen": frames[0]}
    slots = autoencoder.slots.get()
    autoencoder.slots.set(slots._replace(kinds=slots.kinds[::-1].copy()))
    before = autoencoder.encode(seen)
    autoencoder.fit({"screen": clips(seed=50)[0]})
    assert before[:, 3, 0].all() and torch.equal(autoencoder.encode(seen)[:, :-1], before[:, :-1])


def test_what_is_no_screen_of_objects_is_named(caplog, tmp_path):
    with pytest.raises(UserError, match="flat colours"):
        fitted(torch.randint(256, (2, 3, 48, 48, 3), dtype=torch.uint8))
    still = fitted(torch.zeros(2, 3, 48, 48, 3, dtype=torch.uint8))
    assert "Nothing on the screen" in caplog.text and not still.encode({"screen": clips(1)[0][0]})[:, :-1].any()
    for overrides, message in ((["env.id=CartPole-v1"], "one picture"), (["stage_1.target=small"], "target=mlp")):
        with pytest.raises(UserError, match=message):
            dreamloom.train("atari-objects", overrides, tmp_path / "run")


def test_a_hidden_object_keeps_its_place_and_neighbours_know_their_offsets():
    latents = torch.zeros(1, 2, 3, 7)
    latents[0, 0, 0, :3], latents[0, :, 1, :3] = torch.tensor([1, 0.5, 0.5]), torch.tensor([1, 0.5, 0.75])
    features, seen = object_features(latents)
    assert seen[:3, 0, 0].tolist() == [1, 0.5, 0.5]
    weight = 2 * math.exp(-0.5)
    near = features.view(-1, 2)[-6:-3]
    torch.testing.assert_close(near, torch.tensor([[weight, weight], [0, 0], [2 * weight, -2 * weight]]))


def test_a_random_bounce_is_sampled_and_not_averaged():
    model = ObjectWorldModel(SPEC, (2, 7), context=2, width=32, depth=1, context_noise=0, temperature=1)
    latents, nothing = torch.zeros(1000, 3, 2, 7), torch.zeros(1000, 2)
    latents[:, :, 0, 0], latents[:, -1, 0, 1] = 1, torch.tensor([-4, 12, 12, 12]).repeat(250) / POSITION_UNIT
    window = Batch(latents, torch.zeros(1000, 2, 3), nothing, nothing.bool(), nothing.bool(), {})
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        model.loss(window)[0].backward()
        optimizer.step()
    moves = (model.predict(latents[:, :2], window.actions).latent[:, 0, 1] * POSITION_UNIT).round()
    assert [(moves == move).float().mean().item() for move in (-4, 12)] == pytest.approx([0.25, 0.75], abs=0.05)


def test_an_agent_learns_to_catch_and_its_export_agrees(tmp_path, caplog):
    run = dreamloom.train("atari-objects", CATCH, tmp_path / "run", progress=False)
    scores = final_scores(run)
    assert scores["return_mean"] > 7 > 3 * scores["random_return_mean"] and scores["psnr"] > scores["psnr_repeat_last"]
    assert len(metrics(run.path, "stage/calibrate")) == 2
    # Each episode ends at its third lost life, and learning takes the other two for ends as well.
    store, cpu = EpisodeStore(run.path / "episodes"), torch.device("cpu")
    rows = np.arange(store.rows)
    replay = [ReplayBuffer(store, cpu, life_ends=on).batch_at(rows, 2) for on in (False, True)]
    ends, lives = (np.bincount(store.episode_numbers(), each.terminated[:, 0].numpy()) for each in replay)
    assert ends.sum() > 10 and set(lives[ends == 1]) == {3}
    files = export(run.path, tmp_path / "export", starting_frames=True)
    assert {"policy.onnx", "world_model.onnx"} <= {file.name for file in files} and "differs" not in caplog.text


def test_the_rollout_and_the_updates_compile_without_a_break(tmp_path, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # It traces the backward pass too.

    def whole(function, **options):
        return compile(function, backend=backend, fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", whole)
    for name, on in (("plain", False), ("graphs", True)):
        overrides = CATCH | BRIEF | {"training.cuda_graphs": on}
        dreamloom.train("atari-objects-gpu", overrides, tmp_path / name, progress=False)
    assert len(graphs) == 2
    torch.testing.assert_close(learned(tmp_path / "graphs"), learned(tmp_path / "plain"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rare_class_is_sampled_at_its_rate_under_bfloat16(dtype):
    noise = (torch.arange(100_000) + 0.5) / 100_000
    logits = torch.tensor([0.98, 0.01, 0.01]).log().to(dtype)[:, None].expand(-1, len(noise))
    with torch.autocast("cpu", torch.bfloat16):
        shares = sample_class(logits, noise).bincount() / len(noise)
    assert shares.tolist() == pytest.approx([0.98, 0.01, 0.01], rel=0.02)
