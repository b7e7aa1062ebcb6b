"""Choosing actions with a policy: one step at a time, or as rollouts in a real or an imagined environment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dreamloom.agents.policies.actor_critic import ActorCritic
from dreamloom.core.interfaces import BatchedEnv, EnvStep, Observation, Start, State, rows_where
from dreamloom.core.spec import Spec
from dreamloom.nn.distributions import Delta, MultiCategorical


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
        return self.spec.action.clip(select_action(distribution, deterministic, self.temperature)), {"policy": memory}


def masked(distribution: Any, allowed: Tensor | None) -> Any:
    """Apply an action mask, if there is one."""
    return distribution.masked(allowed) if isinstance(distribution, MultiCategorical) else distribution


def select_action(distribution: Any, deterministic: bool = False, temperature: float = 1.0) -> Tensor:
    """Return the mode or a sample. A plain normal's may lie outside the action's range."""
    if not deterministic and temperature != 1 and isinstance(distribution, MultiCategorical):
        distribution = distribution.tempered(temperature)
    return distribution.mode if deterministic else distribution.sample()


class Carry(NamedTuple):
    """A rollout's observation and policy state between two steps."""

    observation: Observation
    state: Tensor  # before `observation` is read
    restart_state: Tensor  # what a row's state becomes when its episode restarts


class Trajectory(NamedTuple):
    """T steps of B rows; each tensor starts with [T, B]."""

    log_prob: Tensor | None  # None where gradients reach the actor through the rewards instead
    entropy: Tensor
    value: Tensor
    next_value: Tensor  # of the observation that the action led to, which is the final one where an episode was cut
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    hidden: Tensor


@torch.no_grad()
def burn_in(policy: ActorCritic, start: Start) -> Carry:
    """Run the policy over the frames before the current one to set its state. Masked frames are skipped."""
    state = policy.initial_state(len(start.mask))
    for t in range(start.mask.shape[1] - 1):
        _, advanced = policy({key: frames[:, t] for key, frames in start.frames.items()}, state)
        state = rows_where(start.mask[:, t], advanced, state)
    return Carry({key: frames[:, -1] for key, frames in start.frames.items()}, state, state)


def advance(carry: Carry, state: Tensor, step: EnvStep) -> Carry:
    return Carry(step.observation, rows_where(step.first, carry.restart_state, state), carry.restart_state)


def rollout(
    policy: ActorCritic, env: BatchedEnv, carry: Carry, steps: int, allowed: Callable[[], Tensor | None] = lambda: None
) -> tuple[Trajectory, Carry]:
    """Take `steps` steps, and keep the policy's graph for REINFORCE. `allowed` returns the current action mask."""
    hiddens, results, final_values = [], [], {}
    for t in range(steps):
        hidden, state = policy(carry.observation, carry.state)
        distribution = masked(policy.distribution(hidden), allowed())
        with torch.no_grad():
            action = distribution.sample()
            step = env.step(action)
            if step.final is not None:
                final_values[t] = policy.value(policy(step.final, state)[0])
        carry = advance(carry, state, step)
        hiddens.append(hidden)
        scored = (distribution.log_prob(action), distribution.entropy())
        results.append((*scored, step.reward, step.terminated, step.truncated, step.valid))
    hidden = torch.stack([*hiddens, policy(carry.observation, carry.state)[0]])
    values = policy.value(hidden)
    next_value = torch.stack([final_values.get(t, values[t + 1]) for t in range(steps)])
    log_prob, entropy, reward, terminated, truncated, valid = map(torch.stack, zip(*results, strict=True))
    trajectory = Trajectory(log_prob, entropy, values[:-1], next_value, reward, terminated, truncated, valid, hidden)
    return trajectory, carry._replace(state=carry.state.detach())


def differentiable_rollout(
    policy: ActorCritic, target: ActorCritic, env: BatchedEnv, start: Start, steps: int
) -> Trajectory:
    """Roll out from `start`, with gradients from rewards and next values to the actions, as in DreamerV1.

    Next values come from the target network, so the actor's loss does not change the critic.
    The policy reads detached observations: gradients around the whole feedback loop tend to explode.
    """
    carry, target_carry = burn_in(policy, start), burn_in(target, start)
    target_state = target(target_carry.observation, target_carry.state)[1]
    hiddens, target_hiddens, entropies, results = [], [], [], []
    for _ in range(steps):
        hidden, state = policy({key: value.detach() for key, value in carry.observation.items()}, carry.state)
        distribution = policy.distribution(hidden)
        step = env.step(distribution.rsample())
        carry, target_carry = advance(carry, state, step), advance(target_carry, target_state, step)
        next_hidden, target_state = target(target_carry.observation, target_carry.state)
        hiddens.append(hidden)
        target_hiddens.append(next_hidden)
        entropies.append(torch.zeros_like(step.reward) if isinstance(distribution, Delta) else distribution.entropy())
        results.append((step.reward, step.terminated, step.truncated, step.valid))
    hidden, entropy = torch.stack(hiddens), torch.stack(entropies)
    value, next_value = policy.value(hidden), target.value(torch.stack(target_hiddens))
    reward, terminated, truncated, valid = map(torch.stack, zip(*results, strict=True))
    return Trajectory(None, entropy, value, next_value, reward, terminated, truncated, valid, hidden)
