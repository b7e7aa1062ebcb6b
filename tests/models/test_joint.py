"""The joint world model, and how the replay buffer feeds it."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import final_scores, train_joint
from toys import EVERY_KIND, MIXED_ACTION

import dreamloom
from dreamloom.core.interfaces import WorldModel
from dreamloom.core.spec import Field
from dreamloom.models.codecs import KNEE, VectorsCodec
from dreamloom.models.joint.camera import shifted
from dreamloom.models.joint.model import JointWorldModel


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return train_joint(tmp_path_factory.mktemp("mixed"), env=lambda: toys.Sampled(EVERY_KIND, MIXED_ACTION))


@pytest.fixture(scope="module")
def cue(tmp_path_factory):
    return train_joint(tmp_path_factory.mktemp("cue"), {"env.id": "toys:Cue-v0"})


def test_vectors_are_compressed_by_asinh_and_stay_finite():
    codec, values = VectorsCodec({"x": Field("vector", (1,))}, 0), torch.tensor([[-1e9], [-2], [0], [1e-3], [50]])
    torch.testing.assert_close(codec.encode(values), KNEE * (values / KNEE).asinh())
    assert codec.encode(torch.tensor([[3e38], [-3e38]])).isfinite().all()


def test_every_kind_of_field_is_simulated_inside_its_space(mixed):
    env, policy = mixed.make_env(), mixed.make_policy()
    observation = env.reset(seed=0)[0]
    for _ in range(3):
        assert (action := policy(observation)) in MIXED_ACTION
        assert (observation := env.step(action)[0]) in EVERY_KIND
    assert (mixed.path / "media" / "prediction.png").is_file()


def test_a_sequence_is_encoded_as_it_is_step_by_step(mixed):
    model = mixed.world_model
    batch = mixed.simulator.replay.sample(32, model.info.context + 3, burn_in=model.info.burn_in)
    real = batch.mask[:, -4:]
    assert real.any() and not real.all()
    together, in_turn = (unroll(model, batch, 4)["latent"] for unroll in (JointWorldModel.unroll, WorldModel.unroll))
    torch.testing.assert_close(together[real], in_turn[real], atol=1e-4, rtol=0)


def test_sprites_follow_an_object_and_their_change_is_in_the_latent(mixed):
    encoder = mixed.world_model.encoder
    first = mixed.simulator.replay.observations(np.arange(1))
    camera = next(part for part in encoder.learned if "camera" in part.fields)
    background = camera.decode(torch.zeros(1, camera.size), torch.zeros(1, 12))["camera"]
    state, tracks = encoder.initial_state(1), []
    for column in (2, 26):
        frame = background.clone()
        frame[:, 6:14, column : column + 8] = 255
        latent, state = encoder.step(state, first | {"camera": frame}, torch.zeros(1, encoder.action_size))
        values = encoder.vectors.moments.restore(KNEE * (latent[:, : encoder.sizes[0]] / KNEE).sinh())
        tracks.append(values[0, encoder.observed :].view(2, len(encoder.cameras), -1, 2))
    (before, at_rest), (after, change) = tracks
    torch.testing.assert_close(change, after - before, atol=1e-3, rtol=0)
    own = list(encoder.learned).index(camera)
    assert at_rest.abs().max() < 1e-3 and change[own, :, 1].mean() > 1


@pytest.mark.parametrize(("drawing_error", "follows_sprites"), [(0.3, True), (0.6, False)])
def test_sprites_draw_a_camera_only_if_they_explain_nearly_as_much_as_its_code(mixed, drawing_error, follows_sprites):
    encoder = copy.deepcopy(mixed.world_model.encoder)
    own, camera = next(each for each in enumerate(encoder.learned) if "camera" in each[1].fields)
    assert camera.code_error != 1 and camera.drawing_error != 1
    camera.code_error.fill_(0.2)
    camera.drawing_error.fill_(drawing_error)
    latents = torch.randn(1, encoder.latent_shape[1]).repeat(3, 1)
    latents[1, encoder.observed + 12 * own :][:12] += 2
    latents[2, encoder.sizes[0] + camera.size * own :][: camera.size] *= -1
    frame, moved, recoded = encoder.decode(latents)["camera"]
    assert (not moved.equal(frame), recoded.equal(frame)) == (follows_sprites, follows_sprites)


def test_a_shift_moves_all_of_a_frames_channels_together_and_takes_every_offset():
    torch.manual_seed(0)
    frames = torch.zeros(200, 2, 8, 12)
    frames[:, :, 3, 4] = torch.tensor([1.0, 2.0])
    moved = shifted(F.pixel_unshuffle(frames, 4).movedim(1, -1), 1)
    moved = F.pixel_shuffle(moved.movedim(-1, 1), 4)
    assert moved[:, 1].equal(2 * moved[:, 0]) and (moved[:, 0].sum((1, 2)) == 1).all()
    assert moved[:, 0].sum(0).nonzero().tolist() == [[y, x] for y in (2, 3, 4) for x in (3, 4, 5)]


def test_frames_are_shifted_only_while_the_encoder_learns(mixed):
    torch.manual_seed(0)
    camera = copy.deepcopy(mixed.world_model.encoder.learned[0])
    camera.norm.forward = lambda code, update: code  # Its statistics would change between the calls.
    inputs = torch.randn(8, *camera.background.shape)
    plain = camera.eval().encode(inputs)
    assert camera.encode(inputs).equal(plain) and not camera.train().encode(inputs).allclose(plain)
    with torch.no_grad():
        assert camera.encode(inputs).allclose(plain)


def test_the_runs_autoencoder_keeps_vectors_and_discrete_values(mixed):
    frames = mixed.simulator.replay.observations(np.arange(5))
    latents = mixed.autoencoder.encode(frames)
    assert latents.shape == (5, *mixed.autoencoder.latent_shape)
    for key in ("arm", "mode", "window"):
        torch.testing.assert_close(mixed.autoencoder.decode(latents)[key], frames[key], check_dtype=False)


def test_a_discrete_value_is_sampled_at_its_rate_and_the_reward_follows_it(tmp_path):
    settings = {"env.id": "toys:Coin-v0", "env.steps": 2000, "agent.warmup_steps": 2000, "env.keys": ["face"]}
    settings |= {"agent.world_model_updates": 80, "agent.policy_updates": 0, "training.batch_size": 64}
    settings |= {"env.num_envs": 20}
    env = train_joint(tmp_path, settings).make_vector_env(100)
    env.reset(seed=0)
    steps = [env.step(np.zeros(100, int)) for _ in range(40)]
    face, reward = np.concatenate([step[0]["face"] for step in steps]), np.concatenate([step[1] for step in steps])
    assert face.mean() == pytest.approx(0.3, abs=0.05) and np.abs(reward - face).mean() < 0.1


def test_the_memory_reads_its_window_and_nothing_before(cue):
    memory, mask = cue.world_model.encoder.memory, torch.ones(1, 5, dtype=torch.bool)
    frames = torch.randn(1, 5, memory.embed.in_features)
    changed = [frames + F.one_hot(torch.tensor(t), 5)[:, None] for t in range(5)]
    moved = [not torch.equal(memory(each, mask, 1), memory(frames, mask, 1)) for each in changed]
    assert moved == [False, False, True, True, True]


def test_an_episodes_last_transition_is_counted_as_often_as_the_others(cue):
    batch = cue.simulator.replay.sample(20000, 7, burn_in=2)
    assert not batch.counted[:, :2].any()
    stored = cue.simulator.replay.outcomes()[1].mean()
    assert batch.terminated[batch.counted].float().mean() == pytest.approx(stored, rel=0.1)


def test_the_planner_and_the_speed_benchmark_use_it(cue):
    planned = dreamloom.load(cue.path, {"eval.actor": "planner", "planner.samples": 16, "planner.horizon": 2})
    assert len(planned.evaluate()["returns"]) == len(final_scores(cue)["returns"])
    assert cue.bench()["flops_per_frame"] > 0
