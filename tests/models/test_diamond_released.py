"""Files in the layout of DIAMOND's released agents, with random weights."""

import math
import zlib

import numpy as np
import pytest
import torch
from helpers import cli, last_state
from serving import client, serving

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.core.interfaces import LATENT, Batch


def released_shapes(actions):
    """The name and the shape of every tensor that DIAMOND saves."""
    shapes = {}

    def layer(name, outputs, *inputs):
        shapes.update({f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)})

    def blocks(name, count, inputs, width, condition, attention=False):
        for block in (f"{name}.resblocks.{index}" for index in range(count)):
            for number, size in ((1, inputs), (2, width)):
                layer(f"{block}.norm{number}.linear", 2 * size, condition)
                layer(f"{block}.conv{number}", width, size, 3, 3)
            if inputs != width:
                layer(f"{block}.proj", width, inputs, 1, 1)
            if attention:
                layer(f"{block}.attn.norm.norm", width)
                layer(f"{block}.attn.qkv_proj", 3 * width, width, 1, 1)
                layer(f"{block}.attn.out_proj", width, width, 1, 1)

    inner, reward, policy = "denoiser.inner_model", "rew_end_model", "actor_critic.encoder.encoder"
    for level, (inputs, width) in enumerate([(32, 32), (32, 32), (32, 64), (64, 64)]):
        blocks(f"{inner}.unet.d_blocks.{level}", 2, 64, 64, 256)
        blocks(f"{inner}.unet.u_blocks.{level}", 3, 128, 64, 256)
        blocks(f"{reward}.encoder.blocks.{level}", 2, 32, 32, 128)
        layer(f"{policy}.{2 * level + 1}.f.0.norm", inputs)
        layer(f"{policy}.{2 * level + 1}.f.2", width, inputs, 3, 3)
        for name, size in ((f"{inner}.unet.down", 64), (f"{inner}.unet.up", 64), (f"{reward}.encoder.down", 32)):
            if level:
                layer(f"{name}samples.{level}.conv", size, size, 3, 3)
    blocks(f"{inner}.unet.mid_blocks", 2, 64, 64, 256, attention=True)
    blocks(f"{reward}.encoder.blocks.4", 2, 32, 32, 128, attention=True)
    for name, *shape in [
        *((f"{inner}.cond_proj.{index}", 256, 256) for index in (0, 2)),
        (f"{inner}.conv_in", 64, 15, 3, 3),
        (f"{inner}.norm_out.norm", 64),
        (f"{inner}.conv_out", 3, 64, 3, 3),
        (f"{reward}.encoder.conv_in", 32, 6, 3, 3),
        (f"{reward}.head.0", 512, 512),
        (f"{policy}.0", 32, 3, 3, 3),
        (f"{policy}.5.skip_projection", 64, 32, 1, 1),
        ("actor_critic.critic_linear", 1, 512),
        ("actor_critic.actor_linear", actions, 512),
    ]:
        layer(name, *shape)
    for name, inputs in ((f"{reward}.lstm.{{}}_l0", 2048), ("actor_critic.lstm.{}", 1024)):
        parts = {"weight_ih": (2048, inputs), "weight_hh": (2048, 512), "bias_ih": (2048,), "bias_hh": (2048,)}
        shapes |= {name.format(part): shape for part, shape in parts.items()}
    shapes |= {f"{inner}.noise_emb.weight": (1, 128), f"{inner}.act_emb.0.weight": (actions, 64)}
    return shapes | {f"{reward}.act_emb.weight": (actions, 128), f"{reward}.head.2.weight": (5, 512)}


def noise(name, *shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).randn(*shape)).float()


def released_weights(actions=18):
    shapes = released_shapes(actions)
    return {name: noise(name, *shape) / math.sqrt(math.prod(shape[1:]) + 1) for name, shape in shapes.items()}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "Boxing.pt"
    torch.save(released_weights(), path)
    return path


@pytest.fixture(scope="module")
def run(file):
    brief = {"episodes": 1, "noop_episodes": 1, "max_episode_steps": 5, "heldout_steps": 5, "horizon": 1, "windows": 1}
    return dreamloom.load(file, {"eval": brief, "sampler.num_steps": 2})


@pytest.mark.slow
def test_the_networks_compute_what_diamonds_own_do(run):
    """The expected values are the outputs of DIAMOND's modules for these weights and inputs."""
    frames = (128 + 40 * noise("frames", 1, 4, 64, 64, 3)).clamp(0, 255).byte()
    actions, mask = torch.eye(18)[None, [0, 3, 7, 11]], torch.tensor([[False, True, True, True]])
    context = Batch.context(torch.zeros(0), actions[:, :3] * mask[:, :3, None], mask, {"acted": torch.ones(1, 18) > 0})
    state = run.world_model.start(context._replace(observations={"observation": frames}))
    prediction, _ = run.world_model.imagine(state, actions[:, 3], noise=noise("noise", 1, 64, 64, 3))
    hidden, _ = run.policy({LATENT: run.world_model.features(state)}, run.policy.initial_state(1))
    projected = (prediction.latent.flatten() * noise("projection", 64 * 64 * 3)).mean()
    found = [projected, prediction.reward, prediction.termination, run.policy.value(hidden)]
    found.append(run.policy.distribution(hidden).entropy())
    assert [each.item() for each in found] == pytest.approx(
        [0.007039, 0.314738, 0.327874, -0.604189, 2.587547], abs=2e-5
    )


