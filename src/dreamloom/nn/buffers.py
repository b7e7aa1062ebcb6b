"""NumPy arrays in a module's state dict."""

from typing import Any

import torch
from torch import nn


class Arrays(nn.Module):
    """Stores a named tuple of NumPy arrays as buffers, for checkpoints. They stay on the CPU on any device."""

    def __init__(self, template: Any) -> None:
        super().__init__()
        self.tuple_type = type(template)
        for name, array in template._asdict().items():
            self.register_buffer(name, torch.from_numpy(array))

    def get(self) -> Any:
        """Return the arrays, which share their memory with the buffers."""
        return self.tuple_type(*(buffer.numpy(force=True) for buffer in self.buffers()))

    def set(self, arrays: Any) -> None:
        for buffer, array in zip(self.buffers(), arrays, strict=True):
            buffer.copy_(torch.from_numpy(array))

    def _apply(self, *_: Any, **__: Any) -> "Arrays":
        return self
