"""Two processes under torchrun against one. Starting them is slow, so one launch trains several runs."""

import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from clips import recording_settings, write_robots
from helpers import ONLINE_KEYS, SMALL_CONTROL, TINY, TINY_DREAMER, Crash, last_state, learned, metrics, train_tiny
from pictures import GENERATOR, train_images
from talking import language_settings

import dreamloom
from dreamloom import UserError
from dreamloom.agents.collector import Collector
from dreamloom.cli.record import record
from dreamloom.data.store import EpisodeStore

SCRIPT = """
import contextlib, json, os, sys, dreamloom, dreamloom.core.graphs
from simulated_graphs import simulated_graphs
from dreamloom.images.stream import BatchStream
from dreamloom.training.learner import Learner

drawn, load, update, facts = [], BatchStream._load, Learner.update, {}
BatchStream._load = lambda self, pick, at: drawn.append((self.with_pictures, pick[1])) or load(self, pick, at)

def watched(self):
    update(self)
    if windows := getattr(getattr(self.objective.sample, "__self__", None), "replay", None):
        facts[name, "seen"] = len(windows.episode_step)
    facts[name, self.objective.name, "buffers"] = [each.sum().item() for each in self.ema.module.buffers()]
    weight = next((each for each in self.objective.module.parameters() if each.ndim == 2), None)
    if weight is not None:
        held = weight.to_local() if hasattr(weight, "to_local") else weight
        loss = self._sums[self._names.index("loss")].item()
        facts[name, self.objective.name] = [held.numel() / weight.numel(), held.sum().item(), loss]

Learner.update = watched
dreamloom.core.graphs.WARMUP_CALLS = -1  # The update is the one that would be recorded, but is always called.
for name, (recipe, overrides) in json.load(open("runs.json")).items():
    drawn.clear()
    with simulated_graphs() if name == "graphed" else contextlib.nullcontext():
        dreamloom.train(recipe, overrides, name, progress=False)
    facts[name, "drawn"] = [index for with_pictures, index in drawn if not with_pictures]
json.dump({" ".join(key): value for key, value in facts.items()}, open(f"facts{os.environ['RANK']}.json", "w"))
"""
# AdamW's first step is the gradient's sign, which rounding can flip where the true gradient is zero.
STEADY = {"training.optimizer.eps": 1e-3, "gan.optimizer.eps": 1e-3, "training.scheduler.decay_end_epoch": 2}
ONLINE = {"env.num_envs": 10, "eval.heldout_steps": 10}  # The processes wait for each other at every step.
SETTINGS = STEADY | {"dataset.heldout": 0.2, "eval.batch_size": 4, "eval.eval_interval": 8, "eval.eval_model": True}


def torchrun(folder, runs):
    (folder / "runs.json").write_text(json.dumps(runs))
    (folder / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "script.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"facts{rank}.json").read_text()) for rank in range(2)]


def assert_close_runs(one, other):
    torch.testing.assert_close(learned(one), learned(other), atol=2e-4, rtol=1e-3)
    scores = [json.loads((run / "eval" / "scores.json").read_text())["datasets"]["heldout"] for run in (one, other)]
    assert scores[0] == pytest.approx(scores[1], rel=5e-3)


def crash_while_playing(folder):
    act = Collector.act

    def acting(self, *meanwhile):
        if self.steps == 250:
            raise Crash
        act(self, *meanwhile)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Collector, "act", acting)
        train_tiny(folder, ONLINE | {"training.checkpoint_seconds": 0.05})


