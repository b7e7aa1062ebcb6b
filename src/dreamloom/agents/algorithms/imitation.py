"""A term for any policy's loss that imitates a run's demonstrations, as in DAPG (Rajeswaran et al., 2018)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from dreamloom.agents.agent import Agent
from dreamloom.agents.rollout import burn_in
from dreamloom.core.devices import to_device
from dreamloom.core.interfaces import LATENT, Metrics, Start
from dreamloom.core.seeds import seeded
from dreamloom.data.replay import ReplayBuffer
from dreamloom.training.learner import Loss

POOL, BATCH = 512, 64  # steps that are encoded whenever the replay buffer has grown, and that an update imitates
BURN_IN = 4  # frames, for a policy without a world model

Examples = tuple[Start, Tensor, Tensor]  # the policy's input, the demonstrated actions, and the term's weight


class Imitation:
    """The weight is `weight` × the demonstrations' share of the stored steps, so the agent can outgrow them."""

    def __init__(self, agent: Agent, replay: ReplayBuffer, weight: float) -> None:
        self.agent, self.replay, self.weight = agent, replay, weight
        self._stored = 0

    def added_to(self, sample: Callable[[int], Any], loss: Loss) -> tuple[Callable[[int], Any], Loss]:
        def total(batches: tuple[Any, Examples]) -> tuple[Tensor, Metrics]:
            (own, metrics), error = loss(batches[0]), self.error(batches[1])
            return own + batches[1][2] * error, metrics | {"imitation": error}

        return lambda size: (sample(size), self.sample()), total

    def sample(self) -> Examples:
        stored, shown = len(self.replay.transition_rows), self.replay.store.demonstrated.transitions
        if stored != self._stored:
            with seeded(stored):  # A resumed run encodes the same pool, and draws nothing else for it.
                self._stored, self._pool = stored, self._encode(torch.randperm(shown)[:POOL])
            self._weight = torch.tensor(self.weight * shown / stored, device=self.agent.device)
        rows = to_device(torch.randint(min(shown, POOL), (BATCH,)), self.agent.device)
        start, actions = tree_map(lambda each: each.index_select(0, rows), self._pool)
        return start, actions, self._weight

    def error(self, examples: Examples) -> Tensor:
        """Return the cross-entropy of discrete actions, or the squared error of sampled continuous ones."""
        policy, field, (start, actions, _) = self.agent.policy, self.agent.spec.action, examples
        carry = burn_in(policy, start)
        distribution = policy.distribution(policy(carry.observation, carry.state)[0])
        if field.classes:
            return -distribution.log_prob(field.argmax(actions)).mean()
        return (distribution.rsample() - actions).square().sum(1).mean()

    @torch.no_grad()
    def _encode(self, chosen: Tensor) -> tuple[Start, Tensor]:
        replay, target = self.replay, self.agent.target
        assert target is not None
        rows, model = replay.transition_rows[chosen.numpy()], target.world_model
        before, actions = replay.previous_row[rows], replay.arrivals(rows)[0]
        if target.policy.reads_latents and model is not None:
            return model.history(model.start(replay.batch_at(before, model.info.context))), actions
        seen, mask = replay.rows(before, BURN_IN)
        frames = {LATENT: replay.latents(seen)} if target.policy.reads_latents else replay.observations(seen)
        return tree_map(lambda each: to_device(each, target.device), Start(frames, torch.from_numpy(mask))), actions
