"""One model's update: gradient accumulation, clipping, the learning-rate schedule and the EMA."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from dreamloom.config.schema import TrainingConfig, UpdateConfig
from dreamloom.config.updates import global_batch_size, micro_batch_size
from dreamloom.core.devices import Distributed, shard, shard_like, unshard
from dreamloom.core.errors import NonFiniteError
from dreamloom.core.interfaces import Metrics
from dreamloom.training.optim import Ema, epoch_length, make_optimizer, make_schedule

Loss = Callable[[Any], tuple[Tensor, Metrics]]


@dataclass
class Objective:
    """A module to train, with its source of batches and its loss."""

    name: str
    module: nn.Module
    sample: Callable[[int], Any]  # samples a micro-batch of the given size
    loss: Loss
    epoch_updates: int = 1
    compilable: bool = True  # false where the loss steps an environment or takes gradients of its own
    shardable: bool = True  # false where the module is also used outside its loss


class _LossModule(nn.Module):
    """Exposes the loss as `forward`, the method that accelerate wraps for mixed precision and DDP."""

    def __init__(self, module: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.module, self.loss = module, loss

    def forward(self, batch: Any) -> tuple[Tensor, Metrics]:
        return self.loss(batch)


class Learner:
    """Optimises one objective. Metrics stay on the device until read, so an update never waits for a GPU."""

    def __init__(
        self,
        objective: Objective,
        config: UpdateConfig,
        accelerator: Accelerator,
        dist: Distributed,
        shared: TrainingConfig,
        average: nn.Module | None = None,
    ) -> None:
        self.objective, self.config, self.accelerator, self.dist = objective, config, accelerator, dist
        self.batch_size = micro_batch_size(config, dist.size)
        self.global_batch = global_batch_size(config, dist.size)
        self.epoch_updates = epoch_length(config, objective.epoch_updates)
        self.schedule = make_schedule(config, objective.epoch_updates)
        self.updates = 0
        loss, self._graphed = objective.loss, shared.cuda_graphs and objective.compilable
        if self._graphed:
            loss = torch.compile(loss, mode="reduce-overhead", dynamic=False)
        elif shared.compile and objective.compilable:
            loss = torch.compile(loss)
        self.ema = Ema(objective.module.to(accelerator.device), config.ema_decay, config.ema_warmup, average)
        self.ema.module.to(accelerator.device)
        self._loss_module = _LossModule(objective.module, loss)
        if any(parameter.requires_grad for parameter in objective.module.parameters()):
            if shared.fsdp and objective.shardable and dist.size > 1:
                # Called directly, because accelerate shards on GPUs only and this also runs on a CPU.
                shard(self._loss_module, accelerator.device, dist.size)
            else:
                self._loss_module = accelerator.prepare(self._loss_module)
        self._parameters = [parameter for parameter in objective.module.parameters() if parameter.requires_grad]
        bf16 = accelerator.mixed_precision == "bf16"
        self.optimizer = make_optimizer(self._parameters, config, bf16) if self._parameters else None
        self._names: list[str] = []
        self._sums: Tensor | None = None
        self._count = 0

    def update(self) -> None:
        assert self.optimizer is not None, f"{self.objective.name} has nothing to train"
        steps, values = self.config.grad_accum_steps, []
        for index in range(steps):
            with self.accelerator.no_sync(self._loss_module) if index < steps - 1 else nullcontext():
                batch = self.objective.sample(self.batch_size)
                if self._graphed:
                    torch.compiler.cudagraph_mark_step_begin()
                with self.accelerator.autocast():
                    loss, metrics = self._loss_module(batch)
                self.accelerator.backward(loss / steps)
            metrics = {**metrics, "loss": loss}
            values.append(torch.stack([value.detach().float() for value in metrics.values()]))
        norm = torch.nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        if self.config.clip_grad:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self.config.clip_grad, norm)
        self._names = [*metrics, "grad_norm"]
        row = torch.cat([torch.stack(values).mean(0), unshard(norm)[None]])
        # Stop adding once a sum is not finite, so that the error can name the term that diverged first.
        self._sums = row if self._sums is None else (self._sums + row).where(self._sums.isfinite().all(), self._sums)
        self._count += 1
        if self.accelerator.device.type == "cpu":
            self._check_metrics()
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule(self.updates) * group.get("lr_scale", 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        # FSDP never synchronises running statistics, and DDP only before the next forward pass, too late for the EMA.
        self.dist.broadcast(self.objective.module.buffers())
        self.ema.update(self.updates)
        self.updates += 1

    def take_metrics(self) -> dict[str, float]:
        """Return the mean of each metric since the last call, or {} if there was no update."""
        self._check_metrics()
        if self._sums is None:
            return {}
        means = dict(zip(self._names, self.dist.mean(self._sums / self._count).tolist(), strict=True))
        self._sums, self._count = None, 0
        return means | {"lr": self.schedule(self.updates - 1)}

    def weights(self) -> dict[str, Tensor]:
        """Return the module's state dict, with sharded tensors gathered."""
        return {name: unshard(value) for name, value in self.objective.module.state_dict().items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the training state. Raises `NonFiniteError` on divergence, so no checkpoint holds a NaN."""
        self._check_metrics()
        weights, trained = self.weights(), dict(self.objective.module.named_parameters())
        for name, value in weights.items():
            if value.isnan().any() or (name in trained and value.isinf().any()):
                raise self._not_finite(f"weight '{name}'")
        entries = self.optimizer.state_dict()["state"] if self.optimizer else {}
        moments = {
            index: {key: unshard(value).cpu() for key, value in entries[index].items()} for index in sorted(entries)
        }
        return {"updates": self.updates, "model": weights, "ema": self.ema.module.state_dict(), "optimizer": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the training state. Hyperparameters come from the config, so overrides apply on resuming."""
        self.updates = state["updates"]
        current = self.objective.module.state_dict()
        self.objective.module.load_state_dict(
            {key: shard_like(value, current.get(key, value)) for key, value in state["model"].items()}
        )
        self.ema.module.load_state_dict(state["ema"])
        if self.optimizer:
            ordered = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
            moments = {
                int(index): {key: shard_like(value, ordered[int(index)]) for key, value in entry.items()}
                for index, entry in state["optimizer"].items()
            }
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def _check_metrics(self) -> None:
        if self._sums is not None and not self._sums.isfinite().all():
            raise self._not_finite(f"'{self._names[self._sums.isfinite().tolist().index(False)]}' term")

    def _not_finite(self, source: str) -> NonFiniteError:
        return NonFiniteError(
            f"A NaN or an infinity arose in the {self.objective.name}'s loss or weights, first in its {source}, "
            f"by update {self.updates + 1}. A lower learning rate often helps."
        )
