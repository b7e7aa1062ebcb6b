"""A training step of the flow transformer, against the matmul rate and against diffusers' DiT of equal size.

    python benchmarks/transformer_speed.py

A step is the loss, its gradient and AdamW. Both models have the same width, heads, number of blocks and tokens.
On one CPU thread (OMP_NUM_THREADS=1) the times are CPU time, which other processes disturb less.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from diffusers import DiTTransformer2DModel
from torch.utils.flop_counter import FlopCounterMode

from dreamloom.agents.evaluation.speed import MATMUL_SIDE
from dreamloom.config.schema import RepaConfig
from dreamloom.core.devices import choose_device, keep_freed_memory, synchronize
from dreamloom.models.rae.generator import Condition, ConditionSpec, NoisyBatch
from dreamloom.models.rae.transformer import FlowTransformer
from dreamloom.nn.flow import Flow

CHANNELS, CLASSES, HEAD_WIDTH = 384, 1000, 64


def as_step(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--depth", type=int, nargs=2, default=[11, 1], metavar=("TRUNK", "HEAD"))
    parser.add_argument("--side", type=int, default=16, help="of the square of tokens")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    keep_freed_memory()
    device, heads, side = choose_device("auto"), args.width // HEAD_WIDTH, args.side
    clock = time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    with device:
        x, noise = torch.randn(2, args.batch, side**2, CHANNELS)
        t, labels = torch.rand(args.batch, 1, 1), torch.randint(CLASSES, (args.batch,))
        sizes = ((args.width, args.width), tuple(args.depth), (heads, heads))
        ours = FlowTransformer((side, side), x.shape[1:], Flow(), ConditionSpec("label", CLASSES), RepaConfig(), *sizes)
        theirs = DiTTransformer2DModel(
            heads, HEAD_WIDTH, CHANNELS, CHANNELS, sum(args.depth), sample_size=side, patch_size=1
        )
        left, right = torch.randn(2, MATMUL_SIDE, MATMUL_SIDE)
    batch, grid = NoisyBatch(x, Condition(labels >= 0, labels), noise, t), x.mT.unflatten(2, (side, side)).contiguous()
    steps = {
        "dreamloom": as_step(ours, lambda: ours.loss(batch)[0]),
        "diffusers DiT": as_step(theirs, lambda: F.mse_loss(theirs(grid, 1000 * t.flatten(), labels).sample, grid)),
        "matmul": lambda: left @ right,
    }
    flops, seconds = {}, {name: [] for name in steps}
    for name, step in steps.items():
        with FlopCounterMode(display=False) as counter:
            step()
        flops[name] = counter.get_total_flops()
    for _ in range(args.repeats):  # Alternate, so that changes in the machine's load affect all three.
        for name, step in steps.items():
            began = clock()
            step()
            synchronize(device)
            seconds[name].append(clock() - began)
    rate = flops["matmul"] / statistics.median(seconds["matmul"])
    print(f"Matmul: {rate / 1e9:.0f} GFLOP/s on {device.type} with {torch.get_num_threads()} thread(s)\n")
    print(
        "| Model | Million weights | GFLOP a step | Seconds a step | Share of the matmul rate |\n|---|---|---|---|---|"
    )
    for name, model in (("dreamloom", ours), ("diffusers DiT", theirs)):
        weights, median = sum(each.numel() for each in model.parameters()) / 1e6, statistics.median(seconds[name])
        print(
            f"| {name} | {weights:.1f} | {flops[name] / 1e9:.0f} | {median:.2f} | {flops[name] / median / rate:.0%} |"
        )
    ratios = sorted(other / own for own, other in zip(seconds["dreamloom"], seconds["diffusers DiT"], strict=True))
    print(f"\ndreamloom is {statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f} by turn)")


if __name__ == "__main__":
    main()
