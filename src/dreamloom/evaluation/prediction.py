"""The static benchmark: reconstruction and multi-step prediction on held-out episodes."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from dreamloom.autoencoder.interface import Autoencoder, encode_rows
from dreamloom.core.batched import Observation
from dreamloom.data.windows import Windows
from dreamloom.dynamics.world_model import MlpWorldModel
from dreamloom.evaluation.evaluator import Scores
from dreamloom.evaluation.pictures import psnr
from dreamloom.imagination.env import predict_sequence

WINDOWS = 256
BATCH = 16


def continue_from(
    windows: Windows,
    autoencoder: Autoencoder,
    world_model: MlpWorldModel,
    last: np.ndarray,
    steps: int,
    shuffle: bool = False,
) -> Observation:
    """Predict the `steps` frames up to each row in `last` from the real frames before them and the real actions.

    With `shuffle`, the actions to be followed are drawn from elsewhere in the data instead.
    """
    context = world_model.context
    window = windows.window(last, context + steps, lambda rows: encode_rows(autoencoder, windows, rows[:, :context]))
    actions = window.actions
    if shuffle:
        others = windows.action_features(windows.draw(len(last) * steps).reshape(len(last), steps))
        actions = torch.cat([actions[:, : context - 1], others], 1)
    latents = predict_sequence(world_model.predict, window.latents, actions)
    return {
        key: value.unflatten(0, (len(last), steps)) for key, value in autoencoder.decode(latents.flatten(0, 1)).items()
    }


def whole_stretches(windows: Windows, steps: int) -> tuple[np.ndarray, int]:
    """The rows that end `steps` transitions of one episode, with `steps` lowered where no episode is that long."""
    rows = windows.transition_rows
    _, mask = windows.rows(rows, steps + 1)
    lengths = mask.sum(1) - 1
    return rows[lengths == lengths.max()], int(lengths.max())


@dataclass
class PredictionBenchmark:
    """Images are scored by PSNR, and other fields by squared error relative to their variance."""

    heldout: Callable[[], Windows]
    autoencoder: Autoencoder
    world_model: MlpWorldModel | None
    horizon: int
    kind: ClassVar[Literal["static", "dynamic"]] = "static"

    def run(self) -> Scores:
        windows = self.heldout()
        candidates, steps = whole_stretches(windows, self.horizon)
        chosen = candidates[np.linspace(0, len(candidates) - 1, min(WINDOWS, len(candidates))).astype(int)]
        spec, fields = windows.store.spec, windows.store.spec.observations
        spread = chosen[:: -(-len(chosen) // spec.fitting(WINDOWS))]
        sample = {key: self._floats(windows, key, value) for key, value in windows.observations(spread).items()}
        variances = {key: value.var(0, correction=0).mean().item() or 1.0 for key, value in sample.items()}
        errors: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
        for last in np.array_split(chosen, -(-len(chosen) // max(spec.fitting(BATCH * steps) // steps, 1))):
            real = windows.observations(windows.rows(last, steps + 1)[0])
            for name, guess in self._guesses(windows, last, real, steps).items():
                for key, field in fields.items():
                    truth = self._floats(windows, key, real[key][:, 1:])
                    guessed = sample[key].mean(0) if guess is None else self._floats(windows, key, guess[key])
                    error = (guessed - truth[:, -1:] if "reconstruction" in name else guessed - truth).square()
                    error = error.flatten(2).mean(2)
                    metric, score = ("psnr", psnr(error)) if field.kind == "image" else ("mse", error / variances[key])
                    errors[metric, name].append(score)
        scores: Scores = {}
        for (metric, name), values in errors.items():
            by_horizon = torch.cat(values).mean(0)
            scores[name.format(metric)] = by_horizon.mean().item()
            if name == "{}":
                scores[f"{metric}_by_horizon"] = by_horizon.tolist()
        return scores

    def _guesses(
        self, windows: Windows, last: np.ndarray, real: Observation, steps: int
    ) -> dict[str, Observation | None]:
        """Each way of guessing, by the pattern of its score's name. None stands for the mean observation."""
        decoded = self.autoencoder.decode(self.autoencoder.encode({key: value[:, -1] for key, value in real.items()}))
        guesses: dict[str, Observation | None] = {
            "reconstruction_{}": {key: value[:, None] for key, value in decoded.items()},
            "reconstruction_{}_mean_frame": None,
        }
        if self.world_model is not None:
            guesses["{}"] = continue_from(windows, self.autoencoder, self.world_model, last, steps)
            guesses["{}_repeat_last"] = {key: value[:, :1] for key, value in real.items()}
            guesses["{}_shuffled_actions"] = continue_from(
                windows, self.autoencoder, self.world_model, last, steps, True
            )
        return guesses

    @staticmethod
    def _floats(windows: Windows, key: str, values: Tensor) -> Tensor:
        field = windows.store.spec.observations[key]
        return values / 255 if field.kind == "image" else field.features(values)
