"""Q(λ) on imagined and replayed steps together, as in Dyna (Sutton, 1990)."""

import math

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.algorithms.pooled import Pooled
from dreamloom.algorithms.transitions import Segments, Transitions, concatenate, imagined_segments, real_segments
from dreamloom.config.schema import Config
from dreamloom.core.batched import LATENT, Metrics
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import State
from dreamloom.policy.sprite_q import SpriteQ


class Dyna(Pooled):
    """Computes the returns of a pool once, and then trains on each of its steps once, so it needs no target network.

    Imagined steps try actions that the agent never took. Replayed ones keep the values right where the model is not.
    """

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        if agent.world_model is None:
            raise UserError("agent.algorithm=dyna needs a world model. Drop agent.model_free.")
        if not isinstance(agent.policy, SpriteQ):
            raise UserError("agent.algorithm=dyna trains action values. Set policy.target=sprite_q.")

    def _starts(self, size: int) -> State:
        model = self.target.world_model
        return model.start(self.replay.sample_contexts(size, model.info.context))

    def _sample(self, size: int) -> Transitions:
        if not self._batches_left:
            self._batches_left = math.ceil(self.config.agent.pool_size / size)
            self._pool = self._make_pool(size * self._batches_left)
        self._batches_left -= 1
        rows = (torch.arange(size, device=self.agent.device) + size * self._batches_left) % len(self._pool["order"])
        rows = self._pool["order"][rows]
        return {name: self._pool[name].index_select(0, rows) for name in ("features", "action", "return")}

    @torch.no_grad()
    def _make_pool(self, size: int) -> Transitions:
        settings, agent, parts = self.config.agent, self._behaviour, []
        imagined = round(size * settings.imagined_share)
        if imagined:
            starts = self._starts(math.ceil(imagined / settings.horizon))
            parts.append(self._with_returns(imagined_segments(agent, starts, settings.horizon)))
        if imagined < size:
            parts.append(self._with_returns(real_segments(agent, self.replay, size - imagined, settings.horizon)))
        pool = concatenate(parts)
        rows = pool.pop("counted").nonzero()[:, 0]
        agent.policy.adapt(pool.pop("hidden")[rows], pool.pop("outcome")[rows])
        return pool | {"order": rows[torch.randperm(len(rows), device=rows.device)]}

    def _with_returns(self, segments: Segments) -> Transitions:
        settings, policy, size = self.config.agent, self.agent.policy, segments.rewards.shape[1]
        features = self.target.world_model.features(
            {name: each.flatten(0, 1) for name, each in segments.states.items()}
        )
        hidden = segments.hidden
        if hidden is None:
            hidden = policy({LATENT: features}, policy.initial_state(len(features)))[0].unflatten(0, (-1, size + 1))
        q = policy.q(hidden[:, :-1], segments.actions)
        zeros = torch.zeros_like(policy.value(hidden))
        rows = {
            "action": segments.actions,
            "return": q_lambda_returns(segments, policy.value(hidden), q, settings.gamma, settings.return_lambda),
            "outcome": q_lambda_returns(segments, zeros, zeros[:, 1:], settings.gamma, 1.0),
            "counted": segments.counted,
        }
        # A row for the last state, which is not counted, spares a copy of the features.
        rows = {name: torch.cat([each, torch.zeros_like(each[:, :1])], 1).flatten(0, 1) for name, each in rows.items()}
        return rows | {"features": features, "hidden": hidden.flatten(0, 1)}

    def _loss(self, batch: Transitions) -> tuple[Tensor, Metrics]:
        policy = self.agent.policy
        hidden = policy({LATENT: batch["features"]}, policy.initial_state(len(batch["action"])))[0]
        q = policy.q(hidden, batch["action"])
        error = ((q - batch["return"]) / policy.unit).square().mean()
        entropy = policy.distribution(hidden).entropy().mean()
        return error, {
            "critic": error,
            "value": q.mean(),
            "entropy_bits": entropy / math.log(2),
            "gap": policy.gap,
            "unit": policy.unit,
        }


def q_lambda_returns(segments: Segments, value: Tensor, q: Tensor, gamma: float, lambda_: float) -> Tensor:
    """Return G = r + γ(v′ + λ(G′ − q′)) for [B, T] steps, from the values [B, T + 1] and those of the actions taken.

    Subtracting q′ corrects for an action that the policy would not take (Harutyunyan et al., 2016).
    """
    discounts, returns = gamma * segments.continues, []
    own, carried = segments.rewards + discounts * value[:, 1:], torch.zeros_like(q[:, 0])
    for t in reversed(range(q.shape[1])):
        returns.append(torch.addcmul(own[:, t], discounts[:, t], carried))
        carried = lambda_ * (returns[-1] - q[:, t])
    return torch.stack(returns[::-1], 1)
