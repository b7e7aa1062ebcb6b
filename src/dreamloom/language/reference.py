"""The reference policy of GRPO's KL term."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class ReferencePolicy:
    """A copy of a module's weights, taken at first use and kept in checkpoints.

    The module's adapter is part of the frozen model, so a copy of the module cannot run. The weights are swapped.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._weights: dict[str, Tensor] = {}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the module the reference weights, without gradients. No backward pass may be pending."""
        current = _cloned(self.module.state_dict())
        self._weights = self._weights or current
        self.module.load_state_dict(self._weights)
        try:
            with torch.no_grad():
                yield
        finally:
            self.module.load_state_dict(current)

    def clear(self) -> None:
        self._weights = {}

    def state_dict(self) -> dict[str, Any]:
        return self._weights

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weights = _cloned(state)


def _cloned(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in weights.items()}
