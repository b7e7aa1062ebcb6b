"""One update: the loss with gradient accumulation, and then each module's clipping, optimiser and EMA."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from dreamloom.config.schema import TrainingConfig, UpdateConfig
from dreamloom.config.updates import global_batch_size, micro_batch_size
from dreamloom.core.devices import Distributed, is_recording, shard, shard_like, unshard
from dreamloom.core.errors import NonFiniteError
from dreamloom.core.graphs import Graphed, uses_graph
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
    compilable: bool = True  # false where the loss steps an environment, takes gradients or compiles its own parts
    shardable: bool = True  # false where the module is also used outside its loss
    capturable: bool = False  # the loss follows the rules of `core.graphs.Graphed`, so a CUDA graph is the default
    also_trains: tuple[str, ...] = ()  # the agent's other modules in the loss, each with its own optimiser and EMA


class Part(NamedTuple):
    """A further module that an objective's loss trains."""

    name: str
    module: nn.Module
    config: UpdateConfig
    average: nn.Module | None = None


def compiled(module: nn.Module, loss: Loss, dynamic: bool | None = None) -> Loss:
    """Compile a loss or, in place, only the module's `repeated_blocks`, which then share their compiled code."""
    blocks = getattr(module, "repeated_blocks", ())
    for block in blocks:
        block.compile(dynamic=dynamic)
    return loss if blocks else torch.compile(loss, dynamic=dynamic)


class _LossModule(nn.Module):
    """Exposes the loss as `forward`, the method that accelerate wraps for mixed precision and DDP."""

    def __init__(self, modules: Iterable[nn.Module], loss: Loss) -> None:
        super().__init__()
        self.loss = loss
        for index, module in enumerate(modules):
            self.add_module(str(index), module)

    def forward(self, batch: Any) -> tuple[Tensor, Metrics]:
        return self.loss(batch)


