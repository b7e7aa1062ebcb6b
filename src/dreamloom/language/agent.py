"""The language agent: its insertion decisions, and the log-probabilities of replies."""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from dreamloom.core.errors import UserError
from dreamloom.language.modules import TRIGGER, WEAVER, Memory, Trigger
from dreamloom.language.reader import Reader
from dreamloom.language.reasoner import Reasoner
from dreamloom.language.separate import SeparateModel


@dataclass
class Reply:
    """A reply and its insertion decisions. A *point* is a token offset in the reply, where 0 is the prompt's end."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    decisions: dict[int, bool] = field(default_factory=dict)  # by point
    token_log_probs: list[float] = field(default_factory=list)  # at sampling time
    decision_log_probs: list[float] = field(default_factory=list)

    @property
    def woven(self) -> list[int]:
        return [point for point, fired in self.decisions.items() if fired]


@dataclass(frozen=True)
class GenerationConfig:
    """`firing` is "trigger" (its argmax), "explore" (sampled from it), or a fixed insertion probability."""

    firing: Literal["trigger", "explore"] | float = 1.0
    always_at_prompt: bool = False
    temperature: float = 0.0
    no_memory: bool = False  # use the frozen model alone


@dataclass
class LanguageAgent:
    reasoner: Reasoner
    weaver: Memory
    trigger: Trigger | None
    max_new_tokens: int
    max_insertions: int  # within a reply, not counting the one at the prompt's end

    @property
    def context(self) -> int:
        """The context length: the shorter of the reasoner's and the weaver's, which read the same positions."""
        separate = self.weaver.separate
        return min(self.reasoner.context, separate.model.context) if separate else self.reasoner.context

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
        used = sum(earlier > 0 for earlier in reply.woven)
        return used < self.max_insertions and self.reasoner.chat.at_delimiter(reply.tokens[max(point - 2, 0) : point])

    def annotate(self, prompt: list[int], tokens: list[int], decoding: GenerationConfig, rng: random.Random) -> Reply:
        """Wrap given reply tokens in a `Reply`, with the insertion decisions that this agent makes on them."""
        reply, reader = Reply(prompt, tokens), Reader(self.reasoner, TRIGGER, 1)
        reader.begin({0: prompt})
        for point in range(0 if decoding.no_memory else len(tokens)):
            if self.can_insert(reply, point):
                self.decide(reader, {0: reply}, point, decoding, {0: rng})
            reader.append(0, self.reasoner.embed(tokens[point : point + 1]))
        return reply

    @torch.no_grad()
    def decide(
        self,
        reader: Reader,
        replies: Mapping[int, Reply],
        point: int,
        decoding: GenerationConfig,
        rng: Mapping[int, random.Random],
    ) -> None:
        if not isinstance(decoding.firing, str):
            for row, reply in replies.items():
                forced = point == 0 and decoding.always_at_prompt
                reply.decisions[point] = forced or rng[row].random() < decoding.firing
        elif replies:
            assert self.trigger is not None
            hidden = torch.stack([states[-1] for states in reader.read(list(replies))])
            choices = self.trigger(hidden, [point] * len(replies))
            for (row, reply), choice in zip(replies.items(), choices.cpu(), strict=True):
                threshold = rng[row].random() if decoding.firing == "explore" else 0.5
                fired = reply.decisions[point] = choice[1].exp().item() > threshold
                reply.decision_log_probs.append(choice[int(fired)].item())

    def token_log_probs(
        self, replies: Sequence[Reply], temperature: float = 1.0, no_memory: bool = False
    ) -> list[Tensor]:
        """Return each reply's token log-probabilities, with gradients. Prompts and latents are not predicted."""
        embed, woven = self.reasoner.embed, [reply.woven for reply in replies]
        reader = self._reader(None if no_memory else self.weaver.reasoner_adapter, replies)
        if reader.adapter is None and torch.is_grad_enabled():
            reader.read_prompts()
        latents, count = self._weave_all(replies), self.weaver.latents
        for row, reply in enumerate(replies):
            bounds = [0, *woven[row], len(reply.tokens) - 1]
            for index, (start, end) in enumerate(itertools.pairwise(bounds)):
                if index:
                    reader.append(row, latents[row][index - 1], self.weaver.latent_adapter)
                reader.append(row, embed(reply.tokens[start:end]))
        states = []
        for reply, points, hidden in zip(replies, woven, reader.read(range(len(replies))), strict=True):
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
        reader, log_probs = self._reader(TRIGGER, replies), []
        for row, reply in enumerate(replies):
            reader.append(row, self.reasoner.embed(reply.tokens[: max(reply.decisions)]))
        for reply, hidden in zip(replies, reader.read(range(len(replies))), strict=True):
            points = list(reply.decisions)
            choices = self.trigger(hidden[[point - points[-1] - 1 for point in points]], points)
            log_probs.append(choices[range(len(choices)), [int(fired) for fired in reply.decisions.values()]])
        return log_probs

    def _weave_all(self, replies: Sequence[Reply]) -> list[list[Tensor]]:
        """Compute the latents of all insertions, one index at a time, since each depends on the earlier ones."""
        reader, woven = self._reader(WEAVER, replies, self.weaver.separate), [[0, *each.woven] for each in replies]
        latents: list[list[Tensor]] = [[] for _ in replies]
        for index in range(1, max(map(len, woven))):
            rows = [row for row, points in enumerate(woven) if index < len(points)]
            for row in rows:
                reader.append(row, self.reasoner.embed(replies[row].tokens[woven[row][index - 1] : woven[row][index]]))
            for row, new in zip(rows, self.weaver(reader, rows, [woven[row][index] == 0 for row in rows]), strict=True):
                latents[row].append(new)
                reader.append(row, new)
        return latents

    def _reader(self, adapter: str | None, replies: Sequence[Reply], separate: SeparateModel | None = None) -> Reader:
        reader = Reader(self.reasoner, adapter, len(replies), separate)
        reader.begin({row: reply.prompt for row, reply in enumerate(replies)})
        return reader
