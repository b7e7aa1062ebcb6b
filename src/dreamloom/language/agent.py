"""The language agent: generating replies with inserted latents, and computing their log-probabilities."""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from dreamloom.config.registry import TRIGGERS, WEAVERS
from dreamloom.config.schema import Config
from dreamloom.core.devices import choose_device, choose_precision
from dreamloom.core.errors import UserError
from dreamloom.language.cache import CachedModel, check_supported
from dreamloom.language.model import LanguageModel
from dreamloom.language.modules import TRIGGER, WEAVER


@dataclass
class Reply:
    """A reply and its insertion decisions. A *point* is a token offset in the reply, where 0 is the prompt's end."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    decisions: dict[int, bool] = field(default_factory=dict)  # by point
    token_log_probs: list[float] = field(default_factory=list)  # at sampling time
    decision_log_probs: list[float] = field(default_factory=list)

    @property
    def insertions(self) -> list[int]:
        return [point for point, fired in self.decisions.items() if fired]


@dataclass(frozen=True)
class GenerationConfig:
    """`firing` is "trigger" (its argmax), "explore" (sampled from it), or a fixed insertion probability."""

    firing: Literal["trigger", "explore"] | float = 1.0
    always_at_prompt: bool = False
    temperature: float = 0.0
    no_memory: bool = False  # use the frozen model alone

    def draw(self, point: int, rng: random.Random) -> bool:
        return (point == 0 and self.always_at_prompt) or rng.random() < float(self.firing)


class LanguageAgent:
    """The frozen reasoner with its weaver and, if that inserts latents within replies, its trigger."""

    def __init__(self, config: Config) -> None:
        settings, device = config.reasoner, choose_device(config.training.device)
        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[choose_precision(config.training.precision, device)]
        self.reasoner = LanguageModel(settings.model_name, "reasoner.model_name", device, dtype, settings.system_prompt)
        check_supported(self.reasoner)
        self.weaver = WEAVERS.build(config, reasoner=self.reasoner).to(device)
        self.trigger = TRIGGERS.build(config, reasoner=self.reasoner).to(device) if self.weaver.mid_reply else None
        self.modules = {"weaver": self.weaver} | ({"trigger": self.trigger} if self.trigger else {})
        self.max_new_tokens, self.max_insertions = settings.max_new_tokens, config.memory.max_insertions
        # For training the weaver. Random insertions make it robust to those that the trigger later skips.
        self.exploring = GenerationConfig(config.memory.mid_reply_rate, True, config.grpo.temperature)
        self.context = min(self.reasoner.context, getattr(self.weaver.separate, "model", self.reasoner).context)

    def prompt_limit(self, reply_tokens: int = 0) -> int:
        """Return the context length minus the space reserved for the reply and its latents."""
        latents = self.weaver.latents * (1 + self.max_insertions * self.weaver.mid_reply)
        return self.context - latents - max(reply_tokens, self.max_new_tokens)

    def check_fits(self, prompt: Sequence[int], where: str, reply_tokens: int = 0) -> None:
        if len(prompt) > (limit := self.prompt_limit(reply_tokens)):
            context, whose = self.context, "model's" if self.context == self.reasoner.context else "weaver's"
            raise UserError(
                f"{where} has {len(prompt):,} tokens, and the reply and its latents need up to {context - limit:,} "
                f"more. That is past the {whose} context length of {context:,}. Shorten it, or lower "
                "reasoner.max_new_tokens."
            )

    def can_insert(self, reply: Reply, point: int) -> bool:
        if point == 0 or not self.weaver.mid_reply:
            return point == 0 and self.weaver.latents > 0
        used = sum(earlier > 0 for earlier in reply.insertions)
        return used < self.max_insertions and self.reasoner.chat.at_delimiter(reply.tokens[max(point - 2, 0) : point])

    def annotate(self, prompt: list[int], tokens: list[int], decoding: GenerationConfig, rng: random.Random) -> Reply:
        """Return a `Reply` of given tokens, with insertions drawn at the fixed probability of `decoding`."""
        reply = Reply(prompt, tokens)
        for point in range(0 if decoding.no_memory else len(tokens)):
            if self.can_insert(reply, point):
                reply.decisions[point] = decoding.draw(point, rng)
        return reply

    def token_log_probs(
        self, replies: Sequence[Reply], temperature: float = 1.0, no_memory: bool = False
    ) -> list[Tensor]:
        """Return each reply's token log-probabilities, with gradients. Prompts and latents are not predicted."""
        embed, inserted = self.reasoner.embed, [reply.insertions for reply in replies]
        cached = self._cached(None if no_memory else self.weaver.reasoner_adapter, replies)
        if cached.adapter is None and torch.is_grad_enabled():
            cached.prefill()
        latents, count = self._weave_all(replies), self.weaver.latents
        for row, reply in enumerate(replies):
            bounds = [0, *inserted[row], len(reply.tokens) - 1]
            for index, (start, end) in enumerate(itertools.pairwise(bounds)):
                if index:
                    cached.append(row, latents[row][index - 1], self.weaver.latent_adapter)
                cached.append(row, embed(reply.tokens[start:end]))
        states = []
        for reply, points, hidden in zip(replies, inserted, cached.run(range(len(replies))), strict=True):
            # Index the hidden state before each token from the end, skipping the latents inserted after it.
            last = len(reply.tokens) - 1
            states.append(hidden[[-1 - (last - n) - count * sum(p > n for p in points) for n in range(last + 1)]])
        targets = torch.tensor([token for reply in replies for token in reply.tokens], device=self.reasoner.device)
        logits = self.reasoner.logits(torch.cat(states)) / temperature
        log_probs = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return list(log_probs.split([len(reply.tokens) for reply in replies]))

    def decision_log_probs(self, replies: Sequence[Reply]) -> list[Tensor]:
        """Return the log-probabilities of the trigger's decisions in each reply, with gradients."""
        assert self.trigger is not None
        cached, log_probs = self._cached(TRIGGER, replies), []
        for row, reply in enumerate(replies):
            cached.append(row, self.reasoner.embed(reply.tokens[: max(reply.decisions)]))
        for reply, hidden in zip(replies, cached.run(range(len(replies))), strict=True):
            points = list(reply.decisions)
            choices = self.trigger(hidden[[point - points[-1] - 1 for point in points]], points)
            log_probs.append(choices[range(len(choices)), [int(fired) for fired in reply.decisions.values()]])
        return log_probs

    def _weave_all(self, replies: Sequence[Reply]) -> list[list[Tensor]]:
        """Compute the latents of all insertions, one index at a time, since each depends on the earlier ones."""
        cached, bounds = self._cached(WEAVER, replies), [[0, *each.insertions] for each in replies]
        latents: list[list[Tensor]] = [[] for _ in replies]
        for index in range(1, max(map(len, bounds))):
            rows = [row for row, points in enumerate(bounds) if index < len(points)]
            for row in rows:
                cached.append(
                    row, self.reasoner.embed(replies[row].tokens[bounds[row][index - 1] : bounds[row][index]])
                )
            for row, new in zip(
                rows, self.weaver(cached, rows, [bounds[row][index] == 0 for row in rows]), strict=True
            ):
                latents[row].append(new)
                cached.append(row, new)
        return latents

    def _cached(self, adapter: str | None, replies: Sequence[Reply]) -> CachedModel:
        cached = CachedModel(self.reasoner, adapter, len(replies), self.weaver.separate if adapter == WEAVER else None)
        cached.reset({row: reply.prompt for row, reply in enumerate(replies)})
        return cached


