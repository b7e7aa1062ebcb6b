"""Soft actor-critic on the world model's latents, with replayed transitions and a novelty bonus."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.base import Stage
from dreamloom.agents.algorithms.transitions import (
    ALLOWED,
    NEXT,
    Pooled,
    Transitions,
    concatenate,
    features,
    real_segments,
    state_of,
)
from dreamloom.agents.imagined_env import penalised
from dreamloom.agents.policies.soft_actor_critic import SoftActorCritic
from dreamloom.config.schema import Config
from dreamloom.config.typed import LargeCount, Length, Limit, Natural, Positive, Share, Weight
from dreamloom.config.updates import update_config
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Metrics, State
from dreamloom.nn.distributions import MultiCategorical

POOL_UPDATES = 256  # the most updates that one pool serves
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-4, 10.0
REFERENCES, REFERENCE_GROUPS = 1024, 2
SUCCESSES, VARIED_REWARDS = 4, 1000  # Either count halves the bonus.
MAX_HALVINGS = 6
MAX_NARROWING = 4  # The action spread ends at this many times less than it began.


class Improvement(NamedTuple):
    """Each entry is [B]."""

    value: Tensor  # of the state under the policy, from the target critics
    objective: Tensor  # which the actor maximises
    entropy: Tensor
    target_entropy: Tensor | float


@dataclass(eq=False)
class OffPolicy(Pooled):
    """Each round encodes a pool of stored transitions with the world model's EMA, and updates the policy on it.

    Args:
        return_steps: The n of the critics' n-step targets.
        expansion_steps: The imagined steps in the value of a state, for continuous actions.
        pessimism: The share of the twin critics' difference that is subtracted from their mean. 0.5 is their minimum.
        action_spread: The target entropy is that of a uniform choice within this share of each action's range, or among
            the best class and this share of the others.
        spread_halving_steps: With continuous actions, the spread after n stored steps is `action_spread` / (1 + n /
            this), and at least a quarter of `action_spread`. The critics value the noisy policy, so lasting noise hides
            every strategy that needs precision.
        huber_delta: The critics' error beyond which their loss is linear, relative to the rewards' scale. With a small
            one they overlook rare, large losses, such as a fall.
        exploration_bonus: The standard deviation of the novelty bonus at the start, relative to the rewards' scale.
    """

    return_steps: Length = 3
    expansion_steps: Annotated[Natural, Limit(64)] = 0
    pessimism: Weight = 0.25
    action_spread: Share = 0.3  # sets the target entropy
    spread_halving_steps: LargeCount | None = None
    huber_delta: Positive = 3.0
    exploration_bonus: Weight = 0.0
    capturable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        # A tensor, since a CUDA graph would keep a Python number.
        self._spread = torch.tensor(self.action_spread, device=self.agent.device)

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        super().check(config, agent)
        if not isinstance(agent.policy, SoftActorCritic):
            raise UserError(
                "agent.algorithm=off_policy trains action values. Set policy.target=soft_actor_critic, "
                "or use the recipe 'control-imagination'."
            )

    def stages(self, round: int, env_steps: int) -> list[Stage]:
        """Return short rounds, which leave checkpoints to the clock."""
        stages = super().stages(round, env_steps)
        if stages and round == 0:
            stages[-1] = stages[-1]._replace(amount=stages[-1].amount * self.config.agent.catch_up)
        return [stage._replace(saves=round == 0) for stage in stages]

    def _sample_starts(self, size: int) -> State:
        return state_of(real_segments(self.target, self.replay, size).transitions(1, 1.0))

    def _sample(self, size: int) -> Transitions:
        if not self._batches_left:
            updates = self.config.agent.policy_updates
            updates = math.ceil(updates / math.ceil(updates / POOL_UPDATES))
            self._batches_left = updates * update_config(self.config, "policy").grad_accum_steps
            self._pool = self._make_pool(min(self.pool_size, 2 * size * self._batches_left))
        self._batches_left -= 1
        narrowing = 1 + len(self.replay.transition_rows) / (self.spread_halving_steps or math.inf)
        self._spread.fill_(self.action_spread / min(narrowing, MAX_NARROWING))
        rows = torch.randint(len(self._pool["reward"]), (size,), device=self.agent.device)
        return {name: value.index_select(0, rows) for name, value in self._pool.items()}

    @torch.no_grad()
    def _make_pool(self, size: int) -> Transitions:
        agent, scale = self._behaviour, self.agent.policy.reward_scale
        rewards, terminated = self.replay.outcomes()
        # The root mean square, but at least a tenth of that of the nonzero rewards, which may be very rare.
        total, nonzero = float((rewards.astype(float) ** 2).sum()), (rewards != 0).sum()
        scale.fill_(math.sqrt(total / min(len(rewards), 100 * nonzero)) if nonzero else 1.0)
        real = real_segments(agent, self.replay, size)
        if bonus := self.exploration_bonus * remaining_share(rewards, terminated):
            # The bonus has a mean of zero, or else the agent would avoid a goal that ends the episode.
            reached = features(agent, {name: value[:, 1:].flatten(0, 1) for name, value in real.states.items()})
            novelties = novelty(reached, reached[real.counted.flatten()]).view_as(real.rewards)
            real = real._replace(rewards=real.rewards + bonus * scale * novelties)
        pool = real.transitions(self.return_steps, self.config.agent.gamma)
        return pool | {"reward": pool["reward"] / scale}

    def _loss(self, batch: Transitions) -> tuple[Tensor, Metrics]:
        """Return the sum of the critics', the actor's and the temperature's losses.

        The critics' target is r + γⁿ·V(s′), where V is the actor's objective without its entropy. So one pass over
        s′ serves both. The actor also trains on a quarter of the states s, since an episode's first is never an s′.
        """
        policy, size = self.agent.policy, len(batch["reward"])
        now, later = state_of(batch), state_of(batch, NEXT)
        states = concatenate([later, {name: value[: -(-size // 4)] for name, value in now.items()}])
        value, objective, entropy, wanted = (self._discrete_actor if policy.action.classes else self._continuous_actor)(
            states
        )
        target = torch.addcmul(batch["reward"], batch["discount"], value[:size].detach())
        q = policy.q(features(self.agent, now), batch["action"])
        weight = F.pad((batch["discount"] > 0).float(), (0, len(value) - size), value=1.0)
        weight = weight / weight.sum()
        metrics = {
            "critic": F.huber_loss(q, target.expand_as(q), delta=self.huber_delta),
            "actor": -(objective * weight).sum(),
        }
        surplus = ((entropy - wanted).detach() * weight).sum()
        loss = metrics["critic"] + metrics["actor"] + policy.log_temperature * surplus
        return loss, metrics | {
            "value": q.mean() * policy.reward_scale,
            "entropy_bits": (entropy * weight).sum() / math.log(2),
            "temperature": policy.log_temperature.exp(),
        }

    def _continuous_actor(self, state: State) -> Improvement:
        """Expand the value by `expansion_steps` differentiable imagined steps, as in SVG (Amos et al., 2021).

        The target entropy is that of a uniform distribution over the current spread of each action's range.
        """
        policy, target, model = self.agent.policy, self.target.policy, self.target.world_model
        value: Any = 0.0
        weight: Any = 1.0
        entropies = []
        for step in range(self.expansion_steps + 1):
            hidden = model.features(state).flatten(1).float()
            distribution = policy.distribution(hidden)
            action = distribution.rsample()
            entropies.append(-distribution.log_prob(action) * weight)
            action = policy.action.clip(action) if policy.action.limits else action
            if step < self.expansion_steps:
                prediction, state = penalised(model.imagine, self.config.agent.uncertainty_penalty)(state, action)
                value = value + weight * prediction.reward / policy.reward_scale
                weight = weight * self.config.agent.gamma * (1 - prediction.termination)
        value = value + weight * self._lower_bound(target.q(hidden, action))
        objective = value + self._temperature() * sum(entropies)
        return Improvement(value, objective, entropies[0], policy.action.width * (2 * self._spread).log())

    def _discrete_actor(self, state: State) -> Improvement:
        """Fit the actor to softmax(Q / α) by cross-entropy, whose gradient does not vanish for an unlikely action.

        The target entropy is that of a uniform choice between the best action and `action_spread` of the others.
        """
        policy, target = self.agent.policy, self.target.policy
        hidden, allowed = features(self.target, state), state.get(ALLOWED)
        classes = policy.action.classes
        with torch.no_grad():
            baseline, advantages = target.advantages(hidden)
            best = MultiCategorical(advantages.mean(0) / self._temperature(), classes).masked(allowed)
            probabilities = torch.cat(best.log_probs, 1).exp()
            value = self._lower_bound(baseline + (advantages * probabilities).sum(2))
            counts = torch.ones_like(probabilities) if allowed is None else allowed.float()
            wanted = sum((self.action_spread * (part.sum(1) - 1)).log1p() for part in counts.split(list(classes), 1))
        log_probs = torch.cat(policy.distribution(hidden).masked(allowed).log_probs, 1)
        return Improvement(value, (probabilities * log_probs).sum(1), best.entropy(), wanted)

    def _lower_bound(self, q: Tensor) -> Tensor:
        """Return the twins' mean minus `pessimism` × their difference. At 0.5 that is their minimum."""
        return q.mean(0) - self.pessimism * (q[0] - q[1]).abs()

    def _temperature(self) -> Tensor:
        return self.agent.policy.log_temperature.detach().exp().clamp(MIN_TEMPERATURE, MAX_TEMPERATURE)


