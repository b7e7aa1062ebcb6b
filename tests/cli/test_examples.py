"""Runs the manual's examples, each page in order and in a folder of its own, on tiny data and models.

A new example runs unless `NOT_RUN` matches it. It may use the files that `files` writes.
"""

import argparse
import importlib
import re
import runpy
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from clips import bar, write_lerobot, write_parquet, write_trajectory, write_video
from helpers import cli
from pictures import png, square, write, write_encoder, write_squares, write_text_encoder
from raev2_files import write_release
from released import commands
from talking import SIZES, write_lines, write_model
from test_diamond_released import released_weights

import dreamloom
from dreamloom.config.layers import merge, parse_overrides, section_of
from dreamloom.config.resolve import read_request, resolve

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
COMMANDS = dict(commands())

# The arguments of the commands and benchmark scripts among these are still checked.
NOT_RUN = {
    "another program": r"^(make|pip|pytest|ssh|hf) ",
    "several processes": r"^(torchrun|accelerate) |^dreamloom ((atari|control)100k|sweep) ",
    "a GPU": r"-gpu |gpu\.sh|=cuda|train (diamond|dreamer) ",
    "the Hub": r"hf://",
    "hours, or a large simulator": r"^python benchmarks/|=dm_control/",
    "Inception's weights": r"inception_weights",
}
SAVED_AS = {
    "class Puck": "my_package",
    "class Linear": "mine",
    "class Clone": "mine",
    "def score": "code_scorer",
    "class Countdown": "my_module",
}
# What a page takes from other pages, and the commands that its prose describes.
BEFORE = {
    "benchmarks.md": ["train control --out runs/demo"],
    "play.md": [
        "train atari --out runs/demo",
        "train control --out runs/b",
        # In place of saving a demonstration on the page:
        "data record ALE/Boxing-v5 env.steps=40 env.atari_protocol=true env.action_repeat=4 training.image_size=64 "
        "--out runs/demo/demonstrations",
        "train control env.id=toys:Dot-v0 --out runs/robot",
        "export runs/robot --out robot",
    ],
}
AFTER = {"memory.md": ["train memory task.target=my_module.Countdown"]}

VIEW = np.zeros((16, 28, 3), np.uint8)
GIVEN = {
    "dreamloom": dreamloom,
    "partial": partial,
    "DataLoader": torch.utils.data.DataLoader,
    "samples": [{"images": {(0, camera): torch.zeros(3, 4, 4)}} for camera in ("wrist", "top")],
    "observation": {"observation.images.top": np.zeros((19, 28, 3), np.uint8), "state": np.zeros(1, np.float32)},
    "goal": VIEW,
    "view": VIEW,
}

PLAY = "eval.episodes=1 eval.max_episode_steps=3"
PREDICT = "eval.horizon=2 eval.windows=2"
AGENT = f"agent.world_model_updates=1 training.batch_size=4 {PREDICT}"
POLICY = f"{AGENT} {PLAY} agent.policy_updates=1 agent.horizon=2"
ONLINE = "env.num_envs=1 env.steps=48 agent.warmup_steps=32 agent.round_steps=16 eval.heldout_steps=8"
VIDEO = f"{AGENT} eval.long_horizon=4"
ADAMW = "training.optimizer.type=adamw"  # Muon's step is most of the time of so small a batch.
IMAGES = f"{ADAMW} training.virtual_epoch_steps=1 training.batch_size=2 eval.num_samples=4"
TINY = {
    "atari": f"{POLICY} {ADAMW} agent.pool_size=8 agent.refit_rounds=[] training.image_size=64",
    "control": POLICY,
    "control-imagination": POLICY,
    "diamond-small": AGENT,
    "dreamer-small": f"{PLAY} {PREDICT}",
    "video": VIDEO,
    "clone": f"{VIDEO} agent.policy_updates=1",
    "navigation": f"{VIDEO} agent.autoencoder_updates=1 eval.goals=1",
    "rae": IMAGES,
    "generate": IMAGES,
    "memory": "reasoner.max_new_tokens=2 task.max_turns=2 memory.grpo_updates=1",
}
FURTHER_ARGUMENTS = {
    "^play ": "--port 0",
    "^score ": "--episodes 2",
    "^export runs/(?!.*--text)": "--no-onnx",  # Converting takes many seconds, and has tests of its own.
    "--label 207": "--label 7",  # The stand-in has ten classes.
    "^eval Boxing.pt": f"{PLAY} eval.noop_episodes=1 eval.heldout_steps=4 eval.horizon=1 eval.windows=1",
    "^data label (?!.*--goal)": "training.epochs=1 agent.world_model_updates=1",
    "^data record Pendulum": "env.kwargs.max_episode_steps=20",
    "^data record my_package": "env.steps=200",
    "^train generate": "stage_2.params.hidden_size=[32,32]",
    "distill.steps": "distill.trajectories=2",
}


