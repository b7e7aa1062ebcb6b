"""What the autoencoders for flat-colour screens require of their input."""

import numpy as np
from torch import Tensor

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
