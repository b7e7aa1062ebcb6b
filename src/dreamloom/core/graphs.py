"""CUDA graphs: a function's kernels are recorded once, and then launched together at each call."""

from collections.abc import Callable
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from dreamloom.core.errors import UserError, one_line
from dreamloom.core.memory import is_out_of_memory

T = TypeVar("T")

WARMUP_CALLS = 3  # They compile, choose kernels and create the optimiser's state, none of which can be recorded.


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def uses_graph(setting: bool | Literal["auto"], device: torch.device, capturable: bool) -> bool:
    """Resolve `training.cuda_graphs` for one function. With "auto", only one that is declared `capturable` gets one."""
    return has_graphs(device) and (capturable if setting == "auto" else setting)


class Graphed(Generic[T]):
    """Calls `function`, and replays it as one CUDA graph once its arguments have kept their shapes for a few calls.

    A replay runs none of its Python. So whatever changes between calls must be an argument, or a tensor on the device
    that changes in place, and the function must never wait for the device. Each replay overwrites the last result.
    Arguments of other shapes, or with values on the host, are passed to the function itself.
    """

    def __init__(self, function: Callable[..., T], device: torch.device) -> None:
        self._function, self._device, self._stream = function, device, SideStream(device)
        self._signature: list[Any] = []
        self._repeats = 0
        self._inputs: list[Tensor] = []
        self._replay: Callable[[], T] | None = None

    def __call__(self, *arguments: Any) -> T:
        leaves = tree_leaves(arguments)
        tensors = [each for each in leaves if isinstance(each, Tensor) and each.device.type == self._device.type]
        signature = [(each.shape, each.dtype) for each in tensors]
        recordable = len(tensors) == sum(each is not None for each in leaves)
        if self._replay is None:
            self._repeats = self._repeats + 1 if recordable and signature == self._signature else 0
            self._signature = signature
            if self._repeats == WARMUP_CALLS:
                copies = tree_map_only(Tensor, Tensor.clone, arguments)
                self._inputs = [each for each in tree_leaves(copies) if each is not None]
                self._replay = self._stream.record(lambda: self._function(*copies))
        if self._replay is None or not recordable or signature != self._signature:
            return self._stream.run(lambda: self._function(*arguments))
        for own, given in zip(self._inputs, tensors, strict=True):
            own.copy_(given)
        return self._replay()


class SideStream:
    """The CUDA stream on which a function is recorded. Its warm-up runs there too, as libraries keep state for each."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def run(self, function: Callable[[], T]) -> T:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            result = function()
        main.wait_stream(self._stream)
        return result

    def record(self, function: Callable[[], T]) -> Callable[[], T]:
        """Record the function's kernels without running them. The result runs them on the current stream."""
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads, such as those that load data or watch the process group, may still call CUDA.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                result = function()
        except RuntimeError as error:
            if is_out_of_memory(error) or (error.__context__ and is_out_of_memory(error.__context__)):
                raise
            raise UserError(
                f"Recording a CUDA graph failed: {one_line(error.__context__ or error)}. What was saved is kept. "
                "Resume with training.cuda_graphs=false."
            ) from error

        def replay() -> T:
            graph.replay()
            return result

        return replay
