"""A copy of a flow transformer that learns to take its guided sampler's path in a few unguided steps."""

import copy
import dataclasses
import math

import torch
from torch import Tensor, nn

from dreamloom.config.schema import Config, GuidanceConfig
from dreamloom.core.seeds import derive_seed
from dreamloom.models.rae.generator import Condition, FlowGenerator, NoisyBatch


class Student(nn.Module):
    """Regresses on the chords of its teacher's trajectories, so that one Euler step replaces several guided ones."""

    settings: Tensor  # a hash of the sampling settings that it imitates, or 0 before it has a teacher

    def __init__(self, generator: FlowGenerator, steps: int) -> None:
        super().__init__()
        self.network = network = copy.deepcopy(generator)
        network.flow = dataclasses.replace(generator.flow, num_steps=steps, method="euler")
        network.early, network.aligned, network.min_t = None, None, 0.0
        self.register_buffer("settings", torch.tensor(0))

    def initial_weights(self, teacher: FlowGenerator, config: Config) -> dict[str, Tensor]:
        """Return the state dict with which it starts to imitate `teacher` under this config."""
        theirs = teacher.state_dict()
        weights = {f"network.{name}": theirs[name] for name in self.network.state_dict()}
        return weights | {"settings": torch.tensor(_hash_settings(config))}

    def imitates(self, config: Config) -> bool:
        """Whether it was distilled with this config's sampler, guidance and number of steps."""
        return int(self.settings) == _hash_settings(config)

    def trace(self, teacher: FlowGenerator, noise: Tensor, condition: Condition, guidance: GuidanceConfig) -> Tensor:
        """Return the teacher's states at the student's times, [B, steps + 1, N, C].

        The teacher's number of steps is rounded up to a multiple of the student's, so that its grid has those times.
        """
        steps = self.network.flow.num_steps
        stride = math.ceil(teacher.flow.num_steps / steps)
        flow = dataclasses.replace(teacher.flow, num_steps=stride * steps)
        states = flow.states(teacher.guided(condition, guidance), noise, teacher.min_t)
        return torch.stack([noise, *(x for step, x in enumerate(states, 1) if step % stride == 0)], 1)

    def flow_batch(self, start: Tensor, end: Tensor, step: Tensor, condition: Condition) -> NoisyBatch:
        """Return the flow-matching batch whose straight paths pass through the states before and after `step` [B]."""
        times = start.new_tensor(self.network.flow.time_grid())[:, None, None]
        t = times[step]
        velocity = (start - end) / (t - times[step + 1])
        return NoisyBatch(start - t * velocity, condition, start + (1 - t) * velocity, t)

    def sample(self, noise: Tensor, condition: Condition) -> Tensor:
        return self.network.sample(noise, condition, GuidanceConfig())


def _hash_settings(config: Config) -> int:
    """Checkpoints hold this hash, so its inputs are named one by one: a key that is added later must not change it."""
    sampler, misc, cfg, ig = config.sampler, config.misc, config.guidance.cfg, config.guidance.ig
    grid = (config.distill.steps, sampler.num_steps, misc.time_dist_shift_dim, misc.time_dist_shift_base)
    guidance = [float(value) for each in (cfg, ig) for value in (each.scale, each.t_min, each.t_max)]
    return 1 + derive_seed(0, grid, sampler.method, guidance, ig.unconditional_scale)
