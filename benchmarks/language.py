"""The recipe `memory` and its baselines: on its default task, on records, on a search over facts, and on GSM8K.

    python benchmarks/language.py default --seeds 1 2 3
    python benchmarks/language.py records records_trigger records_soft_prompt records_lora
    python benchmarks/language.py search search_grpo search_longer
    python benchmarks/language.py memgen soft_prompt lora gsm8k --gsm8k FOLDER

The records' runs also answer questions that they were not trained on. Further KEY=VALUE overrides go after --set.
"""

import argparse
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from language_tasks import CAPITAL_QUESTIONS, write_facts, write_records

import dreamloom
from dreamloom.language.agent import BatchGenerator, GenerationConfig
from dreamloom.language.dialogue import DialogueRunner

SOFT_PROMPT = {"weaver.target": "soft_prompt", "weaver.training.scheduler.base_lr": 0.1}
LORA = {"weaver.target": "lora", "weaver.training.scheduler.base_lr": 2e-3}
RECORDS = {"memory.supervised_updates": 40, "weaver.training.batch_size": 4, "reasoner.max_new_tokens": 28}
SEARCH = {"task.target": "search", "task.max_turns": 2, "reasoner.max_new_tokens": 20}
ALL_LINEAR = "[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]"
SETTINGS = {
    "default": {},
    "memgen": {"weaver.target": "weaver"},
    "soft_prompt": SOFT_PROMPT | {"memory.supervised_updates": 705},
    "lora": LORA | {"memory.supervised_updates": 581},
    "records": RECORDS | {"memory.mid_reply_rate": 0.5},
    "records_trigger": RECORDS
    | {"memory.supervised_updates": 0, "memory.trigger_updates": 8}
    | {"trigger.training.batch_size": 6, "grpo.group_size": 4},
    "records_soft_prompt": RECORDS | SOFT_PROMPT | {"memory.supervised_updates": 75},
    "records_lora": RECORDS | LORA | {"weaver.params.modules": ALL_LINEAR, "memory.supervised_updates": 33},
    "search": SEARCH | {"memory.supervised_updates": 8, "weaver.training.batch_size": 4},
    "search_longer": SEARCH | {"memory.supervised_updates": 32, "weaver.training.batch_size": 4},
    "search_grpo": SEARCH
    | {"memory.supervised_updates": 0, "memory.grpo_updates": 24}
    | {"grpo.training.batch_size": 3, "grpo.group_size": 4},
    "gsm8k": {"weaver.target": "weaver", "memory.trigger_updates": 0}
    | {"task.target": "gsm8k", "reasoner.max_new_tokens": 192}
    | {"memory.supervised_updates": 40, "memory.mid_reply_rate": 0.25},
}
STARTS_FROM = {"records_trigger": "records", "search_grpo": "search"}


def train(case: str, seed: int, args: argparse.Namespace) -> Path:
    """Train unless the run exists, and store the CPU time. That includes loading, and an evaluation on one problem."""
    folder = args.out / "-".join([case, *args.set, f"seed{seed}"]).replace("/", "_")
    if (folder / "eval" / "scores.json").exists():
        return folder
    settings = SETTINGS[case] | {"training.global_seed": seed, "training.precision": "fastest"}
    if not case.startswith(("records", "gsm8k")):  # These have a held-out split of their own.
        settings |= {"dataset.seed": seed}
    if case.startswith("search"):
        settings |= write_facts(args.out / "facts")
    if case.startswith("records"):
        settings |= write_records(args.out / "records", mixed=case == "records_trigger")
    if case == "gsm8k" and args.gsm8k:
        settings |= {"dataset.data_dir": args.gsm8k}
    if case in STARTS_FROM:
        settings |= {"weaver.ckpt": train(STARTS_FROM[case], seed, args)}
    overrides = [*(f"{key}={value}" for key, value in settings.items()), *args.set]
    began = time.process_time()
    dreamloom.train("memory", [*overrides, "eval.num_samples=1", "eval.episodes=1"], folder)
    (folder / "eval" / "cpu.json").write_text(json.dumps({"cpu_minutes": (time.process_time() - began) / 60}))
    return folder


def play(runner: DialogueRunner, decoding: GenerationConfig, count: int) -> dict:
    """Score the first `count` held-out problems. Unlike `eval`, this runs no baselines, which take most of its time."""
    batches = [range(start, min(start + 50, count)) for start in range(0, count, 50)]
    played = [runner.play(seeds, "heldout", BatchGenerator(runner.agent, decoding, seeds)) for seeds in batches]
    episodes = [episode for batch in played for episode in batch]
    insertions = statistics.fmean(len(reply.insertions) for episode in episodes for reply in episode.replies)
    return {"accuracy": statistics.fmean(episode.total for episode in episodes), "insertions": insertions}


def capitals(runner: DialogueRunner, decodings: Sequence[GenerationConfig]) -> dict:
    """Return the fractions of replies that name the capital under each decoding, and that are equal under both."""
    chat, texts = runner.agent.reasoner.chat, []
    prompts = {row: chat.prompt([each["question"]]) for row, each in enumerate(CAPITAL_QUESTIONS)}
    for decoding in decodings:
        replies = BatchGenerator(runner.agent, decoding, list(prompts)).reply(prompts)
        texts.append([chat.message(reply.tokens) for reply in replies.values()])
    print("A reply about a capital:", repr(texts[0][0]))
    trained, frozen = (
        statistics.fmean(each["answer"] in text for each, text in zip(CAPITAL_QUESTIONS, found, strict=True))
        for found in texts
    )
    return {"capitals": trained, "capitals_frozen": frozen, "unchanged": statistics.fmean(map(str.__eq__, *texts))}


@torch.no_grad()
def measure(case: str, seed: int, args: argparse.Namespace) -> dict:
    with torch.enable_grad():
        folder = train(case, seed, args)
    if (path := folder / "eval" / "benchmark.json").exists():
        return json.loads(path.read_text())
    run = dreamloom.load(folder, {"eval.num_samples": 200})
    if case == "gsm8k":
        scores = run.evaluate()
    else:
        runner = DialogueRunner(run._open_task(), run._agent, run.config.task)
        count = 50 if case.startswith(("records", "search")) else 200
        scores = play(runner, run._decoding, count)
        if case.startswith("records"):
            scores |= capitals(runner, [run._decoding, GenerationConfig(no_memory=True)])
    if (timing := folder / "eval" / "cpu.json").exists():
        scores |= json.loads(timing.read_text())
    path.write_text(json.dumps(scores))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=list(SETTINGS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl; else it is fetched")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, default=Path("runs/language"))
    args = parser.parse_args()
    for seed in args.seeds:
        for case in args.cases:
            scores = {key: value for key, value in measure(case, seed, args).items() if isinstance(value, int | float)}
            print(f"{case}, seed {seed}:", *(f"  {key} {value:.4g}" for key, value in scores.items()), sep="\n")


if __name__ == "__main__":
    main()
