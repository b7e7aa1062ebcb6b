"""The command `sweep`."""

import json

import pytest
from helpers import cli, final_scores

import dreamloom

TINY = "control env.id=toys:Slider-v0 env.steps=48 agent.warmup_steps=32 eval.kind=dynamic eval.heldout_steps=8 --smoke"


def sweep(out, *arguments):
    return cli("sweep", *TINY.split(), *arguments, "--out", out)


@pytest.mark.slow
def test_a_sweep_ranks_its_points_and_trains_nothing_twice(tmp_path, monkeypatch):
    def run_jobs(commands, jobs, threads=1, record=None):  # In this process, which has imported torch already.
        for entry, command in commands.items():
            cli(*command[3:], check=True)
            record(entry)
            trained.append(entry)

    trained, varied = [], ["--vary", "env.kwargs.pay=100,1", "--vary", "training.optimizer.betas=[0.9, 0.95]"]
    monkeypatch.setattr("dreamloom.cli.benchmarks.suite.run_jobs", run_jobs)
    table = sweep(tmp_path, *varied).stdout
    best, worst = json.loads((tmp_path / "results.json").read_text())["points"]
    assert (best["values"]["env.kwargs.pay"], len(trained)) == ("1", 4) and best["mean"] > worst["mean"]
    run = dreamloom.load(tmp_path / worst["folder"] / "seed-2")
    assert (run.config.env.kwargs, run.config.training.global_seed) == ({"pay": 100}, 2)
    assert worst["by_seed"]["2"] == final_scores(run)["return_mean"] and "| 1 | [0.9, 0.95] | −" in table
    assert "| 48.0 |" in sweep(tmp_path, *varied, "--metric", "env_steps").stdout
    assert "Did you mean 'return_std'" in sweep(tmp_path, *varied, "--metric", "return_sd").stderr
    assert "cannot change agent.gamma" in sweep(tmp_path, *varied, "agent.gamma=0.5").stderr
    assert len(trained) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vary agent.gamma", "takes KEY=A,B"),
        ("--vary agent.gamma=0.9,,1", "takes KEY=A,B"),
        ("--vary agent.gama=0.9,1", "gamma"),
        ("--vary agent.gamma=0.9,2", "agent.gamma must be"),
        ("--vary env.steps=50,60", "set twice"),
        ("--vary training.global_seed=1,2", "--seeds sets"),
        ("env.hardware=true --jobs 2", "Drop --jobs"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, arguments, message):
    assert message in sweep(tmp_path / "out", *arguments.split()).stderr
    assert not (tmp_path / "out").exists()
