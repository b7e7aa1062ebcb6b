"""Write the fixtures of the current format version: `PYTHONPATH=tests python tests/stored/write.py FOLDER`.

Those of a released version are never written again. All data here is synthetic, and the frozen networks are random.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from clips import warp_settings, write_robots
from helpers import cli
from pictures import GENERATOR, tiny_overrides, write_encoder
from released import behaviour, default_behaviour
from talking import language_settings, write_lines, write_model

import dreamloom
from dreamloom.config.layers import merge, parse_overrides

AGENT = {
    "env": {"steps": 120, "num_envs": 2, "action_repeat": 1},
    "agent": {"warmup_steps": 100, "world_model_updates": 2, "policy_updates": 2, "horizon": 3, "refit_rounds": []},
    "stage_2.params": {"width": 8, "depth": 1},
    "policy.params": {"width": 8, "depth": 1},
    "training": {"batch_size": 8, "device": "cpu", "precision": "fp32"},
    "eval": {"episodes": 2, "heldout_steps": 20, "horizon": 2, "max_episode_steps": 30},
}
SCREEN = {
    "env.id": "toys:Catch-v0",
    "stage_1": {"target": "screen", "params": {"slots": 4}},
    "agent": {"world_model_updates": 12, "pool_size": 16},
}
VIDEO = {
    "dataset.data_dir": "imported",
    "stage_1.params": {"encoder_name": "encoder", "decoder_width": 8, "decoder_depth": 1, "decoder_mlp_width": 8},
    "stage_2.params": {"hidden_size": [16, 16], "depth": [1, 1], "num_heads": [2, 2], "mlp_ratio": 1},
    "agent": {"autoencoder_updates": 2, "world_model_updates": 2},
    "training": {"epochs": 1, "device": "cpu"},
    "eval": {"windows": 2, "horizon": 2, "long_horizon": 2},
}
JOINT = {
    "env": {"steps": 60, "num_envs": 2, "action_repeat": 1},
    "agent": {"warmup_steps": 40, "round_steps": 20, "world_model_updates": 4, "policy_updates": 4, "catch_up": 2},
    "stage_2.target": "joint",
    "stage_2.params": {"width": 8, "code": 8, "channels": 4, "memory": 3, "memory_size": 2, "sprites": 1},
    "policy.params": {"width": 8, "actor_width": 8, "actor_decay": 0.5},
    "policy.training.optimizer.lr": 0.03,
    "training": {"batch_size": 8, "device": "cpu", "precision": "fp32"},
    "eval": {"episodes": 1, "noop_episodes": 1, "heldout_steps": 10, "horizon": 2, "max_episode_steps": 10},
}
QUICK = {
    "training": {"epochs": 1, "ema_decay": 0.5, "device": "cpu", "precision": "fp32", "scheduler": {"base_lr": 0.03}}
}
CLONE = {
    "dataset.data_dir": "recorded-slider",
    "agent": {"world_model_updates": 6, "policy_updates": 6},
    "stage_2.params": {"width": 8, "depth": 1, "head_width": 8},
    "policy.params": {"width": 8, "depth": 1, "chunk": 3, "steps": 2},
    "training.batch_size": 8,
    "eval": {"windows": 2, "horizon": 2, "long_horizon": 2, "episodes": 1, "noop_episodes": 1},
}


def train(recipe, *layers, out=None):
    settings = {}
    for layer in layers:
        settings = merge(settings, parse_overrides(layer))
    dreamloom.train(recipe, settings, out or recipe, progress=False)


def tidy():
    for config in Path().glob("*/config.yaml"):  # A run pins its paths, and these must hold in any checkout.
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
        for path in [*sorted(config.parent.glob("checkpoints/*"))[:-1], *config.parent.glob("report.html")]:
            path.unlink()
        shutil.rmtree(config.parent / "media", ignore_errors=True)


def write():
    cli("data", "record", "CartPole-v1", "--out", "recorded", "--episodes", 2, check=True)
    cli("data", "import", write_robots(Path("robots"), episodes=3, length=6), "--out", "imported", check=True)
    shutil.rmtree("robots")
    train("control-imagination", AGENT, {"env.id": "Pendulum-v1", "stage_2.params.head_width": 8}, out="control")
    train("atari-objects", AGENT, {"env.id": "toys:Dot-v0", "stage_1.params.slots": 1}, out="atari")
    train("atari", AGENT, SCREEN, out="screen")
    pictures = tiny_overrides(Path())
    write_encoder("encoder", hidden_size=8, intermediate_size=8)
    train("video-transformer", VIDEO, out="video")
    sizes = {"hidden_size": [16, 16], "depth": [1, 1], "num_heads": [2, 2], "mlp_ratio": 1}
    train(
        "generate",
        pictures,
        GENERATOR,
        {"stage_2.params": sizes, "stage_1.params.decoder_mlp_width": 8, "misc.num_classes": 3},
    )
    questions = write_lines(Path("questions.jsonl"), [{"question": f"say {n}", "answer": "a"} for n in range(20)])
    train("memory", language_settings(write_model("llama")), {"task.target": "table", "dataset.data_dir": questions})
    cli("export", "control", "--out", "export", "--no-onnx", "--starting-frames", check=True)
    sprites = {"env.id": "toys:Dot-v0", "stage_1.params": {"sprites": 1, "code": 1}, "agent.autoencoder_updates": 2}
    train("control-imagination", AGENT, sprites, {"stage_2.params.head_width": 8}, out="pixels")
    cli("export", "pixels", "--out", "export-of-pixels", "--no-onnx", "--starting-frames", check=True)
    shutil.rmtree("pixels")  # With its optimiser's state it would be large.
    tidy()
    stored = [path.parent for name in ("config.yaml", "store.json") for path in sorted(Path().glob(f"*/{name}"))]
    Path("expected.json").write_text(json.dumps({path.name: behaviour(path) for path in stored}) + "\n")
    shutil.rmtree("memory/eval/latest")


def write_defaults():
    """Add the default models. They share the data and the frozen networks that `write` left."""
    from diffusers import AutoencoderKL

    train("control", JOINT, {"env.id": "Pendulum-v1"}, out="joint")
    train("control", JOINT, {"env.id": "toys:Dot-v0", "stage_2.params.memory": 0}, out="joint-pixels")
    warp = {"stage_2.params": {"width": 8, "channels": 4}, "agent.world_model_updates": 6, "eval.windows": 2}
    train("video", warp_settings("imported", "encoder"), warp, QUICK, out="warp")
    cli("data", "record", "toys:Slider-v0", "--out", "recorded-slider", "--episodes", 4, check=True)
    train("clone", CLONE, QUICK)
    sizes = {"hidden_size": [8, 8], "depth": [2, 1], "num_heads": [1, 1], "mlp_ratio": 1}
    pictures = {
        "dataset.data_dir": "squares",
        "stage_2.params": sizes,
        "sampler.num_steps": 4,
        "training": {"image_size": 16, "virtual_epoch_steps": 4, "batch_size": 8},
        "misc.num_classes": 3,
        "eval.num_samples": 4,
    }
    decoder = {"encoder_name": "encoder", "decoder_width": 8, "decoder_depth": 1, "decoder_mlp_width": 8}
    student = {"distill": {"steps": 2, "trajectories": 8, "passes": 2, "training": {"epochs": 1}}}
    train(
        "generate", pictures, QUICK, student, {"stage_1.params": decoder, "stage_1.training.epochs": 1}, out="student"
    )
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, shift_factor=0.25, **blocks).save_pretrained("vae")
    vae = {"stage_1.target": "vae", "stage_1.params": {"vae_type": "vae", "resolution": 16}}
    vae |= {"features.encoder_name": "encoder"}
    train(
        "generate",
        pictures,
        QUICK,
        vae,
        {"stage_2": {"target": "ddt", "params": {"patch_size": 2, "base_model_depth": 1}}},
        out="ddt",
    )
    table = {"task.target": "table", "dataset.data_dir": "questions.jsonl"}
    train("memory", language_settings("llama"), table, {"weaver.target": "kv_weaver"}, out="kv_weaver")
    runs = ["joint", "joint-pixels", "warp", "clone", "student", "ddt", "kv_weaver"]
    for name in [*runs, "screen"]:
        cli("export", name, "--out", f"export-of-{name}", "--no-onnx", "--starting-frames", "--trust-code", check=True)
    names = [*runs, *(f"export-of-{name}" for name in [*runs, "screen"])]
    expected = {name: default_behaviour(Path(name)) for name in names}
    Path("expected-defaults.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree("kv_weaver/eval/latest")
    tidy()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write()
        write_defaults()
