"""Each model's optimisation settings: its `training` keys, batch sizes and schedule."""

import dataclasses
from collections.abc import Sequence

from dreamloom.config.layers import Layer, flatten, merge, section_of
from dreamloom.config.schema import (
    MODEL_SECTIONS,
    TRAINED_SECTIONS,
    Config,
    OptimizerConfig,
    SchedulerConfig,
    UpdateConfig,
)
from dreamloom.config.typed import structure
from dreamloom.core.errors import UserError


def update_config(config: Config, section: str) -> UpdateConfig:
    """Return a section's own `training` keys merged over the shared ones."""
    shared = dataclasses.asdict(config.training)
    shared = {field.name: shared[field.name] for field in dataclasses.fields(UpdateConfig)}
    return structure(UpdateConfig, merge(shared, getattr(config, section).training), f"{section}.training")


def set_peak_rates(config: Config, stated: Sequence[Layer]) -> None:
    """Make an `optimizer.lr` in the `stated` layers the peak of the schedule, and scale its other rates alike."""
    for name in TRAINED_SECTIONS:
        section, updates = getattr(config, name), update_config(config, name)
        layers = [
            merge(section_of(each, "training"), section_of(section_of(each, name), "training")) for each in stated
        ]
        if name not in MODEL_SECTIONS or section.target:
            rates = _scaled_rates(updates.optimizer, updates.scheduler, layers, f"{name}.training")
            section.training = merge(section.training, rates)
    gan = config.gan
    rates = _scaled_rates(gan.optimizer, gan.scheduler, [section_of(each, "gan") for each in stated], "gan")
    config.gan = structure(type(gan), merge(dataclasses.asdict(gan), rates))


def _scaled_rates(optimizer: OptimizerConfig, schedule: SchedulerConfig | None, layers: list[Layer], key: str) -> Layer:
    stated = [dict(flatten(layer)).keys() for layer in layers]
    last = next((keys for keys in reversed(stated) if keys & {"optimizer.lr", "scheduler.base_lr"}), ())
    if schedule is None or "optimizer.lr" not in last or optimizer.lr == schedule.base_lr:
        return {}
    if "scheduler.base_lr" in last:
        raise UserError(f"optimizer.lr and scheduler.base_lr both set the peak rate of {key}, and differ. Drop one.")
    ratio, named = optimizer.lr / schedule.base_lr, set().union(*stated)
    rates: Layer = {"scheduler": {"base_lr": optimizer.lr}}
    if "scheduler.final_lr" not in named:
        rates["scheduler"]["final_lr"] = ratio * schedule.final_lr
    if optimizer.adamw_lr and "optimizer.adamw_lr" not in named:
        rates["optimizer"] = {"adamw_lr": ratio * optimizer.adamw_lr}
    return rates


def micro_batch_size(config: UpdateConfig, processes: int = 1) -> int:
    if config.global_batch_size is None:
        return config.batch_size
    size, remainder = divmod(config.global_batch_size, processes * config.grad_accum_steps)
    if remainder:
        raise UserError(
            f"global_batch_size {config.global_batch_size} does not divide by grad_accum_steps "
            f"{config.grad_accum_steps} × {processes} process(es). Make it a multiple of their product."
        )
    return size


def global_batch_size(config: UpdateConfig, processes: int) -> int:
    return micro_batch_size(config, processes) * processes * config.grad_accum_steps


def check_schedule(schedule: SchedulerConfig | None, key: str) -> None:
    """Refuse a decay that ends before the warm-up. Ends in different units (steps, epochs) are not compared."""
    if schedule is None or (schedule.warmup_steps is None) != (schedule.decay_end_steps is None):
        return
    warmup = schedule.warmup_epochs if schedule.warmup_steps is None else schedule.warmup_steps
    end = schedule.decay_end_epoch if schedule.decay_end_steps is None else schedule.decay_end_steps
    if end is not None and end < warmup:
        raise UserError(f"{key} ends its decay at {end}, before its warm-up ends at {warmup}.")
