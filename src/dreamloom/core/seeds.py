"""Seeds and the state of the global random generators."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def derive_seed(seed: int, *purpose: object) -> int:
    """Hash `seed` and `purpose` to a seed below 2³⁰, which leaves room for a vector environment to add an index."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:4], "big") >> 2


def host_random_state() -> dict[str, Any]:
    """Return the state of the global generators of torch, NumPy and Python, since users' classes may use any."""
    return {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": random.getstate()}


def random_state() -> dict[str, Any]:
    """Return the state of the generators of the host and of the device."""
    state = host_random_state()
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_host_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(tuple(state["numpy"]))
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))


def set_random_state(state: dict[str, Any]) -> None:
    set_host_random_state(state)
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    elif torch.cuda.is_available():  # CUDA had not started, so all its state was the seed that it was given.
        torch.cuda.manual_seed_all(torch.initial_seed())
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


def set_seed(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


class Draws:
    """Random numbers from one generator for each sample, so they do not depend on how samples are batched."""

    def __init__(self, positions: Iterable[int], device: torch.device, seed: int, *purpose: object) -> None:
        first, self.device = derive_seed(seed, *purpose), device
        self.generators = [torch.Generator(device).manual_seed(first + position) for position in positions]

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.stack([torch.randn(shape, generator=each, device=self.device) for each in self.generators])

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.stack([torch.rand(shape, generator=each, device=self.device) for each in self.generators])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators within the block, and restore their state after it."""
    before = random_state()
    set_seed(seed)
    try:
        yield
    finally:
        set_random_state(before)


@contextmanager
def torch_seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Do what `seeded` does for torch alone, which is fast enough to call at every environment step."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield
