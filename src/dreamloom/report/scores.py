"""Scores as text, each beside its baselines."""

from collections.abc import Mapping
from typing import Any

from dreamloom.report.progress import clock


def describe_scores(scores: Mapping[str, Any]) -> str:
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


def describe_speed(scores: Mapping[str, Any]) -> str:
    rate = scores["imagined_frames_per_s"] * scores["flops_per_frame"]
    return (
        f"Imagination  {scores['imagined_frames_per_s']:,.0f} frames/s at batch {scores['batch_size']}, "
        f"{scores['flops_per_frame'] / 1e6:.2f} MFLOP a frame: {rate / 1e9:.0f} GFLOP/s\n"
        f"Matmul       {scores['matmul_flops_per_s'] / 1e9:.0f} GFLOP/s on {scores['device']} with "
        f"{scores['threads']} thread(s)\n"
        f"Share        {scores['matmul_share']:.0%}"
    )
