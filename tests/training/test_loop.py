import json
import math
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dreamloom import NonFiniteError, UserError
from dreamloom.config.schema import OptimizerConfig, SchedulerConfig, TrainingConfig
from dreamloom.core.devices import choose_precision
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.learner import Objective
from dreamloom.training.logs import MetricsLog
from dreamloom.training.loop import Interrupted, Loop
from dreamloom.training.optim import Ema, make_schedule

DATA = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))


def line():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1)


def error(model, batch):
    return (model(batch[:, :3]) - batch[:, 3:]).square().mean()


def fit(path, updates=4, loss=error, whole=False, **settings):
    """Regression on DATA, taken in order. Returns the model, or with `whole` the learner's state."""
    config, model, rows = TrainingConfig(device="cpu", **settings), line(), iter(DATA)
    loop = Loop(config, MetricsLog(path), Checkpoints(path / "checkpoints"))

    def batch(size):
        return torch.stack([next(rows) for _ in range(size)])

    learner = loop.add(Objective("line", model, batch, lambda batch: (loss(model, batch), {})), config)
    loop.fit(learner, lambda: learner.updates < updates)
    return learner.state_dict() if whole else model


def test_updates_equal_plain_adamw_with_clipping(tmp_path):
    settings = OptimizerConfig(lr=0.1, weight_decay=0.2, eps=0.01)
    model, reference = fit(tmp_path, batch_size=8, clip_grad=0.3, optimizer=settings), line()
    optimizer = torch.optim.AdamW(reference.parameters(), 0.1, (0.9, 0.95), 0.01, 0.2)
    for batch in DATA[:32].split(8):
        optimizer.zero_grad()
        error(reference, batch).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_save_that_outlasts_the_interval_still_leaves_the_interval_for_training(tmp_path, monkeypatch):
    clock, saved_at = [0], []

    def slow_save(self, state, *_):
        saved_at.append(state["line"]["updates"])
        clock[0] += 100

    def timed_error(model, batch):
        clock[0] += 1
        return error(model, batch)

    monkeypatch.setattr("dreamloom.training.loop.time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Checkpoints, "save", slow_save)
    fit(tmp_path, 10, timed_error, batch_size=2, checkpoint_seconds=3)
    assert saved_at == [3, 6, 9]


def test_accumulation_equals_one_large_batch(tmp_path):
    settings = {"global_batch_size": 16, "optimizer": OptimizerConfig(lr=0.1, eps=1.0)}
    whole, parts = (fit(tmp_path, grad_accum_steps=steps, **settings) for steps in (1, 4))
    torch.testing.assert_close(whole.state_dict(), parts.state_dict())


@pytest.mark.slow
def test_a_compiled_loss_learns_the_same(tmp_path, monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=lambda gm, _: graphs.append(gm) or gm))
    torch.testing.assert_close(*(fit(tmp_path, batch_size=8, compile=on).state_dict() for on in (False, True)))
    assert len(graphs) == 1


def test_precision_is_float32_on_a_cpu_unless_asked_for(tmp_path):
    seen = []

    def loss(model, batch):
        seen.append(model(batch[:, :3]).dtype)
        return error(model, batch)

    for precision in ("auto", "bf16", "fp32"):
        fit(tmp_path, updates=1, loss=loss, precision=precision)
    assert seen == [torch.float32, torch.bfloat16, torch.float32]
    assert choose_precision("auto", torch.device("mps")) == "fp32"


def test_both_logs_hold_the_mean_of_each_interval(tmp_path):
    values = iter([1.0, 3.0, 8.0])
    fit(tmp_path, 3, lambda model, batch: 0 * error(model, batch) + next(values), batch_size=2, log_interval=2)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("line/loss")
    assert [(row["step"], row["loss"]) for row in lines] == [(e.step, e.value) for e in events] == [(2, 2), (3, 8)]


