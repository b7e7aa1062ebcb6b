"""What leaves the machine: exports, the report and Weights & Biases."""

import shutil
import socket
import sys

import numpy as np
import pytest
import safetensors.numpy
from clips import bar, train_recordings, train_warp, write_json, write_video
from helpers import text_of, train_control
from PIL import Image
from serving import client, serving
from typer.testing import CliRunner

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.cli.main import app
from dreamloom.config.resolve import resolve
from dreamloom.config.schema import Config, DatasetConfig
from dreamloom.config.sharing import LEFT_OUT, left_out, require_given, shareable
from dreamloom.report.summary import is_public

SECRET = "hunter2"
QUICK = {"env.steps": 60, "agent.warmup_steps": 40, "agent.round_steps": 20, "eval.episodes": 2}
QUICK |= {"agent.world_model_updates": 2, "agent.policy_updates": 2}


def holds(files, *words):
    return [(file.name, word) for file in files for word in words if str(word).encode() in file.read_bytes()]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    (folder / SECRET).mkdir()
    for name in "abc":
        write_video(folder / SECRET / f"{SECRET}{name}.mp4", [bar(n / 20, (14, 22)) for n in range(20)])
    settings = {"dataset.data_dir": folder / SECRET, "training.image_size": 16, "agent.world_model_updates": 2}
    return dreamloom.train("video", settings | {"eval.windows": 2}, folder / "run", smoke=True, progress=False)


def test_only_listed_text_is_shared():
    class Mine:
        def __init__(self, activation: str = "relu", table: str = "", depth: int = 1): ...

    config = Config(recipe="memory")
    config.env.kwargs, config.reasoner.system_prompt = {"token": SECRET, "pin": 97531}, SECRET
    config.stage_2.target, config.stage_2.ckpt, config.wandb.entity = "mine.Mine", SECRET, SECRET
    config.stage_2.params = {"activation": "relu", "table": {"files": [SECRET]}, "depth": 3}
    config.task.params, config.reasoner.model_name = {"name": "sums", "instruction": SECRET}, "owner/model"
    config.dataset.mix, config.features.encoder_name = [DatasetConfig(data_dir=SECRET)], f"/{SECRET}"
    shared = shareable(config, {"stage_2": Mine})
    assert SECRET not in repr(shared) and "97531" not in repr(shared) and shared.dataset.is_set
    assert shared.stage_2.params == {"activation": "relu", "table": LEFT_OUT, "depth": 3}
    assert (shared.env.required_kwargs, shared.reasoner.model_name) == (["pin", "token"], "owner/model")
    assert shareable(shared, {"stage_2": Mine}) == shared and not left_out(shareable(Config()))
    with pytest.raises(UserError, match=r"overrides: task\.params\.instruction=\.\.\.$"):
        require_given(shared, "task.*")
    with pytest.raises(UserError, match=r"stage_2\.params\.table="):
        resolve({"recipe": "control"}, {"stage_2": {"target": "mine.Mine", "params": shared.stage_2.params}})


@pytest.mark.parametrize(
    ("env", "kwargs", "public"),
    [
        ("Pendulum-v1", {"g": 5.0}, True),
        ("Boxing", {}, True),
        ("CartPole", {}, True),
        ("Ant-v5", {"xml_file": "mine.xml"}, False),
        ("toys:Slider-v0", {}, False),
        ("Robot-v0", {}, False),
        ("(factory)", {}, False),
    ],
)
def test_only_known_simulators_are_public(env, kwargs, public):
    config = Config()
    config.env.id, config.env.kwargs, config.env.atari_protocol = env, kwargs, True
    assert is_public(config) == public
    config.dataset.data_dir = "demonstrations"
    assert not is_public(config)


