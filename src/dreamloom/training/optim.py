"""Optimisers, learning-rate schedules and weight averaging."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from dreamloom.config.schema import UpdateConfig
from dreamloom.core.devices import unshard
from dreamloom.training.muon import GMuon


def make_optimizer(
    parameters: Sequence[nn.Parameter], updates: UpdateConfig, bf16: bool = False
) -> torch.optim.Optimizer:
    config = updates.optimizer
    if config.type == "gmuon":
        return GMuon(parameters, config, updates.scheduler.base_lr if updates.scheduler else config.lr, bf16)
    return torch.optim.AdamW(parameters, config.lr, config.betas, config.eps, config.weight_decay, fused=True)


def epoch_length(config: UpdateConfig, natural: int) -> int:
    """Return the number of updates in an epoch: from `virtual_epoch_steps` if that is set, else `natural`."""
    return max(config.virtual_epoch_steps // config.grad_accum_steps, 1) if config.virtual_epoch_steps else natural


def make_schedule(config: UpdateConfig, epoch_updates: int) -> Callable[[int], float]:
    """Return the learning rate as a function of the update: a warm-up, a linear or cosine decay, then `final_lr`.

    Without a scheduler it is lr / (1 + update / `lr_halving_steps`), which needs no end and so suits a longer run too.
    """
    schedule = config.scheduler
    if schedule is None:
        return lambda update: config.optimizer.lr / (1 + update / (config.lr_halving_steps or math.inf))
    epoch_updates = epoch_length(config, epoch_updates)
    warmup = round(schedule.warmup_epochs * epoch_updates) if schedule.warmup_steps is None else schedule.warmup_steps
    end = schedule.decay_end_steps
    if end is None:
        end = round((config.epochs if schedule.decay_end_epoch is None else schedule.decay_end_epoch) * epoch_updates)

    def rate(update: int) -> float:
        if update < warmup:
            return schedule.base_lr * ((update + 1) / warmup if schedule.warmup_from_zero else 1)
        if update >= end:
            return schedule.final_lr
        progress = (update - warmup) / (end - warmup)
        remaining = 1 - progress if schedule.type == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return schedule.final_lr + (schedule.base_lr - schedule.final_lr) * remaining

    return rate


def frozen_copy(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).requires_grad_(False).eval()


class Ema:
    """An exponential moving average of a module's parameters. It is never sharded.

    Buffers are copied, except those of submodules with `averaged_in_ema`. A target critic needs its normalisers to
    lag with its weights, or its values would follow the online critic's scale at once.

    A module's `ema_decays` maps the names of its children to decays of their own.
    """

    def __init__(self, module: nn.Module, decay: float, warmup: bool = True, average: nn.Module | None = None) -> None:
        self.decay, self.warmup = decay, warmup
        self.module = frozen_copy(module) if average is None else average
        self._source = module

    @functools.cached_property
    def _parameters(self) -> dict[float, tuple[list[torch.Tensor], list[torch.Tensor]]]:
        """The averaged and the online parameters by decay. Listed late, since sharding replaces the latter."""
        groups: dict[float, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        decays = getattr(self.module, "ema_decays", {})
        for (name, average), online in zip(self.module.named_parameters(), self._source.parameters(), strict=True):
            averages, current = groups.setdefault(decays.get(name.partition(".")[0], self.decay), ([], []))
            averages.append(average)
            current.append(online)
        return groups

    @functools.cached_property
    def _with_buffers(self) -> list[tuple[nn.Module, nn.Module]]:
        pairs = zip(self.module.modules(), self._source.modules(), strict=True)
        return [(target, source) for target, source in pairs if source._buffers]

    @torch.no_grad()
    def update(self, updates: int | torch.Tensor) -> None:
        """Average the weights. With `warmup` the decay is min(`decay`, n / (n + 9)), so the initial ones fade fast."""
        limit = updates / (updates + 9) if self.warmup else 1

        def weight_of(decay: float) -> Any:
            return 1 - (limit.clamp(max=decay) if isinstance(limit, torch.Tensor) else min(decay, limit))

        for decay, (averages, current) in self._parameters.items():
            if isinstance(weight := weight_of(decay), torch.Tensor):  # `_foreach_lerp_` takes no such weight.
                steps = torch._foreach_sub(current, averages)
                torch._foreach_mul_(steps, weight)
                torch._foreach_add_(averages, steps)
            elif type(current[0]) is nn.Parameter:
                torch._foreach_lerp_(averages, current, weight)
            else:  # Sharded weights are gathered one at a time.
                for average, parameter in zip(averages, current, strict=True):
                    average.lerp_(unshard(parameter), weight)
        for target, source in self._with_buffers:
            averaged = getattr(source, "averaged_in_ema", False)
            for old, new in zip(target.buffers(recurse=False), source.buffers(recurse=False), strict=True):
                old.copy_(old.lerp(new, weight_of(self.decay)) if averaged else new)

    def copy_buffers(self) -> None:
        for target, source in zip(self.module.buffers(), self._source.buffers(), strict=True):
            target.copy_(source)
