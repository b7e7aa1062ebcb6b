"""The headline scores of an evaluation, each with its interval and its baselines."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dreamloom.report.estimates import Estimate
from dreamloom.report.formatting import number, percent


class Metric(NamedTuple):
    title: str
    unit: str  # "%" for a share of successes
    higher_is_better: bool
    subject: str = ""  # begins its sentence in the verdict; a metric without one has none


# By the prefix of a score's key.
METRICS = {
    "accuracy": Metric("Held-out accuracy", "%", True, "The agent's accuracy"),
    "success": Metric("Held-out success", "%", True, "The agent's success rate"),
    "return_mean": Metric("Real score", "", True, "The agent's score"),
    "goal_distance": Metric("Distance from the goal", "", False, "The plans' distance from their goals"),
    "psnr": Metric("Prediction PSNR", "dB", True, "The PSNR of predicted frames"),
    "moving_error": Metric("Error of moving pixels", "of 255", False),
    "ssim": Metric("Prediction SSIM", "", True),
    "perceptual": Metric("Perceptual distance", "", False),
    "lpips": Metric("LPIPS", "", False),
    "mse": Metric("Prediction error", "of the variance", False, "The squared error of predicted values"),
    "reconstruction_psnr": Metric("Reconstruction PSNR", "dB", True, "The PSNR of reconstructions"),
    "reconstruction_mse": Metric("Reconstruction error", "of the variance", False),
    "rfd": Metric("Fréchet distance of reconstructions", "", False),
    "rfid": Metric("FID of reconstructions", "", False),
    "fd": Metric("Fréchet distance of samples", "", False, "The Fréchet distance of samples"),
    "fid": Metric("FID", "", False, "The FID of samples"),
    "loss": Metric("Held-out loss", "nats a token", False),
    "invalid_actions": Metric("Invalid actions", "", False),
    "insertions": Metric("Insertions a reply", "", False),
    "cut_off": Metric("Replies cut off", "%", False),
}
IMAGE_METRICS = METRICS | {"psnr": METRICS["reconstruction_psnr"], "ssim": Metric("Reconstruction SSIM", "", True)}
SKETCHES = Metric("PSNR of the sketches that guide drawing", "dB", True)  # They are not what the model shows.
HUMAN, REAL_PICTURES = "a human", "real training pictures"
# By a baseline's key, in which {} stands for the score's.
BASELINES = {
    "random_{}": "random play",
    "{}_random": "random play",
    "noop_{}": "doing nothing",
    "human_{}": HUMAN,
    "{}_repeat_last": "repeating the last frame",
    "{}_shuffled_actions": "the model with shuffled actions",
    "{}_mean_frame": "the mean picture",
    "{}_training_set": REAL_PICTURES,
    "{}_standing_still": "standing still",
    "{}_mean_move": "making the mean move",
    "{}_no_memory": "the same model without memory",
    "{}_majority": "giving the commonest answer",
    "{}_always_firing": "always firing",
    "{}_random_firing": "firing at random",
}
VARIANTS = (*(key.format("") for key in BASELINES if key.startswith("{}")), "_by_horizon", "_one_jump")
MAX_DIGITS = 6


@dataclass
class Result:
    key: str
    metric: Metric
    estimate: Estimate
    baselines: dict[str, Estimate]
    sample: str  # what the interval is taken over, such as "32 episodes"
    scope: str = ""  # the horizon and the fields that it covers
    seeds: int = 1

    @property
    def across_seeds(self) -> Estimate:
        """The estimate for judging a config. One run's episodes say nothing about the spread across seeds."""
        return self.estimate if self.seeds > 1 else Estimate(self.estimate.value)

    def show(self, value: float) -> str:
        """Format a value with the digits that it takes to tell the score from its baselines."""
        form = percent if self.metric.unit == "%" else number
        own = self.estimate.value
        others = [each.value for each in self.baselines.values() if each.value != own]
        enough = (n for n in range(3, MAX_DIGITS) if all(form(own, n) != form(other, n) for other in others))
        return form(value, next(enough, MAX_DIGITS))

    def interval(self, estimate: Estimate | None = None) -> str:
        """Format the interval of the score or of a baseline, or return "" if it has none."""
        estimate = estimate or self.estimate
        if estimate.interval is None or math.isinf(estimate.above):
            return ""
        if self.metric.unit != "%":
            return f"± {number(estimate.above, 2)}"
        low, high = estimate.interval
        return f"({percent(max(low, 0), 2)} to {percent(min(high, 1), 2)})"


