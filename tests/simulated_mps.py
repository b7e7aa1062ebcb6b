"""An MPS device simulated on the CPU, which records what a real one would be asked to do."""

import contextlib
import functools
import inspect
import sys
from pathlib import Path
from unittest import mock

import torch
import torchgen
import yaml
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

CPU, MPS = torch.device("cpu"), torch.device("mps", 0)
FROM_HOST = (torch.tensor, torch.as_tensor, Tensor.new_tensor)
# These wait for the device, since a Python number or the shape of their result depends on its data.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount"}


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def on_device(tensor):
    return hasattr(tensor.untyped_storage(), "on_device")


def put_on_device(result):
    for tensor in tensors_in([result]):
        tensor.untyped_storage().on_device = True
    return result


def is_mps(device):
    return isinstance(device, str | torch.device) and str(device).startswith("mps")


def caller():
    """The innermost function of the package on the stack."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("dreamloom"):
        frame = frame.f_back
    return frame and f"{frame.f_globals['__name__']}.{frame.f_code.co_name}"


class Record(TorchDispatchMode):
    """The operators that ran on the device, and the functions that waited for it or gave it float64."""

    def __init__(self):
        super().__init__()
        self.operators, self.waits, self.float64 = {}, [], set()
        self.creating = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.creating or any(map(on_device, tensors_in(args))):
            if func not in self.operators:
                self.operators[func] = caller()
            name = func.overloadpacket.__name__
            masked = name.startswith("index") and any(each.dtype == torch.bool for each in tensors_in(args[1:2]))
            # A list or an array of indices is copied from pageable memory.
            uploads = name.startswith("index") and not all(on_device(i) or not i.dim() for i in tensors_in(args[1:2]))
            if name in WAITING or masked or uploads or (name == "copy_" and not on_device(args[0])):
                self.waits.append(caller())
            if not name.endswith("_"):
                put_on_device(result)
            if any(each.dtype == torch.float64 for each in tensors_in([result])):
                self.float64.add(caller())
        return result


class Transfer(torch.autograd.Function):
    """Copies a tensor to or from the device, and its gradient the other way."""

    @staticmethod
    def forward(context, tensor, to_device):
        context.to_device = to_device
        with _disable_current_modes():
            return put_on_device(tensor.clone()) if to_device else tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return Transfer.apply(gradient, not context.to_device), None


class Placement(TorchFunctionMode):
    """Keeps every tensor on the CPU, and marks the storage of those that were sent to the device."""

    def __init__(self, record):
        super().__init__()
        self.record = record

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        placed = bool(args) and isinstance(args[0], Tensor) and on_device(args[0])
        if placed and func == Tensor.device.__get__:
            return MPS
        if func in (Tensor.to, Tensor.cpu):
            return self.move(func, args, kwargs, placed)
        if placed and func in (Tensor.numpy, Tensor.__array__, Tensor.tolist):
            assert func is Tensor.tolist or kwargs.get("force"), "NumPy cannot read a tensor on the device."
            self.record.waits.append(caller())
            return func(Transfer.apply(args[0], False), *args[1:], **kwargs)
        if is_mps(kwargs.get("device")) or (placed and func in (Tensor.new_tensor, Tensor.__deepcopy__)):
            if func in FROM_HOST and not (func is torch.as_tensor and placed):
                self.record.waits.append(caller())
            with mock.patch.object(self.record, "creating", True):
                return put_on_device(func(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {})))
        return func(*args, **kwargs)

    def move(self, func, args, kwargs, placed):
        tensor, options = args[0], [*args[1:], *kwargs.values()]
        devices = [each for each in options if isinstance(each, str | torch.device | Tensor)]
        wanted = any(on_device(each) if isinstance(each, Tensor) else is_mps(each) for each in devices)
        if wanted != placed and (devices or func is Tensor.cpu):
            if caller() != "dreamloom.core.devices.to_device":  # On CUDA, that function does not wait.
                self.record.waits.append(caller())
            tensor = Transfer.apply(tensor, wanted)
            if wanted and tensor.dtype == torch.float64 and torch.float32 not in options:
                self.record.float64.add(caller())
        args = [CPU if is_mps(each) else each for each in args[1:]]
        return func(tensor, *args, **{key: CPU if is_mps(each) else each for key, each in kwargs.items()})


class HostGenerator(torch.Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls)


@contextlib.contextmanager
def simulated_mps():
    replacements = {
        "torch.backends.mps.is_available": lambda: True,
        "accelerate.state.PartialState.default_device": MPS,
        "torch.mps.get_rng_state": lambda device=None: torch.zeros(1),
        "torch.mps.set_rng_state": lambda state, device=None: None,
        "torch.accelerator.synchronize": lambda device: None,
        "torch.Generator": HostGenerator,
        "torch.nn.utils.clip_grad._device_has_foreach_support": lambda device: False,
        "torch.nn.utils.clip_grad._has_foreach_support": lambda tensors, device: False,
        "torch.nn.utils.clip_grad._group_tensors_by_device_and_dtype": lambda lists: {(MPS, None): (lists, [])},
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        record = stack.enter_context(Record())
        stack.enter_context(Placement(record))
        yield record


@functools.cache
def dispatch_table():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(path.read_bytes(), yaml.CSafeLoader)}


def runs_on_mps(name):
    """By the installed torch's own table. `name` is an ATen operator with its overload, such as `add.Tensor`."""
    if "_for_cpu" in name:  # torch chose this kernel by the tensor's real device.
        return True
    if f'impl("{name}"' in inspect.getsource(torch.backends.mps):  # A few kernels are registered from Python.
        return True
    entry = dispatch_table().get(name, {})
    backends = ",".join(entry.get("dispatch", {})).replace(" ", "").split(",")
    if "MPS" in backends:
        return True
    if "structured_delegate" in entry:
        return runs_on_mps(entry["structured_delegate"])
    if "CompositeExplicitAutograd" in backends and f"{name}.out" in dispatch_table():  # It calls that overload.
        return runs_on_mps(f"{name}.out")
    return "dispatch" not in entry or any(backend.startswith("Composite") for backend in backends)
