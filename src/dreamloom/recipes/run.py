"""A trained run, opened from its folder."""

import copy
import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

import torch

from dreamloom.autoencoder.interface import encode_rows
from dreamloom.core.config import Overrides, apply_layer, changed_keys, parse_overrides, read_layer, update_config
from dreamloom.core.devices import choose_device
from dreamloom.core.errors import UserError
from dreamloom.core.files import write_text
from dreamloom.core.schema import Config
from dreamloom.core.seeds import seeded
from dreamloom.core.spec import Spec
from dreamloom.data.store import EpisodeStore
from dreamloom.data.windows import Window, Windows
from dreamloom.evaluation.speed import measure_imagination
from dreamloom.imagination.env import ImaginedEnv
from dreamloom.policy.rollout import act, burn_in
from dreamloom.recipes.models import Models, build_models, load_weights
from dreamloom.recipes.resolve import checked, matches
from dreamloom.recipes.scoring import Scorer
from dreamloom.recipes.trust import require_trust
from dreamloom.report.curve import draw_curve
from dreamloom.training.checkpoints import Checkpoints
from dreamloom.training.learner import micro_batch_size

SETTABLE_ON_LOAD = ("eval.*", "sampler.*", "env.id", "env.action_repeat", "training.device", "training.compile")


class Run:
    """The EMA weights of a run's newest whole checkpoint. Made by `dreamloom.load` and `dreamloom.train`.

    `autoencoder` and `world_model` are None where a model-free run has none.
    """

    def __init__(self, path: Path, config: Config) -> None:
        self.path, self.config = path, config
        state = Checkpoints(path / "checkpoints").newest()
        if state is None:
            raise UserError(f"The run in {path} has no checkpoint yet. Train it first.")
        self._spec, self._device = Spec.from_json(state["spec"]), choose_device(config.training.device)
        self._progress = {"env_steps": state["experience"]["steps"], "train_seconds": state["seconds"]}
        self._models = self._load_models(state, "ema")
        self._raw_models = self._load_models(state, "model") if config.eval.eval_model else None
        self.autoencoder = self._models.autoencoder
        self.world_model = self._models.world_model
        self.policy = self._models.policy

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def evaluate(self) -> dict[str, Any]:
        """Scores beside their baselines, as `dreamloom eval --json` prints them."""
        scores = self._evaluate(self._scorer(self._models))
        if self.config.eval.eval_dir:
            self._write_scores(scores)
        return scores

    def bench(self) -> dict[str, Any]:
        """The speed of imagination at the training batch, as `dreamloom bench --json` prints it."""
        if self.world_model is None:
            raise UserError(f"The run in {self.path} is model-free, so it has no imagination to measure.")
        batch, horizon = micro_batch_size(update_config(self.config, "policy")), self.config.agent.horizon
        predict = torch.compile(self.world_model.predict) if self.config.training.compile else self.world_model.predict
        with seeded(0), torch.no_grad():
            contexts = itertools.cycle([self._draw_contexts(batch) for _ in range(4)])
            env = self._models.visible(ImaginedEnv(predict, self._spec.action, lambda: next(contexts), horizon))

            def imagine() -> None:
                carry = burn_in(self.policy, env.reset())
                for _ in range(horizon):
                    _, carry = act(self.policy, env, carry)

            return measure_imagination(imagine, batch * horizon, self._device) | {"batch_size": batch}

    def _conclude(self) -> tuple[dict[str, Any], list[Path]]:
        """Write the scores, the curve and the video that end a training."""
        scorer, media = self._scorer(self._models), self.path / "media"
        scores = self._evaluate(scorer)
        draw_curve(self.path, media / "learning_curve.png", self.config.env.id, scores)
        return scores, [media / "learning_curve.png", *scorer.write_media(media), self._write_scores(scores)]

    def _evaluate(self, scorer: Scorer) -> dict[str, Any]:
        scores = scorer.evaluate() | self._progress
        if self._raw_models:
            scores["without_ema"] = self._scorer(self._raw_models).evaluate()
        return scores

    def _write_scores(self, scores: dict[str, Any]) -> Path:
        path = Path(self.config.eval.eval_dir or self.path / "eval") / "scores.json"
        write_text(path, json.dumps(scores, indent=2) + "\n")
        return path

    def _scorer(self, models: Models) -> Scorer:
        return Scorer(self.config, self._spec, models, self._device)

    def _draw_contexts(self, count: int) -> Window:
        autoencoder = self.autoencoder
        assert autoencoder is not None and self.world_model is not None
        windows = Windows(EpisodeStore(self.path / "episodes"), self._device)
        if not len(windows.transition_rows):
            raise UserError(f"The run in {self.path} has stored no steps yet. Train it first.")
        return windows.contexts(count, self.world_model.context, lambda rows: encode_rows(autoencoder, windows, rows))

    def _load_models(self, state: dict[str, Any], weights: str) -> Models:
        with seeded(0):  # Building draws initial weights, which should not move the caller's generators.
            models = build_models(copy.deepcopy(self.config), self._spec)
        for name, module in models.named().items():
            load_weights(module, state.get(name, {}).get(weights, {}), f"The checkpoint of {self.path}")
            module.to(self._device).eval().requires_grad_(False)
        return models


def read_config(path: Path, trust_code: bool) -> Config:
    """A stored config. Its `${...}` are text, since a run may come from anyone."""
    config = checked(read_layer(path / "config.yaml"))
    require_trust(config, path, trust_code)
    return config


def load(run: str | Path, overrides: Overrides = None, *, trust_code: bool = False) -> Run:
    """Open a run folder. `overrides` may set how it is evaluated and sampled, and the device.

    A run that names code outside dreamloom opens only if you trained it on this machine or pass `trust_code=True`.
    """
    path = Path(run).expanduser()
    if not (path / "config.yaml").is_file():
        reason = "it has no config.yaml" if path.is_dir() else "there is no such folder"
        raise UserError(f"{path} is not a run: {reason}. Give the folder that 'dreamloom train' wrote.")
    stored = read_config(path, trust_code)
    # These belong to the machine that trained the run.
    stored.training.device, stored.eval.eval_dir = "cpu" if stored.training.device == "cpu" else "auto", None
    config = checked(apply_layer(dataclasses.asdict(stored), parse_overrides(overrides)))
    if fixed := [key for key in changed_keys(stored, config) if not matches(key, SETTABLE_ON_LOAD)]:
        raise UserError(f"A trained run cannot change {', '.join(fixed)}. It takes {', '.join(SETTABLE_ON_LOAD)}.")
    return Run(path, config)
