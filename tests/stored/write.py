"""Write the fixtures of the current format version: `PYTHONPATH=tests python tests/stored/write.py FOLDER`.

Those of a released version are never written again. All data here is synthetic, and the frozen networks are random.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from clips import write_robots
from helpers import cli
from pictures import GENERATOR, tiny_overrides, write_encoder
from released import behaviour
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


def train(recipe, *layers, out=None):
    settings = {}
    for layer in layers:
        settings = merge(settings, parse_overrides(layer))
    dreamloom.train(recipe, settings, out or recipe, progress=False)


def write():
    cli("data", "record", "CartPole-v1", "--out", "recorded", "--episodes", 2, check=True)
    cli("data", "import", write_robots(Path("robots"), episodes=3, length=6), "--out", "imported", check=True)
    shutil.rmtree("robots")
    train("control", AGENT, {"env.id": "Pendulum-v1", "stage_2.params.head_width": 8})
    train("atari", AGENT, {"env.id": "toys:Dot-v0", "stage_1.params.slots": 1})
    train("atari", AGENT, SCREEN, out="screen")
    pictures = tiny_overrides(Path())
    write_encoder("encoder", hidden_size=8, intermediate_size=8)
    train("video", VIDEO)
    sizes = {"hidden_size": [16, 16], "depth": [1, 1], "num_heads": [2, 2], "mlp_ratio": 1}
    train(
        "generate",
        pictures,
        GENERATOR,
        {"stage_2.params": sizes, "stage_1.params.decoder_mlp_width": 8, "misc.num_classes": 3},
    )
    questions = write_lines(Path("questions.jsonl"), [{"question": f"say {n}", "answer": "a"} for n in range(20)])
    train("memory", language_settings(write_model("llama")), {"task.target": "table", "dataset.data_dir": questions})
    cli("export", "control", "--out", "export", "--no-onnx", check=True)
    sprites = {"env.id": "toys:Dot-v0", "stage_1.params": {"sprites": 1, "code": 1}, "agent.autoencoder_updates": 2}
    train("control", AGENT, sprites, {"stage_2.params.head_width": 8}, out="pixels")
    cli("export", "pixels", "--out", "export-of-pixels", "--no-onnx", check=True)
    shutil.rmtree("pixels")  # With its optimiser's state it would be large.
    for config in Path().glob("*/config.yaml"):  # A run pins its paths, and these must hold in any checkout.
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
        for path in [*sorted(config.parent.glob("checkpoints/*"))[:-1], *config.parent.glob("report.html")]:
            path.unlink()
        shutil.rmtree(config.parent / "media", ignore_errors=True)
    for lock in Path().glob("*/.lock"):
        lock.unlink()
    stored = [path.parent for name in ("config.yaml", "store.json") for path in sorted(Path().glob(f"*/{name}"))]
    Path("expected.json").write_text(json.dumps({path.name: behaviour(path) for path in stored}) + "\n")
    shutil.rmtree("memory/eval/latest")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        write()