@pytest.mark.slow
def test_an_export_of_recordings_starts_from_a_given_observation(recorded, tmp_path, caplog):
    caplog.set_level("INFO", "dreamloom")
    files = export(recorded.path, tmp_path / "out", onnx=False)
    assert not holds(files, SECRET, recorded.path.parent) and "holds no episodes, starting frames" in caplog.text
    assert "mean frame" in (tmp_path / "out/README.md").read_text(encoding="utf-8")
    tensors = safetensors.numpy.load_file(tmp_path / "out/model.safetensors").values()
    assert not any(each.size and each.dtype == np.uint8 for each in tensors)
    exported, frame = dreamloom.load(tmp_path / "out"), recorded.make_env().reset(seed=0)[0]
    with pytest.raises(UserError, match=r"options=\{'observation'.*--starting-frames"):
        exported.make_env().reset()
    steps = []
    for env in (recorded.make_env(), exported.make_env()):
        np.testing.assert_equal(env.reset(seed=1, options={"observation": frame})[0], frame)
        env.action_space.seed(0)
        steps.append(env.step(env.action_space.sample())[0]["video"].astype(int))
    np.testing.assert_allclose(*steps, atol=16)  # The export's mean frame is coarse.
    copies = exported.make_vector_env(2, max_episode_steps=1)
    copies.observation_space.seed(0)
    given = copies.observation_space.sample()
    copies.reset(options={"observation": given})
    np.testing.assert_equal([copies.step(copies.action_space.sample()) for _ in range(2)][1][0], given)
    with pytest.raises(UserError, match="does not fit"):
        copies.reset(options={"observation": np.zeros(3)})
    assert exported.bench()["imagined_frames_per_s"] > 0
    refused = CliRunner().invoke(app, ["score", str(tmp_path / "out"), "random"])
    assert "have no rewards" in str(refused.exception) + refused.output
    export(recorded.path, tmp_path / "frames", onnx=False, starting_frames=True)
    np.testing.assert_equal(dreamloom.load(tmp_path / "frames").make_env().reset(seed=0)[0], frame)


