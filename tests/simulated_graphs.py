"""CUDA graphs simulated on the CPU: a replay repeats the recorded operators on the recorded tensors, and no Python."""

import contextlib
from unittest import mock

import torch
from simulated_mps import WAITING, caller, tensors_in
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

FORBIDDEN = {*WAITING, "normal", "multinomial"}  # These two check their arguments on the host.


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masked = name.startswith("index") and any(each.dtype == torch.bool for each in tensors_in(args[1:2]))
        assert name not in FORBIDDEN and not masked, f"{caller()} calls {name}, which a CUDA graph cannot record"
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "profiler"):
            # Aliases keep today's shapes and strides, as a kernel's arguments do.
            self.calls.append((func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(kept, Tensor) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


@contextlib.contextmanager
def simulated_graphs():
    """Yield a list with the number of replays of each graph. Nothing is compiled."""
    replays = []

    class SideStream:
        def __init__(self, device):
            pass

        def run(self, function):
            return function()

        def record(self, function):
            with Recording() as recording, mock.patch("torch.from_numpy", side_effect=AssertionError("host data")):
                result = function()
            replays.append(-1)
            index = len(replays) - 1

            def replay():
                replays[index] += 1
                if replays[index]:  # Unlike a real recording, this one has run its operators already.
                    recording.replay()
                return result

            return replay

    with (
        mock.patch("dreamloom.core.graphs.SideStream", SideStream),
        mock.patch("dreamloom.core.graphs.has_graphs", lambda device: True),
        mock.patch("torch.compile", lambda function, **options: function),
    ):
        yield replays
