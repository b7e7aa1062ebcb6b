"""Generation with kept KV caches against recomputing them at each insertion, and the size of the weights.

    python benchmarks/weaving.py

Both variants run the same code and generate the same reply. The slow one clears its caches before each insertion.
"""

import argparse
import statistics
import time

import torch

from dreamloom.config.layers import parse_overrides
from dreamloom.config.resolve import resolve
from dreamloom.language.agent import BatchGenerator, GenerationConfig, LanguageAgent
from dreamloom.language.cache import CachedModel

PROMPT_TOKENS, INSERTIONS = 512, 5


class FixedIntervalAgent(LanguageAgent):
    """Inserts latents at fixed intervals, regardless of the text."""

    def can_insert(self, reply, point):
        return point in [self.max_new_tokens * n // INSERTIONS for n in range(INSERTIONS)]


class RecomputingGenerator(BatchGenerator):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.appended = {cached: [] for cached in (self.reasoning, self.weaving, self.triggering)}
        for cached, kept in self.appended.items():
            cached.append = lambda *pair, cached=cached, kept=kept: (
                kept.append(pair),
                CachedModel.append(cached, *pair),
            )

    def _weave(self, replies, point):
        for cached, kept in self.appended.items() if replies else ():
            cached.__init__(cached.model, cached.adapter, len(self.rng), cached.separate)
            cached.reset({row: reply.prompt for row, reply in replies.items()})
            for pair in kept:
                CachedModel.append(cached, *pair)
        super()._weave(replies, point)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    args = parser.parse_args()
    overrides = parse_overrides(["weaver.target=weaver", "training.precision=fastest", *args.set])
    agent = FixedIntervalAgent(resolve({"recipe": "memory"}, overrides, False))
    agent.reasoner.chat.ends.clear()
    agent.trigger.head.bias.data[1::2] = 1  # The trigger runs at each point, and always fires.
    prompts = dict(enumerate(torch.randint(100, 10_000, (args.batch, PROMPT_TOKENS)).tolist()))
    seconds, tokens = {BatchGenerator: [], RecomputingGenerator: []}, {}
    for _ in range(args.repeats):
        for kind, times in seconds.items():
            began = time.perf_counter()
            replies = kind(agent, GenerationConfig("trigger"), range(args.batch)).reply(prompts).values()
            times.append(time.perf_counter() - began)
            assert all(len(reply.insertions) == INSERTIONS for reply in replies)
            tokens[kind] = [reply.tokens for reply in replies]
    kept, again = map(statistics.median, seconds.values())
    print(f"{agent.reasoner.dtype}, batch {args.batch}, {agent.max_new_tokens} new tokens")
    print(f"Kept caches {kept:.2f} s, recomputing {again:.2f} s: {again / kept:.2f} times as fast")
    print("The replies are the same:", tokens[BatchGenerator] == tokens[RecomputingGenerator])
    trained = {weight for part in agent.modules.values() for weight in part.parameters()}
    frozen = sum(weight.nbytes for weight in set(agent.reasoner.model.parameters()) - trained)
    ratio = 1 + sum(weight.nbytes for weight in trained) / frozen
    print(f"Weights: {ratio:.3f} times the model's {frozen / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
