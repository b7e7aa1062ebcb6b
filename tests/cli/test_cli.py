import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import av
import pytest
import yaml
from helpers import cli, train_brief
from PIL import Image

ROOT = Path(__file__).parents[2]


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from dreamloom.cli.main import main
main()
"""


def test_mistakes_in_a_config_and_inspecting_data_need_no_torch(tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(9):
        Image.new("L", (16, 16), number).save(tmp_path / "frames" / f"{number}.png")
    (tmp_path / "own.yaml").write_text("recipe: atari\nenv: {steps: many}")
    for command, printed in {
        "train own.yaml": "env.steps must be a whole number",
        "eval run eval.episods=3": "Did you mean 'eval.episodes'?",
        "data inspect frames --json": '"format"',
    }.items():
        arguments = [sys.executable, "-c", WITHOUT_TORCH, *command.split()]
        result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert printed in result.stdout + result.stderr


def test_recipes_are_listed_and_printed():
    assert cli("recipes").stdout.startswith("atari ")
    assert yaml.safe_load(cli("recipes", "atari").stdout)["recipe"] == "atari"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["recipes", "atary"], "Did you mean 'atari'?"),
        (["train", "missing.yaml"], "does not exist"),
        (["eval", "nowhere"], "no such folder"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(tmp_path, arguments, message):
    result = cli(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert message in result.stderr and not any(tmp_path.iterdir())


def test_json_is_all_that_reaches_standard_output(tmp_path):
    run = train_brief(tmp_path, {"env.id": "toys:StandStill-v0"})
    scores = json.loads(cli("eval", tmp_path, "eval.episodes=3", "--json").stdout)
    assert (scores["episodes"], scores["env_steps"]) == (3, 60)
    assert {"return_mean", "return_std", "random_return_mean", "train_seconds"} < scores.keys()
    speed = json.loads(cli("bench", tmp_path, "--json").stdout)
    layers = [module for part in (run.world_model, run.policy.actor) for module in part.modules()]
    assert speed["flops_per_frame"] == sum(2 * layer.weight.numel() for layer in layers if hasattr(layer, "weight"))
    assert speed["matmul_share"] == pytest.approx(
        speed["imagined_frames_per_s"] * speed["flops_per_frame"] / speed["matmul_flops_per_s"]
    )


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_and_train_outside_the_checkout(tmp_path):
    source, work = tmp_path / "source", tmp_path / "work"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
    ):
        subprocess.run(["git", *arguments], cwd=source, check=True, capture_output=True)

    def pip(*arguments):
        options = ["--no-deps", "--no-build-isolation", "--no-index"]
        subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True, capture_output=True)

    pip("wheel", source, "--wheel-dir", tmp_path)
    pip("install", next(tmp_path.glob("*.whl")), "--target", tmp_path / "wheel")
    pip("install", f"git+{source.as_uri()}", "--target", tmp_path / "git", "--no-compile")
    work.mkdir()

    def installed(origin, *arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / origin)}
        return subprocess.run([sys.executable, *arguments], cwd=work, env=environment, capture_output=True, text=True)

    for origin in ("wheel", "git"):
        assert str(tmp_path / origin) in installed(origin, "-c", "import dreamloom; print(dreamloom.__file__)").stdout
        assert "atari" in installed(origin, tmp_path / origin / "bin" / "dreamloom", "recipes").stdout

    result = installed(
        "wheel",
        "-m",
        "dreamloom",
        "train",
        "atari",
        "env.id=Pong",
        "env.num_envs=2",
        "env.steps=120",
        "agent.warmup_steps=60",
        "training.batch_size=16",
        "eval.max_episode_steps=10",
        "eval.episodes=1",
        "eval.heldout_steps=31",
        "eval.windows=2",
        "--smoke",
    )
    assert result.returncode == 0, result.stderr
    assert "Real score" in result.stdout and "random play" in result.stdout and "round 0" in result.stderr
    (run,) = (work / "runs").iterdir()
    assert len(Image.open(run / "media" / "learning_curve.png").getcolors(1 << 24)) > 10
    with av.open(run / "media" / "prediction.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
    assert len(frames) >= 30 and (frames[0] != frames[20]).any()
