"""A trained run, and the benchmarks that score it. Each kind of recipe implements the methods that apply to it."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Protocol

import gymnasium as gym
import torch
from torch import nn

from dreamloom.config.schema import Config
from dreamloom.config.typed import structure
from dreamloom.core.devices import Distributed
from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.core.weights import load_weights
from dreamloom.training.checkpoints import EXPORTED_WEIGHTS, Checkpoints, is_export, newest_state
from dreamloom.training.folders import SCORES, check_eval_dir, writing

Scores = dict[str, Any]
QUIET_SECONDS = 10  # between a benchmark's progress messages


class Run:
    """The EMA weights of an export, or of a run's newest whole checkpoint or `eval.checkpoint`.

    `autoencoder`, `world_model` (stage 2) and `policy` are None where the run has none. A method that
    does not apply to the run's recipe raises `UserError`.
    """

    autoencoder: Any = None
    world_model: Any = None
    policy: Any = None

    path: Path
    config: Config

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def scores(self) -> dict[str, Any]:
        """The stored result of the evaluation after training. Empty if there was none, or it was of other weights."""
        raise NotImplementedError

    def evaluate(self) -> dict[str, Any]:
        """Return the scores and their baselines, as `dreamloom eval --json` prints them."""
        raise NotImplementedError

    def sample(self, count: int = 1, *, label: int | str | None = None, text: str | None = None, seed: int = 0) -> Any:
        """Return pictures from a generator, as uint8 [count, H, W, 3]. `label` is a class's name or number.

        From a world model, held-out clips as uint8 [count, T, H, W, 3]: a row for each camera, with the real view on
        the left and the predicted one on the right. A `text` replaces the episodes' own instruction.

        From a language agent, a list of `count` replies to `text`.
        """
        self._lacks("generator to sample from")

    def make_env(self, render_mode: str | None = None, max_episode_steps: int | None = None) -> gym.Env:
        """Return the learned simulator, with the original spaces. Episodes begin where stored ones did.

        They are truncated at the original's time limit, or without one at the length of the longest stored episode.
        """
        self._lacks("simulator")

    def make_vector_env(
        self, n: int, render_mode: str | None = None, max_episode_steps: int | None = None, *, latents: bool = False
    ) -> gym.vector.VectorEnv:
        """Return `n` copies of the learned simulator, which advance in one pass of the model.

        With `latents`, the observations are the policy's input [N, C], and no frame is drawn.
        """
        self._lacks("simulator")

    def encode(self, clips: Any, actions: Any = None, *, text: str | Sequence[str] | None = None) -> Any:
        """Return the `latents` [B, T, N, C] of observations [B, T, ...], and the model's `state` after them.

        `actions` [B, T − 1, ...] lie between the frames. `text` is the instruction, or one for each clip.
        """
        self._lacks("world model")

    def rollout(self, start: Any, actions: Any, *, decode: bool = True) -> Any:
        """Return the `latents`, `rewards`, `terminations` and `observations` after each of the actions [B, S, ...].

        `start` is a result of `encode` or `rollout`, with B rows or one. Gradients reach the actions where the model
        has them. Without `decode`, no observations are drawn.
        """
        self._lacks("world model")

    def score(self, policy: Callable[[Any], Any], episodes: int = 16, seed: int = 0) -> dict[str, Any]:
        """Return the episode returns of a function from observation to action, in the learned simulator.

        If the function has a `reset` method, that is called before each episode.
        """
        self._lacks("simulator")

    def make_policy(self, deterministic: bool | None = None, seed: int | None = None) -> Any:
        """Return the policy as a function from observation to action. Call `reset(text=None)` as episodes begin."""
        self._lacks("policy")

    def make_planner(self, goal: Any = None, seed: int | None = None) -> Any:
        """Like `make_policy`, but plans with CEM in the world model: for reward, or toward a `goal` observation."""
        self._lacks("simulator to plan in")

    def bench(self) -> dict[str, Any]:
        """Return the speed of imagination at the training batch, as `dreamloom bench --json` prints it."""
        self._lacks("imagination to measure")

    def _lacks(self, what: str) -> NoReturn:
        raise UserError(f"The run in {self.path} is of the recipe '{self.config.recipe}', which has no {what}.")


class StoredRun(Run):
    """A `Run` with the members that the commands and the studio use. These are not part of the public interface."""

    SETTABLE: ClassVar[tuple[str, ...]] = (  # the keys that `load` may override
        "eval.*",
        "sampler.*",
        "training.device",
        "training.compile",
        "stage_1.params.encoder_name",  # for a folder that has moved
    )

    def __init__(self, path: Path, config: Config) -> None:
        self.path, self.is_export = path, is_export(path)
        self.config = structure(Config, dataclasses.asdict(config))  # an unfrozen copy, which users may edit
        check_eval_dir(config.eval.eval_dir, path)
        self._seconds: float | None = None  # the training time of the checkpoint that was read
        self._scores: Scores = {}

    @property
    def scores(self) -> Scores:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            stored = self._scores or json.loads((self.path / "eval" / "scores.json").read_bytes())
            return stored if self._scores or abs(stored["train_seconds"] - self._seconds) < 1e-6 else {}
        return {}

    def conclude(self, dist: Distributed) -> tuple[dict[str, Any], list[Path]]:
        """Evaluate after training, and write the scores and the pictures. Every rank calls this."""
        raise NotImplementedError

    def write_samples(self, out: Path | None, count: int, **asked: Any) -> list[Any]:
        """Run `dreamloom sample`, and return what it prints."""
        raise NotImplementedError

    def _needs_out(self, out: Path | None) -> Path:
        if out is None:
            raise UserError("Give --out: a file such as a.png, a.mp4 or a.gif, or a folder for one file each.")
        return out

    def read_checkpoint(self) -> dict[str, Any]:
        if self.is_export and self.config.eval.eval_model:
            raise UserError(f"{self.path} is an export, which has only EMA weights. Drop eval.eval_model.")
        name = self.config.eval.checkpoint
        state = newest_state(Checkpoints(self.path / "checkpoints").named(name) if name else self.path)
        if state is None:
            if not (self.path / "checkpoints").is_dir():
                raise UserError(f"{self.path} has no checkpoint: it lacks checkpoints/ and {EXPORTED_WEIGHTS}.")
            raise UserError(f"The run in {self.path} has no checkpoint yet. Train it first.")
        self._seconds = state.get("seconds")
        return state

    def _restore(self, modules: dict[str, nn.Module], state: dict[str, Any], weights: str, device: Any) -> None:
        for name, module in modules.items():
            load_weights(module, state.get(name, {}).get(weights, {}), f"The checkpoint of {self.path}")
            module.to(device).eval().requires_grad_(False)

    def _write_scores(self, scores: dict[str, Any]) -> Path:
        path = Path(self.config.eval.eval_dir or self.path / "eval").expanduser() / "scores.json"
        with writing(path.parent, SCORES, "eval.eval_dir"):
            write_text(path, json.dumps(scores, indent=2) + "\n")
        self._scores = scores
        return path


class Benchmark(Protocol):
    """A static benchmark scores outputs on a fixed set; a dynamic one plays episodes.

    Each reports its trivial baselines beside its scores.
    """

    kind: ClassVar[Literal["static", "dynamic"]]

    def run(self) -> Scores: ...


def evaluate(benchmarks: Iterable[Benchmark], kind: str, seed: int) -> Scores:
    """Run the benchmarks of one kind, or `all`. Each has its own random stream, so training's is unchanged."""
    scores: Scores = {}
    for benchmark in benchmarks:
        if kind in ("all", "none", benchmark.kind):  # `none` only keeps `train` from asking.
            with seeded(derive_seed(seed, "evaluation", benchmark.kind)), torch.no_grad():
                scores |= benchmark.run()
    return scores
