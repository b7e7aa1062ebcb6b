"""The language agent's training objectives: supervised learning, and group relative policy optimisation (GRPO)."""

import copy
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dreamloom.config.schema import Config
from dreamloom.core.devices import Distributed
from dreamloom.core.interfaces import Metrics
from dreamloom.core.seeds import derive_seed
from dreamloom.language.agent import BatchGenerator, GenerationConfig, Reply
from dreamloom.language.dialogue import DialogueRunner, Episode
from dreamloom.language.tasks.base import Questions

TRAINING_SEEDS = range(2**30, 2**31)  # Held-out problems have seeds below these.


class ProblemSampler:
    """Samples training problems. Ranks take consecutive slices of one seed sequence, which covers a task evenly.

    `trained` has the fingerprints of all problems that the weights were trained on, in earlier runs too.
    """

    def __init__(self, runner: DialogueRunner, config: Config, dist: Distributed, trained: set[int]) -> None:
        self.runner, self.config, self.dist, self.trained = runner, config, dist, trained
        self._drawn = self._turns = 0

    def draw(self, count: int) -> tuple[list[int], random.Random]:
        """Return the next problem seeds, and the random generator for their episodes."""
        seed, task, first = self.config.training.global_seed, self.runner.task, self.dist.rank * count
        start, rng = derive_seed(seed, "problems") + self._drawn, derive_seed(seed, "practice", self._drawn + first)
        seeds = [TRAINING_SEEDS[(start + index) % len(TRAINING_SEEDS)] for index in range(self.dist.size * count)]
        self._drawn += len(seeds)
        if isinstance(task, Questions):
            self.trained.update(task.at(each, "training").fingerprint for each in seeds)
        return seeds[first : first + count], random.Random(rng)

    def groups(
        self, seeds: Sequence[int], size: int, decoding: GenerationConfig | None, rng: random.Random
    ) -> list[list[Episode]]:
        """Run `size` episodes of each problem, with the model or, if `decoding` is None, random legal actions."""
        repeated = [seed for seed in seeds for _ in range(size)]
        if decoding is None:
            episodes = self.runner.play_random(repeated, "training", rng)
        else:
            generator = BatchGenerator(self.runner.agent, decoding, [rng.getrandbits(32) for _ in repeated])
            episodes = self.runner.play(repeated, "training", generator)
        return [self.count_turns(episodes[start : start + size]) for start in range(0, len(episodes), size)]

    def count_turns(self, episodes: list[Episode]) -> list[Episode]:
        self._turns += sum(len(episode.turns) for episode in episodes)
        return episodes

    def state_dict(self) -> dict[str, Any]:
        problems = {"trained": torch.tensor(sorted(self.trained)), "digest": getattr(self.runner.task, "digest", None)}
        return {"drawn": self._drawn, "turns": sum(self.dist.gather(self._turns))} | problems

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
        episodes = self.sampler.count_turns(self.runner.play(seeds, "training", lambda env: env.expert()))
        seeds = [episode.seed for episode in episodes if not episode.turns]
        for decoding in (None, self.runner.agent.exploring):
            groups = self.sampler.groups(seeds, self.config.memory.attempts, decoding, rng)
            episodes += filter(None, map(_best, groups))
            seeds = [group[0].seed for group in groups if not group[0].turns]
        replies = [reply for each in episodes for reply in self.runner.targets(each, self.runner.agent.exploring, rng)]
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
    """GRPO on the weaver's sampled tokens, or on the trigger's sampled decisions with greedy tokens.

    Its state is the KL term's reference policy: the module's weights at the first batch that needs them.
    """

    def __init__(self, sampler: ProblemSampler, trigger: bool) -> None:
        self.sampler, self.config, self.agent, self.trigger = sampler, sampler.config, sampler.runner.agent, trigger
        self.module: nn.Module = (trigger and self.agent.trigger) or self.agent.weaver
        self.decoding = GenerationConfig("explore") if trigger else self.agent.exploring
        self.useful_samples = 0  # those that gave a gradient
        self.reference: dict[str, Tensor] = {}
        turns = 1 if sampler.runner.questions else self.config.task.max_turns
        self._max_length = turns * self.agent.max_new_tokens
        self._rollouts: list[Rollouts] = []  # one for each micro-batch of an update
        self._replayed: Iterator[Rollouts] = iter(())

    def batch(self, size: int) -> Rollouts:
        if (rollouts := next(self._replayed, None)) is not None:
            return rollouts
        seeds, rng = self.sampler.draw(size)
        groups = self.sampler.groups(seeds, self.config.grpo.group_size, self.decoding, rng)
        episodes = [episode for group in groups for episode in group]
        rewards = torch.tensor([episode.total for episode in episodes])
        if self.trigger:
            decisions = [[d for reply in each.replies for d in reply.decisions.values()] for each in episodes]
            rewards = sparse_rewards(rewards, decisions, self.config.memory.sparsity)
        advantages = group_advantages(rewards.view(size, -1), scaled=not self.trigger).flatten()
        self.useful_samples += int(advantages.count_nonzero())
        reference = self._reference_log_probs(episodes) if self.config.grpo.kl_weight else []
        self._rollouts.append(Rollouts(episodes, advantages.tolist(), reference))
        return self._rollouts[-1]

    def start_pass(self, index: int) -> None:
        """Sample new rollouts for pass 0, and replay them in the later passes."""
        self._rollouts = self._rollouts if index else []
        self._replayed = iter(self._rollouts.copy())

    def loss(self, rollouts: Rollouts) -> tuple[Tensor, Metrics]:
        """Return the clipped loss plus β × KL, normalised by `grpo.loss_type`.

        Without a KL term, episodes with advantage 0 have no gradient and skip the forward pass.
        """
        settings, episodes = self.config.grpo, rollouts.episodes
        old = [[value for reply in each.replies for value in self._sampled(reply)] for each in episodes]
        divisor = {"bnpo": sum(map(len, old)), "dr_grpo": len(old) * self._max_length}.get(settings.loss_type)
        scored = [index for index, advantage in enumerate(rollouts.advantages) if advantage or settings.kl_weight]
        loss, kls = _zero_loss(self.module), []
        for index, new in zip(scored, self._log_probs([episodes[index] for index in scored]), strict=True):
            losses = clipped_loss(new, new.new_tensor(old[index]), rollouts.advantages[index], settings.clip)
            if settings.kl_weight:
                kls.append(kl_estimate(new, rollouts.reference_log_probs[index]))
                losses = losses + settings.kl_weight * kls[-1]
            loss = loss + losses.sum() / (divisor or len(old) * len(old[index]))
        replies = [reply for episode in episodes for reply in episode.replies]
        means = {
            "reward": sum(episode.total for episode in episodes) / len(episodes),
            "insertions": sum(len(reply.insertions) for reply in replies) / len(replies),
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

    def _sampled(self, reply: Reply) -> list[float]:
        return reply.decision_log_probs if self.trigger else reply.token_log_probs

    @torch.no_grad()
    def _reference_log_probs(self, episodes: list[Episode]) -> list[Tensor]:
        """Swap the reference weights in and out. A copy of the module cannot run: its adapter is in the model."""
        current = copy.deepcopy(self.module.state_dict())
        self.reference = self.reference or current
        self.module.load_state_dict(self.reference)
        try:
            return self._log_probs(episodes)
        finally:
            self.module.load_state_dict(current)

    def state_dict(self) -> dict[str, Any]:
        return self.reference

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reference = copy.deepcopy(state)


def group_advantages(rewards: Tensor, scaled: bool = True) -> Tensor:
    """Return A = (r − mean) / (std + 1e-4) within each group, or r − mean if not `scaled`. `rewards` is [groups, size].

    Do not scale rewards that include a penalty. In a group where every episode fails, scaling makes the smallest
    penalty as large as a success, and the trigger learns never to fire.
    """
    centred = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4 if scaled else 1)
    return centred * (rewards.amax(1, keepdim=True) > rewards.amin(1, keepdim=True))  # Equal rewards give exactly 0.


