"""Means with 95% confidence intervals, and the test of whether two of them differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

Z = 1.959964  # the standard normal's 97.5% quantile
TOLERANCE = 0.02  # the relative difference up to which two values without intervals count as equal
FEW_SAMPLES = 8
MIN_EQUAL_SAMPLES = 6  # n equal differences have p = 2^(1 − n) in a sign test, which is below 5% from here


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None  # None where the spread is unknown, and infinite for one sample
    samples: tuple[float, ...] = ()  # by episode, block or seed; equally long tuples are paired by position

    @classmethod
    def of_mean(cls, mean: float, std: float, count: int) -> "Estimate":
        """Return the Student's t interval, from the standard deviation without Bessel's correction."""
        margin = float(stdtrit(count - 1, 0.975)) * std / math.sqrt(count - 1) if count > 1 else math.inf
        return cls(mean, (mean - margin, mean + margin))

    @classmethod
    def of_samples(cls, samples: Sequence[float], mean: float | None = None) -> "Estimate":
        """Return the Student's t interval. Give `mean` where the samples have unequal weights in it."""
        mean = float(np.mean(samples)) if mean is None else mean
        return cls(mean, cls.of_mean(mean, float(np.std(samples)), len(samples)).interval, tuple(samples))

    @classmethod
    def of_share(cls, share: float, count: int) -> "Estimate":
        """Return Wilson's interval for a share of successes, which has a width even at 0 and 1."""
        centre = (count * share + Z**2 / 2) / (count + Z**2)
        margin = Z * math.sqrt(count * share * (1 - share) + Z**2 / 4) / (count + Z**2)
        return cls(share, (centre - margin if share > 0 else 0.0, centre + margin if share < 1 else 1.0))

    def pairs_with(self, other: "Estimate") -> bool:
        return len(self.samples) == len(other.samples) > 0

    @property
    def below(self) -> float:
        return self.value - self.interval[0] if self.interval else 0.0

    @property
    def above(self) -> float:
        return self.interval[1] - self.value if self.interval else 0.0


def sign_of_difference(one: Estimate, other: Estimate) -> int:
    """Return 1 if `one` is higher, −1 if it is lower, and 0 if the 95% interval of the difference contains 0.

    Paired samples get a paired t interval. Otherwise the two facing half-widths add in quadrature (MOVER; Zou and
    Donner, 2008), and a side without an interval counts as exact. If `other` has few samples, its own interval is too
    wide to decide, so this is the pooled t test, with each side's variance at least the pooled one.
    """
    difference = one.value - other.value
    if one.pairs_with(other):
        margin = Estimate.of_samples(np.subtract(one.samples, other.samples).tolist()).above
    elif 1 < len(other.samples) < min(len(one.samples), FEW_SAMPLES):
        counts, own = (
            np.array([len(one.samples), len(other.samples)]),
            [np.var(x.samples, ddof=1) for x in (one, other)],
        )
        pooled = np.average(own, weights=counts - 1)
        margin = stdtrit(counts.sum() - 2, 0.975) * math.sqrt((np.maximum(own, pooled) / counts).sum())
    elif one.interval or other.interval:
        margin = math.hypot(one.below, other.above) if difference > 0 else math.hypot(one.above, other.below)
    else:
        margin = TOLERANCE * max(abs(one.value), abs(other.value))
    if margin == 0 and 0 < len(one.samples) < MIN_EQUAL_SAMPLES:
        return 0
    return int(math.copysign(1, difference)) if abs(difference) > margin else 0