class BatchGenerator:
    """Generates replies for one conversation per seed. The reasoner, weaver and trigger have a KV cache each."""

    def __init__(self, agent: LanguageAgent, decoding: GenerationConfig, seeds: Sequence[int]) -> None:
        self.agent, self.decoding = agent, decoding
        self.rng = {row: random.Random(seed) for row, seed in enumerate(seeds)}
        adapter = None if decoding.no_memory else agent.weaver.reasoner_adapter
        self.reasoning = CachedModel(agent.reasoner, adapter, len(seeds))
        self.weaving = CachedModel(agent.reasoner, WEAVER, len(seeds), agent.weaver.separate)
        self.triggering = CachedModel(agent.reasoner, TRIGGER, len(seeds))

    @torch.no_grad()
    def reply(self, prompts: Mapping[int, list[int]]) -> dict[int, Reply]:
        reasoner, models = self.agent.reasoner, (self.reasoning, self.weaving, self.triggering)
        for cached in models:
            cached.reset(prompts)
        replies = active = {row: Reply(prompt) for row, prompt in prompts.items()}
        for point in range(self.agent.max_new_tokens):
            if not self.decoding.no_memory:
                self._weave({row: reply for row, reply in active.items() if self.agent.can_insert(reply, point)}, point)
            hidden = torch.stack([states[-1] for states in self.reasoning.run(list(active))])
            tokens, log_probs = self._sample(reasoner.logits(hidden), list(active))
            for row, token, log_prob, embedding in zip(active, tokens, log_probs, reasoner.embed(tokens), strict=True):
                active[row].tokens.append(token)
                active[row].token_log_probs.append(log_prob)
                for cached in models:
                    cached.append(row, embedding[None])
            if not (active := {row: reply for row, reply in active.items() if not reasoner.chat.ended(reply.tokens)}):
                break
        return replies

    def _weave(self, replies: Mapping[int, Reply], point: int) -> None:
        """Decide for each reply whether to insert latents at this point, and insert them."""
        if not isinstance(self.decoding.firing, str):
            for row, reply in replies.items():
                reply.decisions[point] = self.decoding.draw(point, self.rng[row])
        elif replies and self.agent.trigger:
            hidden = torch.stack([states[-1] for states in self.triggering.run(list(replies))])
            choices = self.agent.trigger(hidden, [point] * len(replies))
            for (row, reply), choice in zip(replies.items(), choices.cpu(), strict=True):
                threshold = self.rng[row].random() if self.decoding.firing == "explore" else 0.5
                fired = reply.decisions[point] = choice[1].exp().item() > threshold
                reply.decision_log_probs.append(choice[int(fired)].item())
        if rows := [row for row, reply in replies.items() if reply.decisions[point]]:
            for row, latents in zip(rows, self.agent.weaver(self.weaving, rows, [point == 0] * len(rows)), strict=True):
                self.reasoning.append(row, latents, self.agent.weaver.latent_adapter)
                self.weaving.append(row, latents)

    def _sample(self, logits: Tensor, rows: Sequence[int]) -> tuple[list[int], list[float]]:
        log_probs = (logits / (self.decoding.temperature or 1)).log_softmax(-1)
        if self.decoding.temperature:
            cdf = log_probs.exp().cumsum(-1)
            thresholds = logits.new_tensor([[self.rng[row].random()] for row in rows]) * cdf[:, -1:]
            tokens = torch.searchsorted(cdf, thresholds)
        else:
            tokens = logits.argmax(-1, keepdim=True)
        return tokens[:, 0].tolist(), log_probs.gather(1, tokens)[:, 0].tolist()
