"""Proximal policy optimisation (Schulman et al., 2017) on imagined steps, with replayed ones beside them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.actor_critic import lambda_returns
from dreamloom.agents.algorithms.base import rounded_batch
from dreamloom.agents.algorithms.transitions import (
    Pooled,
    Segments,
    Transitions,
    concatenate,
    hidden_of,
    imagined_segments,
    real_segments,
)
from dreamloom.config.schema import Config
from dreamloom.config.typed import Fraction, Weight
from dreamloom.core.devices import choose_precision
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Metrics

CLIP = 0.3  # of the probability ratio
PASSES = 2  # over each pool


@dataclass(eq=False)
class Ppo(Pooled):
    """Fills a pool with the policy's imagined rollouts and with replayed steps, and trains on it in minibatches.

    Replayed steps keep the critic right where the model is not. Since an older policy took them, the actor learns
    only from those that did better than expected, as in self-imitation (Oh et al., 2018).

    Args:
        return_lambda: The λ of the λ-returns.
        value_weight: The weight of the critic's loss.
        entropy_weight: The weight of the entropy bonus.
        replayed_share: The share of a pool that is replayed steps.
        termination_penalty: Subtracted from a terminal reward, so that the policy learns to survive before it can
            score.
    """

    return_lambda: Fraction = 0.95
    value_weight: Weight = 1.0
    entropy_weight: Weight = 0.001
    replayed_share: Fraction = 0.0
    termination_penalty: Weight = 0.0

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        super().check(config, agent)
        if not hasattr(agent.policy, "unit") or agent.policy.initial_state(1).numel():
            raise UserError(
                "agent.algorithm=ppo needs a policy without memory, whose critic has a `unit`, such as sprites. "
                "Set that or agent.algorithm=imagination, or use the recipe 'atari-objects'."
            )

    def _sample(self, size: int) -> Transitions:
        batches = math.ceil(self.pool_size / size)
        if not self._batches_left:
            device = self.agent.device
            bf16 = choose_precision(self.config.training.precision, device) == "bf16"
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16), torch.inference_mode():
                self._pool = self._make_pool(self._scaled_batch(self.pool_size))
            self._batches_left = PASSES * batches
        self._batches_left -= 1
        order = self._pool["order"]
        size = rounded_batch(len(order) / (PASSES * batches), size)
        rows = order[(torch.arange(size, device=order.device) + size * self._batches_left) % len(order)]
        return {name: value.index_select(0, rows) for name, value in self._pool.items() if name != "order"}

    def _make_pool(self, size: int) -> Transitions:
        settings, agent = self.config.agent, self._behaviour
        replayed = min(round(size * self.replayed_share), size - 1)
        starts = self._sample_starts(math.ceil((size - replayed) / settings.horizon))
        parts = [self._scored(imagined_segments(agent, starts, settings.horizon, settings.uncertainty_penalty))]
        if replayed:
            parts.append(self._scored(real_segments(agent, self.replay, replayed, settings.horizon)))
        imagined = parts[0]["advantage"][parts[0]["counted"]]
        parts[0]["advantage"] -= imagined.mean()
        for part in parts[1:]:
            part["advantage"] = part["advantage"].relu()
        pool = concatenate(parts)
        rows = pool.pop("counted").nonzero()[:, 0]
        scale = agent.policy.adapt(pool["features"], pool.pop("outcome")[rows])
        pool["advantage"] /= imagined.std(correction=0) + 1e-2 * scale
        return pool | {"order": torch.cat([rows[torch.randperm(len(rows), device=rows.device)] for _ in range(PASSES)])}

    def _scored(self, segments: Segments) -> Transitions:
        settings, policy = self.config.agent, self.agent.policy
        features = self.target.world_model.features(
            {name: each.flatten(0, 1) for name, each in segments.states.items()}
        )
        hidden = segments.hidden
        if hidden is None:
            hidden = hidden_of(policy, features).unflatten(0, (len(segments.rewards), -1))
        value, rewards, ended = policy.value(hidden), segments.rewards.T, segments.continues.T == 0
        rewards = rewards - self.termination_penalty * ended.float()
        later, never = value.T[1:] * segments.continues.T, torch.zeros_like(ended)
        returns = lambda_returns(rewards, later, ended, never, settings.gamma, self.return_lambda).T
        field = self.agent.spec.action
        action = field.argmax(segments.actions) if field.classes else segments.actions
        rows = {
            "action": action,
            "log_prob": policy.distribution(hidden[:, :-1]).log_prob(action),
            "return": returns,
            "advantage": returns - value[:, :-1],
            "outcome": lambda_returns(rewards, 0 * later, ended, never, settings.gamma, 1.0).T,
            "counted": segments.counted,
        }
        # A row for the last state, which is not counted, spares a copy of the features.
        rows = {name: torch.cat([each, torch.zeros_like(each[:, :1])], 1).flatten(0, 1) for name, each in rows.items()}
        return rows | {"features": features}

    def _loss(self, batch: Transitions) -> tuple[Tensor, Metrics]:
        policy = self.agent.policy
        hidden = hidden_of(policy, batch["features"])
        distribution, advantage = policy.distribution(hidden), batch["advantage"]
        ratio = (distribution.log_prob(batch["action"]) - batch["log_prob"]).clamp(max=2).exp()
        actor = -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
        value = ((policy.value(hidden) - batch["return"]) / policy.unit).square().mean()
        entropy = distribution.entropy().mean()
        metrics = {
            "actor": actor,
            "value": value,
            "return": batch["return"].mean(),
            "entropy_bits": entropy / math.log(2),
        }
        return actor + self.value_weight * value - self.entropy_weight * entropy, metrics
