"""The language agent's training objectives: supervised learning and GRPO."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dreamloom.config.schema import Config
from dreamloom.core.batched import Metrics
from dreamloom.core.distributed import Distributed
from dreamloom.core.seeds import derive_seed
from dreamloom.language import grpo
from dreamloom.language.agent import GenerationConfig, Reply
from dreamloom.language.dialogue import DialogueRunner, Episode
from dreamloom.language.reference import ReferencePolicy

TRAINING_SEEDS = range(2**30, 2**31)  # Held-out problems have seeds below these.


class ProblemSampler:
    """Samples training problems. Ranks take consecutive slices of one seed sequence, which covers a task evenly."""

    def __init__(self, runner: DialogueRunner, config: Config, dist: Distributed) -> None:
        self.runner, self.config, self.dist = runner, config, dist
        self._drawn = self._turns = 0

    def draw(self, count: int) -> tuple[list[int], random.Random]:
        """Return the next problem seeds, and the random generator for their episodes."""
        seed, first = self.config.training.global_seed, self._drawn + self.dist.rank * count
        self._drawn += self.dist.size * count
        start = derive_seed(seed, "problems") + first
        seeds = [TRAINING_SEEDS[(start + index) % len(TRAINING_SEEDS)] for index in range(count)]
        return seeds, random.Random(derive_seed(seed, "practice", first))

    def groups(
        self, seeds: Sequence[int], size: int, decoding: GenerationConfig | None, rng: random.Random
    ) -> list[list[Episode]]:
        """Run `size` episodes of each problem, with the model or, if `decoding` is None, random legal actions."""
        repeated = [seed for seed in seeds for _ in range(size)]
        if decoding is None:
            episodes = self.runner.play_random(repeated, "training", rng)
        else:
            episodes = self.runner.play(repeated, "training", decoding, [rng.getrandbits(32) for _ in repeated])
        return [self.count_turns(episodes[start : start + size]) for start in range(0, len(episodes), size)]

    def count_turns(self, episodes: list[Episode]) -> list[Episode]:
        self._turns += sum(len(episode.turns) for episode in episodes)
        return episodes

    def state_dict(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "turns": sum(self.dist.gather(self._turns))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drawn, self._turns = state["drawn"], state["turns"] * self.dist.is_main


class Supervised:
    """Cross-entropy on the task's expert replies or, if it has none, on the best of N sampled episodes."""

    def __init__(self, sampler: ProblemSampler) -> None:
        self.sampler, self.runner, self.config = sampler, sampler.runner, sampler.config
        self.module: nn.Module = self.runner.agent.weaver
        self.useful_samples = 0  # those that gave a gradient

    def batch(self, size: int) -> list[Reply]:
        seeds, rng = self.sampler.draw(size)
        episodes = self.sampler.count_turns(self.runner.play_with(seeds, "training", lambda env: env.expert()))
        seeds = [episode.seed for episode in episodes if not episode.turns]
        for decoding in (None, in_training(self.config, self.config.grpo.temperature)):
            groups = self.sampler.groups(seeds, self.config.memory.attempts, decoding, rng)
            episodes += filter(None, map(_best, groups))
            seeds = [group[0].seed for group in groups if not group[0].turns]
        decoding = in_training(self.config)
        replies = [reply for each in episodes for reply in self.runner.targets(each, decoding, rng)]
        self.useful_samples += len(replies)
        return replies

    def loss(self, replies: list[Reply]) -> tuple[Tensor, Metrics]:
        loss = _zero_loss(self.module)
        if replies:
            loss = loss - torch.cat(self.runner.agent.token_log_probs(replies)).mean()
        return loss, {"replies": loss.new_tensor(len(replies))}


@dataclass
class Rollouts:
    episodes: list[Episode]
    advantages: list[float]
    reference_log_probs: list[Tensor]  # empty without a KL term


