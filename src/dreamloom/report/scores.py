"""Scores as text, each beside its baselines."""

from collections.abc import Mapping
from typing import Any

from dreamloom.report.progress import clock


def describe_scores(scores: Mapping[str, Any]) -> str:
    if "datasets" in scores:
        return _describe_image_scores(scores)
    lines = []
    if "return_mean" in scores:
        lines += [
            "Real score        {return_mean:.1f} ± {return_std:.1f} over {episodes} episodes".format_map(scores),
            f"  random player   {scores['random_return_mean']:.1f}",
            f"  doing nothing   {scores['noop_return_mean']:.1f}",
        ]
    for metric, unit in (("psnr", "{:.1f} dB"), ("mse", "{:.3g} of the variance")):
        rows = (
            ("Reconstruction", f"reconstruction_{metric}", ", held out"),
            ("  mean frame", f"reconstruction_{metric}_mean_frame", ""),
            ("Prediction", metric, f", 1 to {len(scores.get(f'{metric}_by_horizon', ()))} steps ahead"),
            ("  repeat last", f"{metric}_repeat_last", ""),
            ("  other actions", f"{metric}_shuffled_actions", ""),
        )
        lines += [f"{label:<18}{unit.format(scores[key])}{note}" for label, key, note in rows if key in scores]
    if "without_ema" in scores:
        lines += ["Without EMA:", *(f"  {line}" for line in describe_scores(scores["without_ema"]).splitlines())]
    if "env_steps" in scores:
        lines.append(f"Trained on {scores['env_steps']:,} real steps in {clock(scores['train_seconds'])}")
    return "\n".join(lines)


def _describe_image_scores(scores: Mapping[str, Any]) -> str:
    baselines = {"_mean_frame": "mean picture", "_training_set": "training pictures"}
    lines = []
    for note, sets in (("", scores), (", without EMA", scores.get("without_ema", {}))):
        for name, values in sets.get("datasets", {}).items():
            lines.append(f"{name} ({values['samples']:,} pictures{note})")
            for metric in (key for key in values if key != "samples" and not key.endswith(tuple(baselines))):
                stems = (metric, metric.removeprefix("r"))  # Both Fréchet distances have one baseline.
                beside = {
                    word: values[stem + end]
                    for end, word in baselines.items()
                    for stem in stems
                    if stem + end in values
                }
                line = f"  {metric:<26}{values[metric]:<10.4g}" + "".join(
                    f"{word} {value:.4g}" for word, value in beside.items()
                )
                lines.append(line.rstrip())
    if scores["skipped"]:
        lines.append(f"Skipped {scores['skipped']:,} picture(s) or shard(s) that could not be read")
    return "\n".join([*lines, f"Trained for {scores['step']:,} updates in {clock(scores['train_seconds'])}"])


def describe_speed(scores: Mapping[str, Any]) -> str:
    rate = scores["imagined_frames_per_s"] * scores["flops_per_frame"]
    return (
        f"Imagination  {scores['imagined_frames_per_s']:,.0f} frames/s at batch {scores['batch_size']}, "
        f"{scores['flops_per_frame'] / 1e6:.2f} MFLOP a frame: {rate / 1e9:.0f} GFLOP/s\n"
        f"Matmul       {scores['matmul_flops_per_s'] / 1e9:.0f} GFLOP/s on {scores['device']} with "
        f"{scores['threads']} thread(s)\n"
        f"Share        {scores['matmul_share']:.0%}"
    )