def train_tiny(recipe, overrides=None, out=None, train=dreamloom.train, **options):
    """As `dreamloom.train`, at sizes below those of `--smoke`."""
    asked = merge(read_request(recipe), parse_overrides(overrides))
    sizes = TINY[asked["recipe"]].split()
    if asked["recipe"].startswith(("atari", "control")) and "dataset" not in asked:
        sizes += ONLINE.split()
    elif section_of(asked, "dataset").keys() == {"demonstrations"}:
        sizes += ["env.steps=16", "agent.round_steps=16"]
    if section_of(asked, "eval").get("eval_interval"):
        sizes.append("eval.eval_interval=16")
    return train(recipe, merge(parse_overrides(overrides), parse_overrides(sizes)), out, **options | {"smoke": True})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the reader is taken to have. A folder with the name of a model on the Hub stands in for that model."""
    folder = tmp_path_factory.mktemp("reader")
    encoder = write_encoder(folder / "facebook/dinov2-small")
    write_text_encoder(folder / "sentence-transformers/all-MiniLM-L6-v2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SIZES, "max_position_embeddings", 2048)  # Its tokens are single characters.
        for size in ("135M", "1.7B"):
            write_model(folder / f"HuggingFaceTB/SmolLM2-{size}-Instruct")

    (write_squares(folder / "photos", each=4) / "red").rename(folder / "photos/cat")
    for number, name in enumerate(("web/a.png", "web/extra/b.png", "goal.png", "desk.jpg")):
        write(folder / name, png(square("red", 100 + number)))
    write_parquet(folder / "scans.parquet", {"page": [png(square("blue", 100 + number)) for number in range(4)]})

    for number in range(3):
        frames = [bar(place, (16, 32)) for place in np.linspace(number / 10, 1, 12)]
        write_video(folder / f"my_videos/{number}.mp4", frames)
        write_trajectory(folder / f"walks/{number}", np.linspace([number, 0, 0], [9, 1, 1], 12), frames)
    for episodes, name in enumerate(("my_lerobot", "my_robot", "droid", "DROID"), 2):
        if not (folder / name).exists():  # The file system may ignore letter case.
            write_lerobot(folder / name, episodes, length=12)

    for name in ("problems", "questions"):
        write_lines(folder / f"{name}.jsonl", [{"question": f"{n} and 1?", "answer": n + 1} for n in range(30)])
    tests = {"tests": ["assert add(1, 2) == 3"], "code": "add = int.__add__"}
    write_lines(folder / "code.jsonl", [{"question": f"Write add, {n}."} | tests for n in range(30)])
    write(folder / "notes/sums.txt", b"1 and 1 is 2.\n\n2 and 1 is 3.")
    write(folder / "my_module.py", b"def my_policy(observation):\n    return [0.0, 0.0]\n\n\n")

    np.savez(folder / "now.npz", observation=np.zeros((16, 16, 3), np.uint8))
    torch.save(released_weights(), folder / "Boxing.pt")
    sampling = write_release(folder, encoder)
    (folder / "sampling.yaml").write_text(yaml.safe_dump(sampling))
    (folder / "training.yaml").write_text(yaml.safe_dump(sampling | {"dataset": {"data_dir": "photos"}}))
    return folder


def write_vae():
    diffusers = pytest.importorskip("diffusers", reason="It needs the extra 'vae'")
    diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).save_pretrained("vae")
    stage_1 = {"target": "stage1.VAE", "params": {"vae_type": "vae", "resolution": 16}}
    Path("sdvae.yaml").write_text(yaml.safe_dump({"stage_1": stage_1}))


@pytest.fixture
def reader(files, tmp_path, monkeypatch):
    """Work in a copy of the files, offline, with tiny training and a server that stops once it is ready."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "reader"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("uvicorn.Server.run", lambda server, sockets: None)
    monkeypatch.setattr(dreamloom, "train", train_tiny)
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    yield
    gym.registry.pop("Puck-v0", None)
    for name in SAVED_AS.values():
        sys.modules.pop(name, None)


