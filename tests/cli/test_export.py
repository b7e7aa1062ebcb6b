"""Exports, reports and Weights & Biases."""

import json
import shutil

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from clips import train_recordings, write_robots
from helpers import text_of, train_brief, train_control, train_joint
from pictures import train_images
from serving import client, serving
from typer.testing import CliRunner

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.cli.main import app
from dreamloom.report.charts import read_metrics, stage_seconds
from dreamloom.report.results import results_of
from dreamloom.training.tracking import COLLECT_NOTHING

pytestmark = pytest.mark.slow

QUICK = {"env.steps": 200, "agent.warmup_steps": 100, "agent.round_steps": 100, "eval.episodes": 2}
QUICK |= {"agent.world_model_updates": 3, "agent.policy_updates": 5}


@pytest.fixture(scope="module")
def slider(tmp_path_factory):
    return train_control(tmp_path_factory.mktemp("slider") / "seed0", QUICK | {"policy.params.core": "lstm"})


def run_onnx(path, **inputs):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return session.run(None, {each.name: np.asarray(inputs[each.name]) for each in session.get_inputs()})


def check_policy(run, folder, env):
    """Against the run's own policy, through an episode."""
    policy, observation = run.make_policy(deterministic=True), env.reset(seed=0)[0]
    state = run.policy.initial_state(1).numpy()
    for _ in range(4):
        seen = observation[None] if observation.ndim == 3 else np.float32(observation[None])
        action, _, state = run_onnx(folder / "policy.onnx", **{"observation/observation": seen, "state": state})
        np.testing.assert_allclose(action[0], policy(observation), atol=1e-4)
        observation = env.step(env.action_space.sample())[0]


