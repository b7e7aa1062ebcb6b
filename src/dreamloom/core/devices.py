"""Where tensors live: the device and its precision, the ranks of a distributed run, and shards across them."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from dreamloom.core.errors import UserError
from dreamloom.core.memory import Memory, process_memory

T = TypeVar("T")


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, found in available.items() if found)
    if not available[name]:
        raise UserError(f"training.device is '{name}', but torch finds no such device. Use training.device=auto.")
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # Models are built before the process group exists.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device(name)


def device_memory(device: torch.device) -> Memory:
    if device.type == "cuda":
        return Memory(torch.cuda.get_device_properties(device).total_memory, "the GPU's memory")
    return process_memory()


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve `auto` and `fastest` to bf16 where the hardware supports it, else to fp32: emulation is far slower.

    On a CPU, `auto` is always fp32, so that a run is the same on every CPU.
    """
    if name not in ("auto", "fastest"):
        return name
    if device.type == "cpu" and name == "fastest":
        return "bf16" if getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)() else "fp32"
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


@contextmanager
def tf32(device: torch.device) -> Iterator[None]:
    """Let CUDA multiply float32 matrices in TF32 within the block, unless the caller has chosen a precision."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as restore:
        if device.type == "cuda" and matmul.fp32_precision == "none":
            restore.callback(setattr, matmul, "fp32_precision", "none")
            restore.callback(setattr, matmul, "allow_tf32", False)
            matmul.allow_tf32 = True  # This sets `fp32_precision` too. torch raises an error if the two disagree.
        yield


def is_recording() -> bool:
    """Whether a CUDA graph is being recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. From the CPU to CUDA this does not wait for the kernels that are queued."""
    if device.type == "cuda" and tensor.is_cpu and not torch.compiler.is_compiling():
        if is_recording():
            raise RuntimeError("it reads values from the host, which every replay would repeat")
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """Begin to copy a tensor to the CPU. The result waits for that copy, and not for kernels that were queued later."""
    if not tensor.is_cuda:
        return tensor.cpu
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def finish() -> Tensor:
        copied.synchronize()
        return copy

    return finish


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `values` in the type and on the device of `like`. Unlike `new_tensor`, this never waits for it."""
    if like.device.type == "cpu":
        return like.new_tensor(values)
    return torch.stack([like.new_full((), value) for value in values])


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks of up to 32 MB, which spares a small model page faults at every update."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 512 << 20)
        mallopt(mmap_threshold, 32 << 20)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@dataclass(frozen=True)
class Distributed:
    """Collective operations, which every rank must call in the same order. The default is a single process."""

    rank: int = 0
    size: int = 1
    device: str = "cpu"  # the device of the tensors that the backend exchanges

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the only rank that writes files."""
        return self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        summed = values.to(self.device, copy=True)
        torch.distributed.all_reduce(summed)
        return summed.to(values.device)

    def mean(self, values: Tensor) -> Tensor:
        return self.total(values) / self.size

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each tensor with its mean over the ranks, in one exchange."""
        means = self.mean(torch.cat([each.flatten() for each in tensors])).split([each.numel() for each in tensors])
        torch._foreach_copy_(list(tensors), [mean.view(each.shape) for mean, each in zip(means, tensors, strict=True)])

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            received = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
            torch.distributed.broadcast(received, 0)
            tensor.copy_(received)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        torch.distributed.all_gather_object(values, value)
        return cast(list[T], values)

    def wait(self) -> None:
        self.total(torch.zeros(())).item()


def shard(root: nn.Module, device: torch.device, world_size: int) -> None:
    """Apply FSDP. Each member of a `ModuleList`, such as a transformer block, is gathered only while it runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (world_size,))
    blocks = [block for each in root.modules() if isinstance(each, nn.ModuleList) for block in each]
    for module in (*reversed(blocks), root):
        if type(module).forward is not nn.Module.forward:
            fully_shard(module, mesh=mesh)


def unshard(tensor: Tensor) -> Tensor:
    """Return the full tensor. For a sharded tensor this is a collective call, which every rank must make."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard_like(tensor: Tensor, other: Tensor) -> Tensor:
    """Return this rank's shard of `tensor` if `other` is sharded and of the same shape, else `tensor` itself."""
    if not (hasattr(other, "device_mesh") and hasattr(other, "placements")) or tensor.shape != other.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.contiguous(), other.device_mesh, other.placements, src_data_rank=None)