def write_room(folder):
    """Write episodes of a bar that moves in a still room, with the secret in their names and captions."""
    random = np.random.default_rng(0)
    room = random.integers(0, 128, (8, 8, 3), np.uint8).repeat(2, 0).repeat(4, 1)
    for number in range(4):
        episode, places = folder / f"{SECRET}{number}", random.random(9)
        write_video(episode / "front.mp4", [room + bar(place, (16, 32)) // 2 for place in places])
        write_json(episode / "actions.json", {"action": np.diff(places).tolist(), "reward": places[1:].tolist()})
        (episode / "caption.txt").write_text(f"{SECRET} {number}")
    return room


@pytest.mark.slow
def test_a_fixed_cameras_room_is_not_exported_and_comes_from_the_users_picture(tiny, tmp_path):
    room = write_room(tmp_path / SECRET)
    Image.fromarray(room).resize((64, 32), Image.Resampling.NEAREST).save(tmp_path / "room.png")
    run = train_warp(tmp_path / "run", tmp_path / SECRET, tiny["stage_1.params.encoder_name"])
    files = export(run.path, tmp_path / "out", onnx=False)
    assert not holds([*files, run.path / "report.html"], SECRET, tmp_path)
    exported = dreamloom.load(tmp_path / "out", {"eval.start": tmp_path / "room.png"})
    exact, coarse = (each.autoencoder.sketchers[0].mean[0].flatten() for each in (run, exported))
    assert np.corrcoef(exact, room[..., 0].flatten())[0, 1] > 0.8 and len(coarse.unique()) <= 16
    frames = run.simulator.replay.observations(np.arange(8))
    np.testing.assert_allclose(exported.autoencoder.encode(frames), run.autoencoder.encode(frames), atol=0.1)
    assert np.abs(exported.make_env().reset()[0]["front"].astype(int) - room).mean() < 12
    with serving(exported) as address, client(address) as player:
        assert player.ask("act", driver="agent")["step"] == 1
    np.savez(tmp_path / "room.npz", front=room / 255)
    command = ["score", str(tmp_path / "out"), "random", "--episodes", "2", "--start", str(tmp_path / "room.npz")]
    assert "1. random" in CliRunner().invoke(app, command).output
    np.savez(tmp_path / "room.npz", side=room)
    for name, cause in (("room.npz", "lacks 'front'.* It has 'side'"), ("none.png", "No such file")):
        with pytest.raises(UserError, match=cause):
            dreamloom.load(tmp_path / "out", {"eval.start": tmp_path / name}).make_env().reset()


@pytest.mark.slow
def test_a_model_that_needs_the_mean_of_a_still_room_needs_the_flag(tiny, tmp_path):
    write_room(tmp_path / SECRET)
    short = {"agent": {"autoencoder_updates": 1, "world_model_updates": 1, "policy_updates": 1}}
    run = train_recordings(tmp_path / "run", str(tmp_path / SECRET), tiny["stage_1.params.encoder_name"], short)
    with pytest.raises(UserError, match=r"scene of a fixed camera.*--starting-frames"):
        export(run.path, tmp_path / "out", onnx=False)


@pytest.mark.slow
def test_a_report_embeds_recordings_only_when_asked(recorded, tmp_path):
    page = recorded.path / "report.html"
    assert not holds([page], SECRET, recorded.path.parent, "image/png", "video/mp4")
    assert "It holds no frames" in text_of(page) and "--with-data" in text_of(page)
    assert CliRunner().invoke(app, ["report", str(recorded.path), "--with-data", "--out", str(tmp_path)]).exit_code == 0
    assert holds([tmp_path / "report.html"], SECRET, "video/mp4") == [("report.html", "video/mp4")]
    assert "It also holds frames" in text_of(tmp_path / "report.html")


@pytest.mark.slow
def test_inferred_actions_are_named_on_the_card_and_in_the_report(recorded, tmp_path, monkeypatch):
    labelled = [{"model_labelled": ["action"]}]
    monkeypatch.setattr("dreamloom.data.store.EpisodeStore.all_metadata", lambda store: labelled * len(store))
    export(recorded.path, tmp_path / "out", onnx=False)
    assert "actions of its training data were inferred" in (tmp_path / "out/README.md").read_text(encoding="utf-8")
    for run in (recorded.path, tmp_path / "out"):
        assert CliRunner().invoke(app, ["report", str(run), "--out", str(tmp_path)]).exit_code == 0
        assert "The actions were inferred" in text_of(tmp_path / "report.html")


@pytest.mark.slow
def test_models_that_store_frames_of_recordings_need_the_flag(recorded, tmp_path, monkeypatch):
    monkeypatch.setattr(type(recorded.world_model), "stored_pictures", "some scenes", raising=False)
    with pytest.raises(UserError, match=r"some scenes.*--starting-frames"):
        export(recorded.path, tmp_path / "out", onnx=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_env_kwargs_stay_at_home_and_are_asked_for_again(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setattr(socket, "gethostname", lambda: f"{SECRET}-host")
    monkeypatch.setattr(sys, "argv", ["train.py", f"--token={SECRET}"])
    (tmp_path / "locked.py").write_text(
        "import gymnasium, toys\n"
        "gymnasium.register('Locked-v0', lambda token: gymnasium.make('Slider-v0').unwrapped, max_episode_steps=10)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"env.id": "locked:Locked-v0", "env.kwargs.token": SECRET, "wandb": {"enabled": True, "mode": "offline"}}
    run = train_control(tmp_path / "run", QUICK | settings)
    wandb.teardown()
    sent = next((run.path / "wandb").glob("offline-run-*"))
    uploads = [file for file in (sent / "files").rglob("*") if file.is_file()]
    assert [file.name.split("_")[0] for file in uploads] == ["learning"]
    files = [*export(run.path, tmp_path / "out", onnx=False), run.path / "report.html", *sent.glob("*.wandb")]
    assert not holds(files, SECRET, tmp_path, sys.prefix)
    shutil.rmtree(run.path)
    with pytest.raises(UserError, match=r"Give them again: env\.kwargs\.token="):
        dreamloom.load(tmp_path / "out").evaluate()
    with pytest.raises(UserError, match=r"eval\.start=real, which resets the real"):
        dreamloom.load(tmp_path / "out", {"env.kwargs.token": "mine"}).make_env().reset()
    env = dreamloom.load(tmp_path / "out", {"env.kwargs.token": "mine", "eval.start": "real"}).make_env()
    first, other, again = (env.reset(seed=seed)[0] for seed in (0, 1, 0))
    assert first == again != other