def check_world_model(run, folder):
    """On stored contexts, at another batch size than the traced one."""
    model = run.simulator.model
    window = run.simulator.replay.sample_contexts(5, model.info.context)
    window = window._replace(latents=torch.randn(window.latents.shape))
    action, noise = torch.rand(5, window.actions.shape[2]), torch.randn(5, *model.info.noise_shape)
    expected = model.imagine(model.start(window), action, noise=noise)[0]
    actions = torch.cat([window.actions, action[:, None]], 1)
    inputs = {"latents": window.latents, "actions": actions, "mask": window.mask}
    for found, wanted in zip(
        run_onnx(folder / "world_model.onnx", noise=noise, **inputs, **window.scene), expected, strict=False
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def rollout(run):
    env = run.make_env()
    env.action_space.seed(0)
    return [env.reset(seed=1)[0], *(env.step(env.action_space.sample())[:2] for _ in range(3))]


def test_an_export_of_pixels_plays_scores_and_runs_in_onnx_without_its_run(tmp_path):
    run = train_brief(tmp_path / "run")
    files = export(run.path, tmp_path / "out", starting_frames=True)
    names = ["README.md", "config.yaml", "scores.json", "initial_state.npz", "model.safetensors", "policy.onnx"]
    names += ["trained.json", "world_model.onnx"]
    assert [file.name for file in files] == names and "random play" in files[0].read_text()
    assert files[4].stat().st_size < max(each.stat().st_size for each in (run.path / "checkpoints").iterdir()) / 3
    check_policy(run, tmp_path / "out", gym.make("toys:Dot-v0"))
    check_world_model(run, tmp_path / "out")
    expected = (rollout(run), run.evaluate())
    shutil.rmtree(run.path)
    exported = dreamloom.load(tmp_path / "out")
    np.testing.assert_equal((rollout(exported), exported.evaluate()), expected)
    with serving(exported) as address, client(address) as player:
        assert player.hello["episodes"] == 0 and player.ask("act", driver="agent")["step"] == 1
    with pytest.raises(UserError, match="holds files already"):
        export(tmp_path / "out", tmp_path / "out")
    files[4].write_bytes(files[4].read_bytes()[:-9])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        dreamloom.load(tmp_path / "out")


@pytest.mark.parametrize("name", ["Dot", "Turnstile"])
def test_the_joint_model_exports_and_plays(tmp_path, name, caplog):
    run, out = train_joint(tmp_path / "run", {"env.id": f"toys:{name}-v0"}), tmp_path / "out"
    caplog.clear()
    export(run.path, out, starting_frames=True)
    assert "WARNING" not in caplog.text and "world_model.onnx" in (out / "README.md").read_text()
    np.testing.assert_equal(rollout(dreamloom.load(out)), rollout(run))
    with serving(dreamloom.load(out)) as address, client(address) as player:
        assert player.ask("act", driver="agent")["step"] == 1

    latents = run.simulator.model.features(run.simulator.sample_initial(5))[:, None]
    inputs = {"latents": latents, "actions": torch.rand(5, 1, run.ctx.spec.action.width)}
    inputs["noise"] = torch.randn(5, *run.world_model.info.noise_shape)
    expected = run.world_model.imagine({"latent": latents.flatten(1)}, inputs["actions"][:, 0], noise=inputs["noise"])[
        0
    ]
    for found, wanted in zip(run_onnx(out / "world_model.onnx", **inputs), expected, strict=False):
        np.testing.assert_allclose(found, wanted, atol=1e-4)

    env, policy = gym.make(f"toys:{name}-v0"), run.make_policy(deterministic=True)
    ports = onnxruntime.InferenceSession(str(out / "policy.onnx")).get_inputs()
    state, (observation, info) = np.zeros((1, ports[-1].shape[1]), np.float32), env.reset(seed=0)
    for _ in range(4):
        seen = {"observation/observation": observation[None] if name == "Dot" else np.float32(observation[None])}
        seen |= {f"observation/{key}": np.int64(value[None]) for key, value in info.items()}
        action, _, state = run_onnx(out / "policy.onnx", state=state, **seen)
        if not info:
            np.testing.assert_allclose(action[0], policy(observation), atol=1e-4)
        observation, *_, info = env.step(action[0])  # Turnstile raises on a forbidden action.


def test_a_recurrent_policy_acts_in_the_environments_units_and_comes_from_the_hub(slider, tmp_path, monkeypatch):
    from huggingface_hub import constants

    # The hub's own cache stands in for the hub.
    repository, revision = tmp_path / "models--someone--slider", "0" * 40
    export(slider.path, repository / "snapshots" / revision, starting_frames=True)
    check_policy(slider, repository / "snapshots" / revision, gym.make("toys:Slider-v0"))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_equal(rollout(dreamloom.load("hf://someone/slider")), rollout(slider))
    with pytest.raises(UserError, match="cannot be fetched from Hugging Face"):
        dreamloom.load("hf://someone/else")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(UserError, match="--trust-code"):
        dreamloom.load("hf://someone/slider")


def test_the_video_transformer_exports_without_the_path_of_its_data(tiny, tmp_path):
    data = write_robots(tmp_path / "private" / "data", episodes=4, length=6)
    run = train_recordings(tmp_path / "run", data, tiny["stage_1.params.encoder_name"])
    files = export(run.path, tmp_path / "out", starting_frames=True)
    check_world_model(run, tmp_path / "out")
    assert not any(b"private" in file.read_bytes() or b"site-packages" in file.read_bytes() for file in files)
    np.testing.assert_equal(rollout(dreamloom.load(tmp_path / "out")), rollout(run))
    with pytest.raises(UserError, match="is an export"):
        dreamloom.load(tmp_path / "out").evaluate()


def test_a_generator_exports(tiny, tmp_path):
    run = train_images(tmp_path / "run", tiny, {"gan.loss.disc_weight": 0})
    export(run.path, tmp_path / "out", starting_frames=True)
    np.testing.assert_equal(dreamloom.load(tmp_path / "out").sample(2, label="red"), run.sample(2, label="red"))


def test_a_run_ends_with_its_report(slider):
    text, scores = text_of(slider.path / "report.html"), json.loads((slider.path / "eval/scores.json").read_text())
    assert all(result.sentence in text for result in results_of(scores)) and "random play (" in text
    assert len(scores["random_returns"]) == 2 and np.mean(scores["blocks"]["mse"]) == pytest.approx(scores["mse"], 0.2)
    assert all(part in text for part in ("Return in 6 steps", "imagined", "steps ahead", "policy.params.core lstm"))
    stages = stage_seconds(read_metrics(slider.path))
    assert {"explore", "world_model", "policy", "collect"} <= stages.keys()
    assert sum(stages.values()) == pytest.approx(scores["train_seconds"], abs=1)


def test_an_unfinished_run_has_a_report_and_a_link_among_its_media_is_not_followed(slider, tmp_path):
    run = shutil.copytree(slider.path, tmp_path / "run")
    shutil.rmtree(run / "eval")
    (run / "media/samples.png").symlink_to(slider.path / "media/traces.png")
    assert CliRunner().invoke(app, ["report", str(run)]).exit_code == 0
    assert "has not finished" in text_of(run / "report.html") and "Samples" not in text_of(run / "report.html")


def test_weights_and_biases_gets_the_metrics_offline_and_leaves_the_callers_run_alone(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    settings = QUICK | {"wandb": {"enabled": True, "mode": "offline", "project": "loom-test"}}
    run = train_control(tmp_path / "run", settings)
    with wandb.init(mode="offline", dir=tmp_path, settings=wandb.Settings(**COLLECT_NOTHING)) as callers:
        train_control(tmp_path / "run", settings | {"env.steps": 300})
        assert wandb.run is callers
        wandb.log({"still_open": 1})
    wandb.teardown()
    theirs = next((tmp_path / "wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert b"still_open" in theirs and b"return_mean" not in theirs
    logs = list((run.path / "wandb").glob("offline-run-*/*.wandb"))
    content = b"".join(log.read_bytes() for log in logs)
    assert len({log.name for log in logs}) == 1 and all(
        word in content for word in (b"loom-test", b"return_mean", b"learning_curve")
    )
    assert all(repr(row["flow"]).encode() in content for row in read_metrics(run.path)["world_model"])
