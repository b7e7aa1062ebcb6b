"""Choosing actions with a policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dreamloom.agents.policies.actor_critic import ActorCritic
from dreamloom.core.batched import Observation
from dreamloom.core.interfaces import State
from dreamloom.core.spec import Spec
from dreamloom.nn.distributions import MultiCategorical


@dataclass
class PolicyActor:
    """A policy as an `Actor`. The temperature applies to discrete actions."""

    policy: ActorCritic
    spec: Spec
    temperature: float = 1.0
    reads_model_state = False

    def initial_state(self, batch: int) -> State:
        return {"policy": self.policy.initial_state(batch)}

    def act(self, features: Observation, model_state: State, state: State, deterministic: bool) -> tuple[Tensor, State]:
        options = {"noisy": not deterministic} if getattr(self.policy, "samples_in_forward", False) else {}
        hidden, memory = self.policy(features, state["policy"], **options)
        distribution = masked(self.policy.distribution(hidden), self.spec.allowed(features))
        return select_action(distribution, deterministic, self.temperature, self.spec.action.clip), {"policy": memory}


def masked(distribution: Any, allowed: Tensor | None) -> Any:
    """Apply an action mask, if there is one."""
    return distribution.masked(allowed) if isinstance(distribution, MultiCategorical) else distribution


def clip_action(action: Tensor) -> Tensor:
    """Clip a continuous action to [−1, 1], which a plain normal exceeds. Log-probabilities use the unclipped one."""
    return action.clamp(-1, 1) if action.is_floating_point() else action


def select_action(
    distribution: Any,
    deterministic: bool = False,
    temperature: float = 1.0,
    clip: Callable[[Tensor], Tensor] = clip_action,
) -> Tensor:
    if not deterministic and temperature != 1 and isinstance(distribution, MultiCategorical):
        distribution = distribution.tempered(temperature)
    return clip(distribution.mode if deterministic else distribution.sample())
