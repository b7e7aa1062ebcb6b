"""A trained run of the recipe `memory`."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import torch

from dreamloom.config.schema import Config
from dreamloom.config.typed import check_counts
from dreamloom.core.devices import Distributed
from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.language.agent import BatchGenerator, GenerationConfig, LanguageAgent, Reply
from dreamloom.language.dialogue import DialogueRunner
from dreamloom.language.evaluation import LanguageBenchmark
from dreamloom.language.tasks.base import DynamicTask, Questions
from dreamloom.report.charts import language_charts, read_metrics
from dreamloom.report.plots import draw_charts
from dreamloom.report.summary import TRANSCRIPTS
from dreamloom.training.folders import SCORES, writing
from dreamloom.training.run import StoredRun

logger = logging.getLogger(__name__)


class LanguageRun(StoredRun):
    """Opens the task only for evaluation, so that `sample` needs no data."""

    SETTABLE = (
        *(f"{section}.*" for section in ("eval", "reasoner", "task", "dataset", "env")),
        *("training.device", "training.precision", "memory.max_insertions", "weaver.params.model_name"),
    )

    def __init__(self, path: Path, config: Config, agent: LanguageAgent, open_task: Callable[[], DynamicTask]) -> None:
        super().__init__(path, config)
        state, self._agent, self._open_task = self.read_checkpoint(), agent, open_task
        self._restore(agent.modules, state, "model" if config.eval.eval_model else "ema", agent.reasoner.device)
        self._progress = {"step": state["step"], "train_seconds": state["seconds"]}
        self._sampled = state["problem_sampler"]
        triggered = agent.trigger and (config.trigger.ckpt or state["trigger"]["updates"])
        self._decoding = GenerationConfig("trigger" if triggered else 1.0, temperature=config.reasoner.temperature)

    def evaluate(self) -> dict[str, Any]:
        """Evaluate into `eval/latest`, which leaves the transcripts that the report shows untouched."""
        folder = Path(self.config.eval.eval_dir or self.path / "eval" / "latest").expanduser()
        if not self.config.eval.eval_dir and not os.access(self.path, os.W_OK):
            logger.info("The run is read-only, so no transcripts are kept. eval.eval_dir gives them a folder.")
            return self._evaluate(Distributed(), None)[0]
        scores, files = self._evaluate(Distributed(), folder)
        logger.info("The transcripts are in %s", files[0])
        return scores

    def sample(self, count: int = 1, *, label: int | str | None = None, text: str | None = None, seed: int = 0) -> Any:
        if label is not None or not (text and text.strip()):
            raise UserError(f"The run in {self.path} answers a prompt. Give it one with --text, and no label.")
        check_counts(count=count)
        if count > 1 and not self._decoding.temperature:
            logger.warning("The replies are all the same, since reasoner.temperature is 0.")
        chat, size = self._agent.reasoner.chat, self.config.eval.batch_size
        replies: list[Reply] = []
        self._agent.check_fits(prompt := chat.prompt([text]), "The prompt")
        for start in range(0, count, size):
            seeds = [derive_seed(seed, "sample", number) for number in range(start, min(start + size, count))]
            generator = BatchGenerator(self._agent, self._decoding, seeds)
            replies += generator.reply(dict.fromkeys(range(len(seeds)), prompt)).values()
        if not all(chat.ended(reply.tokens) for reply in replies):
            logger.warning("A reply was cut at reasoner.max_new_tokens=%d.", self._agent.max_new_tokens)
        return [chat.message(reply.tokens) for reply in replies]

    def write_samples(self, out: Path | None, count: int, **options: Any) -> list[Any]:
        if out and out.suffix.lower() != ".txt":
            raise UserError(f"--out must end in .txt, but is {out}. Without it, the reply is printed.")
        replies = self.sample(count, **options)
        if out:
            write_text(out, "\n\n".join(replies) + "\n")
        # Strip control characters, which a reply may copy from its data and a terminal would execute.
        return [out] if out else ["".join(c for c in reply if c.isprintable() or c in "\n\t") for reply in replies]

    def conclude(self, dist: Distributed) -> tuple[dict[str, Any], list[Path]]:
        scores, files = self._evaluate(dist, Path(self.config.eval.eval_dir or self.path / "eval").expanduser())
        if dist.is_main and (charts := language_charts(read_metrics(self.path))):
            files.insert(0, draw_charts(self.path / "media" / "learning_curve.png", charts))
        dist.wait()
        return scores, files

    def _evaluate(self, dist: Distributed, folder: Path | None) -> tuple[dict[str, Any], list[Path]]:
        files, task = [folder / TRANSCRIPTS, folder / "scores.json"] if folder else [], self._open_task()
        if isinstance(task, Questions):
            task.compare(set(map(int, self._sampled["trained"])), self._sampled["digest"])
        runner = DialogueRunner(task, self._agent, self.config.task)
        benchmark = LanguageBenchmark(runner, self._decoding, self.config, dist)
        with closing(runner), writing(folder, SCORES, "eval.eval_dir") if folder and dist.is_main else nullcontext():
            with seeded(derive_seed(self.config.eval.seed, "evaluation", benchmark.kind)), torch.no_grad():
                scores = benchmark.run() | self._progress
            scores |= {} if runner.questions else {"env_steps": self._sampled["turns"]}
            if files and dist.is_main:
                write_text(files[0], "".join(json.dumps(line) + "\n" for line in benchmark.transcripts))
                write_text(files[1], json.dumps(scores, indent=2) + "\n")
        return scores, files
