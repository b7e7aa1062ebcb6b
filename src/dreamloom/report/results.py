"""The headline scores of an evaluation, each with its interval, its baselines and its sentence in the verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dreamloom.report.estimates import FEW_SAMPLES, TOLERANCE, Estimate, sign_of_difference
from dreamloom.report.formatting import number, percent, plural


class Metric(NamedTuple):
    title: str
    unit: str  # "%" for a share of successes
    higher_is_better: bool
    subject: str = ""  # begins its sentence in the verdict; a metric without one has none


ACTION_UNIT = "of the variance"
# By the prefix of a score's key.
METRICS = {
    "accuracy": Metric("Held-out accuracy", "%", True, "The agent's accuracy"),
    "success_rate": Metric("Real success rate", "%", True, "The agent's success rate"),
    "success": Metric("Held-out success", "%", True, "The agent's success rate"),
    "return_mean": Metric("Real score", "", True, "The agent's score"),
    "heldout_action_error": Metric("Held-out action error", ACTION_UNIT, False, "The error of held-out actions"),
    "training_action_error": Metric("Training action error", ACTION_UNIT, False, "The error of training actions"),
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
    "{}_mean_frame": "the mean of the data",
    "{}_training_set": REAL_PICTURES,
    "{}_standing_still": "standing still",
    "{}_mean_move": "making the mean move",
    "{}_mean_action": "taking the mean action",
    "{}_last_action": "repeating the last action",
    "{}_no_memory": "the same model without memory",
    "{}_majority": "giving the commonest answer",
    "{}_always_firing": "always firing",
    "{}_random_firing": "firing at random",
}
VARIANTS = (*(key.format("") for key in BASELINES if key.startswith("{}")), "_by_horizon", "_one_jump")
MAX_DIGITS = 6
RELATIONS = {1: "better than", 0: "not distinguishable from", -1: "worse than"}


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
    def unit(self) -> str:
        return self.metric.unit.replace("%", "")  # `show` adds that one.

    def show(self, value: float | None = None) -> str:
        """Format the score or another value, with the digits that it takes to tell the score from its baselines."""
        form, own = percent if self.metric.unit == "%" else number, self.estimate.value
        others = [each.value for each in self.baselines.values() if each.value != own]
        enough = (n for n in range(3, MAX_DIGITS) if all(form(own, n) != form(other, n) for other in others))
        return form(own if value is None else value, next(enough, MAX_DIGITS))

    def interval(self, estimate: Estimate | None = None) -> str:
        """Format the interval of the score or of a baseline, or return "" if it has none."""
        estimate = estimate or self.estimate
        if estimate.interval is None or math.isinf(estimate.above):
            return ""
        if self.metric.unit != "%":
            return f"± {number(estimate.above, 2)}"
        low, high = estimate.interval
        return f"({percent(max(low, 0), 2)} to {percent(min(high, 1), 2)})"

    def relation(self, baseline: str) -> int:
        """Return the key in `RELATIONS` for the score against a baseline."""
        return sign_of_difference(self.estimate, self.baselines[baseline]) * (1 if self.metric.higher_is_better else -1)

    @property
    def sentence(self) -> str:
        """How the score compares with each baseline, or "" if it has no place in the verdict."""
        clauses = []
        for sign, words in RELATIONS.items():
            names = [name for name in self.baselines if self.relation(name) == sign]
            if names := [f"{name} ({self.show(self.baselines[name].value)})" for name in names]:
                clauses.append(f"{words} {_listed(names)}")
        sample = f"over {self.sample}" if self.sample and "block" not in self.sample else ""
        figure = " ".join(filter(None, [self.show(), self.interval(), self.unit, sample]))
        subject = self.metric.subject
        return f"{subject}, {figure}, is {_listed(clauses, ', and ')}." if subject and clauses else ""

    @property
    def caveat(self) -> str:
        """What limits the claim of `sentence`."""
        own, notes = self.estimate, []
        if own.interval is None:
            notes.append(f"This score has no interval, so any difference above {TOLERANCE:.0%} counts.")
        elif math.isinf(own.above):
            notes.append("One sample cannot show a difference.")
        else:
            if 0 < len(own.samples) < FEW_SAMPLES and not all(map(self.relation, self.baselines)):
                notes.append(f"With {self.sample}, only a large difference would show.")
            if exact := [name for name, each in self.baselines.items() if each.interval is None and name != HUMAN]:
                notes.append(f"The spread of {_listed(exact)} is not known, and counts as 0.")
        if REAL_PICTURES in self.baselines:
            notes.append("Real pictures mark about the best that a generator can reach.")
        return " ".join(notes)


def _listed(names: Sequence[str], last: str = " and ") -> str:
    return last.join(filter(None, [", ".join(names[:-1]), names[-1]]))


def results_of(scores: Mapping[str, Any]) -> list[Result]:
    """Return the headline scores. An image run has them for each of its data sets."""
    sets = scores.get("datasets", {"": scores})
    metrics = METRICS | {"reconstruction_psnr": SKETCHES} if scores.get("sketches") else METRICS
    return [
        _result(own, key, metric, name if len(sets) > 1 else "")
        for name, own in sets.items()
        for prefix, metric in (IMAGE_METRICS if "datasets" in scores else metrics).items()
        for key in own
        if f"{key}_".startswith(f"{prefix}_") and not key.endswith(VARIANTS) and (key == prefix or key not in metrics)
    ]


def _result(scores: Mapping[str, Any], key: str, metric: Metric, dataset: str) -> Result:
    stem = key.removeprefix("r") if key.startswith(("rfd", "rfid")) else key  # They share a baseline with fd and fid.
    baselines = {}
    for form, label in BASELINES.items():
        if scores.get(name := form.format(stem)) is not None:
            estimate = _estimate(scores, name, metric)
            # A baseline of one sample counts as exact. Doing nothing is often played once, since it seldom varies.
            baselines[label] = Estimate(estimate.value) if math.isinf(estimate.above) else estimate
    if dataset:
        title, subject = (text and f"{text} on {dataset}" for text in (metric.title, metric.subject))
        metric = metric._replace(title=title, subject=subject)
    return Result(key, metric, _estimate(scores, key, metric), baselines, _sample(scores, key), _scope(scores, key))


def _estimate(scores: Mapping[str, Any], key: str, metric: Metric) -> Estimate:
    value, count = float(scores[key]), scores.get("problems") or scores.get("episodes", 0)
    if samples := scores.get("blocks", {}).get(key) or _by_episode(scores, key):
        return Estimate.of_samples(samples, value)
    if "success_rate" in key:
        count = len(scores.get(key.replace("success_rate", "successes"), ())) or count
    if "return_mean" in key:
        if samples := scores.get(key.replace("return_mean", "returns")):
            return Estimate.of_samples(samples, value)
        if (std := scores.get(key.replace("return_mean", "return_std"))) is not None:
            return Estimate.of_mean(value, std, count)
    return Estimate.of_share(value, count) if metric.unit == "%" and 0 <= value <= 1 else Estimate(value)


def _by_episode(scores: Mapping[str, Any], key: str) -> list[float] | None:
    return scores.get(key.replace("action_error", "action_errors")) if "action_error" in key else None


def _sample(scores: Mapping[str, Any], key: str) -> str:
    if blocks := scores.get("blocks", {}).get(key):
        return plural(len(blocks), "block") + " of sequences"
    if errors := _by_episode(scores, key):
        return plural(len(errors), "episode")
    noun = (
        "episode" if key in ("return_mean", "success", "success_rate") else {"accuracy": "problem"}.get(key, "sample")
    )
    return plural(scores[f"{noun}s"], noun.replace("sample", "picture")) if f"{noun}s" in scores else ""


def _scope(scores: Mapping[str, Any], key: str) -> str:
    names = list(scores.get("cameras", ()))
    cameras = f"camera{'s' * (len(names) > 1)} {', '.join(names)}" if names else "frames"
    if not (f"{key}_repeat_last" in scores and "horizons" in scores):
        return cameras if key == "reconstruction_psnr" else ""
    steps = sum(step == index for index, step in enumerate(scores["horizons"], 1))  # Later ones are only for curves.
    return f"1 to {steps} steps ahead, " + ("vector fields" if key == "mse" else cameras)
