"""Training on a real CUDA device. These tests skip without one."""

import itertools
import subprocess
import sys
import warnings

import pytest
import torch
from helpers import Crash, assert_same_run, learned, without_models
from tiny_runs import GRAPHED, NAMES, tiny_run, too_many_waits, watch_steps

import dreamloom
from dreamloom.core.devices import tf32
from dreamloom.core.turns import take_turns
from dreamloom.training.learner import Learner
from dreamloom.training.loop import Loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")


@pytest.fixture
def train(tmp_path, tiny, language_model):
    def train(name, overrides=None, out="run"):
        recipe, settings = tiny_run(name, tmp_path / "data", tiny, language_model)
        settings |= {"training.device": "cuda", "training.precision": "fp32"} | (overrides or {})
        settings = without_models(settings) if settings.get("agent.model_free") else settings
        return dreamloom.train(recipe, settings, tmp_path / out, progress=False).path

    yield train
    torch.compiler.reset()


def assert_trained(run):
    state = learned(run)
    assert any(value for key, value in state.items() if key.endswith(".updates"))
    assert all(value.isfinite().all() for key, value in state.items() if ".optimizer." in key)
    assert (run / "eval" / "scores.json").is_file()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_trains_and_opens_on_a_cpu(train, name, precision):
    run = train(name, {"training.precision": precision})
    assert_trained(run)
    assert dreamloom.load(run, ["training.device=cpu"], trust_code=True).config.training.device == "cpu"


@pytest.mark.parametrize("option", ["compile", "cuda_graphs"])
@pytest.mark.parametrize("name", ["objects", "control", "video", "generate"])
def test_a_recipe_trains_compiled(train, name, option):
    """A CUDA graph is recorded at the fourth call."""
    updates = {"agent.world_model_updates": 4} if name != "generate" else {}
    updates |= {"agent.policy_updates": 4} if name in ("objects", "control") else {}
    assert_trained(train(name, {f"training.{option}": True, "training.precision": "bf16"} | updates))


@pytest.mark.parametrize("name", [name for name in GRAPHED if name != "generate"])
def test_graphed_and_eager_updates_agree(train, name, monkeypatch):
    """Both runs keep their rates on the device, and draw the same random numbers."""
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    replay, replays = torch.cuda.CUDAGraph.replay, set()
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.add(graph), replay(graph)))
    graphs, settings = GRAPHED[name]
    graphed = train(name, settings, "graphed")
    assert len(replays) == graphs
    monkeypatch.setattr("dreamloom.core.graphs.WARMUP_CALLS", -1)
    torch.testing.assert_close(learned(graphed), learned(train(name, settings, "eager")), atol=1e-3, rtol=1e-3)


def test_runs_that_share_the_card_equal_those_alone(train, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def job(seed, out):
        return lambda: train("dreamer", {"training.global_seed": seed, "training.compile": False}, out)

    with tf32(torch.device("cuda")):
        shared = take_turns([job(1, "first"), job(2, "second")], 2)
    torch.testing.assert_close(learned(shared[1]), learned(job(2, "alone")()), atol=1e-3, rtol=1e-3)


def test_a_model_free_agent_trains(train):
    assert_trained(train("pixels", {"agent.model_free": True}))


def test_the_seed_reaches_a_device_that_starts_late():
    script = """
import torch
from dreamloom.core.seeds import seeded
with seeded(7):
    with seeded(0):
        assert not torch.cuda.is_initialized()
    print(torch.cuda.initial_seed())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["7"]


def test_the_seed_decides_the_run_and_the_callers_generator_is_kept(train):
    before = torch.cuda.get_rng_state()
    one, same, other = (
        train("control", {"training.global_seed": seed}, out) for out, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert_same_run(one, same)
    with pytest.raises(AssertionError):
        assert_same_run(one, other)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_crash_resumes_to_the_same_run(train, monkeypatch):
    whole, update, calls = train("control", out="whole"), Loop.update, itertools.count(1)

    def dying(*arguments):
        if next(calls) in (2, 5):  # in the world model's stage, and then in the policy's
            raise Crash
        update(*arguments)

    monkeypatch.setattr(Loop, "update", dying)
    often = {"training.checkpoint_seconds": 1e-9}
    for _ in range(2):
        with pytest.raises(Crash):
            train("control", often)
    assert_same_run(whole, train("control", often))


def test_tf32_is_on_while_training_only(train, monkeypatch):
    """TF32 has 10 bits of mantissa, so it rounds 1 + 2⁻¹² to 1."""
    update, rounded = Learner.update, []

    def rounds():
        return bool((torch.full((256, 256), 1 + 2**-12, device="cuda") @ torch.eye(256, device="cuda") == 1).all())

    monkeypatch.setattr(Learner, "update", lambda self: (rounded.append(rounds()), update(self)))
    train("control")
    assert set(rounded) == {torch.cuda.get_device_capability() >= (8, 0)} and not rounds()


@pytest.mark.parametrize("name", [name for name in NAMES if name != "memory"])
def test_updates_and_steps_seldom_wait_for_the_device(train, name, monkeypatch):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        waits = watch_steps(monkeypatch, caught)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            train(name)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = {key: [f"{each.filename}:{each.lineno}" for each in found] for key, found in waits.items()}
    assert caught
    assert not (excess := too_many_waits(name, places)), str(excess)
