"""The command `bench`: the speed of imagination, relative to the device's matmul rate."""

import functools
import itertools
import time
from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from dreamloom.agents.rollout import advance, burn_in, select_action
from dreamloom.agents.simulator import Simulator
from dreamloom.config.updates import micro_batch_size, update_config
from dreamloom.core.devices import choose_precision, keep_freed_memory, synchronize
from dreamloom.core.seeds import seeded
from dreamloom.training.run import Scores

MATMUL_SIDE = 2048
BLOCKS = 5
BLOCK_SECONDS = 0.6


@torch.no_grad()
def bench(simulator: Simulator) -> Scores:
    """Time imagined rollouts as training makes them, without the update. Without a policy, actions are random."""
    config, device, action = simulator.ctx.config, simulator.ctx.device, simulator.ctx.spec.action
    policy, imagine = simulator.agent.policy, simulator.model.imagine
    batch, horizon = micro_batch_size(update_config(config, "policy" if policy else "stage_2")), config.agent.horizon
    precision = choose_precision(config.training.precision, device)
    keep_freed_memory()
    with seeded(0):
        starts = itertools.cycle([simulator.sample_starts(batch) for _ in range(4)])
        compiled = torch.compile(imagine) if config.training.compiles(device.type) else imagine
        env = simulator.agent.imagined_env(compiled, lambda: next(starts), horizon)

        @torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
        def roll_out() -> None:
            start = env.reset()
            carry = burn_in(policy, start) if policy else None
            for _ in range(horizon):
                if carry:
                    hidden, state = policy(carry.observation, carry.state)
                    carry = advance(carry, state, env.step(select_action(policy.distribution(hidden))))
                else:
                    env.step(action.random(batch).to(device))

        return measure_imagination(roll_out, batch * horizon, device, precision) | {"batch_size": batch}


def measure_imagination(imagine: Callable[[], object], frames: int, device: torch.device, precision: str) -> Scores:
    """Time `imagine`, which makes `frames` frames a call (median of five blocks), and a matmul (best of five).

    They alternate, so that a change in the machine's load affects both. The matmul is in float32, and for imagination
    in bfloat16 also in that, which is the stricter measure.
    """
    types = {"": torch.float32} | ({"bf16_": torch.bfloat16} if precision == "bf16" else {})
    pairs = {name: torch.randn(2, MATMUL_SIDE, MATMUL_SIDE, device=device, dtype=each) for name, each in types.items()}

    def calls_per_second(function: Callable[[], object], seconds: float) -> float:
        calls, began = 0, time.perf_counter()
        while not calls or time.perf_counter() - began < seconds:
            function()
            synchronize(device)
            calls += 1
        return calls / (time.perf_counter() - began)

    calls_per_second(imagine, BLOCK_SECONDS)  # Wakes the threads, and compiles where that is on.
    products, rollouts = dict.fromkeys(pairs, 0.0), []
    for _ in range(BLOCKS):
        for name, pair in pairs.items():
            products[name] = max(products[name], calls_per_second(functools.partial(torch.mm, *pair), 0))
        rollouts.append(calls_per_second(imagine, BLOCK_SECONDS))
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        imagine()
    frames_per_s, flops_per_frame = frames * sorted(rollouts)[BLOCKS // 2], counter.get_total_flops() / frames
    scores = {"imagined_frames_per_s": frames_per_s, "flops_per_frame": flops_per_frame}
    for name, per_second in products.items():
        matmul = scores[f"{name}matmul_flops_per_s"] = 2 * MATMUL_SIDE**3 * per_second
        scores[f"{name}matmul_share"] = frames_per_s * flops_per_frame / matmul
    return scores | {"device": device.type, "precision": precision, "threads": torch.get_num_threads()}
