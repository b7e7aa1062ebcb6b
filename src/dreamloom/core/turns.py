"""Several runs in one process, which take turns on the host while their work on a GPU overlaps."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch

from dreamloom.core.seeds import host_random_state, set_host_random_state

T = TypeVar("T")

_thread = threading.local()


class _Turns:
    """A queue of threads, of which only the first runs. Each keeps its own state of the global generators."""

    def __init__(self) -> None:
        self.queue: deque[threading.Semaphore] = deque()
        self.stopping = False

    def pass_on(self) -> None:
        own, host = self.queue[0], host_random_state()
        device = [each.graphsafe_get_state() for each in torch.cuda.default_generators]
        self.queue.rotate(-1)
        self.queue[0].release()
        own.acquire()
        set_host_random_state(host)
        for generator, state in zip(torch.cuda.default_generators, device, strict=True):
            generator.graphsafe_set_state(state)

    @contextmanager
    def joined(self, own: threading.Semaphore) -> Iterator[None]:
        own.acquire()
        _thread.turns = self
        try:
            with ExitStack() as stack:
                if torch.cuda.is_initialized():
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream()))
                    # A graph reads its seed from the state that it was recorded with, so no two runs may share one.
                    for generator in torch.cuda.default_generators:
                        generator.graphsafe_set_state(generator.clone_state())
                yield
        finally:
            self.queue.popleft()
            if self.queue:
                self.queue[0].release()


def pass_turn() -> None:
    """Let the other jobs of `take_turns` run. Outside such a job it does nothing.

    Call it before waiting for the device, and never while holding a lock that another job may need.
    """
    if (turns := getattr(_thread, "turns", None)) and len(turns.queue) > 1:
        turns.pass_on()


def is_stopping() -> bool:
    """Whether this is a job of `take_turns`, which was interrupted."""
    return bool((turns := getattr(_thread, "turns", None)) and turns.stopping)


def take_turns(jobs: Sequence[Callable[[], T]], count: int) -> list[T]:
    """Run the jobs, `count` at a time, each with a CUDA stream of its own. Each computes what it would alone.

    After Ctrl-C or an error, the running jobs save and stop, no others begin, and the first error is raised.
    """
    turns, waiting = _Turns(), deque(enumerate(jobs))
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def work(own: threading.Semaphore, done: threading.Event) -> None:
        with turns.joined(own):
            while waiting and not turns.stopping:
                index, job = waiting.popleft()
                try:
                    results[index] = job()
                except BaseException as error:
                    errors.append(error)
                    turns.stopping = True
        done.set()

    if torch.cuda.is_available():
        torch.cuda.init()
    workers = [(threading.Semaphore(0), threading.Event()) for _ in range(count)]
    turns.queue.extend(own for own, _ in workers)
    for worker in workers:
        threading.Thread(target=work, args=worker, daemon=True).start()
    workers[0][0].release()
    try:
        for _, done in workers:
            done.wait()
    finally:
        turns.stopping = True
        for _, done in workers:
            done.wait()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(jobs))]
