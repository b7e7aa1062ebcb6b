"""What the autoencoders for flat-colour screens share: the checks of their input, and NumPy arrays as buffers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dreamloom.core.errors import UserError
from dreamloom.core.spec import Spec

ADVICE = "Use the recipe 'control', or set stage_1.target=small stage_2.target=mlp training.image_size=64."


def only_camera(spec: Spec, target: str) -> str:
    if len(spec.observations) != 1 or not spec.cameras:
        found = ", ".join(f"{key} ({field.kind})" for key, field in spec.observations.items())
        raise UserError(f"stage_1.target={target} takes one picture, but the observation has {found}. {ADVICE}")
    return spec.cameras[0]


def require_flat(frames: np.ndarray, target: str) -> None:
    """Require that over 60% of pixels equal their left neighbour. Shaded frames give about one region per pixel."""
    sample = frames[:: max(len(frames) // 32, 1)]
    if (sample[:, :, 1:] == sample[:, :, :-1]).all(-1).mean() <= 0.6:
        raise UserError(f"stage_1.target={target} needs flat colours, and these pictures are shaded. {ADVICE}")


def frame_bytes(frames: Tensor) -> np.ndarray:
    return (frames.round().clamp(0, 255).byte() if frames.is_floating_point() else frames).numpy(force=True)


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
