"""DIAMOND's world model and actor-critic, at a tiny size."""

import numpy as np
import onnxruntime
import pytest
import torch
import toys
from clips import bar, write_robots, write_video
from gymnasium import spaces
from helpers import assert_same_run, final_scores, metrics
from serving import client, serving
from test_export import rollout
from test_resume import crash

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.cli.record import record
from dreamloom.config.resolve import ConfigLayers
from dreamloom.core.interfaces import real_key
from dreamloom.core.spec import Field, Spec
from dreamloom.models.diamond.latent import PixelLayout
from dreamloom.models.diamond.layers import AdaptiveNorm
from dreamloom.models.diamond.model import DiamondWorldModel
from dreamloom.models.diamond.outcomes import Signs

SIZES = {"channels": [8, 16], "depth": 1, "condition": 14, "outcome_channels": [8], "outcome_width": 16}
ONLINE = {"env": {"id": "toys:Dot-v0", "steps": 48}, "agent": {"warmup_steps": 40, "round_steps": 8}}
POLICY = {"policy.params": {"channels": [8, 8], "width": 16}, "eval.heldout_steps": 12}


def train(out, overrides, **options):
    settings = {"stage_2.params": SIZES, "training.device": "cpu", "training.precision": "fp32", "sampler.num_steps": 2}
    return dreamloom.train("diamond-small", settings | overrides, out, smoke=True, progress=False, **options)


@pytest.fixture(scope="module")
def online(tmp_path_factory):
    return train(tmp_path_factory.mktemp("online") / "run", ONLINE | POLICY)


def test_an_observation_of_unequal_cameras_and_other_fields_survives_the_layout():
    fields = {"a": Field("image", (5, 9, 3)), "b": Field("image", (7, 4, 1)), "v": Field("vector", (2,))}
    layout = PixelLayout(Spec(fields | {"d": Field("discrete", (1,), (4,))}, Field("vector", (1,))), 64)
    observation = {key: torch.randint(256, (3, *field.shape)).to(field.dtype) for key, field in fields.items()}
    observation["d"] = torch.tensor([[3], [0], [1]])
    latents = layout.join(*layout.read(observation))
    assert latents.shape == (3, 7 * 9 * 4 + 6)
    torch.testing.assert_close(layout.observation(*layout.split(latents)), observation, rtol=0, atol=0)


def test_a_copied_pixel_keeps_its_value_at_every_step():
    spec = Spec({"view": Field("image", (9, 14, 3))}, Field("discrete", (1,), (2,)))
    model, frame = (
        DiamondWorldModel(spec, 64, 3, patch=2, copies=True, **SIZES),
        torch.randint(256, (1, 9, 14, 3)).byte(),
    )
    model.denoiser.unet.conv_out.bias.data.view(4, -1)[:, -1] = 6  # the gate of the last frame
    state = model.observe(model.initial_state(1, {}), {"view": frame}, torch.zeros(1, 2))
    for _ in range(5):
        state = model.imagine(state, torch.eye(1, 2))[1]
    assert torch.equal(model.decode(state)["view"], frame)


def test_one_row_is_normalised_as_in_a_batch():
    norm, x, condition = AdaptiveNorm(64, 3), torch.randn(2, 5, 4, 64), torch.randn(2, 3)
    torch.testing.assert_close(norm(x[:1], condition[:1]), norm(x, condition)[:1])


def test_signs_are_learned_and_sampled_as_classes():
    logits = torch.tensor([[0.2, 0.1, 0.7]]).log()
    assert Signs().mean(logits).item() == pytest.approx(0.5)
    assert Signs().loss(logits[None], torch.tensor([[-30.0]])).item() == pytest.approx(-np.log(0.2))
    assert set(Signs().sample(logits.expand(200, -1)).tolist()) == {-1, 0, 1}


def test_only_atari_rewards_are_clipped():
    for traits in (["with_atari"], []):
        config = ConfigLayers({"recipe": "diamond-small"}, traits=traits).resolve()
        assert config.agent.clip_rewards == config.stage_2.params.get("reward_signs", False) == bool(traits)


def test_an_environment_without_a_camera_and_keys_of_the_flow_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"needs a camera.*env\.pixels"):
        train(tmp_path / "run", {"env.id": "CartPole-v1"})
    with pytest.raises(UserError, match=r"does not use sampler\.method"):
        train(tmp_path / "run", ONLINE | {"sampler.method": "heun"})


@pytest.mark.slow
def test_a_crash_resumes_to_the_same_run(online, tmp_path, monkeypatch):
    assert not online.config.agent.clip_rewards and (online.path / "report.html").is_file()
    assert not crash(monkeypatch, tmp_path / "run", ONLINE | POLICY, after=19, save_at=16, train=train)
    assert_same_run(online.path, train(tmp_path / "run", ONLINE | POLICY).path)


