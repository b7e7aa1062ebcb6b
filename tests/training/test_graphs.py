"""Whole updates as CUDA graphs, on a simulation of them. test_cuda.py repeats the comparison on the hardware."""

import pytest
import torch
from helpers import learned
from simulated_graphs import simulated_graphs
from test_loop import fit
from tiny_runs import GRAPHED, tiny_run

import dreamloom
from dreamloom.config.schema import OptimizerConfig
from dreamloom.core.graphs import Graphed

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", GRAPHED)
def test_replayed_updates_and_steps_equal_called_ones(name, tmp_path, tiny, monkeypatch):
    recipe, overrides = tiny_run(name, tmp_path / "data", tiny, None)
    graphs, settings = GRAPHED[name]
    monkeypatch.setattr("dreamloom.agents.run.AgentRun.conclude", lambda *_: ({}, []))
    monkeypatch.setattr("dreamloom.images.run.ImageRun.conclude", lambda *_: ({}, []))

    def train(out):
        return dreamloom.train(recipe, overrides | settings, tmp_path / out, progress=False).path

    with simulated_graphs() as replays:
        replayed = train("replayed")
        assert len(replays) == graphs and min(replays) >= 1
        monkeypatch.setattr("dreamloom.core.graphs.WARMUP_CALLS", -1)
        called = train("called")
        assert len(replays) == graphs
    torch.testing.assert_close(learned(replayed), learned(called), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "gmuon"])
def test_the_rate_and_the_ema_follow_their_schedules_in_a_graph(optimizer, tmp_path):
    settings = {"batch_size": 4, "lr_halving_steps": 2, "optimizer": OptimizerConfig(optimizer, 0.1, weight_decay=0.5)}
    with simulated_graphs() as replays:
        graphed = fit(tmp_path, 9, cuda_graphs=True, whole=True, **settings)
    assert replays == [5]
    torch.testing.assert_close(graphed, fit(tmp_path, 9, whole=True, **settings), check_dtype=False)


def test_arguments_that_a_graph_cannot_take_reach_the_function():
    with simulated_graphs() as replays:
        scaled = Graphed(lambda x, factor=None: x * (factor or 2), CPU)
        assert [scaled(torch.full((2,), float(i))).tolist() for i in range(6)] == [[2 * i] * 2 for i in range(6)]
        assert scaled(torch.ones(3)).tolist() == [2] * 3 and scaled(torch.ones(2), 5).tolist() == [5] * 2
    assert replays == [2]


def test_the_simulation_has_a_graphs_limits():
    numbers = iter(range(9))
    with simulated_graphs():
        counting, waiting = Graphed(lambda x: x + next(numbers), CPU), Graphed(lambda x: x.item(), CPU)
        assert [counting(torch.zeros(())).item() for _ in range(6)] == [0, 1, 2, 3, 3, 3]
        with pytest.raises(AssertionError, match="cannot record"):
            [waiting(torch.zeros(())) for _ in range(4)]
