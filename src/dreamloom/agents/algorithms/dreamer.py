"""DreamerV3 (Hafner et al., 2023): one update trains the world model on replay, and the policy on its imagination."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor

from dreamloom.agents.agent import Agent
from dreamloom.agents.algorithms.actor_critic import lambda_returns
from dreamloom.agents.algorithms.base import Algorithm, Stage
from dreamloom.agents.rollout import masked
from dreamloom.config.schema import Config
from dreamloom.config.typed import Fraction, Limit, Positive, Weight
from dreamloom.config.updates import global_batch_size, update_config
from dreamloom.core.errors import UserError
from dreamloom.core.interfaces import Metrics, State, Streams
from dreamloom.core.launch import launched_processes
from dreamloom.data.streams import StreamReplay
from dreamloom.training.learner import Objective

RANGE_RATE, PERCENTILE = 0.01, 0.05  # of the running range of returns, from that percentile to its mirror image
MAX_ROUNDS = 400  # Each indexes the whole store, so a long run has longer rounds.


@dataclass(eq=False)
class Dreamer(Algorithm):
    """Plays and updates in turn, so that each real step is replayed `replay_ratio` times.

    Args:
        replay_ratio: The replayed frames for each real step. It replaces `world_model_updates` and `policy_updates`.
        return_lambda: The λ of the λ-returns.
        entropy_weight: The weight of the entropy bonus.
        replayed_value_weight: The weight of the critic's loss on replayed states, which also trains the world model.
    """

    replay_ratio: Annotated[Positive, Limit(2**16)] = 256.0
    return_lambda: Fraction = 0.95
    entropy_weight: Weight = 3e-4
    replayed_value_weight: Weight = 0.3
    needs_world_model = capturable = takes_turns = True
    acts_with_averages = False

    def __post_init__(self) -> None:
        super().__post_init__()
        config, self._model, self._policy = self.config, self.agent.world_model, self.agent.policy
        rows = self.replay.store.rows + (0 if config.dataset.is_set else config.env.steps)
        example = self._model.initial_state(1, {})
        self._streams = StreamReplay(self.replay, self._model.info.sequence_length, example, rows)
        compiles = config.training.compiles(self.agent.device.type)
        self._compiled = functools.cache(lambda part: torch.compile(part, dynamic=False) if compiles else part)
        self._imagined_return = torch.zeros((), device=self.agent.device)

    @classmethod
    def check(cls, config: Config, agent: Agent) -> None:
        super().check(config, agent)
        trained_by = getattr(agent.policy, "trained_by", None) if agent.policy else "dreamer"
        if not hasattr(agent.world_model, "stream_loss") or trained_by != "dreamer":
            raise UserError("agent.algorithm=dreamer needs stage_2.target=rssm and policy.target=dreamer. Set both.")

    @classmethod
    def unused_keys(cls, config: Config) -> list[str]:
        rounds = "agent.replay_ratio" if config.dataset.is_set else "agent.world_model_updates"
        batches = ("policy.training.*batch_size", "policy.training.grad_accum_steps")  # The model's batch serves both.
        return [rounds, "agent.policy_updates", "agent.catch_up", *batches]

    def objectives(self) -> list[Objective]:
        objective = Objective(
            "world_model",
            self._model,
            *self._with_imitation(self._streams.sample, self._loss),
            self.config.agent.world_model_updates,
            compilable=False,
            shardable=False,
            capturable=self.is_capturable(self.agent),
            also_trains=("policy",) * bool(self._policy),
        )
        return [objective]

    def stages(self, round: int, env_steps: int) -> list[Stage]:
        """Return a warm-up, and then rounds that play and learn. Offline, a round is `world_model_updates`."""
        config, names = self.config, ("world_model",)
        if not (stages := super().stages(round, env_steps)):
            return []
        if config.dataset.is_set:
            return [Stage("world_model", config.agent.world_model_updates, names, saves=False)]
        frames = global_batch_size(update_config(config, "stage_2"), launched_processes()) * self._streams.length
        rate = self.replay_ratio / frames
        if round == 0:  # Demonstrations are replayed at the same ratio, before the agent first acts.
            return [
                stages[0],
                Stage("world_model", math.ceil(rate * self.replay.store.demonstrated.transitions), names),
            ]
        steps = min(max(stages[0].amount, config.env.steps // MAX_ROUNDS), config.env.steps - env_steps)
        return [Stage("learn", steps, names, "agent", saves=round == 1, updates_per_step=rate)]

    def round_metrics(self) -> dict[str, float]:
        trained = self.position.round or self.config.dataset.is_set
        return {"imagined_return": self._imagined_return.item()} if trained else {}

    def state_dict(self) -> dict[str, Any]:
        return {"streams": self._streams.state_dict(), "imagined_return": self._imagined_return}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streams.load_state_dict(state["streams"])
        self._imagined_return.copy_(state["imagined_return"])

    def _loss(self, streams: Streams) -> tuple[Tensor, Metrics]:
        """Return the world model's loss, plus the critic's and the actor's on rollouts from each replayed state."""
        model, compiled = self._model, self._compiled
        loss, metrics, states = model.stream_loss(streams, compiled)
        self._streams.remember(streams, states)
        if self._policy is None:
            return loss, metrics
        starts = {name: value.flatten(0, 1) for name, value in states.items()}
        imagined, actions, allowed = self._imagine({name: value.detach() for name, value in starts.items()})
        replayed = model.features(starts)[:, 0]
        critic, returns, advantages, weights, rewards = compiled(self._critic_loss)(imagined, replayed, streams)
        with torch.no_grad():
            ordered, tail = returns.flatten().sort().values, int(PERCENTILE * returns.numel())
            self._policy.return_range.lerp_(ordered[-1 - tail] - ordered[tail], RANGE_RATE)
            advantages = advantages / self._policy.return_range.clamp(min=1)
            self._imagined_return.copy_(rewards)
        actor, entropy = compiled(self._actor_loss)(imagined[:-1], actions, allowed, advantages, weights)
        metrics |= {"critic": critic, "actor": actor, "return": ordered.mean(), "entropy_bits": entropy / math.log(2)}
        return loss + critic + actor, metrics

    @torch.no_grad()
    def _imagine(self, state: State) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the features [H + 1, N, D] of rollouts from N states, and their H actions and action masks."""
        device = self.agent.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        weights, steps = self._model.transition_weights(dtype), []
        for _ in range(self.config.agent.horizon):
            state, *step = self._compiled(self._imagine_step)(weights, state, dtype)
            steps.append(step)
        torch.clear_autocast_cache()  # The actor's weights were cast without gradients.
        features, actions, masks = zip(*steps, strict=True)
        features = (*features, self._model.features(state)[:, 0].to(dtype))
        return torch.stack(features), torch.stack(actions), None if masks[0] is None else torch.stack(masks)

    def _imagine_step(self, weights: Any, state: State, dtype: torch.dtype) -> tuple[State, Tensor, Tensor, Any]:
        model, field = self._model, self.agent.spec.action
        features = model.features(state)[:, 0].to(dtype)
        allowed = model.allowed(features)
        action = masked(self._policy.distribution(features), allowed).sample()
        return model.transition(weights, state, field.features(field.clip(action))), features, action, allowed

    def _critic_loss(self, imagined: Tensor, replayed: Tensor, streams: Streams) -> tuple[Tensor, ...]:
        """Return the loss, then the λ-returns, advantages and weights [H, N], and the mean imagined sum of rewards.

        On imagined states the critic fits the λ-return and its own EMA's value. On replayed ones it fits the λ-return
        of the real rewards, bootstrapped from the imagined returns, and that gradient also shapes the latent.
        """
        policy, gamma = self._policy, self.config.agent.gamma
        logits = policy.critic(imagined)
        with torch.no_grad():
            value, slow = policy.bins.mean(logits), self.target.policy.value(imagined[:-1])
            rewards, ends = (each.view(value[1:].shape) for each in self._model.outcomes(imagined[1:].flatten(0, 1)))
            never = torch.zeros_like(ends, dtype=torch.bool)
            returns = lambda_returns(rewards, value[1:], ends, never, gamma, self.return_lambda)
            alive = torch.cat([1 - streams.terminated.view(1, -1).float(), 1 - ends[:-1]]).cumprod(0)
            weights = alive * gamma ** torch.arange(len(alive), device=alive.device)[:, None]
            known = ~streams.first[1:] & ~streams.terminated[:-1] & streams.rewarded[1:]
            later, cut = returns[0].view(streams.first.shape)[1:], streams.first.roll(-1, 0)[1:]
            real = lambda_returns(streams.rewards[1:], later, streams.terminated[1:], cut, gamma, self.return_lambda)
        errors = policy.bins.loss(logits[:-1], torch.stack([returns, slow], 2)).sum(2)
        real_errors = policy.bins.loss(policy.critic(replayed.unflatten(0, streams.first.shape)[:-1]), real)
        loss = (weights * errors).mean() + self.replayed_value_weight * (known * real_errors).mean()
        return loss, returns, returns - value[:-1], weights, (alive * rewards).sum(0).mean()

    def _actor_loss(
        self, imagined: Tensor, actions: Tensor, allowed: Any, advantages: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return REINFORCE's loss with an entropy bonus, and the mean entropy."""
        distribution = masked(self._policy.distribution(imagined), allowed)
        entropy = distribution.entropy()
        loss = -(weights * (distribution.log_prob(actions) * advantages + self.entropy_weight * entropy)).mean()
        return loss, entropy.detach().mean()
