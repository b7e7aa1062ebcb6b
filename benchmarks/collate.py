"""`dreamloom.collate` against torch's default, on regular samples.

python benchmarks/collate.py
"""

import timeit

import torch
from torch.utils.data import default_collate

import dreamloom


def robot_sample(side: int) -> dict:
    images = {
        (t, camera): torch.zeros(3, side, side, dtype=torch.uint8) for t in range(4) for camera in ("left", "wrist")
    }
    return {
        "images": images,
        "action": torch.zeros(4, 7),
        "state": {"joints": torch.zeros(7)},
        "step": 3,
        "task": "stack",
    }


if __name__ == "__main__":
    print("| Pictures' side | Default, ms | dreamloom, ms | Ratio |\n|---|---|---|---|")
    for side in (16, 64, 224):
        samples = [robot_sample(side) for _ in range(32)]
        calls = [lambda f=function, s=samples: f(s) for function in (default_collate, dreamloom.collate)]
        theirs, ours = map(
            min, zip(*([timeit.timeit(call, number=5) * 200 for call in calls] for _ in range(20)), strict=True)
        )
        print(f"| {side} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} |")