class Optimised:
    """A module with its optimiser, its learning-rate schedule and its EMA. This is one entry of a checkpoint."""

    def __init__(self, part: Part, ema: Ema, epoch_updates: int, accelerator: Accelerator, graphed: bool) -> None:
        self.name, self.module, self.config, self.ema = part.name, part.module, part.config, ema
        self.schedule = make_schedule(self.config, epoch_updates)
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        bf16 = accelerator.mixed_precision == "bf16"
        self.optimizer = make_optimizer(self.parameters, self.config, bf16) if self.parameters else None
        self.updates = 0
        # A CUDA graph would keep a Python number, so it reads the learning rate and the count from the device.
        self._scalars = [torch.zeros((), device=accelerator.device) for _ in range(2)] if graphed else None

    def set_scalars(self) -> None:
        if self._scalars:
            self._scalars[0].fill_(self.schedule(self.updates))
            self._scalars[1].fill_(self.updates)

    def step(self, dist: Distributed) -> Tensor:
        """Apply the gradients and clear them. Return their norm before clipping."""
        assert self.optimizer is not None, f"{self.name} has nothing to train"
        rate, updates = self._scalars or (self.schedule(self.updates), self.updates)
        norm = torch.nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.config.clip_grad:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.config.clip_grad, norm)
        for group in self.optimizer.param_groups:
            group["lr"], group["capturable"] = rate * group.get("lr_scale", 1), is_recording()
        self.optimizer.step()
        self.optimizer.zero_grad()
        # FSDP never synchronises running statistics, and DDP only before the next forward pass, too late for the EMA.
        dist.broadcast(self.module.buffers())
        self.ema.update(updates)
        return unshard(norm)

    def weights(self) -> dict[str, Tensor]:
        """Return the module's state dict, with sharded tensors gathered."""
        return {name: unshard(value) for name, value in self.module.state_dict().items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the training state. Raises `NonFiniteError` on divergence, so no checkpoint holds a NaN."""
        weights, trained = self.weights(), dict(self.module.named_parameters())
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
        current = self.module.state_dict()
        self.module.load_state_dict(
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

    def _not_finite(self, source: str) -> NonFiniteError:
        return NonFiniteError(
            f"A NaN or an infinity arose in the {self.name}'s loss or weights, first in its {source}, "
            f"by update {self.updates}. A lower learning rate often helps."
        )


class Learner(Optimised):
    """Optimises one objective. Metrics stay on the device until read, so an update never waits for a GPU.

    With `training.cuda_graphs`, everything from the batch to the EMAs is one CUDA graph.
    """

    def __init__(
        self,
        objective: Objective,
        config: UpdateConfig,
        accelerator: Accelerator,
        dist: Distributed,
        shared: TrainingConfig,
        average: nn.Module | None = None,
        others: Sequence[Part] = (),
    ) -> None:
        self.objective, self.accelerator, self.dist = objective, accelerator, dist
        self.batch_size = micro_batch_size(config, dist.size)
        self.global_batch = global_batch_size(config, dist.size)
        self.epoch_updates = epoch_length(config, objective.epoch_updates)
        device, parts = accelerator.device, [Part(objective.name, objective.module, config, average), *others]
        sharded = shared.fsdp and objective.shardable and dist.size > 1
        possible = (objective.compilable or objective.capturable) and config.grad_accum_steps == 1 and not sharded
        graphed = possible and uses_graph(shared.cuda_graphs, device, objective.capturable)
        self._graphed = Graphed(lambda batch: self._apply([batch]), device) if graphed else None
        loss = objective.loss
        if objective.compilable and shared.compiles(device.type):
            loss = compiled(objective.module, loss, dynamic=False if graphed else None)
        emas = [Ema(p.module.to(device), p.config.ema_decay, p.config.ema_warmup, p.average) for p in parts]
        for ema in emas:
            ema.module.to(device)
        self._loss_module = _LossModule((part.module for part in parts), loss)
        if any(parameter.requires_grad for parameter in objective.module.parameters()):
            if sharded:  # Called directly, because accelerate shards on GPUs only and this also runs on a CPU.
                shard(self._loss_module, device, dist.size)
            elif not graphed:  # DDP's hooks cannot be recorded, so a graph averages the gradients itself.
                self._loss_module = accelerator.prepare(self._loss_module)
        super().__init__(parts[0], emas[0], objective.epoch_updates, accelerator, graphed)
        further = zip(others, emas[1:], strict=True)
        self.parts = [self, *(Optimised(*each, objective.epoch_updates, accelerator, graphed) for each in further)]
        self._names: list[str] = []
        self._sums: Tensor | None = None
        self._count = 0

    def update(self) -> None:
        for part in self.parts:
            part.set_scalars()
        batches = (self.objective.sample(self.batch_size) for _ in range(self.config.grad_accum_steps))
        row = self._graphed(*batches).clone() if self._graphed else self._apply(batches)
        # Stop adding once a sum is not finite, so that the error can name the term that diverged first.
        self._sums = row if self._sums is None else (self._sums + row).where(self._sums.isfinite().all(), self._sums)
        self._count += 1
        for part in self.parts:
            part.updates += 1
        if self.accelerator.device.type == "cpu":
            self._check_metrics()

    def take_metrics(self) -> dict[str, float]:
        """Return the mean of each metric since the last call, or {} if there was no update."""
        self._check_metrics()
        if self._sums is None:
            return {}
        means = dict(zip(self._names, self.dist.mean(self._sums / self._count).tolist(), strict=True))
        self._sums, self._count = None, 0
        return means | {"lr": self.schedule(self.updates - 1)}

    def state_dict(self) -> dict[str, Any]:
        self._check_metrics()
        return super().state_dict()

    def _apply(self, batches: Iterable[Any]) -> Tensor:
        """Train on the micro-batches of one update. Return the metrics, in the order of `_names`."""
        steps, values = self.config.grad_accum_steps, []
        for index, batch in enumerate(batches, 1):
            with self.accelerator.no_sync(self._loss_module) if index < steps else nullcontext():
                with self.accelerator.autocast():
                    loss, metrics = self._loss_module(batch)
                self.accelerator.backward(loss / steps)
            metrics = {**metrics, "loss": loss}
            values.append(torch.stack([value.detach().float() for value in metrics.values()]))
        if self._graphed and self.dist.size > 1:
            self.dist.average([p.grad for part in self.parts for p in part.parameters if p.grad is not None])
        self._names = [*metrics, "grad_norm", *(f"{part.name}_grad_norm" for part in self.parts[1:])]
        return torch.cat([torch.stack(values).mean(0), *(part.step(self.dist)[None] for part in self.parts)])

    def _check_metrics(self) -> None:
        if self._sums is not None and not self._sums.isfinite().all():
            raise self._not_finite(f"'{self._names[self._sums.isfinite().tolist().index(False)]}' term")