def test_a_gradient_that_is_not_finite_is_named(tmp_path):
    with pytest.raises(NonFiniteError, match=r"line.*grad_norm.*update 1"):
        fit(tmp_path, loss=lambda model, batch: (0 * error(model, batch)).sqrt())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"type": "linear"}, {0: 0.5, 1: 1, 2: 1, 3: 0.8, 6: 0.2, 99: 0.2}),
        ({"type": "cosine"}, {2: 1, 3: 0.2 + 0.4 * (1 + math.sqrt(0.5)), 4: 0.6, 6: 0.2}),
        ({"type": "linear", "warmup_from_zero": False}, {0: 1}),
        ({"type": "linear", "warmup_steps": 4, "decay_end_steps": 12}, {0: 0.25, 8: 0.6}),
    ],
)
def test_schedules_by_hand(settings, expected):
    scheduler = SchedulerConfig(warmup_epochs=1, decay_end_epoch=3, base_lr=1, final_lr=0.2, **settings)
    for config, epoch in (({}, 2), ({"virtual_epoch_steps": 6, "grad_accum_steps": 3}, 1000)):
        rate = make_schedule(TrainingConfig(scheduler=scheduler, **config), epoch)
        assert {update: rate(update) for update in expected} == pytest.approx(expected)


def test_the_ema_by_hand():
    model = line()
    ema = Ema(model, decay=0.75)
    for updates, weight, expected in ((0, 4.0, 4.0), (1, 14.0, 13.0), (1000, 17.0, 14.0)):
        torch.nn.init.constant_(model.bias, weight)
        ema.update(updates)
        assert ema.module.bias.item() == pytest.approx(expected)
    constant = Ema(model, decay=0.75, warmup=False)
    torch.nn.init.constant_(model.bias, 21.0)
    constant.update(0)
    assert constant.module.bias.item() == pytest.approx(18.0)


def test_a_child_can_have_its_own_ema_decay():
    model = torch.nn.ModuleDict({"slow": line(), "slower": line()})
    model.ema_decays = {"slower": 0.9}
    ema, start = Ema(model, decay=0.5, warmup=False), model.slow.bias.item()
    for child in model.values():
        torch.nn.init.constant_(child.bias, start + 10)
    ema.update(0)
    assert [child.bias.item() - start for child in ema.module.values()] == pytest.approx([5, 1])


class TestCheckpoints:
    def test_nested_state_returns_and_old_files_go(self, tmp_path):
        checkpoints = Checkpoints(tmp_path)
        for step in range(4):
            checkpoints.save({"step": step, "deep": [{"t": torch.eye(2).bfloat16(), "a": np.arange(3)}, None, "text"]})
        state = checkpoints.newest()
        assert [path.name for path in sorted(tmp_path.glob("[!.]*"))] == ["000002.safetensors", "000003.safetensors"]
        assert state["step"] == 3 and state["deep"][1:] == [None, "text"]
        assert torch.equal(state["deep"][0]["t"], torch.eye(2).bfloat16()) and state["deep"][0]["a"].tolist() == [
            0,
            1,
            2,
        ]

    @pytest.mark.parametrize("damage", ["emptied", "cut", "altered"])
    def test_a_damaged_file_is_passed_over_and_pushes_no_whole_one_out(self, tmp_path, damage):
        checkpoints = Checkpoints(tmp_path)
        for step in range(2):
            checkpoints.save({"step": step, "weights": torch.ones(100)})
        path = checkpoints.paths()[-1]
        whole = path.read_bytes()
        path.write_bytes({"emptied": b"", "cut": whole[:-10], "altered": whole[:-1] + b"\x01"}[damage])
        assert checkpoints.newest()["step"] == 0
        checkpoints.save({"step": 2})
        assert [path.stem for path in checkpoints.paths()] == ["000000", "000002"]

    def test_having_only_damaged_files_is_an_error(self, tmp_path):
        Checkpoints(tmp_path).save({"weights": torch.ones(100)})
        os.truncate(tmp_path / "000000.safetensors", 50)
        with pytest.raises(UserError, match="Every checkpoint"):
            Checkpoints(tmp_path).newest()

    def test_a_newer_format_is_named(self, tmp_path):
        safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "000000.safetensors", {"format_version": "3"})
        with pytest.raises(UserError, match=r"format version 3.*Upgrade"):
            Checkpoints(tmp_path).newest()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGBREAK"])
def test_a_signal_saves_and_stops(tmp_path, monkeypatch, name):
    if not hasattr(signal, "SIGBREAK"):  # It exists on Windows only. Unhandled, its stand-in is ignored.
        monkeypatch.setattr(signal, "SIGBREAK", signal.SIGURG, raising=False)
    number, checkpoints = getattr(signal, name), Checkpoints(tmp_path / "checkpoints")
    handler, loop = signal.getsignal(number), Loop(TrainingConfig(device="cpu"), MetricsLog(tmp_path), checkpoints)
    with pytest.raises(Interrupted), loop.running(dict):
        signal.raise_signal(number)
    assert len(checkpoints.paths()) == 1 and signal.getsignal(number) == handler