class Grpo:
    """GRPO on the weaver's sampled tokens, or on the trigger's sampled decisions with greedy tokens."""

    def __init__(self, sampler: ProblemSampler, trigger: bool) -> None:
        self.sampler, self.config, self.agent, self.trigger = sampler, sampler.config, sampler.runner.agent, trigger
        self.module: nn.Module = (trigger and self.agent.trigger) or self.agent.weaver
        temperature = self.config.grpo.temperature
        self.decoding = GenerationConfig("explore") if trigger else in_training(self.config, temperature)
        self.useful_samples = 0  # those that gave a gradient
        self.reference = ReferencePolicy(self.module)
        turns = 1 if sampler.runner.questions else self.config.task.max_turns
        self._max_length = turns * self.agent.max_new_tokens
        self._rollouts: list[Rollouts] = []  # one for each micro-batch of an update
        self._replayed: Iterator[Rollouts] = iter(())

    def batch(self, size: int) -> Rollouts:
        if (rollouts := next(self._replayed, None)) is not None:
            return rollouts
        seeds, rng = self.sampler.draw(size)
        groups = self.sampler.groups(seeds, self.config.grpo.group_size, self.decoding, rng)
        episodes = list(itertools.chain(*groups))
        rewards = torch.tensor([episode.total for episode in episodes])
        if self.trigger:
            decisions = [[d for reply in each.replies for d in reply.decisions.values()] for each in episodes]
            rewards = grpo.sparse_rewards(rewards, decisions, self.config.memory.sparsity)
        advantages = grpo.advantages(rewards.view(size, -1), scaled=not self.trigger).flatten()
        self.useful_samples += int(advantages.count_nonzero())
        reference_log_probs = []
        if self.config.grpo.kl_weight:
            with self.reference.swapped_in():
                reference_log_probs = self._log_probs(episodes)
        self._rollouts.append(Rollouts(episodes, advantages.tolist(), reference_log_probs))
        return self._rollouts[-1]

    def repeat(self, times: int) -> None:
        """Reuse the last update's rollouts for the next `times` updates."""
        self._replayed, self._rollouts = iter(self._rollouts * times), []

    def loss(self, rollouts: Rollouts) -> tuple[Tensor, Metrics]:
        """Return the clipped loss plus β × KL, normalised by `grpo.loss_type`.

        Without a KL term, episodes with advantage 0 have no gradient and skip the forward pass.
        """
        settings, episodes = self.config.grpo, rollouts.episodes
        old = [self._sampled_log_probs(episode) for episode in episodes]
        divisors = grpo.divisors([len(each) for each in old], settings.loss_type, self._max_length)
        scored = [index for index, advantage in enumerate(rollouts.advantages) if advantage or settings.kl_weight]
        loss, kls = _zero_loss(self.module), []
        for index, new in zip(scored, self._log_probs([episodes[index] for index in scored]), strict=True):
            losses = grpo.clipped_loss(new, new.new_tensor(old[index]), rollouts.advantages[index], settings.clip)
            if settings.kl_weight:
                kls.append(grpo.kl_estimate(new, rollouts.reference_log_probs[index]))
                losses = losses + settings.kl_weight * kls[-1]
            loss = loss + losses.sum() / divisors[index]
        replies = [reply for episode in episodes for reply in episode.replies]
        means = {
            "reward": sum(episode.total for episode in episodes) / len(episodes),
            "insertions": sum(len(reply.woven) for reply in replies) / len(replies),
            "informative": sum(map(bool, rollouts.advantages)) / len(episodes),
        }
        metrics = {name: loss.new_tensor(value) for name, value in means.items()}
        return loss, metrics | ({"kl": torch.cat(kls).mean()} if kls else {})

    def _log_probs(self, episodes: list[Episode]) -> list[Tensor]:
        """Return the log-probabilities of each episode's actions, over all its turns."""
        if not (replies := [reply for episode in episodes for reply in episode.replies]):
            return []
        if self.trigger:
            found = iter(self.agent.decision_log_probs(replies))
        else:
            found = iter(self.agent.token_log_probs(replies, self.decoding.temperature))
        return [torch.cat([next(found) for _ in episode.replies]) for episode in episodes]

    def _sampled_log_probs(self, episode: Episode) -> list[float]:
        turns = (each.decision_log_probs if self.trigger else each.token_log_probs for each in episode.replies)
        return [*itertools.chain(*turns)]


def _best(group: Sequence[Episode]) -> Episode | None:
    """Return the best episode, the shortest on a tie. Return None if it neither succeeds nor beats another."""
    best = max(group, key=lambda episode: (episode.success, episode.total, -len(episode.turns)))
    return best if best.success or best.total > min(episode.total for episode in group) else None


def _zero_loss(module: nn.Module) -> Tensor:
    """Return a zero that depends on every parameter. DDP needs gradients from every rank, even for an empty batch."""
    return torch.stack([weight.flatten()[0] for weight in module.parameters()]).sum() * 0


def in_training(config: Config, temperature: float = 0.0) -> GenerationConfig:
    """Return the settings for training the weaver. Random insertions make it robust to those that the trigger skips."""
    return GenerationConfig(config.memory.mid_reply_rate, always_at_prompt=True, temperature=temperature)
