"""Classifier-free and internal guidance, which extrapolate from a weak prediction to a strong one."""

from collections.abc import Callable

import torch
from torch import Tensor

from dreamloom.config.schema import GuidanceConfig, GuidanceRange
from dreamloom.nn.flow import Network

Guidable = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]
"""Maps x_t, t and whether to use the condition to the full prediction and, if there is one, an early block's."""


def guided(network: Guidable, config: GuidanceConfig, conditional: bool) -> Network:
    """Return a network that predicts weak + scale·(strong − weak) for t in [t_min, t_max], as x or as a velocity.

    Internal guidance takes the early prediction as the weak one, at no further cost. Classifier-free guidance takes a
    second pass without the condition, in which internal guidance may have a scale of its own.
    """

    def predict(x_t: Tensor, t: Tensor) -> Tensor:
        time, ig = t.flatten()[0].item(), config.ig

        def forward(use_condition: bool) -> Tensor:
            full, early = network(x_t, t, use_condition)
            scale = ig.scale if use_condition or ig.unconditional_scale is None else ig.unconditional_scale
            if early is None or not _applies(ig, scale, time):
                return full.float()
            return torch.lerp(early.float(), full.float(), scale)

        if conditional and _applies(config.cfg, config.cfg.scale, time):
            return torch.lerp(forward(False), forward(True), config.cfg.scale)
        return forward(True)

    return predict


def _applies(settings: GuidanceRange, scale: float, time: float) -> bool:
    return scale != 1 and settings.t_min <= time <= settings.t_max