@pytest.mark.slow
def test_the_loss_and_an_imagined_step_compile_without_breaks(online):
    model, batch = online.world_model, online.simulator.replay.sample(2, online.world_model.info.sequence_length)
    state = online.simulator.sample_initial(2)
    for function in (lambda: model.loss(batch)[0], lambda: model.imagine(state, torch.eye(2, 3))[0].latent):
        results = []
        for each in (function, torch.compile(function, backend="eager", fullgraph=True)):
            torch.manual_seed(0)
            results.append(each())
        torch.testing.assert_close(*results)


@pytest.mark.slow
def test_an_export_plays_and_steps_in_onnx(online, tmp_path):
    files = export(online.path, tmp_path / "out", starting_frames=True)
    assert {"policy.onnx", "world_model.onnx"} <= {file.name for file in files}
    exported = dreamloom.load(tmp_path / "out")
    np.testing.assert_equal(rollout(exported), rollout(online))
    with serving(exported) as address, client(address) as player:
        assert player.hello["denoising"] == 2 and player.ask("act", driver="agent")["step"] == 1
    state, action, noise = online.simulator.sample_initial(3), torch.eye(3), torch.randn(3, 16, 16, 3)
    session = onnxruntime.InferenceSession(str(tmp_path / "out/world_model.onnx"))
    inputs = {f"model/{name}": value for name, value in state.items()} | {"action": action, "noise": noise}
    latent = session.run(["latent"], {each.name: inputs[each.name].numpy() for each in session.get_inputs()})[0]
    errors = np.abs(latent - online.world_model.imagine(state, action, noise=noise)[0].latent.numpy())
    assert errors.max() < 0.02 and np.mean(errors > 1e-4) < 0.01  # Rounding may move a rare pixel by one level.


@pytest.mark.slow
def test_continuous_actions_an_oblong_camera_and_a_vector_train_in_bfloat16(tmp_path):
    seen = spaces.Dict(view=spaces.Box(0, 255, (17, 26, 3), np.uint8), speed=spaces.Box(-5, 5, (2,)))
    settings = {"env.steps": 24, "agent.warmup_steps": 20, "training.precision": "bf16", "training.image_size": 20}
    run = train(tmp_path / "run", settings | POLICY, env=lambda: toys.Sampled(seen, spaces.Box(-2, 2, (2,))))
    assert np.isfinite(metrics(run.path, "world_model")[-1]["vectors"])
    env = run.make_env()
    observation = env.step(run.make_policy()(env.reset(seed=0)[0]))[0]
    assert observation in seen and run.world_model.info.noise_shape == (13, 20, 3)


@pytest.mark.slow
def test_padding_and_unknown_actions_and_rewards_do_not_reach_the_loss(tmp_path):
    run = train(tmp_path / "run", {"dataset.data_dir": str(write_robots(tmp_path / "data", episodes=6, length=8))})
    batch = run.simulator.replay.sample(24, run.world_model.info.sequence_length)
    masks = {key: batch.observations[real_key(key)] for key in ("front", "side")}
    assert run.policy is None and not batch.scene["acted"].all() and not any(mask.all() for mask in masks.values())
    filled = {key: batch.observations[key].where(mask, 200) for key, mask in masks.items()}
    changed = {"actions": batch.actions.where(batch.scene["acted"][:, None], 9), "rewards": batch.rewards + 1}
    losses = []
    for each in (batch, batch._replace(observations=batch.observations | filled, **changed)):
        torch.manual_seed(0)
        losses.append(run.world_model.loss(each)[0])
    assert losses[0] == losses[1]


@pytest.mark.slow
def test_a_video_without_actions_trains_and_plays(tmp_path):
    path = write_video(tmp_path / "a.mp4", [bar(n / 40, (14, 22)) for n in range(40)])
    env = train(tmp_path / "run", {"dataset.data_dir": str(path)}).make_env()
    env.reset()
    assert env.step(env.action_space.sample())[0] in env.observation_space


@pytest.mark.slow
def test_it_learns_from_recordings_where_each_action_moves_a_dot(tmp_path):
    record("toys:Dot-v0", tmp_path / "data", ["env.steps=400"], None, None, False)
    learn = {"agent.world_model_updates": 120, "training.epochs": 1, "eval.windows": 32, "sampler.num_steps": 1}
    learn["stage_2.params"] = SIZES | {"channels": [16], "patch": 2, "context": 1, "denoised_steps": 1}
    learn["stage_2.training"] = {"batch_size": 8, "ema_decay": 0.9, "scheduler": {"warmup_steps": 5, "base_lr": 0.02}}
    run = train(tmp_path / "run", {"dataset.data_dir": str(tmp_path / "data")} | POLICY | learn)
    scores = final_scores(run)
    assert np.isfinite(scores["return_mean"])
    assert scores["psnr"] > scores["psnr_shuffled_actions"] + 3
    assert scores["changed_pixels_predicted_by_horizon"][0] > 0.3
