"""Evaluating the language agent on held-out problems, against the frozen model without memory."""

import dataclasses
import logging
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeVar

from dreamloom.config.schema import EvalConfig
from dreamloom.core.distributed import Distributed
from dreamloom.core.seeds import derive_seed
from dreamloom.language.agent import GenerationConfig
from dreamloom.language.dialogue import DialogueRunner, Episode, Turn
from dreamloom.training.evaluation import QUIET_SECONDS, Scores

logger = logging.getLogger(__name__)

T = TypeVar("T")
HELDOUT_STARTS = 2**29
MAJORITY_CANDIDATES = 3
LOSS_BATCH = 8  # The logits of whole replies are large.


class _LanguageBenchmark:
    """With a trained trigger, two more baselines run: always firing, and firing at random at the trigger's rate."""

    def __init__(
        self,
        runner: DialogueRunner,
        decoding: GenerationConfig,
        in_training: GenerationConfig,
        config: EvalConfig,
        dist: Distributed,
    ) -> None:
        self.runner, self.config, self.dist = runner, config, dist
        self.decoding, self.in_training = decoding, in_training
        count = config.num_samples if runner.questions else config.episodes
        first = config.seed % HELDOUT_STARTS
        self.seeds = range(first, first + min(count, runner.task.heldout_episodes or count))
        self.transcripts: list[dict[str, Any]] = []

    def _compare(self, measure: Callable[[list[Episode]], Scores]) -> Scores:
        """Run the agent and its baselines. The agent's metrics are keyed NAME, and a baseline's NAME_BASELINE."""
        played = {"memory": self._play("memory", self.decoding)}
        baselines = {"no_memory": dataclasses.replace(self.decoding, no_memory=True)}
        if self.decoding.firing == "trigger":
            replies = [reply for episode in played["memory"] for reply in episode.replies]
            rate = statistics.fmean(fired for reply in replies for fired in reply.decisions.values())
            baselines["always_firing"] = dataclasses.replace(self.decoding, firing=1.0)
            baselines["random_firing"] = dataclasses.replace(self.decoding, firing=rate)
        played |= {name: self._play(name, decoding) for name, decoding in baselines.items()}
        scores: Scores = {}
        chat = self.runner.agent.reasoner.chat
        for name, episodes in played.items():
            replies = [reply for episode in episodes for reply in episode.replies]
            found = measure(episodes) | {
                "insertions": statistics.fmean(len(reply.woven) for reply in replies),
                "cut_off": statistics.fmean(not chat.ended(reply.tokens) for reply in replies),
            }
            scores |= {key if name == "memory" else f"{key}_{name}": value for key, value in found.items()}
        return scores

    def _play(self, name: str, decoding: GenerationConfig) -> list[Episode]:
        def play(seeds: Sequence[int]) -> list[Episode]:
            return self.runner.play(seeds, "heldout", decoding, [derive_seed(seed, "luck") for seed in seeds])

        if self.dist.is_main:
            logger.info("  %d held-out problems, with %s", len(self.seeds), name.replace("_", " "))
        episodes = self._map_seeds(play, self.config.batch_size)
        self.transcripts += [self._transcript(name, episode) for episode in episodes]
        return episodes

    def _map_seeds(self, work: Callable[[Sequence[int]], list[T]], size: int) -> list[T]:
        """Split the seeds across ranks in batches of `size`, and return all results in seed order."""
        local, last_log = self.seeds[self.dist.rank :: self.dist.size], time.monotonic()
        results: list[T] = []
        for start in range(0, len(local), size):
            if self.dist.is_main and time.monotonic() - last_log > QUIET_SECONDS:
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


class QuestionBenchmark(_LanguageBenchmark):
    kind: ClassVar[Literal["static", "dynamic"]] = "static"

    def run(self) -> Scores:
        questions = self.runner.questions
        assert questions is not None
        scores = self._compare(lambda episodes: {"accuracy": statistics.fmean(each.total for each in episodes)})
        problems = [questions.at(seed, "heldout") for seed in self.seeds]
        # The held-out set's own most common answers give the best score of any constant reply.
        candidates = Counter(problem.answer for problem in problems).most_common(MAJORITY_CANDIDATES)
        majority = max(statistics.fmean(questions.score(each, answer) for each in problems) for answer, _ in candidates)
        losses = {"loss": self._loss(self.in_training), "loss_no_memory": self._loss(GenerationConfig(no_memory=True))}
        return scores | {"accuracy_majority": majority, **losses, "problems": len(problems)}

    def _loss(self, decoding: GenerationConfig) -> float:
        """Return the cross-entropy of the reference replies, in nats per token."""

        def measure(seeds: Sequence[int]) -> list[list[float]]:
            episodes = self.runner.play_with(seeds, "heldout", lambda env: env.expert())
            replies = [self.runner.targets(each, decoding, random.Random(each.seed))[0] for each in episodes]
            return [each.tolist() for each in self.runner.agent.token_log_probs(replies, no_memory=decoding.no_memory)]

        found = self._map_seeds(measure, min(self.config.batch_size, LOSS_BATCH))
        return -statistics.fmean(value for reply in found for value in reply)


class DialogueBenchmark(_LanguageBenchmark):
    kind: ClassVar[Literal["static", "dynamic"]] = "dynamic"

    def run(self) -> Scores:
        def play_random(seeds: Sequence[int]) -> list[Episode]:
            return [self.runner.play_random([seed], "heldout", random.Random(seed))[0] for seed in seeds]

        scores, episodes = self._compare(_dialogue_metrics), self._map_seeds(play_random, self.config.batch_size)
        if not all(episode.turns for episode in episodes):  # The task does not list its actions.
            return scores | {"episodes": len(self.seeds), "random_return_mean": None}
        chance = _dialogue_metrics(episodes)
        baselines = {"random_return_mean": chance["return_mean"], "success_random": chance["success"]}
        return scores | {"episodes": len(self.seeds)} | baselines


def _dialogue_metrics(episodes: list[Episode]) -> Scores:
    return {
        "success": statistics.fmean(episode.success for episode in episodes),
        "return_mean": statistics.fmean(episode.total for episode in episodes),
        "return_std": statistics.pstdev(episode.total for episode in episodes),
        "turns": sum(len(episode.turns) for episode in episodes),
        "invalid_actions": sum(turn.step.invalid for episode in episodes for turn in episode.turns),
    }