def novelty(features: Tensor, seen: Tensor) -> Tensor:
    """Return the distance from each of `features` [N, D] to its nearest neighbours in `seen`, standardised.

    This is a particle estimate of surprise, as in RE3 (Seo et al., 2021). It has no weights that could go stale.
    """
    references = seen[torch.randint(len(seen), (REFERENCES,), device=seen.device)]
    nearest = [
        torch.addmm(references.square().sum(1), part, references.T, alpha=-2)
        .view(len(part), REFERENCE_GROUPS, -1)
        .amin(2)
        for part in features.split(1024)
    ]
    distance = (torch.cat(nearest) + features.square().sum(1, keepdim=True)).clamp(min=0).sqrt().mean(1)
    return ((distance - distance.mean()) / distance.std(correction=0).clamp(min=1e-2)).clamp(max=5)


def remaining_share(rewards: np.ndarray, terminated: np.ndarray) -> float:
    """Return the share of the bonus that is left after these transitions, from 1 to 0.

    A success is a streak of positive rewards above the median. Where the usual step costs or pays reward, an ending
    counts too: it changes the return, so the agent has something to learn from.
    """
    usual = np.median(rewards)
    rewarded = rewards > max(usual, 0)
    continued = np.pad(rewarded & ~terminated, (1, 0))[:-1]
    successes = (rewarded & ~continued) | (terminated & (usual != 0))
    halvings = float(successes.sum() / SUCCESSES + (rewards != usual).sum() / VARIED_REWARDS)
    return 0.5**halvings if halvings < MAX_HALVINGS else 0.0