def examples(page):
    """Yield each Python or YAML block and each line of a shell block, after its language."""
    text = PAGES[page].read_text(encoding="utf-8")
    for language, block in re.findall(r"^```(sh|python|yaml)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language != "sh":
            yield language, block
            continue
        for line in filter(None, block.replace("\\\n", " ").splitlines()):
            yield language, re.sub(r"^OMP_NUM_THREADS=1 | +#.*", "", line)


def is_run(line):
    return not re.search("|".join(NOT_RUN.values()), line)


def module_of(code):
    return next((name for start, name in SAVED_AS.items() if start in code), None)


def run_command(line):
    line = " ".join([line, *(further for pattern, further in FURTHER_ARGUMENTS.items() if re.search(pattern, line))])
    words = [each for word in shlex.split(line) for each in (sorted(Path().glob(word)) if "*" in word else [word])]
    result = cli(*words)
    assert not result.returncode, f"dreamloom {line}\n{result.stderr}"
    assert "--out" not in words or Path(words[words.index("--out") + 1]).exists()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(is_run(code) for _, code in examples(page))])
def test_a_pages_examples_run(page, reader):
    for _, code in examples(page):
        if name := module_of(code):
            with Path(f"{name}.py").open("a", encoding="utf-8") as file:
                file.write(code)
    importlib.invalidate_caches()
    for line in BEFORE.get(page, ()):
        run_command(line)
    names = dict(GIVEN)
    for language, code in examples(page):
        if language == "yaml":
            Path("example.yaml").write_text(code, encoding="utf-8")
            run_command("train example.yaml")
        elif language == "python" and not module_of(code):
            exec(compile(code, page, "exec"), names)
        elif language == "sh" and is_run(code):
            assert code.startswith("dreamloom "), f"Add the reason why this cannot run to NOT_RUN: {code}"
            if "sdvae.yaml" in code:  # Written last, since it skips the test without its extra.
                write_vae()
            run_command(code.removeprefix("dreamloom "))
    for line in AFTER.get(page, ()):
        run_command(line)


LEFT_OUT = [code for page in PAGES for language, code in examples(page) if language == "sh" and not is_run(code)]


def test_the_commands_that_are_not_run_would_be_taken():
    for line in LEFT_OUT:
        if command := re.match(r"(?:.* -m )?dreamloom ([^\[]*)$", line):
            words = shlex.split(command[1])
            name = next(name for name in COMMANDS if tuple(words[: len(name)]) == name)
            asked = COMMANDS[name].make_context("dreamloom", words[len(name) :]).params
            if "recipe" in asked:
                resolve({"recipe": asked["recipe"]}, parse_overrides(asked["overrides"]))
    assert [why for why, pattern in NOT_RUN.items() if not any(re.search(pattern, line) for line in LEFT_OUT)] == []


class Parsed(Exception):
    """Stops a script once it has taken its arguments."""


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_a_benchmark_script_imports_and_takes_the_manuals_arguments(script, monkeypatch):
    def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
        raise Parsed(parse(parser))

    monkeypatch.syspath_prepend(script.parent)
    try:
        main = runpy.run_path(str(script)).get("main")
    except ModuleNotFoundError as error:
        assert not error.name.startswith("dreamloom"), error
        pytest.skip(f"It needs {error.name}")
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for line in LEFT_OUT:
        if main and line.startswith(f"python benchmarks/{script.name}"):
            monkeypatch.setattr(sys, "argv", shlex.split(line)[1:])
            with pytest.raises(Parsed):
                main()