@pytest.mark.slow
def test_two_processes_match_one(tmp_path, tiny, language_model):
    crash_while_playing(tmp_path / "resumed")
    settings = SETTINGS | {"dataset.shared_tmpdir": str(tmp_path / "cache")}
    short = {"stage_1.training.epochs": 2, "stage_2.training.epochs": 1}
    train_images(tmp_path / "one", tiny, SETTINGS)
    train_images(tmp_path / "from one", tiny, SETTINGS | short)
    record("toys:Slider-v0", tmp_path / "episodes", ["env.steps=200"], None, None, False)
    offline = {
        "dataset.data_dir": "episodes",
        "training.epochs": 2,
        "agent.world_model_updates": 3,
        "agent.policy_updates": 2,
    }
    robots = str(write_robots(tmp_path / "robots", episodes=4, length=6))
    whole, fsdp = tiny | GENERATOR | settings, {"training.fsdp": True}
    runs = {
        "two": whole,
        "from one": whole | fsdp,
        "sharded": whole | fsdp | short,
    }
    facts = torchrun(
        tmp_path,
        {name: ("generate", each) for name, each in runs.items()}
        | {
            "agent": (
                "control",
                {k: v for k, v in SMALL_CONTROL.items() if k not in ONLINE_KEYS} | offline | {"eval.episodes": 1},
            )
        }
        | dict.fromkeys(("online", "resumed"), ("atari-objects", TINY | ONLINE))
        | dict.fromkeys(("dreamer", "graphed"), ("dreamer", TINY_DREAMER | {"training.optimizer.eps": 1e-3}))
        | {"video": ("video-transformer", recording_settings(robots, tiny["stage_1.params.encoder_name"]) | fsdp)}
        | {"language": ("memory", language_settings(language_model))},
    )
    train_images(tmp_path / "sharded", tiny, settings | {"training.fsdp": False})

    # "from one" began in one process and ended sharded over two. "sharded" went the other way.
    for name in runs:
        assert_close_runs(tmp_path / name, tmp_path / "one")
    for task in ("autoencoder", "discriminator", "generator", "eval/raw/heldout"):
        (one,), (two,) = (metrics(tmp_path / name, task) for name in ("one", "two"))
        assert two | {"seconds": 0, "task": 0} == pytest.approx(one | {"seconds": 0, "task": 0}, rel=5e-3, abs=1e-5)
    # Within an epoch, the two processes never draw the same picture.
    assert len({index for each in facts for index in each["two drawn"][:8]}) == 16
    assert [each[f"{name} generator"][0] for each in facts for name in ("two", "sharded")] == [1, 0.5, 1, 0.5]
    # An agent's processes keep the same weights, and learn from different batches.
    for run, model in itertools.product(("agent", "online", "resumed"), ("world_model", "policy")):
        (_, weights, loss), (_, other_weights, other_loss) = (each[f"{run} {model}"] for each in facts)
        assert weights == other_weights and loss != other_loss
    (_, weights, loss), (_, other_weights, other_loss) = (each["graphed world_model"] for each in facts)
    assert weights == other_weights and loss != other_loss
    torch.testing.assert_close(learned(tmp_path / "graphed"), learned(tmp_path / "dreamer"), atol=1e-4, rtol=1e-3)
    assert last_state(tmp_path / "dreamer")["policy"]["updates"] == 5  # half of one process's, on twice the batch
    # Online, they share one budget of steps, and each sees them all.
    for run in ("online", "resumed"):
        assert EpisodeStore(tmp_path / run / "episodes").transitions == last_state(tmp_path / run)["env_steps"] == 400
        assert facts[0][f"{run} seen"] == facts[1][f"{run} seen"] > 400
    assert [each["video world_model"][0] for each in facts] == pytest.approx([0.5, 0.5])
    for model in ("video world_model", "agent world_model", "agent policy"):  # Under FSDP, and under DDP.
        assert facts[0][f"{model} buffers"] == facts[1][f"{model} buffers"] != []
    assert facts[0]["video autoencoder"][:2] == facts[1]["video autoencoder"][:2]
    assert last_state(tmp_path / "agent")["policy"]["updates"] == 4 and len(metrics(tmp_path / "agent", "round")) == 2
    # So do a language agent's, which share out the held-out problems.
    for stage in ("weaver", "grpo", "trigger"):
        (_, weights, loss), (_, other_weights, other_loss) = (each[f"language {stage}"] for each in facts)
        assert weights == other_weights and (loss != other_loss or stage != "weaver")
    shared = json.loads((tmp_path / "language" / "eval" / "scores.json").read_text())
    assert dreamloom.load(tmp_path / "language").evaluate() == pytest.approx(shared, abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "out", "message"),
    [
        ("atari-objects", "run", "model-free agent learns as it plays"),
        ("generate", None, "Give --out"),
        ("generate", "run", "× 3 process"),
    ],
)
def test_what_several_processes_cannot_do_is_refused(tmp_path, tiny, monkeypatch, recipe, out, message):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(UserError, match=message):
        dreamloom.train(
            recipe, tiny if recipe == "generate" else {"agent.model_free": True}, out and Path(tmp_path, out)
        )
