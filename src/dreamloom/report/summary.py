"""What a run's folder says of it. Nothing that its config names is imported."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dreamloom.core.config import flatten, read_layer
from dreamloom.core.errors import UserError
from dreamloom.report.charts import Rows, read_metrics

BASELINES = {
    "_repeat_last": "repeating the last frame",
    "_shuffled_actions": "shuffled actions",
    "_mean_frame": "the mean frame",
    "_training_set": "training pictures",
    "_standing_still": "standing still",
    "_random": "random moves",
    "_mean_move": "the mean move",
}
# By the start of a score's key: its title, its unit, and whether more is better.
HEADLINES = {
    "return_mean": ("Real score", "", True),
    "goal_distance": ("Distance from the goal", "", False),
    "psnr": ("Prediction PSNR", "dB", True),
    "ssim": ("Prediction SSIM", "", True),
    "perceptual": ("Perceptual distance", "", False),
    "lpips": ("LPIPS", "", False),
    "mse": ("Prediction error", "of the variance", False),
    "reconstruction_psnr": ("Reconstruction PSNR", "dB", True),
    "fd": ("Fréchet distance of samples", "", False),
    "fid": ("FID", "", False),
}


class Result(NamedTuple):
    key: str
    title: str
    value: float
    unit: str
    higher_is_better: bool
    baselines: dict[str, float]


@dataclass
class Summary:
    path: Path
    settings: dict[str, Any]  # the config by dotted keys
    scores: dict[str, Any]  # empty until the run has finished
    rows: Rows

    @classmethod
    def read(cls, path: Path, scores: dict[str, Any] | None = None) -> "Summary":
        if not (path / "config.yaml").is_file():
            raise UserError(
                f"{path} is not a run: it has no config.yaml. Give the folder that 'dreamloom train' wrote."
            )
        settings, file = dict(flatten(read_layer(path / "config.yaml"))), path / "eval" / "scores.json"
        try:
            if scores is None:
                scores = dict(json.loads(file.read_bytes())) if file.exists() else {}
            return cls(path, settings, scores, read_metrics(path))
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{file} or {path / 'metrics.jsonl'} is damaged. Restore it from a copy.") from None

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def subject(self) -> str:
        data = self.settings.get("dataset.data_dir")
        return Path(str(data)).name if data else str(self.settings.get("env.id") or "a mix of data sets")

    def results(self) -> list[Result]:
        """The headline scores, each with its baselines."""
        scores, found = self.scores, []
        plain = [key for key in scores if not key.endswith((*BASELINES, "_by_horizon", "_one_jump"))]
        for stem, (title, unit, higher) in HEADLINES.items():
            for key in (key for key in plain if f"{key}_".startswith(f"{stem}_")):
                beside = {words: scores[key + end] for end, words in BASELINES.items() if key + end in scores}
                if key == "return_mean":
                    beside = {
                        "random player": scores["random_return_mean"],
                        "doing nothing": scores["noop_return_mean"],
                    }
                title = title.replace("Prediction", "Reconstruction") if "datasets" in scores else title
                found.append(Result(key, title, scores[key], unit, higher, beside))
        return found


def number(value: float) -> str:
    """With about three digits."""
    text = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
    return text.replace("-", "−")
