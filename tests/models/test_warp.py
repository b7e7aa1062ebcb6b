"""The warp model, which is the default of the recipe `video`."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from clips import bar, train_warp, write_json, write_robots, write_video
from helpers import assert_same_run, final_scores
from serving import client, serving
from test_export import rollout
from test_resume import crash

import dreamloom
from dreamloom import UserError
from dreamloom.agents.evaluation.prediction import _moving_error
from dreamloom.cli.export import export
from dreamloom.cli.record import record
from dreamloom.core.interfaces import real_key
from dreamloom.models.warp.renderer import Augmentation, optical_flow
from dreamloom.nn.pixels import scaled, shrunk, warp


def texture(random, size):
    coarse = torch.tensor(random.random((1, 3, size[0] // 4, size[1] // 4)), dtype=torch.float32)
    return F.interpolate(coarse, size, mode="bicubic").clamp(0, 1)


@pytest.fixture(scope="module")
def encoder(tiny):
    return tiny["stage_1.params.encoder_name"]


@pytest.fixture(scope="module")
def robots(tmp_path_factory):
    return write_robots(tmp_path_factory.mktemp("robots") / "data", episodes=6, length=8)


@pytest.fixture(scope="module")
def brief(robots, encoder, tmp_path_factory):
    return train_warp(tmp_path_factory.mktemp("brief") / "run", robots, encoder)


@pytest.mark.parametrize("size", [(7, 9), (12, 20), (30, 45)])
def test_resizing_matches_torch(size):
    pixels = torch.randint(256, (2, 12, 20, 3), dtype=torch.uint8)
    images = pixels.movedim(3, 1) / 255
    expected = F.interpolate(images, size, mode="bilinear", antialias=True)
    torch.testing.assert_close(scaled(images, size), expected)
    torch.testing.assert_close(shrunk(pixels, size), expected)


def test_optical_flow_finds_a_shift_and_warping_undoes_it():
    scene = texture(np.random.default_rng(0), (40, 56))
    previous, frame = scene[..., 4:36, 4:52], scene[..., 3:35, 6:54]
    flow = optical_flow(frame, previous)
    assert (flow.flatten(2).median(2).values[0] * torch.tensor([24, 16])).tolist() == pytest.approx([2, -1], abs=0.1)
    assert (warp(previous, flow) - frame).abs().median() < (previous - frame).abs().median() / 10


def test_an_augmentation_changes_a_sequence_alike_at_every_time_and_size():
    frames = texture(np.random.default_rng(0), (64, 64)).expand(8, 2, -1, -1, -1)
    augment = Augmentation(8, 3, frames.device)
    large, small = augment(frames), augment(scaled(frames, (32, 32)))
    assert torch.equal(large[:, 0], large[:, 1]) and (large[0] - large[1]).abs().mean() > 0.1
    assert (scaled(large, (32, 32)) - small).abs().mean() < 0.03


def test_the_moving_error_covers_only_real_pixels_that_changed():
    start, real = torch.zeros(1, 1, 1, 4, 1), torch.tensor([True, True, True, False]).view(1, 1, 1, 4, 1)
    truth = torch.tensor([0.05, 0.4, 0.8, 1.0]).view_as(start)
    assert _moving_error(start, truth, real, start).item() == pytest.approx(0.6 * 255)


@pytest.mark.slow
def test_a_panning_camera_is_predicted_in_scenes_that_were_never_seen(encoder, tmp_path):
    random = np.random.default_rng(0)
    for number in range(10):
        scene = (255 * texture(random, (16, 96))[0].movedim(0, 2)).byte().numpy()
        moves = random.choice([-1, 2], 16)  # No two cancel, which would give the baseline a perfect frame.
        write_video(tmp_path / f"data/{number}.mp4", [scene[:, x : x + 32] for x in 32 + moves.cumsum() - moves])
        write_json(tmp_path / f"data/{number}.json", {"action_pan": (moves / 2).tolist()})
    learn = {"agent.world_model_updates": 75, "training.scheduler.base_lr": 0.02, "dataset.heldout": 0.3}
    scores = final_scores(train_warp(tmp_path / "run", tmp_path / "data", encoder, learn | {"eval.windows": 32}))
    assert scores["psnr"] > max(scores["psnr_repeat_last"], scores["psnr_shuffled_actions"]) + 3
    assert scores["moving_error"] < scores["moving_error_repeat_last"] / 2


@pytest.mark.slow
def test_a_run_starts_from_the_real_frame_and_keeps_its_members(brief):
    model, replay = brief.world_model, brief.simulator.replay
    batch = replay.sample(8, model.info.context, observations=True)
    start, real = model.decode(model.start(batch))["front"], batch.observations[real_key("front")][:, -1]
    assert torch.equal(start * real, batch.observations["front"][:, -1] * real) and start.any()
    assert brief.sample(2, seed=1).shape[2:] == (32, 64, 3) and brief.policy is None
    frames = {"front": bar(0.5, (16, 32)), "side": bar(0.5, (16, 16))}
    latent = brief.autoencoder.encode({key: torch.tensor(frame)[None] for key, frame in frames.items()})
    assert latent.shape == (1, *brief.autoencoder.latent_shape)
    assert brief.autoencoder.decode(latent)["front"].shape == (1, 16, 32, 3)


@pytest.mark.slow
def test_padding_and_absent_cameras_and_actions_do_not_reach_the_loss(brief):
    model, replay = brief.world_model, brief.simulator.replay
    batch = replay.sample(24, model.info.sequence_length, observations=True)
    masks = {key: batch.observations[real_key(key)] for key in ("front", "side")}
    assert not any(mask.all() for mask in masks.values()) and not batch.scene["acted"].all()
    filled = {key: batch.observations[key].where(mask, 200) for key, mask in masks.items()}
    actions, losses = batch.actions.where(batch.scene["acted"][:, None], 9), []
    for each in (batch, batch._replace(observations=batch.observations | filled, actions=actions)):
        torch.manual_seed(0)
        losses.append(model.loss(each)[0])
    assert losses[0] == losses[1]


@pytest.mark.slow
def test_a_crash_resumes_to_the_same_run(brief, robots, encoder, tmp_path, monkeypatch):
    def train(path, overrides):
        train_warp(path, robots, encoder, overrides)

    assert not crash(monkeypatch, tmp_path / "run", {}, after=5, save_at=3, train=train)
    train(tmp_path / "run", {})
    assert_same_run(brief.path, tmp_path / "run")


@pytest.mark.slow
def test_an_export_plays_and_steps_in_onnx(brief, tmp_path, caplog):
    export(brief.path, tmp_path / "out", starting_frames=True)
    assert "WARNING" not in caplog.text
    exported = dreamloom.load(tmp_path / "out")
    np.testing.assert_equal(rollout(exported), rollout(brief))
    with serving(exported) as address, client(address) as player:
        assert player.ask("advance", action=[1, 0])["step"] == 1
    state, action = brief.simulator.sample_initial(5), torch.rand(5, 2)
    session = onnxruntime.InferenceSession(str(tmp_path / "out/world_model.onnx"))
    inputs = {f"model/{name}": value for name, value in state.items()} | {"action": action}
    latent = session.run(["latent"], {each.name: inputs[each.name].numpy() for each in session.get_inputs()})[0]
    np.testing.assert_allclose(latent, brief.world_model.imagine(state, action)[0].latent, atol=1e-4)


@pytest.mark.slow
def test_a_video_without_actions_trains_and_plays(encoder, tmp_path):
    path = write_video(tmp_path / "a.mp4", [bar(n / 40, (14, 22)) for n in range(40)])
    run = train_warp(tmp_path / "run", path, encoder)
    assert "psnr_repeat_last" in final_scores(run) and "psnr_shuffled_actions" not in final_scores(run)
    env = run.make_env()
    env.reset()
    assert env.step(env.action_space.sample())[0] in env.observation_space


@pytest.mark.slow
def test_recordings_with_rewards_train_a_policy_that_exports(encoder, tmp_path, caplog):
    record("toys:Dot-v0", tmp_path / "data", ["env.steps=100"], None, None, False)
    run = train_warp(tmp_path / "run", tmp_path / "data", encoder, {"agent.policy_updates": 2, "eval.episodes": 1})
    assert run.config.stage_2.target == "warp" and np.isfinite(final_scores(run)["return_mean"])
    caplog.clear()
    assert "policy.onnx" in [file.name for file in export(run.path, tmp_path / "out")] and "WARNING" not in caplog.text


@pytest.mark.slow
def test_data_without_a_camera_gets_the_transformer_unless_warp_is_asked_for(tmp_path):
    record("toys:Slider-v0", tmp_path / "data", ["env.steps=60"], None, None, False)
    data = {"dataset.data_dir": str(tmp_path / "data")}
    run = dreamloom.train("video", data, tmp_path / "run", smoke=True, progress=False)
    assert run.config.stage_2.target == "video_transformer"
    with pytest.raises(UserError, match="needs a camera"):
        dreamloom.train("video", data | {"stage_2.target": "warp"}, tmp_path / "other", smoke=True, progress=False)
