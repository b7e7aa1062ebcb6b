"""Choosing a device and its precision."""

import torch

from dreamloom.core.errors import UserError


def choose_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, found in available.items() if found)
    if not available[name]:
        raise UserError(f"training.device is '{name}', but torch finds no such device. Use training.device=auto.")
    return torch.device(name)


def choose_precision(name: str, device: torch.device) -> str:
    """`auto` is bfloat16 only on GPUs that have it in hardware: on most CPUs it is far slower than float32."""
    if name != "auto":
        return name
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