def clipped_loss(log_probs: Tensor, old_log_probs: Tensor, advantage: float, clip: float) -> Tensor:
    """Return −min(ρA, clip(ρ, 1 − ε, 1 + ε)A) for each action, where ρ = π / π_old."""
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def kl_estimate(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """Return q − ln q − 1 for each action, where q = π_ref / π. Its mean under π is KL(π ‖ π_ref)."""
    log_ratio = reference_log_probs - log_probs
    return log_ratio.expm1() - log_ratio


def sparse_rewards(rewards: Tensor, decisions: Sequence[Sequence[bool]], weight: float) -> Tensor:
    """Return R − λ Σ max(0, d − p̄), where p̄ is the mean firing rate of the rollouts at or above the median reward."""
    fired = rewards.new_tensor([sum(each) for each in decisions])
    rates = fired / rewards.new_tensor([max(len(each), 1) for each in decisions])
    reference_rate = rates[rewards >= rewards.quantile(0.5)].mean()
    return rewards - weight * fired * (1 - reference_rate)


def _best(group: Sequence[Episode]) -> Episode | None:
    """Return the best episode, the shortest on a tie. Return None if it neither succeeds nor beats another."""
    best = max(group, key=lambda episode: (episode.success, episode.total, -len(episode.turns)))
    return best if best.success or best.total > min(episode.total for episode in group) else None


def _zero_loss(module: nn.Module) -> Tensor:
    """Return a zero that depends on every parameter. DDP needs gradients from every rank, even for an empty batch."""
    return torch.stack([weight.flatten()[0] for weight in module.parameters()]).sum() * 0
