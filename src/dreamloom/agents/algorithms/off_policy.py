"""Soft actor-critic on the world model's latents, with critics that learn from replayed transitions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.novelty import remaining_share
from dreamloom.agents.algorithms.pooled import Pooled
from dreamloom.agents.algorithms.schedule import Stage
from dreamloom.agents.algorithms.soft_losses import continuous_actor, discrete_actor
from dreamloom.agents.algorithms.transitions import (
    ALLOWED,
    NEXT,
    Transitions,
    choose,
    concatenate,
    features,
    real_segments,
    state_of,
    with_bonus,
)
from dreamloom.agents.policies.soft_actor_critic import SoftActorCritic
from dreamloom.config.schema import Config
from dreamloom.config.updates import update_config
from dreamloom.core.batched import Metrics
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import State

POOL_UPDATES = 256  # the most updates that one pool serves


class OffPolicy(Pooled):
    """Each round encodes a pool of stored transitions with the world model's EMA, and updates the policy on it."""

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        if agent.world_model is None:
            raise UserError("agent.algorithm=off_policy needs a world model. Drop agent.model_free.")
        if not isinstance(agent.policy, SoftActorCritic):
            raise UserError("agent.algorithm=off_policy trains action values. Set policy.target=soft_actor_critic.")

    def stages(self, round: int, env_steps: int) -> list[Stage]:
        """Return short rounds, which leave checkpoints to the clock. A policy from `policy.ckpt` also plays round 0."""
        stages = super().stages(round, env_steps)
        if stages and round == 0:
            stages[-1] = stages[-1]._replace(amount=stages[-1].amount * self.config.agent.catch_up)
            if self.config.policy.ckpt:
                stages[0] = Stage("collect", stages[0].amount, collect="agent")
        return [stage._replace(saves=round == 0) for stage in stages]

    def _starts(self, size: int) -> State:
        return state_of(real_segments(self.target, self.replay, size).transitions(1, 1.0))

    def _sample(self, size: int) -> Transitions:
        if not self._batches_left:
            updates = self.config.agent.policy_updates
            updates = math.ceil(updates / math.ceil(updates / POOL_UPDATES))
            self._batches_left = updates * update_config(self.config, "policy").grad_accum_steps
            self._pool = self._make_pool(min(self.config.agent.pool_size, 2 * size * self._batches_left))
        self._batches_left -= 1
        return choose(self._pool, size)

    @torch.no_grad()
    def _make_pool(self, size: int) -> Transitions:
        settings, agent, scale = self.config.agent, self._behaviour, self.agent.policy.reward_scale
        rewards, terminated = self.replay.outcomes()
        # The root mean square, but at least a tenth of that of the nonzero rewards, which may be very rare.
        total, nonzero = float((rewards.astype(float) ** 2).sum()), (rewards != 0).sum()
        scale.fill_(math.sqrt(total / min(len(rewards), 100 * nonzero)) if nonzero else 1.0)
        real = real_segments(agent, self.replay, size)
        if bonus := settings.exploration_bonus * remaining_share(rewards, terminated):
            real = with_bonus(agent, real, bonus * scale)
        pool = real.transitions(settings.return_steps, settings.gamma)
        return pool | {"reward": pool["reward"] / scale}

    def _loss(self, batch: Transitions) -> tuple[Tensor, Metrics]:
        """Return the sum of the critics', the actor's and the temperature's losses.

        The critics' target is r + γⁿ·V(s′), where V is the actor's objective without its entropy. So one pass over
        s′ serves both. The actor also trains on a quarter of the states s, since an episode's first is never an s′.
        """
        policy, size = self.agent.policy, len(batch["reward"])
        now, later = state_of(batch), state_of(batch, NEXT)
        states = concatenate([later, {name: value[: -(-size // 4)] for name, value in now.items()}])
        value, objective, entropy, wanted = self._improve(states)
        target = torch.addcmul(batch["reward"], batch["discount"], value[:size].detach())
        q = policy.q(features(self.agent, now), batch["action"])
        weight = F.pad((batch["discount"] > 0).float(), (0, len(value) - size), value=1.0)
        weight = weight / weight.sum()
        metrics = {
            "critic": F.huber_loss(q, target.expand_as(q), delta=3.0),
            "actor": -(objective * weight).sum(),
        }
        surplus = ((entropy - wanted).detach() * weight).sum()
        loss = metrics["critic"] + metrics["actor"] + policy.log_temperature * surplus
        return loss, metrics | {
            "value": q.mean() * policy.reward_scale,
            "entropy_bits": (entropy * weight).sum() / math.log(2),
            "temperature": policy.log_temperature.exp(),
        }

    def _improve(self, state: State) -> tuple[Tensor, Tensor, Tensor, Tensor | float]:
        settings, policy, target = self.config.agent, self.agent.policy, self.target
        if policy.action.classes:
            return discrete_actor(policy, target.policy, features(target, state), state.get(ALLOWED), settings)
        return continuous_actor(policy, target.policy, target.world_model, state, settings)
