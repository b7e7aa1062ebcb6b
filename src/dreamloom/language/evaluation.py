"""Evaluating the language agent on held-out problems, against the frozen model without memory."""

import dataclasses
import logging
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean, pstdev
from typing import Any, TypeVar

import torch

from dreamloom.config.schema import Config
from dreamloom.core.devices import Distributed
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.language.agent import BatchGenerator, GenerationConfig
from dreamloom.language.dialogue import DialogueRunner, Episode, Turn
from dreamloom.language.tasks.base import Questions
from dreamloom.report.progress import TRIAL_SHARE, seconds_of
from dreamloom.training.run import QUIET_SECONDS, Scores

logger = logging.getLogger(__name__)

T = TypeVar("T")
HELDOUT_STARTS = 2**29
MAJORITY_CANDIDATES = 3
LOSS_BATCH = 8  # The logits of whole replies are large.


class LanguageBenchmark:
    """With a trained trigger, two more baselines run: always firing, and firing at random at the trigger's rate."""

    def __init__(self, runner: DialogueRunner, decoding: GenerationConfig, config: Config, dist: Distributed) -> None:
        self.runner, self.decoding, self.config, self.dist = runner, decoding, config, dist
        self.kind = "static" if runner.questions else "dynamic"
        if config.eval.kind not in ("all", "none", self.kind):
            raise UserError(f"eval.kind is {config.eval.kind}, but the task is {self.kind}. Drop eval.kind.")
        count = config.eval.num_samples if runner.questions else config.eval.episodes
        first = config.eval.seed % HELDOUT_STARTS
        self.seeds = range(first, first + min(count, runner.task.heldout_episodes or count))
        self.transcripts: list[dict[str, Any]] = []
        self.quiet = not dist.is_main

    def run(self) -> Scores:
        """Run the agent and its baselines. The agent's metrics are keyed NAME, and a baseline's NAME_BASELINE."""
        played = {"memory": self._play("memory", self.decoding)}
        baselines = {"no_memory": dataclasses.replace(self.decoding, no_memory=True)}
        if self.decoding.firing == "trigger":
            replies = [reply for episode in played["memory"] for reply in episode.replies]
            rate = fmean(fired for reply in replies for fired in reply.decisions.values())
            baselines["always_firing"] = dataclasses.replace(self.decoding, firing=1.0)
            baselines["random_firing"] = dataclasses.replace(self.decoding, firing=rate)
        played |= {name: self._play(name, decoding) for name, decoding in baselines.items()}
        scores = {
            key if name == "memory" else f"{key}_{name}": value
            for name, episodes in played.items()
            for key, value in self._metrics(episodes).items()
        }
        return scores | (self._static_scores(self.runner.questions) if self.runner.questions else self._random_scores())

    def _metrics(self, episodes: list[Episode]) -> Scores:
        returns, replies = [each.total for each in episodes], [reply for each in episodes for reply in each.replies]
        scores = {"accuracy": fmean(returns)}
        if not self.runner.questions:
            scores = {
                "success": fmean(episode.success for episode in episodes),
                "return_mean": fmean(returns),
                "return_std": pstdev(returns),
                "turns": len(replies),
                "invalid_actions": sum(turn.step.invalid for episode in episodes for turn in episode.turns),
            }
        cut_off = fmean(not self.runner.agent.reasoner.chat.ended(reply.tokens) for reply in replies)
        return scores | {"insertions": fmean(len(reply.insertions) for reply in replies), "cut_off": cut_off}

    def _static_scores(self, questions: Questions) -> Scores:
        problems = [questions.at(seed, "heldout") for seed in self.seeds]
        # The held-out set's own most common answers give the best score of any constant reply.
        candidates = Counter(problem.answer for problem in problems).most_common(MAJORITY_CANDIDATES)
        majority = max(fmean(questions.score(each, answer) for each in problems) for answer, _ in candidates)
        loss, without = map(self._loss, (self.runner.agent.exploring, GenerationConfig(no_memory=True)))
        return {"accuracy_majority": majority, "loss": loss, "loss_no_memory": without, "problems": len(problems)}

    def _loss(self, decoding: GenerationConfig) -> float:
        """Return the cross-entropy of the reference replies, in nats per token."""

        def measure(seeds: Sequence[int]) -> list[list[float]]:
            episodes = self.runner.play(seeds, "heldout", lambda env: env.expert())
            replies = [self.runner.targets(each, decoding, random.Random(each.seed))[0] for each in episodes]
            return [each.tolist() for each in self.runner.agent.token_log_probs(replies, no_memory=decoding.no_memory)]

        found = self._map_seeds(measure, min(self.config.eval.batch_size, LOSS_BATCH))
        return -fmean(value for reply in found for value in reply)

    def _random_scores(self) -> Scores:
        episodes = self._map_seeds(lambda one: self.runner.play_random(one, "heldout", random.Random(one[0])), 1)
        if not all(episode.turns for episode in episodes):  # The task does not list its actions.
            return {"episodes": len(episodes), "random_return_mean": None}
        total, success = fmean(each.total for each in episodes), fmean(each.success for each in episodes)
        return {"episodes": len(episodes), "random_return_mean": total, "success_random": success}

    def _play(self, name: str, decoding: GenerationConfig) -> list[Episode]:
        def play(seeds: Sequence[int]) -> list[Episode]:
            generator = BatchGenerator(self.runner.agent, decoding, [derive_seed(seed, "luck") for seed in seeds])
            return self.runner.play(seeds, "heldout", generator)

        if not self.quiet:
            logger.info("  %d held-out problems, with %s", len(self.seeds), name.replace("_", " "))
        episodes = self._map_seeds(play, self.config.eval.batch_size)
        self.transcripts += [self._transcript(name, episode) for episode in episodes]
        return episodes

    def _map_seeds(self, work: Callable[[Sequence[int]], list[T]], size: int) -> list[T]:
        """Split the seeds across ranks in batches of `size`, and return all results in seed order."""
        local, last_log = self.seeds[self.dist.rank :: self.dist.size], time.monotonic()
        results: list[T] = []
        for start in range(0, len(local), size):
            if not self.quiet and time.monotonic() - last_log > QUIET_SECONDS:
                logger.info("    %d%% done", 100 * start // len(local))
                last_log = time.monotonic()
            results += work(local[start : start + size])
        parts = self.dist.gather(results)
        return [parts[index % self.dist.size][index // self.dist.size] for index in range(len(self.seeds))]

    def _transcript(self, name: str, episode: Episode) -> dict[str, Any]:
        questions, instruction = self.runner.questions, self.runner.task.instruction
        task = {"answer": questions.at(episode.seed, "heldout").answer} if questions else {"instruction": instruction}
        outcome = {"agent": name, "seed": episode.seed, "success": episode.success, "return": episode.total}
        return outcome | task | {"turns": [self._turn(turn) for turn in episode.turns], "end": episode.observation}

    def _turn(self, turn: Turn) -> dict[str, Any]:
        assert turn.reply is not None
        chat, tokens = self.runner.agent.reasoner.chat, turn.reply.tokens
        points: dict[bool, list[int]] = {True: [], False: []}
        for point, fired in turn.reply.decisions.items():
            points[fired].append(min(len(chat.text(tokens[:point]).lstrip()), len(turn.text)))
        return {
            "user": turn.observation,
            "reply": turn.text,
            "woven": points[True],
            "skipped": points[False],
            "cut_off": not chat.ended(tokens),
            "invalid": turn.step.invalid,
            "reward": turn.step.reward,
        }


@torch.no_grad()
def estimate_seconds(runner: DialogueRunner, config: Config) -> float:
    """Return the time that the benchmark takes in one process, from that of a trial on a few of its problems."""
    triggered = runner.agent.trigger and (config.trigger.ckpt or config.memory.trigger_updates)
    benchmark = LanguageBenchmark(runner, GenerationConfig("trigger" if triggered else 1.0), config, Distributed())
    count = len(benchmark.seeds)
    benchmark.seeds, benchmark.quiet = benchmark.seeds[: math.ceil(count / TRIAL_SHARE)], True
    with seeded(0):
        return seconds_of(benchmark.run) * count / len(benchmark.seeds)