def results_of(scores: Mapping[str, Any]) -> list[Result]:
    """Return the headline scores. An image run has them for each of its data sets."""
    sets = scores.get("datasets")
    if sets is None:
        return _results(scores, METRICS | {"reconstruction_psnr": SKETCHES} if scores.get("sketches") else METRICS)
    results = []
    for name, own in sets.items():
        for result in _results(own, IMAGE_METRICS):
            if len(sets) > 1:
                title, subject = (text and f"{text} on {name}" for text in (result.metric.title, result.metric.subject))
                result.key, result.metric = f"{name}/{result.key}", result.metric._replace(title=title, subject=subject)
            results.append(result)
    return results


def _results(scores: Mapping[str, Any], metrics: Mapping[str, Metric]) -> list[Result]:
    results = []
    for prefix, metric in metrics.items():
        for key in scores:
            if f"{key}_".startswith(f"{prefix}_") and not key.endswith(VARIANTS):
                stem = key.removeprefix("r") if prefix in ("rfd", "rfid") else key  # They share a baseline with fd.
                names = {label: name for form, label in BASELINES.items() if (name := form.format(stem)) in scores}
                known = {label: name for label, name in names.items() if scores[name] is not None}
                baselines = {label: _baseline(scores, name, metric) for label, name in known.items()}
                estimate = _estimate(scores, key, metric)
                results.append(Result(key, metric, estimate, baselines, _sample(scores, key), _scope(scores, key)))
    return results


def _estimate(scores: Mapping[str, Any], key: str, metric: Metric) -> Estimate:
    value, count = float(scores[key]), scores.get("problems") or scores.get("episodes", 0)
    if samples := scores.get("blocks", {}).get(key):
        return Estimate.of_samples(samples, value)
    if "return_mean" in key:
        if samples := scores.get(key.replace("return_mean", "returns")):
            return Estimate.of_samples(samples, value)
        if (std := scores.get(key.replace("return_mean", "return_std"))) is not None:
            return Estimate.of_mean(value, std, count)
    return Estimate.of_share(value, count) if metric.unit == "%" and 0 <= value <= 1 else Estimate(value)


def _baseline(scores: Mapping[str, Any], key: str, metric: Metric) -> Estimate:
    """A baseline with one sample has no interval. Doing nothing is often played once, since it seldom varies."""
    estimate = _estimate(scores, key, metric)
    return Estimate(estimate.value) if math.isinf(estimate.above) else estimate


def _sample(scores: Mapping[str, Any], key: str) -> str:
    if blocks := scores.get("blocks", {}).get(key):
        return plural(len(blocks), "block") + " of sequences"
    if key in ("return_mean", "success"):
        return plural(scores["episodes"], "episode")
    if key == "accuracy":
        return plural(scores["problems"], "problem")
    return plural(scores["samples"], "picture") if "samples" in scores else ""


def _scope(scores: Mapping[str, Any], key: str) -> str:
    cameras = ", ".join(scores.get("cameras", ()))
    if key not in predicted_metrics(scores) or "horizons" not in scores:
        return cameras if key == "reconstruction_psnr" else ""
    return f"1 to {_scored_steps(scores)} steps ahead, " + ("vector fields" if key == "mse" else cameras)


def _scored_steps(scores: Mapping[str, Any]) -> int:
    """Return the horizon that the headline scores average over. Later `horizons` are only for the curves."""
    return sum(step == index for index, step in enumerate(scores.get("horizons", ()), 1))


def predicted_metrics(scores: Mapping[str, Any]) -> list[str]:
    return [key.removesuffix("_repeat_last") for key in scores if key.endswith("_repeat_last")]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
