"""Playing a policy in a batched environment, real or imagined."""

from typing import NamedTuple

import torch
from torch import Tensor

from dreamloom.core.batched import BatchedEnv, Observation, Start, Step, rows_where
from dreamloom.policy.actor_critic import ActorCritic


class Carry(NamedTuple):
    """Where a policy stands between two steps."""

    observation: Observation
    state: Tensor  # before `observation` is read
    restart_state: Tensor  # what a row's state becomes when its episode restarts


class Trajectory(NamedTuple):
    """T steps of B rows; each tensor starts with [T, B]."""

    log_prob: Tensor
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
    """Show the policy the frames before the current one, leaving out those from before the episode."""
    state = policy.initial_state(len(start.mask))
    for t in range(start.mask.shape[1] - 1):
        _, advanced = policy({key: frames[:, t] for key, frames in start.frames.items()}, state)
        state = rows_where(start.mask[:, t], advanced, state)
    return Carry({key: frames[:, -1] for key, frames in start.frames.items()}, state, state)


def advance(carry: Carry, state: Tensor, step: Step) -> Carry:
    return Carry(step.observation, rows_where(step.first, carry.restart_state, state), carry.restart_state)


@torch.no_grad()
def act(policy: ActorCritic, env: BatchedEnv, carry: Carry, deterministic: bool = False) -> tuple[Step, Carry]:
    """One step, without learning."""
    hidden, state = policy(carry.observation, carry.state)
    distribution = policy.distribution(hidden)
    step = env.step(distribution.mode if deterministic else distribution.sample())
    return step, advance(carry, state, step)


def rollout(policy: ActorCritic, env: BatchedEnv, carry: Carry, steps: int) -> tuple[Trajectory, Carry]:
    """Play a window and keep the graph for learning from it.

    The heads are evaluated again afterwards, on all steps at once, which is cheaper to differentiate.
    """
    hiddens, actions, results, final_values = [], [], [], {}
    for t in range(steps):
        hidden, state = policy(carry.observation, carry.state)
        with torch.no_grad():
            action = policy.distribution(hidden).sample()
            step = env.step(action)
            if step.final is not None:
                final_values[t] = policy.value(policy(step.final, state)[0])
        carry = advance(carry, state, step)
        hiddens.append(hidden)
        actions.append(action)
        results.append((step.reward, step.terminated, step.truncated, step.valid))
    hidden = torch.stack([*hiddens, policy(carry.observation, carry.state)[0]])
    distribution, values = policy.distribution(hidden[:-1]), policy.value(hidden)
    next_value = torch.stack([final_values.get(t, values[t + 1]) for t in range(steps)])
    reward, terminated, truncated, valid = map(torch.stack, zip(*results, strict=True))
    log_prob, entropy = distribution.log_prob(torch.stack(actions)), distribution.entropy()
    trajectory = Trajectory(log_prob, entropy, values[:-1], next_value, reward, terminated, truncated, valid, hidden)
    return trajectory, carry._replace(state=carry.state.detach())
