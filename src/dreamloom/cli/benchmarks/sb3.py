"""Stable-Baselines3 as a baseline, on the same fields and actions as a run's own agent.

`dreamloom control100k --baseline` starts it as `python -m dreamloom.cli.benchmarks.sb3 TASK SEED SUITE`.
"""

import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch
from torch import Tensor

from dreamloom.agents.evaluation.episodes import EpisodeBenchmark, Player, Policy
from dreamloom.agents.evaluation.evaluator import Evaluator
from dreamloom.agents.run import AgentRun
from dreamloom.api import load
from dreamloom.cli.benchmarks.suite import Entry, cpu_minutes
from dreamloom.core.interfaces import Observation, rows_where
from dreamloom.core.seeds import derive_seed
from dreamloom.core.spec import Spec
from dreamloom.envs.old_gym import import_without_notice
from dreamloom.envs.real import RealEnv

STACKED_FRAMES = 3
SAC_BUFFER_SIZE = 1_000_000  # its default


def import_sb3() -> Any:
    return import_without_notice("stable_baselines3", "control100k", "--baseline")


def run_baseline(task: str, seed: int, out: Path) -> None:
    """Train and score Stable-Baselines3, with the environment, steps, CPU time and evaluation of a finished run."""
    entry = Entry(task, seed, out)
    ours, run = entry.read_result("env_steps", "cpu_minutes"), load(entry.path)
    assert isinstance(run, AgentRun)
    ctx, settings, process = run.ctx, run.config.eval, psutil.Process()
    model = train_sb3(ctx.make_env, seed, ours["env_steps"], lambda: cpu_minutes(process) < ours["cpu_minutes"])
    minutes, player = cpu_minutes(process), sb3_player(model, settings.deterministic)
    benchmark = EpisodeBenchmark(ctx.open_env, player, settings, Evaluator(ctx, run.agent).seed)
    returns = benchmark.play("baseline", player, settings.episodes)[0]
    result = {"task": task, "seed": seed, "algorithm": type(model).__name__, "score": returns.mean().item()}
    entry.baseline.write_result(result | {"env_steps": model.num_timesteps, "cpu_minutes": minutes})


def train_sb3(make_env: Callable[[int], RealEnv], seed: int, steps: int, has_time: Callable[[], bool]) -> Any:
    """Train SAC, or PPO for discrete actions, with default hyperparameters, for `steps` or while `has_time()`."""
    sb3 = import_sb3()
    with closing(make_env(1)) as env:
        spec = env.spaces.spec
        arguments = ("CnnPolicy" if spec.cameras else "MlpPolicy", SingleEnv(env, derive_seed(seed, "training")))
        if spec.action.kind == "discrete":
            model = sb3.PPO(*arguments, seed=seed, device="cpu")
        else:  # A buffer that holds every step acts like a larger one, which for pixels would not fit in memory.
            model = sb3.SAC(*arguments, buffer_size=min(steps, SAC_BUFFER_SIZE), seed=seed, device="cpu")
        model.set_logger(sb3.common.logger.Logger(None, []))  # The default one leaves a temporary folder behind.
        return model.learn(steps, lambda *_: model.num_timesteps < steps and has_time())


def sb3_player(model: Any, deterministic: bool) -> Player:
    def player(env: RealEnv) -> Policy:
        spec, inputs = env.spaces.spec, None

        def act(observation: Observation, first: Tensor) -> Tensor:
            nonlocal inputs
            inputs = rows_where(first, _inputs(spec, observation), _inputs(spec, observation, inputs))
            action = model.predict(inputs.numpy(force=True), deterministic=deterministic)[0]
            return torch.as_tensor(action).view(env.num_envs, -1)

        return act

    return player


class SingleEnv(gym.Env):
    """Adapts a `RealEnv` of one copy to Gymnasium. The copy resets itself, so `reset` only restarts the frame stack."""

    def __init__(self, env: RealEnv, seed: int = 0) -> None:
        self._env, self._spec = env, env.spaces.spec
        self._observation = env.reset(seed)
        self._inputs = _inputs(self._spec, self._observation)
        shape, action = tuple(self._inputs.shape[1:]), self._spec.action
        pictures = bool(self._spec.cameras)
        self.observation_space = (
            gym.spaces.Box(0, 255, shape, np.uint8) if pictures else gym.spaces.Box(-np.inf, np.inf, shape)
        )
        discrete = action.kind == "discrete"
        self.action_space = (
            gym.spaces.MultiDiscrete([*action.classes]) if discrete else gym.spaces.Box(-1, 1, action.shape)
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._inputs = _inputs(self._spec, self._observation)
        return self._inputs[0].numpy(force=True), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._env.step(torch.as_tensor(action).view(1, -1))
        self._observation = step.observation
        self._inputs = _inputs(self._spec, step.final or step.observation, self._inputs)
        return self._inputs[0].numpy(force=True), float(step.reward), bool(step.terminated), bool(step.truncated), {}


def _inputs(spec: Spec, observation: Observation, previous: Tensor | None = None) -> Tensor:
    """Return the concatenated features [B, D], or the last frames [B, STACKED_FRAMES·C, H, W] if there are cameras.

    `previous` is the result for the step before. Without it, the first frame fills the stack.
    """
    if not spec.cameras:
        return torch.cat([field.features(observation[key]) for key, field in spec.observations.items()], 1)
    frame = torch.cat([observation[key] for key in spec.cameras], 3).permute(0, 3, 1, 2)
    if previous is None:
        return frame.repeat(1, STACKED_FRAMES, 1, 1)
    return torch.cat([previous[:, frame.shape[1] :], frame], 1)


if __name__ == "__main__":
    run_baseline(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
