"""The training loop, which runs objectives and depends on no model."""

import atexit
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs, PartialState
from accelerate.state import AcceleratorState
from torch import nn

from dreamloom.config.schema import TrainingConfig, UpdateConfig
from dreamloom.core.devices import Distributed, choose_device, choose_precision, keep_freed_memory
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import derive_seed, random_state, set_random_state, set_seed
from dreamloom.core.turns import is_stopping
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.learner import Learner, Objective, Part
from dreamloom.training.logs import MetricsLog


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving."""


class Stopped(Exception):
    """The user's callback ended training, and a checkpoint was saved."""


def is_due(count: int, interval: int | None) -> bool:
    """Whether `count` is a multiple of `interval`. An interval of 0 or None means never."""
    return bool(interval and count % interval == 0)


def stop_signals() -> list[signal.Signals]:
    """Return Ctrl-C, SIGTERM and, on Windows, Ctrl-Break: a SIGTERM there kills a process without running a handler."""
    return [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


class Loop:
    """Runs learners, logs their metrics, and checkpoints them with every other tracked object."""

    def __init__(self, config: TrainingConfig, log: MetricsLog, checkpoints: Checkpoints) -> None:
        self.config = config
        self.dist, self.accelerator = init_distributed(config), _make_accelerator(config)
        self.device = self.accelerator.device
        keep_freed_memory()
        self._reseed_ranks()
        self.log = log
        self.checkpoints = checkpoints
        self._metadata: Callable[[], dict[str, Any]] = dict
        self._on_tick: Callable[[], None] = lambda: None
        self._tracked: dict[str, Stateful] = {"log": self.log}
        self._start_time = self._last_save = time.monotonic()
        self._stop = False

    @property
    def seconds(self) -> float:
        """The training time, summed over all resumes."""
        return time.monotonic() - self._start_time

    def add(
        self, objective: Objective, config: UpdateConfig, average: nn.Module | None = None, others: Sequence[Part] = ()
    ) -> Learner:
        """Return a tracked learner. `average` is the copy of the module that holds its EMA, by default a new one.

        The objective's loss also trains the `others`.
        """
        learner = Learner(objective, config, self.accelerator, self.dist, self.config, average, others)
        for part in learner.parts:
            self.track(part.name, part)
        return learner

    def track(self, name: str, part: Stateful) -> None:
        self._tracked[name] = part

    def fit(self, learner: Learner, more: Callable[[], bool], after: Callable[[], None] = lambda: None) -> None:
        """Update while `more()` is true. Calls `after()` after each update, before any checkpoint is saved."""
        while more():
            self.update(learner, more)
            after()
            self.tick()

    def update(self, learner: Learner, more: Callable[[], bool]) -> None:
        """Run one update. Logs the metrics every `log_interval` updates and after the last."""
        learner.update()
        if is_due(learner.updates, self.config.log_interval) or not more():
            self.log.write(learner.objective.name, learner.updates, learner.take_metrics() | {"seconds": self.seconds})

    def end_stage(self, name: str, step: int) -> None:
        """Log the time at which a stage ended. Its duration is the difference from the previous such entry."""
        self.log.write(f"stage/{name}", step, {"seconds": self.seconds})

    def tick(self) -> None:
        """Save if a checkpoint is due, and stop if a signal came. Call it wherever the tracked state is consistent."""
        self._on_tick()
        due = time.monotonic() - self._last_save >= self.config.checkpoint_seconds
        flags = [self._stop or is_stopping(), self.log.stop, due]
        if self.dist.size > 1:  # Clocks, signals and callbacks differ between ranks.
            flags = self.dist.total(torch.tensor(flags).float()).bool().tolist()
        if any(flags):
            self.save()
        if flags[0] or flags[1]:
            raise Interrupted if flags[0] else Stopped

    def save(self, keep_as: str | None = None) -> None:
        self._write(lambda state: self.checkpoints.save(state, keep_as, self.config.keep_checkpoints))
        self._last_save = time.monotonic()  # From the end, or a slow disk would leave no time to train.

    def keep_best(self, metric: str, value: float, sign: int) -> None:
        """Save the best checkpoint if rank 0's sign × value is the highest so far. Call it where `tick` may be."""
        best = self.checkpoints.best.get(metric, -sign * math.inf) if self.dist.is_main else 0
        if self.dist.gather(sign * value > sign * best)[0]:
            self._write(lambda state: self.checkpoints.save_best(state, {metric: value}))

    def _write(self, write: Callable[[dict[str, Any]], None]) -> None:
        state = self._metadata() | {name: part.state_dict() for name, part in self._tracked.items()}
        if self.dist.is_main:
            write(state | {"seconds": self.seconds, "random": random_state()})
        self.dist.wait()

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self._tracked.items():
            part.load_state_dict(state[name])
        # Last, since restoring an environment may draw random numbers.
        set_random_state(state["random"])
        self._reseed_ranks()
        self.dist.wait()
        self._last_save = time.monotonic()
        self._start_time = self._last_save - state["seconds"]

    def _reseed_ranks(self) -> None:
        """Reseed every rank but 0. All ranks start from one random state, and would sample the same batches."""
        if not self.dist.is_main:
            set_seed(derive_seed(int(torch.randint(2**31, ())), self.dist.rank))

    @contextmanager
    def running(
        self, metadata: Callable[[], dict[str, Any]], on_tick: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Train within this block. Each checkpoint also stores `metadata()`.

        Each of `stop_signals` saves and stops at the next tick. A second signal stops at once.
        """
        self._metadata, self._on_tick = metadata, on_tick

        def request_stop(*_: object) -> None:
            if self._stop:
                raise KeyboardInterrupt
            self._stop = True

        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = stop_signals() if on_main_thread else []
        before = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self._stop or self.dist.size > 1:
            self.tick()


def init_distributed(config: TrainingConfig) -> Distributed:
    """Join the process group. Under `torchrun` or `accelerate launch` this blocks until every rank has joined."""
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    accelerator = _make_accelerator(config)
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
        raise UserError("Launch without accelerate's own FSDP or DeepSpeed. training.fsdp=true shards the models.")
    if accelerator.num_processes > 1 and not joined:
        atexit.register(PartialState().destroy_process_group)
    return Distributed(accelerator.process_index, accelerator.num_processes, str(accelerator.device))


def _make_accelerator(config: TrainingConfig) -> Accelerator:
    device = choose_device(config.device)
    precision = {"fp32": "no", "bf16": "bf16"}[choose_precision(config.precision, device)]
    # accelerate keeps these choices for the life of the process, and a notebook may train twice with different ones.
    state = AcceleratorState._shared_state
    if state and (state.get("_mixed_precision"), AcceleratorState().device.type) != (precision, device.type):
        AcceleratorState._reset_state(reset_partial_state=True)
    # Other ranks block while rank 0 imports, encodes or evaluates, which can exceed torch's default timeout.
    timeout = InitProcessGroupKwargs(timeout=timedelta(days=1))
    return Accelerator(
        cpu=device.type == "cpu", mixed_precision=precision, gradient_accumulation_steps=1, kwargs_handlers=[timeout]
    )
