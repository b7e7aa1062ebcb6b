"""Batched generation, with separate KV caches for the reasoner, the weaver and the trigger."""

import random
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dreamloom.language.agent import GenerationConfig, LanguageAgent, Reply
from dreamloom.language.modules import TRIGGER, WEAVER
from dreamloom.language.reader import Reader


class BatchGenerator:
    """Generates replies for one conversation per seed. Each row is independent of the others."""

    def __init__(self, agent: LanguageAgent, decoding: GenerationConfig, seeds: Sequence[int]) -> None:
        self.agent, self.decoding = agent, decoding
        self.rng = {row: random.Random(seed) for row, seed in enumerate(seeds)}
        self.reasoning = Reader(
            agent.reasoner, None if decoding.no_memory else agent.weaver.reasoner_adapter, len(seeds)
        )
        self.weaving = Reader(agent.reasoner, WEAVER, len(seeds), agent.weaver.separate)
        self.triggering = Reader(agent.reasoner, TRIGGER, len(seeds))

    @torch.no_grad()
    def reply(self, prompts: Mapping[int, list[int]]) -> dict[int, Reply]:
        reasoner, readers = self.agent.reasoner, (self.reasoning, self.weaving, self.triggering)
        for reader in readers:
            reader.begin(prompts)
        replies = active = {row: Reply(prompt) for row, prompt in prompts.items()}
        for point in range(self.agent.max_new_tokens):
            if not self.decoding.no_memory:
                self._weave({row: reply for row, reply in active.items() if self.agent.can_insert(reply, point)}, point)
            hidden = torch.stack([states[-1] for states in self.reasoning.read(list(active))])
            tokens, log_probs = self._sample(reasoner.logits(hidden), list(active))
            for row, token, log_prob, embedding in zip(active, tokens, log_probs, reasoner.embed(tokens), strict=True):
                active[row].tokens.append(token)
                active[row].token_log_probs.append(log_prob)
                for reader in readers:
                    reader.append(row, embedding[None])
            if not (active := {row: reply for row, reply in active.items() if not reasoner.chat.ended(reply.tokens)}):
                break
        return replies

    def _weave(self, replies: Mapping[int, Reply], point: int) -> None:
        self.agent.decide(self.triggering, replies, point, self.decoding, self.rng)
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