@pytest.mark.slow
def test_it_plays_evaluates_and_exports(run, file, tmp_path):
    assert run.config.env.id == "Boxing" and run.ctx.spec.observations["observation"].shape == (64, 64, 3)
    scores = run.evaluate()
    assert scores["return_mean"] == 0 and math.isfinite(scores["psnr"])
    with serving(run) as address, client(address) as player:
        assert player.hello["denoising"] == 2 and player.ask("act", driver="agent")["step"] == 1
    export(file, tmp_path / "out", onnx=False)
    torch.testing.assert_close(dreamloom.load(tmp_path / "out").policy.state_dict(), run.policy.state_dict())


@pytest.mark.slow
def test_it_fine_tunes_from_the_hub(run, file, tmp_path, monkeypatch):
    from huggingface_hub import constants

    # The hub's own cache stands in for the hub.
    repository, name = tmp_path / "models--someone--agents", "hf://someone/agents/atari/Boxing.pt"
    (repository / "snapshots" / ("0" * 40) / "atari").mkdir(parents=True)
    (repository / "snapshots" / ("0" * 40) / "atari" / "Boxing.pt").hardlink_to(file)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert dreamloom.load(name).config.env.id == "Boxing"
    with pytest.raises(UserError, match="cannot be fetched"):
        dreamloom.load(name.replace("Boxing", "Pong"))
    monkeypatch.setattr("dreamloom.agents.run.AgentRun.conclude", lambda *_: ({}, []))
    monkeypatch.setattr("dreamloom.api.write_report", lambda *_: tmp_path)
    settings = {"env": {"id": "Boxing", "steps": 6}, "stage_2.ckpt": name, "policy.ckpt": name, "sampler.num_steps": 1}
    settings |= {"agent": {"world_model_updates": 1, "policy_updates": 1, "horizon": 1}, "training.batch_size": 1}
    settings["stage_2.params"] = {"outcome_steps": 1, "denoised_steps": 1}
    state = last_state(dreamloom.train("diamond", settings, tmp_path / "run", smoke=True, progress=False).path)
    for name, module in (("world_model", run.world_model), ("policy", run.policy)):
        moved = [(state[name]["ema"][key] - value).abs().max() for key, value in module.named_parameters()]
        assert 0 < max(moved) < 1e-4


@pytest.mark.slow
def test_the_game_is_the_files_name_unless_it_is_given(file, tmp_path):
    (renamed := tmp_path / "agent_epoch_01000.pt").hardlink_to(file)
    with pytest.raises(UserError, match=r"not an Atari game's.*env\.id="):
        dreamloom.load(renamed)
    assert dreamloom.load(renamed, ["env.id=Alien"]).config.env.id == "Alien"
    with pytest.raises(UserError, match="a game with 18 actions, and this has 6"):
        dreamloom.load(file, ["env.id=Pong"])
    with pytest.raises(UserError, match="reward_signs=true"):
        dreamloom.train("diamond", {"env.id": "toys:Dot-v0", "stage_2.ckpt": str(file)}, tmp_path / "run")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("absent", "does not exist"),
        ("cut", "only a state dict"),
        ("code", "only a state dict"),
        ("foreign", "is not a released agent"),
        ("no policy", "does not fit"),
        ("incomplete", "does not fit.*conv_out"),
    ],
)
def test_a_wrong_file_is_refused(file, tmp_path, damage, message):
    path, weights = tmp_path / "Boxing.pt", torch.load(file)
    if damage == "cut":
        path.write_bytes(file.read_bytes()[:-1000])
    elif damage in ("code", "foreign"):
        torch.save({"weight": Touch(tmp_path / "touched") if damage == "code" else torch.zeros(1)}, path)
    elif damage != "absent":
        missing = "actor_critic" if damage == "no policy" else "conv_out"
        torch.save({name: value for name, value in weights.items() if missing not in name}, path)
    with pytest.raises(UserError, match=message):
        dreamloom.load(path)
    assert not (tmp_path / "touched").exists()


def test_the_command_names_a_file_that_is_no_agent(tmp_path):
    (tmp_path / "Pong.pt").write_text("<html>Not found</html>")
    result = cli("eval", tmp_path / "Pong.pt")
    assert result.returncode == 2 and "Pong.pt must be" in result.stderr
